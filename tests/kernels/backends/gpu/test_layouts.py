"""Every family on awkward shapes, strides and configs, in the interpreter."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from foretune.kernels.backends.gpu import launching
from foretune.kernels.backends.gpu.backend import BACKEND
from foretune.kernels.backends.gpu.families.elementwise import divisor
from foretune.kernels.config import Config
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.ops import get_op
from support.gpu_calls import ONE_OF_EACH, check, run, shifted, users_op
from support.recording_driver import H100

pytestmark = pytest.mark.usefixtures("interpreted")

BLEND = users_op(lambda a, b, c, scale=2.0: a * scale + b - c)
dtypes, offsets = st.sampled_from(DTYPES), st.sampled_from([0, 0, 0, 1, 8])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def configs(name, dtype, shape):
    op = get_op(name)
    return st.sampled_from(BACKEND.template(op).space(op, dtype, shape, H100))


@st.composite
def views(draw, shape, dtype, broadcast=False):
    """A window of `shape` on a larger tensor, perhaps with its axes in another order or cut to length 1."""
    shape = [1 if broadcast and draw(st.booleans()) else size for size in shape]
    order = draw(st.just(list(range(len(shape)))) | st.permutations(range(len(shape))))
    padded = [shape[axis] + draw(st.sampled_from([0, 0, 3, 8])) for axis in order]
    base = shifted(torch.randn(padded).to(dtype), draw(offsets))
    return base.permute([order.index(axis) for axis in range(len(shape))])[tuple(map(slice, shape))]


@settings(max_examples=120)
@given(st.data(), dtypes, st.lists(st.sampled_from([1, 2, 5, 8, 16]), min_size=1, max_size=3), offsets)
def test_elementwise_call_is_right_for_any_layout_and_config(data, dtype, shape, offset):
    tensors = [data.draw(views(shape, dtype, broadcast)) for broadcast in (False, True, True)]
    check(BLEND, *tensors, config=data.draw(configs("relu", dtype, (1024,))), offset=offset)


@pytest.mark.parametrize("config", ONE_OF_EACH, ids=lambda config: config.strategy)
@pytest.mark.parametrize("shape", [(1, 8), (1, 2051), (300, 16), (211, 17), (3, 2056), (2100, 1)], ids=str)
def test_biased_and_gated_rows_are_right_at_any_width(shape, config):
    rows, columns = shape
    check("bias_add", torch.randn(shape).half(), torch.randn(columns).half(), config=config)
    check("bias_add", torch.randn(shape).half(), torch.randn(rows, 1).half(), config=config)
    check("silu_and_mul", torch.randn(rows, 2 * columns).half(), config=config)


@pytest.mark.triton
def test_three_axes_with_whole_vectors_are_right(interpreted):
    check("bias_add", torch.randn(5, 40, 48).half()[:, :33, 8:40], torch.randn(5, 1, 32).half())
    assert interpreted.launches[0].arguments["columns"] == 32 // 8
    assert interpreted.launches[0].arguments["rows"] == 33


@given(st.integers(1, 2**30) | st.integers(1, 30).map(lambda bit: 2**bit - 1), st.integers(0, 2**31 - 1))
def test_multiplying_divides_exactly(size, index):
    _, multiplier, shift = divisor(size)
    assert multiplier < 2**32
    for near in (index, max(index // size * size - 1, 0), 2**31 // size * size - 1):
        assert near * multiplier >> shift == near // size


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("relu", [(5003,)], ()),
        ("bias_add", [(300, 16), (16,)], ()),
        ("bias_add", [(3, 2, 1100), (3, 1, 1100)], ()),
        ("silu_and_mul", [(3, 3002)], ()),
        ("sum", [(6000, 9)], (1, False)),
        ("amax", [(9, 5, 200)], (1, False)),
        ("linear", [(600, 8), (70, 8), (70,)], ()),
    ],
)
def test_a_job_too_large_for_one_launch_is_split(interpreted, monkeypatch, name, shapes, options):
    monkeypatch.setattr(launching, "THREADS_PER_LAUNCH", 1024)
    check(name, *(torch.randn(shape).half() for shape in shapes), options=options)
    assert len(interpreted.launches) > 1


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["sum", "amax"]), dtypes, offsets, offsets)
def test_reduction_is_right_for_any_shape_and_config(data, name, dtype, shift, offset):
    sizes = ([1, 1, 3], [1, 4, 37, 264, 1031], [1, 1, 3, 16, 24])
    shape = tuple(data.draw(st.sampled_from(choices)) for choices in sizes)
    tuned_for = data.draw(st.sampled_from([shape, (1, 999, 16), (64, 256, 1)]))
    x = shifted((torch.randn(shape) - 5).to(dtype), shift)
    check(name, x, options=(1, False), config=data.draw(configs(name, dtype, tuned_for)), offset=offset)


@pytest.mark.parametrize("shape", [(1, 70001, 1), (1, 5000, 16), (2, 40000, 1)], ids=str)
def test_a_long_reduction_with_few_outputs_is_shared_out_and_folded_again(interpreted, shape):
    check("sum", (torch.rand(shape) / 2).half(), options=(1, False))
    first, second = interpreted.launches
    assert first.arguments["parts"] == second.arguments["reduced"] > 1


@pytest.mark.parametrize("reduced", [1, 3, 7, 9, 15, 17, 67, 259, 4099])
def test_each_element_of_a_ragged_row_is_counted_once(reduced):
    x = torch.arange(19 * reduced).remainder(5).half().view(19, reduced) - 2
    for columns in (4, 16, 4096) if reduced < 4096 else (256, 4096):
        config = Config("register_copy", 256, 16, tile_columns=columns)
        assert torch.equal(run("sum", x, options=(1, False), config=config), x.sum(1))


def test_misaligned_inputs_of_linear_are_copied_and_keep_their_vectors(interpreted):
    x, weight = torch.randn(20, 64).half(), torch.randn(24, 64).half()
    check("linear", shifted(x, 1), shifted(weight, 3))
    assert "K_WIDTH=8" in interpreted.launches[0].source


def test_a_long_half_precision_sum_accumulates_in_float32():
    assert run("sum", torch.ones(2**16, dtype=torch.bfloat16), options=(0, False)) == 2**16


@pytest.mark.triton
@pytest.mark.parametrize("config", ONE_OF_EACH, ids=lambda config: config.strategy)
@pytest.mark.parametrize("shape", [(1025,), (1025, 8)], ids=str)
def test_amax_keeps_nan_and_stays_negative_without_it(shape, config):
    x = -1 - torch.rand(shape).half()
    assert torch.equal(run("amax", x, options=(0, False), config=config), x.amax(0))
    for place in (0, -1):
        poisoned = x.clone()
        poisoned[place] = math.nan
        assert run("amax", poisoned, options=(0, False), config=config).isnan().all()


@settings(max_examples=40)
@given(st.data(), dtypes, st.booleans(), offsets, offsets)
def test_linear_is_right_for_any_shape_and_config(data, dtype, has_bias, shift, offset):
    m, k, n = (data.draw(st.sampled_from(sizes)) for sizes in ([1, 17, 150], [1, 8, 33, 136], [1, 24, 35]))
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((m, k), (n, k), (n,)))
    config = data.draw(configs("linear", dtype, (128, 128, 128)))
    check("linear", shifted(x, shift), weight, *[bias] * has_bias, config=config, offset=offset)


@pytest.mark.triton
def test_linear_covers_a_last_band_of_tiles_that_is_short():
    check("linear", torch.randn(16 * 11, 8), torch.randn(40, 8), config=Config("direct", 256))
