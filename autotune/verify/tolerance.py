"""The two rules for how close an output must be to what was expected."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Finite, so that it can't pass for a NaN that should survive, and exact even with two bits of mantissa.
_POISON = -12288
_PIECE = 2**22
_SCALE_SAMPLES = 4099
# A shorter row has no typical element.
_SHORTEST_ROW = 16
# A row that is larger still is mostly masks, such as -1e9. Attention's first row is sqrt(length) times the usual.
_LARGEST_ROW_RATIO = 256


def poison(dtype: torch.dtype) -> float:
    """A value that marks an element as unwritten."""
    if dtype == torch.bool:
        return True
    if dtype.is_floating_point or dtype.is_complex:
        return max(_POISON, torch.finfo(dtype).min)
    limits = torch.iinfo(dtype)
    return _POISON if limits.min < _POISON else min(limits.max, 2**31) - 6


def usual_tolerance(dtype: torch.dtype) -> float:
    """What another order of summation and a few roundings may cost. TF32 costs float32 more than this."""
    if not dtype.is_floating_point:
        return 0.0
    step = torch.finfo(dtype).eps
    return {1: step, 2: 4 * step, 4: 1e-4}.get(dtype.itemsize, 1e-10)


class Expected(ABC):
    """What an output must hold."""

    @abstractmethod
    def first_wrong(self, flat: Tensor) -> tuple[int, str] | None:
        """The index of the first wrong element, and what it should have been."""

    def mismatch(self, out: Tensor) -> str | None:
        """Describe the first wrong element, if any."""
        flat = out.reshape(-1)
        if (wrong := self.first_wrong(flat)) is None:
            return None
        place, found = f"element {wrong[0]} of {len(flat)}", flat[wrong[0]].item()
        if found == poison(out.dtype) and out.dtype != torch.bool:
            return f"{place} was never written"
        return f"{place} is {found:.9g}, not {wrong[1]}"


@dataclass(frozen=True)
class WithinBounds(Expected):
    """For an op, whose error is known at each element: it is right within `allowance` of any of the `answers`.

    They are flat and in float64, with the exact one first. A longer output must repeat them.
    """

    answers: Sequence[Tensor]
    allowance: Tensor

    def first_wrong(self, flat: Tensor) -> tuple[int, str] | None:
        exact = self.answers[0]
        low, high = (exact - self.allowance).float(), (exact + self.allowance).float()
        for number, piece in enumerate(flat.split(len(exact))):
            got = piece.float()
            doubtful = torch.clamp(got, low[: len(got)], high[: len(got)]).sub_(got).abs_()
            if float(doubtful.sum()) == 0:
                continue
            wrong = doubtful.nonzero()[:, 0]
            for answer in self.answers:
                found, wanted = got[wrong].double(), answer[wrong]
                near = (found - wanted).abs() <= self.allowance[wrong]
                wrong = wrong[~(near | (found == wanted) | (found.isnan() & wanted.isnan()))]
            if len(wrong):
                return number * len(exact) + int(wrong[0]), f"{float(exact[wrong[0]]):.9g}"
        return None


class WithinTolerance(Expected):
    """For any other kernel: an element is right within `tolerance` times its own size plus a typical element's.

    An absolute allowance would pass zeros for a long softmax, and a purely relative one fail sums that cancel.
    A row that is larger than the rest, as the first ones of causal attention are, goes by its own typical element.
    """

    def __init__(self, value: Tensor, dtype: torch.dtype, tolerance: float | None) -> None:
        usual = max(usual_tolerance(dtype), usual_tolerance(value.dtype)) if dtype.is_floating_point else 0.0
        self.value = value.detach().to(dtype, copy=True).reshape(-1)
        self._tolerance = tolerance if tolerance is not None and usual else usual
        self._floor, self._width = 0.0, value.shape[-1] if value.ndim > 1 else 0
        if self._tolerance:
            sizes = self.value[:: len(self.value) // _SCALE_SAMPLES | 1].double().abs()
            sizes = sizes[(sizes > 0) & sizes.isfinite() & (sizes != -poison(dtype))]
            # The median, which a few masked values of -1e9 don't move.
            self._floor = (float(sizes.median()) if len(sizes) else 0.0) + torch.finfo(dtype).tiny

    def first_wrong(self, flat: Tensor) -> tuple[int, str] | None:
        pieces = zip(flat.split(_PIECE), self.value.split(_PIECE), strict=True)
        for number, (got, wanted) in enumerate(pieces):
            wanted = wanted.to(got.device)
            wrong = self._wrong(got, wanted, self._floor).nonzero().flatten()
            if len(wrong) and self._tolerance and self._width >= _SHORTEST_ROW:
                floors = self._row_floors(number * _PIECE + wrong)
                still = self._wrong(got.double()[wrong], wanted.double()[wrong], floors)
                wrong = wrong[still]
            if len(wrong):
                beyond = f" (tolerance {self._tolerance:.2g})" if self._tolerance else ""
                return number * _PIECE + int(wrong[0]), f"{wanted[int(wrong[0])].item():.9g}{beyond}"
        return None

    def _row_floors(self, places: Tensor) -> Tensor:
        """The typical size in the row of each of `places`, which are in order."""
        rows = places // self._width
        first, last = int(rows[0]), int(rows[-1])
        medians = self.value.view(-1, self._width)[first : last + 1].double().abs().median(1).values
        floors = medians.where(medians <= _LARGEST_ROW_RATIO * self._floor, 0.0).clamp(min=self._floor)
        return floors.to(places.device)[rows - first]

    def _wrong(self, got: Tensor, wanted: Tensor, floor: float | Tensor) -> Tensor:
        if not got.is_floating_point():
            return got != wanted
        got, wanted = got.double(), wanted.double()
        right = (got == wanted) | (got.isnan() & wanted.isnan())
        if self._tolerance:
            allowance = self._tolerance * (wanted.abs() + floor)
            right |= ((got - wanted).abs() <= allowance) & wanted.isfinite()
        return ~right
