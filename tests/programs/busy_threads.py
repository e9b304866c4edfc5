"""Forks after tuning and in the middle of it, and ends with status 3 while a daemon thread is tuning."""

import faulthandler
import os
import random
import signal
import sys
import threading

import torch

from support.user_kernels import autotuned, blocks, launch

faulthandler.register(signal.SIGTERM, all_threads=False)
torch.set_num_threads(2)


def use_threads():
    torch.ones(2**18).sum()


def only_while_tuning(arguments):
    if arguments["x"].untyped_storage().nbytes() > arguments["x"].nbytes:  # A copy has guards around it.
        use_threads()


def in_a_child(work):
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        work()
        os._exit(0)
    print("a child ended with", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def tune_in_the_background(n):
    """Returns when a config is running, which it then does for ever."""
    is_running = threading.Event()

    def stall(arguments):
        is_running.set()
        threading.Event().wait()

    threading.Thread(target=launch, args=[autotuned(blocks(32, 64, pre_hook=stall)), n], daemon=True).start()
    is_running.wait()


if patience := sys.modules.get("foretune.autotune.drivers.program.own_thread"):
    patience._FORK_LIMIT_S = patience._EXIT_LIMIT_S = 0.1
state = random.getstate()
launch(autotuned(blocks(32, 64, pre_hook=only_while_tuning)), 10)
assert random.getstate() == state, "something that tuning imports has drawn a number"
signal.raise_signal(signal.SIGTERM)
in_a_child(lambda: (use_threads(), launch(autotuned(), 20)))
in_a_child(lambda: tune_in_the_background(30))
tune_in_the_background(40)
in_a_child(lambda: launch(autotuned(), 50))
sys.exit(3)
