"""What an entry means for one launch of a Triton kernel, and which configs are its defaults."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from foretune.kernels import backends
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs import lookup
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.lookup import CHANGED, Choice, ConfigChooser
from foretune.kernels.configs.rejection import REJECTED
from foretune.kernels.configs.text import located
from foretune.kernels.errors import NotTunedError, UsageError, warn_once
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Arguments
from foretune.kernels.triton_kernels.candidates import describe
from foretune.kernels.triton_kernels.definition import TritonSpec
from foretune.kernels.triton_kernels.examples import has_other_helpers
from foretune.kernels.triton_kernels.keys import Launch, TritonConfig, device_of


def model_of(values: Iterable[Any]) -> DeviceModel | None:
    """The model of the device that a launch with these arguments is on, or None if that has no config file."""
    device = device_of(values) or backends.parse_device(None)
    backend = backends.backend_for(device)
    return backend.identify(device) if backend else None


class LaunchChooser(ConfigChooser[TritonConfig]):
    """A launch takes the first of the choices that the device can run.

    `pinned` is a config that the program has chosen itself. `ruled_out` gathers the configs that would have come
    before the latest choice, had `valid` allowed them for these arguments. `concrete` stands in for
    arguments whose sizes are symbols, and `confine(entry)` says whether an entry was checked for all of them.
    """

    spec: TritonSpec
    arguments: Launch

    def __init__(
        self,
        spec: TritonSpec,
        launch: Launch,
        pinned: TritonConfig | None = None,
        concrete: Arguments | None = None,
        confine: Callable[[Entry], bool] = lambda entry: True,
    ) -> None:
        problem, is_real = spec.problem_of(concrete or launch), concrete is None and not launch.get("warmup")
        super().__init__(spec, problem, model_of(launch.values()), launch, device_of(launch.values()), is_real)
        self._pinned, self._confine = pinned, confine
        # A graph must hold for a whole range of sizes.
        self.knows_alignment = concrete is None
        self.ruled_out: list[TritonConfig] = []
        self._hidden: set[Kind] = set()
        self._has_warned = False

    def problems(self) -> list[Problem]:
        """An entry that was tuned with `inputs` has only the key. It comes first where only it is exact."""
        both = [self.problem] if self.spec.is_adopted else [self.problem, self.problem.keyed]
        return sorted(both, key=lambda problem: not (self.model and self.in_force.entry_for(problem)))

    def config_on_file(self) -> object:
        """The config of the entry that lookup would try first. The kernel's rules are not asked."""
        return next((entry.config for problem in self.problems() for entry, _ in self.entries(problem)), None)

    def kernel_hash(self) -> str:
        return self.spec.kernel_hash

    def choices(self, mode: str, may_lag: bool = False) -> Iterator[Choice[TritonConfig]]:
        if self._pinned is not None and self._is_valid(self._pinned):
            yield Choice(self._pinned, "explicit", reason="the program put it in the kernel's cache")
        if self.spec.is_adopted and mode in ("tuned", "strict"):
            if len(self.spec.space_for(self.arguments)) < 2:
                yield from self.defaults("default", "pruning leaves one config")
                return
            # A warm-up may have mocks for tensors, whose sizes are unknown. Its launch will say what is missing.
            mode = "tuned" if self.arguments.get("warmup") else mode
        yield from super().choices(mode, may_lag)

    def from_entry(self, entry: Entry, path: Path, problem: Problem) -> Choice[TritonConfig] | None:
        if problem.kind in self._hidden:
            return None
        if has_other_helpers(entry.example, self.arguments):
            self.why_none = CHANGED
            return None
        config = self.spec.candidates.find(entry.config, self.arguments)
        if config is not None and self._is_valid(config):
            if not self._confine(entry):
                return None
            self._has_warned = True  # If the launch comes back for another, it has said why.
            return self.choice_of(config, entry, path, problem)
        try:
            self.spec.candidates.check(entry.config)
        except UsageError as error:
            # Not dropped for good, since the program may change the kernel's configs.
            warn_once(located(path, entry.line, f"{error}; the entry is ignored"), (path, self.spec.name, str(error)))
            self._has_warned = True
            if entry.problem == problem:  # As for any bad entry, nothing stands in, so that `strict` notices.
                self._hidden.add(problem.kind)
            return None
        if entry.problem == problem:
            cause = f"{describe(entry.config)} is not valid for this launch of {problem}"
            warn_once(f"{located(path, entry.line, cause)}; tune it again, with all that its rules read in the key")
            self._has_warned = True
        return None

    def defaults(self, mode: str, reason: str) -> Iterator[Choice[TritonConfig]]:
        """In the kernel's order, but those that have ever failed come last, and none that gave a wrong result."""
        spec, objections = self.spec, self.objections()
        # The author of a `tunable` kernel has chosen its default, and may not mean to tune it for this device.
        is_expected = spec.is_adopted or (self.model and self.in_force.knows(spec.name))
        if mode == "tuned" and is_expected and not (self._has_warned or self.arguments.get("warmup") or lookup.tuner):
            cause = f"no valid entry for {self.problem} on {self.model or 'this device'} ({reason})"
            warn_once(f"{cause}, so it runs with its default config; run `{self.tune_command()}`", spec.name)
        by_objection: dict[str, list[TritonConfig]] = {}
        for config in spec.defaults(self.arguments):
            objection = objections.to_default(spec.candidates.knobs_of(config), self.problem)
            by_objection.setdefault(objection, []).append(config)
            if not objection:
                yield Choice(config, "default", reason=reason)
        if not by_objection:
            raise UsageError(f"no config is valid for {self.problem}; `valid` and `early_config_prune` must leave one")
        if by_objection.keys() == {"wrong"}:
            raise NotTunedError(
                f"every config that is valid for {self.problem} has given a wrong result, and is listed under "
                f'"{REJECTED}" in the config file; mend the kernel or its reference, and run `{self.tune_command()}`'
            )
        yield from (Choice(config, "default", reason=reason) for config in by_objection.get("doubtful", ()))

    def _is_valid(self, config: TritonConfig) -> bool:
        if not (is_valid := self.spec.is_valid(config, self.arguments)):
            self.ruled_out.append(config)
        return is_valid
