"""Which config a problem gets: its own entry, else the size rule or the nearest entry, else the default."""

import functools
import math
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, Literal, Protocol, cast

import torch
from typing_extensions import TypeVar

from foretune.kernels import backends
from foretune.kernels.catalog import find_spec, spec_of
from foretune.kernels.config import Config, DeviceModel, Shape, parse_config
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import Objections, is_for_code
from foretune.kernels.configs.group import Filed, Group
from foretune.kernels.configs.in_force import OnDisk, in_force, warn_of
from foretune.kernels.configs.rule import TIE
from foretune.kernels.configs.rule_in_force import RuleEntry
from foretune.kernels.configs.shape_index import NEAR_RATIO
from foretune.kernels.configs.size_range import spell
from foretune.kernels.configs.text import located
from foretune.kernels.configs.validity import typo_in
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.errors import NotTunedError, UsageError, warn_once
from foretune.kernels.modes import current_mode
from foretune.kernels.ops import Op
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Arguments, KernelSpec, Knobs, Space

NOTHING_NEAR = f"no valid entry is within {NEAR_RATIO}x of this size"
CHANGED = "the kernel's code has changed since it was tuned"
_FROM_FILES = ("tuned", "strict")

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


class ConfigChooser(Generic[AConfig]):
    """The order of lookup, for one call of any kernel. Its configs are knobs, unless a subclass makes more of them.

    `model` is None on a device with no config file. `arguments` are the call's, if tuning is to use them. `is_real` is
    False for a question about a call that isn't being made, which must not be tuned.
    """

    knows_alignment = True

    def __init__(
        self,
        spec: KernelSpec,
        problem: Problem,
        model: DeviceModel | None,
        arguments: Arguments = MappingProxyType({}),
        device: torch.device | None = None,
        is_real: bool = True,
    ) -> None:
        self.spec, self.problem, self.model = spec, problem, model
        self.arguments, self.device, self.is_real = arguments, device, is_real
        self.why_none = "no config was checked for this size" if spec.needs_evidence else NOTHING_NEAR
        """Why no entry has applied so far."""

    def choices(self, mode: str, may_lag: bool = False) -> Iterator[Choice[AConfig]]:
        """Best first: the exact entry, the others that count as tuned, those from beyond, and then the defaults.

        In mode `strict` an error follows those that count as tuned.

        Seeing whether a file has changed costs more than the search. `may_lag` is for callers that ignore edits.
        """
        if mode not in _FROM_FILES:
            yield from self.defaults(mode, f"the mode is {mode}")
            return
        if tuner is not None:
            tuner.tune(self)
        if self.model:
            self.in_force = in_force(self.model, may_lag)
            for problem in self.problems():
                self.in_force.misses.warn_of_typos(problem.op)
                yield from self._usable(self.entries(problem), problem)
                self.in_force.misses.explain(problem)
        if mode == "strict":
            cause = f"no valid entry for {self.problem} on {self.model or 'this device'} ({self.why_none})"
            raise NotTunedError(f"{cause}, and the mode is strict; run `{self.tune_command()}`")
        for problem in self.problems() if self.model and not self.spec.needs_evidence else ():
            yield from self._usable(self._unopposed(self._beyond(problem), problem), problem)
        yield from self.defaults(mode, self.why_none)

    def problems(self) -> Sequence[Problem]:
        """The problems whose entries may serve the call, in order."""
        return [self.problem, *(replace(self.problem, op=lender) for lender in self.spec.lenders)]

    def entries(self, problem: Problem) -> Iterator[Filed]:
        """The entries that count as tuned for `problem`, best first. Unless the kernel is ours, that takes evidence."""
        if (group := self.group(problem)) is None:
            return
        if self.spec.needs_evidence:
            checked = group.checked_for(problem, self.knows_alignment)
            current = [filed for filed in checked if is_for_code(filed[0].kernel_hash, self.kernel_hash())]
            if len(current) < len(checked):
                self.why_none = CHANGED
            yield from self._unopposed(current, problem)
        elif (place := group.place(problem.shape, self.spec.elements)).is_tuned:
            yield from self._unopposed(group.ranked(problem.shape, place), problem)
        if problem.shape in group.bad:
            self.why_none = f"the entry for this size in {group.bad[problem.shape]} is bad"

    def group(self, problem: Problem) -> Group | None:
        """What is in force for the kind of `problem`."""
        group = self.in_force.groups.get(problem.kind) if self.model else None
        # Another's kernel may gain configs as its program runs, so none of its entries is dropped for good.
        if group and not (group.is_checked or self.spec.needs_evidence):
            warn_of(group.drop_bad(self._validate))
        return group

    def from_entry(self, entry: Entry, path: Path, problem: Problem) -> Choice[AConfig] | None:
        """The choice that `entry` stands for, or None if this call can't use it."""
        try:
            self.spec.check_config(problem, entry.config, self._model)
        except UsageError as error:
            what = "this config of the rule" if isinstance(entry, RuleEntry) else "the entry"
            warn_once(located(path, entry.line, f"{error}; {what} is ignored"))
            return None
        if entry.problem != problem and not self.spec.suits(problem, entry.config):
            return None
        return self.choice_of(cast(AConfig, entry.config), entry, path, problem, self._goes_to_torch(entry))

    def choice_of(
        self, config: AConfig, entry: Entry, path: Path, problem: Problem, uses_torch: bool = False
    ) -> Choice[AConfig]:
        source: Source = "nearest"
        if isinstance(entry, RuleEntry) and entry.is_far:
            reason = "this size is far from every tuned one, so it gets the best all-round config"
        elif isinstance(entry, RuleEntry):
            reason = "by the size rule, it should be the fastest of the kept configs here"
        elif entry.problem == problem and problem.op == self.problem.op:
            source, reason = "exact", "the entry is for this size"
        else:
            reason = f"the nearest entry is {entry.problem}"
        return Choice(config, source, path, uses_torch, entry, reason)

    def defaults(self, mode: str, reason: str) -> Iterator[Choice[AConfig]]:
        """What runs where no entry applies."""
        spec, config = self.spec, self.spec.default(self.problem, self._model)
        is_shunned = mode == "torch" or not spec.trusts_default(self.problem, self._model)
        if mode == "tuned" and self.objections().to_default(config, self.problem) == "wrong":
            is_shunned, reason = True, f"{reason}, and the default config was found wrong"
            if self.is_real and not spec.has_fallback:
                raise NotTunedError(f"{self.problem} can't run: {reason}; run `{self.tune_command()}`")
        yield Choice(cast(AConfig, config), "default", None, is_shunned and spec.has_fallback, None, reason)

    def tune_command(self) -> str:
        """The command that would give this call an entry."""
        words = ["--", "COMMAND"] if self.problem.unkeyed else selecting_words(self.problem)
        return self.spec.tune_command(self.problem) or shlex.join(["foretune", "tune", *words])

    def kernel_hash(self) -> str:
        """A digest of the kernel's code as it is now."""
        return self.spec.fingerprint(self.problem, self._model)

    def objections(self) -> Objections:
        found = self.in_force.rejections.get(self.problem.op) if self.model else None
        return Objections(found, self.kernel_hash()) if found else Objections()

    @functools.cached_property
    def in_force(self) -> OnDisk:
        return in_force(self._model, may_lag=True)

    @property
    def _model(self) -> DeviceModel:
        assert self.model is not None
        return self.model

    def _validate(self, entry: Entry) -> None:
        if not typo_in(entry.problem):  # That gets a warning of its own.
            self.spec.check_config(entry.problem, entry.config, self._model)

    def _beyond(self, problem: Problem) -> Iterable[Filed]:
        """The rule's configs, if `problem` doesn't count as tuned."""
        group = self.group(problem)
        if not (group and (rule := group.rule)) or (place := group.place(problem.shape, self.spec.elements)).is_tuned:
            return ()
        if not place.reading.is_far:
            return group.ranked(problem.shape, place)
        # Where the default differs, the kernel knows that a size calls for other threads or another strategy.
        default = functools.partial(self.spec.default, model=self._model)
        own = default(self.problem)
        return ((entry, rule.path) for entry in rule.far_entries(lambda shape: default(self.problem.at(shape)) == own))

    def _unopposed(self, entries: Iterable[Filed], problem: Problem) -> Iterator[Filed]:
        """Those that no rejection keeps from `problem`, each with what is left of its span."""
        objections, own = self.objections(), problem if problem.op == self.problem.op else self.problem
        for entry, path in entries:
            if not objections:
                yield entry, path
            elif found := objections.bar(entry, own):
                self.why_none = f"tuning found {found}"
            else:
                yield objections.narrow(entry), path

    def _usable(self, entries: Iterable[Filed], problem: Problem) -> Iterator[Choice[AConfig]]:
        return filter(None, (self.from_entry(entry, path, problem) for entry, path in entries))

    def _goes_to_torch(self, entry: Entry) -> bool:
        """The entry's verdict, as it applies to this call."""
        if self.spec.lends_losing_configs and not has_verdict(entry, self.spec):
            # Which side wins a product turns on its proportions and its layout, so only the config carries over.
            return next(self.defaults("tuned", "")).uses_torch
        if not self.spec.is_alike(self.problem, entry.problem.shape, self._model):
            return True
        # On a GPU the host's time per call may have decided. It doesn't grow, so a larger problem goes by the device's.
        is_larger = self._model.backend != "cpu" and math.prod(self.problem.shape) > math.prod(entry.problem.shape)
        if is_larger and not isinstance(entry, RuleEntry) and entry.time_us and entry.torch_us:
            return entry.time_us > entry.torch_us * TIE
        return entry.use == "torch"


def has_verdict(entry: Entry | None, kernel: Op | KernelSpec) -> bool:
    """Whether the entry that a call got was timed on a problem like it, and lends more than its config."""
    if entry is None or (isinstance(entry, RuleEntry) and entry.is_far):
        return False
    return kernel.shares_verdict_with(entry.problem.op)


def choose_knobs(spec: KernelSpec, problem: Problem, device: torch.device, arguments: Arguments) -> Knobs:
    """The config for a call that is about to be made. Under `tune -- COMMAND` it is first tuned on `arguments`."""
    model = backends.require_backend(device).identify(device)
    return next(ConfigChooser[Knobs](spec, problem, model, arguments, device).choices(current_mode())).config


def choose(
    op: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel, mode: str = "tuned", may_lag: bool = False
) -> Choice:
    """The choice for a call of `op` whose `shape` is in the stored form."""
    if tuner is not None or mode not in _FROM_FILES:
        return _first_choice(_chooser_for(op, dtype, shape, model), mode, may_lag)
    files = in_force(model, may_lag)
    if (known := files.choices.get((op, dtype, mode))) is None:
        chooser = _chooser_for(op, dtype, shape, model)
        chooser.in_force = files
        groups = list(filter(None, map(chooser.group, chooser.problems())))
        placers = [group.place if mode == "strict" or groups[1:] else group.rough_place for group in groups]
        known = files.choices[op, dtype, mode] = cast(Any, (chooser.spec, placers, {}))
    # A new size takes an earlier one's choice, if it has the same place among the entries and the same traits.
    spec, placers, by_place = known
    places = tuple([place(shape, spec.elements) for place in placers])
    timed, by_traits = by_place.get(places, (None, None))
    choice: Choice | None = by_traits and by_traits.get(spec.traits(dtype, shape, timed, model))
    if choice is None:
        choice = _first_choice(_chooser_for(op, dtype, shape, model), mode, may_lag=True)
        if not files.rejections.get(op.name):  # One of those may hold for this very size.
            timed = choice.entry.problem.shape if choice.entry and has_verdict(choice.entry, op) else None
            by_place.setdefault(places, (timed, {}))[1][spec.traits(dtype, shape, timed, model)] = choice
    return choice


def _chooser_for(op: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> ConfigChooser[Knobs]:
    return ConfigChooser(spec_of(op), Problem(op.name, dtype_name(dtype), shape), model)


def _first_choice(chooser: ConfigChooser[Knobs], mode: str, may_lag: bool) -> Choice:
    found = next(chooser.choices(mode, may_lag))
    return Choice(parse_config(found.config), found.source, found.path, found.uses_torch, found.entry, found.reason)


class _OnFile(KernelSpec):
    """A kernel that only its program defines, so that its pruning and its default are unknown."""

    def space(self, problem: Problem, model: DeviceModel) -> Space:
        return []

    def default(self, problem: Problem, model: DeviceModel) -> Knobs:
        return {}

    def allows(self, problem: Problem, config: Knobs, model: DeviceModel) -> bool:
        return True

    def fingerprint(self, problem: Problem, model: DeviceModel) -> str:
        """Taken on trust from the nearest entry."""
        group = in_force(model, may_lag=True).groups.get(problem.kind, Group())
        return next((entry.kernel_hash for entry, _ in group.checked_for(problem)), "")


def explain_choice(problem: Problem, model: DeviceModel, mode: str) -> Choice[Knobs]:
    """What a call that has `problem` would get. One that only a program can make is judged by the files alone."""
    spec = None if problem.unkeyed else find_spec(problem.op)
    choice = next(ConfigChooser[Knobs](spec or _OnFile(), problem, model, is_real=False).choices(mode))
    if spec is None and choice.entry:
        return replace(choice, reason=f"{choice.reason}; a launch that prunes this config takes the next")
    return choice


def selecting_words(problem: Problem) -> list[str]:
    """The options that name `problem` on the command line."""
    shape = ["--shape", spell(problem.shape)] if problem.shape else []
    return ["--op", problem.op, "--dtype", problem.typed, *shape]


def entries_in_force(model: DeviceModel) -> list[Filed]:
    """Each problem's first entry, with its file. Configs are not checked."""
    return sorted(in_force(model).entries(), key=lambda pair: pair[0].problem)
