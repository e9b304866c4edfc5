import json
from types import SimpleNamespace

import pytest

from foretune.autotune.benchmarks.suites import dispatch
from foretune.autotune.cli import main
from foretune.kernels.factory import call_site


def test_dispatch_counts_the_planning_of_each_changing_shape_beside_torchs_calls(timer, capsys, monkeypatch):
    clock, make_plan = [0], call_site.make_plan

    def spend(ns):
        clock[0] += ns
        return clock[0]

    monkeypatch.setattr(dispatch, "time", SimpleNamespace(perf_counter_ns=lambda: spend(1000)))
    monkeypatch.setattr(call_site, "make_plan", lambda *call: spend(8000) and make_plan(*call))
    for name, value in {"_ROWS": (1, 2), "_COLUMNS": (16, 32, 48), "_CALLS": 24, "_CALLS_PER_TURN": 5}.items():
        monkeypatch.setattr(dispatch, name, value)
    monkeypatch.setattr(dispatch, "_PLAN", {"relu": [(4096,)]})
    assert main(["bench", "dispatch", "--json", "--no-compile"]) == 0
    result = json.loads(capsys.readouterr().out)
    rows = [row for row in result["rows"] if row["shape"] == "changing"]
    found = {row["op"]: (row["time_ns"], row["torch_ns"], row["slowest_us"]) for row in rows}
    assert found == dict.fromkeys(["relu", "bias_add", "sum", "linear"], (3000, 1000, 9))
    summary = [finding["value"] for finding in result["summary"] if "changing shapes" in finding["name"]]
    assert summary == pytest.approx([3, 9e-6])
