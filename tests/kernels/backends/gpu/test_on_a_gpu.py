"""What only a real GPU can show."""

import functools

import pytest
import torch

pytest.importorskip("triton")

import foretune
from foretune.autotune.selftest import layouts
from foretune.autotune.verify.verifier import make_case
from foretune.kernels.backends.gpu.backend import BACKEND
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.ops import all_ops, get_op
from foretune.kernels.ops.activations import ACTIVATIONS
from support.gpu_calls import check, run, shifted
from support.row_calls import PATHS, ROW_OPS, check_example, inputs

pytestmark = [pytest.mark.gpu, pytest.mark.triton]

GPU = torch.device("cuda", 0)
SHAPES = {1: [(70001,)], 2: [(300, 16), (33, 1001)], 3: [(3, 1032, 1), (1, 5001, 24), (70, 136, 35)]}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", [op for op in all_ops() if op.family != "attention"], ids=lambda op: op.name)
def test_every_strategy_is_right_aligned_or_not(op, dtype):
    for shape in SHAPES[len(op.axes)]:
        case = make_case(op, dtype, shape, GPU, special=op.family == "elementwise")
        space = foretune.search_space(op.name, dtype, shape, GPU)
        for config in {config.strategy: config for config in reversed(space)}.values():
            kernel = foretune.get_kernel(op.name, dtype, shape, GPU, config=config)
            case.check(kernel.call)
            case.check(kernel.call, offset=1)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_fast_instructions_are_accurate_enough(name):
    for dtype in (torch.float16, torch.bfloat16):
        check(name, torch.arange(-(2**15), 2**15, device=GPU).to(torch.int16).view(dtype))
    check(name, shifted(torch.arange(-(2**31), 2**31, 4099, device=GPU).to(torch.int32).view(torch.float32), 1))


@pytest.mark.parametrize("op", ROW_OPS, ids=lambda op: op.name)
def test_a_row_op_is_right_on_every_path(op):
    for turn, (config, shape) in enumerate(PATHS.values(), ROW_OPS.index(op)):
        if "stages" not in config.knobs or not torch.version.hip:
            check_example(op, shape, DTYPES[turn % 3], config, GPU, special=shape[0] > 3 and turn % 4 < 2)


@pytest.mark.parametrize("op", ROW_OPS, ids=lambda op: op.name)
def test_a_row_op_is_right_at_a_models_sizes_and_gives_the_same_bits_every_time(op):
    for shape in ((1201, 4096), (67, 50257), (1, 256000)):
        first = check_example(op, shape, torch.bfloat16, device=GPU)
        again = run(op, *inputs(op, shape, torch.bfloat16, GPU), options=op.example(shape).options)
        torch.testing.assert_close(again, first, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(300, 1024), (2, 256000)], ids=str)
def test_a_row_op_with_scratch_memory_can_be_captured_on_a_side_stream(shape):
    op = get_op("layer_norm_backward")
    case, kernel = make_case(op, torch.float32, shape, GPU), foretune.get_kernel(op.name, torch.float32, shape, GPU)
    for way in (layouts.side_stream, layouts.graph_capture):
        case.check(functools.partial(way, kernel.call))


def test_float32_linear_is_not_tf32():
    x = torch.full((64, 64), 1 + 2**-12, device=GPU)
    assert torch.equal(run("linear", x, torch.eye(64, device=GPU)), x)


def test_a_split_sum_gives_the_same_bits_every_time():
    x = torch.randn(2**24, device=GPU)
    assert len({float(run("sum", x, options=(0, False))) for _ in range(20)}) == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_pinned_linear_gives_the_same_bits_whole_and_in_parts(dtype):
    x, weight = (torch.randn(rows, 768, dtype=dtype, device=GPU) for rows in (64, 768))
    config = foretune.get_kernel("linear", dtype, (64, 768, 768), GPU).config
    linear = foretune.get_kernel("linear", dtype, (64, 768, 768), GPU, config=config)
    assert torch.equal(torch.cat([linear(part, weight) for part in x.split(8)]), linear(x, weight))


def test_a_call_is_ordered_on_a_side_stream():
    x, stream = torch.zeros(2**26, device=GPU), torch.cuda.Stream(GPU)
    foretune.relu(x)
    torch.cuda.synchronize(GPU)
    with torch.cuda.stream(stream):
        for _ in range(50):
            x.add_(1)
        assert bool((foretune.relu(x) == 50).all())


def test_calls_can_be_captured_and_replayed():
    x, graph = torch.zeros(2**20, device=GPU), torch.cuda.CUDAGraph()
    foretune.sum(foretune.relu(x), 0)
    with torch.cuda.graph(graph):
        total = foretune.sum(foretune.relu(x), 0)
    x.fill_(2)
    graph.replay()
    assert float(total) == 2**21


def test_a_tensor_on_another_device_is_computed_there():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.randn(5000, device="cuda:1")
    assert torch.equal(foretune.relu(x), x.relu())
    assert torch.cuda.current_device() == 0


def test_more_than_two_billion_elements_are_all_reached():
    if BACKEND.free_memory(GPU) < 6 * 2**30:
        pytest.skip("needs 6 GiB")
    x = torch.full((2**31 + 5,), -1.0, dtype=torch.float16, device=GPU)
    x[-1] = 3
    foretune.relu(x, inplace=True)
    assert (float(x.amin()), float(foretune.amax(x, 0))) == (0, 3)


def test_the_timer_samples_our_calls_and_torchs():
    timer, x = BACKEND.timer(GPU), torch.randn(2**20, device=GPU)
    for call in (foretune.relu, torch.relu):
        assert timer.sampler(call, (x,))() > 0
        assert timer.host_sampler(call, (x,))() > 0
