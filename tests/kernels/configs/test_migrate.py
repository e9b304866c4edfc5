"""Format 1 files, the frozen ones of the last release among them, open whole."""

import json
import os
import runpy
import warnings
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

import foretune
from foretune.autotune.cli import main
from foretune.kernels.backends import backend_named
from foretune.kernels.configs.config_file import read_config_file, save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.validity import state_of
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.problem import Kind, Problem

TESTS = Path(__file__).parents[2]
CPU, GPU = (TESTS / "samples" / "release-0.2.0" / name for name in ("cpu.json", "gpu.json"))
SOFTMAX = Problem("softmax", "float32", (6, 8))
CONFIG = foretune.Config("register_copy", 1, 32).as_dict()


def host():
    return backend_named("cpu").identify(torch.device("cpu"))


def write(folder, model, *entries, **lists):
    path = folder / model.file_name
    path.write_text(json.dumps({"format": 1, "device": asdict(model), "entries": entries, **lists}))
    return path


def line(op, dtype="float32", shape=(6, 8), **fields):
    return {"op": op, "dtype": dtype, "shape": shape, "config": CONFIG, **fields}


@pytest.mark.parametrize("sample", [CPU, GPU], ids=["cpu", "gpu"])
def test_released_file_is_rewritten_only_by_a_save_and_then_holds_all_that_it_held(sample, tmp_path):
    old, document = read_config_file(sample), json.loads(sample.read_text())
    path = tmp_path / old.device.file_name
    path.write_bytes(sample.read_bytes())
    for command in ("check", "report"):
        main([command, str(path)])
    save_entries(tmp_path, old.device, [])
    assert path.read_bytes() == sample.read_bytes()

    save_entries(tmp_path, old.device, [added := Entry(Problem("mish", "float32", (8,)), CONFIG)])
    new, saved = read_config_file(path), json.loads(path.read_text())
    assert (saved["format"], new.faults, new.entries) == (2, (), old.entries | {added.problem: added})
    assert not [each for each in saved["entries"] + saved["size_rules"] if ":" in each["dtype"]]

    def findings(lines):
        return sorted(
            str({k: v for k, v in x.items() if k not in ("dtype", "dtypes", "flags", "shape", "key")}) for x in lines
        )

    assert findings(x for x in saved["entries"] if x["op"] != "mish") == findings(document["entries"])
    for kept in (lambda rule: rule["configs"], lambda rule: sorted(map(str, rule["times"].values()))):
        assert list(map(kept, saved["size_rules"])) == list(map(kept, document["size_rules"]))


def test_flags_and_sizes_get_their_names():
    first, _, scale, _ = read_config_file(GPU).entries
    assert (
        str(first)
        == "sample_kernels.copy_rows float32 index=int32 NEGATE=True bias=None size1=2 A<=64 T<=32 numel<=64 grid<=1"
    )
    assert str(scale) == "scale float32 WAY='a b' 100"
    assert first.shape in read_config_file(GPU).rules[first.kind].times


def test_released_entries_of_our_ops_are_still_current():
    file = read_config_file(CPU)
    compiler = backend_named("cpu").compiler()
    states = {(p.op, *state_of(replace(entry, compiler=compiler), file.device)) for p, entry in file.entries.items()}
    gone = 'op "silu_and_mul_backward_gate" is not defined; "silu_and_mul_backward" does its work, '
    gone += "so tune that and delete these lines"
    assert states == {
        ("relu", "current", ""),
        ("rms_norm", "current", ""),
        ("silu_and_mul_backward_gate", "foreign", gone),
    }


@pytest.mark.triton
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_released_entries_of_triton_kernels_serve_in_strict_mode(is_saved_again, config_dir):
    pytest.importorskip("triton")
    from support import user_kernels
    from support.recording_driver import H100

    document = json.loads(GPU.read_text())
    path = write(config_dir, H100, *document["entries"], size_rules=document["size_rules"])
    if is_saved_again:
        save_entries(config_dir, H100, [Entry(Problem("mish", "float32", (8,)), CONFIG)])
        path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    with user_kernels.patched(), foretune.mode("strict"):
        program = runpy.run_path(os.fspath(TESTS / "programs" / "sample_kernels.py"), run_name="sample_kernels")
        assert program["launch_all"]() == [64, 64, 64]


def test_users_own_field_is_kept_though_its_name_now_has_a_meaning(tmp_path):
    [entry] = read_config_file(write(tmp_path, host(), line("softmax", flags="by hand", key=7))).entries.values()
    assert (entry.problem, entry.extra) == (SOFTMAX, {"my_flags": "by hand", "my_key": 7})


@pytest.mark.parametrize("sample", [CPU, GPU], ids=["cpu", "gpu"])
def test_new_lines_keep_their_meaning_where_a_merge_kept_the_old_header(sample, tmp_path):
    old = read_config_file(sample)
    (tmp_path / old.device.file_name).write_bytes(sample.read_bytes())
    path = save_entries(tmp_path, old.device, [Entry(Kind.parse("k", "float32:F=1").at((8,)), {"B": 1})])
    new = read_config_file(path)
    path.write_text(path.read_text().replace('"format": 2', '"format": 1'))
    assert (new.format, read_config_file(path)) == (2, new)


def test_configs_that_a_rule_called_unsafe_become_rejections(tmp_path):
    rule = {"op": "k", "dtype": "float32:F=1", "kernel_hash": "h", "configs": [{"B": 1}], "times": {"4": [1.0]}}
    file = read_config_file(write(tmp_path, host(), size_rules=[rule | {"unsafe": {"8": [{"B": 2}]}}]))
    [found] = file.rejections
    assert (found.problem, found.config, found.kernel_hash) == (Kind.parse("k", "float32:F=1").at((8,)), {"B": 2}, "h")


def test_faulty_line_is_kept_as_it_was_and_reads_once_mended(tmp_path):
    path = write(tmp_path, host(), line("k", "float32:F=True:+numel+grid", (3, 8, 1), time_us=-1))
    save_entries(tmp_path, host(), [Entry(SOFTMAX, CONFIG)])
    path.write_text(path.read_text().replace('"time_us": -1', '"time_us": 1'))
    assert "k float32 F=True size1=3 numel<=8 grid<=1" in map(str, read_config_file(path).entries)


def test_line_with_the_prefix_is_the_built_ins_and_one_in_its_way_is_the_users(config_dir):
    path = write(config_dir, host(), line("softmax", config={"BLOCK": 8}), line("foretune.softmax"))
    with foretune.mode("strict"):
        assert foretune.get_kernel("softmax", "float32", (6, 8), "cpu").config.as_dict() == CONFIG
    assert read_config_file(path).entries[replace(SOFTMAX, op="my_softmax")].config == {"BLOCK": 8}


def test_saving_the_built_in_keeps_the_lines_of_a_users_op_of_that_name(tmp_path):
    rule = {"op": "softmax", "dtype": "float32", "kernel_hash": "users", "configs": [CONFIG], "times": {"6x8": [1.0]}}
    path = write(tmp_path, host(), line("softmax", time_us=7.0, kernel_hash="users"), size_rules=[rule])
    with pytest.warns(foretune.ForetuneWarning, match='kept as "my_softmax"'):
        save_entries(tmp_path, host(), [Entry(SOFTMAX, CONFIG, kernel_hash="ours")])
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # In format 2 the name can only be the built-in's.
        save_entries(tmp_path, host(), [Entry(SOFTMAX, CONFIG, kernel_hash="newer")])
    file = read_config_file(path)
    assert {p.op: entry.kernel_hash for p, entry in file.entries.items()} == {"softmax": "newer", "my_softmax": "users"}
    assert list(file.rules) == [Kind("my_softmax", "float32")]


def test_workload_names_the_gated_backward_op_that_now_runs(tmp_path):
    recorded = {"silu_and_mul": [4, 16], "silu_and_mul_backward_gate": [64], "silu_and_mul_backward_up": [64]}
    problems = [{"op": op, "dtype": "float32", "shape": shape, "calls": 3} for op, shape in recorded.items()]
    (path := tmp_path / "w.json").write_text(json.dumps({"format": 1, "problems": problems}))
    assert read_workload(path) == {
        Problem(op, "float32", (4, 16)): 3 for op in ("silu_and_mul", "silu_and_mul_backward")
    }
