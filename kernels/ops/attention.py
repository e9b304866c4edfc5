"""The attention family: `scaled_dot_product_attention`, and its variants for causal and masked calls. Forward only."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.ops import tolerance
from foretune.kernels.ops.base import Example, Op
from foretune.kernels.ops.geometry import Arrangement, Output, Tensors, dense_strides
from foretune.kernels.ops.parameters import Call, Options
from foretune.kernels.ops.references import torchs
from foretune.kernels.ops.registry import register

# With no more rows than this, a problem is taken for one step of generation.
_MOST_ROWS_OF_A_STEP = 16

_torchs_attention = torchs(F, "scaled_dot_product_attention")


class Heads(NamedTuple):
    """An attention call. Each of a batch's `heads` has its own keys and values, and `group` heads of queries."""

    batch: int
    heads: int
    group: int
    queries: int
    keys: int
    width: int
    value_width: int
    is_causal: bool
    gives_logsumexp: bool
    scale: float
    mask_dtype: torch.dtype | None
    strides: Shape
    """Along batch, head and position, for the output, query, key, value and mask. Each is dense along its last axis."""


@dataclass(eq=False)
class Attention(Op):
    """`softmax(query @ key.T * scale + mask) @ value`. A call has three tensors, or four with a mask.

    A problem's `heads` are those of the keys, in the whole batch. Its `rows` are all the queries that read one of them.
    """

    form: str = ""
    """That of the call which stands for a problem: plain, `causal` or `masked`."""

    family = "attention"
    axes = ("heads", "rows", "keys", "width")
    default_shapes = ((3, 3, 1024, 64), (12, 128, 128, 64))
    is_opaque = True

    def covers(self, tensors: Tensors, options: Options) -> bool:
        return _is_plain(tensors, *options[:4]) and _is_fused(tensors)

    def takes_dtypes(self, tensors: Tensors) -> bool:
        mask_dtypes = torch.bool, torch.float32, tensors[0].dtype
        return super().takes_dtypes(tensors[:3]) and all(mask.dtype in mask_dtypes for mask in tensors[3:])

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        if not _is_plain(tensors, *options[:4]):
            return None
        query, key, value, *mask = tensors
        (batch, query_heads, queries, width), (_, heads, keys, _) = query.shape, key.shape
        _, is_causal, scale, *_ = options
        shape, group = (batch, query_heads, queries, value.shape[3]), query_heads // heads
        output = Output(shape, torch.empty_like(query).stride() if _is_fused(tensors) else dense_strides(shape))
        of_mask = mask[0].expand(*shape[:3], keys).stride() if mask else (0, 0, 0)
        strides = *output.strides[:3], *query.stride()[:3], *key.stride()[:3], *value.stride()[:3], *of_mask[:3]
        sizes, mask_dtype = (batch, heads, group, queries, keys, width, shape[3]), mask[0].dtype if mask else None
        geometry = Heads(*sizes, is_causal, False, scale or width**-0.5, mask_dtype, strides)
        return Arrangement((batch * heads, group * queries, keys, width), geometry, (output,))

    def on_meta(self, call: Call) -> Any:
        # On the meta device torch takes its unfused path, whose result lies another way than a CPU's.
        return torch.empty_like(call.tensors[0]) if self.covers(call.tensors, call.options) else super().on_meta(call)

    def variant_for(self, tensors: Tensors, options: Options = ()) -> Op:
        return _VARIANTS["masked" if len(tensors) == 4 else "causal" if options[1] else ""]

    def example(self, shape: Shape) -> Example:
        """As a language model makes the call, since torch's speed depends on how the rows are shared among heads."""
        heads, rows, keys, width = shape
        if self.form == "causal":
            group = 1 if rows % keys else rows // keys
        else:
            group = rows if rows <= _MOST_ROWS_OF_A_STEP and not self.form else 1
        query, key = (heads, group, rows // group, width), (heads, 1, keys, width)
        mask = (1, 1, rows, keys) if self.form == "masked" else None
        return self.example_call(query, key, key, mask, is_causal=self.form == "causal", enable_gqa=True)

    def traffic(self, shape: Shape) -> int:
        heads, rows, keys, width = shape
        return 2 * heads * (rows + keys) * width + rows * keys * (self.form == "masked")

    def flops(self, shape: Shape) -> int:
        return (2 if self.form == "causal" else 4) * math.prod(shape)

    def answers(self, call: Call) -> list[tolerance.Answers]:
        """In bfloat16 a kernel may round the weights before it applies them, as torch does."""
        ((values, allowance),) = super().answers(call)
        if call.tensors[0].dtype == torch.bfloat16:
            (torchs,) = tolerance.computed_in(self.reference, call, torch.bfloat16)
            allowance = allowance + 2 * tolerance.finite(torchs - values[0]).max()
        return [tolerance.Answers(values, allowance)]

    def plant_specials(self, tensors: Tensors) -> None:
        query, _, value, *mask = tensors
        query[0, 0, 0, 0], value[-1, -1, 0, -1] = torch.nan, torch.inf
        for each in mask:
            each[..., -1, :] = -torch.inf

    def tiled_axes(self, shape: Shape) -> tuple[int, ...]:
        # Few rows have code of their own, which a check on more would miss.
        return (2, 3) if shape[1] <= _MOST_ROWS_OF_A_STEP else (1, 2, 3)


class FlashAttention(Attention):
    """The same problems as torch's CPU kernel poses them. Its second result is the logsumexp of each row's scores."""

    def takes_dtypes(self, tensors: Tensors) -> bool:
        return super().takes_dtypes(tensors) and tensors[-1].dtype != torch.bool

    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        plain = super().arrange(tensors, (*options[:3], True))
        if plain is None or not _is_fused(tensors):
            return None
        batch, heads, queries, _ = tensors[0].shape
        outputs = *plain.outputs, Output((batch, heads, queries), (queries * heads, 1, heads), torch.float32)
        return Arrangement(plain.shape, plain.geometry._replace(gives_logsumexp=True), outputs)

    on_meta = Op.on_meta


def _is_plain(tensors: Tensors, dropout_p: Any, is_causal: Any, scale: Any, enable_gqa: Any) -> bool:
    """Whether the call is a valid one on 4-D tensors that are dense along their last axes, with nothing random."""
    query, key, value, *masks = tensors
    if not (query.dim() == key.dim() == value.dim() == 4 and type(is_causal) is type(enable_gqa) is bool):
        return False
    # Torch scales the -inf of a causal call's hidden scores too, so a scale of 0 or less gives it NaN.
    if dropout_p != 0 or not (scale is None or (type(scale) in (int, float) and 2**-126 < scale < 2**32)):
        return False
    (batch, query_heads, queries, width), (_, heads, keys, _) = query.shape, key.shape
    if key.shape != (batch, heads, keys, width) or value.shape[:3] != (batch, heads, keys):
        return False
    if not heads or (query_heads % heads if enable_gqa else query_heads != heads):
        return False
    for mask in masks:
        sizes = zip(reversed(mask.shape[:-1]), (queries, query_heads, batch), strict=False)
        if is_causal or not 2 <= mask.dim() <= 4 or mask.shape[-1] != keys or any(a != b and a != 1 for a, b in sizes):
            return False
    return query.stride(3) == key.stride(3) == value.stride(3) == tensors[-1].stride(-1) == 1


def _is_fused(tensors: Tensors) -> bool:
    """Whether torch gives a plain call to its CPU kernel, whose result lies as the query does."""
    query, _, value, *mask = tensors
    return query.shape[3] == value.shape[3] and not (mask and (mask[0].dim() == 3 or mask[0].requires_grad))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.T * scale + attn_mask) @ value`. Dropout, gradients and GPUs are left to torch."""
    return _torchs_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    results: tuple[Tensor, Tensor] = kernel(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)
    return results


_NAME = "scaled_dot_product_attention"
scaled_dot_product_attention = _plain = register(Attention.from_torch(_attention, _NAME, graph_name=_NAME))
flash_attention = FlashAttention.from_torch(_flash_attention, _NAME)
"""Not registered: its calls have the problems of `scaled_dot_product_attention` and its variants."""

_VARIANTS = {"": _plain} | {
    form: register(replace(_plain, name=f"{_NAME}_{form}", form=form, variant_of=_plain, graph_name=None))
    for form in ("causal", "masked")
}
