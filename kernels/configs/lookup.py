"""Which config a problem gets: an exact entry, else the kernel's rule or the nearest entry, else a default."""

import functools
import math
import shlex
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, Literal, Protocol

import torch
from typing_extensions import TypeVar

from foretune.kernels import backends
from foretune.kernels.catalog import get_spec, spec_of
from foretune.kernels.config import Config, DeviceModel, Shape, parse_config
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import Objections, is_for_code
from foretune.kernels.configs.in_force import Group, InForce, in_force
from foretune.kernels.configs.misses import warn_of_pinned_file
from foretune.kernels.configs.predictor import Times, all_round_order
from foretune.kernels.configs.rule_in_force import TIE, RuleEntry
from foretune.kernels.configs.shape_index import NEAR_RATIO, ShapeIndex
from foretune.kernels.configs.text import located
from foretune.kernels.dtypes import dtype_name, parse_dtype
from foretune.kernels.errors import NotTunedError, UsageError, warn_once
from foretune.kernels.modes import current_mode
from foretune.kernels.ops import Op, find_op
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Arguments, KernelSpec, Knobs

NOTHING_NEAR = f"no valid entry is within {NEAR_RATIO}x of this size"
CHANGED = "the kernel's code has changed since it was tuned"
_NO_OBJECTIONS = Objections()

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


class Tuner(Protocol):
    """What `foretune tune -- COMMAND` puts in the command's processes."""

    def names(self, op: str) -> bool:
        """Whether `--op` asks for this kernel."""

    def tune(self, chooser: "ConfigChooser[Any]") -> None:
        """Give the call an entry, if it is one to tune."""


tuner: Tuner | None = None
"""None in any process that serves."""


class ConfigChooser(ABC, Generic[AConfig]):
    """The order of lookup, for one call. A subclass says what an entry means to its kernel, and what the defaults are.

    `model` is None on a device with no config file.
    """

    elements: Callable[[Shape], int] = math.prod
    """Counts the elements in the largest input of a problem."""
    op: Op | None = None
    """None for a Triton kernel."""
    spec: KernelSpec
    arguments: Arguments = MappingProxyType({})
    """Those of the call, if tuning is to use them."""

    device: torch.device | None = None
    knows_alignment = True
    is_real = True
    """False for a question about a call that isn't being made, which must not be tuned."""
    why_none = "no config was checked for this size"
    """Why no entry has applied so far."""

    def __init__(self, problem: Problem, model: DeviceModel | None) -> None:
        self.problem, self.model = problem, model

    def problems(self) -> Sequence[Problem]:
        """The spellings of the problem to look for, in order."""
        return [self.problem]

    @abstractmethod
    def from_entry(self, entry: Entry, path: Path, problem: Problem) -> Choice[AConfig] | None:
        """The choice that `entry` stands for, or None if this call can't use it."""

    @abstractmethod
    def defaults(self, mode: str, reason: str) -> Iterator[Choice[AConfig]]:
        """What runs where no entry applies."""

    @abstractmethod
    def tune_command(self) -> str:
        """The command that would give this call an entry."""

    @abstractmethod
    def kernel_hash(self) -> str:
        """A digest of the kernel's code as it is now."""

    def tuned(self, group: Group, problem: Problem) -> Iterable[tuple[Entry, Path]]:
        """The entries that count as tuned for `problem`, best first. Unless the kernel is ours, that takes evidence."""
        current = []
        for entry, path in group.checked_for(problem, self.knows_alignment):
            if is_for_code(entry.kernel_hash, self.kernel_hash()):
                current.append((entry, path))
            else:
                self.why_none = CHANGED
        return current

    def beyond(self, group: Group, problem: Problem) -> Iterable[tuple[Entry, Path]]:
        """The entries that serve `problem` though it doesn't count as tuned."""
        return ()

    @functools.cached_property
    def in_force(self) -> InForce:
        assert self.model is not None
        return in_force(self.model, may_lag=True)

    def objections(self) -> Objections:
        found = self.in_force.rejections.get(self.problem.op) if self.model else None
        return Objections(found, self.kernel_hash()) if found else _NO_OBJECTIONS

    def choices(self, mode: str, may_lag: bool = False) -> Iterator[Choice[AConfig]]:
        """Best first: the exact entry, the others that count as tuned, those from beyond, and then the defaults.

        In mode `strict` an error follows those that count as tuned.

        Seeing whether a file has changed costs more than the search. `may_lag` is for callers that ignore edits.
        """
        if mode not in ("tuned", "strict"):
            yield from self.defaults(mode, f"the mode is {mode}")
            return
        if tuner is not None:
            tuner.tune(self)
        if self.model:
            self.in_force = in_force(self.model, may_lag)
            for problem in self.problems():
                self.in_force.misses.warn_of_typos(problem.op)
                yield from self._usable(self.tuned, problem)
                self.in_force.misses.explain(problem, self.elements)
        if mode == "strict":
            cause = f"no valid entry for {self.problem} on {self.model or 'this device'} ({self.why_none})"
            raise NotTunedError(f"{cause}, and the mode is strict; run `{self.tune_command()}`")
        for problem in self.problems() if self.model else ():
            yield from self._usable(self.beyond, problem)
        yield from self.defaults(mode, self.why_none)

    def unopposed(self, entries: Iterable[tuple[Entry, Path]], problem: Problem) -> Iterator[tuple[Entry, Path]]:
        """Those that no rejection keeps from `problem`, each with what is left of its span."""
        objections, own = self.objections(), problem if problem.op == self.problem.op else self.problem
        for entry, path in entries:
            if not objections:
                yield entry, path
            elif found := objections.bar(entry, own):
                self.why_none = f"tuning found {found}"
            else:
                yield objections.narrow(entry), path

    def _usable(
        self, listing: Callable[[Group, Problem], Iterable[tuple[Entry, Path]]], problem: Problem
    ) -> Iterator[Choice[AConfig]]:
        if (group := self.in_force.groups.get(problem.kind)) is None:
            return
        for entry, path in self.unopposed(listing(group, problem), problem):
            if choice := self.from_entry(entry, path, problem):
                yield choice
        if (filed := group.by_shape.get(problem.shape)) and filed.entry is None:
            self.why_none = f"the entry for this size in {filed.path} is bad"

    def choice_of(
        self, config: AConfig, entry: Entry, path: Path, problem: Problem, uses_torch: bool = False
    ) -> Choice[AConfig]:
        assert self.model is not None
        warn_of_pinned_file(path, self.model)
        if isinstance(entry, RuleEntry):
            reason = (
                "this size is far from every tuned one, so it gets the best all-round config"
                if entry.is_far
                else f"it should be the fastest of the kept configs here; the nearest entry is {entry.problem}"
            )
            return Choice(config, "nearest", path, uses_torch, entry, reason)
        if entry.problem == problem and problem.op == self.problem.op:
            return Choice(config, "exact", path, uses_torch, entry, "the entry is for this size")
        return Choice(config, "nearest", path, uses_torch, entry, f"the nearest entry is {entry.problem}")


class OpChooser(ConfigChooser[Config]):
    model: DeviceModel
    op: Op
    why_none = NOTHING_NEAR

    def __init__(self, op: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> None:
        self.problem, self.model = Problem(op.name, dtype_name(dtype), shape), model
        self.op, self.spec, self._dtype, self.elements = op, spec_of(op), dtype, _elements_of(op)

    def problems(self) -> Sequence[Problem]:
        problems = [self.problem]
        if other := self.op.stand_in(self.problem.shape):
            problems.append(Problem(other[0].name, self.problem.dtype, other[1]))
        return problems

    def kernel_hash(self) -> str:
        return (
            backends.backend_named(self.model.backend).template(self.op).kernel_hash(self.op, self._dtype, self.model)
        )

    def tuned(self, group: Group, problem: Problem) -> Iterable[tuple[Entry, Path]]:
        return group.ranked(problem.shape, self.elements)

    def beyond(self, group: Group, problem: Problem) -> Iterable[tuple[Entry, Path]]:
        return group.beyond(problem.shape, self.elements)

    def from_entry(self, entry: Entry, path: Path, problem: Problem) -> Choice | None:
        """All the sizes that an entry serves alike share one `Choice`, so its config is parsed and checked once."""
        group, place = self.in_force.groups[problem.kind], None
        if isinstance(entry, RuleEntry):
            place = entry.column, entry.is_far
            if entry.is_far:
                column, to_torch = self._all_round_where_alike(group, problem)
                if entry.column != column:
                    return None
                if to_torch != (entry.use == "torch"):
                    entry = replace(entry, use="torch" if to_torch else "kernel")
        if self.op.weight is not None and not has_verdict(entry, self.op):
            # Which side wins a product turns on its proportions and its layout, so only the config carries over.
            uses_torch = next(self.defaults("tuned", "")).uses_torch
        else:
            uses_torch = _goes_to_torch(self.op, entry, problem.shape, self.model)
        key = self.op, entry.problem.shape, entry.problem == problem, uses_torch, place
        if key not in group.choices:
            try:
                config = config_of(entry, self.model)
            except UsageError as error:
                if isinstance(entry, RuleEntry):
                    warn_once(located(path, entry.line, f"{error}; this config of the rule is ignored"))
                else:
                    group.drop_bad(entry.problem.shape, lambda entry: config_of(entry, self.model))
                return None
            group.choices[key] = self.choice_of(config, entry, path, problem, uses_torch)
        choice: Choice = group.choices[key]
        return choice

    def _all_round_where_alike(self, group: Group, problem: Problem) -> tuple[int | None, bool]:
        """The best kept config over the tuned sizes that have this size's default, and whether torch beats it there.

        Where the default differs, the op knows that a size calls for other threads or another strategy.
        """
        op, rule = self.op if problem == self.problem else find_op(problem.op), group.rule
        assert op is not None
        assert rule is not None
        default = functools.partial(backends.backend_named(self.model.backend).template(op).default, op, self._dtype)
        if op not in group.choices:
            tables: dict[Config, dict[Shape, Times]] = defaultdict(dict)
            for shape, times in rule.table().items():
                tables[default(shape, self.model)][shape] = times
            group.choices[op] = {config: all_round_order(table) for config, table in tables.items()}
        order = group.choices[op].get(default(problem.shape, self.model), [None])
        to_torch = order[0] == len(rule.rule.configs)
        return order[to_torch], to_torch

    def defaults(self, mode: str, reason: str) -> Iterator[Choice]:
        template = backends.backend_named(self.model.backend).template(self.op)
        call = self.op, self._dtype, self.problem.shape, self.model
        uses_torch = mode == "torch" or not template.trusts_default(*call)
        config = template.default(*call)
        if (
            mode == "tuned"
            and (objections := self.objections())
            and objections.to_default(config.as_dict(), self.problem) == "wrong"
        ):
            uses_torch, reason = True, f"{reason}, and the default config was found wrong"
        yield Choice(config, "default", None, uses_torch, None, reason)

    def tune_command(self) -> str:
        return shlex.join(["foretune", "tune", *selecting_words(self.problem)])


def choose(
    op: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel, mode: str = "tuned", may_lag: bool = False
) -> Choice:
    """The choice for a problem of `op` whose `shape` is in the stored form."""
    return next(OpChooser(op, dtype, shape, model).choices(mode, may_lag))


class SpecChooser(ConfigChooser[Knobs]):
    """For a kernel of which no more is known than its spec."""

    model: DeviceModel

    def __init__(self, spec: KernelSpec, problem: Problem, model: DeviceModel) -> None:
        super().__init__(problem, model)
        self.spec, self.is_real = spec, False

    def from_entry(self, entry: Entry, path: Path, problem: Problem) -> Choice[Knobs] | None:
        try:
            self.spec.check_config(problem, entry.config, self.model)
        except UsageError as error:
            warn_once(f"{located(path, entry.line, str(error))}; the entry is ignored")
            return None
        return self.choice_of(entry.config, entry, path, problem)

    def defaults(self, mode: str, reason: str) -> Iterator[Choice[Knobs]]:
        yield Choice(self.spec.default(self.problem, self.model), "default", reason=reason)

    def tune_command(self) -> str:
        return shlex.join(["foretune", "tune", *selecting_words(self.problem)])

    def kernel_hash(self) -> str:
        return self.spec.fingerprint(self.problem, self.model)


def choose_knobs(spec: KernelSpec, problem: Problem, device: torch.device, arguments: Arguments) -> Knobs:
    """The config for a call that is about to be made. Under `tune -- COMMAND` it is first tuned on `arguments`."""
    chooser = SpecChooser(spec, problem, backends.require_backend(device).identify(device))
    chooser.is_real, chooser.arguments, chooser.device = True, arguments, device
    return next(chooser.choices(current_mode())).config


def explain_choice(problem: Problem, model: DeviceModel, mode: str) -> Choice[Knobs]:
    """What a call that has `problem` would get."""
    if op := find_op(problem.op):
        found = choose(op, parse_dtype(problem.dtype), problem.shape, model, mode)
        return Choice(found.config.as_dict(), found.source, found.path, found.uses_torch, found.entry, found.reason)
    return next(SpecChooser(get_spec(problem.op), problem, model).choices(mode))


def config_of(entry: Entry, model: DeviceModel) -> Config:
    """The config of an op's entry, or a `UsageError` that says why it can't run."""
    spec = get_spec(entry.problem.op)
    spec.check_problem(entry.problem)
    spec.check_config(entry.problem, entry.config, model)
    return parse_config(entry.config)


def has_verdict(entry: Entry | None, op: Op) -> bool:
    """Whether the entry that a call of `op` got was timed on a problem like it, and lends more than its config."""
    if entry is None or (isinstance(entry, RuleEntry) and entry.is_far):
        return False
    return op.shares_verdict_with(entry.problem.op)


def selecting_words(problem: Problem) -> list[str]:
    """The options that name `problem` on the command line."""
    shape = ["--shape", "x".join(map(str, problem.shape))] if problem.shape else []
    return ["--op", problem.op, "--dtype", problem.typed, *shape]


def _goes_to_torch(op: Op, entry: Entry, shape: Shape, model: DeviceModel) -> bool:
    """The entry's verdict, as it applies to a problem of `shape`.

    On a GPU the host's time per call may have decided it. That time doesn't grow with the size, so a larger problem
    goes by the device's times alone. A shape that needs other code than the entry's has no verdict, and takes torch.
    """
    template = backends.backend_named(model.backend).template(op)
    if not template.is_alike(parse_dtype(entry.problem.dtype), shape, entry.problem.shape):
        return True
    is_larger = math.prod(shape) > math.prod(entry.problem.shape)
    if model.backend != "cpu" and is_larger and not isinstance(entry, RuleEntry) and entry.time_us and entry.torch_us:
        return entry.time_us > entry.torch_us * TIE
    return entry.use == "torch"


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

    @functools.lru_cache(maxsize=64)
    def elements(shape: Shape) -> int:
        return max(map(math.prod, op.example(shape).shapes if len(shape) == len(op.axes) else [shape]))

    return elements


def entries_in_force(model: DeviceModel) -> list[tuple[Entry, Path]]:
    """Each problem's first entry, with its file. Configs are not checked."""
    return sorted(in_force(model).entries(), key=lambda pair: pair[0].problem)
