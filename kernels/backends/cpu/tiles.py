"""The inner loop of an elementwise kernel, in each strategy.

`void tiles(results, inputs, scalars, count)` computes `count` neighbouring elements, a whole number of tiles. It is
given two lists of addresses. All else (threads, rows, ragged ends) is the walker's job, so this is all that is
compiled for an op.
"""

import functools
import itertools
from dataclasses import dataclass

import torch

from foretune.kernels.backends.approximations import precision_of
from foretune.kernels.backends.cpu.compiler import Source
from foretune.kernels.backends.cpu.ir import Module, Reg, vector
from foretune.kernels.backends.cpu.lowering import Lowering, decompose
from foretune.kernels.backends.cpu.storage import Storage, narrow_pairs, widen_pairs
from foretune.kernels.ops.elementwise import Elementwise

CACHE_LINE = 64
# Bytes. The hardware's own prefetcher stops at each page's end, which costs a stream from memory 5 to 10%.
PREFETCH_DISTANCE = 3072


@dataclass(frozen=True)
class Tiles:
    """All that decides the code. Sizes, threads and scalars' values don't."""

    op: Elementwise
    storage: Storage
    strategy: str
    lanes: int
    streaming: bool
    """Write the first result past the caches. It must then start on a cache line, and a tile must fill whole lines."""
    uniform: frozenset[int] = frozenset()
    """The inputs that are one value for the whole run."""
    prefetch: bool = True

    @property
    def size(self) -> int:
        """A tile's bytes."""
        return self.lanes * self.storage.dtype.itemsize


@functools.lru_cache(maxsize=1024)
def tiles_source(tiles: Tiles) -> Source:
    storage, lanes = tiles.storage, tiles.lanes
    program = decompose(tiles.op.program, precision_of(tiles.op, storage.dtype))
    module = Module()
    f = module.function("tiles", "void", "ptr", "ptr", "ptr", "i64")
    results, inputs, scalars, count = f.parameters
    outs = [results.at(index, "ptr").load("ptr") for index in range(len(program.results))]
    pointers = {index: inputs.at(index, "ptr").load("ptr") for index in range(program.tensors)}

    lowering = Lowering(f, program, lanes)
    numbers = [scalars.at(index, "float").load("float") for index in range(program.scalars)]
    lowering.supply("scalar", {index: number.splat(lanes) for index, number in enumerate(numbers)})
    for index in sorted(tiles.uniform):
        lowering.supply("tensor", {index: storage.load(pointers.pop(index), 1).splat(lanes)})
    with f.loop(0, count, lanes) as start:
        sources = {index: pointer.at(start, storage.element) for index, pointer in pointers.items()}
        targets = [out.at(start, storage.element) for out in outs]
        if tiles.strategy == "register_copy" and tiles.prefetch:
            # An ordinary store has to fetch its line first, so the output is prefetched too.
            streams = [*sources.values(), *targets[tiles.streaming :]]
            for stream, line in itertools.product(streams, range(0, tiles.size, CACHE_LINE)):
                stream.at(PREFETCH_DISTANCE + line).prefetch()
        if _zeroes_negative_halves(tiles):
            bits = [storage.zero_negatives(sources[0].load(vector(lanes, storage.element)))]
        else:
            lowering.supply("tensor", {index: _read(tiles, source) for index, source in sources.items()})
            bits = [_narrow(tiles, result) for result in lowering.results]
        for index, target in enumerate(targets):
            _write(tiles, target, bits[index], tiles.streaming and index == 0)
    return Source(str(module), optimise=tiles.strategy == "direct")


def _in_pairs(tiles: Tiles) -> bool:
    """Whether lanes hold the even elements and then the odd ones, an order that no expression can notice."""
    return tiles.strategy == "register_copy" and tiles.storage.dtype == torch.bfloat16 and tiles.lanes >= 16


def _read(tiles: Tiles, pointer: Reg) -> Reg:
    storage, lanes = tiles.storage, tiles.lanes
    if _in_pairs(tiles):
        even, odd = widen_pairs(pointer.load(vector(lanes // 2, "i32")))
        return even.shuffle(range(lanes), odd)
    if tiles.strategy == "register_copy":
        return storage.load(pointer, lanes)
    elements = [pointer.at(lane, storage.element).load(storage.element) for lane in range(lanes)]
    return storage.widen(pointer.function.pack(elements))


def _narrow(tiles: Tiles, values: Reg) -> Reg:
    if not _in_pairs(tiles):
        return tiles.storage.narrow(values)
    half = tiles.lanes // 2
    return narrow_pairs(values.shuffle(range(half)), values.shuffle(range(half, tiles.lanes)))


def _write(tiles: Tiles, pointer: Reg, bits: Reg, streaming: bool) -> None:
    if tiles.strategy == "register_copy":
        pointer.store(bits, CACHE_LINE if streaming else 0)
    else:
        for lane in range(tiles.lanes):
            pointer.at(lane, tiles.storage.element).store(bits.lane(lane))


def _zeroes_negative_halves(tiles: Tiles) -> bool:
    """Whether the whole job is `max(x, 0)` on a half type, for which converting would be most of the work."""
    steps = tiles.op.program.steps
    is_rectifier = [step.kind for step in steps] == ["tensor", "constant", "at_least"]
    is_rectifier = is_rectifier and repr(steps[1].number) == "0.0" and tiles.op.program.tensors == 1
    return is_rectifier and len(tiles.op.program.results) == 1 and tiles.storage.element == "i16" and not tiles.uniform
