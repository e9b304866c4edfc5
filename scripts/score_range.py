"""Score a tuned range at random sizes: lookup's choice against the winner of a search there. Nothing is saved."""

import argparse
import contextlib
import random
import statistics
import sys
import uuid

import torch

from foretune.autotune.arguments import add_options, whole_number
from foretune.autotune.drivers.listed.local import LocalTuner
from foretune.autotune.measure.timing import interleave
from foretune.autotune.selection import Selection
from foretune.autotune.session.task import TuningTask
from foretune.autotune.targets.registry import on_device
from foretune.kernels.backends import parse_device
from foretune.kernels.config import Shape
from foretune.kernels.configs.lookup import explain_choice
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.errors import ForetuneError, UsageError
from foretune.kernels.problem import Problem
from foretune.kernels.spec import knobs_key

_ROUNDS = 21


def draw(sizes: SizeRange, rng: random.Random, by_ratio: bool) -> Shape:
    if by_ratio:
        return tuple(round(low * (high / low) ** rng.random()) for low, high in zip(*sizes, strict=True))
    return tuple(map(rng.randint, *sizes))


def share_of_searched(problem: Problem, tuner: LocalTuner, device: torch.device) -> float:
    """The winner's time over that of lookup's choice, in new rounds. Either may be torch."""
    run = f"score-{uuid.uuid4().hex}"
    chosen = explain_choice(problem, tuner.model, "strict")
    try:
        outcome = tuner.tune(TuningTask(problem, run))
    finally:
        tuner.finish(run)
    if outcome.entry is None:
        raise ForetuneError(f"tuning {problem} failed: {outcome.cause}")
    sides = [
        None if outcome.entry.use == "torch" else outcome.entry.config,
        None if chosen.uses_torch else chosen.config,
    ]
    if len({config and knobs_key(config) for config in sides}) == 1:
        return 1.0
    subject = on_device(problem, tuner.model, device)
    subject.open()
    calls, timer = (
        [subject.fallback() if config is None else subject.timed(config) for config in sides],
        subject.timer(),
    )
    searched, looked_up = interleave(
        {i: timer.sampler(*call) for i, call in enumerate(calls) if call}, _ROUNDS
    ).values()
    return searched.over(looked_up).median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser, "op", "dtype", "shape", "device")
    parser.add_argument("--sizes", type=whole_number(1), default=30, help="how many to draw (default: 30)")
    parser.add_argument("--by-ratio", action="store_true", help="draw evenly in the logarithm, and so more small sizes")
    args = parser.parse_args()
    ranges, device = Selection.parse(args.op, args.dtype, args.shape).stored_ranges(), parse_device(args.device)
    if not ranges:
        raise UsageError("give the --op and the range of --shape that were tuned")
    with contextlib.closing(LocalTuner(device)) as tuner:
        for key, sizes in ranges:
            rng, shares = random.Random(0), []
            for problem in [key.at(draw(sizes, rng, args.by_ratio)) for _ in range(args.sizes)]:
                shares.append(share_of_searched(problem, tuner, device))
                print(f"{problem}: {shares[-1]:.3f}", flush=True)
            print(f"{key} {sizes}: mean {statistics.fmean(shares):.3f}, least {min(shares):.3f}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except ForetuneError as error:
        sys.exit(f"error: {error}")
