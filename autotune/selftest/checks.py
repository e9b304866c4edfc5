"""What is checked for one op and dtype: which configs, on which inputs."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

import torch

from foretune.autotune.benchmarks.harness import nearest_first
from foretune.autotune.failures import CandidateError, failure_of
from foretune.autotune.processes.jobs import Doing
from foretune.autotune.selftest import layouts
from foretune.autotune.selftest.layouts import KernelCall, Way
from foretune.autotune.verify.verifier import OpCase, Verifier, make_case, memory_needed
from foretune.kernels.backends import require_backend
from foretune.kernels.config import Config, Shape
from foretune.kernels.configs.lookup import choose, entries_in_force
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.factory import get_kernel
from foretune.kernels.ops import Op, get_op

Check = Callable[[KernelCall], object]

HUGE = 2**31
# Primes, by the number of axes.
_SMALL_SHAPES = {1: (4133,), 2: (37, 131), 3: (11, 67, 37)}
# So long that a GPU shares each among blocks.
_FEW_LONG_ROWS = (3, 140_009)


class Outcome(NamedTuple):
    """How one check of one config went."""

    op: str
    dtype: str
    config: str
    check: str
    status: Literal["passed", "failed", "skipped"]
    cause: str = ""


def check_op(name: str, dtype: torch.dtype, device: torch.device) -> Iterator[Outcome | Doing]:
    """Every check but the huge one, on each strategy and on each config that the files select."""
    op = get_op(name)
    configs = [*_each_strategy(op, dtype, device), *_in_force(op, dtype, device)]
    return _run(op, dtype, device, list(dict.fromkeys(configs)), _checks(op, dtype, device))


def check_huge(name: str, dtype: torch.dtype, device: torch.device, elements: int = HUGE) -> Iterator[Outcome | Doing]:
    """Each strategy on an input of over `elements` elements, past the reach of a 32-bit index."""
    op = get_op(name)
    first, *rest = _small_shape(op)
    per_slice = max(map(math.prod, op.example((2**20, *rest)).shapes)) // 2**20
    shape, label = (elements // per_slice + first, *rest), f"over {elements} elements"
    needed = memory_needed(op, dtype, shape)
    if needed > require_backend(device).free_memory(device):
        cause = f"it needs {needed / 2**30:.0f} GiB of free memory"
        yield Outcome(name, dtype_name(dtype), "", label, "skipped", cause)
        return
    checks = {label: make_case(op, dtype, shape, device).check}
    yield from _run(op, dtype, device, _each_strategy(op, dtype, device), checks)
    checks.clear()
    torch.cuda.empty_cache()  # Another process may be next to need it.


def _run(
    op: Op, dtype: torch.dtype, device: torch.device, configs: list[Config], checks: Mapping[str, Check]
) -> Iterator[Outcome | Doing]:
    for config in configs:
        kernel = get_kernel(op.name, dtype, op.default_shapes[0], device, config=config)
        for name, check in checks.items():
            yield Doing(f"{config}, {name}")
            outcome = Outcome(op.name, dtype_name(dtype), str(config), name, "passed")
            try:
                check(kernel.call)
            except Exception as error:
                failure = failure_of(error)
                if failure.spoils_process:
                    raise CandidateError(failure) from error
                outcome = outcome._replace(status="failed", cause=failure.cause)
            yield outcome


def _each_strategy(op: Op, dtype: torch.dtype, device: torch.device) -> list[Config]:
    """A config for each strategy, and for each switch such as streaming, otherwise like the default."""
    backend = require_backend(device)
    template, model, shape = (
        backend.template(op),
        backend.identify(device),
        max(op.default_shapes, key=op.traffic),
    )
    # Some switches are offered only for problems larger than the usual ones.
    larger = (4 * shape[0], *shape[1:])
    space = [*template.space(op, dtype, shape, model), *template.space(op, dtype, larger, model)]
    kinds: dict[object, Config] = {}
    for config in nearest_first(space, template.default(op, dtype, shape, model)):
        switches = frozenset(name for name, value in config.knobs.items() if value is True)
        kinds.setdefault((config.strategy, switches), config)
    return list(kinds.values())


def _in_force(op: Op, dtype: torch.dtype, device: torch.device) -> list[Config]:
    model = require_backend(device).identify(device)
    problems = (entry.problem for entry, _ in entries_in_force(model))
    shapes = [
        p.shape for p in problems if (p.op, p.dtype) == (op.name, dtype_name(dtype)) and len(p.shape) == len(op.axes)
    ]
    return [choose(op, dtype, shape, model).config for shape in shapes]


def _checks(op: Op, dtype: torch.dtype, device: torch.device) -> dict[str, Check]:
    units, small_shape = require_backend(device).identify(device).units, _small_shape(op)
    # A local op has a narrow and a wide form at most. The other families take a path for each shape.
    shapes = op.default_shapes
    if op.is_local:
        shapes = (shapes[0], shapes[-1])[-len(op.axes) :]
    checks: dict[str, Check] = {
        f"ragged with special values, like {list(shape)}": Verifier(op, dtype, shape, device, units).check
        for shape in shapes
    }
    small = make_case(op, dtype, small_shape, device, special=op.is_local)
    checks["one element"] = make_case(op, dtype, (1,) * len(op.axes), device).check
    if not op.is_local and len(small_shape) == 2:
        checks["a few long rows"] = make_case(op, dtype, _FEW_LONG_ROWS, device).check
    checks["misaligned"] = _made(small, layouts.with_inputs(layouts.misaligned), offset=1)
    checks["misaligned output"] = functools.partial(small.check, offset=3)
    ways: dict[str, Way] = {
        "fresh output": layouts.fresh_output,
        "stepped": layouts.with_inputs(layouts.stepped),
        "stepped output": layouts.stepped_output,
    }
    if len(small_shape) > 1:
        ways["padded rows"] = layouts.with_inputs(layouts.padded)
        ways["transposed"] = layouts.with_inputs(layouts.transposed)
    if [small.call.tensors[0].shape] == [output.shape for output in small.outputs]:
        ways["in place"] = layouts.in_place
    if device.type == "cuda":
        ways |= {"side stream": layouts.side_stream, "graph capture": layouts.graph_capture}
    return checks | {name: _made(small, way) for name, way in ways.items()}


def _made(case: OpCase, way: Way, offset: int = 0) -> Check:
    return lambda call: case.check(functools.partial(way, call), offset)


def _small_shape(op: Op) -> Shape:
    return _SMALL_SHAPES.get(len(op.axes)) or (3,) * (len(op.axes) - 3) + _SMALL_SHAPES[3]
