"""Small Triton kernels as users write them, and a machine to tune them on that has no GPU."""

import contextlib
import gc
import os
import sys
from unittest import mock

import torch
import triton
import triton.language as tl

import foretune
from foretune.autotune.targets.base import DeviceProblem
from foretune.autotune.targets.triton_kernel import InputsProblem
from foretune.kernels import errors
from foretune.kernels.backends.base import Timer
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.factory import forget_plans
from foretune.kernels.ops import registry
from foretune.kernels.triton_kernels import tunable_spec
from foretune.kernels.triton_kernels.definition import TritonSpec, name_of
from foretune.kernels.triton_kernels.source import layers_of, source_hash
from support.problems import problem_of
from support.recording_driver import H100, interpreting

HONEST, IDLE, OFF_BY_ONE, OVERRUNS, EDITS_INPUT, SKIPS_TAIL = range(6)


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = 0):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < (n // BLOCK * BLOCK if FAULT == 5 else n)
    value = tl.load(x + i, inside) * 2
    if FAULT != 1:
        tl.store(out + i, value + (FAULT == 2), inside)
    if FAULT == 3:
        tl.store(out + n, 0.0)
    if FAULT == 4:
        tl.store(x + i, value, inside)


@triton.jit
def accumulate(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(out + i, i < n) + tl.load(x + i, i < n), i < n)


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def inputs(key, dtype, device):
    x = torch.randn(key["n"], device=device).to(dtype)
    return {"grid": grid, "x": x, "out": torch.empty_like(x), "n": key["n"]}


def doubled(args):
    return {"out": args["x"] * 2}


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def stored(block, **knobs):
    return {"BLOCK": block, "num_warps": 4, "num_ctas": 1, "num_stages": 3, **knobs}


def define(kernel=double, **options):
    usual = {"key": ["n"], "inputs": inputs, "reference": doubled}
    if "space" not in options:
        usual["configs"] = blocks(32, 64, 128)
    return foretune.tunable(**usual | options)(kernel)


def do_nothing(*args, **kwargs):
    pass


def no_timing(*args, **kwargs):
    raise AssertionError("Triton's autotuner timed a config")


def autotuned(configs=None, kernel=double, **options):
    return triton.autotune(configs or blocks(32, 64, 128), **{"key": ["n"], "do_bench": no_timing} | options)(kernel)


def sized(kernel, n):
    """The problem that tuning inside a program gives a launch on `n` elements. `kernel` may be its name."""
    name = kernel if isinstance(kernel, str) else name_of(kernel)
    return problem_of(name, "float32:+numel+grid", (n, triton.next_power_of_2(n), 1))


@contextlib.contextmanager
def patched():
    """A stand-in GPU with `patch_triton` in force. Gives a list of the keyword arguments of each launch."""
    launches = []
    with own_registry(), interpreting(), mock.patch.object(errors, "_warned", set()):
        interpreted = triton.JITFunction.run

        def run(kernel, *args, **kwargs):
            launches.append(kwargs)
            return interpreted(kernel, *args, **kwargs)

        with mock.patch.object(triton.JITFunction, "run", run):
            foretune.patch_triton()
            try:
                yield launches
            finally:
                foretune.unpatch_triton()


def launch(kernel, n, dtype=torch.float32):
    """Launch a kernel that doubles, check its output, and return the block that it used."""
    x = torch.arange(n).to(dtype)
    out = torch.zeros_like(x)
    kernel[grid](x, out, n)
    assert torch.equal(out, 2 * x)
    return kernel.best_config.kwargs["BLOCK"]


def as_tuned(problem):
    """What tuning a well-written kernel records: its code's hash, and with `inputs` a span to 4 times its sizes."""
    if isinstance(kernel := registry.find(problem.op), TritonSpec):
        code = kernel.kernel_hash
    else:
        module, _, variable = problem.op.partition("-")[0].rpartition(".")
        kernel = getattr(sys.modules.get(module), variable, double)
        code = source_hash(layers_of(kernel)[-1])
    span = SizeRange((1,) * len(problem.shape), tuple(4 * size for size in problem.shape))
    return {"kernel_hash": code, "checked": span if problem.shape and not problem.unkeyed else None}


def save(folder, configs, model=H100, **fields):
    """Write an entry for each problem in `configs`."""
    entries = [Entry(problem, knobs, **as_tuned(problem) | fields) for problem, knobs in configs.items()]
    path = save_entries(folder, model, entries)
    forget_plans()
    return path


class ScriptedTimer(Timer):
    """Runs a call twice, as a timer would many times, and reports `cost` of the knobs that reached Triton.

    The kernel itself runs only if `runs` is set, since the interpreter is slow.
    """

    def __init__(self, cost):
        self.cost, self.timed, self.runs = cost, [], False

    def sampler(self, call, tensors):
        real, launches = triton.JITFunction.run, []

        def run(*args, **kwargs):
            launches.append(kwargs)
            return real(*args, **kwargs) if self.runs else None

        with mock.patch.object(triton.JITFunction, "run", run):
            call(*tensors)
            call(*tensors)
        settings = launches[-1]
        self.timed.append(settings)
        time = self.cost(settings)
        return lambda: time


def without_probes(monkeypatch):
    """Entries get no span. Probing takes most of the time of tuning in the interpreter."""
    monkeypatch.setattr(InputsProblem, "free_axes", lambda subject: [])


@contextlib.contextmanager
def own_registry():
    """Kernels that are defined inside are forgotten afterwards.

    They are new, so the search for their heuristics can pass over the millions of objects that the tests have frozen.
    """
    with (
        mock.patch.object(registry, "_OPS", {op.name: op for op in registry.all_ops()}),
        mock.patch.object(tunable_spec, "all_objects", gc.get_objects),
    ):
        yield


_for_good = contextlib.ExitStack()


def pretend_in_worker(tuner, cost):
    """In any process but `tuner`, interpret kernels and time them by `cost` from here on."""
    if os.getpid() != tuner:
        _for_good.enter_context(interpreting())
        _for_good.enter_context(mock.patch.object(DeviceProblem, "timer", return_value=ScriptedTimer(cost)))
