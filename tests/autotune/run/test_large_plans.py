"""Planning and checking cost about the same for each problem, however many there are."""

from types import SimpleNamespace

import pytest

from foretune.autotune.review.check import Checker
from foretune.autotune.run.output_file import OutputFile, TuningRequest
from foretune.autotune.run.plan import group_workload
from foretune.autotune.selection import Selection
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.workload import add_to_workload
from foretune.kernels.problem import Problem
from support.sample_files import DEVICE
from support.work import calls_made


def spread(count, times=1, op="linear"):
    """Problems on a grid, no two of which are near each other."""
    side = round(count ** (1 / 3))
    sizes = [times * 3**power for power in range(side)]
    return [Problem(op, "float32", (m, k, n)) for m in sizes for k in sizes for n in sizes]


def checking(folder, count):
    checker = Checker()
    checker.check_file(save_entries(folder, DEVICE, [Entry(p, {}) for p in spread(count, op="theirs")]), in_folder=True)
    add_to_workload(folder / "w.json", dict.fromkeys(spread(count, 2, "theirs"), 1))
    return lambda: checker.check_coverage(folder / "w.json")


def grouping(folder, count):
    return lambda: group_workload(dict.fromkeys(spread(count), 1))


def planning(folder, count):
    save_entries(folder, DEVICE, [Entry(problem, {}) for problem in spread(count)])
    file = OutputFile(TuningRequest(folder, Selection(), spread(count, 2), missing=True, from_workload=True), DEVICE)
    tuner = SimpleNamespace(current=lambda entries: {entry.problem for entry in entries})
    return lambda: [file.task(problem) for problem in file.plan(tuner)[0]]


@pytest.mark.parametrize("job", [checking, grouping, planning])
def test_eight_times_the_problems_and_entries_cost_each_problem_little_more(job, tmp_path):
    few, many = (calls_made(job(tmp_path / str(count), count)) / count for count in (64, 512))
    assert many < 2.5 * few
