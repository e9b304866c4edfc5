"""The row-wise family's values and launches, in the interpreter."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from foretune.kernels.backends.gpu import launching
from foretune.kernels.backends.gpu.backend import BACKEND
from foretune.kernels.backends.gpu.families import reduction
from foretune.kernels.backends.gpu.families.rowwise import schedule
from foretune.kernels.config import Config, DeviceModel
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.expression import functions as fn
from foretune.kernels.expression import rows
from foretune.kernels.ops import get_op
from foretune.kernels.ops.expression_op import read_definition
from foretune.kernels.ops.rowwise import Rows
from foretune.kernels.ops.rowwise_gradients import rowwise_op
from support import row_calls
from support.gpu_calls import check, run, shifted
from support.recording_driver import H100, interpreting
from support.row_calls import ROW_OPS, VECTORS, check_example, inputs

CPU, LAST_AXIS = torch.device("cpu"), (-1, 3, None)
SPLIT = 1541
"""The columns of a row that is split, under `_few_blocks`."""
PATHS = row_calls.PATHS | {"split row": (VECTORS, (2, SPLIT))}
# These two have every kind of input and result between them, so they also run on the oldest Triton.
ON_EVERY_TRITON = ("cross_entropy", "rms_norm_backward")
every_path = pytest.mark.parametrize("path", PATHS)


def scaled(x, weight, gain, floor=0.5):
    peak = rows.amax(fn.abs(x * weight))
    return x * gain / (peak + floor) + rows.mean(x + gain), peak


SCALED = rowwise_op(read_definition(scaled))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def _few_blocks(monkeypatch):
    """The interpreter's time goes by blocks. Rows are split sooner, and columns are added up in wider strips."""
    monkeypatch.setattr(schedule, "_FEWEST_STEPS", 3)
    monkeypatch.setattr(reduction, "_FINISHING_COLUMNS", reduction._FINISHING_COLUMNS._replace(columns=512))


@pytest.mark.usefixtures("_few_blocks")
@pytest.mark.parametrize(
    "op", [pytest.param(op, id=op.name, marks=[pytest.mark.triton] * (op.name in ON_EVERY_TRITON)) for op in ROW_OPS]
)
def test_every_op_is_right_on_every_path(interpreted, op):
    for turn, (config, shape) in enumerate(PATHS.values(), ROW_OPS.index(op)):
        # Special values would hide all of a sum over the rows, and all of a few rows.
        check_example(op, shape, DTYPES[turn % 3], config, special=shape[0] > 3 and turn % 4 < 2)


@pytest.mark.usefixtures("_few_blocks")
@settings(max_examples=25)
@given(st.data(), st.sampled_from(ROW_OPS), st.sampled_from(DTYPES), st.sampled_from([0, 0, 0, 1]))
def test_any_layout_and_config_is_right(data, op, dtype, offset):
    shape = data.draw(st.sampled_from([(1, 1), (5, 1), (70, 3), (3, 24), (1, 777), (3, 1030)]))
    config = data.draw(st.sampled_from(BACKEND.template(op).space(op, dtype, shape, H100)))
    tensors = []
    for x in inputs(op, shape, dtype):
        gap, step = data.draw(st.sampled_from([0, 0, 2, 8])), data.draw(st.sampled_from([1, 1, 1, 2]))
        base = x.new_full((*x.shape[:-1], x.shape[-1] * step + gap), math.nan if x.is_floating_point() else -1)
        tensors.append(shifted(base, offset)[..., : x.shape[-1] * step : step].copy_(x))
    with interpreting():
        check(op, *tensors, options=op.example(shape).options, config=config, offset=data.draw(st.integers(0, 1)))


@pytest.mark.usefixtures("_few_blocks")
@every_path
def test_a_users_op_and_its_gradients_take_inputs_per_row_and_per_column(interpreted, path):
    config, shape = PATHS[path]
    x, weight, gain = torch.randn(shape), torch.randn(shape[1]), torch.randn(shape[0], 1)
    check(SCALED, x, weight, gain, config=config)
    grads = torch.randn(shape), torch.randn(shape[0], 1)
    check(SCALED.backward.gradient, x, weight, gain, *grads, options=(1, (0, 1, 2, 3, 4), (0, 1, 2)), config=config)
    x[0, 0] = x[-1, -1] = math.nan
    peak = run(SCALED, x, weight, gain, config=config)[1]
    assert peak.isnan().view(-1).tolist() == [True, *[False] * (shape[0] - 2), True]


@pytest.mark.usefixtures("_few_blocks")
@every_path
def test_gradient_of_the_loss_may_be_written_over_the_logits(interpreted, path):
    op, (config, shape) = get_op("cross_entropy_backward"), PATHS[path]
    tensors = tuple(inputs(op, shape, torch.float16))
    expected, geometry = run(op, *tensors, config=config), op.arrange(tensors, ()).geometry
    BACKEND.template(op).prepare(op, torch.float16, config, geometry, CPU)(tensors[0], tensors, op.scalars)
    assert torch.equal(tensors[0], expected)


@pytest.mark.usefixtures("_few_blocks")
@pytest.mark.parametrize("columns", [257, 510, 511, 513, 1029, SPLIT + 2])
def test_each_element_of_a_ragged_row_is_counted_once_and_knows_its_column(interpreted, columns):
    def weighted(x):
        return x + rows.column(), rows.sum(x)

    x = torch.arange(8 * columns).remainder(5).half().view(8, columns) - 2
    y, total = run(rowwise_op(read_definition(weighted), lambda x: (x, x.sum(-1))), x, config=VECTORS)
    assert torch.equal(y, (x.float() + torch.arange(columns)).half())
    assert torch.equal(total, x.sum(1))


@pytest.mark.usefixtures("_few_blocks")
@pytest.mark.parametrize("columns", [5, 509, 1027, SPLIT])
def test_hard_rows_have_torchs_values(interpreted, columns):
    x = torch.randn(4, columns)
    x[0], x[1, 1:], x[2] = -math.inf, -math.inf, x[2] + 1e4
    assert check("softmax", x.half(), options=LAST_AXIS, config=VECTORS)[1, 0] == 1
    x[:2] = 3
    y = check("layer_norm", x, options=((columns,), ("weight", "bias")), config=VECTORS)
    assert not y[:2].any()
    target = torch.tensor([-100, columns, -(2**40), columns - 1])
    geometry = get_op("cross_entropy").arrange((x, target), get_op("cross_entropy").example(x.shape).options).geometry
    op, losses = get_op("cross_entropy"), torch.empty(4)
    BACKEND.template(op).prepare(op, torch.float32, VECTORS, geometry, CPU)(losses, (x, target), (-100,))
    last = torch.nn.functional.cross_entropy(x[3], target[3])
    torch.testing.assert_close(losses, torch.tensor([0, math.nan, math.nan, last]), equal_nan=True)


@pytest.mark.parametrize("shape", [(300, 16), (7, 504), (5, 1032)], ids=str)
def test_a_block_adds_up_many_rows_for_a_weights_gradient(shape):
    config = Config("register_copy", 64, 8, blocks_per_unit=1)
    with interpreting(DeviceModel("cuda", "small", "sm_90", 3)) as gpu:
        check_example(get_op("layer_norm_backward"), shape, torch.float32, config)
    assert gpu.launches[-3].grid[0] == 3


@pytest.mark.parametrize(("name", "shape"), [("softmax", (5, 512)), ("rms_norm_backward", (3, 520))])
def test_a_job_too_large_for_one_launch_is_split(interpreted, monkeypatch, name, shape):
    monkeypatch.setattr(launching, "THREADS_PER_LAUNCH", 256)
    check_example(get_op(name), shape, torch.float32, VECTORS)
    assert any(launch.arguments["first_block"] for launch in interpreted.launches)


@pytest.mark.parametrize(
    ("shape", "blocks"),
    [((4096, 4), [16]), ((4096, 1024), [4096]), ((1, 256000), [125] * 3), ((2**33, 4), [2**23] * 4)],
    ids=str,
)
def test_the_default_shares_short_rows_and_splits_a_long_one(interpreted, shape, blocks):
    interpreted.run = False  # So the tensor needn't be as large.
    op, x = get_op("softmax"), torch.zeros(8).half()
    template = BACKEND.template(op)
    geometry = Rows(*shape, shape[1:], op.likely_codes[0])
    template.prepare(op, x.dtype, template.default(op, x.dtype, shape, H100), geometry, CPU)(x, (x,), ())
    assert [launch.grid[0] for launch in interpreted.launches] == blocks


def test_after_warming_no_row_that_suits_the_config_compiles(interpreted):
    interpreted.run = False
    op, x = get_op("layer_norm"), torch.zeros(9, 768)
    BACKEND.template(op).warm(op, x.dtype, BACKEND.template(op).default(op, x.dtype, x.shape, H100), CPU)
    loaded = len(launching._LOADED)
    run(op, x, x[0], x[0], options=((768,), ()))
    run(op, x[:, :64], options=((64,), ("weight", "bias")))
    assert (len(interpreted.launches), len(launching._LOADED)) == (2, loaded)
