import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import foretune
from foretune import Config
from foretune.kernels.backends.cpu import compiler
from foretune.kernels.backends.cpu.backend import BACKEND
from foretune.kernels.backends.cpu.families.matmul.copies import reads_x_in_place
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.backends.cpu.storage import Storage
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.lookup import choose
from foretune.kernels.errors import UsageError
from foretune.kernels.factory.plan import make_form, make_plan
from foretune.kernels.ops import get_op
from foretune.kernels.ops.geometry import Product
from foretune.kernels.problem import Problem
from support.fenced import OTHER_TARGETS, assert_right_within_bounds, pretend_to_have, run_by_team, scrambled
from support.values import DTYPES

pytestmark = pytest.mark.usefixtures("never_torch")

TEMPLATE, LINEAR = BACKEND.templates["matmul"], get_op("linear")
CONFIGS = [Config("direct", 2), Config("explicit_parallel", 2, 16), Config("register_copy", 2, 16)]
each_strategy = pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.strategy)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
# Tiles of every height, ragged along every axis, and more than one block along each.
SHAPES = [
    (1, 1, 1),
    (1, 77, 67),
    (2, 64, 64),
    (3, 1100, 65),
    (4, 16, 3),
    (7, 3, 70),
    (137, 261, 69),
    (1, 9, 4101),
]


def kernel(dtype, config):
    return foretune.get_kernel("linear", dtype, (1, 1, 1), "cpu", config=config)


def operands(shape, dtype, transposed=False):
    m, k, n = shape
    weight = torch.randn(k, n).t() if transposed else torch.randn(n, k)
    return [tensor.to(dtype) for tensor in (torch.randn(m, k), weight, torch.randn(n))]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@each_strategy
@each_dtype
def test_every_edge_is_right_and_stays_within_its_tensors(dtype, config):
    for number, (shape, transposed) in enumerate(itertools.product(SHAPES, (False, True))):
        tensors = operands(shape, dtype, transposed)
        assert_right_within_bounds("linear", config, tensors if number % 3 else tensors[:2])


@pytest.mark.parametrize(
    "config",
    [
        Config("register_copy", 3, 4, block_m=16, block_k=32, block_n=1024),
        Config("register_copy", 1, 24, block_m=512, block_k=512, block_n=16),
        Config("register_copy", 2, 64),
        Config("explicit_parallel", 3, 12, block_m=16, block_n=16),
        Config("explicit_parallel", 1, 48, block_n=1024),
    ],
    ids=repr,
)
def test_any_tile_and_blocking_is_right(config):
    for shape, transposed in itertools.product([(43, 1030, 70), (4, 70, 4096)], (False, True)):
        assert_right_within_bounds("linear", config, operands(shape, torch.bfloat16, transposed))


def test_any_shape_and_strides_agree_with_torch():
    draw = random.Random(0)
    for _ in range(300):
        dtype, config = draw.choice(DTYPES), draw.choice(CONFIGS)
        k, n = (draw.choice([0, *[1, 2, 7, 16, 33, 64, 100] * 3]) for _ in range(2))
        leading = [draw.choice([0, *[1, 2, 3, 5, 13] * 4]) for _ in range(draw.randint(0, 3))]
        shapes = [(*leading, k), (n, k), (n,)][: draw.choice([2, 3])]
        # Small integers multiply and add up exactly, in any order.
        tensors = [scrambled(torch.randint(-3, 4, shape).to(dtype), draw) for shape in shapes]
        expected = F.linear(*(tensor.double() for tensor in tensors)).to(dtype)
        torch.testing.assert_close(kernel(dtype, config)(*tensors), expected, rtol=0, atol=0)


def test_a_transposed_weight_is_not_copied():
    x, weight, bias = operands((2, 8, 64), torch.float32, transposed=True)
    assert LINEAR.arrange((x, weight, bias), ()).gather is None
    stepped = (x.repeat(1, 2)[:, ::2], weight)
    assert LINEAR.arrange(stepped, ()).gather(stepped)[1] is weight


@pytest.mark.parametrize("columns", [32, 64])
@pytest.mark.parametrize(("use", "trusted"), [("torch", True), ("kernel", False)])
def test_an_entry_does_not_route_a_transposed_weight(config_dir, use, trusted, columns, monkeypatch):
    monkeypatch.setattr(type(TEMPLATE), "trusts_default", lambda *problem: trusted)
    shape = (2, 48, columns)
    entry = Entry(Problem("linear", "bfloat16", shape), CONFIGS[1].as_dict(), use=use)
    save_entries(config_dir, host_model(), [entry])
    for transposed, is_ours in [(False, use == "kernel"), (True, trusted)]:
        tensors = tuple(operands(shape, torch.bfloat16, transposed))
        plan = make_plan(make_form(LINEAR, tensors, (len(tensors), None, ())), tensors, choose)
        assert (plan.launch is not None, plan.choice.config) == (is_ours, CONFIGS[1])


@each_strategy
def test_float32_keeps_every_bit(config):
    x = torch.full((5, 64), 1 + 2**-12 + 2**-23)
    assert torch.equal(kernel(torch.float32, config)(x, torch.eye(64)), x)


@each_strategy
@each_dtype
@pytest.mark.parametrize("transposed", [False, True])
def test_long_products_of_one_sign_accumulate_widely(transposed, dtype, config):
    x, weight = (tensor.abs() / 8 for tensor in operands((2, 11_008, 64), dtype, transposed)[:2])
    exact = F.linear(x.double(), weight.double())
    rtol = max(torch.finfo(dtype).eps, 8 * torch.finfo(torch.float32).eps)
    torch.testing.assert_close(kernel(dtype, config)(x, weight).double(), exact, rtol=rtol, atol=0)


@each_strategy
@each_dtype
@pytest.mark.parametrize("transposed", [False, True])
def test_a_special_value_reaches_only_its_own_row_or_column(transposed, dtype, config):
    x, weight, bias = (tensor.fill_(1) for tensor in operands((7, 37, 67), dtype, transposed))
    x[0, -1], x[2, 30], x[-1, 0] = math.inf, math.inf, math.nan
    weight[-1, -1], weight[3, 30], bias[5] = math.inf, -math.inf, math.nan
    expected = ((x[:, None].double() * weight.double()).sum(2) + bias).to(dtype)
    torch.testing.assert_close(kernel(dtype, config)(x, weight, bias), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("strategy", ["explicit_parallel", "register_copy"])
@pytest.mark.parametrize("shape", [(3, 300, 210), (200, 300, 70)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_no_bit_depends_on_the_threads(transposed, shape, strategy, monkeypatch):
    tensors = operands(shape, torch.float32, transposed)
    results = [
        run_by_team(monkeypatch, running, "linear", Config(strategy, threads, 16), *tensors)
        for threads, running in [(1, 1), (7, 1), (7, 3), (7, 7)]
    ]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("running", [1, 2, 5])
def test_threads_that_take_their_next_block_early_leave_none_out(running, monkeypatch):
    pretend_to_have(monkeypatch, "x86_64-avx512")
    tensors = [torch.randint(-3, 4, shape).float() for shape in [(50, 100), (200, 100)]]
    config = Config("register_copy", 5, 32, block_m=16, block_k=32, block_n=32)
    assert torch.equal(run_by_team(monkeypatch, running, "linear", config, *tensors), F.linear(*tensors))


@each_strategy
@pytest.mark.parametrize("transposed", [False, True])
def test_a_pinned_config_gives_the_same_bits_whole_and_in_parts(transposed, config):
    x, weight, bias = operands((64, 768, 768), torch.float32, transposed)
    linear = kernel(torch.float32, config)
    whole = linear(x, weight, bias)
    for rows in (8, 3, 1):
        assert torch.equal(torch.cat([linear(part, weight, bias) for part in x.split(rows)]), whole)


def test_concurrent_calls_share_no_scratch():
    linear, weight = kernel(torch.float32, CONFIGS[2]), torch.ones(128, 128)
    inputs = [torch.full((64, 128), float(n)) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: {linear(x, weight).mean().item() for _ in range(50)}, inputs))
    assert results == [{n * 128.0} for n in range(4)]


@each_strategy
def test_no_size_compiles_more_than_warming_does(config):
    arch, cases = (
        host_model().arch,
        itertools.product(range(1, 14), (1, 50, 64, 1024), (1, 50_257), [True], (False, True)),
    )
    used = {TEMPLATE.bind(LINEAR, torch.float32, config, Product(*case), arch).source for case in cases}
    assert used == set(TEMPLATE.sources(LINEAR, torch.float32, config, arch))


def test_the_strategies_compile_to_different_code():
    assert len({TEMPLATE.emit(LINEAR, torch.float32, config, host_model(), "asm") for config in CONFIGS}) == 3


@pytest.mark.parametrize("arch", OTHER_TARGETS)
def test_other_instruction_sets_have_valid_configs_that_compile(arch):
    model = DeviceModel("cpu", "other", arch, 64)
    for shape in [(1, 768, 3072), (512, 4096, 4096)]:
        default, space = (get(LINEAR, torch.bfloat16, shape, model) for get in (TEMPLATE.default, TEMPLATE.space))
        assert default in space
        assert len(space) <= 40
        for config in space:
            TEMPLATE.validate(LINEAR, torch.bfloat16, config, model)
        source = TEMPLATE.sources(LINEAR, torch.bfloat16, default, arch)[0]
        assert compiler.compile_for(source, OTHER_TARGETS[arch])


@pytest.mark.parametrize(("arch", "widths"), [("x86_64-avx2", {16, 24}), ("x86_64-avx512", {32, 48, 64})])
def test_more_registers_bring_wider_tiles_into_the_search(arch, widths):
    space = TEMPLATE.space(LINEAR, torch.float32, (512, 768, 3072), DeviceModel("cpu", "other", arch, 2))
    assert {config.elements_per_thread for config in space if config.strategy == "register_copy"} == widths


@pytest.mark.parametrize("strategy", ["explicit_parallel", "register_copy"])
@pytest.mark.parametrize(
    ("arch", "width"), [("x86_64-sse", 8), ("x86_64-avx512", 32), ("x86_64-avx512", 64), ("aarch64-neon", 8)]
)
def test_the_tiles_of_other_instruction_sets_are_right(arch, width, strategy, monkeypatch):
    pretend_to_have(monkeypatch, arch)
    for transposed, dtype in [(False, torch.bfloat16), (True, torch.bfloat16), (False, torch.float16)]:
        assert_right_within_bounds("linear", Config(strategy, 2, width), operands((29, 301, 77), dtype, transposed))


@pytest.mark.parametrize("transposed", [False, True])
def test_wide_tiles_that_read_x_in_place_are_right(transposed, monkeypatch):
    pretend_to_have(monkeypatch, "x86_64-avx512")
    # One stretch of k and several, each height of tile, and the widest block of biases.
    for shape in [(1, 4, 64), (29, 300, 77), (43, 1028, 130), (5, 8, 2047)]:
        config = Config("register_copy", 1, 48, block_n=1024)
        assert_right_within_bounds("linear", config, operands(shape, torch.float32, transposed))


@pytest.mark.parametrize(
    ("dtype", "arch", "width", "k", "in_place"),
    [
        (torch.float32, "x86_64-avx512", 32, 300, True),
        (torch.float32, "x86_64-avx512", 32, 302, False),
        (torch.float32, "x86_64-avx512", 32, 2048, False),
        (torch.float32, "x86_64-avx512", 64, 2048, True),
        (torch.float16, "x86_64-avx512", 32, 384, False),
        (torch.float32, "x86_64-avx2", 16, 384, False),
    ],
)
def test_x_is_read_in_place_only_where_a_copy_would_not_help(dtype, arch, width, k, in_place):
    assert reads_x_in_place(Storage(dtype, arch), width, k, paired=False) == in_place


@pytest.mark.parametrize(
    ("op", "dtype", "processor", "shape", "trusted"),
    [
        ("linear", torch.bfloat16, "any x86_64-avx2", (1, 768, 50_257), True),
        ("linear", torch.float16, "any x86_64-avx2", (128, 256, 256), True),
        ("linear", torch.float16, "any x86_64-avx2", (1, 100_000, 1), False),
        ("linear", torch.float16, "any x86_64-avx2", (4, 4, 4), False),
        ("linear", torch.float32, "Intel x86_64-avx2", (1, 768, 3072), False),
        ("linear", torch.float32, "AMD x86_64-avx2", (16, 256, 256), True),
        ("linear", torch.float32, "AMD x86_64-avx2", (128, 256, 256), False),
        ("linear", torch.float32, "AMD x86_64-avx2", (256, 384, 1536), True),
        ("linear_transposed", torch.float32, "AMD x86_64-avx2", (256, 384, 1536), False),
        ("linear_transposed", torch.float32, "AMD x86_64-avx2", (1, 768, 768), True),
        ("linear", torch.float32, "AMD x86_64-avx512-bf16", (512, 576, 192), True),
        ("linear", torch.float32, "AMD x86_64-avx512-bf16", (4096, 4096, 4096), False),
        ("linear", torch.bfloat16, "AMD x86_64-avx512-bf16", (1, 576, 1536), True),
        ("linear", torch.bfloat16, "AMD x86_64-avx512-bf16", (512, 576, 1536), True),
        ("linear_transposed", torch.bfloat16, "AMD x86_64-avx512-bf16", (64, 64, 4096), True),
        ("linear", torch.bfloat16, "AMD x86_64-avx512-bf16", (512, 4096, 64), False),
        ("linear", torch.bfloat16, "AMD x86_64-avx512-bf16", (2048, 768, 768), False),
        ("linear", torch.bfloat16, "AMD x86_64-avx512-bf16", (256, 576, 8), True),
        ("linear_transposed", torch.float32, "AMD x86_64-avx512-bf16", (256, 8, 576), True),
        ("linear", torch.bfloat16, "AMD x86_64-avx512-bf16", (2048, 8, 576), False),
        ("linear", torch.float16, "AMD x86_64-avx512-bf16", (512, 576, 1536), True),
        ("linear", torch.bfloat16, "Intel x86_64-avx512-bf16", (1, 576, 1536), True),
        ("linear", torch.bfloat16, "Intel x86_64-avx512-bf16", (16, 576, 1536), False),
        ("linear", torch.float16, "Intel x86_64-avx512-bf16", (16, 576, 1536), False),
        ("linear", torch.bfloat16, "Intel x86_64-avx512", (2048, 768, 3072), True),
        ("linear_transposed", torch.float16, "Intel x86_64-avx512", (16, 64, 64), True),
        ("linear", torch.float32, "Intel x86_64-avx512", (1, 576, 192), True),
        ("linear", torch.float32, "Intel x86_64-avx512", (64, 576, 1536), True),
        ("linear", torch.float32, "Intel x86_64-avx512", (128, 576, 1536), False),
        ("linear", torch.float32, "Intel x86_64-avx512", (64, 256, 256), False),
        ("linear", torch.float32, "Intel x86_64-avx512", (4, 64, 64), False),
        ("linear", torch.float32, "Intel x86_64-avx512", (1, 128, 128), False),
        ("linear", torch.float32, "INTEL(R) x86_64-avx512", (1, 576, 192), True),
        ("linear", torch.float32, "Intel x86_64-avx512-bf16", (8, 576, 1536), False),
        ("linear_transposed", torch.float32, "Intel x86_64-avx512", (8, 576, 1536), False),
        ("linear", torch.float32, "Intel x86_64-avx512-amx", (8, 576, 1536), False),
        ("linear", torch.bfloat16, "Intel x86_64-avx512-amx", (1, 576, 1536), False),
        ("linear", torch.bfloat16, "Intel x86_64-avx512-amx", (128, 256, 256), False),
        ("linear", torch.float32, "AMD x86_64-sse", (1, 576, 1536), False),
        ("linear", torch.bfloat16, "any aarch64-neon", (128, 256, 256), False),
    ],
)
def test_an_untuned_call_is_ours_only_where_that_is_known_to_be_faster(op, dtype, processor, shape, trusted):
    assert TEMPLATE.trusts_default(get_op(op), dtype, shape, DeviceModel("cpu", *processor.split(), 2)) == trusted


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (Config("register_copy", 1, 2), "elements_per_thread must be one of"),
        (Config("register_copy", 1, 1), "needs an elements_per_thread of 4 or more"),
        (Config("register_copy", 1, 16, block_k=1024), "block_k must be one of"),
        (Config("register_copy", 1, 16, blok_m=64), 'did you mean "block_m"'),
        (Config("explicit_parallel", 1, 16, block_k=64), "block_k needs register_copy"),
    ],
)
def test_a_config_that_cannot_run_is_refused(config, cause):
    with pytest.raises(UsageError, match=cause):
        kernel(torch.float32, config)
