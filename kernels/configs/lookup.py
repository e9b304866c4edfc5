"""Which config a problem gets: an exact entry, else the nearest, else the backend's default."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal

import torch
from typing_extensions import TypeVar

from foretune.kernels import backends
from foretune.kernels.config import Config, DeviceModel, Problem, Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.in_force import Group, in_force
from foretune.kernels.configs.misses import warn_of_pinned_file
from foretune.kernels.configs.shape_index import NEAR_RATIO, ShapeIndex
from foretune.kernels.configs.validity import config_of
from foretune.kernels.dtypes import dtype_name, parse_dtype
from foretune.kernels.errors import NotTunedError, UsageError
from foretune.kernels.ops import Op, find_op

NOTHING_NEAR = f"no valid entry is within {NEAR_RATIO}x of this size"
_TIE = 1.01
"""Torch must be this many times faster to take a call, as in tuning."""

Source = Literal["exact", "nearest", "default", "explicit", "none"]
AConfig = TypeVar("AConfig", default=Config)


@dataclass(frozen=True)
class Choice(Generic[AConfig]):
    """A config, and where it came from. It is a `Config` for an op, and a `triton.Config` for a Triton kernel."""

    config: AConfig
    source: Source
    path: Path | None = None
    uses_torch: bool = False
    entry: Entry | None = None
    reason: str = ""


@dataclass(frozen=True)
class Match:
    """The entry that applies to a problem."""

    entry: Entry
    path: Path
    source: Literal["exact", "nearest"]

    @property
    def reason(self) -> str:
        is_exact = self.source == "exact"
        return "the entry is for this size" if is_exact else f"the nearest entry is {self.entry.problem}"


def choose(
    op: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel, mode: str = "tuned", may_lag: bool = False
) -> Choice:
    """The choice for a problem whose `shape` is in the stored form.

    Seeing whether a file has changed costs more than the search. `may_lag` is for callers that needn't follow edits.
    """
    if mode in ("tuned", "strict"):
        entries, name, elements = in_force(model, may_lag), dtype_name(dtype), _elements_of(op)
        entries.misses.warn_of_typos(op.name)
        reason = NOTHING_NEAR
        if group := entries.groups.get((op.name, name)):
            if choice := _from_entries(op, group, shape, model, elements):
                return choice
            if bad := group.by_shape.get(shape):
                reason = f"the entry for this size in {bad.path} is bad"
        entries.misses.explain(op.name, name, shape, elements)
        if mode == "strict":
            raise not_tuned(Problem(op.name, name, shape), model)
    else:
        reason = f"the mode is {mode}"
    template = backends.backend_named(model.backend).template(op)
    uses_torch = mode == "torch" or not template.trusts_default(op, dtype, shape, model)
    return Choice(template.default(op, dtype, shape, model), "default", None, uses_torch, None, reason)


def _from_entries(
    op: Op, group: Group, shape: Shape, model: DeviceModel, elements: Callable[[Shape], int]
) -> Choice | None:
    """All the sizes that an entry serves alike share one `Choice`, so its config is parsed and checked once."""
    while (best := group.best(shape, elements)) is not None:
        entry, path = group.by_shape[best]
        if entry is None:  # Another thread has just dropped it.
            break
        uses_torch = _goes_to_torch(op, entry, shape, model)
        key = op, best, best == shape, uses_torch
        if key not in group.choices:
            try:
                config = config_of(entry, model)
            except UsageError:
                group.drop_bad(best, lambda entry: config_of(entry, model))
                continue
            match = _match(entry, path, shape, model)
            group.choices[key] = Choice(config, match.source, path, uses_torch, entry, match.reason)
        choice: Choice = group.choices[key]
        return choice
    return None


def _goes_to_torch(op: Op, entry: Entry, shape: Shape, model: DeviceModel) -> bool:
    """The entry's verdict, as it applies to a problem of `shape`.

    On a GPU the host's time per call may have decided it. That time doesn't grow with the size, so a larger problem
    goes by the device's times alone. A shape that needs other code than the entry's has no verdict, and takes torch.
    """
    template = backends.backend_named(model.backend).template(op)
    if not template.is_alike(parse_dtype(entry.problem.dtype), shape, entry.problem.shape):
        return True
    is_larger = math.prod(shape) > math.prod(entry.problem.shape)
    if model.backend != "cpu" and is_larger and entry.time_us and entry.torch_us:
        return entry.time_us > entry.torch_us * _TIE
    return entry.use == "torch"


def not_tuned(problem: Problem, model: DeviceModel) -> NotTunedError:
    shape = "x".join(map(str, problem.shape))
    command = f"foretune tune --op {problem.op} --dtype {problem.dtype} --shape {shape}"
    return NotTunedError(f"no valid entry for {problem} on {model}, and the mode is strict; run `{command}`")


def find_entry(
    problem: Problem, model: DeviceModel, validate: Callable[[Entry], object] = lambda _: None
) -> Match | None:
    """The exact or nearest entry. One for which `validate` raises a `UsageError` is dropped, with a warning."""
    entries = in_force(model)
    entries.misses.warn_of_typos(problem.op)
    group = entries.groups.get(problem[:2])
    while group and (best := group.best(problem.shape)) is not None:
        entry, path = group.by_shape[best]
        if entry is None:
            break
        try:
            validate(entry)
        except UsageError:
            group.drop_bad(best, validate)
        else:
            return _match(entry, path, problem.shape, model)
    entries.misses.explain(*problem)
    return None


def runners_up(problem: Problem, model: DeviceModel, winner: Match) -> Iterator[Match]:
    """What applies if `winner`'s config can't be used: the best entry of each other config, best first."""
    group = in_force(model).groups.get(problem[:2], Group())
    for shape in group.best_of_each_config(problem.shape):
        entry, path = group.by_shape[shape]
        if entry and entry.problem != winner.entry.problem:
            yield _match(entry, path, problem.shape, model)


def _match(entry: Entry, path: Path, shape: Shape, model: DeviceModel) -> Match:
    warn_of_pinned_file(path, model)
    return Match(entry, path, "exact" if entry.problem.shape == shape else "nearest")


def nearest(
    shape: Shape, shapes: ShapeIndex | Iterable[Shape], elements: Callable[[Shape], int] = math.prod
) -> Shape | None:
    """Which of the tuned `shapes` stands in for `shape`, if any does. To ask many times, index them once."""
    return (shapes if isinstance(shapes, ShapeIndex) else ShapeIndex(shapes)).stand_in(shape, elements)


def is_covered(problem: Problem, shapes: ShapeIndex) -> bool:
    """Whether an entry for one of the tuned `shapes` applies to `problem`."""
    op = find_op(problem.op)
    elements = _elements_of(op) if op and len(problem.shape) == len(op.axes) else math.prod
    return nearest(problem.shape, shapes, elements) is not None


@functools.lru_cache(maxsize=1024)
def _elements_of(op: Op) -> Callable[[Shape], int]:
    """Counts the elements in the largest input of a problem of `op`."""
    return functools.lru_cache(maxsize=64)(lambda shape: max(map(math.prod, op.example(shape).shapes)))


def entries_in_force(model: DeviceModel) -> list[tuple[Entry, Path]]:
    """Each problem's first entry, with its file. Configs are not checked."""
    return sorted(in_force(model).entries(), key=lambda pair: pair[0].problem)
