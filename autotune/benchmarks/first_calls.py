"""Timing first calls in a process of their own, so that nothing is compiled or imported yet."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from foretune.autotune.arguments import import_modules
from foretune.autotune.benchmarks.cases import Case
from foretune.autotune.benchmarks.child import child_environment
from foretune.autotune.benchmarks.rival import compiled
from foretune.autotune.verify.verifier import random_call
from foretune.kernels.backends import require_backend
from foretune.kernels.configs.lookup import choose
from foretune.kernels.dtypes import dtype_name, parse_dtype
from foretune.kernels.errors import ForetuneError
from foretune.kernels.factory import get_kernel
from foretune.kernels.folders import cache_folder
from foretune.kernels.ops import get_op

Compiler = Literal["foretune", "torch.compile"]


class FirstCall(NamedTuple):
    """`compiled` says whether the call added to the cache. `config` is empty for `torch.compile`."""

    seconds: float
    compiled: bool
    config: str


def first_calls(
    compiler: Compiler, cases: Sequence[Case], device: torch.device, caches: Path, imports: Sequence[str] = ()
) -> list[FirstCall]:
    """Make each case's first call, in order, in one new process that keeps every cache under `caches`."""
    # Inductor keeps its precompiled headers in the temporary folder, whatever its cache is set to.
    names = ("FORETUNE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")
    folders = {name: caches / name.lower() for name in names}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    problems = [(case.op.name, dtype_name(case.dtype), case.shape) for case in cases]
    child = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps([compiler, str(device), problems, list(imports)])],
        env=child_environment(**{name: str(folder) for name, folder in folders.items()}),
        capture_output=True,
        text=True,
    )
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise ForetuneError(f"the first calls through {compiler} failed: {cause}")
    return [FirstCall(*call) for call in json.loads(child.stdout.splitlines()[-1])]


def _first_call(compiler: Compiler, case: Case, device: torch.device) -> FirstCall:
    inputs = random_call(case.op, case.dtype, case.stored, device).tensors
    files, config = _cached_files(), None
    _finish(device)
    start = time.perf_counter()
    if compiler == "foretune":
        config = choose(case.op, case.dtype, case.stored, require_backend(device).identify(device)).config
        case.on_tensors(get_kernel(case.op.name, case.dtype, case.stored, device=device, config=config))(*inputs)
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


def _main() -> None:
    compiler, device, problems, imports = json.loads(sys.argv[1])
    import_modules(imports)
    cases = [Case(get_op(op), parse_dtype(dtype), tuple(shape)) for op, dtype, shape in problems]
    print(json.dumps([_first_call(compiler, case, torch.device(device)) for case in cases]))


if __name__ == "__main__":
    _main()
