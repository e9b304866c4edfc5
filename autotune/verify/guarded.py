"""The check of every kernel: run it on guarded copies of its tensors, and look at all that it changed."""

import copy
import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foretune.autotune.failures import WrongResultError
from foretune.autotune.verify.tolerance import Expected
from foretune.kernels.spec import Arguments
from foretune.kernels.triton_kernels.keys import tensors_in

Slot = tuple[str, int]
"""An argument's name, and which of its tensors. The index `~i` stands for the storage around tensor `i`."""

OUTSIDE = "it wrote outside its tensors"

# A multiple of every alignment that a kernel is specialised on.
_GUARD = 2**14


class _Place(NamedTuple):
    arena: int
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    def within(self, memory: Tensor, start: int = 0) -> Tensor:
        """The tensor, if its storage's bytes lie in `memory` from `start` on."""
        typed = _typed(memory, self.dtype)
        return typed.as_strided(self.shape, self.strides, self.offset + start // self.dtype.itemsize)


class Effects(NamedTuple):
    """The tensors after a launch and before it, and the slots that it changed."""

    after: dict[Slot, Tensor]
    before: dict[Slot, Tensor]
    changed: list[Slot]

    def check(self, expected: Mapping[Slot, Expected], inputs: Container[Slot]) -> None:
        """Raise a `WrongResultError` unless the outputs are as `expected`, and the `inputs` as they were."""
        for name, index in self.changed:
            if (name, index) in inputs:
                raise WrongResultError(OUTSIDE if index < 0 else f"it changed its input {name}")
        for slot, right in expected.items():
            if cause := right.mismatch(self.after[slot]):
                raise WrongResultError(f"{slot[0]}: {cause}")


class Guarded:
    """Copies each storage among the arguments into an arena of bytes, between two guard bands.

    Whole storages are copied, so strides, offsets and aliases stay as they were. The originals are only ever read.
    `slack` widens the band after each by that share of its size. A storage goes by the name of an argument that lies
    in it, and by one of the `written` if it can.
    """

    def __init__(self, arguments: Arguments, slack: float = 0.0, written: Container[str] = ()) -> None:
        self.originals = tensors_by_slot(arguments)
        self._storages: list[Tensor] = []
        self._slack = slack
        known: dict[tuple[torch.device, int], int] = {}

        def place(tensor: Tensor) -> _Place:
            storage = tensor.untyped_storage()
            index = known.setdefault((tensor.device, storage.data_ptr()), len(known))
            if index == len(self._storages):
                self._storages.append(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage))
            return _Place(index, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

        self._template = {name: _replace(value, Tensor, place) for name, value in arguments.items()}
        self._places = {slot: place(tensor) for slot, tensor in self.originals.items()}
        self._tenants: list[list[Slot]] = [[] for _ in self._storages]
        for slot in sorted(self._places, key=lambda slot: slot[0] not in written):
            self._tenants[self._places[slot].arena].append(slot)

    def aliases(self, slot: Slot) -> list[Slot]:
        """The tensors that lie in the same storage as `slot`, which is one of them."""
        return self._tenants[self._places[slot].arena]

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

    @functools.cached_property
    def to_time(self) -> list[Tensor]:
        """One copy for all configs, since the finals time many at once."""
        return self.copy()

    def bind(self, arenas: Sequence[Tensor]) -> dict[str, Any]:
        """The arguments, with their tensors in `arenas`."""

        def view(place: _Place) -> Tensor:
            # Its storage starts where the original's does, since code may go by a storage offset.
            arena = arenas[place.arena]
            storage = arena.untyped_storage()[int(arena.storage_offset()) + _GUARD :]
            return arena.new_empty(0, dtype=place.dtype).set_(storage, place.offset, place.shape, place.strides)

        return {name: _replace(value, _Place, view) for name, value in self._template.items()}

    def room(self, arenas: Sequence[Tensor], slot: Slot) -> Tensor:
        """All that is `slot`'s alone to write: its whole storage, or its own elements if it shares that."""
        place = self._places[slot]
        if len(self.aliases(slot)) > 1:
            return without_repeats(place.within(arenas[place.arena], _GUARD))
        return _typed(self._contents(arenas)[place.arena], place.dtype)

    def snapshot(self, arenas: Sequence[Tensor]) -> list[Tensor]:
        """What the arenas hold now. Only those that were edited are copied, since one may fill most of the device."""
        pairs = zip(self._contents(arenas), self._storages, strict=True)
        return [old if same_bits(new, old) else new.clone() for new, old in pairs]

    def effects(self, arenas: Sequence[Tensor], snapshot: Sequence[Tensor] | None = None) -> Effects:
        """What has changed since `snapshot`, or else since `copy`. Raises a `WrongResultError` if a guard band has."""
        snapshot = self._storages if snapshot is None else snapshot
        after = {slot: place.within(arenas[place.arena], _GUARD) for slot, place in self._places.items()}
        before = {slot: place.within(snapshot[place.arena]) for slot, place in self._places.items()}
        for index, (arena, old, slots) in enumerate(zip(arenas, snapshot, self._tenants, strict=True)):
            low, new, high = _parts(arena, len(old))
            if not bool((torch.cat([low, high]) == _guard_byte(index)).all()):
                raise WrongResultError(OUTSIDE)
            if any(fills_its_storage(self.originals[slot]) for slot in slots):
                continue
            # A kernel may take a view as a base pointer, so the rest of the storage counts as one more tensor.
            rest = old if same_bits(new, old) else new.clone()
            for slot in slots if rest is not old else ():
                without_repeats(self._places[slot].within(rest)).copy_(without_repeats(before[slot]))
            (name, number), dtype = slots[0], after[slots[0]].dtype
            before[name, ~number] = _typed(old, dtype)
            after[name, ~number] = _typed(old if same_bits(rest, old) else rest, dtype)
        return Effects(after, before, [slot for slot, tensor in after.items() if not same_bits(tensor, before[slot])])

    def _contents(self, arenas: Sequence[Tensor]) -> list[Tensor]:
        return [_parts(arena, len(old))[1] for arena, old in zip(arenas, self._storages, strict=True)]


def tensors_by_slot(arguments: Arguments) -> dict[Slot, Tensor]:
    return {(name, i): x for name, value in arguments.items() for i, x in enumerate(tensors_in(value))}


def fills_its_storage(tensor: Tensor) -> bool:
    in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return in_memory_order.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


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


def _typed(memory: Tensor, dtype: torch.dtype) -> Tensor:
    return memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype)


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
