"""Running a user's kernel on copies of its arguments, with its hooks, as Triton's autotuner would."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from foretune.autotune.failures import first_line
from foretune.autotune.targets.base import Timed
from foretune.autotune.verify.agreement import nudge
from foretune.autotune.verify.guarded import Effects, Guarded, Slot, tensors_by_slot, without_repeats
from foretune.autotune.verify.tolerance import poison
from foretune.kernels import triton_internals
from foretune.kernels.errors import CompileError, DefinitionError, ForetuneError
from foretune.kernels.spec import Arguments
from foretune.kernels.triton_kernels.autotuner_state import reset_to_zero
from foretune.kernels.triton_kernels.definition import TritonSpec
from foretune.kernels.triton_kernels.keys import TritonConfig
from foretune.kernels.triton_kernels.tunable_spec import expected_of


class Runner:
    def __init__(self, spec: TritonSpec, arguments: Arguments, slack: float) -> None:
        self._spec, self.memory = spec, Guarded(arguments, slack, spec.usage.written)
        self._pre_hook, self._post_hook = spec.hook("pre_hook"), spec.hook("post_hook")

    def run(
        self, config: TritonConfig, poisoned: Mapping[Slot, Tensor | None], scale: float, unzeroed: Collection[Slot]
    ) -> Effects:
        """Launch on a fresh copy, nudged with `scale`. What the hooks do isn't among the effects.

        `poisoned` gives the value that each of those outputs should get, if that is known. The `unzeroed` are as
        a launch after the first finds them: only the config's own hook has prepared them.
        """
        arguments = self.memory.bind(arenas := self.memory.copy())
        tensors = tensors_by_slot(arguments)
        for tensor in tensors.values():
            nudge(without_repeats(tensor), scale)
        for slot, right in poisoned.items():
            if tensors[slot].dtype == torch.bool:  # It has no value to spare, so it gets the wrong one.
                tensors[slot].copy_(~(tensors[slot] if right is None else right.view(tensors[slot].shape)))
            else:
                self.memory.room(arenas, slot).fill_(poison(tensors[slot].dtype))
        with self._hooks(config, arguments, [without_repeats(tensors[slot]) for slot in unzeroed]):
            before = self.memory.snapshot(arenas)
            self._launch(config, arguments)
            if self._post_hook:  # It may put back what the kernel wrote.
                arenas = [arena.clone() for arena in arenas]
        return self.memory.effects(arenas, before)

    def reference(self, config: TritonConfig | None) -> dict[Slot, Tensor]:
        """The reference's results, for the arguments as the hooks leave them."""
        arguments = self.memory.bind(self.memory.copy())
        with contextlib.nullcontext() if config is None else self._hooks(config, arguments):
            try:
                return expected_of(self._spec, arguments)
            except ForetuneError:
                raise
            except Exception as error:
                raise DefinitionError(f"the reference of {self._spec.name} failed: {first_line(error)}") from error

    def timed(self, config: TritonConfig, restored: Collection[Slot]) -> Timed:
        """As in Triton's autotuner, the time includes the hooks and putting tensors back."""

        def call(*arenas: Tensor) -> None:
            arguments = self.memory.bind(arenas)
            tensors = tensors_by_slot(arguments) if restored else {}
            for slot in restored:
                without_repeats(tensors[slot]).copy_(without_repeats(self.memory.originals[slot]))
            with self._hooks(config, arguments):
                self._launch(config, arguments)

        return Timed(call, tuple(self.memory.to_time))

    def warm_up_arguments(self, config: TritonConfig) -> dict[str, Any]:
        """The arguments of a launch that only compiles. The hooks may change what is compiled."""
        arguments = self.memory.bind(self.memory.to_time)
        with self._hooks(config, arguments):
            return {**arguments, **config.all_kwargs(), "warmup": True}

    @contextlib.contextmanager
    def _hooks(self, config: TritonConfig, arguments: Arguments, unzeroed: Collection[Tensor] = ()) -> Iterator[None]:
        """The only place that calls hooks, so that each `pre_hook` has its `post_hook`. They all get the same dict."""
        named = {**arguments, **config.all_kwargs()}
        if config.pre_hook:
            config.pre_hook(named)
        kept = [(tensor, tensor.clone()) for tensor in unzeroed]
        if self._pre_hook:
            self._pre_hook(named)
        else:
            reset_to_zero(self._spec, arguments)
        exception = None
        try:
            for tensor, value in kept:
                tensor.copy_(value)
            yield
        except Exception as error:
            exception = error.__cause__ if isinstance(error, CompileError) else error
            raise
        finally:
            if self._post_hook:
                self._post_hook(named, exception=exception)
            del exception  # Its traceback holds this frame, and the cycle would keep the copies alive.

    def _launch(self, config: TritonConfig, arguments: Arguments) -> None:
        from foretune.kernels.backends.gpu.compiler import cause_of

        try:
            # The arguments include the signature's defaults, which a config overrides.
            self._spec.autotuner.fn.run(**{**arguments, **config.all_kwargs()})
        except triton_internals.TritonError as error:
            raise CompileError(cause_of(error)) from error
