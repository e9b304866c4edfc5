import contextlib
import gc

import pytest

from foretune.autotune.cli import main
from foretune.autotune.drivers.program.outcomes import Outcomes
from foretune.autotune.drivers.program.session import Session
from foretune.autotune.drivers.program.tuner import ProgramTuner
from foretune.autotune.drivers.program.tuning import conclude
from foretune.autotune.targets.base import DeviceProblem
from foretune.kernels.configs import lookup
from foretune.kernels.factory import forget_plans
from foretune.kernels.ops import registry
from support.functions import ScriptedTimer
from support.tuning import without_workers


@pytest.fixture(autouse=True)
def _scripted(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    # Not those that importing torch made, which are frozen and take long to go through.
    monkeypatch.setattr("foretune.autotune.targets.function.all_objects", gc.get_objects)
    monkeypatch.setattr(DeviceProblem, "timer", lambda subject: ScriptedTimer())


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `foretune` in this process, and gives its status and all that it said."""
    without_workers(monkeypatch)

    def command(line, *words):
        status = main([*line.split(), *map(str, words)])
        forget_plans()
        return status, " ".join("".join(capsys.readouterr()).split())

    return command


@pytest.fixture
def tuning(tmp_path_factory, config_dir, monkeypatch, capsys):
    """A block in which this process is a program under `foretune tune`. Afterwards `said` has the report."""

    @contextlib.contextmanager
    def tuning(**options):
        folder = tmp_path_factory.mktemp("session")
        session = Session(run=folder.name, path=str(folder), steps=str(folder), out=str(config_dir), **options)
        with monkeypatch.context() as patch:
            patch.setattr(lookup, "tuner", ProgramTuner(session))
            forget_plans()
            yield
        (outcomes := Outcomes(session)).save()
        conclude(session, outcomes.results(), as_json=False)
        forget_plans()
        tuning.said = " ".join("".join(capsys.readouterr()).split())

    return tuning
