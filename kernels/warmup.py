"""`warmup`: compiling ahead of time all that calls will select, so that serving compiles nothing."""

import os
import tempfile
import warnings
from collections.abc import Hashable, Iterable, Iterator

import torch

from foretune.kernels import backends
from foretune.kernels.backends.trust import exposure
from foretune.kernels.catalog import all_specs, find_spec, get_spec
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.configs.lookup import entries_in_force, explain_choice
from foretune.kernels.configs.text import located
from foretune.kernels.configs.validity import state_of, typo_in
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.dtypes import DTYPES, dtype_name, parse_dtype, torch_dtype
from foretune.kernels.errors import CompileError, FileError, ForetuneWarning, UsageError, quote
from foretune.kernels.folders import cache_folder, make_folder
from foretune.kernels.ops.registry import base_name
from foretune.kernels.problem import Problem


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
    model = backends.require_backend(target).identify(target)
    specs = all_specs() if ops is None else [get_spec(name) for name in ([ops] if isinstance(ops, str) else ops)]
    spellings = [dtypes] if isinstance(dtypes, str | torch.dtype) else DTYPES if dtypes is None else dtypes
    names = [dtype_name(torch_dtype(spelling) or parse_dtype(spelling)) for spelling in spellings]
    _check_cache()
    if workload is None:
        found = list(_tuned(model))
        for spec in specs:
            problems = (problem for name in names for problem in spec.untuned_problems(model, name))
            found += (Entry(problem, spec.default(problem, model)) for problem in problems)
    else:
        found = list(_recorded(read_workload(workload), model))

    builds: dict[Hashable, Entry] = {}
    undefined, wanted = [], {base_name(spec.name) for spec in specs}
    for entry in found:
        problem = entry.problem
        if (ops is None or base_name(problem.op) in wanted) and (dtypes is None or problem.dtype in names):
            if owner := find_spec(problem.op):
                builds.setdefault(owner.build_key(problem, entry.config), entry)
            else:
                undefined.append(quote(problem.op))
    if undefined:
        _warn(f"{', '.join(dict.fromkeys(undefined))} are not compiled; import the module that defines them (--import)")
    failures, skipped = [], {}
    for entry in builds.values():
        try:
            get_spec(entry.problem.op).prepare(entry.problem, entry.config, target, entry.example)
        except CompileError as error:
            failures.append(f"{entry.problem} with {entry.config}: {error}")
        except UsageError as error:
            skipped[entry.problem] = f"{quote(entry.problem.op)} is not compiled: {error}"
    for message in dict.fromkeys(skipped.values()):
        _warn(message)
    _check_cache()  # The disk may have filled meanwhile.
    if failures:
        raise CompileError(f"{len(failures)} of {len(builds)} configs didn't compile, first {failures[0]}")
    return len(builds) - len(skipped)


def _tuned(model: DeviceModel) -> Iterator[Entry]:
    """The entries whose calls run the kernel. Other sizes share their configs, or take one of a rule's."""
    for entry, path in entries_in_force(model):
        spec, state = find_spec(entry.problem.op), state_of(entry, model, in_space=False)
        if state.is_skipped or (spec is None and typo_in(entry.problem)):
            _warn(f"{located(path, entry.line, state.cause)}; the entry is ignored")
        elif spec is None or entry.use == "kernel" or spec.lends_losing_configs:
            yield entry
    # Between two sizes a config may beat torch, though torch won at its own.
    for rule in (group.rule for group in in_force(model).groups.values() if group.rule):
        if (spec := find_spec(rule.rule.key.op)) and not spec.needs_evidence:
            kept = (rule.rule.as_entry(column, rule.sizes[0]) for column in range(len(rule.rule.configs)))
            yield from (entry for entry in kept if not state_of(entry, model, in_space=False).is_skipped)


def _recorded(problems: Iterable[Problem], model: DeviceModel) -> Iterator[Entry]:
    """What each problem selects, where that isn't torch."""
    for problem in problems:
        if typo := typo_in(problem):
            _warn(f"{quote(str(problem))} is skipped: {typo.cause}")
        elif find_spec(problem.op) is None:
            yield Entry(problem, {})
        elif not (choice := explain_choice(problem, model, "tuned")).uses_torch:
            yield Entry(problem, choice.config, example=choice.entry and choice.entry.example)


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
