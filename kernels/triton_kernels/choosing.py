"""What an entry means for one launch of a Triton kernel, and which configs are its defaults."""

import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from foretune.kernels import backends
from foretune.kernels.config import DeviceModel, Problem
from foretune.kernels.configs import lookup
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.in_force import Group, in_force
from foretune.kernels.configs.lookup import Choice, ConfigChooser
from foretune.kernels.configs.rule_in_force import RuleEntry
from foretune.kernels.configs.text import located
from foretune.kernels.errors import UsageError, warn_once
from foretune.kernels.triton_kernels.candidates import Finder, describe
from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.keys import Arguments, device_of
from foretune.kernels.triton_kernels.pruning import TritonConfig


def model_of(arguments: Mapping[Any, Any]) -> DeviceModel | None:
    """The model of the device that a launch is on, or None if that has no config file."""
    device = device_of(arguments.values()) or backends.parse_device(None)
    backend = backends.backend_for(device)
    return backend.identify(device) if backend else None


class LaunchChooser(ConfigChooser[TritonConfig]):
    """A launch takes the first of the choices that the device can run.

    `pinned` is a config that the program has chosen itself. `ruled_out` gathers the configs that would have come
    before the latest choice, had `valid` allowed them for these arguments. `concrete` stands in for
    arguments whose sizes are symbols.
    """

    def __init__(
        self,
        tunable: Tunable,
        arguments: Arguments,
        model: DeviceModel | None,
        pinned: TritonConfig | None = None,
        concrete: Arguments | None = None,
    ) -> None:
        self.tunable, self.arguments, self._pinned = tunable, arguments, pinned
        self.is_real = concrete is None and not arguments.get("warmup")
        # A graph must hold for a whole range of sizes.
        self.knows_alignment = concrete is None
        self._by_key = tunable.layout.problems_of(concrete or arguments)
        self.sized_problem = tunable.layout.with_extra_sizes(self._by_key[0], concrete or arguments, tunable.bounds)
        super().__init__(self.sized_problem if tunable.is_adopted else self._by_key[0], model)
        self.ruled_out: list[TritonConfig] = []
        self._hidden: set[str] = set()

    def problems(self) -> list[Problem]:
        """An entry that was tuned with `inputs` has only the key. It comes first where only it is exact."""
        if self.tunable.is_adopted:
            return [self.sized_problem]
        first, *older = self._by_key
        return [*sorted([self.sized_problem, first], key=lambda problem: not self._is_on_file(problem)), *older]

    def _group(self, problem: Problem) -> Group:
        return in_force(self.model, not self.is_real).groups.get(problem[:2], Group()) if self.model else Group()

    def _is_on_file(self, problem: Problem) -> bool:
        return problem.shape in self._group(problem).by_shape

    def configs_on_file(self) -> object:
        """The config of the entry that lookup would try first. The kernel's rules are not asked."""
        ranked = (
            found
            for listing in (Group.ranked, Group.beyond)
            for problem in self.problems()
            for found in listing(self._group(problem), problem.shape, math.prod, self.knows_alignment)
        )
        return next((entry.config for entry, _ in ranked), None)

    def choices(self, mode: str, may_lag: bool = False) -> Iterator[Choice[TritonConfig]]:
        candidates, pinned = self.tunable.candidates, self._pinned
        if pinned is not None and self._obeys(pinned):
            yield Choice(pinned, "explicit", reason="the program put it in the kernel's cache")
        if self.tunable.is_adopted and mode in ("tuned", "strict"):
            configs = list(map(candidates.knobs_of, candidates.worth_timing(self.arguments)))
            if all(config == configs[0] for config in configs):
                yield from self.defaults("default", "pruning leaves one config")
                return
            # A warm-up may have mocks for tensors, whose sizes are unknown. Its launch will say what is missing.
            if self.arguments.get("warmup"):
                mode = "tuned"
        yield from super().choices(mode, may_lag)

    def from_entry(self, entry: Entry, path: Path, problem: Problem) -> Choice[TritonConfig] | None:
        tunable, is_exact = self.tunable, entry.problem == problem
        if problem.dtype in self._hidden or (tunable.clash and entry.kernel_hash != tunable.kernel_hash):
            return None
        config = self._find(entry.config)
        if config is not None and self._obeys(config):
            return self.choice_of(config, entry, path, problem)
        try:
            if config is None:
                tunable.validate_config(entry.config)
        except UsageError as error:
            # Not dropped for good, since the program may change the kernel's configs.
            message = f"{located(path, entry.line, str(error))}; the entry is ignored"
            warn_once(message, (path, tunable.name, str(error)))
            if is_exact:  # As for any bad entry, nothing stands in, so that `strict` notices.
                self._hidden.add(problem.dtype)
            return None
        if isinstance(entry, RuleEntry) and (rule := self._group(problem).rule) and rule.range_of(problem.shape):
            self.may_default = True
        if is_exact:
            cause = f"{describe(entry.config)} is not valid for this launch of {problem}"
            warn_once(f"{located(path, entry.line, cause)}; tune it again, with all that its rules read in the key")
        return None

    def defaults(self, mode: str, reason: str) -> Iterator[Choice[TritonConfig]]:
        if mode == "tuned" and self.tunable.is_adopted and not (self.arguments.get("warmup") or lookup.tuner):
            cause = f"no valid entry for {self.problem} on {self.model or 'this device'}"
            warn_once(f"{cause}, so it runs with its default config; run `{self.tune_command()}`", self.tunable.name)
        config = None
        for config in self.tunable.candidates.defaults(self.arguments):
            yield Choice(config, "default", reason=reason)
        if config is None:
            raise UsageError(f"no config is valid for {self.problem}; `valid` and `early_config_prune` must leave one")

    def tune_command(self) -> str:
        return self.tunable.tune_command(self.problem)

    @functools.cached_property
    def _find(self) -> Finder:
        return self.tunable.candidates.finder_before_rule(self.arguments)

    def _obeys(self, config: TritonConfig) -> bool:
        if not (obeys := self.tunable.candidates.obeys_rule(config, self.arguments)):
            self.ruled_out.append(config)
        return obeys
