"""The inner loop of an elementwise kernel, in each strategy.

`void tiles(results, inputs, scalars, count)` computes `count` neighbouring elements, a whole number of tiles. It is
given two lists of addresses. All else (threads, rows, ragged ends) is the walker's job, so this is all that is
compiled for an op.
"""

import itertools

import torch

from foretune.kernels.backends.approximations import precision_of
from foretune.kernels.backends.cpu.compiler import Source
from foretune.kernels.backends.cpu.ir import CACHE_LINE, PREFETCH_DISTANCE, Function, Reg, module_of, vector
from foretune.kernels.backends.cpu.lowering import decompose, work_out
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.expression import Program, Step
from foretune.kernels.ops.elementwise import Elementwise


def tiles_source(
    op: Elementwise, storage: Storage, strategy: str, lanes: int, streams: bool, prefetch: bool, uniform: frozenset[int]
) -> Source:
    """The `uniform` inputs are one value for the whole run.

    If it `streams`, the first result is written past the caches. That must then start on a cache line, and a tile
    must fill whole lines.
    """
    program, element = decompose(op.program, precision_of(op, storage.dtype)), storage.element
    f, as_vectors = Function("tiles", "void", "ptr", "ptr", "ptr", "i64"), strategy == "register_copy"
    results, inputs, scalars, count = f.parameters
    outs = [results.at(index, "ptr").load("ptr") for index in range(len(program.results))]
    pointers = {Step("tensor", (), i): inputs.at(i, "ptr").load("ptr") for i in range(program.tensors)}

    # What is the same for every element is worked out ahead of the loop.
    known: dict[int, Reg] = {}
    numbers = [scalars.at(index, "float").load("float") for index in range(program.scalars)]
    work_out(f, program, lanes, known, {Step("scalar", (), i): x.splat(lanes) for i, x in enumerate(numbers)})
    for step in [Step("tensor", (), index) for index in sorted(uniform)]:
        work_out(f, program, lanes, known, {step: storage.load(pointers.pop(step), 1).splat(lanes)})
    with f.loop(0, count, lanes) as start:
        sources = {step: pointer.at(start, element) for step, pointer in pointers.items()}
        targets = [out.at(start, element) for out in outs]
        if as_vectors and prefetch:
            # An ordinary store has to fetch its line first, so the output is prefetched too.
            lines = range(0, lanes * storage.dtype.itemsize, CACHE_LINE)
            for pointer, line in itertools.product([*sources.values(), *targets[streams:]], lines):
                pointer.at(PREFETCH_DISTANCE + line).prefetch()
        if element == "i16" and not uniform and _is_rectifier(op.program):
            # Converting would be most of the work. As integers, the negative numbers run from just after -0.0, which
            # is the least, up to -inf.
            bits = sources[op.program.steps[0]].load(vector(lanes, element))
            narrowed = [(bits - 1 >= (-0x400 if storage.dtype == torch.float16 else -0x80)).select(bits, 0)]
        else:
            tiles = {step: storage.load_tile(source, lanes, not as_vectors) for step, source in sources.items()}
            work_out(f, program, lanes, known, tiles)
            narrowed = [(storage.narrow_tile if as_vectors else storage.narrow)(known[i]) for i in program.results]
        for target, bits in zip(targets, narrowed, strict=True):
            if as_vectors:
                target.store(bits, CACHE_LINE if streams and target is targets[0] else 0)
            else:
                for lane in range(lanes):
                    target.at(lane, element).store(bits.lane(lane))
    return Source(module_of(f), optimise=strategy == "direct")


def _is_rectifier(program: Program) -> bool:
    """Whether the whole job is `max(x, 0)`."""
    is_maximum = [step.kind for step in program.steps] == ["tensor", "constant", "at_least"]
    return is_maximum and repr(program.steps[1].number) == "0.0" and program.tensors == len(program.results) == 1
