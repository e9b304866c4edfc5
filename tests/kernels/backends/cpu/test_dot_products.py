"""Products through AVX512-BF16. A processor without it runs the same kernels, with that one instruction written out."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F

import foretune
from foretune import Config
from foretune.kernels.backends.cpu import compiler
from foretune.kernels.backends.cpu.backend import BACKEND
from foretune.kernels.backends.cpu.families import matmul
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.backends.cpu.ir import Function, vector
from foretune.kernels.backends.cpu.storage import widen_pairs
from foretune.kernels.config import DeviceModel
from foretune.kernels.ops import get_op
from support.fenced import OTHER_TARGETS, assert_right_within_bounds, run_by_team

pytestmark = pytest.mark.usefixtures("never_torch")

TEMPLATE, LINEAR, ARCH = BACKEND.templates["matmul"], get_op("linear"), "x86_64-avx512-bf16"
STRATEGIES = ["explicit_parallel", "register_copy"]
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
each_layout = pytest.mark.parametrize("transposed", [False, True])


def flushed(x):
    return (x.intrinsic("fabs") < 2.0**-126).select(x.like(0), x)


def written_out(declaration):
    lanes = int(declaration[1]) // 32
    pairs, floats, words = vector(2 * lanes, "bfloat"), vector(lanes, "float"), vector(lanes, "i32")
    f = Function(f"dot{declaration[1]}", floats, floats, pairs, pairs)
    sums, *factors = f.parameters
    (a_even, a_odd), (b_even, b_odd) = (
        map(flushed, widen_pairs(f.emit(words, f"bitcast {x} to {words}"))) for x in factors
    )
    f.give_back(sums + a_odd * b_odd + a_even * b_even)
    return str(f).replace("define", "define internal")


@pytest.fixture
def _runnable(monkeypatch):
    torch.manual_seed(0)
    if host_model().arch == ARCH:
        return
    real = compiler.load

    def load(source, *rest):
        ir = re.sub(r"declare .*dpbf16ps\.(\d+).*", written_out, source.ir)
        return real(source._replace(ir=ir.replace("llvm.x86.avx512bf16.dpbf16ps.", "dot")), *rest)

    monkeypatch.setattr(compiler, "load", load)
    monkeypatch.setattr(matmul, "_can_pair", lambda dtype, arch: True)


def operands(shape, transposed, make=torch.randn):
    m, k, n = shape
    return [x.bfloat16() for x in (make((m, k)), make((k, n)).t() if transposed else make((n, k)), make((n,)))]


def kernel(strategy, width=32):
    config = Config(strategy, 2, width, dot_products=True)
    return foretune.get_kernel("linear", torch.bfloat16, (1, 1, 1), "cpu", config=config)


@pytest.mark.usefixtures("_runnable")
class TestValues:
    @pytest.mark.parametrize(
        "config",
        [
            Config("register_copy", 2, 32, dot_products=True),
            Config("register_copy", 3, 8, block_m=16, block_k=32, block_n=1024, dot_products=True),
            Config("register_copy", 1, 48, block_m=512, block_k=512, block_n=16, dot_products=True),
            Config("explicit_parallel", 2, 32, dot_products=True),
            Config("explicit_parallel", 3, 24, block_n=16, dot_products=True),
        ],
        ids=repr,
    )
    def test_every_edge_is_right_and_stays_within_its_tensors(self, config):
        shapes = [(1, 1, 1), (3, 77, 67), (7, 3, 70), (4, 64, 64), (137, 261, 69), (43, 1032, 130), (3, 4500, 5)]
        shapes.append((13, 2048, 50))  # The deepest panel, with copies of x.
        for number, (shape, transposed) in enumerate(itertools.product(shapes, (False, True))):
            tensors = operands(shape, transposed)
            assert_right_within_bounds("linear", config, tensors if number % 3 else tensors[:2])

    @each_strategy
    @each_layout
    def test_every_depth_pairs_each_element_with_its_own(self, transposed, strategy):
        for k in range(1, 100):
            # Small integers multiply and add up exactly, in any order.
            tensors = operands((3, k, 70), transposed, lambda shape: torch.randint(-3, 4, shape))
            assert torch.equal(kernel(strategy)(*tensors), F.linear(*(x.double() for x in tensors)).bfloat16()), k

    @each_strategy
    @each_layout
    def test_a_special_value_reaches_only_its_own_row_or_column(self, transposed, strategy):
        x, weight, bias = operands((7, 37, 67), transposed, torch.ones)
        x[0, -1], x[2, 30], x[4, 0], x[-1, 0] = math.inf, math.inf, math.inf, math.nan
        weight[-1, -1], weight[3, 30], weight[9, 0], bias[5] = math.inf, -math.inf, math.inf, math.nan
        expected = ((x[:, None].double() * weight.double()).sum(2) + bias).bfloat16()
        torch.testing.assert_close(kernel(strategy)(x, weight, bias), expected, rtol=0, atol=0, equal_nan=True)

    @each_strategy
    @each_layout
    @pytest.mark.parametrize(
        ("in_x", "in_weight"), [(2.0**-127, 2.0**127), (-(2.0**120), 2.0**-133), (math.inf, 1e-39)]
    )
    def test_a_subnormal_number_times_a_huge_one_counts_and_changes_no_other_row(
        self, in_x, in_weight, transposed, strategy
    ):
        x, weight, _ = operands((5, 777, 67), transposed)
        x[:, -1], x[3], weight[:, -1] = 0, 0, in_weight
        before = kernel(strategy)(x, weight)
        x[3, -1] = in_x
        before[3] = x[3, -1].double() * weight[:, -1].double()
        assert torch.equal(kernel(strategy)(x, weight), before)

    @each_strategy
    def test_no_bit_depends_on_the_threads(self, strategy, monkeypatch):
        tensors = operands((200, 301, 70), False)
        first, *others = (
            run_by_team(monkeypatch, running, "linear", Config(strategy, threads, 32, dot_products=True), *tensors)
            for threads, running in [(1, 1), (7, 1), (7, 3)]
        )
        assert all(torch.equal(first, other) for other in others)


@each_strategy
@pytest.mark.parametrize("dot_products", [False, True])
def test_the_knob_decides_the_instruction(dot_products, strategy):
    source = TEMPLATE.sources(LINEAR, torch.bfloat16, Config(strategy, 1, 32, dot_products=dot_products), ARCH)[0]
    assert ("vdpbf16ps" in compiler.assembly(source, OTHER_TARGETS[ARCH])) == dot_products


@pytest.mark.parametrize(
    ("dtype", "processor", "by_default", "searched"),
    [
        (torch.bfloat16, "AMD x86_64-avx512-bf16", True, True),
        (torch.bfloat16, "Intel x86_64-avx512-bf16", False, True),
        (torch.bfloat16, "Intel x86_64-avx512-amx", False, False),
        (torch.bfloat16, "Intel x86_64-avx512", False, False),
        (torch.bfloat16, "AMD x86_64-avx2", False, False),
        (torch.float16, "AMD x86_64-avx512-bf16", False, False),
    ],
)
def test_they_are_searched_where_they_exist_and_the_default_where_measured(dtype, processor, by_default, searched):
    model = DeviceModel("cpu", *processor.split(), 2)
    for shape in [(16, 768, 3072), (512, 768, 3072)]:
        assert ("dot_products" in TEMPLATE.default(LINEAR, dtype, shape, model).knobs) == by_default
        assert {"dot_products" in c.knobs for c in TEMPLATE.space(LINEAR, dtype, shape, model)} == {False, searched}
    assert "dot_products" not in TEMPLATE.default(LINEAR, dtype, (1, 768, 3072), model).knobs


@pytest.mark.parametrize(
    ("dtype", "arch", "strategy", "width"),
    [
        (torch.float16, ARCH, "register_copy", 32),
        (torch.float32, ARCH, "explicit_parallel", 32),
        (torch.bfloat16, "x86_64-avx2", "register_copy", 32),
        (torch.bfloat16, "x86_64-avx512-amx", "register_copy", 32),
        (torch.bfloat16, ARCH, "explicit_parallel", 12),
        (torch.bfloat16, ARCH, "direct", 1),
    ],
)
def test_a_pinned_config_runs_without_them_where_they_cannot_be_used(dtype, arch, strategy, width):
    pinned, plain = Config(strategy, 1, width, dot_products=True), Config(strategy, 1, width)
    TEMPLATE.validate(LINEAR, dtype, pinned, DeviceModel("cpu", "other", arch, 2))
    assert TEMPLATE.sources(LINEAR, dtype, pinned, arch) == TEMPLATE.sources(LINEAR, dtype, plain, arch)
