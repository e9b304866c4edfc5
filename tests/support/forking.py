"""A child that is a fork of the test process. It is a real process, and has torch imported already."""

import faulthandler
import os
import subprocess
import sys
import traceback
from types import SimpleNamespace


def forking(start):
    """A stand-in for `subprocess`, whose `Popen` calls `start(arguments)` in a fork in place of the program."""

    class Popen(subprocess.Popen):
        def _execute_child(self, arguments, *rest):
            environment, pipes = rest[5], rest[9:15]
            self.pid, self._child_created = os.fork(), True
            if self.pid:
                self._close_pipe_fds(*pipes)
                return
            try:
                os.setsid()
                faulthandler.disable()
                os.environ.update(environment)
                for descriptor, standard in ((pipes[0], 0), (pipes[3], 1)):
                    if descriptor != -1:
                        os.dup2(descriptor, standard)
                sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
                start(arguments)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)

    return SimpleNamespace(**vars(subprocess) | {"Popen": Popen})
