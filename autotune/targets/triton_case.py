"""One set of arguments for a user's kernel: running a config on copies of them, and judging what it did."""

import functools
import itertools
from collections.abc import Container, Iterator

import torch
from torch import Tensor

from foretune.autotune.failures import WrongResultError, first_line
from foretune.autotune.targets.base import Timed
from foretune.autotune.verify.guarded import (
    Effects,
    Guarded,
    Slot,
    WrongOutputError,
    same_bits,
    tensors_by_slot,
    without_repeats,
)
from foretune.autotune.verify.tolerance import WithinTolerance, poison
from foretune.kernels import triton_internals
from foretune.kernels.errors import CompileError, DefinitionError, ForetuneError
from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.keys import Arguments, tensors_in
from foretune.kernels.triton_kernels.launcher import MAX_ATTEMPTS
from foretune.kernels.triton_kernels.pruning import TritonConfig


class NothingWrittenError(DefinitionError):
    """The default config changed no tensor."""


class LaunchCase:
    """The outputs are those that the reference returns, or else those that the default config changes."""

    def __init__(self, tunable: Tunable, arguments: Arguments, slack: float = 0.0) -> None:
        self._tunable, self._memory = tunable, Guarded(arguments, slack)
        self.arguments, self._pristine = arguments, self._memory.originals
        self._poisoned: list[Slot] = []
        self._restored = [slot for slot in self._pristine if slot[0] in tunable.restore_value]
        self._unzeroed: set[str] = set()
        self._learn_outputs()

    def _learn_outputs(self) -> None:
        tunable = self._tunable
        declared = {*tunable.reset_to_zero, *tunable.restore_value}
        values = self._from_reference() if tunable.reference else self._from_default()
        self._expected = {
            output: WithinTolerance(value, self._pristine[output].dtype, tunable.tolerance)
            for output, value in values.items()
        }
        self._writable = set(values)
        if tunable.reference:
            # An output that shares its memory with an input is read as well as written.
            read = {storage_of(x) for output, x in self._pristine.items() if output not in values}
            self._poisoned = [
                output
                for output in values
                if output[0] not in declared and storage_of(self._pristine[output]) not in read
            ]
            self._writable |= {o for o, x in self._pristine.items() if o[0] in declared or _is_uninitialised(x)}
        # A launch zeroes nothing. If `inputs` doesn't either and the default config is right all the same, the
        # program works today, and a winner that needs the zeros would break it.
        self._unzeroed = {
            name for (name, _), x in self._pristine.items() if name in tunable.reset_to_zero and _is_uninitialised(x)
        }
        if self._unzeroed and not self._default_passes():
            self._unzeroed = set()

    def check(self, config: TritonConfig) -> None:
        """Raise a `WrongResultError` unless `config` writes the right outputs and nothing else."""
        try:
            self._run(config, self._unzeroed).check(self._expected, self._writable)
        except WrongOutputError as error:
            raise WrongOutputError(f"{error}{self._hint(error.slots[0]) if error.slots else ''}", error.slots) from None

    def _hint(self, slot: Slot) -> str:
        if slot not in self._expected:
            return "; if that is an output, return it from the reference" if self._tunable.reference else ""
        if slot in self._poisoned and not _is_uninitialised(self._pristine[slot]):
            return "; if the kernel relies on what it held, list it in reset_to_zero or restore_value"
        if slot[0] in self._unzeroed:
            return "; a launch doesn't zero it, so use torch.zeros in inputs= and where you launch"
        return ""

    def _run(self, config: TritonConfig, unzeroed: Container[str] = ()) -> Effects:
        def prepare(arguments: Arguments) -> None:
            tensors = tensors_by_slot(arguments)
            for slot in self._poisoned:
                if tensors[slot].dtype == torch.bool:
                    tensors[slot].copy_(~self._expected[slot].value.view(tensors[slot].shape))
                else:
                    without_repeats(tensors[slot]).fill_(poison(tensors[slot].dtype))
            self._prepare(config, arguments, unzeroed)

        return self._memory.run(lambda arguments: self._launch(config, arguments), prepare)

    def timed(self, config: TritonConfig) -> Timed:
        """As in Triton's autotuner, the time includes the hooks and putting tensors back."""

        def call(*arenas: Tensor) -> None:
            arguments = self._memory.bind(arenas)
            tensors = tensors_by_slot(arguments) if self._restored else {}
            for output in self._restored:
                without_repeats(tensors[output]).copy_(without_repeats(self._pristine[output]))
            self._prepare(config, arguments)
            self._launch(config, arguments)
            if self._tunable.post_hook:
                self._tunable.post_hook({**arguments, **config.all_kwargs()}, exception=None)

        return Timed(call, tuple(self._arenas_to_time))

    @functools.cached_property
    def _arenas_to_time(self) -> list[Tensor]:
        """One copy for all configs, since the finals time many at once."""
        return self._memory.copy()

    def _default_passes(self) -> bool:
        for config in self._defaults(MAX_ATTEMPTS):
            try:
                self.check(config)
            except CompileError:
                continue
            except WrongResultError:
                break
            return True
        return False

    def _prepare(self, config: TritonConfig, arguments: Arguments, unzeroed: Container[str] = ()) -> None:
        tunable = self._tunable
        tunable.run_config_hook(config, arguments)
        if tunable.pre_hook:
            tunable.pre_hook({**arguments, **config.all_kwargs()})
        else:
            for tensor in tensors_in([arguments.get(name) for name in tunable.reset_to_zero if name not in unzeroed]):
                tensor.zero_()

    def _launch(self, config: TritonConfig, arguments: Arguments) -> None:
        from foretune.kernels.backends.gpu.compiler import cause_of

        try:
            # The arguments include the signature's defaults, which a config overrides.
            self._tunable.kernel.run(**{**arguments, **config.all_kwargs()})
        except Exception as error:
            if self._tunable.post_hook:
                self._tunable.post_hook({**arguments, **config.all_kwargs()}, exception=error)
            if isinstance(error, triton_internals.TritonError):
                raise CompileError(cause_of(error)) from error
            raise

    def _defaults(self, count: int) -> Iterator[TritonConfig]:
        return itertools.islice(self._tunable.candidates.defaults(self.arguments), count)

    def _from_reference(self) -> dict[Slot, Tensor]:
        arguments = self._memory.bind(self._memory.copy())
        for config in self._defaults(1):
            self._prepare(config, arguments)
        try:
            with torch.no_grad():
                return self._tunable.expected(arguments)
        except ForetuneError:
            raise
        except Exception as error:
            raise DefinitionError(f"the reference of {self._tunable.name} failed: {first_line(error)}") from error

    def _from_default(self) -> dict[Slot, Tensor]:
        cause = "no config is valid"
        way_out = "so there is nothing to check against" + ("" if self._tunable.is_adopted else "; give a reference=")
        for config in self._defaults(MAX_ATTEMPTS):
            try:
                run = self._run(config)
            except CompileError as error:
                cause = f"no default config can be launched ({error})"
                continue
            if changed := run.changed():
                self._default = config
                return {slot: run.after[slot] for slot in changed}
            raise NothingWrittenError(f"the default config writes nothing, {way_out}")
        raise DefinitionError(f"{cause}, {way_out}")


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_uninitialised(tensor: Tensor) -> bool:
    return tensor.dtype != torch.bool and same_bits(tensor, torch.full_like(tensor, poison(tensor.dtype)))
