import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretune.autotune.cli.merge import unite
from foretune.kernels.configs.config_file import ConfigFile, read_config_file, render_config_file, save_entries
from foretune.kernels.configs.entry import Fault
from support.sample_files import CONFIG_SAMPLE, CURRENT, DEVICE, edited_copy, made_up_entry, seeded

notes = st.dictionaries(st.sampled_from("ab"), st.sampled_from([1, 1.0, True, "x"]))
times = st.sampled_from([None, 0.0, 1.0, 2.0])
entries = st.builds(
    made_up_entry,
    size=st.integers(1, 2),
    threads=st.sampled_from([0, 64, 128]),
    use=st.sampled_from(["kernel", "torch"]),
    time_us=times,
    torch_us=times,
    compiler=st.sampled_from(["", "triton 3.9", "triton 3.10"]),
    extra=notes,
)
files = st.builds(
    ConfigFile,
    st.just(Path("made-up.json")),
    st.just(DEVICE),
    st.lists(entries, max_size=3).map(lambda listed: {entry.problem: entry for entry in listed}),
    st.lists(st.sampled_from([Fault("", None, text, 1) for text in ("1", "null")]), max_size=2).map(tuple),
    notes,
    notes,
)


@seeded(80)
@given(st.lists(files, min_size=2, max_size=4), st.data())
def test_merge_is_the_same_in_any_order_and_drops_no_problem(given_files, data):
    united = unite(given_files)[0]
    assert render_config_file(unite(data.draw(st.permutations(given_files)))[0]) == render_config_file(united)
    assert united.entries.keys() == {problem for file in given_files for problem in file.entries}


@pytest.mark.parametrize(
    ("kept", "dropped"),
    [
        ({"time_us": 1}, {"time_us": 2}),
        ({"time_us": 9}, {}),
        ({"time_us": 9}, {"time_us": 1, "threads": 4096, "compiler": "triton 9"}),
        ({"time_us": 9, **CURRENT}, {"time_us": 1, **CURRENT, "kernel_hash": "older"}),
        ({"use": "torch", "time_us": 9, "torch_us": 1}, {"time_us": 2}),
        ({"compiler": "triton 3.10.0", "time_us": 9}, {"compiler": "triton 3.9.1", "time_us": 1}),
    ],
)
def test_conflict_goes_by_the_stated_rule(command, tmp_path, kept, dropped):
    winner, loser = made_up_entry(threads=64, **kept), made_up_entry(**dropped)
    paths = save_entries(tmp_path / "a", DEVICE, [loser]), save_entries(tmp_path / "b", DEVICE, [winner])
    result = json.loads(command("merge", *paths, "--out", tmp_path / "out", "--json").out)
    assert read_config_file(result["path"]).entries == {winner.problem: winner}
    assert result["conflicts"][0]["dropped"][0]["config"] == loser.config


def test_file_already_in_the_output_folder_takes_part(command, tmp_path):
    path = save_entries(tmp_path, DEVICE, [made_up_entry(1), made_up_entry(4096, extra={"note": "mine"})])
    status, out, _ = command("merge", CONFIG_SAMPLE, "--out", tmp_path)
    assert (status, out.splitlines()[-1]) == (0, f"{path}: 5 entries, 1 in conflict")
    contested = read_config_file(path).entries[made_up_entry(4096).problem]
    assert (contested.use, contested.extra) == ("torch", {"note": "mine"})


def test_merging_a_file_with_itself_resolves_duplicates_and_keeps_unreadable_lines(command, tmp_path):
    twin = '{"op": "gelu", "dtype": "bf16", "shape": [65536], "config": {}}'
    path = edited_copy(CONFIG_SAMPLE, tmp_path, "[\n", f"[{twin}, 17,\n")
    status, _, err = command("merge", path, "--out", tmp_path)
    file = read_config_file(path)
    assert (status, file.entries) == (0, read_config_file(CONFIG_SAMPLE).entries)
    assert [fault.text for fault in file.faults] == ["17"]
    assert "kept as it is" in err


def test_two_models_or_an_unreadable_file_are_refused_and_nothing_is_written(command, tmp_path):
    other = save_entries(tmp_path, replace(DEVICE, units=1), [made_up_entry()])
    broken = edited_copy(CONFIG_SAMPLE, tmp_path, "]\n}", "")
    for path, cause in [(other, "one model at a time"), (broken, "truncated")]:
        status, _, err = command("merge", CONFIG_SAMPLE, path, "--out", tmp_path / "out")
        assert status == 1
        assert cause in err
    assert not (tmp_path / "out").exists()
