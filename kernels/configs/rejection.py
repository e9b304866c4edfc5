"""What tuning has found against a kernel's configs, as it stands in a file."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foretune.kernels.config import Knob
from foretune.kernels.configs.document import Item, dump
from foretune.kernels.configs.entry import ordered_config
from foretune.kernels.configs.fields import (
    PROBLEM_FIELDS,
    is_config,
    is_name,
    is_text,
    parse_problem,
    problem_fields,
    take,
)
from foretune.kernels.configs.text import located
from foretune.kernels.errors import FileError, UsageError
from foretune.kernels.problem import Problem

REJECTED = "rejected_configs"
WRONG, TOO_LARGE, DISPUTED = "wrong", "too large", "disputed"

_KNOWN_FIELDS = (*PROBLEM_FIELDS, "config", "kind", "kernel_hash")


@dataclass(frozen=True)
class Rejection:
    """`config` failed at `problem`, in the way that `kind` names, when the kernel's body had this hash.

    If it is `DISPUTED`, `config` differed from others there, and no reference said which were right.
    """

    problem: Problem
    config: dict[str, Knob]
    kind: str
    kernel_hash: str
    extra: dict[str, Any] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        what = "that the configs disagree" if self.kind == DISPUTED else f"that the config fails ({self.kind})"
        return f"{what} at {self.problem}"

    @property
    def text(self) -> str:
        known = {**problem_fields(self.problem), "config": ordered_config(self.config)}
        known |= {"kind": self.kind, "kernel_hash": self.kernel_hash}
        return dump(known | dict(sorted(self.extra.items())))


def distinct(rejections: Iterable[Rejection]) -> tuple[Rejection, ...]:
    """Each once, in the file's order."""
    by_text = {rejection.text: rejection for rejection in rejections}
    return tuple(by_text[text] for text in sorted(by_text, key=lambda text: (by_text[text].problem, text)))


def parse_rejections(path: Path, items: Iterable[Item]) -> tuple[Rejection, ...]:
    """A line that can't be read is a `FileError`, since any entry might be the one that it warns of."""
    rejections = []
    for item in items:
        try:
            if item.flaw:
                raise UsageError(item.flaw)
            rejections.append(parse_rejection(item.value))
        except UsageError as error:
            raise FileError(located(path, item.line, f"a rejected config: {error}")) from None
    return distinct(rejections)


def parse_rejection(fields: Any) -> Rejection:
    problem, kind = parse_problem(fields), take(fields, "kind", "a name", is_name)
    config = take(fields, "config", "an object of knobs", is_config)
    kernel_hash = take(fields, "kernel_hash", "a string", is_text)
    extra = {name: value for name, value in fields.items() if name not in _KNOWN_FIELDS}
    return Rejection(problem, config, kind, kernel_hash, extra)
