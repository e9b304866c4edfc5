"""The part of tuning that touches the device: checking and timing candidates, and holding the finals."""

import json
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch

from foretune.autotune.failures import Failure
from foretune.autotune.measure.crowding import Crowding
from foretune.autotune.measure.race import CLEARLY_SLOWER, TORCH, Leader, doubt, first_look, race, ranked, torch_wins
from foretune.autotune.measure.rematch import PAUSES_S, TORCH_IN_REACH, Race, Series
from foretune.autotune.measure.timing import Timing, interleave, take_sample
from foretune.autotune.targets.base import DeviceProblem, Timed
from foretune.autotune.targets.registry import on_device
from foretune.kernels.backends.base import Sampler
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Knobs, knobs_key

_PER_CALL_ROUNDS = 21
_DISPATCH_MATTERS_US = 500
_COMPARED_ROUNDS, _LONG_ROUNDS, _LONG_CALL_US = 9, 3, 20_000
_AUDIT_ROUNDS, _LONG_AUDIT_ROUNDS = 15, 7
_USED_ROUNDS, _USED_MARGIN = 7, 0.1
_LEAST_HOST_WAIT_S = 0.005
"""The host's rounds on a GPU take some tens of milliseconds in all."""


class Verdict(NamedTuple):
    """How the finals ended. `times` has the winner's, and those of the other finalists and of torch.

    It `is_overruled` if another config led the races, but only while the machine was slower than it had been.
    """

    winner: str
    times: dict[str, float]
    to_torch: bool
    doubt: float
    crowding: float
    is_overruled: bool


class Measurer:
    """Holds one open problem. `mark(name)` is called before each step, so that a death can be blamed."""

    _subject: DeviceProblem

    def __init__(self, mark: Callable[[str], None]) -> None:
        self._mark = mark
        self._samplers: dict[str, Sampler] = {}

    def open(self, problem: Problem, model: DeviceModel, device: torch.device) -> None:
        self.hold(on_device(problem, model, device))

    def hold(self, subject: DeviceProblem) -> None:
        """Like `open`, for a problem that was built in this process."""
        # The last problem's tensors go first, or they would count against the free memory.
        self._samplers, self._subject = {}, subject
        if subject.device.type == "cuda":
            torch.cuda.set_device(subject.device)
            torch.cuda.empty_cache()
        self._subject.open()
        self._timer = self._subject.timer()
        self._crowding, self._host_crowding = Crowding(), 0.0

    def screen(self) -> list[tuple[Knobs, str]]:
        return self._subject.screen()

    def measure(self, config: Knobs, leader: tuple[Knobs, float] | None) -> float:
        """Verify a candidate, and take a first look at its time."""
        self._mark(knobs_key(config))
        self._subject.verify(config)
        # A sampler may hold copies of the tensors, so only the two in use are kept.
        self._keep_samplers([config, leader[0]] if leader else [config])
        ahead = Leader(self._samplers[knobs_key(leader[0])], leader[1]) if leader else None
        return first_look(self._samplers[knobs_key(config)], ahead)

    def decide(
        self,
        looks: Mapping[str, float],
        default: str,
        on_file: str | None,
        use_on_file: str | None,
        seed: int,
        is_coarse: bool = False,
    ) -> Verdict:
        """Race the finalists and torch until the races agree, and check the winner in full.

        `looks` has each finalist's first time. `use_on_file` is where the entry on file sends calls, if it is current.
        """
        incumbents = [name for name in (on_file, default) if name]
        series = Series(looks, default, on_file, is_stale=use_on_file is None)
        configs = self._sound_on_used_memory([*map(json.loads, looks)], seed)
        for number, pause_s in enumerate((0.0, *PAUSES_S)):
            self._timer.pause(0.0 if is_coarse else pause_s)
            timings = self.finals(configs, incumbents, seed + number, is_coarse, is_rematch=number > 0)
            fastest = ranked(timings)[0]
            to_torch = TORCH in timings and torch_wins(
                *self.per_call(json.loads(fastest), timings[fastest], timings[TORCH]), use_on_file
            )
            series.races.append(Race(timings, fastest, to_torch))
            self._samplers = {}
            if TORCH in timings and timings[TORCH].over(timings[fastest]).median < TORCH_IN_REACH:
                incumbents.append(TORCH)
            if series.is_settled():
                break
        winner, crowding = series.winner(), self.crowding()
        self._mark(winner)
        self._subject.confirm(json.loads(winner))
        least_doubt = min(doubt(race.timings, race.winner) for race in series.races)
        times, leader = series.times(winner), series.leader()
        lead = times[winner] / times.get(leader, times[winner]) - 1
        return Verdict(winner, times, series.to_torch(), max(least_doubt, lead), crowding, winner != leader)

    def audit(
        self, entry: Entry, default: Knobs | None, pause_s: float, checks_results: bool
    ) -> tuple[dict[str, Timing], float]:
        """The time of a call that follows `entry` over that of each rival, by the rival's name, and the `crowding`."""
        self._timer.pause(pause_s)
        own, configs = knobs_key(entry.config), [entry.config, *filter(None, [default])]
        for config in configs if checks_results else ():
            self._mark(knobs_key(config))
            self._subject.verify(config)
        samplers = self._contenders(configs)
        is_long = take_sample(samplers[own]) > _LONG_CALL_US
        timings = interleave(samplers, _LONG_AUDIT_ROUNDS if is_long else _AUDIT_ROUNDS)
        ratios = {}
        for name in timings.keys() - {TORCH}:
            if entry.use == "torch" and TORCH in timings:
                ours, torchs = self.per_call(json.loads(name), timings[name], timings[TORCH])
                ratios[name] = torchs.over(ours)
            elif name != own:
                ratios[name] = timings[own].over(timings[name])
            elif TORCH in timings:
                ours, torchs = self.per_call(entry.config, timings[own], timings[TORCH])
                ratios[TORCH] = ours.over(torchs)
        self._samplers = {}
        return ratios, self.crowding()

    def probe(self, shape: Shape, configs: list[Knobs]) -> dict[str, Failure | None]:
        self._mark(f"probing {shape}")
        return self._subject.probe(shape, configs)

    def compare(self, winner: Knobs, rivals: list[Knobs], seed: int) -> tuple[dict[str, float], float]:
        """Verify the configs, and give each one's time over the winner's, by its `knobs_key`, and the `crowding`."""
        configs = [winner, *rivals]
        for config in configs:
            self._mark(knobs_key(config))
            self._subject.verify(config)
        sound = self._sound_on_used_memory(configs, seed)
        self._keep_samplers(configs)
        is_long = take_sample(self._samplers[knobs_key(winner)]) > _LONG_CALL_US
        timings = interleave(self._samplers, _LONG_ROUNDS if is_long else _COMPARED_ROUNDS, seed)
        self._samplers = {}
        ratios = {name: timing.over(timings[knobs_key(winner)]).median for name, timing in timings.items()}
        ratios |= {knobs_key(c): max(ratios[knobs_key(c)], 1 + _USED_MARGIN) for c in rivals if c not in sound}
        return ratios, self.crowding()

    def finals(
        self,
        configs: list[Knobs],
        incumbents: Collection[str],
        seed: int,
        is_coarse: bool = False,
        is_rematch: bool = False,
    ) -> dict[str, Timing]:
        """Race verified configs, and torch."""
        return race(self._contenders(configs), incumbents, seed, is_coarse, is_rematch)

    def _contenders(self, configs: list[Knobs]) -> dict[str, Sampler]:
        self._keep_samplers(configs)
        self._mark(TORCH)
        baseline = self._subject.baseline()
        return self._samplers | ({TORCH: self._sampler(TORCH, baseline)} if baseline else {})

    def per_call(self, config: Knobs, ours: Timing, torchs: Timing) -> tuple[Timing, Timing]:
        """What a caller pays with `config`, and with an entry that says torch, given their finals."""
        self._mark(knobs_key(config))
        fallback = self._subject.fallback()
        assert fallback is not None
        calls = {knobs_key(config): self._subject.timed(config), TORCH: fallback}
        on_host = {}
        for name, timed in calls.items():
            self._mark(name)
            if sampler := self._timer.host_sampler(*timed):
                on_host[name] = self._marking(name, sampler)
        if on_host:
            watch = Crowding(_LEAST_HOST_WAIT_S)
            host_times = interleave(on_host, _PER_CALL_ROUNDS)
            self._host_crowding = watch.share()
            # Launches overlap with kernels, so a stream of calls goes at the pace of the slower side.
            pairs = zip((ours, torchs), host_times.values(), strict=True)
            ours, torchs = (Timing(tuple(map(max, a.samples, b.samples))) for a, b in pairs)
        elif torchs.median < min(ours.median * CLEARLY_SLOWER, _DISPATCH_MATTERS_US):
            samplers = {name: self._sampler(name, timed) for name, timed in calls.items()}
            ours, torchs = interleave(samplers, _PER_CALL_ROUNDS).values()
        return ours, torchs

    def crowding(self) -> float:
        """How much of the time went in waiting for a core. On a GPU only the timing of the host depends on that."""
        return self._crowding.share() if self._subject.model.backend == "cpu" else self._host_crowding

    def _sound_on_used_memory(self, configs: list[Knobs], seed: int) -> list[Knobs]:
        """The configs that keep up with the default when the output needs no page faults.

        The faults hide a slow kernel, which shows with `out=`, or under an allocator that reuses large blocks.
        """
        self._mark(knobs_key(configs[0]))
        calls = self._subject.into_existing_output(configs)
        # The default is asked for last, since a user's kernel builds another set of inputs to find it.
        if not calls or (default := knobs_key(self._subject.default())) not in calls:
            return configs
        timings = interleave({name: self._sampler(name, timed) for name, timed in calls.items()}, _USED_ROUNDS, seed)
        return [c for c in configs if not timings[default].beats(timings[knobs_key(c)], _USED_MARGIN)]

    def _keep_samplers(self, configs: list[Knobs]) -> None:
        wanted = {knobs_key(config): config for config in configs}
        self._samplers = {name: kept for name, kept in self._samplers.items() if name in wanted}
        for name, config in wanted.items():
            if name not in self._samplers:
                self._mark(name)
                self._samplers[name] = self._sampler(name, self._subject.timed(config))

    def _sampler(self, name: str, timed: Timed) -> Sampler:
        self._mark(name)
        return self._marking(name, self._timer.sampler(*timed))

    def _marking(self, name: str, sampler: Sampler) -> Sampler:
        def sample() -> float:
            self._mark(name)
            return sampler()

        return sample
