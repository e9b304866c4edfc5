import runpy
import sys

import torch

from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.measure.timing import Timing
from foretune.kernels.config import Config
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.problem import Problem


def test_winners_that_differ_count_as_apart_only_if_their_times_do(tmp_path, monkeypatch, capsys):
    prices = {"direct": 10.0, "explicit_parallel": 10.2, "register_copy": 20.0}
    for name, winners in (("first", ["direct"] * 3), ("second", prices)):
        entries = [Entry(Problem("relu", "float32", (64 + n,)), Config(w, 1).as_dict()) for n, w in enumerate(winners)]
        save_entries(tmp_path / name, Bench(torch.device("cpu")).model, entries)
    monkeypatch.setattr(Bench, "time", lambda self, calls: {c: Timing((prices[c.strategy],)) for c in calls})
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "first"), str(tmp_path / "second"), "--device=cpu"])
    runpy.run_module("compare_tunings", run_name="__main__")
    apart, total = capsys.readouterr().out.splitlines()
    assert apart.startswith("relu float32 66: ")
    assert "0.50x" in apart
    assert total == "Of 3 entries, 1 have one winner, and 66.7% are within 5%"
