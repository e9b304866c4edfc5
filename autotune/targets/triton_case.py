"""One set of arguments for a user's kernel, and the judging of what a config does with them."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from foretune.autotune.failures import CandidateError, Failure, WrongResultError, failure_of
from foretune.autotune.targets.base import Timed
from foretune.autotune.targets.triton_runs import Runner
from foretune.autotune.verify.agreement import Dissenters, Results, Run, Tolerances
from foretune.autotune.verify.guarded import Effects, Slot, fills_its_storage, same_bits
from foretune.autotune.verify.tolerance import WithinTolerance, poison, usual_tolerance
from foretune.kernels.errors import DefinitionError
from foretune.kernels.spec import knobs_key
from foretune.kernels.triton_kernels.candidates import describe
from foretune.kernels.triton_kernels.definition import TritonSpec
from foretune.kernels.triton_kernels.keys import Launch, TritonConfig
from foretune.kernels.triton_kernels.launcher import MAX_ATTEMPTS


class Program(NamedTuple):
    """What comes with the arguments of a running program. `exempt` names those that go unchecked.

    `mark(step)` is called before a config runs, and raises a `CandidateError` if that one has ended a process before.
    """

    exempt: Collection[str]
    mark: Callable[[str], None]


class LaunchCase:
    """Outputs that the reference names must match it. All else that a config writes is compared with the `basis`.

    That is the default config, or the next if the default fails.
    """

    def __init__(self, spec: TritonSpec, launch: Launch, slack: float = 0.0, program: Program | None = None) -> None:
        self._spec, self.launch, self._program = spec, launch, program
        self.runner = Runner(spec, launch, slack)
        self._tensors = tensors = self.runner.memory.originals
        self._declared = {*spec.autotuner.reset_to_zero, *spec.autotuner.restore_value}
        values = self.runner.reference(next(self._defaults(), None)) if spec.reference else {}
        self._written = {slot for slot in tensors if slot[0] in spec.usage.written or slot in values}
        self._referenced = {slot for slot in tensors if slot in values}
        unchecked = {slot for slot in tensors if self._is_scratch(slot)}
        self._expected = {
            slot: WithinTolerance(value, tensors[slot].dtype, spec.tolerance)
            for slot, value in values.items()
            if slot not in unchecked
        }
        self._inputs = {slot for slot in tensors if self._is_input(slot)}
        self._poisoned = {slot for slot in self._written if self._may_be_poisoned(slot)}
        # A reference in a coarser dtype than its output's leaves room for configs to differ by more than they should.
        exact = {
            slot
            for slot, value in values.items()
            if spec.tolerance is not None or usual_tolerance(value.dtype) <= usual_tolerance(tensors[slot].dtype)
        }
        ignored = {*exact, *unchecked, *((name, ~index) for name, index in unchecked)}
        self._dissenters = Dissenters(_tolerances(spec, [*tensors.values(), *values.values()]), ignored)
        self._compared = self._written - unchecked - self._inputs
        self.basis: TritonConfig | None = None
        self._results: Results | None = None
        # For an output that may start out otherwise at another launch: the elements that the basis gets right anyway.
        self._overwritten: dict[Slot, Tensor] = {}
        # Where the reference settles everything, a default that crashes is one more candidate that does.
        settled = {slot for slot in self._poisoned & exact if fills_its_storage(tensors[slot])}
        if not values or self._compared - settled:
            self._find_basis()

    def _is_scratch(self, slot: Slot) -> bool:
        if self._program:
            return slot[0] in self._program.exempt
        is_spare = bool(self._referenced) and slot not in self._referenced and _is_uninitialised(self._tensors[slot])
        return is_spare and slot[0] in self._declared | self._spec.usage.read

    def _is_input(self, slot: Slot) -> bool:
        """Whether the kernel's author has said that it isn't written. A program's tensors come with no such word."""
        if self._program or not self._referenced or slot[0] in self._declared or _is_uninitialised(self._tensors[slot]):
            return False
        return not self._referenced.intersection(self.runner.memory.aliases(slot))

    def _is_read(self, slot: Slot) -> bool:
        aliases = self.runner.memory.aliases(slot)
        return any(alias not in self._written or alias[0] in self._spec.usage.read for alias in aliases)

    def _may_be_poisoned(self, slot: Slot) -> bool:
        """Whether nothing should depend on what an output holds, which may be the answer from an earlier launch."""
        tensor = self._tensors[slot]
        if slot[0] in self._spec.autotuner.reset_to_zero or _is_blank(tensor):
            return False
        if slot not in self._expected:
            return tensor.dtype != torch.bool and not self._is_read(slot)
        if slot[0] in self._declared or not self._referenced.issuperset(self.runner.memory.aliases(slot)):
            return False
        return not self._is_read(slot) or self._expected[slot].mismatch(tensor) is None

    def _find_basis(self) -> None:
        failure = None
        for config in self._defaults():
            try:
                self.check(config)
                return
            except DefinitionError:
                raise
            except Exception as error:
                if (failure := failure_of(error)).spoils_process:
                    raise
        # After wrong ones, the first candidate that passes will do.
        if not self._referenced and (failure is None or failure.kind != "wrong"):
            cause = f"no default config can be launched ({failure.cause})" if failure else "no config is valid"
            raise self._no_basis(cause)

    def _no_basis(self, cause: str) -> DefinitionError:
        way_out = "" if self._spec.is_adopted else "; give a reference="
        return DefinitionError(f"{cause}, so there is nothing to check against{way_out}")

    def _defaults(self) -> Iterator[TritonConfig]:
        for config in itertools.islice(self._spec.defaults(self.launch), MAX_ATTEMPTS):
            with contextlib.suppress(CandidateError):  # It ended an earlier start of the program.
                if self._program:
                    self._program.mark(knobs_key(self._spec.candidates.knobs_of(config)))
                yield config

    def run(self, config: TritonConfig, unzeroed: Collection[Slot] = ()) -> Effects:
        return self._runs_of(config, unzeroed)(1.0)

    def _runs_of(self, config: TritonConfig, unzeroed: Collection[Slot] = ()) -> Run:
        # With no reference to `self`, since a cycle would keep the copies alive.
        right = {slot: expected.value for slot, expected in self._expected.items()}
        poisoned = {slot: right.get(slot) for slot in (*self._poisoned, *unzeroed)}
        return functools.partial(self.runner.run, config, poisoned, unzeroed=unzeroed)

    def check(self, config: TritonConfig) -> None:
        """Raise a `WrongResultError` if `config` is wrong, and a `CandidateError` if it only differs from the basis."""
        ran = self.run(config)
        try:
            ran.check(self._expected, self._inputs | self._untouched_surroundings())
        except WrongResultError as error:
            raise WrongResultError(f"{error}{self._hint(ran)}") from None
        if self._results is None:
            self._take_as_basis(config, ran)
            return
        if differences := self._results.differences(self._runs_of(config), ran):
            name = describe(self._spec.candidates.knobs_of(config))
            difference = next(iter(differences.values())) + self._advice(differences)
            if "sum" in self._spec.usage.calls and self._results.are_regrouped(ran, differences):
                raise CandidateError(Failure("layout", difference))
            cause = self._dissenters.cause_of(name, self._runs_of(config), ran, difference)
            raise CandidateError(Failure("disputed", cause))
        for slot, unsettled in self._unsettled(config, ran, self._overwritten).items():
            if (unsettled & self._overwritten[slot]).any():
                raise WrongResultError(
                    f"it relies on what {slot[0]} held, and the default config doesn't; a launch doesn't zero it, "
                    "so list it in reset_to_zero and make it with torch.zeros"
                )

    def _untouched_surroundings(self) -> set[Slot]:
        """The storage around the reference's outputs and around inputs, where a right config has left it alone."""
        around = {(name, ~index) for name, index in (*self._expected, *self._inputs)}
        return around - self._results.expected.keys() if self._results else set()

    def _take_as_basis(self, config: TritonConfig, ran: Effects) -> None:
        if not (ran.changed or self._referenced):
            # The outputs may hold the answer. Integers are left, since they may be indices or locks.
            self._poisoned |= {slot for slot in self._written if self._tensors[slot].is_floating_point()}
            if not (ran := self.run(config)).changed:
                raise self._no_basis("the default config writes nothing")
        doubtful = {slot for slot in self._compared if self._may_start_otherwise(slot, ran)}
        with contextlib.suppress(WrongResultError):  # Then it needs what they hold.
            if doubtful.difference(ran.changed):  # Some may be inputs, whose poison would reach the outputs.
                doubtful.intersection_update(self.run(config, doubtful).changed)
            unsettled = self._unsettled(config, ran, doubtful)
            self._overwritten = {slot: ~mask for slot, mask in unsettled.items() if not mask.all()}
        self.basis = config
        self._results = Results(self._runs_of(config), ran, self._dissenters.tolerances, self._dissenters.ignored)

    def _may_start_otherwise(self, slot: Slot, ran: Effects) -> bool:
        """Whether an output may hold zeros or the answer by luck, or only because Triton resets it for a new key."""
        given, spec = self._tensors[slot], self._spec
        if slot in self._poisoned or not self._written.issuperset(self.runner.memory.aliases(slot)):
            return False
        if self._is_read(slot) and not (given.is_floating_point() or _is_uninitialised(given)):
            return False
        if slot[0] in spec.autotuner.reset_to_zero or (spec.hook("pre_hook") and self._is_read(slot)):
            return not same_bits(given, ran.before[slot])
        return slot not in ran.changed or given.dtype == torch.bool or _is_blank(ran.before[slot])

    def _unsettled(self, config: TritonConfig, ran: Effects, slots: Collection[Slot]) -> dict[Slot, Tensor]:
        """Which elements of these outputs come out otherwise than in `ran`, if they start out poisoned."""
        after = self.run(config, unzeroed=slots).after if slots else {}
        # Loosely, since atomics may round differently each time.
        loosely = Tolerances(max(usual_tolerance(torch.bfloat16), self._spec.tolerance or 0.0))
        return {slot: loosely.expect(ran.after[slot]).wrong(after[slot]) for slot in slots}

    def _hint(self, ran: Effects) -> str:
        if self._inputs.intersection(ran.changed):
            return "; if that is an output, return it from the reference"
        held = (
            slot for slot in self._poisoned.intersection(self._expected) if not _is_uninitialised(self._tensors[slot])
        )
        if any(self._expected[slot].mismatch(ran.after[slot]) for slot in held):
            return "; if the kernel relies on what it held, list it in reset_to_zero or restore_value"
        return ""

    def _advice(self, slots: Collection[Slot]) -> str:
        if self._program:
            flags = " ".join(dict.fromkeys(f"--exempt {self._spec.name}:{name}" for name, _ in slots))
            return f"; if the layout of that output depends on the config, give {flags}"
        advice = "; a reference= that returns it in its own dtype would tell which is right"
        if self._referenced and self._referenced.isdisjoint(slots):
            advice += "; if it is scratch, make it with torch.empty and list it in restore_value"
        return advice

    def timed(self, config: TritonConfig) -> Timed:
        spec = self._spec
        # Repeated launches would run a counter past the end of whatever it indexes.
        changed = {*self._referenced, *(self._results.expected if self._results else ())} - self._poisoned
        counters = {slot for slot in changed if slot[0] in spec.usage.read}
        restored = [
            slot
            for slot, tensor in self._tensors.items()
            if slot[0] in spec.autotuner.restore_value or (slot in counters and not tensor.is_floating_point())
        ]
        return self.runner.timed(config, restored)


def _tolerances(spec: TritonSpec, tensors: Collection[Tensor]) -> Tolerances:
    if spec.tolerance is not None:
        return Tolerances(spec.tolerance)
    dtypes = {x.dtype for x in tensors if x.is_floating_point() and x.itemsize > 1}
    least = 0.0
    if "dot" in spec.usage.calls and torch.float32 in dtypes:
        # TF32 has the bits of a float16. It cuts the rest off, so its errors lean one way, as a lost term's do.
        dtypes.add(torch.float16)
        least = 0.0 if "ieee" in inspect.getsource(spec.jitted.fn) else torch.finfo(torch.float16).eps
    return Tolerances(None, least, max(map(usual_tolerance, dtypes), default=0.0))


def _is_uninitialised(tensor: Tensor) -> bool:
    """Whether `inputs` made it with `torch.empty`."""
    return _is_full_of(tensor, [poison(tensor.dtype)])


def _is_blank(tensor: Tensor) -> bool:
    """Whether it was filled with a value that a config may count on where it has nothing to write."""
    return _is_full_of(tensor, [0, -1, -math.inf, math.inf])


def _is_full_of(tensor: Tensor, values: Collection[float]) -> bool:
    if tensor.dtype == torch.bool or not tensor.numel():
        return False
    first = tensor[(0,) * tensor.ndim]
    return first.item() in values and same_bits(tensor.contiguous(), first.expand_as(tensor).contiguous())
