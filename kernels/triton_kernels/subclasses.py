"""Serving a subclass of Triton's autotuner that has a `run` of its own, through `prune_configs` and `_bench`."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from foretune.kernels import triton_internals
from foretune.kernels.configs.entry import Entry
from foretune.kernels.modes import current_mode
from foretune.kernels.triton_kernels.autotuner_state import Args, Kwargs, is_refusal, run_once
from foretune.kernels.triton_kernels.launcher import Launcher
from foretune.kernels.triton_kernels.pruning import TritonConfig, twin_of

Bench = Callable[[Any], Any]
"""Calls Triton's `_bench` for one config, on the autotuner that it is given."""


class Offer:
    """The configs that such a subclass gets for one launch: our choice, and then the others in case that can't run.

    It may store their times, so none is invented. The first config that runs gets a true one, and the rest get NaN.
    """

    def __init__(self, launcher: Launcher, args: Args, kwargs: Kwargs) -> None:
        launcher.follow_edits_if_any()
        chooser = launcher.chooser(args, kwargs)
        first = next(chooser.choices(current_mode()))
        others = [choice.config for choice in chooser.choices("default") if choice.config != first.config]
        self.configs = [launcher.state.mark(config) for config in (first.config, *others)]
        self._autotuner, self._entry = launcher.kernel, first.entry if first.source == "exact" else None
        self._winner: TritonConfig | None = None

    def times(self, config: TritonConfig, bench: Bench) -> Any:
        """What `_bench` returns for one of `configs`."""
        if self._winner is not None and config is not self._winner:
            return [math.nan] * 3
        entry = self._entry if config is self.configs[0] else None
        times = self._recorded_times(entry, bench) if entry else bench(self._autotuner)
        if not is_refusal(times):
            self._winner = config
        return times

    def _recorded_times(self, entry: Entry, bench: Bench) -> Any:
        twin, inner = twin_of(self._autotuner, do_bench=run_once), self._autotuner.fn
        if not twin.user_defined_post_hook:  # Which would need a trial run to clean up after.
            # Only to see that the config still fits the device, which a new compiler may change.
            twin.fn = SimpleNamespace(run=lambda *args, **kwargs: triton_internals.load(inner, args, kwargs))
        times = bench(twin)
        return [entry.time_us / 1000] * 3 if entry.time_us and not is_refusal(times) else times
