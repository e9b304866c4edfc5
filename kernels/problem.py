"""The key of all that is tuned: a kernel, its dtypes, its flags and its sizes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from urllib.parse import quote as escape
from urllib.parse import unquote

from foretune.kernels.config import Shape
from foretune.kernels.dtypes import dtype_name, torch_dtype
from foretune.kernels.errors import UsageError, quote

Settings = tuple[tuple[str, str], ...]
"""Arguments' names and values, sorted by name. A value is Python's text for it, so 1, 1.0 and True all differ."""


@dataclass(frozen=True, order=True)
class Kind:
    """All that two problems must have in common for one's entry to say anything of the other."""

    op: str
    dtype: str
    _: KW_ONLY
    dtypes: Settings = ()
    """The arguments whose dtype is not the main one."""
    flags: Settings = ()
    """The arguments that must match exactly and are no sizes."""
    unkeyed: tuple[str, ...] = ()
    """The sizes that the kernel's own key leaves out, `in_order`. Only tuning inside a program finds any.

    They come last in a shape, each rounded up to a power of two.
    """
    key: tuple[str, ...] = field(default=(), compare=False)
    """The names of the other sizes, in the kernel's order. They are labels, which ops and format 1 files lack."""

    @staticmethod
    def of(op: str, dtype: str, settings: Mapping[str, str]) -> "Kind":
        """The kind with these `settings`, each of which is a dtype or a flag."""
        pairs = sorted(settings.items())
        dtypes = tuple(pair for pair in pairs if _names_dtypes(pair[1]))
        return Kind(op, dtype, dtypes=dtypes, flags=tuple(pair for pair in pairs if pair not in dtypes))

    @staticmethod
    def parse(op: str, typed: str) -> "Kind":
        """The kind that `--dtype` names, as in `float16:bias=None:CAUSAL=True`."""
        word, *pairs = typed.strip().split(":")
        if not all("=" in pair for pair in pairs):
            raise UsageError(f"malformed dtype {quote(typed)}; write it like float16:NAME=VALUE")
        settings = {name: unquote(value) for name, _, value in (pair.partition("=") for pair in pairs)}
        dtype = torch_dtype(word)
        return Kind.of(op, word if dtype is None else dtype_name(dtype), settings)

    @property
    def settings(self) -> dict[str, str]:
        """The dtypes and the flags together."""
        return dict(self.dtypes + self.flags)

    @property
    def typed(self) -> str:
        """The inverse of `parse`."""
        return ":".join([self.dtype, *(f"{name}={escape(text, safe='@+')}" for name, text in self.settings.items())])

    @property
    def types(self) -> str:
        """The dtypes and flags, for people to read."""
        return " ".join([self.dtype, *(f"{name}={text}" for name, text in self.settings.items())])

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of a shape's sizes, if they have any."""
        return self.key + self.unkeyed

    def at(self, shape: Shape) -> "Problem":
        """The problem of this kind that has `shape`."""
        return Problem(
            self.op, self.dtype, shape, dtypes=self.dtypes, flags=self.flags, unkeyed=self.unkeyed, key=self.key
        )

    def with_sizes(self, key: Mapping[str, int], unkeyed: Mapping[str, int] = {}) -> "Problem":
        """The problem of this kind that has these named sizes."""
        others = {name: unkeyed[name] for name in in_order(unkeyed)}
        return replace(self, key=tuple(key), unkeyed=tuple(others)).at((*key.values(), *others.values()))

    def __str__(self) -> str:
        return f"{self.op} {self.types}"


@dataclass(frozen=True, order=True)
class Problem(Kind):
    """One thing to tune, and the key of its entry."""

    shape: Shape

    @property
    def kind(self) -> Kind:
        return Kind(self.op, self.dtype, dtypes=self.dtypes, flags=self.flags, unkeyed=self.unkeyed, key=self.key)

    @property
    def keyed(self) -> "Problem":
        """This problem without the sizes that its kernel's own key leaves out."""
        return replace(self, shape=self.shape[: -len(self.unkeyed)], unkeyed=()) if self.unkeyed else self

    @property
    def sizes(self) -> str:
        """The shape, for people to read: `64x576`, or `H=2 T<=128` where the sizes have names."""
        if len(self.axes) != len(self.shape):
            return "x".join(map(str, self.shape))
        named = zip(self.axes, self.shape, strict=True)
        return " ".join(f"{name}{'<=' if name in self.unkeyed else '='}{size}" for name, size in named)

    def __str__(self) -> str:
        return f"{self.op} {self.types} {self.sizes}".rstrip()


def in_order(unkeyed: Iterable[str]) -> list[str]:
    """The names of unkeyed sizes as a shape has them: arguments by name, and then the two totals."""
    return sorted(unkeyed, key=lambda name: (name == "grid", name == "numel", name))


def _names_dtypes(text: str) -> bool:
    """Whether `text` is a dtype, or those of a tuple of tensors, as in `float16+None`."""
    words = [word for word in text.split("+") if word != "None"]
    return bool(words) and all(
        re.fullmatch(r"tl\.\w+", word) or str(torch_dtype(word)) == f"torch.{word}" for word in words
    )
