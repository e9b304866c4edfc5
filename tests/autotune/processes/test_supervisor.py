import contextlib
import os

import pytest

from foretune.autotune.processes.supervisor import RequestError, Stopped, Supervisor


def test_child_that_could_not_import_is_never_asked_again():
    with contextlib.closing(Supervisor(["no_such_module"])) as supervisor:
        with pytest.raises(RequestError, match=r'^error: can.t import "no_such_module"'):
            supervisor.call(os.getpid, 60)
        assert not supervisor.has_child
    with pytest.raises(Stopped):
        supervisor.call(os.getpid, 60)
