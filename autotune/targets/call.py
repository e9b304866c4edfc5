"""Any `KernelSpec`, run and checked through its own `run` and `run_reference`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foretune.autotune.failures import WrongResultError
from foretune.autotune.targets.base import DeviceProblem, Timed
from foretune.autotune.verify.guarded import Effects, Guarded, Slot
from foretune.autotune.verify.tolerance import WithinTolerance
from foretune.kernels.spec import Arguments, Knobs
from foretune.kernels.triton_kernels.keys import tensors_in


@dataclass(eq=False)
class CallProblem(DeviceProblem):
    """Each call gets guarded copies of `arguments`, which are a running program's, or else the spec's own."""

    arguments: Arguments | None = None

    # A step may have to compile.
    time_limit_s = 180.0

    def __post_init__(self) -> None:
        self.may_draw_random = self.spec.may_draw_random

    def open(self) -> None:
        self._memory = Guarded(self.arguments or self.spec.arguments(self.problem, self.device))
        ran = self._run(lambda arguments: self.spec.run_reference(self.problem, self.model, arguments))
        self._forms = _forms(ran)
        self._expected = {
            slot: WithinTolerance(ran.after[slot], ran.after[slot].dtype, self.spec.tolerance) for slot in ran.changed
        }

    def _run(self, call: Callable[[Arguments], Any]) -> Effects:
        """The tensors that the call returns count among those that it changed."""
        with torch.no_grad():
            results = tensors_in(call(self._memory.bind(arenas := self._memory.copy())))
        ran = self._memory.effects(arenas)
        returned = {("its result", index): tensor for index, tensor in enumerate(results)}
        return Effects(ran.after | returned, ran.before, [*ran.changed, *returned])

    def verify(self, config: Knobs) -> None:
        ran = self._run(lambda arguments: self.spec.run(config, arguments))
        if _forms(ran) != self._forms:
            raise WrongResultError("its results differ from the reference's in number, shape or dtype")
        ran.check(self._expected, ran.after.keys() - self._expected.keys())

    def timed(self, config: Knobs) -> Timed:
        return timed_on_copies(lambda arenas: self.spec.timed(config, self._memory.bind(arenas)), self._memory.copy())


def timed_on_copies(make: Callable[[Sequence[Tensor]], Callable[[], object]], arenas: Sequence[Tensor]) -> Timed:
    """`make` is called once for `arenas`, and once for each copy that a timer makes, before its first sample."""
    # The arenas are held, so that their ids stay theirs.
    made = {tuple(map(id, arenas)): (make(arenas), arenas)}

    def call(*copies: Tensor) -> None:
        if (key := tuple(map(id, copies))) not in made:
            made[key] = make(copies), copies
        made[key][0]()

    return Timed(call, tuple(arenas))


def _forms(ran: Effects) -> dict[Slot, object]:
    return {slot: (tensor.shape, tensor.dtype) for slot, tensor in ran.after.items()}
