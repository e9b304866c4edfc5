import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from foretune.kernels.backends.gpu.families.elementwise import divisor

CAN_BUILD = shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").exists()


@pytest.mark.triton
@pytest.mark.skipif(not CAN_BUILD, reason="needs gcc and Python's headers")
@pytest.mark.skipif(torch.cuda.is_available() or bool(torch.version.hip), reason="a real driver is in the way")
def test_tritons_own_launcher_hands_cuda_the_right_bytes_with_no_writable_home(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {
        "HOME": str(tmp_path / "file" / "home"),
        "FORETUNE_CACHE_DIR": str(tmp_path / "cache"),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    command = [sys.executable, "-m", "support.stub_cuda", str(tmp_path)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    # leaky_relu(x, 0.25) on 300 rows of 3 vectors, 5 vectors apart.
    arguments = [*seen["addresses"], 0x3E800000, 300 * 24, *divisor(3), 5]
    assert seen["notes"] == [4, 256, seen["stream"], *arguments]
    assert list(tmp_path.glob("cache/triton/*/cuda_utils*.so"))
