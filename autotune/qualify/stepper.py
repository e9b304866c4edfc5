"""Runs a program's steps on request. It is started as a script, and imports nothing of Foretune.

Its argument is a Python file whose `make_step()` returns a function that takes one step and returns a tensor. Each
line of its input says how many steps to take and report on. With no input, as while it is tuned, it takes one.
"""

import importlib
import itertools
import json
import sys
import time
from pathlib import Path

import torch

MARK = "stepper found "


def main(path: Path) -> None:
    sys.path[0] = str(path.parent)
    step = importlib.import_module(path.stem).make_step()
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    for steps in map(int, itertools.chain([sys.stdin.readline() or "1"], sys.stdin)):
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            result = step()
        synchronize()
        found = {"seconds": (time.perf_counter() - start) / steps, "norm": result.double().norm().item()}
        print(f"\n{MARK}{json.dumps(found)}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
