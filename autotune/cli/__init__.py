"""The command line.

Each command is a line of `COMMANDS`, and a module in this folder with `add_arguments(parser)` and `run(args) -> int`.
Only the command that runs is imported.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn, TextIO

from foretune.autotune.failures import failure_kind, first_line
from foretune.autotune.tables import plain, print_warning
from foretune.kernels.errors import ForetuneError, ForetuneWarning, UsageError, unknown

COMMANDS = {
    "bench": "Run a benchmark suite, beside torch.",
    "check": "Check config files for damage, duplicates, impossible configs and stale entries.",
    "diff": "Show the winners and times that changed between two config files or folders.",
    "export": "Write a tuned function's configs as the MoE files that vLLM or SGLang loads.",
    "import": "Read vLLM's or SGLang's MoE files, as starting points for tuning a function.",
    "inspect": "Print a kernel's generated source or assembly, for any target.",
    "merge": "Unite config files of one device model, or resolve the duplicates in one.",
    "report": "Write a Markdown page with charts for each device's config file.",
    "run": "Run a command whose Triton kernels look their configs up, and time nothing.",
    "selftest": "Check every op and strategy against the reference, on this device.",
    "show": "Show the entries in force, or which config a problem gets and why.",
    "tune": "Find the fastest config for each op, dtype and shape, and save it in the device's file.",
    "warmup": "Compile every tuned kernel, and the defaults, into the cache.",
}

_OVERVIEW = "usage: foretune COMMAND [OPTION...]\n\ncommands:\n{}\n`foretune COMMAND --help` lists a command's options."
# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


class _Remarks:
    """Standard error. A full disk there only loses remarks, and must not end hours of tuning."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if isinstance(error := _write(self._stream, text), BrokenPipeError):
            raise error
        return len(text)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `foretune` with the arguments `argv`, and return its exit status."""
    os.environ.pop("FORETUNE_PATCH", None)  # Under `run --patch`, our workers must still time torch's own kernels.
    with contextlib.ExitStack() as stack, warnings.catch_warnings(), contextlib.suppress(BrokenPipeError):
        # Python has None for a stream that was closed before it started. Read-only, its stand-in fails like any other.
        closed = stack.enter_context(open(os.open(os.devnull, os.O_RDONLY), "w"))
        stack.enter_context(contextlib.redirect_stdout(sys.stdout or closed))
        stack.enter_context(contextlib.redirect_stderr(_Remarks(sys.stderr or closed)))
        stack.callback(_write, sys.stdout, "")
        warnings.showwarning = _show_warning
        return _run(list(sys.argv[1:] if argv is None else argv))
    return _PIPE_CLOSED


def _run(argv: list[str]) -> int:
    try:
        status = _dispatch(argv)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    except (ForetuneError, OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, BrokenPipeError) or not (cause := _cause_of(error)):
            raise
        print(f"error: {plain(cause)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


def _cause_of(error: Exception) -> str | None:
    """What to tell the user, or None for a bug, which gets its traceback."""
    if isinstance(error, ForetuneError):
        return str(error)
    if not isinstance(error, OSError):
        advice = f"out of memory ({first_line(error)}); choose a smaller shape, or free some memory"
        return advice if failure_kind(error) == "out of memory" else None
    try:
        os.getcwd()
    except FileNotFoundError:
        return f"the working folder is gone, so change to another ({first_line(error)})"
    return f"can't write the output: {error.strerror}" if _write(sys.stdout, "") else first_line(error)


def _write(stream: TextIO, text: str) -> OSError | None:
    """Write and flush. A stream that fails is sent nowhere, since Python would flush it again as it exits."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return error
    return None


def _show_warning(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
    if issubclass(category, ForetuneWarning):
        print_warning(message)
    else:
        sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))


def _dispatch(argv: list[str]) -> int:
    if len(argv) > 1 and argv[0] == "help":
        argv = [argv[1], "--help"]
    name = argv[0] if argv else ""
    if name in ("-h", "--help", "help", ""):
        listed = "".join(f"  {command:<10}{summary}\n" for command, summary in COMMANDS.items())
        print(_OVERVIEW.format(listed), file=sys.stdout if name else sys.stderr)
        return 0 if name else 2
    if name == "--version":
        print(f"foretune {_version()}")
        return 0
    if name not in COMMANDS:
        raise UsageError(unknown("command", name, COMMANDS))
    command = importlib.import_module(f"{__name__}.{name}")
    # An abbreviation that works today would break when a flag is added.
    parser = _Parser(prog=f"foretune {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    try:
        args, rest = parser.parse_known_args(argv[1:])
    except SystemExit:  # After --help.
        return 0
    if rest and rest[0].startswith("--"):
        flags = [flag for action in parser._actions for flag in action.option_strings]
        raise UsageError(unknown("option", rest[0].partition("=")[0], flags))
    if rest:
        parser.error(f"unexpected argument {rest[0]!r}")
    return int(command.run(args))


def _version() -> str:
    try:
        return importlib.metadata.version("foretune")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
