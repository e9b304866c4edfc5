"""Suites that set our kernels beside eager torch and `torch.compile`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from foretune.autotune.benchmarks.compare import SharedMemory, compare, compiled, in_force
from foretune.autotune.benchmarks.harness import (
    MODEL_SHAPES,
    PROMPT,
    WIDE_PROMPT,
    Bench,
    Function,
    Plan,
    Timed,
    ordinary_call,
)
from foretune.autotune.benchmarks.memory import peak_tensor_bytes
from foretune.autotune.benchmarks.results import Chart, Row, Summary, elements, mean_and_worst, suite, versus
from foretune.kernels.modes import mode
from foretune.kernels.ops.activations import ACTIVATIONS
from foretune.kernels.ops.geometry import as_tuple

LINEAR_SHAPE = (128, 256, 256)

_RIVALS = {"vs_torch": "eager torch", "vs_compiled": "torch.compile"}
_OVER_EAGER = Chart("vs_torch", "Speed-up over eager torch", "{op} {shape}", logarithmic=True)
_OVER_BEST = _OVER_EAGER._replace(
    figure=lambda row: row.get("vs_best") or row["vs_torch"], caption="Speed-up over the fastest rival"
)


def fills_a_gpu(row: Row) -> bool:
    return elements(row) >= 64 * 2**20


def _beside_torch(bench: Bench, plan: Plan, fills: bool = False) -> Iterator[Row]:
    for case in bench.cases(plan, filling=True):
        yield from compare(bench, [(case, None)], bench.compiles, fills)


def _speed_ups(subject: str) -> list[Summary]:
    return [Summary(f"{subject} over {rival}, geometric mean", figure) for figure, rival in _RIVALS.items()]


def _by_size() -> Iterator[Summary]:
    for figure, rival in {"vs_best": "the faster of eager and torch.compile", **_RIVALS}.items():
        yield from mean_and_worst(f"4M and up, over {rival}:", figure, lambda row: elements(row) >= 2**22)
        yield Summary(f"under 4M, over {rival}: geometric mean", figure, where=lambda row: elements(row) < 2**22)
    yield from mean_and_worst("64M and up, over eager torch:", "vs_torch", fills_a_gpu)
    yield Summary("{op} at 64M and up, share of copy bandwidth: worst case", "of_copy", min, fills_a_gpu, "share")


@suite(_OVER_BEST._replace(bars="{op}", panels="{shape}"), *_by_size())
def activations(bench: Bench) -> Iterator[Row]:
    """How fast is each activation, beside eager torch and torch.compile?"""
    return _beside_torch(bench, dict.fromkeys(ACTIVATIONS, MODEL_SHAPES))


@suite(_OVER_EAGER, *_speed_ups("{op}"))
def flat_ops(bench: Bench) -> Iterator[Row]:
    """How fast are the small, memory-bound ops of a training step, with a plain fill as the floor?"""
    plan: Plan = {
        "relu": [(401_408,), (200_704,), (100_352,), (4096,)],
        "bias_add": [(25088, 16), (6272, 32)],
        "sum": [(1, 25088, 16), (1, 6272, 32)],
        "amax": [(32, 4, 1), (1024, 4096, 1)],
    }
    return _beside_torch(bench, plan, fills=True)


@suite(_OVER_EAGER, *_speed_ups("{op}"))
def fused(bench: Bench) -> Iterator[Row]:
    """What does one pass over memory gain, where eager torch makes two?"""
    gated = {"silu_and_mul": [WIDE_PROMPT], "gelu_and_mul": [WIDE_PROMPT]}
    return _beside_torch(bench, gated | {"bias_add_relu": [(25088, 16), (6272, 32)], "bias_add_gelu": [PROMPT]})


# Many CPUs have no half-precision matrix instructions, so one mean over the dtypes would describe none.
@suite(_OVER_EAGER, *_speed_ups("{dtype}"))
def linear(bench: Bench) -> Iterator[Row]:
    """How does our matrix kernel stand against the vendor's library?"""
    return _beside_torch(bench, {"linear": [LINEAR_SHAPE]})


@suite(
    _OVER_EAGER._replace(panels="{mode}"),
    Summary("mode {mode}: cases that ran our kernel", lambda row: row["ran"] == "kernel", sum, unit="count"),
    Summary("mode {mode}, those over eager torch: geometric mean", "vs_torch", where=lambda r: r["ran"] == "kernel"),
    Summary("mode {mode}, all over eager torch: worst case", "vs_torch", min),
)
def memory_bound(bench: Bench) -> Iterator[Row]:
    """Do the cheapest activations keep up with torch in ordinary calls, tuned and untuned?"""
    # From a size that fits in two cores' caches to one that is past what malloc reuses.
    plan = dict.fromkeys(("relu", "leaky_relu", "hardtanh"), ((256, 4096), PROMPT, (2752, 4096)))
    for case in bench.cases(plan, (torch.bfloat16, torch.float32)):
        inputs = SharedMemory(bench.device, case).inputs(case)
        for name in ("tuned", "default"):
            with mode(name):
                timings = bench.time({"ours": (ordinary_call(case), inputs), "torch": (case.reference, inputs)})
            labels = case.labels | {"mode": name, "ran": "torch" if bench.choice(case, name).uses_torch else "kernel"}
            yield labels | versus(*timings.values()) | in_force(bench, case, name)


@suite(
    _OVER_BEST,
    Summary("forward alone over the fastest rival, geometric mean", "vs_best"),
    Summary("forward and one read over the fastest rival, worst case", "vs_best_with_read", min),
    Summary("forward and backward over eager, geometric mean", "vs_torch_both_passes"),
    Summary("peak memory of cross_entropy over its logits and their gradient", "peak", max),
)
def rows(bench: Bench) -> Iterator[Row]:
    """What do softmax, the norms and cross-entropy gain by reading each row from memory once?"""
    ops = ("softmax", "log_softmax", "layer_norm", "rms_norm", "add_rms_norm", "cross_entropy")
    for case in bench.cases(dict.fromkeys(ops, ((4096, 1024), (64, 32000))), filling=True):
        memory = SharedMemory(bench.device, case)
        inputs, rivals = memory.inputs(case), {"torch": case.reference}
        if bench.compiles:
            rivals["compiled"] = compiled(case.reference, *inputs)
        sides = {"ours": bench.call(case), **rivals}
        calls: dict[tuple[str, str], Timed] = {("alone", "copy"): memory.copy(case)}
        calls |= {(how, side): (call, inputs) for how in ("alone", "read") for side, call in sides.items()}
        if case.op.backward:
            grads = tuple(map(torch.ones_like, as_tuple(case.reference(*inputs))))
            for side in ("ours", "torch"):
                calls["step", side] = partial(_both_passes, sides[side], len(grads)), (*grads, *inputs)
        timings = bench.time(calls, alone=[name for name in calls if name[0] != "read"])
        gains = {name: timing.over(timings[name[0], "ours"]).median for name, timing in timings.items()}
        row = case.labels | versus(timings["alone", "ours"], timings["alone", "torch"])
        row |= {f"vs_{side}": gains["alone", side] for side in rivals}
        row["vs_best"] = min(gains["alone", side] for side in rivals)
        row["vs_best_with_read"] = min(gains["read", side] for side in rivals)
        row["of_copy"] = gains["alone", "copy"]
        if case.op.backward:
            row["vs_torch_both_passes"] = gains["step", "torch"]
        if case.op.name == "cross_entropy":
            (step, tensors), logits = calls["step", "ours"], inputs[0].nbytes
            row["peak"] = (logits + peak_tensor_bytes(partial(step, *tensors), bench.device)) / (2 * logits)
        yield row | in_force(bench, case)


def _both_passes(function: Function, results: int, *tensors: Tensor) -> object:
    """`tensors` are the results' gradients, and then the inputs."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors[results:]]
    with torch.enable_grad():
        return torch.autograd.grad(function(*inputs), [x for x in inputs if x.requires_grad], tensors[:results])
