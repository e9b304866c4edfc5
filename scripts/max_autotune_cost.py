"""What `torch.compile(mode="max-autotune")` costs a frozen model on this CPU, by itself and served from a config file.

    python scripts/max_autotune_cost.py sentence-transformers/all-MiniLM-L6-v2 --tokens 128

Each compile is in a new process with empty caches. The compiles are interleaved, and so are the steps.
"""

import argparse
import contextlib
import hashlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_ROUNDS, _STEPS, _COMPILES = 60, 3, 3


def run_model(name: str, tokens: int, mode: str) -> None:
    """Print the facts of the first step, and then the time of a step for each line that is read."""
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    model.config.use_cache = False
    ids, compiled = torch.arange(100, 100 + tokens)[None], torch.compile(model, mode=mode)
    with torch.no_grad():
        started = time.perf_counter()
        out = compiled(ids).last_hidden_state
        seconds = time.perf_counter() - started
        torch.testing.assert_close(out, model(ids).last_hidden_state, rtol=1e-3, atol=1e-3)
        counters = torch._dynamo.utils.counters["inductor"]
        code = "".join(path.read_text() for path in sorted(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).glob("*/*.py")))
        facts = {
            "seconds": seconds,
            "timings": sum(count for what, count in counters.items() if what.startswith("benchmarking.")),
            "kernels": re.findall(
                r"^ +(?:buf\d+ = )?(cpp_\w+|torch\.ops\.mkl[\w.]+|extern_kernels\.\w+)\(", code, re.M
            ),
            "bits": hashlib.sha256(out.numpy().tobytes()).hexdigest(),
        }
        print(json.dumps(facts), flush=True)
        for _ in sys.stdin:
            compiled(ids)
            started = time.perf_counter()
            for _ in range(_STEPS):
                compiled(ids)
            print((time.perf_counter() - started) / _STEPS, flush=True)


@contextlib.contextmanager
def started(command: list[str], **variables: str) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_FREEZING": "1", **variables}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, *command], env=environment, **pipes) as process:
            assert process.stdout is not None
            facts = json.loads(process.stdout.readline() or sys.exit(f"{' '.join(command)} failed"))
            yield facts | {"process": process}
            process.communicate()


def step_time(run: dict[str, Any]) -> float:
    print(file=run["process"].stdin, flush=True)
    return float(run["process"].stdout.readline())


def compare(name: str, tokens: int) -> None:
    program = [__file__, name, "--tokens", str(tokens), "--mode"]
    with tempfile.TemporaryDirectory() as configs, contextlib.ExitStack() as running:
        tuned = [sys.executable, *program, "max-autotune"]
        with started(["-m", "foretune", "tune", "--out", configs, "--", *tuned]) as tuning:
            pass
        serve = ["-m", "foretune", "run", "--", *tuned]
        runs: dict[str, list[dict[str, Any]]] = {"default": [], "max-autotune": [], "served": []}
        for _ in range(_COMPILES):
            with started([*program, "default"]) as default:
                runs["default"].append(default)
            runs["max-autotune"].append(running.enter_context(started([*program, "max-autotune"])))
            strict = started(serve, FORETUNE_CONFIG_DIR=configs, FORETUNE_MODE="strict")
            runs["served"].append(running.enter_context(strict))
        own, served = runs["max-autotune"], runs["served"]
        ratios = [step_time(own[turn % _COMPILES]) / step_time(served[turn % _COMPILES]) for turn in range(_ROUNDS)]
    print(f"first step while tuning: {tuning['seconds']:.1f} s")
    for way, each in runs.items():
        seconds = ", ".join(f"{run['seconds']:.1f}" for run in each)
        vendors = [sum(not kernel.startswith("cpp_") for kernel in run["kernels"]) for run in each]
        print(f"{way}: first step {seconds} s; timings {[run['timings'] for run in each]}; vendor's kernels {vendors}")
    least, most, ours = (statistics.median(run["seconds"] for run in each) for each in runs.values())
    print(f"{(most - ours) / (most - least):.0%} of what max-autotune adds is saved")
    print(f"a served step is {statistics.median(ratios):.3f}x as fast as one with Inductor's own choices")
    for what in ("kernels", "bits"):
        print(f"served runs have the same {what}: {all(run[what] == served[0][what] != [] for run in served)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--mode", help="only run the model, compiled in this mode")
    args = parser.parse_args()
    run_model(args.model, args.tokens, args.mode) if args.mode else compare(args.model, args.tokens)
