# What type checkers see, since the ops' functions are made from their definitions at import.

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foretune import math as math
from foretune import nn as nn
from foretune import profile as profile
from foretune.kernels.config import Config as Config
from foretune.kernels.dispatch.user_ops import elementwise as elementwise
from foretune.kernels.dispatch.user_ops import rowwise as rowwise
from foretune.kernels.errors import ForetuneError as ForetuneError
from foretune.kernels.errors import ForetuneWarning as ForetuneWarning
from foretune.kernels.errors import NotTunedError as NotTunedError
from foretune.kernels.factory import Kernel as Kernel
from foretune.kernels.factory import get_kernel as get_kernel
from foretune.kernels.factory import search_space as search_space
from foretune.kernels.modes import mode as mode
from foretune.kernels.nn.patching import patch as patch
from foretune.kernels.nn.patching import unpatch as unpatch
from foretune.kernels.observe.recording import record as record
from foretune.kernels.triton_kernels.patching import patch_triton as patch_triton
from foretune.kernels.triton_kernels.patching import unpatch_triton as unpatch_triton
from foretune.kernels.tunable import tunable as tunable
from foretune.kernels.warmup import warmup as warmup

__version__: str

def relu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor: ...
def gelu(input: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor: ...
def silu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor: ...
def mish(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor: ...
def selu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor: ...
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False, *, out: Tensor | None = None) -> Tensor: ...
def leaky_relu(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor: ...
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor: ...
def hardswish(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor: ...
def hardsigmoid(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor: ...
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0, *, out: Tensor | None = None) -> Tensor: ...
def erf(input: Tensor, *, out: Tensor | None = None) -> Tensor: ...
def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor: ...
def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor: ...
def bias_add(x: Tensor, bias: Tensor, activation: str | None = None, *, out: Tensor | None = None) -> Tensor: ...
def silu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor: ...
def gelu_and_mul(x: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor: ...
def sum(
    input: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor: ...
def amax(
    input: Tensor, dim: int | Sequence[int] | None = (), keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor: ...
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor: ...
def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor: ...
def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor: ...
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
) -> Tensor: ...
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor: ...
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]: ...
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    out: Tensor | None = None,
) -> Tensor: ...
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor: ...

# An op that has no line above is still callable.
def __getattr__(name: str) -> Callable[..., Any]: ...
