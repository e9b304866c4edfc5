"""Foretune's exceptions and warnings, and the wording that they share."""

import difflib
import json
import warnings
from collections.abc import Hashable, Iterable


class ForetuneError(Exception):
    """The base of every error that Foretune raises itself."""


class UsageError(ForetuneError, ValueError):
    """An argument is wrong. The command line exits with status 2."""


class NotTunedError(ForetuneError):
    """Mode `strict` is on and no valid entry applies to the call."""


class DefinitionError(ForetuneError, TypeError):
    """A function can't be turned into an op."""


class FileError(ForetuneError):
    """A config or workload file can't be read or written."""


class CompileError(ForetuneError):
    """A config can't be built for, or launched on, the device."""


class UnknownTritonError(CompileError):
    """The installed Triton lacks something that we rely on."""


class ForetuneWarning(UserWarning):
    """Something was skipped or replaced by a default. Results are still right."""


def quote(text: str) -> str:
    """Quote outside text so that it stays short, on one line, and can't drive a terminal."""
    return json.dumps(text if len(text) <= 80 else text[:77] + "...")


def warn(message: str) -> None:
    warnings.warn(message, ForetuneWarning, stacklevel=2)


_warned: set[Hashable] = set()


def warn_once(message: str, cause: Hashable = None) -> None:
    """Warn once in this process of `cause`, or else of `message`, whatever the warning filters say."""
    if (cause or message) not in _warned:
        _warned.add(cause or message)
        warn(message)


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is no `kind`, with the likeliest correction or else the choices."""
    choices = sorted(known)
    return f"unknown {kind} {quote(name)}" + (suggestion(name, choices) or f"; choose from {', '.join(choices)}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """The likeliest correction of `name` as the end of a message, or nothing if none of `known` is like it."""
    close = _closest(name, known, 0.6)
    return f"; did you mean {quote(close)}?" if close else ""


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """The one of `known` that `name` is all but surely a slip for. A new letter, as in `celu`, makes a new word."""
    letters = set(filter(str.isalnum, name.lower()))
    alike = (each for each in known if letters <= set(each.lower()) and abs(len(each) - len(name)) < 2)
    return _closest(name, alike, 0.75)


def _closest(name: str, known: Iterable[str], cutoff: float) -> str | None:
    choices = {choice.lower(): choice for choice in known}
    return next((choices[close] for close in difflib.get_close_matches(name[:80].lower(), choices, 1, cutoff)), None)
