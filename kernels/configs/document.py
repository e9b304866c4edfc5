"""The layout that both kinds of file share: a `format`, other header fields, and one list of items."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from foretune.kernels.configs.text import MAX_BYTES, TOO_DEEP, line_at, line_too_deep, located, read_json_text
from foretune.kernels.errors import FileError, quote

FORMAT = 2
MAX_ITEMS = 100_000
_MAX_DIGITS = 100

_SEPARATORS = re.compile(r"[ \t\n,:]*")


class Item(NamedTuple):
    """One JSON value. `flaw` says what a lenient parser would have let through, such as NaN."""

    value: Any
    text: str
    line: int
    flaw: str | None


class Document(NamedTuple):
    format: int
    header: dict[str, Item]
    lists: dict[str, list[Item]]


class _Scanner:
    """Walks text whose syntax is valid. `json` alone can't say on which line a value stood."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.offset = 0
        self._line = 1
        self._counted_to = 0
        self._flaws: list[str] = []
        self._decoder = json.JSONDecoder(
            object_pairs_hook=self._object,
            parse_constant=self._float,
            parse_float=self._float,
            parse_int=self._int,
        )

    def peek(self) -> str:
        separators = _SEPARATORS.match(self.text, self.offset)
        assert separators is not None
        self.offset = separators.end()
        return self.text[self.offset]

    def members(self) -> Iterator[None]:
        """Enter the object or list that comes next, and pause before each of its members."""
        self.offset += 1
        while self.peek() not in "]}":
            yield
        self.offset += 1

    def item(self) -> Item:
        self.peek()
        start = self.offset
        self._line += self.text.count("\n", self._counted_to, start)
        self._counted_to = start
        self._flaws.clear()
        value, self.offset = self._decoder.raw_decode(self.text, start)
        return Item(value, self.text[start : self.offset], self._line, next(iter(self._flaws), None))

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, value in pairs:
            if name in fields:
                self._flaws.append(_repeated(name))
                # Neither value can be trusted, least of all to tell which problem an entry is for.
                value = None
            fields[name] = value
        return fields

    def _float(self, literal: str) -> float:
        number = float(literal)
        if not math.isfinite(number):
            self._flaws.append(f"{literal[:20]} is not a finite number")
        return number

    def _int(self, literal: str) -> int | None:
        if len(literal) > _MAX_DIGITS:
            self._flaws.append(f"a number has more than {_MAX_DIGITS} digits")
            return None
        return int(literal)


def _repeated(name: str) -> str:
    return f"duplicate key {quote(name)}; keep one"


def read_document(path: Path, kind: str, list_name: str, *other_names: str) -> Document:
    """Read a `kind` of file whose items are under `list_name`, and perhaps `other_names`. Only items may have flaws."""
    scanner = _Scanner(read_json_text(path))
    if scanner.peek() != "{":
        line = line_at(scanner.text, scanner.offset)
        raise FileError(located(path, line, f"this is not a {kind}: it must be a JSON object"))
    header: dict[str, Item] = {}
    lists: dict[str, list[Item]] = {}
    for _ in scanner.members():
        key = scanner.item()
        if key.value in header or key.value in lists:
            raise FileError(located(path, key.line, _repeated(key.value)))
        if key.value in (list_name, *other_names) and scanner.peek() == "[":
            items = lists[key.value] = []
            for _ in scanner.members():
                items.append(scanner.item())
                _check_count(path, len(items))
        elif key.value in other_names:
            lists[key.value] = [scanner.item()]
        else:
            header[key.value] = scanner.item()
            _check_count(path, len(header))
    version = _format(path, kind, header.pop("format", None))
    if list_name not in lists:
        raise FileError(located(path, 0, f"this is not a {kind}: it has no list of {quote(list_name)}"))
    for item in header.values():
        if item.flaw:
            raise FileError(located(path, item.line, item.flaw))
    return Document(version, header, {name: lists.get(name, []) for name in (list_name, *other_names)})


def _check_count(path: Path, count: int) -> None:
    if count > MAX_ITEMS:
        raise FileError(located(path, 0, f"there are more entries than the limit of {MAX_ITEMS:,}"))


def _format(path: Path, kind: str, version: Item | None) -> int:
    if version is None:
        raise FileError(located(path, 0, f'this is not a {kind}: it has no "format"'))
    if type(version.value) is not int or version.value < 1:
        cause = f'"format" must be the number {FORMAT}, not {shown(version.value)}'
        raise FileError(located(path, version.line, cause))
    if version.value > FORMAT:
        cause = f"format {version.value} is newer than this Foretune reads ({FORMAT}); upgrade Foretune"
        raise FileError(located(path, version.line, cause))
    return version.value


def shown(value: object) -> str:
    """A value from a file, short and safe enough for a message."""
    text = json.dumps(value, default=repr)
    return text if len(text) <= 40 else text[:37] + "..."


def dump(value: object) -> str:
    """Strict JSON on one line."""
    return json.dumps(value, allow_nan=False)


def read_back(value: object) -> Any:
    """`value` as it would be read from a file's list of items, or a `ValueError` if it couldn't be."""
    text = dump(value)
    if line_too_deep(f"[[{text}]]"):
        raise ValueError(TOO_DEEP)
    item = _Scanner(text).item()
    if item.flaw:
        raise ValueError(item.flaw)
    return item.value


def one_line(text: str) -> str:
    """JSON text as it was, less its line breaks. No JSON string has one inside it."""
    return " ".join(part.strip() for part in text.split("\n"))


def render_document(path: Path, header: Mapping[str, Any], lists: Mapping[str, Iterable[str]]) -> bytes:
    """The bytes of a file whose items each start a line. Refuses to make one that couldn't be read back."""
    fields = [f"\n  {dump(name)}: {dump(value)}" for name, value in {"format": FORMAT, **header}.items()]
    for name, texts in lists.items():
        items = [f"\n    {text}" for text in texts]
        _check_count(path, len(items))
        fields.append(f"\n  {dump(name)}: [{','.join(items)}\n  ]")
    data = f"{{{','.join(fields)}\n}}\n".encode()
    if len(data) > MAX_BYTES:
        raise FileError(located(path, 0, f"saving would pass the limit of {MAX_BYTES >> 20} MiB"))
    return data
