"""`torch.compile` at its best: specialised to the shapes, compiled whole, and never quietly eager."""

import types
from collections.abc import Callable

import torch
from torch import Tensor

from foretune.kernels.errors import ForetuneError


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function` under `torch.compile`. It compiles in its first call, through Inductor's own disk cache."""

    def call(*tensors: Tensor) -> Tensor:
        # Tracing removes this branch. It is only ever taken if Dynamo gave up or is switched off.
        if not torch.compiler.is_compiling():
            raise ForetuneError("torch.compile ran the function eagerly; is TORCHDYNAMO_DISABLE set?")
        return function(*tensors)

    # Dynamo keeps guards and counts recompiles by code object. With a shared one, each case would pay for
    # checking the earlier cases' guards, and the ninth would pass the recompile limit.
    alone = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(alone, fullgraph=True, dynamic=False)
