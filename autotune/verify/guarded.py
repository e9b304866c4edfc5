"""The check of every kernel: run it on guarded copies of its tensors, and look at all that it changed."""

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foretune.autotune.failures import WrongResultError
from foretune.autotune.verify.tolerance import Expected
from foretune.kernels.triton_kernels.keys import Arguments, tensors_in

Slot = tuple[str, int]
"""An argument's name, and which of its tensors."""

Action = Callable[[dict[str, Any]], object]
"""Something done to a copy of the arguments."""

# A multiple of every alignment that a kernel is specialised on.
_GUARD = 2**14


class WrongOutputError(WrongResultError):
    """`slots` are the tensors that don't hold what they should: outputs, or else inputs that were changed."""

    def __init__(self, message: str, slots: Sequence[Slot] = ()) -> None:
        super().__init__(message)
        self.slots = slots


class _Place(NamedTuple):
    arena: int
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


class Guarded:
    """Copies each storage among the arguments into an arena of bytes, between two guard bands.

    Whole storages are copied, so strides, offsets and aliases stay as they were. The originals are only ever read.
    `slack` widens the band after each by that share of its size.
    """

    def __init__(self, arguments: Arguments, slack: float = 0.0) -> None:
        self.originals = tensors_by_slot(arguments)
        self._storages: list[Tensor] = []
        self._slack = slack
        known: dict[tuple[torch.device, int], int] = {}

        def place(tensor: Tensor) -> _Place:
            storage = tensor.untyped_storage()
            index = known.setdefault((tensor.device, storage.data_ptr()), len(known))
            if index == len(self._storages):
                self._storages.append(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage))
            offset = int(tensor.storage_offset()) + _GUARD // tensor.itemsize
            return _Place(index, tensor.dtype, tensor.shape, tensor.stride(), offset)

        self._template = {name: _replace(value, Tensor, place) for name, value in arguments.items()}

    def copy(self) -> list[Tensor]:
        """Fresh arenas."""
        arenas = []
        for index, content in enumerate(self._storages):
            arena = content.new_empty((3 + int(len(content) * (1 + self._slack)) // _GUARD) * _GUARD)
            before, inside, after = _parts(arena, len(content))
            before.fill_(_guard_byte(index))
            inside.copy_(content)
            after.fill_(_guard_byte(index))
            arenas.append(arena)
        return arenas

    def bind(self, arenas: Sequence[Tensor]) -> dict[str, Any]:
        """The arguments, with their tensors in `arenas`."""

        def view(place: _Place) -> Tensor:
            typed = arenas[place.arena].view(place.dtype)
            return typed.as_strided(place.shape, place.strides, place.offset)

        return {name: _replace(value, _Place, view) for name, value in self._template.items()}

    def run(self, launch: Action, prepare: Action | None = None) -> "Effects":
        """Launch on a fresh copy. What `prepare` does to the copy first is not the kernel's doing."""
        arenas = self.copy()
        arguments, before = self.bind(arenas), list(self._storages)
        tensors, earlier = tensors_by_slot(arguments), dict(self.originals)
        if prepare:
            prepare(arguments)
            # Only what was changed is copied again, since a storage may take most of the device's memory.
            edited = [i for i, x in enumerate(before) if not same_bits(_parts(arenas[i], len(x))[1], x)]
            kept = [arena.clone() if i in edited else arena for i, arena in enumerate(arenas)]
            for index in edited:
                before[index] = _parts(kept[index], len(before[index]))[1]
            earlier |= {
                slot: x for slot, x in tensors_by_slot(self.bind(kept)).items() if not x.is_set_to(tensors[slot])
            }
        launch(arguments)
        return Effects(tensors, earlier, arenas, before)


class Effects(NamedTuple):
    """The tensors after a launch and before it, and likewise the memory that they lie in."""

    after: dict[Slot, Tensor]
    before: dict[Slot, Tensor]
    arenas: list[Tensor]
    storages: list[Tensor]

    def changed(self) -> list[Slot]:
        return [slot for slot, tensor in self.after.items() if not same_bits(tensor, self.before[slot])]

    def check(self, expected: Mapping[Slot, Expected], scratch: Collection[Slot] = ()) -> None:
        """Raise a `WrongOutputError` unless the outputs are as `expected`, and only they and `scratch` were written.

        This undoes the launch's writes.
        """
        wrong = {slot: cause for slot, right in expected.items() if (cause := right.mismatch(self.after[slot]))}
        for slot in {*expected, *scratch}:
            without_repeats(self.after[slot]).copy_(without_repeats(self.before[slot]))
        parts = [_parts(arena, len(old)) for arena, old in zip(self.arenas, self.storages, strict=True)]
        is_kept = all(same_bits(inside, old) for (_, inside, _), old in zip(parts, self.storages, strict=True))
        changed = [] if is_kept else self.changed()
        is_inside = all(
            bool((torch.cat([low, high]) == _guard_byte(index)).all()) for index, (low, _, high) in enumerate(parts)
        )
        if not (is_inside and (is_kept or changed)):
            raise WrongOutputError("it wrote outside its tensors")
        if changed:
            raise WrongOutputError(f"it changed its input {changed[0][0]}", [*changed, *wrong])
        for (name, _), cause in wrong.items():
            raise WrongOutputError(f"{name}: {cause}", list(wrong))


def tensors_by_slot(arguments: Arguments) -> dict[Slot, Tensor]:
    return {(name, i): x for name, value in arguments.items() for i, x in enumerate(tensors_in(value))}


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Equality that holds for NaN too."""
    flat = [without_repeats(x).contiguous().reshape(-1) for x in (a, b)]
    flat = [x.as_strided(x.shape, (1,)).view(torch.uint8) for x in flat]
    # As few integers as possible, since the comparison's time and memory go by their count.
    width = math.gcd(8, *(n for x in flat for n in (len(x), int(x.storage_offset()))))
    return torch.equal(*(x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[width]) for x in flat))


def without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor's distinct elements, which unlike the whole can be written."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _parts(arena: Tensor, size: int) -> Sequence[Tensor]:
    return arena.tensor_split((_GUARD, _GUARD + size))


def _guard_byte(index: int) -> int:
    """As floats these are NaN or huge, which shows a stray read. They differ by arena, which shows a stray copy."""
    return 0xFF - index % 64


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
