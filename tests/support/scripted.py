"""A kernel called `scripted`, whose times and faults are read from a file, in the tuner and in its worker.

Its one knob is `block`, and its default is the first. Each step is logged as `shape step block pid`.
"""

import ctypes
import itertools
import json
import os
import random
import tempfile
import threading
from pathlib import Path

from foretune.autotune.failures import WrongResultError
from foretune.autotune.session import device
from foretune.autotune.targets.base import DeviceProblem, Timed
from foretune.autotune.targets.registry import RUNNERS
from foretune.kernels.backends.base import Timer
from foretune.kernels.ops.registry import register
from foretune.kernels.problem import Kind
from foretune.kernels.spec import KernelSpec, KnobSpace

VARIABLE = "SCRIPTED_KERNEL"

if VARIABLE in os.environ:  # A tuner that a test started takes its locks in that test's folder.
    device._LOCK_FOLDER = tempfile.gettempdir()


class Script:
    """`times` maps a block, "torch" or "fallback" to a time, or to a list of readings whose last repeats.

    `faults` maps "step block" or "shape step block" to what happens then. `host` is like `times`. `slopes` maps a
    block to the time that it adds for each unit of size. `busy` is a problem's first and last disturbed samples, and
    the factor by which each block is slowed meanwhile.
    """

    def __init__(self, folder):
        self.path, self.log = Path(folder, "script.json"), Path(folder, "steps.log")

    def write(self, times, **fields):
        self.path.write_text(json.dumps({"times": times, **fields}))

    def read(self):
        return json.loads(self.path.read_text())

    def steps(self, step):
        """Each (shape, block, pid) for which `step` was taken."""
        lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        return [(int(shape), block, int(pid)) for shape, name, block, pid in map(str.split, lines) if name == step]

    def blocks(self, step):
        return [block for _, block, _ in self.steps(step)]


def _raise(error):
    raise error


_FAULTS = {
    "segfault": lambda: ctypes.string_at(0),
    # Holding the interpreter's lock, so that nothing inside the process can end it.
    "hang": lambda: ctypes.PyDLL(None).pause(),
    "wait": threading.Event().wait,
    "wrong": lambda: _raise(WrongResultError("element 7 is 1, not 2")),
    "illegal": lambda: _raise(RuntimeError("CUDA error: an illegal memory access was encountered")),
    "memory": lambda: _raise(MemoryError()),
    "error": lambda: _raise(ValueError("no such tile")),
    "interrupt": lambda: _raise(KeyboardInterrupt()),
}


class ScriptedProblem(DeviceProblem, Timer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._script = Script(os.environ[VARIABLE])
        self._fields = self._script.read()
        self.time_limit_s = self._fields.get("time_limit_s", 60)
        self._readings, self._noise, self._samples = {}, random.Random(0), itertools.count()

    def _step(self, step, block):
        with self._script.log.open("a") as log:
            log.write(f"{self.problem.shape[0]} {step} {block} {os.getpid()}\n")
        faults = self._fields.get("faults", {})
        if fault := faults.get(f"{step} {block}") or faults.get(f"{self.problem.shape[0]} {step} {block}"):
            _FAULTS[fault]()

    def remark(self):
        return self._fields.get("remark", "")

    def open(self):
        self._step("open", 0)

    def screen(self):
        return [({"block": block}, "it spills") for block in self._fields.get("spills", ())]

    def verify(self, config):
        self._step("verify", config["block"])

    def confirm(self, config):
        self._step("confirm", config["block"])

    def timed(self, config):
        return Timed(lambda: str(config["block"]), ())

    def baseline(self):
        self._in_finals = True
        return Timed(lambda: "torch", ()) if "torch" in self._fields["times"] else None

    def fallback(self):
        return Timed(lambda: "fallback", ()) if "fallback" in self._fields["times"] else self.baseline()

    def timer(self):
        return self

    def sampler(self, call, tensors):
        block = call()
        times = self._fields["times"][block]
        times = times if isinstance(times, list) else [times]
        readings = self._readings.setdefault(block, itertools.chain(times, itertools.repeat(times[-1])))

        def sample():
            self._step("race" if hasattr(self, "_in_finals") else "sample", block)
            growth = self._fields.get("slopes", {}).get(block, 0) * self.problem.shape[0]
            first, last, factors = self._fields.get("busy", (0, 0, {}))
            slowdown = factors.get(block, 1) if first <= next(self._samples) <= last else 1
            return slowdown * (next(readings) + growth) * self._noise.lognormvariate(0, self._fields.get("noise", 0))

        return sample

    def host_sampler(self, call, tensors):
        return (lambda: self._fields["host"][call()]) if "host" in self._fields else None


class ScriptedSpec(KernelSpec):
    name, needs_evidence = "scripted", False

    @property
    def _fields(self):
        return Script(os.environ[VARIABLE]).read()

    def _blocks(self):
        return [int(block) for block in self._fields["times"] if block.isdigit()]

    def problems(self, dtypes, shapes):
        return [
            Kind.parse(self.name, dtype).at(shape) for dtype in dtypes or ["float32"] for shape in shapes or [(100,)]
        ]

    def space(self, problem, model):
        if self._fields.get("as_space"):
            return KnobSpace({"block": self._blocks()}, lambda config: config["block"] % 3)
        return [{"block": block} for block in self._blocks()]

    def default(self, problem, model):
        return {"block": self._blocks()[0]}

    def fingerprint(self, problem, model):
        return self._fields.get("hash", "first")


RUNNERS[ScriptedSpec] = ScriptedProblem
if VARIABLE in os.environ:
    register(ScriptedSpec())
