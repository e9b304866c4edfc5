"""Foretune: kernels that are tuned ahead of time, and never while serving."""

from foretune import math, nn, profile
from foretune.kernels.config import Config
from foretune.kernels.dispatch.functional import (
    amax,
    bias_add,
    elu,
    erf,
    gelu,
    gelu_and_mul,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    linear,
    mish,
    relu,
    selu,
    sigmoid,
    silu,
    silu_and_mul,
    softplus,
    sum,
    tanh,
)
from foretune.kernels.dispatch.user_ops import elementwise
from foretune.kernels.errors import ForetuneError, ForetuneWarning, NotTunedError
from foretune.kernels.factory import Kernel, get_kernel, search_space
from foretune.kernels.modes import mode
from foretune.kernels.nn.patching import patch, unpatch
from foretune.kernels.observe.recording import record
from foretune.kernels.triton_kernels.decorator import tunable
from foretune.kernels.warmup import warmup

__all__ = [
    "Config",
    "ForetuneError",
    "ForetuneWarning",
    "Kernel",
    "NotTunedError",
    "amax",
    "bias_add",
    "elementwise",
    "elu",
    "erf",
    "gelu",
    "gelu_and_mul",
    "get_kernel",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "linear",
    "math",
    "mish",
    "mode",
    "nn",
    "patch",
    "profile",
    "record",
    "relu",
    "search_space",
    "selu",
    "sigmoid",
    "silu",
    "silu_and_mul",
    "softplus",
    "sum",
    "tanh",
    "tunable",
    "unpatch",
    "warmup",
]
