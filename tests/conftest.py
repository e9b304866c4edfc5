import gc
import itertools
import math
import os
import runpy
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from foretune.kernels import folders
from foretune.kernels.factory import forget_plans
from foretune.kernels.factory.call_site import CallSite

STARTUP = Path(__file__).parent / "support" / "startup"
_NUMBERS = itertools.count()
_LOCKS = tempfile.TemporaryDirectory(prefix="foretune-test-locks-")
os.environ["TEST_LOCK_FOLDER"] = _LOCKS.name
# Otherwise Inductor compiles a probe for each instruction set, and starts an interpreter to load each.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
runpy.run_path(STARTUP / "sitecustomize.py")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="module", autouse=True)
def _older_objects_frozen():
    """A search for cycles then walks only what this file's tests have made, and not millions of objects."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports at exit those of its objects that were never freed.


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """No test reads or writes the user's files."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FORETUNE_")]:
            patch.delenv(name)
        patch.setenv("FORETUNE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)
        yield


@pytest.fixture(scope="session")
def config_dirs(tmp_path_factory):
    """Kept apart from pytest's own folders, all of which it lists whenever it makes one."""
    return tmp_path_factory.mktemp("configs")


@pytest.fixture(autouse=True)
def config_dir(config_dirs, monkeypatch):
    """The only folder with config files, empty at first."""
    folder = config_dirs / f"configs{next(_NUMBERS)}"
    folder.mkdir(mode=0o700)
    monkeypatch.setenv("FORETUNE_CONFIG_DIR", str(folder))
    monkeypatch.setattr(folders, "SHIPPED", folder / "shipped")
    forget_plans()
    return folder


@pytest.fixture
def never_torch(monkeypatch):
    """Fails the test at any call that goes to torch, unless it has at most one element or defines an op."""

    def refusing(way_to_torch):
        def refuse(site, tensors, *rest):
            sizes = [x.numel() if isinstance(x, torch.Tensor) else 0 for x in tensors]
            if math.prod(sizes) > 1:
                pytest.fail(f"{site.op.name} of {[(x.dtype, x.shape, x.stride()) for x in tensors]} went to torch")
            return way_to_torch(site, tensors, *rest)

        return refuse

    for name in ("in_torch", "by_torch"):
        monkeypatch.setattr(CallSite, name, refusing(getattr(CallSite, name)))
