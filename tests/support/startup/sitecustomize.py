"""Runs in the test process, and at the start of every Python process that a test starts.

It hides the checkout's config files, so that no result depends on whether one is for this machine. And under
`ATEN_CPU_CAPABILITY=avx2`, which holds torch to AVX2, it holds LLVM to that too. Nothing pauses between races.
To save time, Python seldom looks for cycles, and never among what importing torch made.
"""

import gc
import importlib.machinery
import os
import sys
from pathlib import Path

_CHECKOUT = Path(__file__).resolve().parents[3]


def _hide_shipped_files(folders):
    if folders.SHIPPED == _CHECKOUT / "tuned_configs":
        folders.SHIPPED = Path(__file__).with_name("no_configs")
        folders.config_folders()  # As on import, so that relative folders are placed before the program moves.


def _hide_wide_vectors(llvm):
    features = llvm.get_host_cpu_features()
    if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2" and features.get("avx2"):
        wider = ("avx512", "avx10", "amx", "evex", "avxvnni", "avxifma", "avxneconvert")
        features.update({name: False for name in features if name.startswith(wider)})
        llvm.get_host_cpu_features, llvm.get_host_cpu_name = lambda: features, lambda: "haswell"


def _never_pause(base):
    base.Timer.pause = lambda timer, seconds: None


def _lock_apart(device):
    """Tests in one process shouldn't wait for another's tuning, nor for a real tuner."""
    device._LOCK_FOLDER = os.environ.get("TEST_LOCK_FOLDER", device._LOCK_FOLDER)


_CHANGES = {
    "foretune.autotune.session.device": _lock_apart,
    "foretune.kernels.folders": _hide_shipped_files,
    "foretune.kernels.backends.base": _never_pause,
    "llvmlite.binding": _hide_wide_vectors,
    "torch": lambda torch: gc.freeze(),
}


class _AfterImport:
    """Importing these modules here would slow every process, and spoil the tests of what gets imported."""

    def find_spec(self, name, path, target=None):
        change = _CHANGES.get(name)
        spec = change and importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), change(module))
        return spec


gc.set_threshold(100_000)
sys.meta_path.insert(0, _AfterImport())
if base := sys.modules.get("foretune.kernels.backends.base"):
    _never_pause(base)
