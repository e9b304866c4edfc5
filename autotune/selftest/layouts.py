"""Awkward ways to make a call. Each takes a kernel's `call` and then a `Run`'s arguments, and fills `out`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foretune.autotune.failures import WrongResultError
from foretune.kernels.ops import Options, Scalars
from foretune.kernels.ops.geometry import Tensors, as_tuple

KernelCall = Callable[..., Any]
Way = Callable[[KernelCall, Tensors, Scalars, Options, Any], object]

# A few milliseconds of a GPU's clock.
_DELAY_CYCLES = 10_000_000


def with_inputs(lay_out: Callable[[Tensor], Tensor]) -> Way:
    """The way that first passes each input through `lay_out`."""
    return lambda call, tensors, *rest: call(tuple(map(lay_out, tensors)), *rest)


def _gap(x: Tensor) -> float:
    """What lies between the elements of `x`, so that a read from there shows in the result."""
    return torch.nan if x.is_floating_point() else -1


def misaligned(x: Tensor) -> Tensor:
    return x.new_full((x.numel() + 2,), _gap(x))[1:-1].view(x.shape).copy_(x)


def stepped(x: Tensor) -> Tensor:
    return x.new_full((*x.shape, 2), _gap(x))[..., 0].copy_(x)


def padded(x: Tensor) -> Tensor:
    return x.new_full((*x.shape[:-1], x.shape[-1] + 3), _gap(x))[..., :-3].copy_(x)


def transposed(x: Tensor) -> Tensor:
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def fresh_output(call: KernelCall, tensors: Tensors, scalars: Scalars, options: Options, out: Any) -> None:
    for result, each in zip(as_tuple(call(tensors, scalars, options)), as_tuple(out), strict=True):
        if (result.shape, result.dtype, result.device) != (each.shape, each.dtype, each.device):
            raise WrongResultError(f"its result is {result.dtype} {list(result.shape)} on {result.device}")
        each.copy_(result)


def stepped_output(call: KernelCall, tensors: Tensors, scalars: Scalars, options: Options, out: Any) -> None:
    pairs = [torch.stack([each, each], dim=-1) for each in as_tuple(out)]
    call(tensors, scalars, options, tuple(pair[..., 0] for pair in pairs) if pairs[1:] else pairs[0][..., 0])
    for pair, each in zip(pairs, as_tuple(out), strict=True):
        if not torch.equal(pair[..., 1], each):
            raise WrongResultError("it wrote between the elements of its output")
        each.copy_(pair[..., 0])


def in_place(call: KernelCall, tensors: Tensors, scalars: Scalars, options: Options, out: Any) -> None:
    call((out.copy_(tensors[0]), *tensors[1:]), scalars, options, out)


def side_stream(call: KernelCall, tensors: Tensors, scalars: Scalars, options: Options, out: Any) -> None:
    """The inputs arrive late on the side stream, so a kernel on any other stream reads zeros."""
    late, device = tuple(map(torch.zeros_like, tensors)), tensors[0].device
    call(late, scalars, options)  # A compile would outlast the delay.
    stream = torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        torch.cuda._sleep(_DELAY_CYCLES)
        _copy_all(late, tensors)
        call(late, scalars, options, out)
    torch.cuda.synchronize(device)


def graph_capture(call: KernelCall, tensors: Tensors, scalars: Scalars, options: Options, out: Any) -> None:
    """The inputs arrive after the capture, so only a replay can give the right output."""
    late, device = tuple(map(torch.zeros_like, tensors)), tensors[0].device
    call(late, scalars, options)
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # A capture that fails doesn't restore the current stream, and the next checks would run on this one.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
            call(late, scalars, options, out)
        _copy_all(late, tensors)
        graph.replay()
        torch.cuda.synchronize()


def _copy_all(targets: Tensors, sources: Tensors) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
