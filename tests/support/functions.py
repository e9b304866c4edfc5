"""Tunable functions whose speed is scripted: a config takes the time that its last call passed to `takes`."""

import os
import signal

import torch

import foretune
from foretune.kernels.backends.base import Timer

_latest = [1.0]


def takes(microseconds):
    _latest[0] = microseconds


class ScriptedTimer(Timer):
    def sampler(self, call, tensors):
        takes(100.0)
        call(*tensors)
        return lambda time=_latest[0]: time


def rows(key, dtype, device):
    return {"x": torch.randn(key["x"], dtype=dtype, device=device)}


@foretune.tunable(space={"way": ["sound", "wrong", "raises", "crashes"]}, key=["x"], inputs=rows, probe=[])
def fragile(x, *, way="sound"):
    if way == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    return x * {"sound": 2, "wrong": 3}[way]
