"""How near tuning brings examples/chunked_loss.py to an exhaustive search, and what a warm call adds.

MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=1073741824 python scripts/score_function.py

Without those, glibc's choice of when to return memory depends on what the process did before. Page faults then make one
config's time differ by 2x from one moment to the next.
"""

import argparse
import functools
import itertools
import os
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import foretune
from foretune.kernels.catalog import get_spec
from foretune.kernels.functions.spec import FunctionSpec

EXAMPLE = Path(__file__).parent.parent / "examples" / "chunked_loss.py"
WIDTH, CLASSES = 64, 8192
TUNED, UNTUNED = (64, 256, 1024), (150, 2000)


def medians(calls: Mapping[Any, Callable[[], object]], rounds: int, number: int = 1) -> dict[Any, float]:
    """Microseconds for each call. They take turns in a random order, so that a disturbance meets all alike."""
    times: dict[Any, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name in random.sample(list(calls), len(calls)):
            calls[name]()
            times[name].append(timeit.timeit(calls[name], number=number) / number * 1e6)
    return {name: statistics.median(samples) for name, samples in times.items()}


def score_sizes(rounds: int) -> None:
    example = runpy.run_path(str(EXAMPLE))
    spec, loss = get_spec("chunked_loss"), example["chunked_loss"]
    assert isinstance(spec, FunctionSpec)
    print("rows  tuned here  best config    best ms  default / best  tuned / best")
    for rows in sorted(TUNED + UNTUNED):
        arguments = example["make_inputs"]({"rows": rows, "width": WIDTH, "classes": CLASSES}, torch.float32, "cpu")
        calls = {
            (chunk, way): functools.partial(loss, **arguments, chunk=chunk, way=way)
            for chunk, way in itertools.product(*spec.knobs.values.values())
        }
        # The least of several noisy times is too low, so the best is timed again, beside the tuned call.
        times = medians(calls, rounds)
        best = min(times, key=times.__getitem__)
        rivals = {"best": calls[best], "default": calls[tuple(spec.default_values.values())]}
        with foretune.mode("strict"):
            times = medians(rivals | {"tuned": functools.partial(loss, **arguments)}, 3 * rounds)
        default, tuned = (times[name] / times["best"] for name in ("default", "tuned"))
        config, is_tuned = f"{best[0]}, {best[1]}", "yes" if rows in TUNED else "no"
        print(f"{rows:4}  {is_tuned:10}  {config:13}  {times['best'] / 1e3:7.2f}  {default:14.2f}  {tuned:12.3f}")


def score_warm_call() -> None:
    def idle(x: Any, weight: Any, targets: Any, *, chunk: int = 256, way: str = "split") -> None:
        pass

    tunable = foretune.tunable(space={"chunk": [64, 256], "way": ["fused", "split"]}, key=["x"])(idle)
    tensors = torch.ones(8, 8), torch.ones(8, 8), torch.ones(8, dtype=torch.int64)
    times = medians({f: functools.partial(f, *tensors) for f in (idle, tunable)}, 101, 500)
    print(f"a warm call with three tensors adds {times[tunable] - times[idle]:.2f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="1m", help="for tuning (default: 1m)")
    parser.add_argument("--rounds", type=int, default=11, help="samples of each config at each size (default: 11)")
    args = parser.parse_args()
    score_warm_call()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FORETUNE_CONFIG_DIR"] = folder
        shapes = [word for rows in TUNED for word in ("--shape", f"{rows}x{WIDTH}x{CLASSES}")]
        options = ["--import", str(EXAMPLE), "--op", "chunked_loss", "--device", "cpu", "--budget", args.budget]
        subprocess.run([sys.executable, "-m", "foretune", "tune", *options, *shapes], check=True, stdout=sys.stderr)
        score_sizes(args.rounds)


if __name__ == "__main__":
    main()
