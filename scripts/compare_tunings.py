"""Say how far two tunings of this device agree: time each pair of entries that differ, in interleaved rounds.

python scripts/compare_tunings.py FIRST_FOLDER SECOND_FOLDER
"""

import argparse
import statistics
from pathlib import Path

import torch

from foretune.autotune.measure.timing import interleave
from foretune.autotune.review.figures import format_winner
from foretune.autotune.targets.registry import on_device
from foretune.kernels.backends import parse_device, require_backend
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.configs.entry import Entry

_PASSES, _ROUNDS, _CLOSE = 3, 21, 1.05


def time_ratio(a: Entry, b: Entry, model: DeviceModel, device: torch.device) -> float:
    """The time of a call that follows `a`, over that of one that follows `b`."""
    subject = on_device(a.problem, model, device)
    subject.open()
    calls = ((entry.use == "torch" and subject.fallback()) or subject.timed(entry.config) for entry in (a, b))
    first, second = interleave(dict(enumerate(subject.timer().sampler(*call) for call in calls)), _ROUNDS).values()
    return first.over(second).median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs=2, type=Path)
    parser.add_argument("--device")
    args = parser.parse_args()
    model = require_backend(device := parse_device(args.device)).identify(device)
    first, second = (read_config_file(folder / model.file_name).entries for folder in args.folders)
    pairs = [(first[problem], second[problem]) for problem in sorted(first.keys() & second.keys())]
    differing = [(a, b) for a, b in pairs if format_winner(a) != format_winner(b)]
    passes = [[time_ratio(a, b, model, device) for a, b in differing] for _ in range(_PASSES)]
    apart = 0
    for (a, b), *ratios in zip(differing, *passes, strict=True):
        if not 1 / _CLOSE <= (ratio := statistics.median(ratios)) <= _CLOSE:
            apart += 1
            print(f"{a.problem}: {format_winner(a)} takes {ratio:.2f}x as long as {format_winner(b)}")
    print(f"{len(pairs)} entries on {model}: {len(pairs) - len(differing)} have the same winner, ", end="")
    print(f"and {1 - apart / len(pairs):.1%} are within {_CLOSE - 1:.0%} of each other's speed")


if __name__ == "__main__":
    main()
