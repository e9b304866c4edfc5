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

import torch

from foretune.autotune.failures import first_line
from foretune.kernels.backends import parse_device
from foretune.kernels.config import Shape
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.dtypes import DTYPES, parse_dtype
from foretune.kernels.errors import UsageError, quote, warn
from foretune.kernels.ops import Op, all_ops, get_op

_SIZE = re.compile(r"(\d{1,19}(?:\.\d{1,9})?)(?:([kmg])i?|e(\d{1,2})|(?:\^|\*\*)(\d{1,2}))?", re.ASCII)
_BETWEEN_SIZES = re.compile(r"\s*(?:[x,\N{MULTIPLICATION SIGN}]|(?<!\*)\*(?!\*))\s*|\s+")
_DURATION = re.compile(r"(\d{0,9}\.?\d{1,9}) *((?:hour|hr|minute|min|second|sec)s?|[hms]) *", re.ASCII)
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_GROUPED_DIGITS = re.compile(r"\d{1,3}(?:[,\s]\d{3})+|\d{1,3}\.000")

_OPTIONS: dict[str, dict[str, str]] = {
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
    "json": {"action": "store_true", "help": "print JSON"},
}


def add_options(parser: argparse.ArgumentParser, *names: str) -> None:
    """Add the shared options `names`. `--op`, `--dtype`, `--shape` and `--import` give a list, or None."""
    for name in names:
        parser.add_argument(f"--{name}", **_OPTIONS[name])  # type: ignore[arg-type]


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
    """The shapes that `--shape` gives, as typed: `op.stored_shape` makes a key of one."""
    return list(dict.fromkeys(map(parse_shape, values or ())))


def parse_shape(text: str) -> Shape:
    """Read `1024x4096`, `1024,4096`, `(1024, 4096)` or `4M`, where K, M and G are powers of 1024."""
    if ".." in text:
        raise UsageError(f"shape {quote(text)} is a range, and this command takes single shapes")
    inner = _unwrapped(text)
    parts = _BETWEEN_SIZES.split(inner)
    # 1,000,000 has an axis of "000" only as a slip.
    if re.fullmatch(r"\d{1,3}(,\d{3})+", inner) and any(part.startswith("0") for part in parts):
        raise UsageError(f"commas part the axes of shape {quote(text)}; write {inner.replace(',', '')}")
    shape = tuple(_parse_size(part, text) for part in parts)
    if 0 in shape:
        advice = f"; did you mean {_ungrouped(text)}?" if _grouped_numbers(text) else ""
        raise UsageError(f"shape {quote(text)} has no elements; every size must be 1 or more{advice}")
    # Commas and spaces list ops and dtypes, so people list sizes with them too. As axes, these would make terabytes.
    if {",", " "} & {*_gaps(inner)} and min(shape) >= 10**6:
        raise UsageError(f"commas and spaces part the axes of shape {quote(text)}; repeat --shape for several sizes")
    if math.prod(shape) >= 2**60:
        raise UsageError(f"shape {quote(text)} has more elements than any device holds")
    return shape


def parse_range(text: str) -> SizeRange:
    """Read a shape in which any axis may be a range, as in `1..512x576x1536`."""
    for number in (number for end in text.split("..") for number in _grouped_numbers(end)):
        if re.search(r"[,\s]0", number):  # No axis starts with 0, so these are the digits of one size.
            raise UsageError(f"range {quote(text)} has digits in groups, which part axes; write {_ungrouped(number)}")
    parts = _BETWEEN_SIZES.split(re.sub(r"\s*\.\.\s*", "..", _unwrapped(text)))
    lows, highs = [], []
    for part in parts:
        low, dots, high = part.partition("..")
        if dots and not (low and high):
            raise UsageError(f"range {quote(text)} lacks an end; give both, as in 1..512")
        lows.append(_parse_size(low, text))
        highs.append(_parse_size(high or low, text))
        if lows[-1] > highs[-1]:
            raise UsageError(f"range {quote(text)} is reversed, and so holds no size; did you mean {high}..{low}?")
    if 0 in lows:
        raise UsageError(f"range {quote(text)} has shapes with no elements; every size must be 1 or more")
    if math.prod(highs) >= 2**59:
        raise UsageError(f"range {quote(text)} ends at more elements than any device holds")
    return SizeRange(tuple(lows), tuple(highs))


def _unwrapped(text: str) -> str:
    """One shape without its brackets. A list of shapes is refused, since it would pass for one with more axes."""
    inner = text.strip().lower().replace("_", "").removeprefix("torch.size").strip("()[] ")
    gaps = "".join(_gaps(inner.removesuffix(",")))
    # Axes are parted in one way. The digits of 8x1,536 get advice of their own, but 8x64,128x64 is two shapes.
    is_mixed = len(set(gaps)) > 1 and (not _grouped_numbers(text) or re.search(r"x[, ]+x", gaps))
    if is_mixed or (len(inner.splitlines()) > 1 and not text.rstrip().endswith((")", "]"))):
        raise UsageError(f"shape {quote(text)} reads as several; give one to each --shape, such as 1024x4096")
    return inner.strip().removesuffix(",")


def _gaps(text: str) -> list[str]:
    """What parts each axis from the next: an x, a comma or a space."""
    gaps = _BETWEEN_SIZES.findall(re.sub(r"\s*\.\.\s*", "..", text.strip()))
    return [{"": " ", ",": ","}.get(gap.strip(), "x") for gap in gaps]


def warn_of_grouped_digits(values: Iterable[str] | None, ops: Iterable[Op]) -> None:
    """Warn of each `--shape` that is read as several axes, but looks like one number with its digits in groups.

    An op of one axis multiplies the axes out, so nothing else would show the slip. For the others `64,768,768` is a
    fine shape, and only a group that starts with 0 gives one away.
    """
    has_one_axis = any(len(op.axes) == 1 for op in ops)
    for text in dict.fromkeys(values or ()):
        if any(has_one_axis or re.search(r"\D0", number) for number in _grouped_numbers(text)):
            shape = parse_shape(text)
            meaning = f"{'x'.join(map(str, shape))}, which is {math.prod(shape)} elements"
            warn(f"shape {quote(text)} is read as {meaning}; did you mean {_ungrouped(text)}?")


def _grouped_numbers(text: str) -> list[str]:
    # What is in brackets is a tuple, and never matches.
    parts = re.split(r"[x*\N{MULTIPLICATION SIGN}]", text.lower())
    return [part.strip() for part in parts if _GROUPED_DIGITS.fullmatch(part.strip())]


def _ungrouped(text: str) -> str:
    for number in _grouped_numbers(text):
        text = text.replace(number, re.sub(r"\D", "", number))
    return "".join(text.split())


def _parse_size(part: str, text: str) -> int:
    if match := _SIZE.fullmatch(part):
        number, unit, tens, power = match.groups()
        size = Fraction(number) ** int(power or 1) * 10 ** int(tens or 0) * 1024 ** " kmg".index(unit or " ")
        if size.denominator == 1:
            return int(size)
    if re.search(r"\.\.|^[.=]|\w[-:\N{EN DASH}\N{HORIZONTAL ELLIPSIS}]\d", part):
        raise UsageError(f"malformed shape {quote(text)}; a range is two sizes with two dots between, as in 1..512")
    raise UsageError(f"malformed shape {quote(text)}; write whole sizes, such as 1024x4096, 1024,4096 or 4M")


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
