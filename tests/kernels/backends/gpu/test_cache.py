"""Where compiled code goes, and what a bad cache costs."""

import os
import tempfile
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from triton import knobs
from triton.runtime.cache import get_cache_manager

from foretune.kernels.backends.gpu import cache
from foretune.kernels.backends.gpu.backend import BACKEND
from foretune.kernels.backends.gpu.compiler import compile_variant
from foretune.kernels.backends.gpu.targets import target_of
from foretune.kernels.config import Config
from foretune.kernels.errors import ForetuneWarning
from foretune.kernels.ops import get_op
from support.recording_driver import H100

pytestmark = pytest.mark.triton


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Compiles one kernel, and returns its binary and whether it came from the cache."""
    hits = []
    monkeypatch.setenv("FORETUNE_CACHE_DIR", str(tmp_path / "ours"))
    monkeypatch.setattr(knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    op = get_op("relu")
    (variant,) = BACKEND.template(op).variants_for(op, torch.float32, Config("direct", 32), (1,))
    cache._spare_folder.cache_clear()
    yield lambda: (compile_variant(variant, target_of(H100)).kernel, hits[-1])
    cache._spare_folder.cache_clear()


def test_a_baked_cache_serves_from_another_place_with_no_write(build, monkeypatch, tmp_path):
    binary, hit = build()
    assert not hit
    monkeypatch.setenv("FORETUNE_CACHE_DIR", str((tmp_path / "ours").rename(tmp_path / "moved")))
    monkeypatch.setattr(cache, "store", None)
    assert build() == (binary, True)


@pytest.mark.parametrize("suffix", ["cubin", "json", "digests"])
def test_a_damaged_file_costs_one_compile(build, tmp_path, suffix):
    binary, _ = build()
    (path,) = tmp_path.glob(f"ours/triton/*/*.{suffix}")
    path.write_bytes(path.read_bytes()[:50])
    assert [build(), build()] == [(binary, False), (binary, True)]


@pytest.mark.parametrize("variable", ["FORETUNE_CACHE_DIR", "TRITON_CACHE_DIR", "TRITON_HOME"])
def test_an_unwritable_cache_costs_one_compile(build, monkeypatch, tmp_path, variable):
    (tmp_path / "file").touch()
    monkeypatch.setenv(variable, str(tmp_path / "file" / "below"))
    assert [build()[1], build()[1]] == [False, True]


def test_the_users_triton_cache_is_used_but_not_the_one_that_torch_sets(build, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    for folder, expected in (("theirs", "theirs"), ("inductor/triton/0", "ours/triton")):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / folder))
        build()
        assert len(list(tmp_path.glob(f"{expected}/*/*.cubin"))) == 1


def test_other_compiles_keep_tritons_own_cache(build, monkeypatch, tmp_path):
    environment = dict(os.environ)
    build()
    assert dict(os.environ) == environment
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    assert get_cache_manager("ab").cache_dir.startswith(str(tmp_path / ".triton"))


@pytest.mark.parametrize("opened", ["ours", "ours/triton", "ours/triton/*", "ours/triton/*/*.cubin"])
def test_a_kernel_that_others_could_have_written_is_compiled_again(build, tmp_path, opened):
    binary, _ = build()
    (path,) = tmp_path.glob(opened)
    path.chmod(0o777)
    with pytest.warns(ForetuneWarning, match="other users can write") as caught:
        assert [build(), build()] == [(binary, False), (binary, True)]
    assert len(caught) == 1


@pytest.mark.parametrize("variable", ["FORETUNE_CACHE_DIR", "TRITON_CACHE_DIR"])
def test_a_launcher_is_kept_in_no_cache_or_temporary_folder_that_others_can_write(
    build, monkeypatch, tmp_path, variable
):
    monkeypatch.setenv(variable, str(tmp_path / "open"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "open"))
    with cache.our_cache():
        planted = Path(get_cache_manager("ab").put(b"theirs", "launcher.so"))
        (tmp_path / "open").chmod(0o777)
        with pytest.warns(ForetuneWarning, match="other users can write"):
            assert get_cache_manager("ab").get_file("launcher.so") is None
        built = Path(get_cache_manager("ab").put(b"ours", "launcher.so"))
    assert not built.is_relative_to(tmp_path)
    assert (built.read_bytes(), planted.read_bytes()) == (b"ours", b"theirs")
