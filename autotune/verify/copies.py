"""Copies of a launch's tensors, so that no candidate ever touches the ones that the user's function returned."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foretune.kernels.triton_kernels.keys import Arguments

# A multiple of every alignment that a kernel is specialised on.
_GUARD = 2**14


class _Place(NamedTuple):
    arena: int
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


class Memory:
    """Each storage among the arguments, as an arena of bytes between two guard bands.

    Whole storages are copied, so strides, offsets and aliases stay as they were. `slack` widens the band after
    each by that share of its size.
    """

    def __init__(self, arguments: Arguments, slack: float = 0.0) -> None:
        self.pristine: list[Tensor] = []
        known: dict[tuple[torch.device, int], int] = {}

        def place(tensor: Tensor) -> _Place:
            storage = tensor.untyped_storage()
            index = known.setdefault((tensor.device, storage.data_ptr()), len(known))
            if index == len(self.pristine):
                content = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
                bands = 2 + int(len(content) * (1 + slack)) // _GUARD + 1
                # As floats these bytes are NaN or huge, which shows a stray read. They differ between arenas,
                # which shows a stray copy.
                arena = content.new_full((bands * _GUARD,), 0xFF - index % 64)
                arena[_GUARD : _GUARD + len(content)] = content
                self.pristine.append(arena)
            offset = int(tensor.storage_offset()) + _GUARD // tensor.itemsize
            return _Place(index, tensor.dtype, tensor.shape, tensor.stride(), offset)

        self._template = {name: _replace(value, Tensor, place) for name, value in arguments.items()}

    def copy(self) -> list[Tensor]:
        return [arena.clone() for arena in self.pristine]

    def bind(self, arenas: Sequence[Tensor]) -> dict[str, Any]:
        """The arguments, with their tensors in `arenas`."""

        def view(place: _Place) -> Tensor:
            typed = arenas[place.arena].view(place.dtype)
            return typed.as_strided(place.shape, place.strides, place.offset)

        return {name: _replace(value, _Place, view) for name, value in self._template.items()}


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Equality that holds for NaN too."""
    return torch.equal(*(x.contiguous().reshape(-1).view(torch.uint8) for x in (a, b)))


def _replace(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple | list):
        items = [_replace(item, kind, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(getattr(value, "base", None), kind):
        # A tensor descriptor or a reinterpreted tensor. A config's hook may edit its fields.
        wrapper = copy.copy(value)
        for name, field in vars(value).items():
            setattr(wrapper, name, _replace(field, kind, change))
        return wrapper
    return value
