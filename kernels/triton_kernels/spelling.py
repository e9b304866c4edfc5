"""Values of arguments and knobs as words that stand in a file and on a command line."""

import ast
import enum
import math
import numbers
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import torch

from foretune.kernels.config import Knob
from foretune.kernels.dtypes import dtype_name

SCALARS = frozenset((int, float, bool, str, type(None)))


def plain_value(value: Any) -> Any:
    """`value` without a `tl.constexpr` around it, and with numpy's scalars as Python's."""
    if is_tritons(value, "constexpr"):
        return plain_value(value.value)
    if isinstance(value, tuple | list):
        return tuple(map(plain_value, value))
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value


def as_list(values: Any) -> list[Any]:
    return [values] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)


def spell(value: Any) -> str:
    """A word that is the same in every process, and has no space, comma or colon."""
    return quote(text_of(plain_value(value)), safe="@+")


def read(text: str) -> Any:
    """The inverse of `text_of`. What no text can rebuild, such as a function, comes back as its name."""
    if text.startswith("@"):
        return text[1:]
    if text.startswith("tl."):
        import triton.language as tl

        return tl.dtype(text[3:]) if tl.dtype.is_dtype(text[3:]) else text
    if isinstance(dtype := vars(torch).get(text), torch.dtype):
        return dtype
    if text in ("inf", "-inf", "nan"):
        return float(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def as_knob(value: Any) -> Knob:
    """A knob's value as JSON can hold it."""
    value = plain_value(value)
    if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return value  # type: ignore[no-any-return]
    return text_of(value)


def text_of(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"@{value.name}"
    if isinstance(value, str):
        # In quotes wherever it could be taken for something else, as "True" or "float16" could.
        return value if value.isidentifier() and isinstance(read(value), str) else repr(value)
    if value is None or isinstance(value, numbers.Real):
        return repr(value)
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if is_tritons(value, "dtype"):
        return f"tl.{value}"
    if isinstance(value, tuple):
        items = [repr(item) if type(item) is str else text_of(item) for item in value]
        return f"({','.join(items)}{',' if len(items) == 1 else ''})"
    if isinstance(value, torch.Tensor):
        return dtype_name(value.dtype)
    name = getattr(value, "__name__", None)
    return "@" + (name if isinstance(name, str) else re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)))


def is_tritons(value: Any, class_name: str) -> bool:
    return type(value).__name__ == class_name and type(value).__module__.startswith("triton.")
