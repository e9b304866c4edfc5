"""Tuning deletes and changes only the files that it made."""

import os
import time

import filelock
import pytest
import torch

from foretune.autotune.session import device
from foretune.autotune.session.folder import digest, forget_run, in_cache, remove_abandoned
from foretune.autotune.session.trials import Journal


@pytest.fixture
def journals(tmp_path, monkeypatch):
    monkeypatch.setenv("FORETUNE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "journals"


def age(folder):
    os.utime(folder, (time.time() - 8 * 24 * 3600,) * 2)


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["2024", digest("looks like a run")])
def test_of_old_folders_only_our_own_are_removed(journals, name):
    for run in ("old", "recent"):
        Journal(run, "key").append_logs([{}])
    theirs = journals / name / f"{digest(1)}.log"
    theirs.parent.mkdir()
    theirs.write_text("dear diary")
    for folder in (theirs.parent, journals / "old"):
        age(folder)
    remove_abandoned()
    forget_run(name)
    assert theirs.exists()
    assert {path.stem for path in journals.iterdir()} == {name, "recent"}


def test_a_file_that_somebody_put_in_our_folder_stays(journals):
    Journal("run", "key").append_logs([{}])
    (in_cache("run").path / "notes.txt").touch()
    forget_run("run")
    assert names_in(journals) == {"run/notes.txt"}


def test_nothing_is_deleted_or_cut_short_through_a_link(journals, tmp_path):
    theirs = tmp_path / "theirs" / f"{digest('key')}.log"
    theirs.parent.mkdir()
    theirs.write_text("dear diary")
    in_cache("file")
    (journals / "file" / theirs.name).symlink_to(theirs)
    (journals / "folder").symlink_to(theirs.parent)
    for run in ("file", "folder"):
        (journal := Journal(run, "key")).append_logs([{}])
        assert "can't resume" in journal.warning
        forget_run(run)
    assert theirs.read_text() == "dear diary"


def test_a_cache_that_tuning_makes_is_closed_to_others_under_any_umask(journals, request):
    before = os.umask(0)
    request.addfinalizer(lambda: os.umask(before))
    Journal("run", "key").append_logs([{}])
    assert not any(path.stat().st_mode & 0o022 for path in (journals.parent, *journals.parent.rglob("*")))


@pytest.mark.parametrize("place", [os.symlink, os.link, os.rename])
def test_a_file_under_the_device_locks_name_is_left_as_it_is_and_tuners_still_take_turns(tmp_path, monkeypatch, place):
    monkeypatch.setattr(device, "_LOCK_FOLDER", tmp_path)
    cpu, theirs, name = torch.device("cpu"), tmp_path / "theirs", tmp_path / "foretune-cpu.lock"
    theirs.write_text("secret")
    theirs.chmod(0o600)
    place(theirs, name)
    with filelock.FileLock(device.lock_path(cpu), mode=0o666), pytest.raises(filelock.Timeout):
        filelock.FileLock(device.lock_path(cpu)).acquire(blocking=False)
    assert (name.read_text(), name.stat().st_mode & 0o777) == ("secret", 0o600)
