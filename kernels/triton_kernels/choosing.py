"""What an entry means for one launch of a Triton kernel, and which configs are its defaults."""

import functools
from collections.abc import Iterator
from pathlib import Path

from foretune.kernels.config import DeviceModel, Problem
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.lookup import Choice, Chooser
from foretune.kernels.configs.text import located
from foretune.kernels.errors import UsageError, warn_once
from foretune.kernels.triton_kernels.candidates import Finder, describe
from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.keys import Arguments
from foretune.kernels.triton_kernels.pruning import TritonConfig


class LaunchChooser(Chooser[TritonConfig]):
    """A launch takes the first of the choices that the device can run.

    `pinned` is a config that the program has chosen itself. `ruled_out` gathers the configs that would have come
    before the latest choice, had `valid` allowed them for these arguments.
    """

    def __init__(
        self, tunable: Tunable, arguments: Arguments, model: DeviceModel | None, pinned: TritonConfig | None = None
    ) -> None:
        super().__init__(tunable.layout.problems_of(arguments), model)
        self.tunable, self.arguments, self._pinned = tunable, arguments, pinned
        self.ruled_out: list[TritonConfig] = []
        self._hidden: set[str] = set()

    def choices(self, mode: str, may_lag: bool = False) -> Iterator[Choice[TritonConfig]]:
        pinned = self._pinned
        if pinned is not None and not self.tunable.candidates.prunes(pinned, self.arguments) and self._obeys(pinned):
            yield Choice(pinned, "explicit", reason="the program put it in the kernel's cache")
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
        if is_exact:
            cause = f"{describe(entry.config)} is not valid for this launch of {problem}"
            warn_once(f"{located(path, entry.line, cause)}; tune it again, with all that its rules read in the key")
        return None

    def defaults(self, mode: str, reason: str) -> Iterator[Choice[TritonConfig]]:
        config = None
        for config in self.tunable.candidates.defaults(self.arguments):
            yield Choice(config, "default", reason=reason)
        if config is None:
            raise UsageError(
                f"no config is valid for {self.problems[0]}; `valid` and `early_config_prune` must leave one"
            )

    def tune_command(self) -> str:
        return self.tunable.tune_command(self.problems[0])

    @functools.cached_property
    def _find(self) -> Finder:
        return self.tunable.candidates.finder_before_rule(self.arguments)

    def _obeys(self, config: TritonConfig) -> bool:
        if not (obeys := self.tunable.candidates.obeys_rule(config, self.arguments)):
            self.ruled_out.append(config)
        return obeys
