import contextlib
import os

import pytest

from foretune.autotune.failures import StepError, Stopped
from foretune.autotune.processes import supervisor
from support.tuning import is_running


def tell_pid(steps):
    yield os.getpid()


def fail_at_a_step(steps):
    steps.write("dividing")
    yield 1 / 0


def test_child_lasts_until_a_failure_which_names_its_step():
    with contextlib.closing(supervisor.Supervisor()) as worker:
        [first], [again] = worker.run(tell_pid), worker.run(tell_pid)
        with pytest.raises(StepError, match="ZeroDivisionError") as raised:
            list(worker.run(fail_at_a_step))
        assert (again, raised.value.step, is_running(first)) == (first, "dividing", False)
        assert list(worker.run(tell_pid)) != [first]
    with pytest.raises(Stopped):
        list(worker.run(tell_pid))


def test_child_that_cannot_import_says_so():
    with pytest.raises(StepError, match=r'^error: can.t import "no_such_module"'):
        list(supervisor.Supervisor(["no_such_module"]).run(tell_pid))
