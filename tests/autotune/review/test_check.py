import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import foretune
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.workload import add_to_workload
from foretune.kernels.ops import registry
from foretune.kernels.problem import Problem
from support.sample_files import CONFIG_SAMPLE, CURRENT, DEVICE, WORKLOAD_SAMPLE, edited_copy, made_up_entry

RETUNE = "foretune tune --missing --device cuda --out "


def faults_of(outcome):
    faults = json.loads(outcome.out)["faults"]
    assert outcome.status == (1 if faults else 0)
    return faults


def test_sound_files_pass_and_what_was_not_checked_is_said(command):
    status, out, err = command("check", CONFIG_SAMPLE.parent)
    assert (status, out) == (0, "files: 2, entries checked: 3, faults: 0\n")
    assert 'the entries of "my_kernel" can\'t be judged (1 in all): op "my_kernel" is not defined' in err


@pytest.mark.parametrize(
    ("old", "new", "kind", "cause", "mend"),
    [
        ("2.5", "NaN", "malformed", "NaN", RETUNE),
        ('"gelu"', "7", "malformed", '"op" must be a name', "delete the line"),
        ('"gelu",', '"gelu"', "malformed", "not JSON", "git checkout HEAD"),
        ("explicit_parallel", "regster_copy", "invalid", 'did you mean "register_copy"', RETUNE),
        ("128", "0", "invalid", "threads must be", RETUNE),
        ("128", "4096", "invalid", "at most 1024 threads", RETUNE),
        ("128", "512", "outside", "outside the device's search space", RETUNE),
        ("0123", "ffff", "stale", "the kernel's code", RETUNE),
        ("0.0.0", "9.9.9", "stale", 'tuned with "triton 9.9.9", not "triton 0.0.0"', RETUNE),
        ("gelu", "linear", "unusable", "a stored shape of linear is [m, k, n]", "delete the line"),
        ("bfloat16", "int8", "unusable", "no kernels for int8", "delete the line"),
        ("[65536]", "[256, 256]", "unusable", "[elements]", "delete the line"),
        ("[65536]", "[0]", "unusable", "no call has this shape", "delete the line"),
    ],
)
def test_each_fault_is_named_with_its_line_and_its_mend(command, tmp_path, old, new, kind, cause, mend):
    path = edited_copy(CONFIG_SAMPLE, tmp_path, old, new)
    [fault] = faults_of(command("check", tmp_path, "--json"))
    assert fault["kind"] == kind
    assert fault["message"].startswith(f"{path}, line 5: ")
    assert cause in fault["message"]
    assert mend in fault["mend"]
    assert command("check", path).out.startswith(f"{fault['message']}\n  to mend: {fault['mend']}\n")


def test_command_printed_for_a_duplicate_mends_it(command, tmp_path):
    (folder := tmp_path / "my configs").mkdir()
    edited_copy(CONFIG_SAMPLE, folder, "[4194304]", "[4096]")
    [fault] = faults_of(command("check", folder, "--json"))
    assert fault["kind"] == "duplicate"
    assert command(*shlex.split(fault["mend"])[1:]).status == 0
    assert command("check", folder).status == 0


def test_unreadable_file_does_not_hide_the_faults_of_the_next(command, tmp_path):
    (tmp_path / "a.json").touch()
    edited_copy(CONFIG_SAMPLE, tmp_path, "0123", "ffff")
    assert [fault["kind"] for fault in faults_of(command("check", tmp_path, "--json"))] == [
        "malformed",
        "stale",
    ]


def test_file_that_lookup_would_never_find_fails_its_folder(command, tmp_path):
    path = edited_copy(CONFIG_SAMPLE, tmp_path).rename(tmp_path / "mine.json")
    assert [fault["kind"] for fault in faults_of(command("check", tmp_path, "--json"))] == ["misnamed"]
    assert command("check", path).status == 0


def test_entries_that_cannot_be_checked_do_not_pass(command, tmp_path):
    save_entries(tmp_path, replace(DEVICE, backend="cdua"), [made_up_entry()])
    [fault] = faults_of(command("check", tmp_path, "--json"))
    assert 'did you mean "cuda"' in fault["message"]


def test_workload_is_covered_only_where_a_valid_entry_applies(command, tmp_path):
    entries = [made_up_entry(size, **CURRENT) for size in (4096, 2**22)]
    save_entries(tmp_path, DEVICE, [*entries, made_up_entry(op="gelu", threads=0)])
    sizes = (1023, 1024, 4096, 16384, 16385, 2**30)
    problems = [*(made_up_entry(size).problem for size in sizes), Problem("gelu", "float16", (4096,))]
    add_to_workload(workload := tmp_path / "workload.json", dict.fromkeys(problems, 1))
    _, *uncovered = faults_of(command("check", tmp_path, "--workload", workload, "--json"))
    assert [(fault["problem"]["op"], *fault["problem"]["shape"]) for fault in uncovered] == [
        ("gelu", 4096),
        ("relu", 1023),
        ("relu", 16385),
    ]
    assert uncovered[0]["mend"].startswith(f"foretune tune --workload {workload} --missing")


def test_problems_are_counted_and_exact_demands_an_entry_for_each(command, tmp_path):
    save_entries(tmp_path, DEVICE, [made_up_entry(4096, **CURRENT)])
    add_to_workload(workload := tmp_path / "w.json", {made_up_entry(size).problem: 1 for size in (4096, 5000, 6000)})
    status, out, _ = command("check", tmp_path, "--workload", workload)
    assert (status, f"{workload} on {DEVICE}: 1 exact, 2 near, 0 missing" in out) == (0, True)
    faults = faults_of(command("check", tmp_path, "--workload", workload, "--exact", "--json"))
    assert [fault["kind"] for fault in faults] == ["inexact"] * 2
    assert "--op relu --dtype float16 --shape 5000" in faults[0]["mend"]
    add_to_workload(workload, {made_up_entry(op="gelu").problem: 1})
    [counts] = json.loads(command("check", tmp_path, "--workload", workload, "--json").out)["coverage"]
    assert (counts["exact"], counts["near"], counts["missing"]) == (1, 2, 1)
    assert command("check", tmp_path, "--exact").status == 2


def test_empty_workload_fails_and_so_does_one_from_a_device_with_no_file(command, tmp_path):
    save_entries(tmp_path, DEVICE, [made_up_entry(64, **CURRENT)])
    check = "check", tmp_path, "--workload", (workload := tmp_path / "w.json"), "--json"
    with foretune.record(workload):
        pass
    assert [fault["kind"] for fault in faults_of(command(*check))] == ["empty"]
    with foretune.record(workload):
        foretune.relu(torch.ones(64, dtype=torch.float16))
    [fault] = faults_of(command(*check))
    assert f"recorded on {host_model()}, and there is no readable {host_model().file_name}" in fault["message"]


def test_near_size_is_not_covered_for_an_unknown_kernel_that_only_shares_a_knobs_name_with_ops(command, tmp_path):
    entry = replace(made_up_entry(op="their_kernel"), config={"strategy": "split", "BLOCK": 64})
    save_entries(tmp_path, DEVICE, [entry])
    add_to_workload(workload := tmp_path / "workload.json", {entry.problem: 1, entry.problem.at((4097,)): 1})
    [fault] = faults_of(command("check", tmp_path, "--workload", workload, "--json"))
    assert (fault["kind"], fault["problem"]["shape"]) == ("uncovered", [4097])


def test_every_device_must_cover_the_workload(command, tmp_path):
    save_entries(tmp_path, DEVICE, [made_up_entry(**CURRENT)])
    save_entries(tmp_path, replace(DEVICE, name="Other"), [made_up_entry(op="gelu", **CURRENT)])
    add_to_workload(workload := tmp_path / "workload.json", {made_up_entry().problem: 1})
    [fault] = faults_of(command("check", tmp_path, "--workload", workload, "--json"))
    assert "no entry applies on Other" in fault["message"]


def test_bad_workload_line_is_reported_once_and_no_config_file_covers_nothing(command, tmp_path):
    workload = edited_copy(WORKLOAD_SAMPLE, tmp_path, ": 12", ": -1")
    faults = faults_of(command("check", tmp_path, "--workload", workload, "--json"))
    assert [fault["kind"] for fault in faults] == ["malformed", "uncovered"]


def test_no_path_means_the_configured_folders_and_finding_nothing_fails(command, tmp_path, monkeypatch):
    monkeypatch.setenv("FORETUNE_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr("foretune.kernels.folders.user_folder", lambda: tmp_path / "absent")
    status, _, err = command("check")
    assert status == 1
    assert "no file to check" in err
    edited_copy(CONFIG_SAMPLE, tmp_path)
    assert command("check").out == "files: 1, entries checked: 3, faults: 0\n"


def test_import_makes_a_users_op_checked(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    (tmp_path / "ops_for_check.py").write_text(
        "from dataclasses import replace\n"
        "from foretune.kernels.ops.registry import get_op, register\n"
        "register(replace(get_op('relu'), name='mine'))\n"
    )
    save_entries(tmp_path, DEVICE, [made_up_entry(op="mine")])
    assert command("check", ".").status == 0
    [fault] = faults_of(command("check", ".", "--import", "ops_for_check", "--json"))
    assert "tune --import ops_for_check --missing" in fault["mend"]
    assert command("check", ".", "--import", "ops_that_are_absent").status == 2


def test_names_from_a_file_cannot_drive_the_terminal(command, tmp_path):
    name = "\x1b[2J"
    entries = [made_up_entry(op=name), made_up_entry(dtype=name), made_up_entry(strategy=name)]
    save_entries(tmp_path, replace(DEVICE, name=name), entries)
    status, out, err = command("check", tmp_path, "--workload", WORKLOAD_SAMPLE)
    assert status == 1
    assert "\x1b" not in out + err


def test_all_of_a_files_stale_entries_share_one_mend(command, tmp_path):
    stale = [made_up_entry(op=op, compiler="older") for op in ("relu", "gelu", "silu")]
    save_entries(tmp_path, DEVICE, stale)
    out = command("check", tmp_path).out
    assert (out.count("stale: "), out.count("to mend")) == (3, 1)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a line in a new git repository, which is also the current folder. `foretune` only notes its call."""
    if not shutil.which("git") or sys.platform == "win32":
        pytest.skip("needs git and a POSIX shell")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")

    def run(line):
        foretune = 'foretune() { cat > piped; printf "%s\\n" "$@" > words; }'
        return subprocess.run(["sh", "-c", f"{foretune}; {line}"], capture_output=True).returncode

    assert run("git init -b main && git config user.name test && git config user.email test@invalid") == 0
    return run


def test_command_printed_for_a_git_conflict_keeps_both_sides(command, shell):
    for op, then in [("relu", "branch side"), ("silu", "checkout side"), ("tanh", "status")]:
        save_entries("my configs", DEVICE, [made_up_entry(op=op, **CURRENT)])
        assert shell(f"git add 'my configs' && git commit -m {op} && git {then}") == 0
    assert shell("git merge main") == 1
    [fault] = faults_of(command("check", "my configs", "--json"))
    assert shell(fault["mend"]) == 0
    with subprocess.Popen(["cat", "piped"], stdout=subprocess.PIPE) as cat:
        words = Path("words").read_text().replace("/dev/stdin", f"/dev/fd/{cat.stdout.fileno()}")
        assert command(*words.splitlines()).status == 0
    assert command("check", "my configs").out == "files: 1, entries checked: 3, faults: 0\n"


def test_command_printed_for_damage_undoes_it_once_staged(command, shell):
    path = save_entries("configs", DEVICE, [made_up_entry(**CURRENT)])
    assert shell(f"git add configs && git commit -m tune && echo , >> {path} && git add configs") == 0
    [fault] = faults_of(command("check", "configs", "--json"))
    assert shell(fault["mend"].partition(": ")[2]) == 0
    assert command("check", "configs").status == 0
