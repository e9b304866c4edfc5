"""Foretune's ops, of any family and on any backend, as things to tune."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from foretune.autotune.failures import CandidateError, Failure
from foretune.autotune.targets.base import DeviceProblem, Timed
from foretune.autotune.verify.verifier import Verifier, memory_needed, random_call
from foretune.kernels.backends import backend_named
from foretune.kernels.config import parse_config
from foretune.kernels.configs.lookup import Choice
from foretune.kernels.dtypes import parse_dtype
from foretune.kernels.errors import UsageError
from foretune.kernels.factory import Kernel, get_kernel
from foretune.kernels.op_spec import OpSpec
from foretune.kernels.ops.geometry import as_tuple
from foretune.kernels.spec import Knobs, knobs_key


@dataclass(eq=False)
class OpProblem(DeviceProblem):
    spec: OpSpec

    trials = 48

    def __post_init__(self) -> None:
        self.op, self._dtype = self.spec.op, parse_dtype(self.problem.dtype)
        self._backend = backend_named(self.model.backend)
        self._what = (self.op, self._dtype, self.problem.shape)

    def can_run(self, config: Knobs) -> bool:
        try:
            self.spec.check_config(self.problem, config, self.model)
        except UsageError:
            return False
        return True

    def remark(self) -> str:
        return "" if self.op.weight is None else "timed with weights that are in no cache, as in a model"

    def open(self) -> None:
        needed, free = memory_needed(*self._what), self._backend.free_memory(self.device)
        if needed > free:
            sizes = f"tuning it takes about {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB is free"
            raise CandidateError(Failure("out of memory", f"{sizes}; choose a smaller shape"))
        self._call = random_call(*self._what, self.device)
        self._verifier = Verifier(*self._what, self.device, self.model.units)
        self._verifier.prepare()

    def screen(self) -> list[tuple[Knobs, str]]:
        space = self.spec.template(self.model).space(*self._what, self.model)
        dropped = self._backend.screen(*self._what, space, self.device, self._verifier.shapes)
        return [(config.as_dict(), reason) for config, reason in dropped.items()]

    def _kernel(self, config: Knobs) -> Kernel:
        shape = self.problem.shape
        return get_kernel(self.op.name, self._dtype, shape, device=self.device, config=parse_config(config))

    def verify(self, config: Knobs) -> None:
        self._verifier.check(self._kernel(config).call)

    def confirm(self, config: Knobs) -> None:
        self._verifier.check_in_full(self._kernel(config).call)

    def timed(self, config: Knobs) -> Timed:
        return self._through(self._kernel(config))

    def into_existing_output(self, configs: Sequence[Knobs]) -> dict[str, Timed]:
        least = self._backend.fresh_pages_from
        if least is None or self.spec.bytes_moved(self.problem) < least:
            return {}
        call, tensors = self.timed(configs[0])
        out = call(*tensors)
        is_large = as_tuple(out)[0].nbytes >= least
        return {knobs_key(c): self._through(self._kernel(c), out) for c in configs} if is_large else {}

    def fallback(self) -> Timed:
        choice = Choice(parse_config(self.default()), "default", uses_torch=True)
        return self._through(Kernel(self.op, choice, self.model.backend))

    def _through(self, kernel: Kernel, out: object = None) -> Timed:
        call, (_, scalars, options, *_) = kernel.call, self._call
        return self._as_in_a_model(lambda *tensors: call(tensors, scalars, options, out))

    def baseline(self) -> Timed:
        reference, rest = self.op.reference, (*self._call.scalars, *self._call.options)
        # A function of our own on this side too, so that both sides pay for one.
        return self._as_in_a_model(lambda *tensors: reference(*tensors, *rest))

    def _as_in_a_model(self, call: Callable[..., object]) -> Timed:
        """`call`, with another copy of the op's weight each time."""
        at, tensors = self.op.weight, self._call.tensors
        if at is None or self._weights is None:
            return Timed(call, tensors)
        weights = self._weights
        return Timed(lambda *tensors: call(*tensors[:at], next(weights), *tensors[at + 1 :]), tensors)

    @functools.cached_property
    def _weights(self) -> Iterator[Tensor] | None:
        copies = self.timer().cold_copies(self._call.tensors[self.op.weight or 0])
        return itertools.cycle(copies) if len(copies) > 1 else None
