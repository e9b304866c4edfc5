"""One AMD chip reports a product's name or a generic one, depending on the machine's software."""

import dataclasses
import warnings

import pytest
import torch

pytest.importorskip("triton")

import foretune
from foretune.autotune.cli import main
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import ConfigFile, read_config_file, render_config_file, save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.problem import Problem
from support.recording_driver import recording

NAMED, GENERIC = (DeviceModel("hip", name, "gfx950", 256) for name in ("AMD Instinct MI355X", "AMD Radeon Graphics"))
OLD_FILES = {
    NAMED.name: "hip-amd-instinct-mi355x-gfx950-256.json",
    GENERIC.name: "hip-amd-radeon-graphics-gfx950-256.json",
}


def entry(op, threads):
    return Entry(Problem(op, "float32", (4096,)), foretune.Config("direct", threads).as_dict())


def file_by_name(folder, model, *entries):
    path = folder / OLD_FILES[model.name]
    path.write_bytes(render_config_file(ConfigFile(path, model, {each.problem: each for each in entries})))
    return path


def served(model, op):
    with recording(model), warnings.catch_warnings():
        warnings.simplefilter("error", foretune.ForetuneWarning)
        kernel = foretune.get_kernel(op, torch.float32, (4096,), "cpu")
    return kernel.config.threads if kernel.source == "exact" else None


def test_what_was_tuned_under_one_name_serves_under_the_other(config_dir):
    path = save_entries(config_dir, NAMED, [entry("relu", 64)])
    assert save_entries(config_dir, GENERIC, [entry("silu", 128)]) == path
    assert [served(model, op) for model in (NAMED, GENERIC) for op in ("relu", "silu")] == [64, 128] * 2
    assert dataclasses.replace(NAMED, units=128).file_name != path.name


@pytest.mark.parametrize("model", [NAMED, GENERIC], ids=lambda model: model.name)
def test_files_under_either_name_all_serve_and_new_entries_come_first(config_dir, model):
    path = file_by_name(config_dir, NAMED, entry("relu", 64), entry("gelu", 64))
    file_by_name(config_dir, GENERIC, entry("silu", 128))
    save_entries(config_dir, model, [entry("gelu", 512)])
    assert [served(model, op) for op in ("relu", "silu", "gelu")] == [64, 128, 512]
    assert read_config_file(path).device.name == NAMED.name


def test_files_under_both_names_pass_the_check_and_merge_into_one(config_dir, tmp_path, capsys):
    paths = file_by_name(config_dir, NAMED, entry("relu", 64)), file_by_name(config_dir, GENERIC, entry("silu", 128))
    main(["check", str(config_dir)])
    assert "lookup reads" not in "".join(capsys.readouterr())
    assert main(["merge", *map(str, paths), "--out", str(tmp_path)]) == 0
    assert len(read_config_file(tmp_path / "hip-gfx950-256.json").entries) == 2
