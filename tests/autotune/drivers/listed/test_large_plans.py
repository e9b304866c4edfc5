"""Planning and checking cost about the same for each problem, however many there are."""

from types import SimpleNamespace

import pytest

from foretune.autotune.drivers.listed.agenda import Agenda
from foretune.autotune.drivers.listed.plan import TuningRequest
from foretune.autotune.review.check import Checker
from foretune.autotune.session.workload import group_workload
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
    calls = dict.fromkeys(spread(count, 2), 1)
    request = TuningRequest(out=str(folder), run="planning", missing=True, problems=list(calls), calls=calls)
    tuner = SimpleNamespace(model=DEVICE, current=lambda entries: {entry.problem for entry in entries})

    def take_every_task():
        assert len(list(iter(Agenda(request, tuner).take, None))) == len(calls)

    return take_every_task


@pytest.mark.parametrize("job", [checking, grouping, planning])
def test_eight_times_the_problems_and_entries_cost_each_problem_little_more(job, tmp_path):
    few, many = (calls_made(job(tmp_path / str(count), count)) / count for count in (64, 512))
    assert many < 2.5 * few
