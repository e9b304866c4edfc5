"""Which config a launch of a user's kernel gets: the exact entry's, else the nearest valid one's, else the default."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from foretune.kernels.config import DeviceModel, Problem
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.lookup import NOTHING_NEAR, Match, Source, find_entry, runners_up
from foretune.kernels.configs.text import located
from foretune.kernels.errors import NotTunedError, UsageError, warn_once
from foretune.kernels.triton_kernels.candidates import describe
from foretune.kernels.triton_kernels.definition import Tunable, has_namesake
from foretune.kernels.triton_kernels.keys import Arguments
from foretune.kernels.triton_kernels.pruning import TritonConfig


@dataclass(frozen=True)
class Option:
    """A config to launch with, and where it came from."""

    config: TritonConfig
    source: Source
    reason: str
    entry: Entry | None = None
    path: Path | None = None
    ruled_out: tuple[TritonConfig, ...] = ()
    """The entries' configs that would have come first, had `valid` allowed them for these arguments."""


def options_for(
    tunable: Tunable,
    problems: list[Problem],
    arguments: Arguments,
    model: DeviceModel | None,
    mode: str,
    pinned: TritonConfig | None = None,
) -> Iterator[Option]:
    """The configs that are valid for `arguments`, best first. A launch takes the first that the device can run.

    `problems` are the launch's, as `problems_of` gives them. `model` is None on a device that has no config file.
    `pinned` is a config that the program has chosen itself.
    """
    problem, reason = problems[0], f"the mode is {mode}"
    ruled_out: list[TritonConfig] = []
    if pinned is not None and not tunable.candidates.prunes(pinned, arguments):
        if tunable.candidates.obeys_rule(pinned, arguments):
            yield Option(pinned, "explicit", "the program put it in the kernel's cache")
        else:
            ruled_out.append(pinned)
    if mode in ("tuned", "strict"):
        if model is not None:
            for spelling in problems:
                yield from _from_entries(tunable, spelling, arguments, model, ruled_out)
        reason = NOTHING_NEAR
        if mode == "strict":
            where = f"{problem} on {model or 'this device'}"
            command = tunable.tune_command(problem)
            raise NotTunedError(f"no valid entry for {where}, and the mode is strict; run `{command}`")
    found = False
    for config in tunable.candidates.defaults(arguments):
        found = True
        yield Option(config, "default", reason, ruled_out=tuple(ruled_out))
    if not found:
        raise UsageError(f"no config is valid for {problem}; `valid` and `early_config_prune` must leave one")


def _from_entries(
    tunable: Tunable,
    problem: Problem,
    arguments: Arguments,
    model: DeviceModel,
    ruled_out: list[TritonConfig],
) -> Iterator[Option]:
    """The configs that `valid` excludes are added to `ruled_out`."""
    best = find_entry(problem, model)
    if best is None:
        return
    shared, find = has_namesake(tunable), tunable.candidates.finder_before_rule(arguments)
    for match in _matches(problem, model, best):
        entry = match.entry
        if shared and entry.kernel_hash != tunable.kernel_hash:
            continue
        config = find(entry.config)
        if config is not None and tunable.candidates.obeys_rule(config, arguments):
            yield Option(config, match.source, match.reason, entry, match.path, tuple(ruled_out))
            continue
        if config is not None:
            ruled_out.append(config)
        elif _warn_if_no_candidate(tunable, match):
            if match.source == "exact":  # As for any bad entry, nothing stands in, so that `strict` notices.
                return
            continue
        if match.source == "exact":
            cause = f"{describe(entry.config)} is not valid for this launch of {problem}"
            way_out = "tune it again, with all that its rules read in the key"
            warn_once(f"{located(match.path, entry.line, cause)}; {way_out}")


def _matches(problem: Problem, model: DeviceModel, best: Match) -> Iterator[Match]:
    yield best
    yield from runners_up(problem, model, best)


def _warn_if_no_candidate(tunable: Tunable, match: Match) -> bool:
    """Such an entry is not dropped for good, since the program may change the kernel's configs."""
    try:
        tunable.validate_config(match.entry.config)
    except UsageError as error:
        message = f"{located(match.path, match.entry.line, str(error))}; the entry is ignored"
        warn_once(message, (match.path, tunable.name, str(error)))
        return True
    return False
