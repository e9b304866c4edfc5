"""Naming sizes and flags on the command line, in the way that `show` prints them."""

import json
import re

import pytest

from foretune.autotune.cli import main
from foretune.autotune.selection import Selection
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.problem import Kind, Problem

SCAN = Kind.of("lib.ops.scan", "float16", {"MODE": "a, b:c", "state": "float32"}).with_sizes(
    {"H": 2, "B": 3}, {"T": 128}
)


@pytest.fixture
def show(config_dir, capsys):
    save_entries(config_dir, host_model(), [Entry(SCAN, {"num_warps": 4}, kernel_hash="abc")])

    def run(*words, status=0):
        assert main(["show", "--device", "cpu", *words]) == status
        return capsys.readouterr()[bool(status)]

    return run


def test_cells_of_the_table_name_their_entry(show):
    [row] = [line for line in show().splitlines() if line.startswith(SCAN.op)]
    op, dtype, shape = re.split("  +", row)[:3]
    assert shape == "H=2 B=3 T<=128"
    [choice] = json.loads(show("--op", op, "--dtype", dtype, "--shape", shape, "--json"))["choices"]
    assert (choice["source"], choice["config"]) == ("exact", {"num_warps": 4})
    assert choice["shape"] == {"H": 2, "B": 3, "T": 128}
    assert len(json.loads(show("--shape", shape, "--json"))["entries"]) == 1


@pytest.mark.parametrize("shape", ["2x3x128", "T=128,B=3,H=2", "H = 2, B = 3, T = 100", "2x3x65"])
def test_sizes_go_by_name_or_position_and_unkeyed_ones_are_rounded_up(show, shape):
    assert "source: exact" in show("--op", "lib.*", "--shape", shape)


@pytest.mark.parametrize(
    ("op", "shape", "cause"),
    [
        ("scan", "H=2,B=3", 'such as "H=2 B=3 T<=128"'),
        ("linear", "m=1,k=2,N=3", "the sizes of linear are m, k, n"),
        ("linear", "m=1,m=2,n=3", "name each size once"),
        ("linear", "m=1,2,3", "name each size once"),
        ("linear", "m=1xk=2xn=3", "malformed"),
    ],
)
def test_wrong_names_are_refused_with_the_right_ones(show, op, shape, cause):
    assert cause in show("--op", op, "--shape", shape, status=2)


def test_named_range_reaches_only_the_ops_that_have_those_sizes():
    selection = Selection.parse(["all"], ["bf16"], ["n=8,m=1..4,k=16"])
    assert (Kind("linear", "bfloat16"), SizeRange((1, 16, 8), (4, 16, 8))) in selection.stored_ranges()
    assert {problem.shape for problem in selection.problems()} == {(1, 16, 8), (4, 16, 8)}
    assert not any(problem.op == "sum" for problem in selection.problems())
    assert [selection.admits(Problem("linear", "bfloat16", (m, 16, 8))) for m in (3, 5)] == [True, False]


def test_misspelt_dtype_is_refused_also_as_a_filter(show):
    assert 'did you mean "float32"' in show("--dtype", "flaot32", status=2)
