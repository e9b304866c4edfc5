"""What a kernel's source says about its parameters: which it reads, which it writes, and which are sizes."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from foretune.kernels.triton_kernels.source import is_users_function, parse, resolve

_READS, _WRITES = ("load", "gather"), ("store", "scatter")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
# Where each takes a size: by position, and by keyword.
_SIZE_PLACES = {"cdiv": (0, "x"), "make_block_ptr": (1, "shape"), "make_tensor_descriptor": (1, "shape")}


@dataclass
class Usage:
    """`read` and `written` may name too many parameters, since the order of statements is ignored.

    `bounds` are those that limit a loop or a mask, as a length does and a stride or a seed doesn't.
    `calls` has the names of the functions of Triton's that it calls.
    """

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    bounds: set[str] = field(default_factory=set)
    calls: set[str] = field(default_factory=set)


def usage_of(jitted: Any, known: dict[int, Usage] | None = None) -> Usage:
    """The usage of a jit function, with that of the jit functions that it calls. Those are kept in `known`."""
    known = {} if known is None else known
    if id(jitted) not in known:
        known[id(jitted)] = usage = Usage()
        _Reader(jitted, usage, known).read()
    return known[id(jitted)]


class _Reader:
    def __init__(self, jitted: Any, usage: Usage, known: dict[int, Usage]) -> None:
        tree, self._scope = parse(jitted)
        self._nodes = [node for statement in tree.body for node in ast.walk(statement)]
        self._usage, self._known = usage, known
        self._parameters = set(inspect.signature(jitted.fn).parameters)
        # For each variable, the parameters that its value may be computed from without a load.
        self._origins = defaultdict(set, {name: {name} for name in self._parameters})

    def read(self) -> None:
        assignments = [node for node in self._nodes if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign)]
        for node in 2 * assignments:  # Twice, for a loop that uses what it assigns further down.
            origins = self._origins_of(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in ast.walk(target):
                    if isinstance(name, ast.Name):
                        self._origins[name.id] |= origins
        for other in self._nodes:
            if isinstance(other, ast.Compare) and isinstance(other.ops[0], _ORDERINGS):
                self._note_bounds(other.comparators[-1] if isinstance(other.ops[0], ast.Lt | ast.LtE) else other.left)
            elif isinstance(other, ast.Call):
                self._read_call(other)

    def _origins_of(self, node: ast.AST | None) -> set[str]:
        if isinstance(node, ast.Name):
            return self._origins[node.id]
        if node is None or (isinstance(node, ast.Call) and (_name(node) in _READS or "atomic" in _name(node))):
            return set()
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type"):
            return set()
        return set().union(*map(self._origins_of, ast.iter_child_nodes(node)))

    def _note_bounds(self, *nodes: ast.AST) -> None:
        for node in nodes:
            if isinstance(node, ast.Tuple | ast.List | ast.BinOp | ast.IfExp):
                self._note_bounds(*ast.iter_child_nodes(node))
            elif isinstance(node, ast.Name) and node.id in self._parameters:
                self._usage.bounds.add(node.id)

    def _read_call(self, call: ast.Call) -> None:
        usage, name, callee = self._usage, _name(call), resolve(call.func, self._scope)
        if is_users_function(callee):
            inner = usage_of(callee, self._known)
            usage.calls |= inner.calls
            for parameter, value in _bound(call, inspect.signature(callee.fn).parameters):
                usage.read |= self._origins_of(value) if parameter in inner.read else set()
                usage.written |= self._origins_of(value) if parameter in inner.written else set()
                self._note_bounds(*[value] * (parameter in inner.bounds))
            return
        usage.calls.add(name)
        values = [*call.args, *(keyword.value for keyword in call.keywords)]
        owner = call.func.value if isinstance(call.func, ast.Attribute) else None
        # A descriptor has methods for what `tl` has functions.
        pointer = self._origins_of(owner) or self._origins_of(values[0] if values else None)
        if name in _READS or "atomic" in name:
            usage.read |= pointer
        if name in _WRITES or "atomic" in name:
            usage.written |= pointer
        if "asm" in name or (owner is None and name in self._parameters):  # It could do anything.
            usage.read |= self._origins_of(call)
            usage.written |= self._origins_of(call)
        if name == "range":
            self._note_bounds(*call.args[:2][-1:])
        elif name in ("min", "minimum"):
            self._note_bounds(*call.args)
        elif name in _SIZE_PLACES:
            place, word = _SIZE_PLACES[name]
            self._note_bounds(*call.args[place : place + 1], *(k.value for k in call.keywords if k.arg == word))


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _bound(call: ast.Call, parameters: Mapping[str, Any]) -> Iterator[tuple[str | None, ast.AST]]:
    yield from zip(parameters, call.args, strict=False)
    yield from ((keyword.arg, keyword.value) for keyword in call.keywords)
