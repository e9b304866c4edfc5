"""Whose kernels a patched module will run, as far as that can be told without calling it."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from foretune.kernels import backends
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.configs.lookup import explain_choice, has_verdict
from foretune.kernels.dtypes import DTYPES, dtype_name
from foretune.kernels.modes import current_mode
from foretune.kernels.nn.foreign import reads_in_place
from foretune.kernels.ops import get_op, matmul
from foretune.kernels.problem import Problem
from foretune.kernels.torch_internals import is_strided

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
        # Strict mode only refuses, and changes no choice.
        (name, k, n), model, mode = self.product, backend.identify(self.device), mode.replace("strict", "tuned")
        choices = {m: explain_choice(Problem(name, dtype_name(self.dtype), (m, k, n)), model, mode) for m in _ROWS}
        runs = [list(run) for is_ours, run in itertools.groupby(_ROWS, lambda m: not choices[m].uses_torch) if is_ours]
        if runs == [_ROWS]:
            return "our kernels"
        is_settled = all(has_verdict(choice.entry, get_op(name)) for choice in choices.values() if choice.uses_torch)
        why = "which tuning found faster" if is_settled else "until tuning finds ours faster"
        if not runs:
            return f"torch's kernels, {why}"
        spans = " or ".join(str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)
        return f"our kernels at about {spans} row{'s' * (runs != [[1]])}; otherwise torch's, {why}"


def files_for(outlooks: Iterable[Outlook]) -> list[str]:
    """A line for each device, which names its config files."""
    devices = dict.fromkeys(outlook.device for outlook in outlooks if current_mode() in ("tuned", "strict"))
    models = (backend.identify(device) for device in devices if (backend := backends.backend_for(device)))
    return [str(in_force(model)) for model in dict.fromkeys(models)]


def outlook_for(module: nn.Module, model: nn.Module) -> Outlook:
    """A module with no parameters is taken to get tensors like the model's first."""
    weight: Any = getattr(module, "weight", None)
    is_in_out = type(module).__name__ == "Conv1D"
    if (is_in_out or isinstance(module, nn.Linear)) and is_strided(weight) and weight.dim() == 2 and weight.numel():
        tensors = (weight,) * (2 if getattr(module, "bias", None) is None else 3)
        op = (matmul.linear_in_out if is_in_out else matmul.linear).variant_for(tensors)
        k, n = weight.shape if is_in_out else weight.shape[::-1]
        return Outlook(weight.dtype, weight.device, (op.name, k, n), is_in_out and not reads_in_place(weight))
    parameters = itertools.chain(module.parameters(), model.parameters(), [torch.empty(0, device="cpu")])
    return next(Outlook(x.dtype, x.device) for x in parameters if x.is_floating_point())
