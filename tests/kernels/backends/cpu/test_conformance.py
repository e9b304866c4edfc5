import re

import pytest
import torch
import torch.nn.functional as F

import foretune
from foretune import Config
from foretune.kernels.backends.cpu import compiler
from foretune.kernels.backends.cpu.families.elementwise import TEMPLATE
from foretune.kernels.backends.cpu.families.elementwise.walker import Walker
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.config import DeviceModel
from foretune.kernels.ops import get_op
from foretune.kernels.ops.activations import ACTIVATIONS
from support.fenced import pretend_to_have
from support.values import DTYPES, assert_accurate, every_value

pytestmark = pytest.mark.usefixtures("never_torch")

CONFIGS = [Config("direct", 2), Config("explicit_parallel", 2, 16), Config("register_copy", 2, 32)]


def kernel(op, dtype, config=CONFIGS[2]):
    return foretune.get_kernel(op, dtype, (1, 1), "cpu", config=config)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.strategy)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_is_accurate_on_every_value(name, dtype, config):
    x = every_value(dtype)
    assert_accurate(kernel(name, dtype, config)(x), ACTIVATIONS[name].reference, x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_fused_bias_keeps_the_activation_accurate(name, dtype):
    x = every_value(dtype)[:, None].expand(-1, 2).contiguous()
    result = foretune.bias_add(x, torch.tensor([0, -0.375], dtype=dtype), name)
    assert_accurate(result[:, 0], ACTIVATIONS[name].reference, x[:, 0])
    moderate = x[:, 1].abs() < 1000
    expected = ACTIVATIONS[name].reference(x[moderate, 1].double() - 0.375)
    torch.testing.assert_close(result[moderate, 1], expected.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"])
def test_a_large_up_does_not_magnify_the_gates_error(name, dtype):
    gate = torch.linspace(-12, 12, 20_001)
    x = torch.stack([gate, torch.full_like(gate, 100)], 1).to(dtype)
    torch.testing.assert_close(kernel(name, dtype)(x), get_op(name).reference(x.double()).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "scalars"),
    [
        ("elu", (0.3,)),
        ("elu", (-50.0,)),
        ("leaky_relu", (-2.5,)),
        ("hardtanh", (0, 6)),
        ("hardtanh", (-0.3, 0.7)),
        ("softplus", (4.0, 3.0)),
        ("softplus", (-0.5, 20.0)),
    ],
)
def test_numeric_arguments_keep_the_accuracy(name, scalars, dtype):
    x = every_value(dtype)
    x = x[x.abs() < 1e4]
    assert_accurate(getattr(foretune, name)(x, *scalars), lambda x: getattr(F, name)(x, *scalars), x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["softplus", "mish", "silu", "gelu", "gelu_tanh"])
def test_a_large_input_does_not_overflow(name, dtype):
    assert kernel(name, dtype)(torch.full((9,), 100, dtype=dtype)).tolist() == [100] * 9


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["relu", "hardtanh"])
@pytest.mark.parametrize("place", [0, -1])
def test_one_nan_among_negatives_survives(name, dtype, place):
    x = torch.full((1025,), -2.0, dtype=dtype)
    x[place] = torch.nan
    assert torch.equal(kernel(name, dtype)(x).isnan(), x.isnan())


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.strategy)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_relu_on_a_half_type_changes_exactly_the_negative_numbers(dtype, config):
    x = every_value(dtype)
    expected = torch.where(x < 0, 0, x.view(torch.int16))
    assert torch.equal(kernel("relu", dtype, config)(x).view(torch.int16), expected)


def test_bfloat16_rounds_ties_to_even_as_torch_does():
    x = every_value(torch.bfloat16)
    expected = F.leaky_relu(x.float(), 1.5).bfloat16()
    torch.testing.assert_close(foretune.leaky_relu(x, 1.5), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("slope", [1.0, 1.5, 0.001, 700.0])
def test_float16_converts_exactly_without_the_instruction_for_it(slope, monkeypatch):
    pretend_to_have(monkeypatch, "x86_64-sse")
    x = every_value(torch.float16)
    result = kernel("leaky_relu", torch.float16)(x, slope)
    torch.testing.assert_close(result, F.leaky_relu(x.float(), slope).half(), rtol=0, atol=0, equal_nan=True)


def test_the_strategies_compile_to_different_code():
    op = get_op("gelu")
    configs = [Config("direct", 1), Config("explicit_parallel", 1, 16), Config("register_copy", 1, 16)]
    listings = {TEMPLATE.emit(op, torch.bfloat16, c, host_model(), "asm") for c in configs}
    assert len(listings) == 3


@pytest.mark.parametrize(
    ("arch", "triple", "cpu", "register"),
    [
        ("x86_64-sse", "x86_64-unknown-linux-gnu", "nehalem", "%xmm"),
        ("x86_64-avx2", "x86_64-unknown-linux-gnu", "haswell", "%ymm"),
        ("x86_64-avx512", "x86_64-unknown-linux-gnu", "skylake-avx512", "%zmm"),
        ("aarch64-neon", "aarch64-unknown-linux-gnu", "neoverse-n1", ".4s"),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_other_processors_get_full_vectors_and_no_library_calls(arch, triple, cpu, register, dtype):
    target = compiler.LlvmTarget(triple, cpu, "")
    for name in ("softplus", "gelu", "tanh"):
        tiles = TEMPLATE.sources(get_op(name), dtype, Config("register_copy", 1, 32), arch)[0]
        listing = compiler.assembly(tiles, target)
        assert register in listing
        assert not re.search(r"^\s+(callq?|bl)\s", listing, re.MULTILINE)
    assert all(compiler.compile_for(Walker.written(forwards).source, target) for forwards in (False, True))


def test_spilled_vectors_are_aligned():
    tiles = TEMPLATE.sources(get_op("softplus"), torch.float32, Config("register_copy", 1, 64), "x86_64-avx2")[0]
    listing = compiler.assembly(tiles, compiler.LlvmTarget("x86_64-unknown-linux-gnu", "haswell", ""))
    assert set(re.findall(r"(vmov\w+)\s+%ymm\d+, -?\d*\(%rsp\)", listing)) <= {"vmovaps", "vmovdqa"}
    assert "(%rsp)" in listing


@pytest.mark.parametrize("prefetch", [False, True])
def test_prefetching_can_be_left_to_the_processor(prefetch):
    relu, config = get_op("relu"), Config("register_copy", 2, 16, prefetch=prefetch)
    assert ("llvm.prefetch" in TEMPLATE.emit(relu, torch.float32, config, host_model(), "source")) == prefetch
    x = torch.randn(200_003)
    assert torch.equal(foretune.get_kernel("relu", x.dtype, x.shape, "cpu", config=config)(x), x.relu())


@pytest.mark.parametrize(
    ("processor", "size", "expected"),
    [
        ("AMD x86_64-avx512-bf16", 2**20, Config("register_copy", 2, 64, prefetch=False)),
        ("AMD x86_64-avx512-bf16", 2**22, Config("register_copy", 2, 8, prefetch=False)),
        ("AMD x86_64-avx2", 2**22, Config("register_copy", 2, 8)),
        ("Intel x86_64-avx512-bf16", 2**22, Config("register_copy", 2, 64)),
    ],
)
def test_a_memory_bound_default_suits_its_processor(processor, size, expected):
    problem = get_op("relu"), torch.float32, (size,), DeviceModel("cpu", *processor.split(), 2)
    assert TEMPLATE.default(*problem) == expected
    assert expected in TEMPLATE.space(*problem)
