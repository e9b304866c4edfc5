"""Attention in one pass over the keys, with a running softmax.

A thread takes a block of rows, which are the queries of all heads that share a key head, position by position. It
copies a block of keys and values at a time into panels two registers wide, and takes each tile of rows through them.
A row's state is its greatest score, its sum of weights and its weighted sum of values.
"""

import functools
import itertools
import math
from collections.abc import Callable

import torch

from foretune.kernels.backends.approximations import Precision
from foretune.kernels.backends.cpu.host import lanes_of
from foretune.kernels.backends.cpu.ir import CACHE_LINE, Reg, vector
from foretune.kernels.backends.cpu.lowering import PRIMITIVES, decompose, work_out
from foretune.kernels.backends.cpu.pieces import (
    Count,
    folded,
    lanes_below,
    load_first,
    pieces_in,
    round_up,
    store_first,
    transposed,
)
from foretune.kernels.backends.cpu.runtime import Task
from foretune.kernels.backends.cpu.storage import Storage, add_pair_products
from foretune.kernels.expression import Step, Value
from foretune.kernels.expression import functions as fn
from foretune.kernels.expression.program import trace

SHORT_TILE = 4
"""Up to this many rows are one tile. Memory is then the limit, so the next keys and values are fetched meanwhile."""
MASK_DTYPES = (None, torch.bool, torch.float32, torch.bfloat16, torch.float16)

_OUT, _QUERY, _KEY, _VALUE, _MASK = range(5)
# In a causal call, torch multiplies hidden values by zero as far as the end of a block of this many keys.
_TORCHS_BLOCK = 512
# A row's greatest score starts here and not at -inf, so that a row with every key masked gets weights of 0, not NaN.
_LEAST = torch.finfo(torch.float32).min

_greater = PRIMITIVES["at_least"]


class AttentionTask(Task):
    """If it is `paired`, a word of its copies holds two bfloat16 numbers for dot products. Otherwise it is a float."""

    def __init__(self, storage: Storage, height: int, paired: bool) -> None:
        super().__init__()
        f, self.storage, self.height, self.paired, self.pack = self.f, storage, height, paired, 1 + paired
        self.lanes = lanes = lanes_of(storage.arch)
        self.panel, self.floats = 2 * lanes, vector(lanes, "float")
        self.heads, self.group, self.queries, self.keys, self.width, self.value_width, *rest = self.parameters(30)
        self.block_queries, self.block_keys, span, blocks, threads, is_causal, gives_lse, self.mask_kind, *rest = rest
        *self.strides, scale = rest
        self.scale, self.is_causal = scale.cast("trunc", "i32").cast("bitcast", "float").splat(lanes), is_causal > 0
        self.gives_logsumexp, self.depth = gives_lse > 0, round_up(pieces_in(self.width, self.pack), lanes)
        self.padded = round_up(self.value_width, self.panel)

        *own, self.state_size = self.sizes(
            self.block_queries * self.group, self.block_keys, self.width, self.value_width
        )
        *starts, each = itertools.accumulate(own, initial=f.integer(0))
        places = [self.tensor(0).at(self.worker * each + start, "float") for start in starts]
        self.query_copy, self.key_copy, self.value_copy, self.scores = places
        self.fadings = f.buffer(4 * lanes * height)
        states, spans = self.tensor(0).at(threads * each, "float"), pieces_in(self.keys, span)
        is_cut, position = spans > 1, f.variable(self.worker)
        with f.until(position, blocks * spans) as number:
            self._select(block := number // spans)
            begin = number % spans * span
            state = states.at(is_cut.select(number, self.worker) * self.state_size, "float")
            self._attend(state, begin, (begin + span).min(self._visible(self.rows - 1)))
            position.set((done := self.count()) + self.workers)
            # Spans are merged in order by whichever thread ends last, so the threads don't affect the result.
            merged = (done + 1 < blocks * spans).select(f.integer(0), blocks)
            with f.loop(is_cut.select(f.integer(0), block), is_cut.select(merged, block + 1)) as block:
                self._select(block)
                self._deliver(states.at(is_cut.select(block * spans, self.worker) * self.state_size, "float"), spans)

    def sizes(self, rows: Count, keys: Count, width: Count, value_width: Count) -> list[Count]:
        """In words: a thread's copies of queries, keys and values, its scores, and the state of a block of rows."""
        rows, depth = round_up(rows, self.height), round_up(pieces_in(width, self.pack), self.lanes)
        padded = round_up(value_width, self.panel)
        return [
            rows * depth,
            keys * depth,
            keys * padded // self.pack,
            keys * self.height,
            rows * (padded + self.panel),
        ]

    def _select(self, block: Reg) -> None:
        """Make this the current block of rows. Late queries come first, since in a causal call they take longest."""
        down = pieces_in(self.queries, self.block_queries)
        self.batch, self.head = block // down // self.heads, block // down % self.heads
        self.first = (down - 1 - block % down) * self.block_queries
        self.rows = (self.queries - self.first).min(self.block_queries) * self.group

    def _place(self, row: Reg) -> tuple[Reg, Reg]:
        """A row's head and position. A tile that sticks out repeats the last row."""
        row = row.min(self.rows - 1)
        return self.head * self.group + row % self.group, self.first + row // self.group

    def _visible(self, row: Reg) -> Reg:
        return self.is_causal.select((self._place(row)[1] + 1).min(self.keys), self.keys)

    def _address(self, which: int, head: Reg, position: Reg, element: str = "") -> Reg:
        a, b, c = self.strides[3 * which : 3 * which + 3]
        start = self.out if which == _OUT else self.tensor(which)
        return start.at(self.batch * a + head * b + position * c, element or self.storage.element)

    def _state(self, state: Reg, row: Reg) -> tuple[Reg, Reg, Reg]:
        """Its greatest score in every lane, its sum of weights spread over the lanes, and its sums of values."""
        start = state.at(row * (self.padded + self.panel), "float")
        return start, start.at(self.lanes, "float"), start.at(self.panel, "float")

    def _load(self, row: Reg, column: Reg, length: Reg, pack: int = 1) -> Reg:
        """A register of an input's row as it is stored, with zeros from `length` on."""
        element = self.storage.element
        return load_first(row.at(column, element), vector(self.lanes * pack, element), length - column)

    def _words(self, row: Reg, word: Reg) -> Reg:
        bits = self._load(row, word * self.pack, self.width, self.pack)
        return bits.cast("bitcast", "float", self.lanes) if self.paired else self.storage.widen(bits)

    def _attend(self, state: Reg, begin: Reg, end: Reg) -> None:
        f, rows = self.f, round_up(self.rows, self.height)
        with f.loop(0, rows) as row:
            query, (greatest, total, _) = self._address(_QUERY, *self._place(row)), self._state(state, row)
            with f.loop(0, self.depth, self.lanes) as word:
                self.query_copy.at(row * self.depth + word, "float").store(self._words(query, word))
            greatest.store(f.constant(self.floats, _LEAST))
            total.store(f.constant(self.floats, 0))
        edge = round_up(self.first + 1, _TORCHS_BLOCK).min(self.keys)
        with f.loop(0, self.padded, self.lanes) as column:
            # The sums start at zero, or at NaN where torch would meet a hidden value that isn't finite.
            start, stop = f.variable(f.constant(self.floats, 0)), f.variable(edge)
            with f.loop(0, rows, self.height) as later:
                with f.loop(visible := self._visible(rows - later - 1), stop.get()) as key:
                    values = self._load(self._address(_VALUE, self.head, key), column, self.value_width)
                    start.set(start.get() + self.storage.widen(values) * 0)
                stop.set(visible)
                with f.loop(rows - later - self.height, rows - later) as row:
                    self._state(state, row)[2].at(column, "float").store(start.get())
        with f.loop(begin, end, self.block_keys) as left:
            self._copy(left, (end - left).min(self.block_keys))
            with f.loop(0, rows, self.height) as top:
                count = (self._visible(top + self.height - 1).min(end) - left).min(self.block_keys)
                with f.when(count > 0):
                    self._tile(state, top, left, count)

    def _copy(self, left: Reg, count: Reg) -> None:
        """Fill the panels. Those of the keys run along the width, and those of the values along the keys."""
        f, lanes, panel = self.f, self.lanes, self.panel
        with f.loop(0, round_up(count, panel), lanes) as key, f.loop(0, self.depth, lanes) as word:
            rows = [self._address(_KEY, self.head, left + (key + i).min(count - 1)) for i in range(lanes)]
            corner = self.key_copy.at(key // panel * panel * self.depth + word * panel + key % panel, "float")
            for i, words in enumerate(transposed([self._words(row, word) for row in rows])):
                corner.at(i * panel, "float").store(words)
        with f.loop(0, self._steps(count)) as step, f.loop(0, self.padded, panel) as column:
            corner = self.value_copy.at(column * (self.block_keys // self.pack) + step * panel, "float")
            # A pair is two keys a register apart, as their weights are.
            keys = [step // lanes * panel + step % lanes + apart for apart in (0, lanes)] if self.paired else [step]
            rows = [(self._address(_VALUE, self.head, left + x), (x < count).select(self.value_width, 0)) for x in keys]
            for part in (0, lanes):
                bits = [self._load(row, column + part, length) for row, length in rows]
                pairs = [lane // 2 + lane % 2 * lanes for lane in range(panel)]
                corner.at(part, "float").store(
                    bits[0].shuffle(pairs, bits[1]) if self.paired else self.storage.widen(*bits)
                )

    def _steps(self, keys: Reg) -> Reg:
        return pieces_in(keys, self.panel) * self.lanes if self.paired else keys

    def _tile(self, state: Reg, top: Reg, left: Reg, count: Reg) -> None:
        f, lanes, element = self.f, self.lanes, self.storage.element
        next_keys, next_values = (self._address(x, self.head, left + self.block_keys) for x in (_KEY, _VALUE))
        queries, steps = self.query_copy.at(top * self.depth, "float"), pieces_in(self.width, self.pack)
        with f.loop(0, count, self.panel) as key:
            panel, ahead = self.key_copy.at(key * self.depth, "float"), next_keys.at(key * self.width, element)
            for (i, part), scores in self._multiply(queries, self.depth, panel, steps, ahead).items():
                self.scores.at(self.block_keys * i + key + part, "float").store(scores)
        with f.loop(0, self.height) as i:
            scores = self.scores.at(self.block_keys * i, "float")
            self.fadings.at(i * lanes, "float").store(self._weigh(state, top + i, scores, left, count))
        with f.loop(0, self.padded, self.panel) as column:
            panel = self.value_copy.at(column * (self.block_keys // self.pack), "float")
            ahead = next_values.at(column * self.block_keys, element)
            for (j, part), sums in self._multiply(
                self.scores, self.block_keys, panel, self._steps(count), ahead
            ).items():
                place = self._state(state, top + j)[2].at(column + part, "float")
                fading = self.fadings.at(j * lanes, "float").load(self.floats)
                place.store(place.load(self.floats).intrinsic("fmuladd", fading, sums))

    def _multiply(self, rows: Reg, stride: Reg, panel: Reg, steps: Reg, ahead: Reg) -> dict[tuple[int, int], Reg]:
        """A tile of `rows` times a panel. A short tile fetches as many bytes from `ahead` as the panel stands for."""
        f, parts = self.f, (0, self.lanes)
        sums = {(i, part): f.variable(f.constant(self.floats, 0)) for i in range(self.height) for part in parts}
        starts = [rows.at(stride * i, "float") for i in range(self.height)]
        size = self.panel * self.pack * self.storage.dtype.itemsize
        with f.loop(0, steps) as step:
            for line in range(0, size if self.height <= SHORT_TILE else 0, CACHE_LINE):
                ahead.at(step * size + line).prefetch()
            columns = {part: panel.at(step * self.panel + part, "float").load(self.floats) for part in parts}
            for i, start in enumerate(starts):
                word = start.at(step, "float").load("float").splat(self.lanes)
                for part, column in columns.items():
                    so_far = sums[i, part].get()
                    add = add_pair_products if self.paired else lambda c, a, b: a.intrinsic("fmuladd", b, c)
                    sums[i, part].set(add(so_far, word, column))
        return {place: total.get() for place, total in sums.items()}

    def _weigh(self, state: Reg, row: Reg, scores: Reg, left: Reg, count: Reg) -> Reg:
        """Turn a row's scores into weights, and give the factor by which its earlier weights fade."""
        f, lanes, (greatest, total, _) = self.f, self.lanes, self._state(state, row)
        before, visible, place = greatest.load(self.floats), self._visible(row) - left, self._place(row)
        running = f.variable(before)
        for kind, dtype in enumerate(MASK_DTYPES):
            if dtype not in (None, torch.bool, torch.float32, self.storage.dtype):
                continue
            with f.when(self.mask_kind.compare("eq", kind)), f.loop(0, round_up(count, self.panel), lanes) as key:
                values = scores.at(key, "float").load(self.floats) * self.scale
                if dtype is not None:
                    of_mask = Storage(dtype, self.storage.arch)
                    element = "i8" if dtype == torch.bool else of_mask.element
                    mask = self._address(_MASK, *place, element).at(left + key, element)
                    mask = load_first(mask, vector(lanes, element), count - key)
                    # Added even if it is boolean, so that a NaN behind it shows, as in torch.
                    values += (
                        mask.compare("ne", 0).select(values.like(0), -math.inf)
                        if element == "i8"
                        else of_mask.widen(mask)
                    )
                values = lanes_below(visible - key, lanes).select(values, -math.inf)
                scores.at(key, "float").store(values)
                running.set(_greater(running.get(), values))
        greatest.store(now := folded(running.get(), _greater).splat(lanes))
        fading = _apply(_falling_exp, before - now)
        running.set(total.load(self.floats) * fading)
        with f.loop(0, count, self.panel) as key:
            low, high = (_apply(_falling_exp, scores.at(key + x, "float").load(self.floats) - now) for x in (0, lanes))
            running.set(running.get() + (low + high))
            if self.paired:
                low, high = (x.cast("bitcast", "i32") + 0x8000 for x in (low, high))
                scores.at(key >> 1, "float").store((low >> 16) | (high & -0x10000))
            else:
                scores.at(key, "float").store(low.shuffle(range(self.panel), high))
        total.store(running.get())
        return fading

    def _deliver(self, state: Reg, spans: Reg) -> None:
        """Merge the states of the current block's spans, and write its results."""
        f, floats = self.f, self.floats
        with f.loop(0, self.rows) as row:
            (greatest, total, sums), (head, position) = self._state(state, row), self._place(row)
            with f.loop(self.state_size, spans * self.state_size, self.state_size) as apart:
                a, b = greatest.load(floats), greatest.at(apart, "float").load(floats)
                greatest.store(now := _greater(a, b))
                a, b = _apply(_falling_exp, a - now), _apply(_falling_exp, b - now)
                with f.loop(0, self.padded + self.lanes, self.lanes) as column:
                    place = total.at(column, "float")
                    place.store(place.load(floats) * a + place.at(apart, "float").load(floats) * b)
            weight, out = folded(total.load(floats), Reg.__add__), self._address(_OUT, head, position)
            # A row with every key masked gives zeros, and a logsumexp of zero, as in torch.
            is_seen = weight.compare("ne", 0)
            factor = is_seen.select(weight.like(1) / weight, 1).splat(self.lanes)
            with f.loop(0, self.value_width, self.lanes) as column:
                values = self.storage.narrow(sums.at(column, "float").load(floats) * factor)
                store_first(out.at(column, self.storage.element), values, self.value_width - column)
            with f.when(self.gives_logsumexp):
                index = (self.batch * self.queries + position) * self.heads * self.group + head
                results = self.tensor((self.mask_kind > 0).cast("zext", "i64") + _MASK)
                results.at(index, "float").store(is_seen.select(greatest.load("float") + _apply(fn.log, weight), 0))


def _falling_exp(x: Value) -> Value:
    # Knowing that `x` isn't positive spares the exponential its care for overflow.
    return fn.exp(-abs(x))


_program_of = functools.cache(lambda function: decompose(trace(function, 1), Precision.FAST))


def _apply(function: Callable[[Value], Value], x: Reg) -> Reg:
    program, known = _program_of(function), dict[int, Reg]()
    work_out(x.function, program, x.lanes, known, {Step("tensor", (), 0): x})
    return known[program.results[0]]
