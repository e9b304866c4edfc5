import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.programs import run_python

ROOT = Path(__file__).parent.parent


@pytest.fixture
def clone(tmp_path):
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "tests")
    return shutil.copytree(ROOT, tmp_path / "clone", symlinks=True, ignore=ignore)


def build(clone):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", str(clone.parent / "dist")]
    return subprocess.run(command, cwd=clone, capture_output=True, text=True)


def test_an_installed_wheel_finds_its_shipped_files_and_leaves_kernels_alone(clone, tmp_path):
    done = build(clone)  # An sdist, and the wheel from that.
    assert done.returncode == 0, done.stderr
    shutil.rmtree(clone)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {"foretune"}
        assert {"foretune/py.typed", "foretune/__init__.pyi"} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    code = """
        import foretune.autotune.cli
        from foretune.kernels import folders
        from foretune.kernels.configs import config_file, lookup
        for path in sorted(folders.SHIPPED.glob("*.json")):
            print({str(found) for _, found in lookup.entries_in_force(config_file.read_config_file(path).device)})
        print(folders.output_folder() == folders.user_folder())
    """
    shipped = [tmp_path / "site/foretune/tuned_configs" / path.name for path in ROOT.glob("tuned_configs/*.json")]
    assert shipped
    printed = run_python(code, cwd=tmp_path, PYTHONPATH=tmp_path / "site", FORETUNE_CONFIG_DIR="")
    assert printed.splitlines() == [*(str({str(path)}) for path in sorted(shipped)), "True"]


def test_a_clone_without_links_refuses_to_build(clone):
    link = clone / "src/foretune/kernels"
    link.unlink()
    link.write_text("../../kernels")
    done = build(clone)
    assert done.returncode != 0
    assert "core.symlinks" in done.stdout + done.stderr


def test_the_checkout_does_not_shadow_the_kernels_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()
