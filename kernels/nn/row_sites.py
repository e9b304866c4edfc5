"""The call sites of the row-wise modules, which `patch` left alone in version 0.1.0.

A program that was tuned then has no entry for them, and must still pass in strict mode. So they are strict only once
the user's own files have a row-wise entry. That is decided when a plan is made, and costs a call nothing.
"""

import functools
from typing import Any

import torch

from foretune.kernels import folders
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.configs.lookup import Choice, choose
from foretune.kernels.configs.namesakes import op_of
from foretune.kernels.errors import NotTunedError
from foretune.kernels.factory import CallSite
from foretune.kernels.ops import Op
from foretune.kernels.ops.rowwise import Rowwise


class RowSite(CallSite):
    """Runs a module's calls of one op, and those of their backward passes."""

    def run_backward(self, op: Op, *call: Any) -> Any:
        return row_site(op).call(*call)

    def _look_up(self, op: Op, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Choice:
        try:
            return super()._look_up(op, dtype, shape, model)
        except NotTunedError:
            if _has_tuned_rows(model):
                raise
        return choose(op, dtype, shape, model, "tuned", may_lag=True)


@functools.cache
def row_site(op: Op) -> RowSite:
    """The site that modules share for `op`."""
    return RowSite(op)


def _has_tuned_rows(model: DeviceModel) -> bool:
    entries = in_force(model, may_lag=True).entries()
    return any(isinstance(op_of(entry), Rowwise) and path.parent != folders.SHIPPED for entry, path in entries)
