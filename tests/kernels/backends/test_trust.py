"""Machine code is loaded only from where no other user could have put it."""

import grp
import os
import pwd
import warnings
from types import SimpleNamespace

import pytest
import torch

import foretune
from foretune.kernels.backends.cpu import compiler
from foretune.kernels.errors import FileError

SOURCE, OTHER_USER = compiler.Source("define void @f() { ret void }"), 4321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache that holds b"stored" for `SOURCE`, which now compiles to b"fresh"."""
    folder = tmp_path / "parent" / "cache"
    monkeypatch.setenv("FORETUNE_CACHE_DIR", str(folder))
    monkeypatch.setattr(compiler, "compile_for", lambda source, target: b"stored")
    compiler.object_code(SOURCE)
    monkeypatch.setattr(compiler, "compile_for", lambda source, target: b"fresh")
    return folder


def loaded():
    """What two loads give, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        codes = {compiler.object_code(SOURCE) for _ in range(2)}
    return codes, [str(warning.message).partition(", so")[0] for warning in caught]


@pytest.mark.parametrize("mode", [0o777, 0o775, 0o757])
@pytest.mark.parametrize("place", ["parent", "parent/cache", "parent/cache/cpu", "parent/cache/cpu/*.o"])
def test_code_that_others_can_replace_is_not_loaded_and_one_warning_says_why(cache, tmp_path, monkeypatch, place, mode):
    monkeypatch.setattr(grp, "getgrgid", lambda gid: SimpleNamespace(gr_name="staff", gr_mem=[]))
    (path,) = tmp_path.glob(place)
    path.chmod(mode)
    assert loaded() == ({b"fresh"}, [f"other users can write to {path}"])


@as_root
@pytest.mark.parametrize("place", ["parent", "parent/cache/cpu", "parent/cache/cpu/*.o"])
def test_another_users_code_is_not_loaded(cache, tmp_path, place):
    (path,) = tmp_path.glob(place)
    os.chown(path, OTHER_USER, -1)
    assert loaded() == ({b"fresh"}, [f"{path} belongs to another user"])


@pytest.mark.parametrize("opened", [None, "links", "parent"])
def test_a_link_is_as_safe_as_both_its_ends(cache, tmp_path, monkeypatch, opened):
    (tmp_path / "links").mkdir(0o755)
    (tmp_path / "links" / "cache").symlink_to("../parent/cache")
    monkeypatch.setenv("FORETUNE_CACHE_DIR", str(tmp_path / "links" / "cache"))
    if opened:
        (tmp_path / opened).chmod(0o777)
    assert loaded()[0] == {b"fresh" if opened else b"stored"}


def test_a_sticky_folder_may_hold_the_cache_but_not_be_it(cache):
    cache.parent.chmod(0o1777)
    assert loaded() == ({b"stored"}, [])
    cache.chmod(0o1777)
    assert loaded()[0] == {b"fresh"}


@pytest.mark.parametrize(("members", "code"), [([], b"stored"), (["bob"], b"fresh")])
def test_a_folder_above_the_cache_may_be_open_to_a_group_of_the_user_alone(cache, monkeypatch, members, code):
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: SimpleNamespace(pw_uid=1000, pw_name="ann"))
    monkeypatch.setattr(grp, "getgrgid", lambda gid: SimpleNamespace(gr_name="ann", gr_mem=members))
    cache.parent.chmod(0o775)
    assert loaded()[0] == {code}


@as_root
def test_roots_read_only_cache_serves_another_user(cache, monkeypatch):
    for path in (cache, *cache.rglob("*")):
        path.chmod(0o555)
    monkeypatch.setattr(os, "geteuid", lambda: OTHER_USER)
    assert loaded() == ({b"stored"}, [])


def test_a_new_cache_is_safe_under_any_umask(request, tmp_path):
    before = os.umask(0)
    request.addfinalizer(lambda: os.umask(before))
    request.getfixturevalue("cache")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o755, 0o644}
    assert loaded() == ({b"stored"}, [])


def test_with_an_open_cache_calls_are_right_nothing_is_stored_and_warmup_refuses(tmp_path, monkeypatch, never_torch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("FORETUNE_CACHE_DIR", str(tmp_path))

    @foretune.elementwise
    def in_an_open_cache(x):
        return x * 4321

    x = torch.arange(99.0)
    with pytest.warns(foretune.ForetuneWarning, match="other users can write"):
        assert torch.equal(in_an_open_cache(x), x * 4321)
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileError, match="other users can write"):
        foretune.warmup("cpu", ops="relu")
