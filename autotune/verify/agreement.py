"""Comparing configs with each other, for outputs that have no reference."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from foretune.autotune.verify.guarded import Effects, Slot, same_bits
from foretune.autotune.verify.tolerance import WithinTolerance, usual_tolerance

Run = Callable[[float], Effects]
"""Launches one config, on inputs that `nudge` has changed with the given scale."""

# Unevenly spaced, and far enough apart to move a bfloat16. Below 1, so that a float that is an index stays in range.
_SCALES = (0.9917, 0.9854, 0.9762, 0.9638, 0.9522, 0.9414)
_NOISE_MARGIN = 3
# A config that differs from the default is compared with a new run of each group's first, so a group holds no tensor.
_MOST_GROUPS = 8


def nudge(tensor: Tensor, scale: float) -> None:
    """Multiply each float by its own factor between `scale` and 1, which is the same at every call."""
    if scale != 1 and tensor.is_floating_point() and tensor.itemsize > 1:
        generator = torch.Generator(tensor.device).manual_seed(0)
        tensor.mul_(torch.empty_like(tensor, dtype=torch.float32).uniform_(scale, 1, generator=generator))


class Tolerances(NamedTuple):
    """An output is held to `given`, or else to its own dtype's tolerance, and to no less than `least` in float32.

    Up to `rounding` is allowed where the difference proves to be rounding error.
    """

    given: float | None
    least: float = 0.0
    rounding: float = 0.0

    def expect(self, value: Tensor) -> WithinTolerance:
        usual = max(usual_tolerance(value.dtype), self.least if value.dtype == torch.float32 else 0.0)
        return WithinTolerance(value, value.dtype, usual if self.given is None else self.given)


class Results:
    """What one config wrote, other than to the arguments that are `ignored`."""

    def __init__(self, run: Run, ran: Effects, tolerances: Tolerances, ignored: Container[Slot]) -> None:
        self.run, self._tolerances, self._ignored = run, tolerances, ignored
        self.expected = {slot: tolerances.expect(ran.after[slot]) for slot in ran.changed if slot not in ignored}

    def differences(self, run: Run, ran: Effects) -> dict[Slot, str]:
        """How each tensor differs after another config's launch, where it does by more than rounding."""
        found, slight = {}, {}
        for slot, out in ran.after.items():
            if slot in self._ignored or (slot not in self.expected and slot not in ran.changed):
                continue
            expected = self.expected.get(slot) or self._tolerances.expect(ran.before[slot])
            if not same_bits(out, expected.value) and (cause := expected.mismatch(out)):
                found[slot] = f"{slot[0]}{', beyond its view' * (slot[1] < 0)}: {cause}"
                if 0 < expected.tolerance < self._tolerances.rounding:
                    deviations = expected.deviations(out)
                    if deviations.abs().max() <= self._tolerances.rounding:
                        slight[slot] = deviations
        rounded = self._rounded(run, slight)
        return {slot: cause for slot, cause in found.items() if slot not in rounded}

    def are_regrouped(self, ran: Effects, slots: Iterable[Slot]) -> bool:
        """Whether these outputs hold partial sums, and each of one config's is the sum of a run of the other's.

        The two then confirm each other, though only the caller knows whether it can take either layout.
        """
        return all(slot in self.expected and self._is_regrouped(ran, slot) for slot in slots)

    def _is_regrouped(self, ran: Effects, slot: Slot) -> bool:
        expected, before, theirs = self.expected[slot], ran.before[slot], ran.after[slot]
        if not theirs.is_floating_point() or theirs.itemsize < 2:
            return False
        tolerance = max(expected.tolerance, self._tolerances.rounding)
        for axis in range(theirs.ndim):
            a, b = (_written_slices(after, before, axis) for after in (expected.value.view(theirs.shape), theirs))
            if _sums_runs(*((a, b) if len(a) < len(b) else (b, a)), tolerance):
                return True
        return False

    def _rounded(self, run: Run, deviations: dict[Slot, Tensor]) -> set[Slot]:
        """The slots whose deviations are rounding errors.

        A kernel may round intermediate values to its inputs' dtype, or may not. Such errors come out quite
        differently when the inputs change a little, whereas the error from a lost term stays as it is.
        """
        rounded: set[Slot] = set()
        for scale in _SCALES:
            if not (left := deviations.keys() - rounded):
                break
            ran = self.run(scale)
            expected = {slot: self._tolerances.expect(ran.after[slot]) for slot in left}
            del ran
            after = run(scale).after
            for slot, ours in expected.items():
                noise = (ours.deviations(after[slot]) - deviations[slot]).nan_to_num(0.0, 0.0, 0.0).abs().max()
                if deviations[slot].abs().max() <= ours.tolerance + _NOISE_MARGIN * noise:
                    rounded.add(slot)
        return rounded


def _written_slices(after: Tensor, before: Tensor, axis: int) -> Tensor:
    """The slices along `axis` up to the last that was written, with zeros for what wasn't."""
    is_written = ~(after.eq(before) | (after.isnan() & before.isnan())).movedim(axis, 0)
    last = max(is_written.reshape(len(is_written), -1).any(1).nonzero().flatten().tolist(), default=0)
    return after.movedim(axis, 0).double().where(is_written, 0.0)[: last + 1]


def _sums_runs(coarse: Tensor, fine: Tensor, tolerance: float) -> bool:
    """Whether the slices of `coarse` are the sums of equal runs of those of `fine`."""
    # Blocks are powers of two, so the length of a run is one too.
    run = 1 << (-(-len(fine) // len(coarse)) - 1).bit_length()
    if run == 1 or -(-len(fine) // run) != len(coarse):
        return False
    runs = torch.cat([fine, fine.new_zeros(run * len(coarse) - len(fine), *fine.shape[1:])]).unflatten(0, (-1, run))
    sizes = runs.abs().sum(1)
    return bool(((runs.sum(1) - coarse).abs() <= tolerance * (sizes + sizes.mean())).all())


@dataclass
class Dissenters:
    """The configs that differ from the default, in groups that agree. Each group is known by its cause."""

    tolerances: Tolerances
    ignored: Container[Slot]
    _firsts: dict[str, Run] = field(default_factory=dict)

    def cause_of(self, name: str, run: Run, ran: Effects, difference: str) -> str:
        """The cause of the group that the config `name` joins. A new group's is its `difference` from the default."""
        for cause, first in list(self._firsts.items())[:_MOST_GROUPS]:
            if not Results(first, first(1.0), self.tolerances, self.ignored).differences(run, ran):
                return cause
        cause = f"with {name}, {difference}" if difference in self._firsts else difference
        self._firsts[cause] = run
        return cause
