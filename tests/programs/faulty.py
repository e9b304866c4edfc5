"""Launches a kernel whose block of 64 fails at one size, as the first argument says. Counts starts in the second."""

import ctypes
import sys
import threading
from pathlib import Path

import triton

from foretune.autotune.targets.triton_kernel import LaunchProblem
from support.user_kernels import autotuned, blocks, launch

fault, starts = sys.argv[1], Path(sys.argv[2])


def fail(arguments):
    if arguments["n"] == 100:
        if fault == "hang":
            threading.Event().wait()
        if fault == "illegal access":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        ctypes.string_at(0)


is_first = not starts.exists()
starts.write_text("1" if is_first else str(int(starts.read_text()) + 1))
kernel = autotuned([triton.Config({"BLOCK": 64}, pre_hook=fail), *blocks(32, 128)])
launch(kernel, 10)
if fault == "hang" and is_first:
    LaunchProblem.time_limit_s = 0.5
launch(kernel, 100)
