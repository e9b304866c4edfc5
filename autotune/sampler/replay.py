"""Score the search on recorded tuning spaces, beside random search and Optuna's own samplers.

With --shapes, score the search across shapes on tables of configs' times at many shapes.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from foretune.autotune.sampler.baselines import Measure, random_search, stock_gp, stock_tpe
from foretune.autotune.sampler.recording import Recording, read_recording
from foretune.autotune.sampler.replay_shapes import print_scores, read_shape_table
from foretune.autotune.sampler.result import AllTrialsFailedError
from foretune.autotune.sampler.search import search, try_measuring
from foretune.autotune.sampler.space import Space
from foretune.autotune.sampler.study import Study, times_of
from foretune.kernels.errors import FileError

Method = Callable[[Recording, Measure, int, int], dict[str, Any] | None]
_USUAL_METHODS = ("random", "tpe", "foretune", "warm")


@dataclass(frozen=True)
class Score:
    """The mean share of the optimum over seeds, its standard error, the search's own CPU time, and its mean length."""

    share: float
    error: float
    ms_per_trial: float
    trials: float


def score(method: Method, recording: Recording, noisy: bool, trials: int, seeds: range) -> Score:
    """Judge each choice by its recorded mean, whatever noise the search saw."""
    optimum = recording.time(recording.winner())
    shares = []
    measured = set()

    def measure(seed: int, config: dict[str, Any]) -> float:
        measured.add((seed, *config.values()))
        return recording.noisy(seed)(config) if noisy else recording.time(config)

    began = time.process_time()
    for seed in seeds:
        found = method(recording, partial(measure, seed), trials, seed)
        shares.append(optimum / recording.time(found) if found and recording.valid(found) else 0.0)
    cost = 1000 * (time.process_time() - began) / max(len(measured), 1)
    error = statistics.stdev(shares) / math.sqrt(len(shares)) if len(shares) > 1 else math.nan
    return Score(statistics.fmean(shares), error, cost, len(measured) / len(seeds))


def main(argv: Sequence[str] | None = None) -> int:
    """Print a line for each method, noise setting and space, as soon as it is known."""
    parser = _parser()
    args = parser.parse_args(argv)
    args.seeds = (10 if args.shapes else 30) if args.seeds is None else args.seeds
    if min(args.trials, args.seeds, *args.shapes) < 1 or args.first_seed < 0:
        parser.error("--trials, --seeds and --shapes must be 1 or more, and --first-seed 0 or more")
    if "gp" in (args.method or ()) and not find_spec("scipy"):
        parser.error("Optuna's GPSampler needs SciPy: pip install scipy")
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    try:
        if args.shapes:
            print_scores([*map(read_shape_table, args.files)], args.shapes, args.trials, seeds)
            return 0
        recordings = [read_recording(path) for path in args.files]
    except FileError as error:
        print(error, file=sys.stderr)
        return 1
    print(f"{'method':<9} {'noise':<6} {'space':<24} share  error  ms/trial  trials")
    for name in args.method or _USUAL_METHODS:
        for noise in [args.noise] if args.noise else ["off", "on"]:
            shares = []
            for recording in recordings:
                if method := _method(name, recording, recordings):
                    result = score(method, recording, noise == "on", args.trials, seeds)
                    shares.append(result.share)
                    figures = (
                        f"{result.share:.3f}  {result.error:.3f}  {result.ms_per_trial:8.1f}  {result.trials:6.1f}"
                    )
                    print(f"{name:<9} {noise:<6} {recording.name:<24} {figures}", flush=True)
            if len(shares) > 1:
                print(f"{name:<9} {noise:<6} {'mean':<24} {statistics.fmean(shares):.3f}")
    return 0


def _method(name: str, recording: Recording, recordings: Sequence[Recording]) -> Method | None:
    """Give the named search, or None for a warm start where no other file has the same knobs."""
    if name == "warm":
        peers = [other for other in recordings if other is not recording]
        start = [peer.winner() for peer in peers if peer.space.keys() == recording.space.keys()]
        return partial(_foretune, start=start) if start else None
    methods: dict[str, Method] = {
        "random": random_search,
        "tpe": stock_tpe,
        "gp": stock_gp,
        "foretune": _foretune,
        "early": _stopping_early,
    }
    return methods[name]


def _foretune(
    recording: Recording, measure: Measure, trials: int, seed: int, start: Sequence[dict[str, Any]] = ()
) -> dict[str, Any] | None:
    try:
        return search(measure, recording.space, trials, seed, recording.valid, start).best
    except AllTrialsFailedError:
        return None


def _stopping_early(recording: Recording, measure: Measure, trials: int, seed: int) -> dict[str, Any]:
    """The search as the tuner runs it when no number of trials is asked for."""
    space = Space(recording.space)
    study = Study(space)
    study.extend(
        lambda point: try_measuring(measure, space.config(point)), trials, seed, recording.valid, (), stops_early=True
    )
    times = times_of(study.results())
    return space.config(min(times, key=times.__getitem__))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="CSV", help="columns: knobs, time, deviation")
    parser.add_argument("--trials", type=int, default=100, help="distinct configs to measure (default: 100)")
    parser.add_argument("--seeds", type=int, help="runs to average (default: 30, or 10 with --shapes)")
    parser.add_argument(
        "--shapes",
        type=int,
        action="append",
        default=[],
        metavar="COUNT",
        help="tune this many shapes and score the rest; repeatable. The columns are then sizes, and a time per config",
    )
    parser.add_argument("--first-seed", type=int, default=0, help="the first run's seed (default: 0)")
    parser.add_argument("--noise", choices=["off", "on"], help="add the recorded noise (default: both)")
    parser.add_argument(
        "--method",
        action="append",
        choices=[*_USUAL_METHODS, "early", "gp"],
        help="repeatable (default: all but early and gp); warm starts from other files' winners, and early stops early",
    )
    return parser
