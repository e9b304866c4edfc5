"""Foretune: kernels that are tuned ahead of time, and never while serving."""

from foretune import math, nn, profile
from foretune.kernels.config import Config
from foretune.kernels.dispatch.functional import (
    add_rms_norm,
    amax,
    bias_add,
    cross_entropy,
    elu,
    erf,
    gelu,
    gelu_and_mul,
    hardsigmoid,
    hardswish,
    hardtanh,
    layer_norm,
    leaky_relu,
    linear,
    log_softmax,
    mish,
    relu,
    rms_norm,
    selu,
    sigmoid,
    silu,
    silu_and_mul,
    softmax,
    softplus,
    sum,
    tanh,
)
from foretune.kernels.dispatch.user_ops import elementwise, rowwise
from foretune.kernels.errors import ForetuneError, ForetuneWarning, NotTunedError
from foretune.kernels.factory import Kernel, get_kernel, search_space
from foretune.kernels.modes import mode
from foretune.kernels.nn.patching import patch, unpatch
from foretune.kernels.observe.recording import record
from foretune.kernels.triton_kernels.decorator import tunable
from foretune.kernels.triton_kernels.patching import patch_triton, unpatch_triton
from foretune.kernels.warmup import warmup

__all__ = [
    "Config",
    "ForetuneError",
    "ForetuneWarning",
    "Kernel",
    "NotTunedError",
    "add_rms_norm",
    "amax",
    "bias_add",
    "cross_entropy",
    "elementwise",
    "elu",
    "erf",
    "gelu",
    "gelu_and_mul",
    "get_kernel",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "math",
    "mish",
    "mode",
    "nn",
    "patch",
    "patch_triton",
    "profile",
    "record",
    "relu",
    "rms_norm",
    "rowwise",
    "search_space",
    "selu",
    "sigmoid",
    "silu",
    "silu_and_mul",
    "softmax",
    "softplus",
    "sum",
    "tanh",
    "tunable",
    "unpatch",
    "unpatch_triton",
    "warmup",
]
