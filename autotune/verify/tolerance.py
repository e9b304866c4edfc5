"""The two rules for how close an output must be to what was expected."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Finite, so that it can't pass for a NaN that should survive, and exact even with two bits of mantissa.
_POISON = -12288
_PIECE = 2**22
_SCALE_SAMPLES, _FEWEST_SAMPLES = 4099, 64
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
        self.tolerance = tolerance if tolerance is not None and usual else usual
        self._width = value.shape[-1] if value.ndim > 1 else 0

    def first_wrong(self, flat: Tensor) -> tuple[int, str] | None:
        if not (wrong := self.wrong(flat)).any():
            return None
        index = int(wrong.view(torch.uint8).argmax())
        wanted = self.value[index].item()
        if wanted == poison(flat.dtype) and flat.dtype != torch.bool:
            return index, "left unwritten"
        return index, f"{wanted:.9g}" + (f" (tolerance {self.tolerance:.2g})" if self.tolerance else "")

    def wrong(self, out: Tensor) -> Tensor:
        """Whether each element is wrong, as a flat tensor."""
        if not out.is_floating_point():
            return out.reshape(-1) != self.value.to(out.device)
        return torch.cat([~(piece.abs() <= self.tolerance) for piece in self._deviations(out, self.tolerance)])

    def deviations(self, out: Tensor) -> Tensor:
        """The least tolerance that each element of a floating-point `out` needs, with the sign of its error."""
        return torch.cat([piece.float() for piece in self._deviations(out, 0.0)])

    def _deviations(self, out: Tensor, negligible: float) -> Iterator[Tensor]:
        """Those up to `negligible` may be overstated, which mostly spares finding the rows' typical sizes."""
        for number, pair in enumerate(zip(out.reshape(-1).split(_PIECE), self.value.split(_PIECE), strict=True)):
            got, wanted = (piece.to(out.device, torch.float64) for piece in pair)
            is_equal = (got == wanted) | (got.isnan() & wanted.isnan())
            found = ((got - wanted) / (wanted.abs() + self._floor)).masked_fill_(is_equal, 0.0)
            if self._width >= _SHORTEST_ROW and (found.abs() > negligible).any():
                rows = (number * _PIECE + torch.arange(len(got), device=out.device)) // self._width
                floors = self._row_floors.to(out.device)[rows]
                found = ((got - wanted) / (wanted.abs() + floors)).masked_fill_(is_equal, 0.0)
            yield found

    @functools.cached_property
    def _floor(self) -> float:
        """The median size, which a few masked values of -1e9 don't move."""
        sizes = _sample_sizes(self.value[:: len(self.value) // _SCALE_SAMPLES | 1])
        if len(sizes) < _FEWEST_SAMPLES:  # Little of the output was written.
            sizes = torch.cat([_sample_sizes(piece) for piece in self.value.split(_PIECE)])
        return (float(_medians(sizes)) if len(sizes) else 0.0) + torch.finfo(self.value.dtype).tiny

    @functools.cached_property
    def _row_floors(self) -> Tensor:
        pieces = self.value.view(-1, self._width).split(max(_PIECE // self._width, 1))
        medians = torch.cat([_medians(_sizes(piece)) for piece in pieces])
        return medians.where(medians <= _LARGEST_ROW_RATIO * self._floor, 0.0).clamp(min=self._floor)


def _sizes(values: Tensor) -> Tensor:
    """Their magnitudes, with zero for those that are unwritten or not finite."""
    wide = values.double()
    return wide.abs().where(wide.isfinite() & (wide != poison(values.dtype)), 0.0)


def _sample_sizes(values: Tensor) -> Tensor:
    sizes = _sizes(values)
    sizes = sizes[sizes > 0]
    return sizes[:: len(sizes) // _SCALE_SAMPLES | 1].clone()


def _medians(sizes: Tensor) -> Tensor:
    # On CUDA, `median` along an axis raises in a program that asks for deterministic algorithms.
    return sizes.sort().values[..., (sizes.shape[-1] - 1) // 2]
