"""Tables for terminals, pipes and Markdown. Cells may come from anyone's file, so all text stays plain."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

# An underscore inside a word is no emphasis, and is left readable. `://` and `www.` would start a link.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_FIGURE = re.compile(r"[-+]?[\d,.]+(e[-+]\d+)?(x|%| \S+)?|-|")


def plain(value: object) -> str:
    """`value` as one line of text, with control and invisible characters written as escapes."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def markdown_text(value: object) -> str:
    """`value` as inline Markdown that shows it literally."""
    escaped = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", plain(value))
    # Code hosts find mentions and addresses after they have removed backslashes.
    return re.sub(r"@(?=\S)", "@&#8203;", escaped)


def print_line(value: object) -> None:
    """Print one line of plain text to stdout."""
    print(_printable(value))


def print_text(text: str) -> None:
    """Print several lines of plain text, such as a Markdown document, to stdout."""
    print("\n".join(map(_printable, text.split("\n"))))


def say(value: object) -> None:
    """Print one line to stderr. In a program, `warnings` would not do, as they may have been turned into errors."""
    print(plain(value), file=sys.stderr, flush=True)


def print_warning(value: object) -> None:
    say(f"warning: {value}")


def print_json(value: object) -> None:
    """Print `value` to stdout. Paths become strings."""
    print(json.dumps(value, indent=2, default=str))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Print a table to stdout. A terminal wraps long cells, and a pipe gets one whole row a line."""
    # Only here, since importing it draws from Python's global generator, and a program that is tuned imports `plain`.
    from rich import box
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    head, *body = (list(map(_printable, row)) for row in (headers, *rows))
    figures = _figure_columns(len(head), body)
    if title:
        print_line(title)
    if sys.stdout.isatty():
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for header, is_figure in zip(head, figures, strict=True):
            table.add_column(Text(header), justify="right" if is_figure else "left", overflow="fold")
        for row in body:
            table.add_row(*map(Text, row))
        Console().print(table)
        return
    widths = [max(map(cell_len, column)) for column in zip(head, *body, strict=True)]
    for row in (head, *body):
        gaps = [width - cell_len(cell) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(map(_padded, row, gaps, figures)).rstrip())


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table in GitHub's Markdown, with no final line break."""
    head, *body = ([markdown_text(cell) for cell in row] for row in (headers, *rows))
    rule = ["---:" if is_figure else "---" for is_figure in _figure_columns(len(head), body)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))


def _figure_columns(count: int, body: Sequence[Sequence[str]]) -> list[bool]:
    return [bool(body) and all(_FIGURE.fullmatch(row[column]) for row in body) for column in range(count)]


def _padded(cell: str, gap: int, to_the_right: bool) -> str:
    return " " * gap + cell if to_the_right else cell + " " * gap


def _printable(value: object) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return plain(value).encode(encoding, "backslashreplace").decode(encoding)
