"""From the public functions to the driver, through Triton's real compiler."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

import foretune
from foretune.kernels.backends.gpu import compiler
from foretune.kernels.backends.gpu.backend import BACKEND
from foretune.kernels.config import Config
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.errors import CompileError
from foretune.kernels.ops import get_op
from foretune.kernels.ops.geometry import Fold, Operand, Product, Walk
from foretune.kernels.problem import Problem
from support.gpu_calls import shifted
from support.recording_driver import A100, H100, MI300X, interpreting, recording

pytestmark = pytest.mark.triton

HALF, CPU = torch.float16, torch.device("cpu")


def prepare(name, geometry, config=None, device=CPU):
    op = get_op(name)
    template = BACKEND.template(op)
    config = config or template.default(op, HALF, op.default_shapes[0], H100)
    return template.prepare(op, HALF, config, geometry, device)


def flat(count):
    return Walk(1, 1, count, *[(Operand(0, 0, (0, 0, 1)),)] * 2)


def test_relu_launches_the_default_config_on_the_current_stream(recorded):
    x = torch.zeros(5000, dtype=HALF)
    y = foretune.relu(x)
    recorded.streams[0] = 77
    foretune.relu(x)
    first, second = recorded.launches
    assert (first.name, first.grid, first.warps) == ("foretune_relu_register_copy", (3, 1, 1), 8)
    assert first.arguments == {"out": y.data_ptr(), "in0": x.data_ptr(), "count": 5000}
    assert (first.device, first.stream, second.stream) == (0, 1000, 77)


@pytest.mark.parametrize(("model", "warps"), [(H100, 4), (MI300X, 2)])
def test_the_entry_in_this_models_file_is_the_one_launched(config_dir, model, warps):
    problem = Problem("relu", "float16", (5000,))
    save_entries(config_dir, model, [Entry(problem, Config("explicit_parallel", 128, 4).as_dict())])
    save_entries(config_dir, A100, [Entry(problem, Config("direct", 1024).as_dict())])
    with recording(model) as gpu:
        foretune.relu(torch.zeros(5000, dtype=HALF))
    (launch,) = gpu.launches
    assert (launch.name, launch.grid, launch.warps) == ("foretune_relu_explicit_parallel", (10, 1, 1), warps)


def test_an_entry_that_cannot_launch_gives_a_warning_and_the_default(recorded, config_dir):
    save_entries(config_dir, H100, [Entry(Problem("relu", "float16", (64,)), Config("direct", 2048).as_dict())])
    with pytest.warns(foretune.ForetuneWarning, match="threads must be one of 32, .*, 1024, not 2048"):
        foretune.relu(torch.zeros(64, dtype=HALF))
    assert recorded.launches[0].warps == 8


def test_a_launch_is_on_the_tensors_device_and_leaves_the_current_one_alone():
    x = torch.zeros(64, dtype=HALF)
    with recording(H100, A100) as gpu:
        for index in (1, 0):
            prepare("relu", flat(64), device=torch.device("cuda", index))(x, (x,), ())
            assert gpu.current == 0
    assert [(launch.device, launch.stream) for launch in gpu.launches] == [(1, 1001), (0, 1000)]
    assert [kernel.metadata.target.arch for kernel in gpu.compiles] == [80, 90]


def test_sizes_and_scalars_cause_no_compile(recorded):
    for size, slope in ((1, 0.1), (16, 1), (2_048_001, 0.0), (2_048_127, -3.5)):
        foretune.leaky_relu(torch.empty(size, dtype=HALF), slope)
        assert recorded.launches[-1].arguments["s0"] == slope
    assert len(recorded.compiles) == 1
    for rows, columns in ((2, 8), (25088, 16), (3, 11008)):
        foretune.bias_add(torch.empty(rows, columns, dtype=HALF), torch.empty(columns, dtype=HALF))
    assert len(recorded.compiles) == 2


@pytest.mark.parametrize("misaligned", ["input", "out"])
def test_a_misaligned_tensor_takes_the_safe_variant_for_that_call_only(recorded, misaligned):
    x = torch.zeros(64, dtype=HALF)
    foretune.relu(x)
    foretune.relu(**{"input": x, "out": x.clone(), misaligned: shifted(x, 1)})
    foretune.relu(x)
    assert ["ld.global.v4" in compiler.assembly(kernel) for kernel in recorded.compiles] == [True, False]
    assert len(recorded.launches) == 3


def test_many_short_rows_stay_on_the_grids_first_axis(recorded):
    kernel = foretune.get_kernel("bias_add", HALF, (70000, 8), "cpu", config=Config("direct", 32))
    kernel(torch.empty(70000, 8, dtype=HALF), torch.empty(8, dtype=HALF))
    assert recorded.launches[0].grid == (17500, 1, 1)


def test_billions_of_elements_are_covered_once_by_launches_that_fit(recorded):
    count, x = 2**33 + 5, torch.zeros(8, dtype=HALF)  # Nothing runs, so the tensor needn't be as large.
    prepare("relu", flat(count))(x, (x,), ())
    done = 0
    for launch in recorded.launches:
        assert launch.arguments["out"] == launch.arguments["in0"] == x.data_ptr() + 2 * done
        assert 0 <= launch.grid[0] * 2048 - launch.arguments["count"] < 2048
        done += launch.arguments["count"]
    assert (done, len(recorded.compiles)) == (count, 1)


@pytest.mark.parametrize(
    ("name", "geometry", "blocks"),
    [("amax", Fold(2**33, 8, 1), 2**33 // 256), ("linear", Product(2**33, 8, 8, False), 2**33 // 64)],
)
def test_billions_of_rows_are_covered_by_launches_that_fit(recorded, name, geometry, blocks):
    x = torch.zeros(8, dtype=HALF)
    prepare(name, geometry)(x, (x, x), ())
    ends = [launch.arguments["first_block"] + launch.grid[0] for launch in recorded.launches]
    assert [launch.arguments["first_block"] for launch in recorded.launches] == [0, *ends[:-1]]
    assert ends[-1] == blocks


def test_linear_goes_to_torch_until_it_is_tuned(recorded):
    x = torch.ones(4, 8)
    assert torch.equal(foretune.linear(x, x), torch.full((4, 4), 8.0))
    assert recorded.launches == []


def test_a_tile_too_large_for_shared_memory_is_a_compile_error():
    config = Config("register_copy", 256, 4, tile_m=32, tile_k=256, stages=8)
    with recording(A100), pytest.raises(CompileError, match=r"can't launch on cuda:0: .*shared memory"):
        prepare("linear", Product(64, 64, 64, False), config)


def test_after_warming_no_usual_call_compiles(recorded):
    op = get_op("bias_add")
    BACKEND.template(op).warm(op, HALF, Config("register_copy", 256, 8), CPU)
    compiles = len(recorded.compiles)
    for shape in ((1, 4096), (1, 5), (9, 16), (9, 1001)):
        x, bias = torch.zeros(shape, dtype=HALF), torch.zeros(shape[1], dtype=HALF)
        foretune.bias_add(x, bias)
        foretune.bias_add(shifted(x, 1), bias)
    assert (len(recorded.launches), len(recorded.compiles)) == (8, compiles)


@triton.jit
def doubled(out, x, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets, offsets < count) * 2, offsets < count)


@pytest.mark.parametrize("machine", [interpreting, lambda: recording(run=True)], ids=["interpreted", "compiled"])
def test_an_ordinary_triton_kernel_runs_on_the_stand_in(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x, out = torch.arange(100.0), torch.zeros(100)
    with machine():
        doubled[(2,)](out, x, 100, BLOCK=64, num_warps=2, enable_fp_fusion=False)
    assert torch.equal(out, 2 * x)


def test_triton_that_lacks_a_private_name_sends_calls_to_torch_with_one_warning(monkeypatch):
    monkeypatch.delattr("triton.compiler.ASTSource")
    x = torch.randn(64)
    with recording() as gpu, pytest.warns(foretune.ForetuneWarning, match="no triton.compiler.ASTSource") as caught:
        torch.testing.assert_close([foretune.relu(x), foretune.tanh(x)], [x.relu(), x.tanh()])
    assert (len(caught), gpu.launches) == (1, [])
