"""Say how far two tunings of this device's built-in ops agree, by timing each pair of winners that differ."""

import argparse
import statistics
from pathlib import Path

from foretune.autotune.benchmarks.compare import SharedMemory
from foretune.autotune.benchmarks.harness import Bench, Case
from foretune.kernels.backends import parse_device
from foretune.kernels.config import Config, parse_config
from foretune.kernels.configs.config_file import read_config_file

_PASSES, _ROUNDS, _CLOSE = 3, 21, 1.05


def time_ratio(bench: Bench, case: Case, winners: list[Config | None]) -> float:
    """The first winner's time over the second's. None is torch."""
    inputs = SharedMemory(bench.device, case).inputs(case)
    calls = {winner: (bench.call(case, winner) if winner else case.reference, inputs) for winner in winners}
    first, second = bench.time(calls).values()
    return first.over(second).median


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs=2, type=Path)
    parser.add_argument("--device")
    args = parser.parse_args()
    bench = Bench(parse_device(args.device), rounds=_ROUNDS)
    files = [read_config_file(folder / bench.model.file_name).entries for folder in args.folders]
    shared, same, apart = [problem for problem in files[0] if problem in files[1]], 0, 0
    for problem in shared:
        winners = [None if file[problem].use == "torch" else parse_config(file[problem].config) for file in files]
        if winners[0] == winners[1]:
            same += 1
            continue
        ratio = statistics.median(time_ratio(bench, Case.of(problem), winners) for _ in range(_PASSES))
        if not 1 / _CLOSE <= ratio <= _CLOSE:
            apart += 1
            print(f"{problem}: {winners[0] or 'torch'} takes {ratio:.2f}x as long as {winners[1] or 'torch'}")
    print(f"Of {len(shared)} entries, {same} have one winner, and {1 - apart / len(shared):.1%} are within 5%")
