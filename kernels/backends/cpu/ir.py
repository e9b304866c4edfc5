"""Writing LLVM IR as text, with Python's operators and structured control flow.

Text is what gets hashed to find cached code, and writing it takes a fraction of the time of llvmlite's builder.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from foretune.kernels.backends import float32

Operand: TypeAlias = "Reg | int | float"

CACHE_LINE = 64
# Bytes. The hardware's own prefetcher stops at each page's end, which costs a stream from memory 5 to 10%.
PREFETCH_DISTANCE = 3072

_FLOAT_OPCODES = {"add": "fadd", "sub": "fsub", "mul": "fmul", "slt": "olt", "sle": "ole", "eq": "oeq", "ne": "une"}
_MANGLED = {"float": "f32", "double": "f64", "half": "f16"}


def vector(lanes: int, element: str) -> str:
    """The type of `lanes` elements. One lane is a scalar."""
    return element if lanes == 1 else f"<{lanes} x {element}>"


@functools.cache
def split(type: str) -> tuple[int, str]:
    """The inverse of `vector`."""
    match = re.fullmatch(r"<(\d+) x (\w+)>", type)
    return (int(match[1]), match[2]) if match else (1, type)


def _mangled(type: str) -> str:
    """A type as the name of an intrinsic spells it."""
    lanes, element = split(type)
    return f"{f'v{lanes}' if lanes > 1 else ''}{_MANGLED.get(element, element)}"


def _operator(opcode: str) -> Callable[[Reg, Operand], Reg]:
    return lambda a, b: a.binary(opcode, b)


@dataclass(eq=False, slots=True)
class Reg:
    """A typed value. Integers compare as signed; `//`, `%` and `>>` treat them as unsigned."""

    function: Function
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def lanes(self) -> int:
        return split(self.type)[0]

    def like(self, other: Operand) -> Reg:
        """`other`, or a constant of this value's type."""
        return other if isinstance(other, Reg) else self.function.constant(self.type, other)

    def binary(self, opcode: str, other: Operand) -> Reg:
        if split(self.type)[1] in _MANGLED:
            opcode = _FLOAT_OPCODES.get(opcode, opcode)
        return self.function.emit(self.type, f"{opcode} {self}, {self.like(other).name}")

    def compare(self, predicate: str, other: Operand) -> Reg:
        is_float = split(self.type)[1] in _MANGLED
        opcode = f"fcmp {_FLOAT_OPCODES.get(predicate, predicate)}" if is_float else f"icmp {predicate}"
        return self.function.emit(vector(self.lanes, "i1"), f"{opcode} {self}, {self.like(other).name}")

    def cast(self, opcode: str, element: str, lanes: int = 0) -> Reg:
        """Convert each lane. A bitcast may also give another number of `lanes`."""
        type = vector(lanes or self.lanes, element)
        return self.function.emit(type, f"{opcode} {self} to {type}")

    def select(self, if_true: Reg, if_false: Operand) -> Reg:
        return self.function.emit(if_true.type, f"select {self}, {if_true}, {if_true.like(if_false)}")

    def intrinsic(self, name: str, *others: Operand) -> Reg:
        """Call `llvm.<name>`, whose operands and result all have this value's type."""
        return self.function.call(self.type, f"llvm.{name}.{_mangled(self.type)}", self, *map(self.like, others))

    def min(self, other: Operand) -> Reg:
        """The lesser of two integers."""
        return self.intrinsic("smin", other)

    def splat(self, lanes: int) -> Reg:
        """This scalar in every lane."""
        if lanes == 1:
            return self
        type = f"<1 x {self.type}>"
        return self.function.emit(type, f"insertelement {type} poison, {self}, i32 0").shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Reg | None = None) -> Reg:
        """Two or more lanes, picked from this vector followed by `other`."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        type = vector(len(picks), split(self.type)[1])
        return self.function.emit(type, f"shufflevector {self}, {other or self}, {mask}")

    def lane(self, index: int) -> Reg:
        if self.lanes == 1:
            return self
        return self.function.emit(split(self.type)[1], f"extractelement {self}, i32 {index}")

    def at(self, index: Reg | int, element: str = "i8") -> Reg:
        """This pointer, moved on by `index` elements."""
        offset = index if isinstance(index, Reg) else f"i64 {index}"
        return self.function.emit("ptr", f"getelementptr {element}, {self}, {offset}")

    def load(self, type: str) -> Reg:
        """What this pointer points at, however it is aligned."""
        return self.function.emit(type, f"load {type}, {self}, align 1")

    def load_where(self, mask: Reg, type: str) -> Reg:
        """The lanes that `mask` picks, and zeros. The others' places needn't be mapped."""
        alignment, zeros = self.function.constant("i32", 1), self.function.constant(type, 0)
        return self.function.call(type, f"llvm.masked.load.{_mangled(type)}.p0", self, alignment, mask, zeros)

    def prefetch(self, level: int = 1) -> None:
        """Bring the line here into the cache of that level. Any address will do, mapped or not."""
        read, keep, data = (self.function.constant("i32", number) for number in (0, 4 - level, 1))
        self.function.call("void", "llvm.prefetch.p0", self, read, keep, data)

    def store(self, value: Reg, streaming_alignment: int = 0) -> None:
        """Write through this pointer; past the caches, if the alignment that this needs is promised."""
        suffix = f"{streaming_alignment}, !nontemporal !{{i32 1}}" if streaming_alignment else "1"
        self.function.line(f"store {value}, {self}, align {suffix}")

    def store_where(self, mask: Reg, value: Reg) -> None:
        """Write the lanes that `mask` picks. The others' places needn't be mapped."""
        alignment = self.function.constant("i32", 1)
        self.function.call("void", f"llvm.masked.store.{_mangled(value.type)}.p0", value, self, alignment, mask)

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __truediv__ = _operator("fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")

    def __invert__(self) -> Reg:
        return self.binary("xor", -1)

    def __lt__(self, other: Operand) -> Reg:
        return self.compare("slt", other)

    def __le__(self, other: Operand) -> Reg:
        return self.compare("sle", other)

    def __gt__(self, other: Operand) -> Reg:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Reg:
        return self.like(other) <= self


@dataclass(frozen=True)
class Variable:
    """A value that changes. It lives on the stack until LLVM moves it to a register."""

    slot: Reg
    type: str

    def get(self) -> Reg:
        return self.slot.load(self.type)

    def set(self, value: Operand) -> None:
        self.slot.store(value if isinstance(value, Reg) else self.slot.function.constant(self.type, value))


class Function:
    """A function being written. A `void` one returns at its end by itself."""

    def __init__(self, name: str, result: str, *parameters: str) -> None:
        self.name, self.result = name, result
        self.declarations: dict[str, str] = {}
        self._numbers = itertools.count()
        self._slots: list[str] = []
        self._lines: list[str] = []
        self.parameters = [Reg(self, type, f"%a{index}") for index, type in enumerate(parameters)]

    def line(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def emit(self, type: str, text: str) -> Reg:
        result = Reg(self, type, f"%v{next(self._numbers)}")
        self.line(f"{result.name} = {text}")
        return result

    def constant(self, type: str, number: float) -> Reg:
        lanes, element = split(type)
        if element in _MANGLED:
            # IR spells every float as the bits of a double that holds it exactly.
            exact = float32.rounded(float(number)) if element == "float" else number
            text = f"0x{struct.pack('>d', exact).hex().upper()}"
        else:
            text = "null" if element == "ptr" else str(int(number))
        return Reg(self, type, text if lanes == 1 else f"splat ({element} {text})")

    def integer(self, number: Reg | int) -> Reg:
        return number if isinstance(number, Reg) else self.constant("i64", number)

    def pack(self, scalars: Sequence[Reg]) -> Reg:
        """A vector of `scalars`."""
        if len(scalars) == 1:
            return scalars[0]
        result = Reg(self, vector(len(scalars), scalars[0].type), "poison")
        for index, scalar in enumerate(scalars):
            result = self.emit(result.type, f"insertelement {result}, {scalar}, i32 {index}")
        return result

    def call(self, result: str, callee: str | Reg, *arguments: Reg) -> Reg:
        """Call a pointer, or a function of LLVM's or of a library's by its name."""
        if isinstance(callee, str):
            types = ", ".join(argument.type for argument in arguments)
            self.declarations[callee] = f"declare {result} @{callee}({types})"
        target = f"@{callee}" if isinstance(callee, str) else callee.name
        text = f"call {result} {target}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.emit(result, text)
        self.line(text)
        return Reg(self, "void", "")

    def copy(self, target: Reg, source: Reg, size: Reg | int) -> None:
        """Copy `size` bytes between places that don't overlap."""
        self.call("void", "llvm.memcpy.p0.p0.i64", target, source, self.integer(size), self.constant("i1", 0))

    def clear(self, target: Reg, size: Reg | int) -> None:
        zero, volatile = self.constant("i8", 0), self.constant("i1", 0)
        self.call("void", "llvm.memset.p0.i64", target, zero, self.integer(size), volatile)

    def buffer(self, size: Reg | int) -> Reg:
        """`size` bytes of stack, on a cache line. A run-time size takes more each time it is reached."""
        if isinstance(size, Reg):
            return self.emit("ptr", f"alloca i8, {size}, align 64")
        return self._slot(f"[{size} x i8], align 64")

    def variable(self, initial: Reg | int) -> Variable:
        value = self.integer(initial)
        variable = Variable(self._slot(value.type), value.type)
        variable.set(value)
        return variable

    def give_back(self, value: Reg | None = None) -> None:
        self.line(f"ret {value or 'void'}")
        self._enter(self._label())

    @contextlib.contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.line(f"br {condition}, label %{body}, label %{after}")
        self._enter(body)
        yield
        self.line(f"br label %{after}")
        self._enter(after)

    @contextlib.contextmanager
    def until(self, position: Variable, stop: Reg | int) -> Iterator[Reg]:
        """Repeat while `position < stop`, giving its value. The body moves it on."""
        test = self._label()
        self.line(f"br label %{test}")
        self._enter(test)
        current = position.get()
        with self.when(current < stop):
            yield current
            self.line(f"br label %{test}")
            self._enter(self._label())

    @contextlib.contextmanager
    def loop(self, start: Reg | int, stop: Reg | int, step: Reg | int = 1) -> Iterator[Reg]:
        """`for index in range(start, stop, step)`."""
        position = self.variable(start)
        with self.until(position, stop) as index:
            yield index
            position.set(index.binary("add nsw", step))

    def _slot(self, type: str) -> Reg:
        name = f"%v{next(self._numbers)}"
        self._slots.append(f"  {name} = alloca {type}")
        return Reg(self, "ptr", name)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _enter(self, label: str) -> None:
        self._lines.append(f"{label}:")

    def __str__(self) -> str:
        # Left to chance, a spilled vector can straddle two pages, and the kernel is four times slower in that process.
        attributes = "nounwind alignstack(64)"
        head = f"define {self.result} @{self.name}({', '.join(map(str, self.parameters))}) {attributes} {{"
        end = "  ret void" if self.result == "void" else "  unreachable"
        return "\n".join([head, *self._slots, *self._lines, end, "}"])


def module_of(*functions: Function) -> str:
    """The IR of functions that are compiled together."""
    declared = {name: text for function in functions for name, text in function.declarations.items()}
    return "\n\n".join([*map(str, functions), "\n".join(declared.values())]) + "\n"
