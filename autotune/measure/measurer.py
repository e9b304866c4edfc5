"""The part of tuning that touches the device: checking and timing configs, which go by their `knobs_key`."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch

from foretune.autotune.measure.crowding import Crowding
from foretune.autotune.measure.race import CLEARLY_SLOWER, TORCH, Leader, first_look, race, ranked, torch_wins
from foretune.autotune.measure.rematch import PAUSES_S, TORCH_IN_REACH, Race, Series
from foretune.autotune.measure.timing import Timing, interleave, take_sample
from foretune.autotune.targets.base import DeviceProblem, Timed
from foretune.kernels.backends.base import Sampler
from foretune.kernels.spec import knobs_key

_PER_CALL_ROUNDS = 21
_DISPATCH_MATTERS_US = 500
# The rounds for a short call, and for a long one.
_COMPARED_ROUNDS, _AUDIT_ROUNDS, _LONG_CALL_US = (9, 3), (15, 7), 20_000
_REUSE_ROUNDS, _REUSE_MARGIN = 7, 0.1
_LEAST_HOST_WAIT_S = 0.005
"""The host's rounds on a GPU take some tens of milliseconds in all."""


class Measurer:
    """Making one opens `subject`. `mark(name)` is called before each step, so that a failure can be blamed."""

    def __init__(self, subject: DeviceProblem, mark: Callable[[str], None]) -> None:
        if subject.device.type == "cuda":
            torch.cuda.set_device(subject.device)
            torch.cuda.empty_cache()
        subject.open()
        self._subject, self._mark, self._timer = subject, mark, subject.timer()
        self._samplers: dict[str, Sampler] = {}
        self._crowding, self._host_crowding = Crowding(), 0.0

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            self._mark(name)
            self._subject.verify(json.loads(name))

    def measure(self, name: str, leader: str | None, times: Mapping[str, float]) -> float:
        """Verify a candidate, and take a first look at its time, beside the fastest of the `times` so far."""
        self.verify([name])
        samplers = self._samplers_of([name, leader] if leader else [name])
        return first_look(samplers[name], Leader(samplers[leader], times[leader]) if leader else None)

    def decide(self, series: Series, use_on_file: str | None, seed: int, is_coarse: bool) -> None:
        """Add races of the finalists and torch to `series` until they agree, and check the winner in full.

        `use_on_file` is where the entry on file sends calls, if it is current.
        """
        names, incumbents = self._fast_into_existing_output(list(series.looks), seed), series.incumbents()
        for number, pause_s in enumerate((0.0, *PAUSES_S)):
            self._timer.pause(0.0 if is_coarse else pause_s)
            timings = self.finals(names, incumbents, seed + number, is_coarse, is_rematch=number > 0)
            fastest = ranked(timings)[0]
            to_torch = TORCH in timings and torch_wins(*self.per_call(fastest, timings), use_on_file)
            series.races.append(Race(timings, fastest, to_torch))
            self._samplers = {}
            if TORCH in timings and timings[TORCH].over(timings[fastest]).median < TORCH_IN_REACH:
                incumbents.append(TORCH)
            if series.is_settled():
                break
        self._mark(series.winner())
        self._subject.confirm(json.loads(series.winner()))

    def finals(
        self, names: Sequence[str], incumbents: Collection[str], seed: int, is_coarse: bool, is_rematch: bool
    ) -> dict[str, Timing]:
        """One race of verified configs and torch."""
        return race(self._with_torch(names), incumbents, seed, is_coarse, is_rematch)

    def audit(self, names: Sequence[str], uses_torch: bool, pause_s: float) -> dict[str, Timing]:
        """The time of a call that follows an entry over that of each rival. The entry's config is the first."""
        self._timer.pause(pause_s)
        own, timings = names[0], _beside_first(self._with_torch(names), _AUDIT_ROUNDS)
        if TORCH in timings and uses_torch:
            calls = {name: self.per_call(name, timings) for name in names}
            return {name: torchs.over(ours) for name, (ours, torchs) in calls.items()}
        ratios = {name: timings[own].over(timings[name]) for name in names[1:]}
        return ratios | ({TORCH: Timing.over(*self.per_call(own, timings))} if TORCH in timings else {})

    def compare(self, names: Sequence[str], seed: int) -> dict[str, float]:
        """Verify the configs, and give each one's time over that of the first."""
        self.verify(names)
        slow = set(names[1:]).difference(self._fast_into_existing_output(names, seed))
        timings = _beside_first(self._samplers_of(names), _COMPARED_ROUNDS, seed)
        ratios = {name: timing.over(timings[names[0]]).median for name, timing in timings.items()}
        return ratios | {name: max(ratios[name], 1 + _REUSE_MARGIN) for name in slow}

    def per_call(self, name: str, timings: Mapping[str, Timing]) -> tuple[Timing, Timing]:
        """What a caller pays with a config, and with an entry that says torch, given the `timings` of both."""
        self._mark(name)
        ours, torchs, fallback = timings[name], timings[TORCH], self._subject.fallback()
        assert fallback is not None
        calls = {name: self._subject.timed(json.loads(name)), TORCH: fallback}
        if on_host := self._marking(calls, self._timer.host_sampler):
            watch = Crowding(_LEAST_HOST_WAIT_S)
            host_times = interleave(on_host, _PER_CALL_ROUNDS)
            self._host_crowding = watch.share()
            # Launches overlap with kernels, so a stream of calls goes at the pace of the slower side.
            pairs = zip((ours, torchs), host_times.values(), strict=True)
            ours, torchs = (Timing(tuple(map(max, a.samples, b.samples))) for a, b in pairs)
        elif torchs.median < min(ours.median * CLEARLY_SLOWER, _DISPATCH_MATTERS_US):
            ours, torchs = interleave(self._marking(calls, self._timer.sampler), _PER_CALL_ROUNDS).values()
        return ours, torchs

    def crowding(self) -> float:
        """How much of the time went in waiting for a core. On a GPU only the timing of the host depends on that."""
        return self._crowding.share() if self._subject.model.backend == "cpu" else self._host_crowding

    def _fast_into_existing_output(self, names: Sequence[str], seed: int) -> Sequence[str]:
        """The configs that keep up with the default when the output needs no page faults.

        The faults hide a slow kernel, which shows with `out=`, or under an allocator that reuses large blocks.
        """
        self._mark(names[0])
        calls = self._subject.into_existing_output([*map(json.loads, names)])
        # The default is asked for last, since a user's kernel builds another set of inputs to find it.
        if not calls or (default := knobs_key(self._subject.default())) not in calls:
            return names
        timings = interleave(self._marking(calls, self._timer.sampler), _REUSE_ROUNDS, seed)
        return [name for name in names if not timings[default].beats(timings[name], _REUSE_MARGIN)]

    def _samplers_of(self, names: Sequence[str]) -> dict[str, Sampler]:
        """A sampler may hold copies of the tensors, so any others are dropped first."""
        self._samplers = {name: kept for name, kept in self._samplers.items() if name in names}
        for name in names:
            if name not in self._samplers:
                self._mark(name)
                self._samplers |= self._marking({name: self._subject.timed(json.loads(name))}, self._timer.sampler)
        return {name: self._samplers[name] for name in names}

    def _with_torch(self, names: Sequence[str]) -> dict[str, Sampler]:
        samplers = self._samplers_of(names)
        self._mark(TORCH)
        baseline = self._subject.baseline()
        return samplers | self._marking({TORCH: baseline} if baseline else {}, self._timer.sampler)

    def _marking(self, calls: Mapping[str, Timed], make: Callable[..., Sampler | None]) -> dict[str, Sampler]:
        """The samplers that `make` gives for `calls`. Each marks its name before a sample."""

        def marked(name: str, sampler: Sampler) -> Sampler:
            def sample() -> float:
                self._mark(name)
                return sampler()

            return sample

        samplers = {}
        for name, timed in calls.items():
            self._mark(name)
            if sampler := make(*timed):
                samplers[name] = marked(name, sampler)
        return samplers


def _beside_first(samplers: Mapping[str, Sampler], rounds: tuple[int, int], seed: int = 0) -> dict[str, Timing]:
    is_long = take_sample(next(iter(samplers.values()))) > _LONG_CALL_US
    return interleave(samplers, rounds[is_long], seed)
