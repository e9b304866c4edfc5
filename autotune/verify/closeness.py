"""How close an output of a user's kernel must be to what was expected."""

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


class Expected:
    """An element is right within `tolerance` times the sum of its own size and a typical element's.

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

    def mismatch(self, out: Tensor) -> str | None:
        """Describe the first wrong element, if any."""
        pieces = zip(out.reshape(-1).split(_PIECE), self.value.split(_PIECE), strict=True)
        for number, (got, wanted) in enumerate(pieces):
            wanted = wanted.to(got.device)
            wrong = self._wrong(got, wanted, self._floor).nonzero().flatten()
            if len(wrong) and self._tolerance and self._width >= _SHORTEST_ROW:
                floors = self._row_floors(number * _PIECE + wrong)
                still = self._wrong(got.double()[wrong], wanted.double()[wrong], floors)
                wrong = wrong[still]
            if len(wrong):
                index = int(wrong[0])
                place = f"element {number * _PIECE + index} of {out.numel()}"
                found, right = got[index].item(), wanted[index].item()
                if found == poison(out.dtype) and out.dtype != torch.bool:
                    return f"{place} was never written"
                beyond = f" (tolerance {self._tolerance:.2g})" if self._tolerance else ""
                return f"{place} is {found:.9g}, not {right:.9g}{beyond}"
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
