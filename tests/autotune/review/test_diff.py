import json
from dataclasses import replace

import pytest

from foretune.kernels.configs.config_file import save_entries
from support.sample_files import CONFIG_SAMPLE, DEVICE, WORKLOAD_SAMPLE, edited_copy, made_up_entry


@pytest.fixture
def versions(tmp_path):
    def save(old, new):
        return save_entries(tmp_path / "old", DEVICE, old), save_entries(tmp_path / "new", DEVICE, new)

    return save


@pytest.fixture
def every_change(versions):
    old = [made_up_entry(size, time_us=10, torch_us=20) for size in range(6)]
    new = [
        old[0],
        made_up_entry(2, threads=64, time_us=5),
        replace(old[3], time_us=11),
        replace(old[4], use="torch", torch_us=8),
        replace(old[5], compiler="triton 9"),
        made_up_entry(6),
    ]
    return versions(old, new)


def test_each_kind_of_change_is_told_apart(command, every_change):
    status, out, _ = command("diff", *every_change, "--json")
    [device] = json.loads(out)["devices"]
    assert status == 0
    assert [(*change["shape"], change["change"], change["percent_slower"]) for change in device["changes"]] == [
        (1, "removed", None),
        (2, "winner", -50),
        (3, "time", 10),
        (4, "winner", -20),
        (5, "other", 0),
        (6, "added", None),
    ]


def test_text_and_markdown_show_both_winners_and_times(command, every_change):
    row = ["relu", "float16", "2", "winner", "direct 128x1", "direct 64x1", "10", "5", "-50.0%"]
    text = command("diff", *every_change).out
    assert "1 added, 1 removed, 2 with a new winner, 1 with a new time, 1 changed in other" in text
    assert " ".join(row) in " ".join(text.split())
    assert f"| {' | '.join(row)} |\n" in command("diff", *every_change, "--markdown").out


@pytest.mark.parametrize(("limit", "status"), [("0", 1), ("9.9%", 1), ("10", 0)])
def test_fail_slower_fails_only_above_the_limit(command, every_change, limit, status):
    outcome = command("diff", *every_change, "--fail-slower", limit)
    assert outcome.status == status
    assert ("relu float16 3 on Fictional GPU" in outcome.err) == bool(status)


@pytest.mark.parametrize("limit", ["nan", "inf", "-1", "five", ""])
def test_limit_that_is_no_percentage_is_a_wrong_call(command, limit):
    assert command("diff", CONFIG_SAMPLE, CONFIG_SAMPLE, f"--fail-slower={limit}").status == 2


def test_unreadable_new_entry_does_not_slip_past_fail_slower(command, tmp_path):
    status, _, err = command(
        "diff", CONFIG_SAMPLE, edited_copy(CONFIG_SAMPLE, tmp_path, "2.5", "NaN"), "--fail-slower=5"
    )
    assert status == 1
    assert "line 5: NaN" in err


def test_time_of_zero_gives_no_percentage(command, versions):
    paths = versions([made_up_entry(time_us=0)], [made_up_entry(time_us=1)])
    assert json.loads(command("diff", *paths, "--json").out)["devices"][0]["changes"][0]["percent_slower"] is None


def test_respelled_file_has_no_changes(command, tmp_path):
    out = command("diff", CONFIG_SAMPLE, edited_copy(CONFIG_SAMPLE, tmp_path, "bfloat16", "bf16")).out
    assert out == f"{DEVICE}: no changes\n"


def test_folders_are_compared_device_by_device(command, tmp_path, versions):
    versions([made_up_entry()], [made_up_entry()])
    save_entries(tmp_path / "new", replace(DEVICE, name="Newcomer"), [made_up_entry()])
    edited_copy(WORKLOAD_SAMPLE, tmp_path / "new")
    lines = command("diff", tmp_path / "old", tmp_path / "new").out.splitlines()
    assert lines[:2] == [f"{DEVICE}: no changes", "Newcomer (sm_90, 100 units): 1 added"]


def test_paths_that_cannot_be_compared_are_refused(command, tmp_path):
    other = save_entries(tmp_path, replace(DEVICE, units=1), [made_up_entry()])
    broken = edited_copy(CONFIG_SAMPLE, tmp_path, "]\n}", "")
    for path, status, cause in [
        (other, 2, "two device models"),
        (tmp_path, 2, "two files or two folders"),
        (tmp_path / "absent", 2, "No such file"),
        (broken, 1, "truncated"),
    ]:
        outcome = command("diff", CONFIG_SAMPLE, path)
        assert (outcome.status, outcome.out) == (status, "")
        assert cause in outcome.err
