import json
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretune.kernels.configs.config_file import read_config_file, save_entries
from foretune.kernels.configs.document import MAX_ITEMS
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.text import MAX_BYTES
from foretune.kernels.configs.workload import add_to_workload, read_workload
from foretune.kernels.errors import FileError, ForetuneWarning
from foretune.kernels.problem import Problem
from support.programs import run_after_torch
from support.sample_files import CONFIG_SAMPLE, DEVICE, WORKLOAD_SAMPLE, edited_copy, json_values, seeded

GELU = Problem("gelu", "bfloat16", (65536,))


def read(path):
    if path.name == WORKLOAD_SAMPLE.name:
        return read_workload(path)
    file = read_config_file(path)
    return file.device, file.entries, file.faults


def save_nothing(path):
    if path.name == WORKLOAD_SAMPLE.name:
        add_to_workload(path, {})
    else:
        save_entries(path.parent, DEVICE, [])


@pytest.fixture(params=[CONFIG_SAMPLE, WORKLOAD_SAMPLE], ids=["config", "workload"])
def sample(request):
    return request.param


def test_frozen_config_sample_reads_as_it_always_has():
    device, entries, faults = read(CONFIG_SAMPLE)
    config = {"strategy": "explicit_parallel", "threads": 128, "elements_per_thread": 4}
    assert (device, faults) == (DEVICE, ())
    assert entries[GELU] == Entry(GELU, config, "kernel", 2.5, 4.0, 5.0, "0123456789abcdef", "triton 0.0.0")
    assert entries[Problem("relu", "float16", (4096,))].use == "torch"
    assert entries[Problem("my_kernel", "int8", ())].config == {"BLOCK": 64, "EVEN": True, "num_warps": 4}
    assert [entry.line for entry in entries.values()] == [5, 6, 7, 8]


def test_frozen_workload_sample_reads_as_it_always_has():
    assert read_workload(WORKLOAD_SAMPLE) == {
        GELU: 12,
        Problem("linear", "float32", (128, 768, 3072)): 6,
        Problem("relu", "float16", (4194304,)): 24,
    }


HARMLESS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "tabs and sorted keys": lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
    "minified": lambda text: json.dumps(json.loads(text), separators=(",", ":")).encode(),
    "dtypes": lambda text: text.replace("bfloat16", "BF16").replace("float16", "torch.half").encode(),
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_file_saved_another_way_reads_the_same_and_is_left_alone(tmp_path, sample, change):
    path = tmp_path / sample.name
    path.write_bytes(change(sample.read_text()))
    assert read(path) == read(sample)
    save_nothing(path)
    assert path.read_bytes() == change(sample.read_text())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('  "format"', '<<<<<<< HEAD\n  "format"', "line 2: a merge conflict"),
        ("}\n  ]", "},\n  ]", r"line [68]: a trailing comma"),
        ('  "format"', '  // ours\n  "format"', "line 2: a comment"),
        ('"format": 1', '"format": 3', "line 2: format 3 is newer .* upgrade Foretune"),
        ('"format": 1', '"format": true', 'line 2: "format" must be the number 2, not true'),
        ('"format": 1,', "", 'has no "format"'),
        ('"format": 1,', '"format": 1, "format": 1,', 'line 2: duplicate key "format"'),
        ('"format": 1,', '"format": 1,\n"x": NaN,', "line 3: NaN is not a finite number"),
        ('"format": 1,', '"format": 1', "line 3: this is not JSON: expecting ',' delimiter"),
        ("]\n}", "]\n}{}", "more text follows"),
        ("{", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        pytest.param("1,", '1,\n"x": ' + "[" * 10**6, "line 3: nesting is deeper than the limit", id="deep"),
        pytest.param("[\n", "[" + "0," * MAX_ITEMS, "more entries than the limit", id="long"),
    ],
)
def test_unreadable_file_is_named_with_line_and_cause_and_never_overwritten(tmp_path, sample, old, new, message):
    path = edited_copy(sample, tmp_path, old, new)
    before = path.read_bytes()
    for action in (read, save_nothing):
        with pytest.raises(FileError, match=message) as caught:
            action(path)
        assert str(caught.value).startswith(str(path))
    assert path.read_bytes() == before


def test_every_cut_is_reported_as_truncation(tmp_path, sample):
    data = sample.read_bytes().rstrip()
    path = tmp_path / sample.name
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(FileError, match=r"line \d: the file is truncated"):
            read(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (b"\0" * 4096, "is empty"),
        (b"[]", "must be a JSON object"),
        (b'{"format": 1}', "has no list of"),
        (b'{"format": 3, "entries": {}}', "newer"),
        (b'{\n"caf\xe9": 1}', "line 2: this is not valid UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_of_something_else_is_refused(tmp_path, sample, data, message):
    path = tmp_path / sample.name
    path.write_bytes(data)
    with pytest.raises(FileError, match=message):
        read(path)


def test_missing_oversized_or_folder_path_is_a_file_error(tmp_path, sample):
    path = tmp_path / sample.name
    with pytest.raises(FileError, match="No such file"):
        read(path)
    with pytest.raises(FileError, match="can't be read"):
        read(tmp_path)
    with path.open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(FileError, match="larger than the limit of 32 MiB"):
        read(path)


def test_brackets_inside_strings_are_not_nesting(tmp_path):
    note = '\\"[{\\' * 100
    path = edited_copy(CONFIG_SAMPLE, tmp_path, "1,", f'1, "a": {json.dumps(note)}, "b": "{"[" * 100}",')
    assert read_config_file(path).extra["a"] == note


@pytest.mark.parametrize(
    ("old", "new", "cause", "problem"),
    [
        ("2.5", "NaN", "NaN is not a finite number", GELU),
        ("2.5", "1e999", "1e999 is not a finite number", GELU),
        pytest.param("2.5", "9" * 10**5, "a number has more than 100 digits", GELU, id="digits"),
        ("2.5", "-1", '"time_us" must be a number of 0 or more, not -1', GELU),
        ("2.5", '"2.5"', '"time_us" must be a number of 0 or more, not "2.5"', GELU),
        ('"kernel"', '"\\u001b[2J"', '"use" must be "kernel" or "torch", not "\\u001b[2J"', GELU),
        ('"config"', '"confg"', '"config" is missing; did you mean it by "confg"?', GELU),
        ("128", '128, "threads": 64', 'duplicate key "threads"; keep one', GELU),
        ('"gelu"', '"gelu", "op": "relu"', 'duplicate key "op"; keep one', None),
        ("[65536]", "[-1]", '"shape" must be a list of whole numbers of 0 or more, not [-1]', None),
        ("[65536]", "[true]", '"shape" must be a list of whole numbers of 0 or more, not [true]', None),
    ],
)
def test_bad_entry_does_not_take_the_others_with_it(tmp_path, old, new, cause, problem):
    path = edited_copy(CONFIG_SAMPLE, tmp_path, old, new)
    _, entries, [fault] = read(path)
    assert (str(fault), fault.problem) == (f"{path}, line 5: {cause}", problem)
    assert entries == {key: entry for key, entry in read(CONFIG_SAMPLE)[1].items() if key != GELU}


def test_first_of_two_entries_for_one_problem_is_in_force(tmp_path):
    path = edited_copy(CONFIG_SAMPLE, tmp_path, '"float16", "shape": [4194304]', '"half", "shape": [4096]')
    _, entries, [fault] = read(path)
    assert entries[fault.problem].use == "torch"
    assert 'line 8: duplicate entry for "relu float16 4096"; the one on line 7 is used' in fault.message


def test_bad_workload_entry_is_skipped_with_a_warning(tmp_path):
    with pytest.warns(ForetuneWarning, match='line 4: "calls" must be a whole number'):
        counts = read_workload(edited_copy(WORKLOAD_SAMPLE, tmp_path, ": 12", ": -12"))
    assert sorted(counts.values()) == [6, 24]


def test_workload_sums_repeats_and_counts_one_call_where_none_is_given(tmp_path):
    repeat = '[{"op": "gelu", "dtype": "bf16", "shape": [65536]},'
    assert read_workload(edited_copy(WORKLOAD_SAMPLE, tmp_path, "[", repeat))[GELU] == 13


def gives_a_result_or_our_error(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ForetuneWarning)
        try:
            read(path)
            save_nothing(path)
        except FileError as error:
            return str(error).isprintable() and str(error).startswith(str(path))
    return True


SPLICES = st.binary(max_size=4) | st.sampled_from([b"NaN", b"null", b"[]", b"{}", b'"', b",", b"\\ud800"])


@seeded(150)
@given(st.sampled_from([CONFIG_SAMPLE, WORKLOAD_SAMPLE]), st.data())
def test_mutated_bytes_give_a_result_or_our_own_error(tmp_path_factory, original, data):
    content = bytearray(original.read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        content[start : start + data.draw(st.integers(0, 8))] = data.draw(SPLICES)
    path = tmp_path_factory.getbasetemp() / original.name
    path.write_bytes(content)
    assert gives_a_result_or_our_error(path)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@seeded(150)
@given(st.sampled_from([CONFIG_SAMPLE, WORKLOAD_SAMPLE]), json_values, st.data())
def test_any_value_in_any_place_gives_a_result_or_our_own_error(tmp_path_factory, original, value, data):
    document = json.loads(original.read_text())
    node, key = data.draw(st.sampled_from(list(places(document))))
    node[key] = value
    path = tmp_path_factory.getbasetemp() / original.name
    path.write_text(json.dumps(document))
    assert gives_a_result_or_our_error(path)


def test_dtype_that_names_a_lazy_submodule_of_torch_imports_nothing(tmp_path):
    path = edited_copy(CONFIG_SAMPLE, tmp_path, "bfloat16", "onnx")
    program = (
        "import sys; from foretune.kernels.configs.config_file import read_config_file as read;"
        f"before = set(sys.modules); read({str(path)!r}); print(set(sys.modules) - before)"
    )
    assert run_after_torch(program) == "set()"
