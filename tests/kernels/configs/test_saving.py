import json
import tempfile
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretune.kernels.configs.config_file import check_can_save, read_config_file, save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.workload import add_to_workload, read_workload
from foretune.kernels.errors import FileError, UsageError
from foretune.kernels.problem import Problem
from support.sample_files import (
    CONFIG_SAMPLE,
    DEVICE,
    WORKLOAD_SAMPLE,
    edited_copy,
    json_values,
    knobs,
    made_up_entry,
    seeded,
    texts,
)

names = texts.filter(str.strip)
times = st.none() | st.floats(0, allow_infinity=False)
problems = st.builds(
    Problem,
    names,
    st.sampled_from(["float16", "int8", "int4,float16"]),
    st.lists(st.integers(0, 2**63 - 1), max_size=4).map(tuple),
)
entries = st.builds(
    Entry,
    problems,
    st.dictionaries(texts, knobs, max_size=3),
    st.sampled_from(["kernel", "torch"]),
    *(times, times, times, texts, texts),
    st.dictionaries(texts, json_values, max_size=2),
)


@seeded(40)
@given(st.lists(entries, min_size=1, max_size=4, unique_by=lambda entry: entry.problem), names)
def test_write_then_read_is_the_identity(saved, name):
    device = replace(DEVICE, name=name)
    with tempfile.TemporaryDirectory() as folder:
        file = read_config_file(save_entries(folder, device, saved))
    assert (file.device, file.faults) == (device, ())
    assert file.entries == {entry.problem: entry for entry in saved}


@seeded(30)
@given(st.dictionaries(problems, st.integers(0, 2**62), max_size=4))
def test_workload_write_then_read_is_the_identity(counts):
    with tempfile.TemporaryDirectory() as folder:
        add_to_workload(f"{folder}/workload.json", counts)
        assert read_workload(f"{folder}/workload.json") == counts


def test_saving_in_any_order_gives_the_bytes_of_the_frozen_samples(tmp_path):
    for entry in reversed(read_config_file(CONFIG_SAMPLE).entries.values()):
        save_entries(tmp_path, DEVICE, [replace(entry, config=dict(reversed(entry.config.items())))])
    add_to_workload(tmp_path / "workload.json", dict(reversed(read_workload(WORKLOAD_SAMPLE).items())))
    for sample in (CONFIG_SAMPLE, WORKLOAD_SAMPLE):
        assert (tmp_path / sample.name).read_text() == sample.read_text().replace('"format": 1', '"format": 2')


def test_saving_what_is_already_there_does_not_touch_the_file(tmp_path):
    path = edited_copy(CONFIG_SAMPLE, tmp_path, "{\n", "{\n\n\n")
    before = path.stat().st_ino, path.read_bytes()
    save_entries(tmp_path, DEVICE, read_config_file(path).entries.values())
    assert (path.stat().st_ino, path.read_bytes()) == before


@pytest.mark.parametrize(
    ("spelling", "stored"), [("fp16", "float16"), ("torch.long", "int64"), ("FP64", "float64"), ("Q4", "Q4")]
)
def test_dtype_is_stored_in_one_spelling(tmp_path, spelling, stored):
    path = save_entries(tmp_path, DEVICE, [made_up_entry(dtype=spelling)])
    assert json.loads(path.read_text())["entries"][0]["dtype"] == stored


def test_unknown_fields_survive_a_save_even_on_the_replaced_entry(tmp_path):
    document = json.loads(CONFIG_SAMPLE.read_text())
    for fields in (document, document["device"], *document["entries"]):
        fields["owner"] = {"team": ["sérving"]}
    (tmp_path / DEVICE.file_name).write_text(json.dumps(document, indent=2))
    after = json.loads(save_entries(tmp_path, DEVICE, [made_up_entry(4096, threads=32)]).read_text())
    replaced = after["entries"].pop(2)
    del document["entries"][2]
    assert after == document | {"format": 2}
    assert (replaced["config"]["threads"], replaced["owner"]) == (32, {"team": ["sérving"]})


BAD_LINES = [
    '{"op": "erf", "dtype": "half", "shape": [8], "config": {}, "time_us": NaN}',
    '{"op": "erf", "dtype": "half", "shape": "é  x"}',
    '{"op": "gelu", "dtype": "bf16", "shape": [65536], "config": {"threads": 1}}',
    "17",
]


def test_faulty_lines_are_written_back_until_their_problem_is_saved(tmp_path):
    path = edited_copy(CONFIG_SAMPLE, tmp_path, "\n  ]", f",{','.join(BAD_LINES)}]")
    in_force = read_config_file(path).entries
    save_entries(tmp_path, DEVICE, [made_up_entry(1)])
    file = read_config_file(path)
    assert sorted(fault.text for fault in file.faults) == sorted(BAD_LINES)
    assert file.entries == in_force | {made_up_entry(1).problem: made_up_entry(1)}
    save_entries(tmp_path, DEVICE, [made_up_entry(8, "erf"), made_up_entry(65536, "gelu", "bf16")])
    assert [fault.text for fault in read_config_file(path).faults] == [BAD_LINES[1], "17"]


def test_workload_keeps_unknown_fields_and_faulty_lines(tmp_path):
    path = tmp_path / "workload.json"
    known = {"op": "relu", "dtype": "float16", "shape": [8], "calls": 2, "layer": "mlp"}
    path.write_text(json.dumps({"format": 1, "model": "m", "problems": [{"op": 3}, known]}))
    add_to_workload(path, {Problem("relu", "half", (8,)): 5})
    expected = {"format": 2, "model": "m", "problems": [known | {"calls": 7}, {"op": 3}]}
    assert json.loads(path.read_text()) == expected


def test_recording_may_start_from_a_file_of_no_bytes(tmp_path):
    path = tmp_path / "workload.json"
    path.touch()
    add_to_workload(path, {made_up_entry().problem: 3})
    assert read_workload(path) == {made_up_entry().problem: 3}


def test_recording_to_a_config_file_is_refused(tmp_path):
    with pytest.raises(FileError, match="not a workload file"):
        add_to_workload(edited_copy(CONFIG_SAMPLE, tmp_path), {made_up_entry().problem: 1})


def test_file_of_another_device_is_refused_up_front(tmp_path):
    edited_copy(CONFIG_SAMPLE, tmp_path, '"units": 100', '"units": 50')
    with pytest.raises(FileError, match=r"is for .*50 units.*, not .*100 units"):
        check_can_save(tmp_path, DEVICE)


def test_checking_up_front_leaves_no_file(tmp_path):
    assert check_can_save(tmp_path / "new", DEVICE) == tmp_path / "new" / DEVICE.file_name
    assert list((tmp_path / "new").iterdir()) == []


@pytest.mark.parametrize(
    "fields",
    [
        {"time_us": float("nan")},
        {"use": "both"},
        {"config": {"x": [1]}},
        {"config": {"x": float("inf")}},
        {"config": {"x": 10**200}},
        {"extra": {"x": object()}},
        {"extra": {"x": json.loads("[" * 40 + "]" * 40)}},
    ],
)
def test_entry_that_could_not_be_read_back_is_refused(tmp_path, fields):
    with pytest.raises(UsageError, match="can't be saved"):
        save_entries(tmp_path, DEVICE, [replace(made_up_entry(), **fields)])
    assert list(tmp_path.iterdir()) == []
