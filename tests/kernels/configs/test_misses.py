"""A program that could have had a tuned entry hears why it didn't, once. No other program hears anything."""

import os
import warnings
from dataclasses import replace

import pytest

import foretune
from foretune.autotune.cli import main
from foretune.kernels import folders
from foretune.kernels.backends.cpu import host
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.problem import Problem
from support.programs import run_after_torch, run_python

HERE = host.host_model()
RELU = Problem("relu", "float32", (4096,))


def save(folder, problem=RELU, model=HERE):
    return save_entries(folder, model, [Entry(problem, foretune.Config("direct", 1).as_dict())])


def look_up(op="relu"):
    """The sources of some sizes near the entry's, and every warning that they give."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sources = {foretune.get_kernel(op, "float32", size, "cpu").source for size in (4000, 4001, 4002)}
    return sources, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("change", [{"units": HERE.units + 1}, {"arch": "another"}])
def test_this_processors_file_for_other_limits_is_named(config_dir, change):
    path = save(config_dir, model=replace(HERE, **change))
    save(config_dir, model=replace(HERE, units=HERE.units + 2))
    assert look_up("gelu") == ({"default"}, [])
    sources, [warning] = look_up()
    assert sources == {"default"}
    assert str(path.parent) in warning
    assert f"this process has {HERE}" in warning


def test_file_under_another_name_is_named_with_its_mend(config_dir):
    save(config_dir).rename(config_dir / "mine.json")
    _, [warning] = look_up()
    assert f"foretune merge {config_dir / 'mine.json'}" in warning


def test_nothing_is_said_of_files_that_lose_the_user_nothing(config_dir):
    save(config_dir, model=replace(HERE, name=f"{HERE.name} Pro"))
    save(folders.SHIPPED, model=replace(HERE, units=HERE.units + 1))
    (config_dir / "notes.json").write_text(f'["{HERE.name}"]')
    for op in ("relu6", "my_relu", "celu"):
        save(config_dir, replace(RELU, op=op))
    save(config_dir, replace(RELU, dtype="float64"))
    assert look_up() == ({"default"}, [])
    save(config_dir, model=replace(HERE, units=HERE.units + 1))
    save(config_dir)
    assert look_up() == ({"nearest"}, [])


@pytest.mark.parametrize(
    ("change", "meant"),
    [
        ({"op": "ReLU"}, '"relu"'),
        ({"op": "rleu"}, '"relu"'),
        ({"op": "relu "}, '"relu"'),
        ({"dtype": "flaot32"}, '"float32"'),
        ({"shape": (64, 64)}, "[4096]"),
    ],
)
def test_entry_with_a_typo_is_named_to_the_program_that_calls_its_op(config_dir, change, meant):
    path = save(config_dir, replace(RELU, **change))
    assert look_up("tanh") == ({"default"}, [])
    _, [warning] = look_up()
    assert warning.startswith(f"{path}, line 5")
    assert f"did you mean {meant}?" in warning


def test_misspelt_folder_is_named_with_its_neighbour(tmp_path, monkeypatch):
    save(tmp_path / "configs")
    monkeypatch.setenv("FORETUNE_CONFIG_DIR", str(tmp_path / "confgis"))
    with foretune.mode("default"):
        assert look_up() == ({"default"}, [])
    _, [warning] = look_up()
    assert 'confgis, which doesn\'t exist, so it gives no entries; did you mean "configs"?' in warning


def test_link_to_nothing_is_named(config_dir):
    (config_dir / HERE.file_name).symlink_to("gone")
    _, [warning] = look_up()
    assert "link to nothing" in warning


def test_relative_folders_stay_where_the_program_started(tmp_path):
    save(tmp_path / "configs")
    code = """
        import os, torch, foretune
        os.mkdir("elsewhere"), os.chdir("elsewhere"), os.rmdir("../elsewhere")
        with foretune.mode("strict"):
            print(foretune.relu(torch.ones(4096)).sum().item())
    """
    assert run_after_torch(code, tmp_path, FORETUNE_CONFIG_DIR="configs", FORETUNE_CACHE_DIR="cache") == "4096.0"
    assert list((tmp_path / "cache").rglob("*.o"))


def test_relative_folder_that_only_a_later_working_folder_has_is_found_and_kept(tmp_path, monkeypatch):
    save(tmp_path / "project" / "tuned")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FORETUNE_CONFIG_DIR", "tuned")
    assert look_up()[0] == {"default"}
    for folder in (tmp_path / "project", tmp_path):
        monkeypatch.chdir(folder)
        assert look_up() == ({"nearest"}, [])


def test_relative_folder_with_no_working_folder_is_one_warning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    monkeypatch.setenv("FORETUNE_CONFIG_DIR", tmp_path.name)
    sources, [warning] = look_up()
    assert (sources, "doesn't exist" in warning) == ({"default"}, True)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs thread affinity")
@pytest.mark.parametrize("variable", ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"])
def test_pinned_threads_leave_the_device_as_it_is(variable):
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    value = {"OMP_PROC_BIND": "CLOSE", "OMP_PLACES": "cores", "GOMP_CPU_AFFINITY": cpus}[variable]
    code = "from foretune.kernels.backends.cpu import host; print(host.host_model())"
    assert run_python(code, **{variable: value}) == str(HERE)


def test_file_for_other_cores_serves_once_its_count_is_corrected_and_it_is_merged(config_dir):
    path = save(config_dir, model=replace(HERE, units=HERE.units + 1))
    path.write_text(path.read_text().replace(f'"units": {HERE.units + 1}', f'"units": {HERE.units}'))
    assert main(["merge", str(path), "--out", str(config_dir)]) == 0
    assert look_up() == ({"nearest"}, [])
