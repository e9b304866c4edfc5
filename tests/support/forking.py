"""A child that is a fork of the test process. It is a real process, and has torch imported already."""

import faulthandler
import json
import os
import signal
import subprocess
import sys
import traceback
from types import SimpleNamespace

import torch

from foretune.autotune.cli import main
from foretune.autotune.processes import supervisor
from foretune.autotune.processes.child import serve
from foretune.autotune.session.report import say_once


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
                signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
                torch.set_num_threads(1)  # The others were not forked.
                say_once.cache_clear()
                os.environ.update(environment or {})
                for standard, descriptor in enumerate((pipes[0], pipes[3], pipes[5])):
                    if descriptor != -1:
                        os.dup2(descriptor, standard)
                sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
                start(arguments)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)

    return SimpleNamespace(**vars(subprocess) | {"Popen": Popen})


def fork_workers(monkeypatch):
    monkeypatch.setattr(supervisor, "subprocess", forking(lambda arguments: serve(*json.loads(arguments[-1])[1:])))


def fork_foretune(*arguments):
    """Start `foretune ARGUMENTS`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return forking(lambda words: os._exit(main(words))).Popen([*map(str, arguments)], **pipes)
