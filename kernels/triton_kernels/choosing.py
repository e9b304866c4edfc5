"""What an entry means for one launch of a Triton kernel, and which configs are its defaults."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from foretune.kernels import backends
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs import lookup
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.in_force import Group, in_force
from foretune.kernels.configs.lookup import Choice, ConfigChooser
from foretune.kernels.configs.rejection import REJECTED
from foretune.kernels.configs.text import located
from foretune.kernels.errors import NotTunedError, UsageError, warn_once
from foretune.kernels.problem import Kind, Problem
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
    arguments whose sizes are symbols, and `confine(entry)` says whether an entry was checked for all of them.
    """

    def __init__(
        self,
        tunable: Tunable,
        arguments: Arguments,
        model: DeviceModel | None,
        pinned: TritonConfig | None = None,
        concrete: Arguments | None = None,
        confine: Callable[[Entry], bool] = lambda entry: True,
    ) -> None:
        self.tunable, self.arguments, self._pinned, self._confine = tunable, arguments, pinned, confine
        self.is_real = concrete is None and not arguments.get("warmup")
        # A graph must hold for a whole range of sizes.
        self.knows_alignment = concrete is None
        self._by_key = tunable.layout.problems_of(concrete or arguments)
        self.sized_problem = tunable.layout.with_extra_sizes(self._by_key[0], concrete or arguments, tunable.bounds)
        super().__init__(self.sized_problem, model)
        self.spec, self.device = tunable, device_of(arguments.values())
        self.ruled_out: list[TritonConfig] = []
        self._hidden: set[Kind] = set()
        self._has_warned = False

    def problems(self) -> list[Problem]:
        """An entry that was tuned with `inputs` has only the key. It comes first where only it is exact."""
        if self.tunable.is_adopted:
            return [self.sized_problem]
        first, *older = self._by_key
        return [*sorted([self.sized_problem, first], key=lambda problem: not self._is_on_file(problem)), *older]

    def _group(self, problem: Problem) -> Group:
        return in_force(self.model, not self.is_real).groups.get(problem.kind, Group()) if self.model else Group()

    def _is_on_file(self, problem: Problem) -> bool:
        return problem.shape in self._group(problem).by_shape

    def configs_on_file(self) -> object:
        """The config of the entry that lookup would try first. The kernel's rules are not asked."""
        for problem in self.problems():
            for entry, _ in self.unopposed(self.tuned(self._group(problem), problem), problem):
                return entry.config
        return None

    def kernel_hash(self) -> str:
        return self.tunable.kernel_hash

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
        if problem.kind in self._hidden:
            return None
        config = self._find(entry.config)
        if config is not None and self._obeys(config):
            if not self._confine(entry):
                return None
            self._has_warned = True  # If the launch comes back for another, it has said why.
            return self.choice_of(config, entry, path, problem)
        try:
            if config is None:
                tunable.validate_config(entry.config)
        except UsageError as error:
            # Not dropped for good, since the program may change the kernel's configs.
            message = f"{located(path, entry.line, str(error))}; the entry is ignored"
            warn_once(message, (path, tunable.name, str(error)))
            self._has_warned = True
            if is_exact:  # As for any bad entry, nothing stands in, so that `strict` notices.
                self._hidden.add(problem.kind)
            return None
        if is_exact:
            cause = f"{describe(entry.config)} is not valid for this launch of {problem}"
            warn_once(f"{located(path, entry.line, cause)}; tune it again, with all that its rules read in the key")
            self._has_warned = True
        return None

    def defaults(self, mode: str, reason: str) -> Iterator[Choice[TritonConfig]]:
        """In the kernel's order, but those that have ever failed come last, and none that gave a wrong result."""
        # The author of a `tunable` kernel has chosen its default, and may not mean to tune it for this device.
        is_expected = self.tunable.is_adopted or (self.model and self.in_force.knows(self.tunable.name))
        if mode == "tuned" and is_expected and not (self._has_warned or self.arguments.get("warmup") or lookup.tuner):
            cause = f"no valid entry for {self.problem} on {self.model or 'this device'} ({reason})"
            warn_once(f"{cause}, so it runs with its default config; run `{self.tune_command()}`", self.tunable.name)
        candidates, objections = self.tunable.candidates, self.objections()
        config, doubtful, is_any_left = None, [], False
        for config in candidates.defaults(self.arguments):
            objection = objections and objections.to_default(candidates.knobs_of(config), self.problem)
            if not objection:
                is_any_left = True
                yield Choice(config, "default", reason=reason)
            elif objection == "doubtful":
                doubtful.append(config)
        if config is None:
            raise UsageError(f"no config is valid for {self.problem}; `valid` and `early_config_prune` must leave one")
        if not (is_any_left or doubtful):
            raise NotTunedError(
                f"every config that is valid for {self.problem} has given a wrong result, and is listed under "
                f'"{REJECTED}" in the config file; mend the kernel or its reference, and run `{self.tune_command()}`'
            )
        yield from (Choice(config, "default", reason=reason) for config in doubtful)

    def tune_command(self) -> str:
        return self.tunable.tune_command(self.problem.keyed)

    @functools.cached_property
    def _find(self) -> Finder:
        return self.tunable.candidates.finder_before_rule(self.arguments)

    def _obeys(self, config: TritonConfig) -> bool:
        if not (obeys := self.tunable.candidates.obeys_rule(config, self.arguments)):
            self.ruled_out.append(config)
        return obeys
