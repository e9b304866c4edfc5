"""`docs/adding-a-family.md` is enough to add a family: its files are added to a copy of the package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "adding-a-family.md").read_text()

CHECKS = """
import importlib.util, shlex, sys
import pytest
from foretune.autotune.cli import main

assert foretune.__file__.startswith(sys.argv[1])
assert not foretune.get_kernel("cumsum", x.dtype, (128, 768), "cpu").uses_torch
torch.testing.assert_close(foretune.cumsum(x, 0), x.cumsum(0))
torch.testing.assert_close(foretune.cumsum(x.mT, dim=2, out=torch.empty(4, 768, 32)), x.mT.cumsum(2))
for command in sys.argv[2:]:
    assert main(shlex.split(command)) == 0, command
assert main(["check", "tuned"]) == 0
assert foretune.warmup("cpu", ops="cumsum", dtypes="float32") > 0

sys.modules["transformers"] = None  # It takes seconds to import, and no test of an op needs it.
assert pytest.main([TESTS + "/kernels/ops/test_every_op.py", "-k", "cumsum", "-p", "no:cacheprovider"]) == 0

if importlib.util.find_spec("triton"):
    from support.gpu_calls import check
    from support.recording_driver import interpreting

    with interpreting():
        check("cumsum", torch.randn(3, 700).half(), options=(-1,))
"""


def test_the_page_adds_a_family_that_is_served_checked_tuned_and_tested(tmp_path):
    package = tmp_path / "site" / "foretune"
    shutil.copytree(ROOT / "src" / "foretune", package)
    files = re.findall(r"```python\n# (kernels/\S+)\n(.*?)```", PAGE, re.DOTALL)
    assert len(files) == 3
    for name, text in files:
        with (package / name).open("x") as file:
            file.write(text)
    (usage,) = re.findall(r"```python\n(import torch, foretune\n.*?)```", PAGE, re.DOTALL)
    commands = re.findall(r"^\$ foretune (.*)", PAGE, re.MULTILINE)
    assert [command.split()[0] for command in commands] == ["selftest", "tune"]
    path = os.pathsep.join([str(package.parent), str(ROOT / "tests"), os.environ["PYTHONPATH"]])
    script = f"TESTS = {str(ROOT / 'tests')!r}\n{usage}{CHECKS}"
    arguments = [sys.executable, "-c", script, str(package), *commands]
    done = subprocess.run(
        arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert '"op": "cumsum"' in next((tmp_path / "tuned").glob("*.json")).read_text()
