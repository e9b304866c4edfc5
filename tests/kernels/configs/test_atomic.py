import errno
import multiprocessing
import os
import shutil
import signal
import subprocess

import pytest

from foretune.kernels.configs import atomic
from foretune.kernels.configs.config_file import check_can_save, read_config_file, save_entries, update_config_file
from foretune.kernels.configs.workload import add_to_workload, read_workload
from foretune.kernels.errors import FileError
from support.sample_files import CONFIG_SAMPLE, DEVICE, edited_copy, made_up_entry

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX permissions")


def started(target, *args):
    # Forked, because a spawned process would spend seconds importing torch.
    process = multiprocessing.get_context("fork").Process(target=target, args=args, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join()
    return process.exitcode


def test_eight_writers_lose_nothing_and_a_reader_never_sees_half_a_file(tmp_path):
    path = save_entries(tmp_path, DEVICE, [made_up_entry(0, "op0")])

    def write(op):
        for size in range(20):
            save_entries(tmp_path, DEVICE, [made_up_entry(size, op)])

    writers = [started(write, f"op{number}") for number in range(8)]
    seen = set()
    while any(writer.is_alive() for writer in writers):
        file = read_config_file(path)
        assert not file.faults
        assert seen <= file.entries.keys()
        seen = set(file.entries)
    assert list(map(exit_code, writers)) == [0] * 8
    assert len(read_config_file(path).entries) == 160
    assert list(tmp_path.iterdir()) == [path]


def test_calls_from_several_processes_add_up(tmp_path):
    path, problem = tmp_path / "workload.json", made_up_entry().problem

    def record():
        for _ in range(20):
            add_to_workload(path, {problem: 3})

    assert list(map(exit_code, [started(record) for _ in range(4)])) == [0] * 4
    assert read_workload(path) == {problem: 240}


@pytest.fixture
def after_kill(tmp_path):
    """A config file whose writer was killed with the lock held and the new text written."""

    def die_while_saving():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        save_entries(tmp_path, DEVICE, [made_up_entry(1)])

    path = edited_copy(CONFIG_SAMPLE, tmp_path)
    assert exit_code(started(die_while_saving)) == -signal.SIGKILL
    return path


def test_killed_writer_loses_nothing_and_blocks_nobody(tmp_path, after_kill):
    assert after_kill.read_text() == CONFIG_SAMPLE.read_text()
    save_entries(tmp_path, DEVICE, [made_up_entry(2)])
    assert len(read_config_file(after_kill).entries) == 5
    assert list(tmp_path.iterdir()) == [after_kill]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_killed_writer_leaves_nothing_that_git_would_commit(tmp_path, after_kill):
    # A git hook that runs the tests sets variables that point at the real repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, env=env, check=True)
    listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=tmp_path, env=env)
    assert listed.decode().split() == [after_kill.name]


def test_write_that_runs_out_of_room_loses_nothing(tmp_path):
    def save_with_little_room():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        with pytest.raises(FileError, match="nothing was changed"):
            save_entries(tmp_path, DEVICE, [made_up_entry(1)])

    path = edited_copy(CONFIG_SAMPLE, tmp_path)
    assert exit_code(started(save_with_little_room)) == 0
    assert path.read_text() == CONFIG_SAMPLE.read_text()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("step", ["mkdir", "write", "fsync", "replace"])
def test_full_disk_at_any_step_is_a_file_error_and_leaves_no_litter(tmp_path, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = edited_copy(CONFIG_SAMPLE, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, step, full)
        with pytest.raises(FileError, match="No space left"):
            save_entries(tmp_path, DEVICE, [made_up_entry(1)])
    assert path.read_text() == CONFIG_SAMPLE.read_text()
    assert list(tmp_path.iterdir()) == [path]


def test_lock_that_is_never_released_ends_in_an_error(tmp_path):
    with pytest.raises(FileError, match="another process has held its lock"):
        atomic.update_file(tmp_path / DEVICE.file_name, lambda: update_config_file(tmp_path, DEVICE, None, wait_s=0))


def test_symlink_and_permissions_are_kept(tmp_path):
    target = edited_copy(CONFIG_SAMPLE, tmp_path)
    target.chmod(0o640)
    link = tmp_path / "links" / target.name
    link.parent.mkdir()
    link.symlink_to(target)
    save_entries(link.parent, DEVICE, [made_up_entry(1)])
    assert link.is_symlink()
    assert len(read_config_file(target).entries) == 5
    assert target.stat().st_mode & 0o777 == 0o640


def test_new_file_gets_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    assert save_entries(tmp_path, DEVICE, [made_up_entry()]).stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize("locked", ["file", "folder"])
def test_read_only_place_is_refused_up_front(tmp_path, locked):
    path = edited_copy(CONFIG_SAMPLE, tmp_path)
    place = path if locked == "file" else tmp_path
    place.chmod(0o555)
    if os.access(place, os.W_OK):
        pytest.skip("permissions don't bind this user")
    with pytest.raises(FileError, match="can't be saved"):
        check_can_save(tmp_path, DEVICE)


def test_what_is_not_a_folder_or_a_regular_file_is_refused(tmp_path):
    with pytest.raises(FileError, match="a file is in the place of its folder"):
        check_can_save(edited_copy(CONFIG_SAMPLE, tmp_path), DEVICE)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileError, match="not a regular file"):
        add_to_workload(tmp_path / "pipe", {})


@pytest.mark.parametrize("is_link", [False, True])
def test_somebodys_folder_under_the_name_of_our_scratch_folder_is_left_alone(tmp_path, is_link):
    scratch = tmp_path / f".{DEVICE.file_name}.saving"
    theirs = tmp_path / "project" if is_link else scratch
    theirs.mkdir()
    if is_link:
        scratch.symlink_to(theirs)
    files = {"draft": "chapter 1", ".gitignore": "*\n" if is_link else "build/\n"}
    for name, text in files.items():
        (theirs / name).write_text(text)
    with pytest.raises(FileError, match="is not ours"):
        save_entries(tmp_path, DEVICE, [made_up_entry(0, "op0")])
    assert {path.name: path.read_text() for path in theirs.iterdir()} == files
