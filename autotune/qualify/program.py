"""A `triton.autotune` program, tuned and then served in strict mode, beside Triton's own autotuner."""

import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from foretune.autotune.measure.timing import interleave
from foretune.autotune.qualify import stepper
from foretune.autotune.qualify.progress import Found
from foretune.autotune.qualify.work import foretune
from foretune.kernels.errors import ForetuneError

_ROUNDS, _ROUND_S = 21, 0.02
# Other configs add in another order, and bfloat16 has 8 bits.
_NORM_TOLERANCE = 0.01
# With TRITON_PRINT_AUTOTUNING, Triton starts a line with this for each config that it times.
_TIMING_A_CONFIG = "Autotuning kernel "


def tune_and_compare(program: Path, configs: Path, scratch: Path) -> Iterator[Found]:
    """Tune into the folder `configs`. Then each side is a new process, with an empty compile cache."""
    command = [sys.executable, stepper.__file__, str(program)]
    foretune("tune", "--missing", "--restarts=2", f"--out={configs}", "--", *command)
    strict = {"FORETUNE_CONFIG_DIR": str(configs), "FORETUNE_MODE": "strict"}
    starts = {"Foretune": ([sys.executable, "-m", "foretune", "run", "--", *command], strict), "Triton": (command, {})}
    sides, firsts, rows = [], [], []
    with contextlib.ExitStack() as stack:
        for name, (argv, variables) in starts.items():
            env = os.environ | variables | {"TRITON_CACHE_DIR": tempfile.mkdtemp(dir=scratch)}
            env["TRITON_PRINT_AUTOTUNING"], started, pipe = "1", time.monotonic(), subprocess.PIPE
            sides.append(subprocess.Popen(argv, 0, env=env, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT))
            stack.callback(stack.enter_context(sides[-1]).kill)
            firsts.append(first := _take(sides[-1], 1))
            times = {"first_step_s": first["seconds"], "start_to_first_result_s": time.monotonic() - started}
            rows.append({"configs_chosen_by": name, "configs_timed": first["configs_timed"], **times})
            yield {"rows": rows}
        ours, tritons = firsts
        if ours["configs_timed"]:
            raise ForetuneError(f"Triton timed {ours['configs_timed']} configs under `foretune run`")
        if not math.isclose(ours["norm"], tritons["norm"], rel_tol=_NORM_TOLERANCE):
            raise ForetuneError(f"the result's norm is {ours['norm']:g}, and with Triton {tritons['norm']:g}")
        steps = math.ceil(_ROUND_S / max(_take(side, 2)["seconds"] for side in sides))
        samplers = {side: partial(lambda side: _take(side, steps)["seconds"] * 1e6, side) for side in sides}
        our_step, tritons_step = timings = interleave(samplers, _ROUNDS).values()
    gain = tritons_step.over(our_step)
    rows = [row | {"step_ms": timing.median / 1e3} for row, timing in zip(rows, timings, strict=True)]
    yield {"rows": rows, "vs_triton": gain.median, "noise": gain.noise, "is_slower": tritons_step.beats(our_step)}


def _take(side: "subprocess.Popen[bytes]", steps: int) -> Found:
    """Have a running `stepper` take `steps`."""
    assert side.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # Its output says why it ended.
        side.stdin.write(f"{steps}\n".encode())
    output = [""]
    for line in (line.decode(errors="replace") for line in side.stdout or ()):
        if line.startswith(stepper.MARK):
            timed = sum(line.startswith(_TIMING_A_CONFIG) for line in output)
            return {"configs_timed": timed, **json.loads(line.removeprefix(stepper.MARK))}
        output.append(line)
    print("".join(output), file=sys.stderr)
    raise ForetuneError(f"the program exited with status {side.wait()}: {output[-1]}")
