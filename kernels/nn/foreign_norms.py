"""Our `forward` for transformers' RMSNorm classes.

They differ from torch's `rms_norm`, and from each other, in where they round and in what mixed dtypes give. So every
call that doesn't run our kernel runs the class's own `forward`.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from foretune.kernels.factory import CallSite
from foretune.kernels.nn.norm_probe import ANOTHER_FUNCTION, Form, calls_of, form_of, is_changed_by
from foretune.kernels.nn.standing_in import SUBCLASSES, forward_of
from foretune.kernels.ops import Options, Scalars, row_ops
from foretune.kernels.ops.base import NodeAdjustments
from foretune.kernels.ops.references import as_shipped
from foretune.kernels.ops.torchs_graph import Argument, adjustments_to_match
from foretune.kernels.torch_internals import PLAIN_TYPES


class _Tensors(tuple[Tensor, ...]):
    """A call's tensors, with the module that made the call."""

    original: type
    module: nn.Module
    form: Form


class _NormSite(CallSite):
    def by_torch(self, tensors: Any, scalars: Scalars, options: Options) -> Any:
        return forward_of(tensors.original)(tensors.module, tensors[0])

    def adjustments(self, tensors: Any, options: Options) -> NodeAdjustments:
        x = tensors[0]
        return _adjustments(tensors.form, x.shape[-1], x.dtype, x.device, *[each.requires_grad for each in tensors])


@functools.lru_cache(maxsize=1024)
def _adjustments(form: Form, width: int, dtype: torch.dtype, device: torch.device, *needs: bool) -> NodeAdjustments:
    arguments = [Argument(shape, dtype, needed) for shape, needed in zip([(2, width), (width,)], needs, strict=False)]
    return adjustments_to_match(form.original, arguments, device)._replace(copied_results=())


_site = _NormSite(row_ops.rms_norm)


def forward(original: type, module: Any, x: Tensor) -> Any:
    """It asks for the verdict at each call, since a setting may change, or a pickle meet another transformers."""
    if type(module) in (original, SUBCLASSES.get(original)) or not is_changed_by(type(module), original):
        weight = getattr(module, "weight", None)
        form = form_of(original, module, weight) if weight is None or type(weight) in PLAIN_TYPES else None
        if isinstance(form, Form):
            call = _site.op.bind(x, x.shape[-1:], weight if form.has_weight else None, form.eps)
            tensors = _Tensors(call.tensors)
            tensors.original, tensors.module, tensors.form = original, module, form
            return _site.call(tensors, call.scalars, call.options)
    return forward_of(original)(module, x)


def difference(module: nn.Module) -> str | None:
    """What keeps an unpatched norm from being `rms_norm`, if anything does."""
    kind, weight = type(module), getattr(module, "weight", None)
    for owner, name in ((kind, "forward"), *calls_of(kind)):
        if not as_shipped(owner, name):
            return f"can't be checked while {owner.__name__}.{name} is replaced"
    if not isinstance(weight, Tensor | None):
        return ANOTHER_FUNCTION
    form = form_of(kind, module, weight)
    return None if isinstance(form, Form) else form
