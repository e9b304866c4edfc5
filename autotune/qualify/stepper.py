"""Runs a program's steps on request. It is started as a script, and imports nothing of Foretune.

Its argument is a Python file whose `make_step()` returns a function that takes one step and returns a tensor. It
reports the first step, and then a round of as many steps as each line of its input says.
"""

import importlib
import json
import sys
import time
from pathlib import Path

import torch

MARK = "stepper found "


def main(path: Path) -> None:
    sys.path[0] = str(path.parent)
    step = importlib.import_module(path.stem).make_step()

    def take(steps: int) -> None:
        _wait_for_the_device()
        start = time.perf_counter()
        for _ in range(steps):
            result = step()
        _wait_for_the_device()
        found = {"seconds": (time.perf_counter() - start) / steps, "norm": result.double().norm().item()}
        print(f"\n{MARK}{json.dumps(found)}", flush=True)

    take(1)
    for line in sys.stdin:
        take(int(line))


def _wait_for_the_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
