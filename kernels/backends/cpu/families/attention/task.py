"""Attention in one pass over the keys, with a running softmax.

A thread takes a block of rows, which are the queries of all heads that share a key head, position by position. It
takes each tile of those rows through one block of keys and values at a time. Those are first copied into panels two
registers wide, unless there is only one tile. A row's state is its greatest score, its sum of weights, and its
weighted sum of values.
"""

import itertools
import math
from collections.abc import Callable
from functools import cache, partial

import torch

from foretune.kernels.backends.approximations import Precision
from foretune.kernels.backends.cpu import pieces
from foretune.kernels.backends.cpu.families.matmul.subnormals import may_lose_terms
from foretune.kernels.backends.cpu.host import lanes_of
from foretune.kernels.backends.cpu.ir import CACHE_LINE, Reg, vector
from foretune.kernels.backends.cpu.lowering import PRIMITIVES, decompose, work_out
from foretune.kernels.backends.cpu.pieces import Count, folded, lanes_below, load_first, pieces_in, round_up
from foretune.kernels.backends.cpu.runtime import Task
from foretune.kernels.backends.cpu.storage import Storage, add_pair_products, widen_pairs
from foretune.kernels.expression import Step, Value
from foretune.kernels.expression import functions as fn
from foretune.kernels.expression.program import trace

MASK_DTYPES = (None, torch.bool, torch.float32, torch.bfloat16, torch.float16)

_OUT, _QUERY, _KEY, _VALUE, _MASK = range(5)
# In a causal call, torch multiplies hidden values by zero as far as the end of a block of this many keys.
_TORCHS_BLOCK = 512
# A row's greatest score starts here and not at -inf, so that a row with every key masked gets weights of 0, not NaN.
_LEAST = torch.finfo(torch.float32).min

Columns = dict[tuple[int, int], Reg]
"""Registers of a product's right side, by their step and their first lane."""
Source = Callable[[Reg], Columns]

_greater = PRIMITIVES["at_least"]


class AttentionTask(Task):
    """If it is `paired`, a word of its copies holds two bfloat16 numbers for dot products. Otherwise it is a float."""

    def __init__(self, storage: Storage, height: int, paired: bool, in_place: bool) -> None:
        super().__init__()
        f, self.storage, self.height, self.paired, self.pack = self.f, storage, height, paired, 1 + paired
        self.lanes = lanes = lanes_of(storage.arch)
        self.panel, self.floats, self.in_place = 2 * lanes, vector(lanes, "float"), in_place
        self.heads, self.group, self.queries, self.keys, self.width, self.value_width, *rest = self.parameters(31)
        self.block_queries, self.block_keys, span, blocks, share, threads, *rest = rest
        is_causal, gives_lse, self.mask_kind, *self.strides, scale = rest
        self.scale, self.is_causal = scale.cast("trunc", "i32").cast("bitcast", "float").splat(lanes), is_causal > 0
        self.gives_logsumexp, self.depth = gives_lse > 0, round_up(pieces_in(self.width, self.pack), lanes)
        self.padded = round_up(self.value_width, self.panel)

        rows = self.block_queries * self.group
        *own, self.state_size = self.sizes(rows, self.block_keys, self.width, self.value_width)
        *starts, each = itertools.accumulate(own, initial=f.integer(0))
        places = [self.tensor(0).at(self.worker * each + start, "float") for start in starts]
        self.query_copy, self.key_copy, self.value_copy, self.scores = places
        self.fadings = f.buffer(4 * lanes * height)
        states, spans = self.tensor(0).at(threads * each, "float"), pieces_in(self.keys, span)
        is_cut, parts, position = spans > 1, blocks * spans, f.variable(self.worker * share)
        with f.until(position, parts) as first, f.loop(first, last := (first + share).min(parts)) as number:
            self._select(block := number // spans)
            begin = number % spans * span
            state = states.at(is_cut.select(number, self.worker) * self.state_size, "float")
            self._attend(state, begin, (begin + span).min(self._visible(self.rows - 1)))
            merged = f.variable(0)
            with f.when(number + 1 >= last):
                position.set((taken := self.count(share)) + self.workers * share)
                # Spans are merged in order by whichever thread ends last, so the threads don't affect the result.
                merged.set((taken + share < parts).select(f.integer(0), blocks))
            with f.loop(is_cut.select(f.integer(0), block), is_cut.select(merged.get(), block + 1)) as block:
                self._select(block)
                self._deliver(states.at(is_cut.select(block * spans, self.worker) * self.state_size, "float"), spans)

    def sizes(self, rows: Count, keys: Count, width: Count, value_width: Count) -> list[Count]:
        """In words: a thread's copies of queries, keys and values, its scores, and the state of a block of rows."""
        rows, depth = round_up(rows, self.height), round_up(pieces_in(width, self.pack), self.lanes)
        wide = round_up(value_width, self.panel)
        return [rows * depth, keys * depth, keys * wide // self.pack, keys * self.height, rows * (wide + self.panel)]

    def _select(self, block: Reg) -> None:
        """Make this the current block of rows. Late and early ones alternate, which evens out a causal call's work."""
        down = pieces_in(self.queries, self.block_queries)
        self.batch, self.head = block // down // self.heads, block // down % self.heads
        half = block % down >> 1
        self.first = (block % down & 1).compare("ne", 0).select(half, down - 1 - half) * self.block_queries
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

    def _words(self, bits: Reg) -> Reg:
        return bits.cast("bitcast", "float", self.lanes) if self.paired else self.storage.widen(bits)

    def _attend(self, state: Reg, begin: Reg, end: Reg) -> None:
        f, rows = self.f, round_up(self.rows, self.height)
        self.is_risky = f.variable(f.constant("i1", 0))
        with f.loop(0, rows) as row:
            query, (greatest, total, _) = self._address(_QUERY, *self._place(row)), self._state(state, row)
            with f.loop(0, self.depth, self.lanes) as word:
                bits = self._load(query, word * self.pack, self.width, self.pack)
                self.query_copy.at(row * self.depth + word, "float").store(self._words(bits))
                if self.paired:
                    self.is_risky.set(self.is_risky.get() | may_lose_terms(bits))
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
        with f.loop(begin, end, self.block_keys) as self.left:
            self.length = (end - self.left).min(self.block_keys)
            self.next_block = [self._address(x, self.head, self.left + self.block_keys) for x in (_KEY, _VALUE)]
            if not self.in_place:
                self._copy()
            with f.loop(0, rows, self.height) as top:
                count = (self._visible(top + self.height - 1) - self.left).min(self.length)
                with f.when(count > 0):
                    self._tile(state, top, count)

    def _keys(self, key: Reg, word: Reg) -> Columns:
        """A square of the current keys, turned so that each lane has one key."""
        first, last = (self._address(_KEY, self.head, self.left + x) for x in (key, self.length - 1))
        rows = [first.at(self.strides[3 * _KEY + 2] * i, self.storage.element) for i in range(self.lanes)]
        rows = [(self.length - key > i).select(row, last) for i, row in enumerate(rows)]
        self._fetch(_KEY, key * self.width + word * self.pack * self.lanes, self.lanes**2 * self.pack)
        square = [self._words(self._load(row, word * self.pack, self.width, self.pack)) for row in rows]
        return {(i, 0): words for i, words in enumerate(pieces.transposed(square))}

    def _values(self, column: Reg, step: Reg) -> Columns:
        """Two registers of one current value, or of a pair. Those are a register apart, as their weights are."""
        lanes, found = self.lanes, {}
        keys = [step // lanes * self.panel + step % lanes + apart for apart in (0, lanes)] if self.paired else [step]
        rows = [self._address(_VALUE, self.head, self.left + key) for key in keys]
        self._fetch(_VALUE, column * self.block_keys + step * self.panel * self.pack, self.panel * self.pack)
        widths = [(key < self.length).select(self.value_width, 0) if self.paired else self.value_width for key in keys]
        for part in (0, lanes):
            bits = pieces.joined([self._load(row, column + part, x) for row, x in zip(rows, widths, strict=True)])
            found[0, part] = self._words(pieces.interleaved(bits) if self.paired else bits)
        return found

    def _fetch(self, which: int, done: Reg, count: int) -> None:
        """Having read `done` elements of the current keys or values, ask for `count` of the next block's.

        They are asked for in order, and half from each, since memory is twice as slow in the order that they are read.
        """
        start = (done + self.block_keys * self.width * (which == _VALUE)) >> 1
        for line in range(0, count * self.storage.dtype.itemsize // 2 * self.in_place, CACHE_LINE):
            for ahead in self.next_block:
                ahead.at(start, self.storage.element).at(line).prefetch()

    def _copy(self) -> None:
        f, lanes, panel = self.f, self.lanes, self.panel
        with f.loop(0, round_up(self.length, panel), lanes) as key, f.loop(0, self.depth, lanes) as word:
            corner = self.key_copy.at(key // panel * panel * self.depth + word * panel + key % panel, "float")
            for (i, _), words in self._keys(key, word).items():
                corner.at(i * panel, "float").store(words)
        with f.loop(0, self._steps(self.length)) as step, f.loop(0, self.padded, panel) as column:
            corner = self.value_copy.at(column * (self.block_keys // self.pack) + step * panel, "float")
            for (_, part), words in self._values(column, step).items():
                corner.at(part, "float").store(words)

    def _copied(self, copy: Reg, start: Reg, step: Reg) -> Columns:
        first = copy.at(start, "float").at(step * self.panel, "float")
        return {(0, part): first.at(part, "float").load(self.floats) for part in (0, self.lanes)}

    def _steps(self, keys: Reg) -> Reg:
        return pieces_in(keys, self.panel) * self.lanes if self.paired else keys

    def _tile(self, state: Reg, top: Reg, count: Reg) -> None:
        """Add the first `count` of the current keys to the states of one tile of rows."""
        f, lanes, each = self.f, self.lanes, self.lanes if self.in_place else 1
        queries, steps = self.query_copy.at(top * self.depth, "float"), pieces_in(self.width, self.pack)
        with f.loop(0, count, lanes if self.in_place else self.panel) as key:
            keys = partial(self._keys, key) if self.in_place else partial(self._copied, self.key_copy, key * self.depth)
            # A lost term of a score could change the whole result. One of a value can't.
            for careful in (False, True)[: self.pack]:
                with f.when(self.is_risky.get().compare("eq", careful)):
                    for (i, part), scores in self._multiply(queries, self.depth, keys, steps, each, careful).items():
                        self.scores.at(self.block_keys * i + key + part, "float").store(scores)
        with f.loop(0, self.height) as row:
            fading = self._weigh(state, top + row, self.scores.at(self.block_keys * row, "float"), count)
            self.fadings.at(row * lanes, "float").store(fading)
        with f.loop(0, self.padded, self.panel) as column:
            copied = partial(self._copied, self.value_copy, column * (self.block_keys // self.pack))
            values = partial(self._values, column) if self.in_place else copied
            for (j, part), sums in self._multiply(self.scores, self.block_keys, values, self._steps(count)).items():
                place = self._state(state, top + j)[2].at(column + part, "float")
                fading = self.fadings.at(j * lanes, "float").load(self.floats)
                place.store(place.load(self.floats).intrinsic("fmuladd", fading, sums))

    def _multiply(
        self, rows: Reg, stride: Reg, columns: Source, steps: Reg, each: int = 1, careful: bool = False
    ) -> Columns:
        """A tile of `rows` times what `columns` gives, `each` steps at a time. The result is by row and first lane."""
        f, tile = self.f, itertools.product(range(self.height), (0, self.lanes) if each == 1 else (0,))
        sums = {place: f.variable(f.constant(self.floats, 0)) for place in tile}
        add = _add_widened_pairs if careful else add_pair_products if self.paired else _add_product
        with f.loop(0, steps, each) as step:
            found = columns(step)
            for later, i in itertools.product(range(each), range(self.height)):
                word = rows.at(stride * i, "float").at(step + later, "float").load("float").splat(self.lanes)
                for part in (part for at, part in found if at == later):
                    sums[i, part].set(add(sums[i, part].get(), word, found[later, part]))
        return {place: total.get() for place, total in sums.items()}

    def _weigh(self, state: Reg, row: Reg, scores: Reg, count: Reg) -> Reg:
        """Turn a row's scores into weights, and give the factor by which its earlier weights fade."""
        f, lanes, (greatest, total, _) = self.f, self.lanes, self._state(state, row)
        before, visible = greatest.load(self.floats), (self._visible(row) - self.left).min(count)
        running, place = f.variable(before), self._place(row)
        for dtype in dict.fromkeys([*MASK_DTYPES[:3], self.storage.dtype]):
            is_kind = self.mask_kind.compare("eq", MASK_DTYPES.index(dtype))
            with f.when(is_kind), f.loop(0, round_up(count, self.panel), lanes) as key:
                values = scores.at(key, "float").load(self.floats) * self.scale
                if dtype is not None:
                    values += self._mask(Storage(dtype, self.storage.arch), place, self.left + key)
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

    def _mask(self, storage: Storage, place: tuple[Reg, Reg], key: Reg) -> Reg:
        """What to add to a register of scores. A boolean is added too, so that a NaN behind it shows, as in torch."""
        element, zeros = "i8" if storage.dtype == torch.bool else storage.element, self.f.constant(self.floats, 0)
        first = self._address(_MASK, *place, element).at(key, element)
        bits = load_first(first, vector(self.lanes, element), self.keys - key)
        return bits.compare("ne", 0).select(zeros, -math.inf) if element == "i8" else storage.widen(bits)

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
                pieces.store_first(out.at(column, self.storage.element), values, self.value_width - column)
            with f.when(self.gives_logsumexp):
                index = (self.batch * self.queries + position) * self.heads * self.group + head
                results = self.tensor((self.mask_kind > 0).cast("zext", "i64") + _MASK)
                results.at(index, "float").store(is_seen.select(greatest.load("float") + _apply(fn.log, weight), 0))


def _add_product(sums: Reg, a: Reg, b: Reg) -> Reg:
    return a.intrinsic("fmuladd", b, sums)


def _add_widened_pairs(sums: Reg, a: Reg, b: Reg) -> Reg:
    even, odd = zip(*(widen_pairs(x.cast("bitcast", "i32")) for x in (a, b)), strict=True)
    return _add_product(_add_product(sums, *even), *odd)


def _falling_exp(x: Value) -> Value:
    # Knowing that `x` isn't positive spares the exponential its care for overflow.
    return fn.exp(-abs(x))


_program_of = cache(lambda function: decompose(trace(function, 1), Precision.FAST))


def _apply(function: Callable[[Value], Value], x: Reg) -> Reg:
    program, known = _program_of(function), dict[int, Reg]()
    work_out(x.function, program, x.lanes, known, {Step("tensor", (), 0): x})
    return known[program.results[0]]
