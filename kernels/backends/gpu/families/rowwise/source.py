"""The Triton source of one launch of a row-wise op.

Lengths and strides arrive as counts of vectors and are multiplied here, which shows the compiler that they divide.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from foretune.kernels.backends.gpu.families.rowwise.schedule import MOST_PARTS, RowLaunch
from foretune.kernels.backends.gpu.lowering import decompose, step_source
from foretune.kernels.backends.gpu.variant import Parameter, Variant, jit_function, pointer, sizes
from foretune.kernels.expression import Program, rows
from foretune.kernels.expression.value import REDUCTIONS, apply
from foretune.kernels.ops.rowwise import Extent, RowProgram, Rowwise

_IDENTITY = {"sum": "0.0", "amax": 'float("-inf")', "shift": 'float("-inf")'}
_COUNTS = ("columns", "vectors", "parts", "span", "saved_parts")


@functools.lru_cache(maxsize=4096)
def variant_of(op: Rowwise, dtype: torch.dtype, strategy: str, code: RowProgram, kernel: RowLaunch) -> Variant:
    """A result that is per column goes to float32 sums, as [groups, columns]. `saved` is [reductions, rows, parts]."""
    tile = kernel.tile
    aligned = {Extent.ELEMENT: tile.width > 1, Extent.COLUMN: tile.width > 1 and not tile.is_ragged, Extent.ROW: False}
    results = [
        torch.float32 if extent is Extent.COLUMN else code.program.result_type(index) or dtype
        for index, extent in enumerate(code.results)
    ]
    parameters = (
        *(pointer(f"out{i}", own, aligned[code.results[i]]) for i, own in enumerate(results)),
        *(pointer(f"in{i}", code.program.input_type(i) or dtype, aligned[own]) for i, own in enumerate(code.inputs)),
        pointer("saved", torch.float32),
        *(Parameter(f"s{i}", "fp32") for i in range(code.program.scalars)),
        *sizes("first_block", "groups", "rows"),
        *(Parameter(name, "i32") for name in _COUNTS),
        *sizes(*(f"stride{i}" for i in range(len(code.inputs)))),
    )
    # The mean of a constant row must be that constant, which a product with a reciprocal may miss.
    program = code.program.rewrite({"div": lambda a, b: apply("rounded_div", a, b) if b.kind == "columns" else a / b})
    names = [parameter.name for parameter in parameters]
    body = jit_function("compute", names, _SourceWriter(code, decompose(op, dtype, program), kernel).lines)
    title = f"{op.name} {strategy}" + (f" from pass {kernel.passes[0]}" if kernel.passes[0] > 1 else "")
    return Variant(title, parameters, f"compute({', '.join(names)})", tile.threads, body, "rowwise")


@dataclass
class _Piece:
    """Some of a row's elements, and the names of the values that have been worked out for them."""

    suffix: str
    offsets: str
    """From the row's first aligned vector."""
    mask: str
    eviction: str = ""
    names: dict[int, str] = field(default_factory=dict)


class _SourceWriter:
    """Every name is assigned in one place, since Triton carries one that a loop assigns again through that loop."""

    def __init__(self, code: RowProgram, program: Program, kernel: RowLaunch) -> None:
        self.lines: list[str] = []
        self._code, self._program, self._kernel, self._tile = code, program, kernel, kernel.tile
        self._varies, self._before = rows.varying_steps(program, code.per_row), rows.passes_before(program)
        self._reductions = [position for position, step in enumerate(program.steps) if step.kind in REDUCTIONS]
        self._kinds = {position: rows.reduction_kind(program, position) for position in self._reductions}
        self._last, self._depth = max(self._before) + 1, 0
        self._sums = self._results(Extent.COLUMN) if self._last in kernel.passes else []
        self._write_block()

    def _add(self, *lines: str) -> None:
        self.lines += ["    " * self._depth + line for line in lines]

    @contextlib.contextmanager
    def _inside(self, header: str) -> Iterator[None]:
        self._add(header)
        self._depth += 1
        yield
        self._depth -= 1

    def _results(self, extent: Extent) -> list[int]:
        return [index for index, own in enumerate(self._code.results) if own is extent]

    def _reads(self, extent: Extent) -> list[int]:
        steps = enumerate(self._program.steps)
        return [i for i, step in steps if step.kind == "tensor" and self._code.inputs[int(step.number)] is extent]

    def _write_block(self) -> None:
        kernel, tile = self._kernel, self._tile
        self._add(
            "block = first_block + tl.program_id(0)",
            f"group = block{' // parts' * kernel.in_parts}",
            f"part = {'(block % parts).to(tl.int32)' if kernel.in_parts else 'tl.full((), 0, tl.int32)'}",
            "begin = part * span",
            f"lanes = tl.arange(0, {tile.columns}){'[None, :]' * (tile.rows > 1)}",
            f"offsets = begin * {tile.width} + lanes",
            f"in_row = offsets < vectors * {tile.width}",
        )
        held = _Piece("", "offsets", "mask")
        if not kernel.down_rows:
            self._add(f"first = group * {tile.rows}")
            self._write_rows(held)
            return
        for position in [] if tile.is_ragged else self._reads(Extent.COLUMN):
            self._value(position, held)
        shape = (tile.rows, tile.columns) if tile.rows > 1 else (tile.columns,)
        self._add(*(f"sum{index} = tl.zeros({shape}, tl.float32)" for index in self._sums))
        bounds = f"group * {tile.rows}, rows, groups * {tile.rows}, num_stages={kernel.stages}"
        with self._inside(f"for first in tl.range({bounds}):"):
            self._write_rows(held)
        for index in self._sums:
            total = f"tl.sum(sum{index}, 0)[None, :]" if tile.rows > 1 else f"sum{index}"
            self._add(f"tl.store(out{index} + (group * vectors * {tile.width} + offsets), {total}, in_row)")

    def _write_rows(self, held: _Piece) -> None:
        kernel, tile = self._kernel, self._tile
        if tile.rows > 1:
            self._add(f"row = first + tl.arange(0, {tile.rows})[:, None]", "present = row < rows")
        else:
            self._add("row = tl.cast(first, tl.int64)")
        pieces = [] if kernel.along_row else [held]
        if tile.is_ragged:
            self._add(
                f"carry, head, inside = rowwise.aligned_inside(row, vectors, columns % {tile.width}, {tile.width})",
                "reach = tl.where(part == 0, columns, 0)",
                f"ends, at_ends = rowwise.ends(head, inside, reach, {tile.width})",
                f"mask = offsets < inside * {tile.width}",
            )
            pieces.append(_Piece("_ends", "(ends - head)", "at_ends"))
        else:
            self._add("inside = vectors", f"mask = in_row{' & present' * (tile.rows > 1)}")
        # No load moves up past a reduction, so those that go to memory are made first.
        for piece in pieces:
            for position in self._reads(Extent.ELEMENT):
                self._value(position, piece)
        for number in range(1, kernel.passes.stop):
            for position, step in enumerate(self._program.steps):
                if self._before[position] == number - 1 and not self._varies[position] and step.kind not in REDUCTIONS:
                    self._add(f"v{position} = {self._per_row(position)}")
            own = [position for position in self._reductions if self._before[position] == number]
            if number not in kernel.passes:
                self._add(*(f"v{position} = {self._restored(position)}" for position in own))
            elif number < self._last:
                self._write_reductions(number, own, pieces)
            else:
                self._write_results(pieces)

    def _write_reductions(self, number: int, own: list[int], pieces: list[_Piece]) -> None:
        kernel, tile = self._kernel, self._tile

        def terms(position: int, piece: _Piece) -> str:
            value = self._value(self._program.steps[position].args[0], piece)
            return f"tl.where({piece.mask}, {value}, {_IDENTITY[self._kinds[position]]})"

        tiles = {position: [terms(position, piece) for piece in pieces] for position in own}
        if kernel.along_row:
            for position in own:
                identity = _IDENTITY[self._kinds[position]]
                self._add(f"so_far{position} = tl.full(({tile.columns},), {identity}, tl.float32)")
                tiles[position].append(f"so_far{position}")
            with self._along_row(number) as piece:
                for i in own:
                    self._add(f'so_far{i} = rowwise.combine(so_far{i}, {terms(i, piece)}, "{self._kinds[i]}")')
        for position in own:
            step, axis = self._kinds[position], int(tile.rows > 1)
            folded = [f'rowwise.fold({each}, {axis}, "{step}"){"[:, None]" * axis}' for each in tiles[position]]
            whole = f'rowwise.combine({", ".join(folded)}, "{step}")' if folded[1:] else folded[0]
            self._add(f"v{position} = {whole}")
            if self._last not in kernel.passes:
                self._add(f"tl.store({self._saved(position)} + part, v{position})")

    def _write_results(self, pieces: list[_Piece]) -> None:
        def write(piece: _Piece) -> None:
            for index in self._results(Extent.ELEMENT):
                value = self._value(self._program.results[index], piece)
                self._add(f"tl.store(out{index} + {self._place('vectors', piece)}, {value}, {piece.mask})")
            for index in self._sums:
                self._add(f"sum{index} += tl.where(mask, {self._value(self._program.results[index], piece)}, 0.0)")

        for piece in pieces:
            write(piece)
        if self._kernel.along_row and self._results(Extent.ELEMENT):
            with self._along_row(self._last) as piece:
                write(piece)
        mask = "present" if self._tile.rows > 1 else "part == 0" if self._kernel.in_parts else "None"
        for index in self._results(Extent.ROW):
            self._add(f"tl.store(out{index} + row, v{self._program.results[index]}, {mask})")

    @contextlib.contextmanager
    def _along_row(self, number: int) -> Iterator[_Piece]:
        width, last_to_read = self._tile.width, self._last - (set(self._code.results) == {Extent.ROW})
        bounds = f"begin, tl.minimum(begin + span, inside), {self._tile.columns // width}"
        with self._inside(f"for vector{number} in range({bounds}):"):
            self._add(f"offsets{number} = vector{number} * {width} + lanes")
            self._add(f"mask{number} = offsets{number} < inside * {width}")
            eviction = "evict_first" if number == last_to_read else "evict_last"
            yield _Piece(f"_{number}", f"offsets{number}", f"mask{number}", eviction)

    def _saved(self, position: int) -> str:
        return f"saved + ({self._reductions.index(position)} * rows + row) * saved_parts"

    def _restored(self, position: int) -> str:
        step = self._kinds[position]
        if not self._kernel.folds_parts:
            return f"tl.load({self._saved(position)})"
        return f'rowwise.fold_parts({self._saved(position)}, saved_parts, {_IDENTITY[step]}, "{step}", {MOST_PARTS})'

    def _per_row(self, position: int) -> str:
        kind, operands, number = step = self._program.steps[position]
        if kind == "tensor":
            mask = ", present" * (self._tile.rows > 1)
            return f"tl.load(in{int(number)} + row * stride{int(number)}{mask}).to(tl.float32)"
        if kind in ("scalar", "columns"):
            return f"s{int(number)}" if kind == "scalar" else "columns.to(tl.float32)"
        return step_source(step, [f"v{operand}" for operand in operands])

    def _value(self, position: int, piece: _Piece) -> str:
        """The name of a step's value in `piece`, after the lines that it still needs."""
        steps, needed = self._program.steps, {position}
        for each in range(position, -1, -1):
            if each in needed and self._varies[each] and each not in piece.names:
                needed.update(steps[each].args)
        for each in sorted(needed):
            if self._varies[each] and each not in piece.names:
                piece.names[each] = f"v{each}{piece.suffix}"
                self._add(f"{piece.names[each]} = {self._per_element(each, piece)}")
        return piece.names.get(position, f"v{position}")

    def _per_element(self, position: int, piece: _Piece) -> str:
        kind, operands, number = step = self._program.steps[position]
        column = f"({piece.offsets}{' + head' * self._tile.is_ragged})"
        if kind == "column":
            return f"{column}.to(tl.float32)"
        if kind != "tensor":
            return step_source(step, [piece.names.get(operand, f"v{operand}") for operand in operands])
        source = int(number)
        if self._code.inputs[source] is Extent.COLUMN:
            # With the tile's own mask each thread reads its weights. One row of them goes through shared memory.
            mask = "in_row" if self._kernel.down_rows and not self._tile.is_ragged else piece.mask
            return f"tl.load(in{source} + {column}, {mask}).to(tl.float32)"
        hint = f', eviction_policy="{piece.eviction}"' if piece.eviction else ""
        return f"tl.load(in{source} + {self._place(f'stride{source}', piece)}, {piece.mask}{hint}).to(tl.float32)"

    def _place(self, stride: str, piece: _Piece) -> str:
        return f"(row * {stride}{' + carry' * self._tile.is_ragged}) * {self._tile.width} + {piece.offsets}"
