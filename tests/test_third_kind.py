"""A kind of kernel that Foretune has never heard of needs only a `KernelSpec`."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest
import torch

import foretune
from foretune.autotune.cli import main
from foretune.kernels.ops import registry
from support.tuning import saved


@pytest.fixture
def row_sums(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    return registry.register(importlib.import_module("support.third_kind").RowSums())


@pytest.mark.parametrize(
    ("how", "rows", "negate"),
    [
        (["--import", "support.third_kind", "--op", "row_sums", "--shape", "200", "--device", "cpu"], 200, False),
        (["--", sys.executable, "-m", "support.third_kind"], 300, True),
    ],
    ids=["from the command line", "inside a program"],
)
def test_it_is_tuned_saved_served_shown_checked_and_warmed(how, rows, negate, row_sums, config_dir, capfd):
    def command(*words):
        return main(list(words)), "".join(capfd.readouterr())

    status, said = command("tune", *how)
    assert (status, "rejected (wrong)" in said) == (0, True), said
    [entry] = saved(config_dir)
    assert str(entry.problem) == f"row_sums float32 negate={negate} rows={rows}"

    with foretune.mode("strict"):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(row_sums(x, negate), x.sum(1) * (-1 if negate else 1))
        assert row_sums.chunks[-1] == entry.config["chunk"]
        with pytest.raises(foretune.NotTunedError, match="rows=201"):
            row_sums(torch.ones(201, 8), negate)

    [shown] = json.loads(command("show", "--op", "row_sums", "--device", "cpu", "--json")[1])["entries"]
    assert (shown["shape"], shown["flags"], shown["state"]) == ({"rows": rows}, {"negate": negate}, "current")
    assert command("check", str(config_dir))[0] == 0
    assert foretune.warmup("cpu", ops="row_sums") == 1
    assert row_sums.prepared == [(f"rows={rows}", entry.config["chunk"])]

    row_sums.version = "second"
    status, said = command("check", str(config_dir))
    assert (status, "the kernel's code is not the one that was tuned" in said) == (1, True)
