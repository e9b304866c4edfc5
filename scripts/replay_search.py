"""Score the search on recorded tuning spaces, beside random search and Optuna's own samplers. See docs/search.md.

With --shapes, score the search across shapes on tables of configs' times at many shapes.
"""

import argparse
import math
import random
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import optuna
from recording import Recording, read_recording
from replay_shapes import print_scores, read_shape_table

from foretune.autotune.arguments import whole_number
from foretune.autotune.sampler.search import try_measuring
from foretune.autotune.sampler.space import Space
from foretune.autotune.sampler.study import Study
from foretune.kernels.errors import FileError

Knobs = dict[str, Any]
Measure = Callable[[Knobs], float]
Method = Callable[[Recording, Measure, int, int], None]
"""A search, given its trials and its seed. Its choice is the config that it measured as fastest."""

# Optuna's samplers can propose configs that cost no trial for ever.
_PROPOSALS_PER_TRIAL = 20
# A recorded deviation can exceed its mean, and a time must stay positive.
_LEAST_SHARE_OF_MEAN = 0.1


def at_random(recording: Recording, measure: Measure, trials: int, seed: int) -> None:
    for row in random.Random(seed).sample(list(recording.timings), min(trials, len(recording.timings))):
        measure(recording.config(row))


def stock(sampler: Callable[..., Any], recording: Recording, measure: Measure, trials: int, seed: int) -> None:
    """Minimise the logarithm of the time, over categorical knobs. Repeats and invalid configs cost no trial."""
    study, measured = optuna.create_study(sampler=sampler(seed=seed)), set()
    for _ in range(trials * _PROPOSALS_PER_TRIAL):
        trial = study.ask()
        config = {name: trial.suggest_categorical(name, values) for name, values in recording.space.items()}
        if recording.valid(config):
            measured.add(recording.row(config))
        study.tell(trial, math.log(measure(config)) if recording.valid(config) else math.inf)
        if len(measured) >= min(trials, len(recording.timings)):
            break


def ours(
    recording: Recording, measure: Measure, trials: int, seed: int, start: Sequence[Knobs] = (), early: bool = False
) -> None:
    study = Study(space := Space(recording.space))
    valid = recording.valid
    study.extend(lambda at: try_measuring(measure, space.config(at)), trials, seed, valid, start, stops_early=early)


METHODS: dict[str, Method] = {
    "random": at_random,
    "tpe": partial(stock, optuna.samplers.TPESampler),
    "foretune": ours,
    "warm": ours,
    "early": partial(ours, early=True),
    "gp": partial(stock, optuna.samplers.GPSampler),
}


def replay(method: Method, recording: Recording, noisy: bool, trials: int, seed: int) -> tuple[float, int]:
    """The choice's share of the optimum by its recorded mean, whatever noise the search saw, and the trials taken."""
    seen = {}

    def measure(config: Knobs) -> float:
        mean, deviation = recording.timings[row := recording.row(config)]
        # Under one seed, every search meets the same noise.
        sample = random.Random(repr((seed, row))).gauss(mean, deviation * noisy)
        seen[row] = max(sample, mean * _LEAST_SHARE_OF_MEAN)
        return seen[row]

    method(recording, measure, trials, seed)
    chosen = recording.timings[min(seen, key=seen.__getitem__)][0] if seen else math.inf
    return min(recording.timings.values())[0] / chosen, len(seen)


def print_method(name: str, noise: str, recordings: Sequence[Recording], trials: int, seeds: range) -> None:
    means = []
    for recording in recordings:
        method = METHODS[name]
        if name == "warm":
            peers = [r for r in recordings if r is not recording and r.space.keys() == recording.space.keys()]
            if not peers:
                continue
            method = partial(ours, start=[peer.winner() for peer in peers])
        began = time.process_time()
        shares, counts = zip(*(replay(method, recording, noise == "on", trials, seed) for seed in seeds), strict=True)
        cost = 1000 * (time.process_time() - began) / max(sum(counts), 1)
        error = statistics.stdev(shares) / math.sqrt(len(shares)) if shares[1:] else math.nan
        means.append(statistics.fmean(shares))
        figures = f"{means[-1]:.3f}  {error:.3f}  {cost:8.1f}  {statistics.fmean(counts):6.1f}"
        print(f"{name:<9} {noise:<6} {recording.name:<24} {figures}", flush=True)
    if means[1:]:
        print(f"{name:<9} {noise:<6} {'mean':<24} {statistics.fmean(means):.3f}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, whole_number(1)
    add("files", nargs="+", type=Path, metavar="CSV", help="columns: knobs, time, deviation")
    add("--trials", type=count, default=100, help="distinct configs to measure (default: 100)")
    add("--seeds", type=count, help="runs to average (default: 30, or 10 with --shapes)")
    add("--shapes", type=count, action="append", metavar="COUNT", help="tune so many shapes, and score the rest")
    add("--first-seed", type=whole_number(0), default=0, help="the first run's seed (default: 0)")
    add("--noise", choices=["off", "on"], help="add the recorded noise (default: both)")
    add("--method", action="append", choices=METHODS, help="repeatable (default: all but early and gp)")
    args = parser.parse_args(argv)
    if "gp" in (args.method or ()) and not find_spec("scipy"):
        parser.error("Optuna's GPSampler needs SciPy: pip install scipy")
    seeds = range(args.first_seed, args.first_seed + (args.seeds or (10 if args.shapes else 30)))
    try:
        if args.shapes:
            print_scores([*map(read_shape_table, args.files)], args.shapes, args.trials, seeds)
            return 0
        recordings = [read_recording(path) for path in args.files]
    except FileError as error:
        print(error, file=sys.stderr)
        return 1
    print(f"{'method':<9} {'noise':<6} {'space':<24} share  error  ms/trial  trials")
    for name in args.method or ("random", "tpe", "foretune", "warm"):
        for noise in [args.noise] if args.noise else ["off", "on"]:
            print_method(name, noise, recordings, args.trials, seeds)
    return 0


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.filterwarnings("ignore", "Clip non-finite values")  # The GP takes a failure as the slowest time seen.
    raise SystemExit(main())
