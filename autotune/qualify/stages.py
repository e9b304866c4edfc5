"""The jobs of a qualifying run, the most important first."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch

from foretune.autotune import cli
from foretune.autotune.benchmarks.cases import CaseFilter
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Row
from foretune.autotune.benchmarks.suites import get_suite, suite_names
from foretune.autotune.processes.jobs import ChildJob
from foretune.autotune.verify.verifier import Verifier
from foretune.kernels.backends import require_backend
from foretune.kernels.backends.base import Backend
from foretune.kernels.config import Shape
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.errors import ForetuneError
from foretune.kernels.ops import Op, get_op
from foretune.kernels.ops.activations import ACTIVATIONS

# An op of every family, then the commonest activations and an op of every other kind.
_FIRST_OPS = ("relu", "sum", "linear", "softmax", "gelu", "silu", "bias_add", "silu_and_mul", "amax")
_ROW_OPS = ("softmax", "rms_norm", "layer_norm", "cross_entropy")
_LEADING_OPS = (*_FIRST_OPS, *_ROW_OPS, *(f"{name}_backward" for name in _ROW_OPS))
_LEADING_SUITES = ("scaling", "activations", "rows", "dispatch", "fused", "flat-ops", "linear", "boundary")
# That of an activation on 4M elements, whose entry serves every larger size too.
_TELLING_TRAFFIC = 2**23
# From about here on, arithmetic takes a GPU longer than moving the elements does.
_FLOPS_PER_ELEMENT = 500


def by_importance(ops: Sequence[Op]) -> list[Op]:
    return sorted(ops, key=lambda op: (*_LEADING_OPS, *ACTIVATIONS, op.name).index(op.name))


def tuning_steps(ops: Sequence[Op], backend: Backend) -> list[tuple[list[Op], Shape]]:
    """Which ops to tune at which shape, in order. Ops that share a step share the start of a worker.

    The activations come first at a size that fills the device. The other leading ops follow at one such size, the
    activations at their smaller sizes, and then all the rest. Compute-bound ops come last, as they compile slowest.
    """
    steps: dict[tuple[int, int, Shape], list[Op]] = {}
    for op in ops:
        usual = sorted(op.default_shapes, key=lambda shape: abs(math.log(op.traffic(shape) / _TELLING_TRAFFIC)))
        for place, shape in enumerate((*backend.filling_shapes(op), *usual)):
            if op.name in ACTIVATIONS:
                turn = 2 if place else 0
            else:
                turn = 4 if _is_compute_bound(op) else 1 if op.name in _LEADING_OPS and not place else 3
            steps.setdefault((turn, place, shape), []).append(op)
    return [(steps[key], key[2]) for key in sorted(steps, key=lambda key: key[:2])]


def compiling_jobs(ops: Sequence[Op], dtypes: Sequence[torch.dtype], device: torch.device) -> list[ChildJob]:
    """The candidates of the ops that are tuned first. One tuner's threads can't keep many cores busy compiling."""
    leading = [op for op in ops if not _is_compute_bound(op) and op.name in (*ACTIVATIONS, *_LEADING_OPS)]
    return [
        ChildJob(f"{op.name} {dtype_name(dtype)}", functools.partial(_compile, op.name, dtype, shape, device))
        for op in sorted(leading, key=lambda op: op.name not in ACTIVATIONS)
        for shape in require_backend(device).filling_shapes(op)[:1]
        for dtype in dtypes
    ]


def tuning_jobs(
    ops: Sequence[Op], dtypes: Sequence[torch.dtype], device: torch.device, options: Sequence[str]
) -> list[ChildJob]:
    """A job for each of the `tuning_steps`. `options` go to `foretune tune`."""
    shared = ["--missing", "--dtype", ",".join(map(dtype_name, dtypes)), "--device", str(device), *options]
    jobs = []
    for group, shape in tuning_steps(ops, require_backend(device)):
        names, text = [op.name for op in group], "x".join(map(str, shape))
        command = ["tune", "--op", ",".join(names), "--shape", text, *shared]
        more = f" and {len(names) - 1} more" if names[1:] else ""
        jobs.append(ChildJob(f"{names[0]}{more} at {text}", functools.partial(_command, command)))
    return jobs


def bench_jobs(
    ops: Sequence[str], dtypes: Sequence[torch.dtype], device: torch.device, imports: Sequence[str]
) -> list[ChildJob]:
    """The activations at a size that fills the device, every suite, and last the slow comparison with `torch.compile`.

    A job's name starts with its suite's. With `ops`, the activations suite alone measures those ops.
    """
    suites = ["activations"] if ops else list(dict.fromkeys([*_LEADING_SUITES, *suite_names()]))
    run = functools.partial(_suite, ops=ops, dtypes=dtypes, device=device, imports=imports)
    jobs = [ChildJob(name, functools.partial(run, name)) for name in suites]
    if not ops and (shapes := require_backend(device).filling_shapes(ACTIVATIONS["relu"])):
        jobs.insert(
            0, ChildJob("activations that fill the device", functools.partial(run, "activations", shapes=shapes))
        )
    return [*jobs, ChildJob("activations with torch.compile", functools.partial(run, "activations", rivals=True))]


def _is_compute_bound(op: Op) -> bool:
    return any(op.flops(shape) > _FLOPS_PER_ELEMENT * op.traffic(shape) for shape in op.filling_shapes)


def _compile(name: str, dtype: torch.dtype, shape: Shape, device: torch.device) -> Iterator[object]:
    op, backend = get_op(name), require_backend(device)
    model = backend.identify(device)
    probes = Verifier(op, dtype, shape, device, model.units).shapes
    backend.screen(op, dtype, shape, backend.template(op).space(op, dtype, shape, model), device, probes)
    return iter(())


def _command(argv: list[str]) -> Iterator[object]:
    if status := cli.main(argv):
        raise ForetuneError(f"`foretune {' '.join(argv)}` exited with status {status}")
    return iter(())


def _suite(
    name: str,
    ops: Sequence[str],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    imports: Sequence[str],
    rivals: bool = False,
    shapes: Sequence[Shape] = (),
) -> Iterator[Row]:
    selection, timer = CaseFilter([get_op(op) for op in ops], dtypes, shapes), require_backend(device).timer(device)
    return get_suite(name).measure(Bench(device, timer, selection, rivals, imports=imports))
