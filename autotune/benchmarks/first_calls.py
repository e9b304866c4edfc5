"""Timing first calls. This runs in a new child process, and must import no compiler before a call does."""

import os
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from foretune.autotune.benchmarks.cases import Case
from foretune.autotune.benchmarks.rival import compiled
from foretune.autotune.processes.child import mark_step
from foretune.autotune.verify.verifier import random_call
from foretune.kernels.backends import require_backend
from foretune.kernels.configs.lookup import choose
from foretune.kernels.dtypes import parse_dtype
from foretune.kernels.factory import get_kernel
from foretune.kernels.folders import cache_folder
from foretune.kernels.ops import get_op
from foretune.kernels.problem import Problem

Compiler = Literal["foretune", "torch.compile"]


class FirstCall(NamedTuple):
    """`compiled` says whether the call added to the cache. `config` is empty for `torch.compile`."""

    seconds: float
    compiled: bool
    config: str


def first_calls(compiler: Compiler, problems: Sequence[Problem], device: torch.device) -> list[FirstCall]:
    """Make each problem's first call, in order. The caches are to lie side by side in a folder of their own."""
    cases = [Case(get_op(p.op), parse_dtype(p.dtype), p.shape) for p in problems]
    return [_first_call(compiler, case, device) for case in cases]


def _first_call(compiler: Compiler, case: Case, device: torch.device) -> FirstCall:
    mark_step(str(case))
    inputs = random_call(case.op, case.dtype, case.stored, device).tensors
    files, config = _cached_files(), None
    _finish(device)
    start = time.perf_counter()
    if compiler == "foretune":
        config = choose(case.op, case.dtype, case.stored, require_backend(device).identify(device)).config
        case.as_users_call(get_kernel(case.op.name, case.dtype, case.stored, device=device, config=config))(*inputs)
    else:
        compiled(case.on_tensors(case.op.reference))(*inputs)
    _finish(device)
    seconds = time.perf_counter() - start
    return FirstCall(seconds, _cached_files() > files, str(config or ""))


def _cached_files() -> int:
    return sum(len(files) for _, _, files in os.walk(cache_folder().parent))


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
