"""A `triton.autotune` program, tuned and then served in strict mode, beside Triton's own autotuner."""

import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from foretune.autotune.measure.timing import interleave
from foretune.autotune.qualify import stepper
from foretune.autotune.qualify.work import Found, foretune
from foretune.kernels.errors import ForetuneError

_ROUNDS, _ROUND_US = 21, 20_000
# Other configs add in another order, and bfloat16 has 8 bits.
_NORM_TOLERANCE = 0.01
# With TRITON_PRINT_AUTOTUNING, Triton starts a line with this for each config that it times.
_TIMING_A_CONFIG = "Autotuning kernel "


def tune_and_compare(program: Path, configs: Path, scratch: Path) -> Iterator[Found]:
    """Tune into the folder `configs`. Then each side is a new process, with an empty compile cache."""
    command = [sys.executable, stepper.__file__, str(program)]
    foretune("tune", "--json", "--missing", "--restarts", "2", "--out", str(configs), "--", *command)
    strict = {"FORETUNE_CONFIG_DIR": str(configs), "FORETUNE_MODE": "strict"}
    starts = {"foretune": ([sys.executable, "-m", "foretune", "run", "--", *command], strict), "triton": (command, {})}
    with contextlib.ExitStack() as stack:
        sides = {}
        for name, (argv, variables) in starts.items():
            sides[name] = side = stack.enter_context(contextlib.closing(_Side(name, argv, variables, scratch)))
            yield {name: side.start()}
        ours, tritons = sides.values()
        if ours.configs_timed:
            raise ForetuneError(f"Triton timed {ours.configs_timed} configs under `foretune run`, which must time none")
        if not math.isclose(ours.norm, tritons.norm, rel_tol=_NORM_TOLERANCE):
            raise ForetuneError(f"the result's norm is {ours.norm:g} with Foretune, and {tritons.norm:g} with Triton")
        steps = math.ceil(_ROUND_US / max(side.take(2) for side in sides.values()))
        timings = interleave({name: partial(side.take, steps) for name, side in sides.items()}, _ROUNDS)
    gain = timings["triton"].over(timings["foretune"])
    yield {
        "step_ms": {name: timing.median / 1e3 for name, timing in timings.items()},
        "vs_triton": gain.median,
        "noise": gain.noise,
        "is_slower": timings["triton"].beats(timings["foretune"]),
    }


class _Side:
    """A running `stepper`."""

    def __init__(self, name: str, argv: Sequence[str], variables: Mapping[str, str], scratch: Path) -> None:
        self._name, self._started = name, time.monotonic()
        self.configs_timed, self.norm = 0, math.nan
        cache = Path(tempfile.mkdtemp(dir=scratch))
        self._log = cache / "stderr"
        environment = {**os.environ, **variables, "TRITON_CACHE_DIR": str(cache), "TRITON_PRINT_AUTOTUNING": "1"}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                argv, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0
            )

    def start(self) -> Found:
        first = self._answer()
        return {"start_s": time.monotonic() - self._started, "first_step_s": first, "configs_timed": self.configs_timed}

    def take(self, steps: int) -> float:
        """Microseconds per step."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # The answer says why it ended.
            self._process.stdin.write(f"{steps}\n".encode())
        return self._answer() * 1e6

    def _answer(self) -> float:
        for line in (line.decode(errors="replace") for line in self._process.stdout or ()):
            self.configs_timed += line.startswith(_TIMING_A_CONFIG)
            if line.startswith(stepper.MARK):
                found = json.loads(line.removeprefix(stepper.MARK))
                self.norm = found["norm"]
                return float(found["seconds"])
        status, errors = self._process.wait(), self._log.read_text(errors="replace").strip()
        print(errors, file=sys.stderr)
        last_line = errors.rpartition("\n")[2]
        raise ForetuneError(f"with {self._name.title()} the program exited with status {status}: {last_line}")

    def close(self) -> None:
        with self._process:
            self._process.kill()
