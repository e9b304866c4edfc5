"""Reading the fields of a line, and those that name its problem."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from foretune.kernels.config import Knob
from foretune.kernels.configs.document import shown
from foretune.kernels.dtypes import dtype_name, torch_dtype
from foretune.kernels.errors import UsageError, misspelt, quote
from foretune.kernels.problem import Kind, Problem

KIND_FIELDS = ("op", "dtype", "dtypes", "flags", "key", "unkeyed")
PROBLEM_FIELDS = (*KIND_FIELDS, "shape")
_CONSTANTS = {"None": None, "True": True, "False": False}


def take(fields: Mapping[str, Any], name: str, wanted: str, fits: Callable[[Any], bool], *default: Any) -> Any:
    """A field's value, or a `UsageError`. With a default, the field may be absent or null."""
    if default and fields.get(name) is None:
        return default[0]
    if name not in fields:
        slip = next((other for other in fields if misspelt(other, [name])), None)
        advice = f"; did you mean it by {quote(slip)}?" if slip else ""
        raise UsageError(f"{quote(name)} is missing{advice}")
    if not fits(fields[name]):
        raise UsageError(f"{quote(name)} must be {wanted}, not {shown(fields[name])}")
    return fields[name]


def is_text(value: object) -> bool:
    return isinstance(value, str)


def is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_config(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(knob, Knob) for knob in value.values())


def _is_names(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(is_name, value)) and len(set(value)) == len(value)


def _is_shape(value: object) -> bool:
    return isinstance(value, list | tuple | dict) and all(
        map(is_count, value.values() if isinstance(value, dict) else value)
    )


def parse_kind(fields: object) -> Kind:
    if not isinstance(fields, dict):
        raise UsageError(f"an entry must be an object, not {shown(fields)}")
    op, dtype = take(fields, "op", "a name", is_name), _stored_dtype(take(fields, "dtype", "a name", is_name))
    if fields.keys().isdisjoint(KIND_FIELDS[2:]):
        return Kind(op, dtype)
    dtypes, flags = (take(fields, name, "an object of plain values", is_config, {}) for name in ("dtypes", "flags"))
    settings = {name: _stored_dtype(str(value)) for name, value in dtypes.items()} | {
        n: str(v) for n, v in flags.items()
    }
    key, unkeyed = (tuple(take(fields, name, "a list of names", _is_names, ())) for name in ("key", "unkeyed"))
    return replace(Kind.of(op, dtype, settings), key=key, unkeyed=unkeyed)


def parse_problem(fields: Any) -> Problem:
    """Named sizes are in the order of "key", since a tool may have sorted the object's. Without it, all are keyed."""
    kind, shape = parse_kind(fields), take(fields, "shape", "a list of whole numbers of 0 or more", _is_shape)
    if not isinstance(shape, dict):
        if kind.axes and len(shape) != len(kind.axes):
            raise UsageError(f'"shape" must have a size for each of {quote(", ".join(kind.axes))}')
        return kind.at(tuple(shape))
    if missing := [name for name in kind.key if name not in shape]:
        raise UsageError(f'"shape" lacks {quote(missing[0])}, which "key" names')
    key = {name: shape[name] for name in (kind.key if "key" in fields else shape)}
    return kind.with_sizes(key, {name: size for name, size in shape.items() if name not in key})


def kind_fields(kind: Kind) -> dict[str, Any]:
    """The inverse of `parse_kind`."""
    flags = {name: _as_json(text) for name, text in kind.flags}
    optional = {"dtypes": dict(kind.dtypes), "flags": flags, "key": list(kind.key), "unkeyed": list(kind.unkeyed)}
    return {"op": kind.op, "dtype": kind.dtype} | {name: value for name, value in optional.items() if value}


def problem_fields(problem: Problem) -> dict[str, Any]:
    """The inverse of `parse_problem`."""
    fields = {name: value for name, value in kind_fields(problem).items() if name not in ("key", "unkeyed")}
    if not problem.axes:
        return fields | {"shape": list(problem.shape)}
    return fields | {"shape": dict(zip(problem.axes, problem.shape, strict=True)), "key": list(problem.key)}


def _as_json(text: str) -> Knob:
    """The plain value whose text this is, or else the text."""
    with contextlib.suppress(ValueError):
        value = _CONSTANTS[text] if text in _CONSTANTS else int(text) if text.lstrip("-").isdigit() else float(text)
        if str(value) == text and len(text) < 50 and math.isfinite(value or 0):
            return value
    return text


@functools.lru_cache(maxsize=256)
def _stored_dtype(spelling: str) -> str:
    dtype = torch_dtype(spelling)
    return spelling if dtype is None else dtype_name(dtype)
