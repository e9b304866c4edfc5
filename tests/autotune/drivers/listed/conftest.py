import json
import tempfile
from types import SimpleNamespace

import pytest

from foretune.autotune.cli import main
from foretune.kernels.ops import registry
from support import scripted
from support.tuning import TUNE_SCRIPTED, without_workers


@pytest.fixture(autouse=True)
def _own_temporary_folder(tmp_path_factory, monkeypatch):
    """Killed tuners leave files there."""
    folder = str(tmp_path_factory.mktemp("tmp"))
    monkeypatch.setenv("TMPDIR", folder)
    monkeypatch.setattr(tempfile, "tempdir", folder)


@pytest.fixture
def in_process(monkeypatch):
    without_workers(monkeypatch)
    # Other tests compete for the cores, which would bring a warning now and then.
    monkeypatch.setattr("foretune.autotune.measure.crowding.waited_s", lambda: 0.0)


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv(scripted.VARIABLE, str(tmp_path))
    monkeypatch.setitem(registry._OPS, "scripted", scripted.ScriptedSpec())
    return scripted.Script(tmp_path)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        status = main([*map(str, arguments)])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def tune(script, cli):
    """Tunes the scripted kernel, and adds the printed `results`, and the first as `result`."""

    def run(*arguments):
        ran = cli(*TUNE_SCRIPTED, "--json", *arguments)
        ran.results = json.loads(ran.out)["files"][0]["results"] if ran.out else []
        ran.result = next(iter(ran.results), None)
        return ran

    return run
