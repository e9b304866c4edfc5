"""Tuning with this process as the program."""

import contextlib
from unittest import mock

from foretune.autotune.drivers.program.outcomes import Outcomes
from foretune.autotune.drivers.program.session import Session
from foretune.autotune.drivers.program.tuner import ProgramTuner
from foretune.autotune.drivers.program.tuning import conclude
from foretune.kernels.configs import lookup
from foretune.kernels.factory import forget_plans


def tuning_into(config_dir, tmp_path_factory, capsys):
    """Makes blocks in which calls are tuned. After one, its `said` has all that the command would print."""

    @contextlib.contextmanager
    def tuning(**options):
        folder = tmp_path_factory.mktemp("session")
        session = Session(run=folder.name, path=str(folder), steps=str(folder), out=str(config_dir), **options)
        with mock.patch.object(lookup, "tuner", ProgramTuner(session)):
            forget_plans()
            yield
        forget_plans()
        (outcomes := Outcomes(session)).save()
        conclude(session, outcomes.results(), as_json=False)
        tuning.said = " ".join("".join(capsys.readouterr()).split())

    return tuning
