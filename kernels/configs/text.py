"""From the bytes of a file to text that is known to be JSON, or to the reason why it isn't."""

import json
import re
from itertools import accumulate
from pathlib import Path

from foretune.kernels.errors import FileError

MAX_BYTES = 32 * 2**20
MAX_NESTING = 32
TOO_DEEP = f"nesting is deeper than the limit of {MAX_NESTING} levels"
CONFLICT = "a merge conflict is unresolved; keep the entries you want and drop the markers"

_CONFLICT_MARKER = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1, ord("\n"): 0}
_OTHER_BYTES = bytes(set(range(256)) - set(_DEPTH_CHANGE))


def located(path: Path, line: int, cause: str) -> str:
    """A message about a file. Line 0 stands for the file as a whole."""
    name = str(path) if str(path).isprintable() else ascii(str(path))
    return f"{name}, line {line}: {cause}" if line else f"{name}: {cause}"


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def read_json_text(path: Path) -> str:
    """The file's text with LF line ends, within the limits and with valid syntax, or a `FileError`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise FileError(located(path, 0, f"can't be read: {getattr(error, 'strerror', error)}")) from error
    if len(data) > MAX_BYTES:
        raise FileError(located(path, 0, f"the file is larger than the limit of {MAX_BYTES >> 20} MiB"))
    text = _decode(path, data).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip(" \t\n\0"):
        raise FileError(located(path, 0, "the file is empty; restore it or delete it"))
    # The JSON parser recurses in C, so the depth has to be known before it runs.
    if line := line_too_deep(text):
        raise FileError(located(path, line, TOO_DEEP))
    try:
        # Only syntax matters here, and `int` is slow to refuse a number with a million digits.
        json.loads(text, parse_int=len)
    except json.JSONDecodeError as error:
        offset, cause = _diagnose(text, error)
        raise FileError(located(path, line_at(text, offset), cause)) from None
    return text


def _decode(path: Path, data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        cause = f"this is not valid {error.encoding.upper()} text; save the file as UTF-8, or restore it"
        raise FileError(located(path, line, cause)) from None


def line_too_deep(text: str) -> int | None:
    """The first line on which JSON text nests past the limit."""
    outside_strings = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2]
    brackets = b"".join(filter(None, outside_strings)).translate(None, _OTHER_BYTES)
    for position, depth in enumerate(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets))):
        if depth > MAX_NESTING:
            return brackets.count(b"\n", 0, position) + 1
    return None


def _diagnose(text: str, error: json.JSONDecodeError) -> tuple[int, str]:
    """Where the syntax error is, and what most likely happened to the file."""
    if marker := _CONFLICT_MARKER.search(text):
        return marker.start(), CONFLICT
    if text.startswith("version https://git-lfs"):
        return 0, "this is a Git LFS pointer; run `git lfs pull`"
    before, after = text[: error.pos].rstrip(), text[error.pos :].rstrip(" \t\n\0")
    # Python 3.13 and later point at the comma, earlier versions at the bracket after it.
    if "trailing comma" in error.msg:
        return error.pos, "a trailing comma is not JSON; remove it"
    if before.endswith(",") and after.startswith(("]", "}")):
        return len(before) - 1, "a trailing comma is not JSON; remove it"
    if after.startswith(("//", "/*", "#")):
        return error.pos, "a comment is not JSON; remove it, or move it into a field of its own"
    if error.msg == "Extra data":
        return error.pos, "more text follows the closing bracket; remove it"
    if before and "\n" not in after and not after.endswith("}"):
        return len(text.rstrip()), "the file is truncated; restore it or delete it"
    cause = error.msg.removesuffix(" at")
    return error.pos, f"this is not JSON: {cause[0].lower()}{cause[1:]} at column {error.colno}"
