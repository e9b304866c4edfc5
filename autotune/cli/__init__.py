"""The command line.

Each command is a line of `COMMANDS`, and a module in this folder with `add_arguments(parser)` and `run(args) -> int`.
Only the command that runs is imported.
"""

import argparse
import importlib
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from foretune.autotune.failures import failure_kind, first_line
from foretune.autotune.streams import guarded_streams
from foretune.autotune.tables import plain
from foretune.kernels.errors import ForetuneError, ForetuneWarning, UsageError, unknown

COMMANDS = {
    "bench": "Run a benchmark suite, beside torch.",
    "check": "Check config files for damage, duplicates, impossible configs and stale entries.",
    "diff": "Show the winners and times that changed between two config files or folders.",
    "inspect": "Print a kernel's generated source or assembly, for any target.",
    "merge": "Unite config files of one device model, or resolve the duplicates in one.",
    "report": "Write a Markdown page with charts for each device's config file.",
    "run": "Run a command whose Triton kernels look their configs up, and time nothing.",
    "selftest": "Check every op and strategy against the reference, on this device.",
    "show": "Show the entries in force, or which config a problem gets and why.",
    "tune": "Find the fastest config for each op, dtype and shape, and save it in the device's file.",
    "warmup": "Compile every tuned kernel, and the defaults, into the cache.",
}

# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `foretune` with the arguments `argv`, and return its exit status."""
    with guarded_streams():
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        except BrokenPipeError:
            return _PIPE_CLOSED


def _run(argv: list[str]) -> int:
    try:
        with warnings.catch_warnings():
            _show_our_warnings_plainly()
            status = _dispatch(argv)
        sys.stdout.flush()
        return status
    except ForetuneError as error:
        return _fail(error, 2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        raise
    except OSError as error:
        return _fail(_cause_of(error), 1)
    except (MemoryError, RuntimeError) as error:
        if failure_kind(error) != "out of memory":
            raise
        return _fail(f"out of memory ({first_line(error)}); choose a smaller shape, or free some memory", 1)


def _cause_of(error: OSError) -> str:
    try:
        os.getcwd()
    except FileNotFoundError:
        return f"the working folder is gone, so change to another ({first_line(error)})"
    return first_line(error)


def _fail(cause: object, status: int) -> int:
    print(f"error: {plain(cause)}", file=sys.stderr)
    return status


def _show_our_warnings_plainly() -> None:
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: object, **more: object) -> None:
        if issubclass(category, ForetuneWarning):
            print(f"warning: {plain(message)}", file=sys.stderr)
        else:
            show_others(message, category, *place, **more)  # type: ignore[arg-type]

    warnings.showwarning = show


def _dispatch(argv: list[str]) -> int:
    if len(argv) > 1 and argv[0] == "help":
        argv = [argv[1], "--help"]
    name = argv[0] if argv else ""
    if name in ("-h", "--help", "help", ""):
        print(_overview(), file=sys.stdout if name else sys.stderr)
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


def _overview() -> str:
    lines = ["usage: foretune COMMAND [OPTION...]", "", "commands:"]
    lines += (f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return "\n".join([*lines, "", "`foretune COMMAND --help` lists a command's options."])


def _version() -> str:
    try:
        return importlib.metadata.version("foretune")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
