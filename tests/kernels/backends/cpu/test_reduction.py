import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import foretune
from foretune import Config
from foretune.kernels.backends.cpu import compiler
from foretune.kernels.backends.cpu.backend import BACKEND
from foretune.kernels.backends.cpu.families.reduction.tasks import MAX_PANEL
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.config import DeviceModel
from foretune.kernels.errors import UsageError
from foretune.kernels.ops import get_op
from foretune.kernels.ops.geometry import Fold
from support.fenced import OTHER_TARGETS, assert_right_within_bounds, pretend_to_have, run_by_team, scrambled
from support.values import DTYPES

pytestmark = pytest.mark.usefixtures("never_torch")

TEMPLATE = BACKEND.templates["reduction"]
CONFIGS = [Config("direct", 2), Config("explicit_parallel", 2, 16), Config("register_copy", 2, 32)]
# Each layout, in one chunk and in several, with rows that are grouped, ragged, and wider than a panel.
SHAPES = [
    *((1, 1, 1), (32, 4, 1), (9, 128, 1), (67, 21, 1), (3, 129, 1), (3, 70_001, 1), (5, 7, 3), (2, 1, 40)),
    *((1, 6272, 32), (2, 22_001, 3), (3, 100, 17), (1, 520, 131), (2, 19, 4099)),
]


def kernel(name, dtype, config=CONFIGS[2]):
    return foretune.get_kernel(name, dtype, (1, 1, 1), "cpu", config=config)


def strategy(config):
    return config.strategy


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("config", CONFIGS, ids=strategy)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["sum", "amax"])
def test_every_layout_is_right_and_stays_within_its_tensors(name, dtype, config):
    for shape in SHAPES:
        assert_right_within_bounds(name, config, [torch.randn(shape).to(dtype)], (1, False))


@pytest.mark.parametrize("tile", [2, 4, 64, 256])
def test_tiles_of_any_size_are_right(tile):
    for shape in SHAPES:
        x = torch.randn(shape).bfloat16()
        assert_right_within_bounds("sum", Config("register_copy", 3, tile), [x], (1, False))


def test_any_shape_dims_and_strides_agree_with_torch():
    draw = random.Random(0)
    for _ in range(400):
        name, dtype, config = draw.choice(["sum", "amax"]), draw.choice(DTYPES), draw.choice(CONFIGS)
        shape = [draw.choice([1, 1, 2, 3, 5, 8, 17, 40]) for _ in range(draw.randint(0, 4))]
        if shape and draw.random() < 0.08:
            shape[draw.randrange(len(shape))] = 0
        # Small integers add up exactly, in any order.
        x = scrambled(torch.randint(-3, 4, shape).to(dtype), draw)
        axes = [axis - draw.choice([0, len(shape)]) for axis in range(len(shape)) if draw.random() < 0.5]
        options = (axes[0] if len(axes) == 1 else tuple(axes), draw.random() < 0.5)
        try:
            expected = getattr(torch, name)(x.double(), *options).to(dtype)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                kernel(name, dtype, config)(x, *options)
        else:
            torch.testing.assert_close(kernel(name, dtype, config)(x, *options), expected, rtol=0, atol=0)


@pytest.mark.parametrize("config", CONFIGS, ids=strategy)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_amax_keeps_nan_and_otherwise_stays_negative(dtype, config):
    amax = kernel("amax", dtype, config)
    for shape in [(1, 1025, 1), (9, 5, 1), (2, 1025, 3), (1, 70_001, 1), (1, 9, 70)]:
        x = (-1 - torch.rand(shape)).to(dtype)
        assert torch.equal(amax(x, 1), x.amax(1))
        assert torch.equal(amax(x * math.inf, 1), x.amax(1) * math.inf)
        for index, nan in [(0, math.nan), (x.numel() // 2, -math.nan), (-1, math.nan)]:
            y = x.clone()
            y.view(-1)[index] = nan
            torch.testing.assert_close(amax(y, 1), y.amax(1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_special_value_reaches_only_its_own_sum(dtype):
    for shape in [(9, 5, 1), (3, 200, 1), (3, 700, 3), (2, 9, 70)]:
        x = torch.ones(shape, dtype=dtype)
        x[1, 0, 0], x[-1, -1, -1] = math.inf, math.nan
        torch.testing.assert_close(kernel("sum", dtype)(x, 1), x.sum(1), rtol=0, atol=0, equal_nan=True)
        assert not kernel("sum", dtype)(torch.full_like(x, -0.0), 1).signbit().any()


@pytest.mark.parametrize("config", CONFIGS, ids=strategy)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 2**21, 1), (1, 2**17, 16), (300, 5000, 1)], ids=str)
def test_long_sums_of_one_sign_are_as_accurate_as_torch(shape, dtype, config):
    x = torch.full(shape, 0.01, dtype=dtype)
    exact = x[0, 0, 0].double() * shape[1]
    ours, torchs = ((y.double() - exact).abs().max() for y in (kernel("sum", dtype, config)(x, 1), x.sum(1)))
    assert ours <= max(2 * torchs, 2 * torch.finfo(torch.float32).eps * exact)


@pytest.mark.parametrize("config", CONFIGS[1:], ids=strategy)
@pytest.mark.parametrize("shape", [(1, 300_001, 1), (1, 25_088, 16), (1, 600, 1100), (70, 9, 1)], ids=str)
def test_no_bit_depends_on_the_threads(shape, config, monkeypatch):
    x, results = torch.randn(shape), []
    for threads, running in [(1, 1), (2, 2), (7, 1), (7, 3), (7, 7)]:
        many = Config(config.strategy, threads, config.elements_per_thread)
        results.append(run_by_team(monkeypatch, running, "sum", many, x, 1))
    assert all(torch.equal(result, results[0]) for result in results)


def test_concurrent_calls_share_no_scratch():
    total, inputs = kernel("sum", torch.float32), [torch.full((2**18,), float(n)) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: {total(x, 0).item() for _ in range(50)}, inputs))
    assert results == [{n * 2.0**18} for n in range(4)]


@pytest.mark.parametrize("shape", [(1, 2**22, 1), (1, 2**18, 16), (3, 2**20, 3), (1, 64, 2**16), (1, 2**31, 5)])
def test_few_outputs_still_make_work_for_every_thread(shape):
    config = Config("register_copy", 64, 32)
    schedule = TEMPLATE.bind(get_op("sum"), torch.float32, config, Fold(*shape), "x86_64-avx2").parameters
    assert schedule.items >= 64
    assert schedule.panel <= MAX_PANEL
    assert schedule.chunk << schedule.chunk_bits >= shape[1]


@pytest.mark.parametrize("config", CONFIGS, ids=strategy)
def test_no_size_compiles_more_than_warming_does(config):
    op, arch = get_op("sum"), host_model().arch
    used = {TEMPLATE.bind(op, torch.float32, config, Fold(*shape), arch).source for shape in SHAPES}
    assert used == set(TEMPLATE.sources(op, torch.float32, config, arch))


def test_the_strategies_compile_to_different_code():
    configs = [Config("direct", 1), Config("explicit_parallel", 1, 32), Config("register_copy", 1, 32)]
    assert len({TEMPLATE.emit(get_op("sum"), torch.float32, c, host_model(), "asm") for c in configs}) == 3


@pytest.mark.parametrize("arch", OTHER_TARGETS)
def test_other_instruction_sets_have_valid_configs_that_compile(arch):
    op, model, shape = get_op("amax"), DeviceModel("cpu", "other", arch, 16), (1, 25_088, 16)
    default, space = (get(op, torch.float16, shape, model) for get in (TEMPLATE.default, TEMPLATE.space))
    assert default in space
    for config in space:
        TEMPLATE.validate(op, torch.float16, config, model)
    for source in TEMPLATE.sources(op, torch.float16, default, arch):
        assert compiler.compile_for(source, OTHER_TARGETS[arch])


@pytest.mark.parametrize(("arch", "tile"), [("x86_64-sse", 16), ("x86_64-avx512", 64)])
def test_the_tiles_of_other_instruction_sets_are_right(arch, tile, monkeypatch):
    pretend_to_have(monkeypatch, arch)
    for shape in [*SHAPES, (17, 256, 1)]:
        assert_right_within_bounds("sum", Config("register_copy", 2, tile), [torch.randn(shape).half()], (1, False))


def test_a_config_that_cannot_run_is_refused():
    with pytest.raises(UsageError, match="elements_per_thread must be one of"):
        kernel("sum", torch.float32, Config("register_copy", 1, 24))
