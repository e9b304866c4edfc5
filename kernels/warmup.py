"""`warmup`: compiling ahead of time all that calls will select, so that serving compiles nothing."""

import contextlib
import functools
import itertools
import math
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator

import torch

from foretune.kernels import backends
from foretune.kernels.backends.base import Backend
from foretune.kernels.backends.trust import exposure
from foretune.kernels.config import Config, DeviceModel, Problem, Shape, extra_axes
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.configs.lookup import choose, entries_in_force
from foretune.kernels.configs.text import located
from foretune.kernels.configs.validity import config_of, typo_in
from foretune.kernels.configs.workload import as_called_now, read_workload
from foretune.kernels.dtypes import DTYPES, parse_dtype, torch_dtype
from foretune.kernels.errors import CompileError, FileError, ForetuneWarning, UsageError, quote
from foretune.kernels.folders import cache_folder, make_folder
from foretune.kernels.ops import Op, all_ops, find_op, get_op, matmul
from foretune.kernels.ops.registry import UserKernel, find

_Wanted = tuple[Op, torch.dtype, Config]

_SMALL_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
_LARGEST_POWER = 32


def warmup(
    device: str | int | torch.device | None = None,
    *,
    ops: str | Iterable[str] | None = None,
    dtypes: str | torch.dtype | Iterable[str | torch.dtype] | None = None,
    workload: str | os.PathLike[str] | None = None,
) -> int:
    """Compile into the disk cache every tuned kernel, and the defaults that untuned sizes select.

    `device` is by default the current GPU, else the CPU. `ops` and `dtypes` narrow the work, and a `workload`
    file limits it to what its problems select. Returns how many configs are ready.

    Raises:
        FileError: The cache can't be written, or the workload can't be read.
        CompileError: Some config doesn't compile. All the others are in the cache.
    """
    target = backends.parse_device(device)
    backend = backends.require_backend(target)
    model = backend.identify(target)
    chosen = all_ops() if ops is None else [get_op(name) for name in ([ops] if isinstance(ops, str) else ops)]
    spellings = [dtypes] if isinstance(dtypes, str | torch.dtype) else DTYPES if dtypes is None else dtypes
    pairs = list(itertools.product([op.variant_of or op for op in chosen], map(parse_dtype, spellings)))
    _check_cache()
    if workload is None:
        defaults = (wanted for op, dtype in pairs for wanted in _defaults(backend, op, dtype, model))
        found = [*_tuned(model, warn_of_unknown=ops is None), *defaults]
    else:
        found = list(_recorded(as_called_now(read_workload(workload)), model, warn_of_unknown=ops is None))
    everything, failures = dict.fromkeys(wanted for wanted in found if wanted[:2] in pairs), []
    for op, dtype, config in everything:
        try:
            backend.template(op).warm(op, dtype, config, target)
        except CompileError as error:
            failures.append(f"{op.name} in {dtype} with {config}: {error}")
    _check_cache()  # The disk may have filled meanwhile.
    if failures:
        raise CompileError(f"{len(failures)} of {len(everything)} configs didn't compile, first {failures[0]}")
    return len(everything)


def _tuned(model: DeviceModel, warn_of_unknown: bool) -> Iterator[_Wanted]:
    """The entries whose calls run our kernel. Other sizes share their configs, or take one of a rule's."""
    unknown = []
    for entry, path in entries_in_force(model):
        op = find_op(entry.problem.op)
        if op is None:
            # A user's Triton kernel needs a launch's arguments to compile, so it has a `warmup` of its own.
            if typo := typo_in(entry.problem):
                _warn(located(path, entry.line, f"the entry is ignored: {typo.cause}"))
            elif not isinstance(find(entry.problem.op), UserKernel) and not extra_axes(entry.problem.dtype):
                unknown.append(quote(entry.problem.op))
        # A weight that lies another way may run an entry's config even where the entry says torch.
        elif entry.use == "kernel" or op is matmul.linear:
            try:
                yield op.variant_of or op, parse_dtype(entry.problem.dtype), config_of(entry, model)
            except UsageError as error:
                _warn(f"{located(path, entry.line, str(error))}; the entry is ignored")
    # Between two sizes a config may beat torch, though torch won at its own.
    for rule in (group.rule for group in in_force(model).groups.values() if group.rule):
        for entry in (rule.rule.as_entry(column, rule.sizes[0]) for column in range(len(rule.rule.configs))):
            if op := find_op(entry.problem.op):
                with contextlib.suppress(UsageError):  # A call that meets it will warn.
                    yield op.variant_of or op, parse_dtype(entry.problem.dtype), config_of(entry, model)
    if unknown and warn_of_unknown:
        names = ", ".join(dict.fromkeys(unknown))
        _warn(f"the entries of {names} are not compiled; import the module that defines them (--import)")


def _recorded(problems: Iterable[Problem], model: DeviceModel, warn_of_unknown: bool) -> Iterator[_Wanted]:
    """What each problem selects, where that is our kernel."""
    unknown = []
    for problem in problems:
        op = find_op(problem.op)
        if typo := typo_in(problem):
            _warn(f"{quote(str(problem))} is skipped: {typo.cause}")
        elif op is None:
            unknown += [] if find(problem.op) or extra_axes(problem.dtype) else [quote(problem.op)]
        elif torch_dtype(problem.dtype) in DTYPES and all(problem.shape):
            dtype = parse_dtype(problem.dtype)
            if not (choice := choose(op, dtype, problem.shape, model)).uses_torch:
                yield op.variant_of or op, dtype, choice.config
    if unknown and warn_of_unknown:
        names = ", ".join(dict.fromkeys(unknown))
        _warn(f"the problems of {names} are not compiled; import the module that defines them (--import)")


def _defaults(backend: Backend, op: Op, dtype: torch.dtype, model: DeviceModel) -> Iterator[_Wanted]:
    template = backend.template(op)
    shapes = (*op.default_shapes, *_ladder(len(op.axes)))
    trusted = (shape for shape in shapes if template.trusts_default(op, dtype, shape, model))
    for config in dict.fromkeys(template.default(op, dtype, shape, model) for shape in trusted):
        yield op, dtype, config


@functools.cache
def _ladder(axes: int) -> list[Shape]:
    """Shapes of every proportion, close enough together that no step in a backend's defaults is missed."""
    sizes = [*_SMALL_SIZES, *(2**power for power in range(6, _LARGEST_POWER + 1, 1 if axes < 3 else 2))]
    return [shape for shape in itertools.product(sizes, repeat=axes) if math.prod(shape) <= 2**_LARGEST_POWER]


def _check_cache() -> None:
    # Backends shrug off a cache that they can't write, which here would leave the user with nothing.
    folder = cache_folder()
    try:
        make_folder(folder)
        if cause := exposure(folder, folder):
            raise FileError(f"{cause}, so no code in the cache would be loaded; make it yours alone (chmod go-w)")
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(2**16))
    except OSError as error:
        cause = f"can't write to the cache {folder}: {error.strerror}"
        raise FileError(f"{cause}; set FORETUNE_CACHE_DIR to a folder that can be written") from error


def _warn(message: str) -> None:
    warnings.warn(message, ForetuneWarning, stacklevel=4)
