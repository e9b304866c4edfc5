import json
import re
import sys
from dataclasses import replace

import pytest

from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.ops import get_op
from foretune.kernels.problem import Problem
from support.sample_files import CONFIG_SAMPLE, DEVICE, made_up_entry


def test_page_has_speed_ups_winners_and_coverage(command):
    status, out, _ = command("report", CONFIG_SAMPLE.parent)
    shapes = len(get_op("relu").default_shapes)
    assert status == 0
    for line in [
        "- Entries: 4, of which 1 send calls to torch",
        "- Our kernels over torch, in the 3 with both times: 0.67x to 2.00x, geometric mean 1.26x",
        "| relu | float16 | torch (1), register_copy (1) |",
        f"| relu | 2 | 2 of {shapes} | 0 of {shapes} | 0 of {shapes} |",
        "| relu | float16 | 4194304 | register_copy 256x8 | 8 | 12 | 1.50x | 1.25x |",
        "| my_kernel | int8 | () | BLOCK=64 EVEN=True num_warps=4 | - | - | - | - |",
    ]:
        assert line in out.splitlines()
    assert re.search("Ops with no entry: .*silu", out)


def test_call_that_goes_to_torch_is_not_counted_as_our_speed_up(command):
    entries = json.loads(command("report", CONFIG_SAMPLE, "--json").out)["devices"][0]["entries"]
    assert [entry["speed_up"] for entry in entries if entry["winner"] == "torch"] == [2 / 3]


def test_earlier_folder_wins_where_two_have_one_problem(command, tmp_path):
    save_entries(tmp_path, DEVICE, [made_up_entry(4096, time_us=1, torch_us=7)])
    [device] = json.loads(command("report", tmp_path, CONFIG_SAMPLE, "--json").out)["devices"]
    assert [entry["speed_up"] for entry in device["entries"]] == [2, None, 7, 1.5]


def test_odd_names_and_figures_are_charted_inside_the_folder_as_plain_text(command, tmp_path):
    pytest.importorskip("matplotlib")
    name = "../<b>$\\frac{$ \x1b[2J 表"
    odd = [
        made_up_entry(8, name, name, strategy=name, time_us=1, torch_us=2, compiler=name),
        made_up_entry(8, use="torch", time_us=2, torch_us=1),
        made_up_entry(0, time_us=1, torch_us=1),
        made_up_entry(9, time_us=1e-300, torch_us=1e300),
        Entry(Problem("huge", "half", (2**62,) * 40), {}, time_us=1, torch_us=1),
    ]
    path = save_entries(tmp_path / "in", replace(DEVICE, name=name), odd)
    status, out, _ = command("report", path, "--out", tmp_path / "out")
    [page] = (tmp_path / "out").glob("*.md")
    text = page.read_text("utf-8")
    assert (status, out) == (0, f"{page}\n")
    assert "<b>" not in text
    assert "\x1b" not in text
    pictures = re.findall(r"!\[.*\]\((.*)\)", text)
    assert [(page.parent / picture).read_bytes()[:4] for picture in pictures] == [b"\x89PNG"] * 2


def test_without_matplotlib_the_page_is_still_written(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, _, err = command("report", CONFIG_SAMPLE, "--out", tmp_path)
    [page] = tmp_path.iterdir()
    assert status == 0
    assert "pip install matplotlib" in err
    assert page.read_text() == command("report", CONFIG_SAMPLE).out


def test_nothing_to_report_or_nowhere_to_write_is_one_error(command, tmp_path):
    assert command("report", tmp_path).status == 2
    status, _, err = command("report", CONFIG_SAMPLE, "--out", CONFIG_SAMPLE)
    assert status == 1
    assert "can't be written" in err


@pytest.mark.parametrize("sizes", [(4096,), (2000, 8000)])
def test_narrow_range_of_sizes_has_labels_on_both_sides(sizes):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    from foretune.autotune.review.charts import _draw_panel

    _draw_panel(axes := figure.subplots(), "relu", {"float16": [(size, 1.5, False) for size in sizes]})
    left, right = axes.get_xlim()
    assert [tick for tick in axes.get_xticks() if left <= tick <= right] == [1000, 10_000]
