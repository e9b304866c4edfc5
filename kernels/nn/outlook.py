"""Whose kernels a patched module will run, as far as that can be told without calling it."""

import itertools
from typing import NamedTuple

import torch
from torch import nn

from foretune.kernels import backends
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.lookup import explain_choice, has_verdict
from foretune.kernels.dtypes import DTYPES, dtype_name
from foretune.kernels.modes import current_mode
from foretune.kernels.nn.foreign import reads_in_place
from foretune.kernels.ops import Op, get_op, matmul
from foretune.kernels.problem import Problem
from foretune.kernels.torch_internals import PLAIN_TYPES

_ROWS = [2**power for power in range(13)]


class Outlook(NamedTuple):
    """What decides it. A linear layer also has its product's op, with k and n."""

    dtype: torch.dtype
    device: torch.device
    product: tuple[str, int, int] | None = None
    needs_copy: bool = False

    def __str__(self) -> str:
        """By the files and the mode as they are now."""
        backend, mode = backends.backend_for(self.device), current_mode()
        if mode == "torch":
            return "torch's kernels, since the mode is torch"
        if backend is None or self.dtype not in DTYPES:
            lacking = dtype_name(self.dtype) if backend else self.device.type
            return f"torch's kernels, since we have none for {lacking}"
        if self.needs_copy:
            return "torch's kernels, since ours would copy the transposed weight at each call"
        if self.product is None:
            return "our kernels, except at sizes where tuning has found torch's faster"
        (name, k, n), model = self.product, backend.identify(self.device)
        verdicts = {m: _verdict(get_op(name), self.dtype, (m, k, n), model, mode) for m in _ROWS}
        runs = [list(run) for is_ours, run in itertools.groupby(_ROWS, lambda m: verdicts[m][0]) if is_ours]
        if runs == [_ROWS]:
            return "our kernels"
        is_settled = all(is_ours or is_timed for is_ours, is_timed in verdicts.values())
        why = "which tuning found faster" if is_settled else "until tuning finds ours faster"
        if not runs:
            return f"torch's kernels, {why}"
        spans = " or ".join(str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)
        return f"our kernels at about {spans} row{'s' * (runs != [[1]])}; otherwise torch's, {why}"


def outlook_for(module: nn.Module, model: nn.Module) -> Outlook:
    """A module with no parameters is taken to get tensors like the model's first."""
    parameters = (x for x in itertools.chain(module.parameters(), model.parameters()) if x.is_floating_point())
    like = next(parameters, None)
    outlook = (
        Outlook(torch.get_default_dtype(), torch.device("cpu")) if like is None else Outlook(like.dtype, like.device)
    )
    weight, is_in_out = getattr(module, "weight", None), type(module).__name__ == "Conv1D"
    if not (is_in_out or isinstance(module, nn.Linear)) or type(weight) not in PLAIN_TYPES:
        return outlook
    assert weight is not None
    if weight.layout != torch.strided or weight.dim() != 2 or not weight.numel():
        return outlook
    tensors = (weight,) * (2 if getattr(module, "bias", None) is None else 3)
    op = (matmul.linear_in_out if is_in_out else matmul.linear).variant_for(tensors)
    k, n = weight.shape if is_in_out else weight.shape[::-1]
    return Outlook(weight.dtype, weight.device, (op.name, k, n), is_in_out and not reads_in_place(weight))


def _verdict(op: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel, mode: str) -> tuple[bool, bool]:
    """Whether the call is ours, and whether an entry says so. Strict mode only refuses, and changes no choice."""
    choice = explain_choice(Problem(op.name, dtype_name(dtype), shape), model, "tuned" if mode == "strict" else mode)
    return not choice.uses_torch, has_verdict(choice.entry, op)
