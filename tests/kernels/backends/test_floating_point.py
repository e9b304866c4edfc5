"""The sign of zero, and the thread's floating-point settings, on both backends."""

import contextlib
import ctypes
import math
import platform
import struct

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import foretune
from foretune.autotune.verify.verifier import random_call
from foretune.kernels.backends import backend_named, float32
from foretune.kernels.config import Config, DeviceModel
from foretune.kernels.expression import functions as fn
from foretune.kernels.ops import get_op
from foretune.kernels.ops.activations import ACTIVATIONS
from support.expressions import define
from support.values import DTYPES, assert_accurate, every_value

pytestmark = pytest.mark.usefixtures("never_torch")

CONFIG = Config("register_copy", 1, 16)
# C's FE_DOWNWARD, FE_UPWARD and FE_TOWARDZERO on x86.
DIRECTIONS = {"down": 0x400, "up": 0x800, "to zero": 0xC00}


@contextlib.contextmanager
def setting(name):
    if platform.machine() != "x86_64" or platform.system() != "Linux":
        pytest.skip("the settings are made through glibc on x86")
    libm = ctypes.CDLL("libm.so.6")
    assert torch.set_flush_denormal(True) if name == "flush" else libm.fesetround(DIRECTIONS[name]) == 0
    try:
        yield
        assert libm.fegetround() == DIRECTIONS.get(name, 0)
    finally:
        torch.set_flush_denormal(False)
        libm.fesetround(0)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.triton)])
def config(request):
    if request.param == "cpu":
        yield CONFIG
        return
    pytest.importorskip("triton")
    from support.recording_driver import interpreting

    with interpreting():
        yield Config("register_copy", 32, 8)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_result_of_zero_has_torchs_sign(name, config):
    for dtype in DTYPES:
        x = torch.tensor([0.0, -0.0, -3, -4, -1e4, 1e-30, -1e-30], dtype=dtype)
        result = foretune.get_kernel(name, dtype, x.shape, "cpu", config=config)(x)
        expected = ACTIVATIONS[name].reference(x.double()).to(dtype)
        zeros = (expected == 0) & (result == 0)
        assert result[zeros].signbit().tolist() == expected[zeros].signbit().tolist()


@given(st.floats() | st.floats(-1e-36, 1e-36) | st.floats(3e38, 4e38))
@example(-0.0)
@example(2.0**-150)
@example(3 * 2.0**-150)
@example(1 + 2.0**-24)
@example(2.0**128 - 2.0**103)
def test_constants_are_rounded_as_a_cast_rounds_by_default(number):
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if math.isnan(number):
        assert math.isnan(float32.rounded(number))
    else:
        assert struct.pack("d", float32.rounded(number)) == struct.pack("d", single)
        assert float32.bits(number) == single.view(np.uint32)


@pytest.mark.parametrize("name", ["flush", *DIRECTIONS])
@pytest.mark.parametrize(
    "model", [DeviceModel("cpu", "any", "x86_64-avx2", 2), DeviceModel("cuda", "any", "sm_90", 1)], ids=["cpu", "gpu"]
)
def test_generated_code_does_not_depend_on_the_threads_settings(model, name):
    pytest.importorskip("triton" if model.backend == "cuda" else "llvmlite")

    def tiny(x):
        return fn.exp(x * 0.1) * 1e-42 + fn.erf(x) * 0.7

    usual, unusual = define(tiny), define(tiny)
    template = backend_named(model.backend).template(usual)
    with setting(name):
        made = template.kernel_hash(unusual, torch.float32, model)
    assert made == template.kernel_hash(usual, torch.float32, model)


@pytest.mark.parametrize("name", ["flush", *DIRECTIONS])
@pytest.mark.parametrize("op", ["silu", "elu", "softplus"])
def test_a_kernel_stays_accurate_under_the_threads_settings_and_keeps_them(op, name):
    x = every_value(torch.float32)
    kernel = foretune.get_kernel(op, x.dtype, x.shape, "cpu", config=CONFIG)
    with setting(name):
        result = kernel(x)
    assert_accurate(result, ACTIVATIONS[op].reference, x)


@pytest.mark.parametrize("name", DIRECTIONS)
@pytest.mark.parametrize("op", ["tanh", "softmax", "sum", "linear"])
def test_every_family_gives_the_same_bits_in_any_rounding_mode(op, name):
    shape = get_op(op).default_shapes[0]
    call = random_call(get_op(op), torch.float32, shape, torch.device("cpu"))
    kernel = foretune.get_kernel(op, torch.float32, shape, "cpu", config=CONFIG)
    usual = kernel.call(*call)
    with setting(name):
        unusual = kernel.call(*call)
    assert torch.equal(usual, unusual)


def test_a_maximum_that_is_returned_keeps_its_nan_though_a_softmax_shares_it(config):
    @foretune.rowwise
    def softmax_and_peak(x):
        return foretune.softmax(x, -1), foretune.math.amax(x)

    x = torch.randn(3, 40)
    x[1, 7] = math.nan
    peak = foretune.get_kernel("softmax_and_peak", x.dtype, x.shape, "cpu", config=config)(x)[1]
    assert peak.isnan().view(-1).tolist() == [False, True, False]
