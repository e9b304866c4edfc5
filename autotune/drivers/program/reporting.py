"""`foretune run --report -- COMMAND`: the command as a child of this process, and then a table of its calls."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from foretune.autotune.drivers.program.command import environment_for, passing_on_signals
from foretune.autotune.tables import counted, print_line, print_table
from foretune.kernels.backends.cpu.host import unpinned
from foretune.kernels.observe.account import VARIABLE, Account, read_account

_HEADERS = ("op", "run by", "calls", "of its calls", "ms", "of the time", "compile ms")
_RUNNERS = {
    "exact": "an exact entry",
    "nearest": "a near entry",
    "default": "the default",
    "explicit": "a given config",
}


def run_and_report(command: Sequence[str], patches: bool) -> int:
    """Ends as the command has: with its exit status, or by its signal."""
    environment, started = environment_for(command, patches), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="foretune-report-", ignore_cleanup_errors=True) as folder:

        def start() -> "subprocess.Popen[bytes]":
            with unpinned():
                return subprocess.Popen(command, env=environment | {VARIABLE: folder}, close_fds=False)

        # A second signal, meant for the command, must not cost the report.
        with passing_on_signals(start) as process:
            status = process.wait()
            with contextlib.redirect_stdout(sys.stderr), contextlib.suppress(BrokenPipeError):
                print_account(read_account(Path(folder)), time.monotonic() - started, patches)
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core of ours could replace the command's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status


def print_account(account: Account, seconds: float, patches: bool) -> None:
    total = sum(account.rows.values(), Counter[str]())
    if not total["calls"]:
        advice = "" if patches else "; with --patch, its calls of torch would"
        print_line(f"foretune: no call of the command's reached Foretune{advice}")
        return
    in_torch = sum(row["calls"] for (_, source, _), row in account.rows.items() if source == "torch")
    title = f"foretune: {counted(total['calls'], 'call')}, of which {in_torch:,} went to torch"
    print_table(_HEADERS, _rows(account, total["run_ns"]), title)
    for line in sorted(account.files) or ["no config file was read"]:
        print_line(line)
    where = f" in each of {account.processes} processes" * (account.processes > 1)
    print_line(
        f"from first call to last{where}: {_ms(total['run_ns'])} ms in these calls, {_ms(total['setup_ns'])} ms "
        f"compiling, {_ms(account.outside_ns)} ms outside them; the command took {seconds:,.1f} s"
    )


def _rows(account: Account, total_ns: int) -> Iterator[list[str]]:
    """The costliest op first, and within it the costliest runner."""
    ops: dict[str, Counter[str]] = defaultdict(Counter)
    for (op, _, _), row in account.rows.items():
        ops[op].update(row)
    for key in sorted(account.rows, key=lambda key: (-ops[key[0]]["run_ns"], key[0], -account.rows[key]["run_ns"])):
        (op, source, why), row = key, account.rows[key]
        if calls := row["calls"]:
            runner = f"torch: {why}" if source == "torch" else _RUNNERS.get(source, source)
            times = _ms(row["run_ns"]), f"{row['run_ns'] / max(total_ns, 1):.1%}", _ms(row["setup_ns"])
            yield [op, runner, f"{calls:,}", f"{calls / ops[op]['calls']:.1%}", *times]


def _ms(ns: int) -> str:
    return f"{ns / 1e6:,.1f}"
