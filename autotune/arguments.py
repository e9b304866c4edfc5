"""The options that commands share, and the spellings that people type for them."""

import argparse
import fnmatch
import importlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from foretune.autotune.failures import first_line
from foretune.kernels.backends import parse_device
from foretune.kernels.config import Shape
from foretune.kernels.dtypes import DTYPES, parse_dtype
from foretune.kernels.errors import UsageError, quote
from foretune.kernels.ops import Op, all_ops, get_op

Sizes = Shape | dict[str, int]
"""A shape as it was typed: by position, or by name."""

GROUPED_DIGITS = re.compile(r"(?<!\d)\d{1,3}(?:[,\s]\d{3})+(?!\d)")
_SIZE = re.compile(r"(\d{1,19}(?:\.\d{1,9}(?=[kmge]))?)(?:([kmg])i?|e(\d{1,2})|(?:\^|\*\*)(\d{1,2}))?", re.ASCII)
_SIZE_NAME = re.compile(r"(?<!\w)([^\W\d]\w*)\s*<?=\s*")
_BETWEEN_SIZES = re.compile(r"\s*(?:[x,\N{MULTIPLICATION SIGN}]|(?<!\*)\*(?!\*))\s*|\s+")
_DURATION = re.compile(r"(\d{0,9}\.?\d{1,9}) *((?:hour|hr|minute|min|second|sec)s?|[hms]) *", re.ASCII)
_SECONDS = {"h": 3600, "m": 60, "s": 1}

_OPTIONS: dict[str, dict[str, Any]] = {
    "op": {"action": "append", "help": "an op; repeat it, use commas, or say all"},
    "dtype": {"action": "append", "help": "float16, bfloat16 or float32; repeat it or use commas"},
    "shape": {"action": "append", "help": "such as 1024x4096 or 4M; repeat it for more"},
    "device": {"help": "cpu, cuda or cuda:1 (default: the GPU if there is one)"},
    "import": {
        "action": "append",
        "dest": "imports",
        "metavar": "MODULE",
        "help": "a module or .py file that defines your own ops",
    },
    "patch": {"action": "store_true", "help": "send the command's torch calls to our kernels"},
    "json": {"action": "store_true", "help": "print JSON"},
}


def add_options(parser: argparse._ActionsContainer, *names: str) -> None:
    """Add the shared options `names`. `--op`, `--dtype`, `--shape` and `--import` give a list, or None."""
    for name in names:
        parser.add_argument(f"--{name}", **_OPTIONS[name])


def whole_number(least: int) -> Callable[[str], int]:
    """An argparse `type` for a count."""

    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text) >= least):
            raise argparse.ArgumentTypeError(f"give a whole number, {least} or more, not {quote(text)}")
        return int(text)

    return parse


def command_of(args: argparse.Namespace) -> list[str]:
    """The words of a `command` that takes the remainder, without the `--` before them."""
    return list(args.command[args.command[:1] == ["--"] :])


def matches(pattern: str, name: str) -> bool:
    """Whether a shell pattern matches a kernel's name, or any run of its dotted parts, such as its package."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def duration(text: str) -> float:
    """An argparse `type` for a time such as `90s`, `10m` or `1h30m`, in seconds."""
    typed = text.strip().lower()
    seconds = sum(float(number) * _SECONDS[unit[0]] for number, unit in _DURATION.findall(typed))
    if _DURATION.sub("", typed) or not seconds:
        raise argparse.ArgumentTypeError(f"give a time with its unit, such as 90s, 10m or 1h30m, not {quote(text)}")
    return seconds


def split_names(values: Iterable[str] | None, kind: str) -> list[str]:
    """The distinct names in a repeated option whose values may hold commas."""
    names = [name for value in values or () for name in value.replace(",", " ").split()]
    if values and not names:
        raise UsageError(f"--{kind} is empty; give a name")
    return list(dict.fromkeys(names))


def parse_ops(values: Iterable[str] | None) -> list[Op]:
    """The ops that `--op` names, or none if it wasn't given."""
    groups = (all_ops() if name == "all" else [get_op(name)] for name in split_names(values, "op"))
    return list(dict.fromkeys(op for group in groups for op in group))


def parse_dtypes(values: Iterable[str] | None) -> list[torch.dtype]:
    """The dtypes that `--dtype` names, or all three if it wasn't given."""
    groups = (DTYPES if name == "all" else [parse_dtype(name)] for name in split_names(values, "dtype"))
    return list(dict.fromkeys(dtype for group in groups for dtype in group)) or list(DTYPES)


def parse_shapes(values: Iterable[str] | None) -> list[Shape]:
    """The shapes that `--shape` gives, for a command that takes them only by position."""
    shapes = list(map(parse_shape, values or ()))
    if any(isinstance(shape, dict) for shape in shapes):
        raise UsageError("this command takes a shape without names, such as 1024x4096")
    return list(dict.fromkeys(shape for shape in shapes if isinstance(shape, tuple)))


def parse_shape(text: str) -> Sizes:
    """Read `1024x4096`, `(1024, 4096)`, `M=1024,N=4096` or `4M`, where K, M and G are powers of 1024."""
    if ".." in text:
        raise UsageError(f"shape {quote(text)} is a range, and this command takes single shapes")
    return parse_range(text)[0]


def parse_range(text: str) -> tuple[Sizes, Sizes]:
    """The two ends of a shape in which any axis may be a range, as in `1..512x576x1536`."""
    shape, names = f"shape {quote(text)}", _SIZE_NAME.findall(text)
    bare = _SIZE_NAME.sub("", text).lower().replace("_", "").strip().removeprefix("torch.size").strip("()[]").strip()
    inner = re.sub(r"\s*\.\.\s*", "..", bare.removesuffix(","))
    parts, gaps = _BETWEEN_SIZES.split(inner), {gap.strip() for gap in _BETWEEN_SIZES.findall(inner)}
    if (number := GROUPED_DIGITS.search(inner)) and re.search(r"\D0", number[0]):  # No axis starts with 0.
        digits = "".join(filter(str.isdigit, number[0]))
        raise UsageError(f"{shape} has digits in groups, which part axes; write {digits}")
    # A list of shapes would pass for one with more axes.
    if len(gaps) > 1 or (len(inner.splitlines()) > 1 and not text.rstrip().endswith((")", "]"))):
        raise UsageError(f"{shape} reads as several; give one to each --shape, such as 1024x4096")
    lows, highs = zip(*(_parse_axis(part, shape) for part in parts), strict=True)
    if names:
        if not len(names) == len(set(names)) == len(parts):
            raise UsageError(f"{shape} must name each size once, as in M=128,N=64")
        return dict(zip(names, lows, strict=True)), dict(zip(names, highs, strict=True))
    # Commas and spaces list ops and dtypes, so people list sizes with them too. As axes, these would make terabytes.
    if gaps & {",", ""} and min(lows) >= 10**6:
        raise UsageError(f"commas and spaces part the axes of {shape}; repeat --shape for several sizes")
    if math.prod(highs) >= 2**59:
        raise UsageError(f"{shape} has more elements than any device holds")
    return lows, highs


def _parse_axis(part: str, shape: str) -> tuple[int, int]:
    first, dots, last = part.partition("..")
    if dots and not (first and last):
        raise UsageError(f"{shape} lacks an end of its range; give both, as in 1..512")
    low, high = _parse_size(first, shape), _parse_size(last or first, shape)
    if low > high:
        raise UsageError(f"{shape} is reversed, and so holds no size; did you mean {last}..{first}?")
    if not low:
        raise UsageError(f"{shape} has no elements; every size must be 1 or more")
    return low, high


def _parse_size(word: str, shape: str) -> int:
    if match := _SIZE.fullmatch(word):
        number, unit, tens, power = match.groups()
        size = Fraction(number) ** int(power or 1) * 10 ** int(tens or 0) * 1024 ** " kmg".index(unit or " ")
        if size.denominator == 1:
            return int(size)
    raise UsageError(f"malformed {shape}; write whole sizes, such as 1024x4096 or 4M, and a range as in 1..512")


def parse_devices(text: str | None) -> list[torch.device]:
    """The present devices that `--device` names. `all` is every GPU, or the CPU where there is none."""
    if text is None:
        return [parse_device(None)]
    if text.strip().lower() == "all":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [torch.device("cuda", index) for index in range(count)] or [torch.device("cpu")]
    return list(dict.fromkeys(map(parse_device, split_names([text], "device"))))


def import_modules(modules: Iterable[str] | None) -> None:
    """Import what `--import` names, which registers its ops: a module's name, or a Python file's path."""
    for module in modules or ():
        folder, name = locate_module(module)
        # A console script, unlike `python -m`, doesn't look in the working folder.
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        importlib.invalidate_caches()
        try:
            found = importlib.import_module(name)
        except (Exception, SystemExit) as error:
            raise UsageError(f"can't import {quote(module)}: {first_line(error)}") from error
        if module.endswith(".py") and not os.path.samefile(found.__file__ or os.devnull, module):
            raise UsageError(f"can't import {quote(module)}: another module is called {name}; rename the file")


def locate_module(module: str) -> tuple[Path, str]:
    """The folder to search for what `--import` names, and the module's name."""
    if not module.endswith(".py"):
        return Path.cwd(), module
    path = Path(module).absolute()
    if not path.is_file():
        raise UsageError(f"can't import {quote(module)}: there is no such file")
    return path.parent, path.stem
