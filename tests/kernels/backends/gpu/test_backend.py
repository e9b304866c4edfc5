"""Identity, search spaces, validation and screening."""

import math
import threading

import pytest
import torch

pytest.importorskip("triton")

import triton

from foretune.autotune.targets.registry import on_device
from foretune.autotune.verify.verifier import Verifier
from foretune.kernels.backends import backend_named
from foretune.kernels.backends.gpu import compiler
from foretune.kernels.backends.gpu.backend import BACKEND
from foretune.kernels.backends.gpu.targets import target_of
from foretune.kernels.config import STRATEGIES, Config, DeviceModel
from foretune.kernels.configs.lookup import choose
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.errors import UsageError
from foretune.kernels.ops import all_ops, get_op
from foretune.kernels.problem import Problem
from support.gpu_calls import users_op
from support.programs import run_after_torch
from support.recording_driver import A100, H100, MI300X, recording

HALF, GPU = torch.float16, torch.device("cuda", 0)


def test_every_family_has_a_template_on_both_backends_but_for_attention_on_gpus():
    assert "attention" not in BACKEND.templates
    assert {op.family for op in all_ops()} == {*BACKEND.templates, "attention"} == set(backend_named("cpu").templates)


def test_models_are_told_apart():
    nvidia = [
        H100,
        DeviceModel("cuda", "NVIDIA H100 PCIe", "sm_90", 114),
        DeviceModel("cuda", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "sm_90", 16),
        DeviceModel("cuda", "NVIDIA GeForce RTX 5090", "sm_120", 170),
    ]
    amd = [MI300X, DeviceModel("hip", "AMD Instinct MI250X / MI250", "gfx90a", 110)]
    for models in (nvidia, amd):
        with recording(*models) as gpu:
            assert [BACKEND.identify(torch.device("cuda", i)) for i in range(len(models))] == models
            gpu.current = 1
            assert BACKEND.identify(torch.device("cuda")) == models[1]


@pytest.mark.parametrize(("arch", "width"), [("gfx90a", 64), ("gfx942", 64), ("gfx1100", 32), ("gfx1201", 32)])
def test_amd_warps_have_the_width_of_their_architecture(arch, width):
    assert target_of(DeviceModel("hip", "", arch, 1)).warp_size == width


@pytest.mark.triton
def test_the_compiler_is_the_triton_that_would_be_imported():
    assert BACKEND.compiler() == f"triton {triton.__version__}"


def test_reviewing_a_file_imports_no_compiler():
    program = """
import sys, torch
from foretune.kernels.backends import backend_named
from foretune.kernels.config import DeviceModel
from foretune.kernels.ops import get_op
backend, model = backend_named("cuda"), DeviceModel("cuda", "any", "sm_90", 1)
for op in map(get_op, ("gelu", "sum", "linear", "rms_norm_backward")):
    template = backend.template(op)
    template.validate(op, torch.half, template.space(op, torch.half, op.default_shapes[0], model)[0], model)
    print(template.kernel_hash(op, torch.half, model))
backend.compiler()
assert not {"triton", "llvmlite"} & set(sys.modules)
"""
    ops = map(get_op, ("gelu", "sum", "linear", "rms_norm_backward"))
    assert run_after_torch(program).split() == [BACKEND.template(op).kernel_hash(op, HALF, H100) for op in ops]


def test_editing_an_expression_changes_the_hash():
    ops = [users_op(lambda x: x * 2), users_op(lambda x: x * 2), users_op(lambda x: x * 3)]
    first, same, edited = (BACKEND.template(op).kernel_hash(op, HALF, H100) for op in ops)
    assert first == same != edited


@pytest.mark.parametrize("model", [A100, MI300X], ids=lambda model: model.arch)
@pytest.mark.parametrize("name", ["relu", "bias_add", "sum", "linear", "softmax", "layer_norm_backward"])
def test_a_space_is_valid_and_has_the_default_and_every_strategy(name, model):
    op = get_op(name)
    template = BACKEND.template(op)
    for dtype in DTYPES:
        for shape in (*op.default_shapes, (1,) * len(op.axes)):
            space = template.space(op, dtype, shape, model)
            assert len(set(space)) == len(space)
            assert template.default(op, dtype, shape, model) in space
            assert {config.strategy for config in space} == set(STRATEGIES)
            for config in space:
                template.validate(op, dtype, config, model)


@pytest.mark.parametrize(("model", "warp"), [(H100, 32), (MI300X, 64)])
def test_threads_run_from_one_warp_to_1024(model, warp):
    op = get_op("relu")
    space = BACKEND.template(op).space(op, HALF, (2**22,), model)
    assert (min(c.threads for c in space), max(c.threads for c in space)) == (warp, 1024)
    assert {config.elements_per_thread for config in space} == {1, 2, 4, 8, 16, 32}
    assert BACKEND.template(op).default(op, torch.float32, (1,), model) == Config("register_copy", 256, 4)


@pytest.mark.parametrize(
    ("name", "config", "model", "cause"),
    [
        ("relu", Config("direct", 2048), H100, "threads must be one of 32, 64, 128, 256, 512, 1024, not 2048"),
        ("relu", Config("direct", 32), MI300X, "one of 64, 128, 256, 512, 1024, not 32"),
        ("relu", Config("register_copy", 64, 3), H100, "elements_per_thread must be"),
        ("relu", Config("direct", 64, streaming=True), H100, 'no knob "streaming"'),
        ("relu", Config("direct", 64), DeviceModel("cuda", "", "hopper", 1), "written like sm_90"),
        ("sum", Config("direct", 64, tile_column=8), H100, 'did you mean "tile_columns"'),
        ("sum", Config("direct", 64, tile_columns=128), H100, "tile_columns must be"),
        ("sum", Config("direct", 64, tile_columns=True), H100, "tile_columns must be"),
        ("softmax", Config("direct", 64, stages=0), H100, "stages must be a whole number from 1 to 4"),
        ("softmax", Config("register_copy", 1024, 64, stages=3), H100, "can't stage that many tiles"),
        ("softmax", Config("direct", 64, blocks_per_unit="2"), H100, "blocks_per_unit must be"),
        ("linear", Config("direct", 64), H100, "256 or more"),
        ("linear", Config("direct", 256, tile_m="16"), H100, "tile_m must be"),
        ("linear", Config("direct", 256, tile_m=32), H100, "/ tile_m must be"),
        ("linear", Config("direct", 256, stages=None), H100, "stages must be"),
    ],
)
def test_a_config_that_cannot_run_is_refused_with_its_cause(name, config, model, cause):
    op = get_op(name)
    with pytest.raises(UsageError, match=cause):
        BACKEND.template(op).validate(op, HALF, config, model)


@pytest.mark.parametrize(("count", "current", "way"), [(1, 0, "quick"), (2, 1, "quick"), (2, 0, "named")])
def test_an_output_is_made_on_its_own_gpu_whichever_is_current(monkeypatch, count, current, way):
    wanted = torch.device("cuda", count - 1)
    with recording(*[H100] * count) as gpu:

        def quick(shape, strides, dtype):
            assert type(shape) is type(strides) is tuple  # Torch refuses a `torch.Size` here.
            return "quick", gpu.current

        monkeypatch.setattr("foretune.kernels.backends.gpu.backend._allocate_on_current_gpu", quick)
        monkeypatch.setattr(torch, "empty_strided", lambda *_, dtype, device: ("named", device.index))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        allocate = BACKEND.allocator(torch.Size([4]), (1,), HALF, wanted)
        gpu.current = current
        assert allocate() == (way, wanted.index)


@pytest.mark.triton
def test_screening_drops_what_spills_or_cannot_launch():
    good, invalid = Config("direct", 256), Config("direct", 4096)
    spills = Config("register_copy", 1024, 64, tile_m=256, tile_k=16, stages=1)
    too_large = Config("register_copy", 256, 4, tile_m=32, tile_k=256, stages=8)
    with recording(A100) as gpu:
        rejected = BACKEND.screen(get_op("linear"), HALF, (64,) * 3, [good, invalid, spills, too_large], GPU)
    assert set(rejected) == {invalid, spills, too_large}
    assert "spills" in rejected[spills]
    assert "shared memory" in rejected[too_large]
    assert gpu.launches == []


@pytest.mark.triton
def test_candidates_compile_at_the_same_time_and_only_once(recorded, monkeypatch):
    meeting, real = threading.Barrier(2, timeout=60), compiler.compile_variant

    def compile_in_step(variant, target):
        if threading.current_thread() is not threading.main_thread():
            meeting.wait()
        return real(variant, target)

    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(compiler, "compile_variant", compile_in_step)
    configs = [Config("direct", 64), Config("direct", 128)]
    assert BACKEND.screen(get_op("relu"), HALF, (4096,), configs, GPU) == {}
    assert len(recorded.compiles) == 4  # Each again from the disk cache, to be loaded.
    assert BACKEND.screen(get_op("relu"), HALF, (99,), configs, GPU) == {}
    assert len(recorded.compiles) == 4


def test_the_variants_that_the_checks_need_compile_in_the_parallel_step(recorded, monkeypatch):
    op, config, shape = get_op("linear"), Config("register_copy", 64, 4, tile_m=16), (16, 32, 16)
    template, probes = BACKEND.template(op), Verifier(op, HALF, shape, torch.device("cpu")).shapes
    in_parallel, real = set(), compiler.compile_variant

    def compile_and_note(variant, target):
        if threading.current_thread() is not threading.main_thread():
            in_parallel.add(variant)
        return real(variant, target)

    monkeypatch.setattr(compiler, "compile_variant", compile_and_note)
    monkeypatch.setattr(template, "space", lambda *_: [config])
    subject = on_device(Problem("linear", "float16", shape), H100, torch.device("cpu"))
    subject.open()
    assert subject.screen() == []
    needed = {variant for each in (shape, *probes) for variant in template.variants_for(op, HALF, config, each)}
    assert len(needed) > 1
    assert in_parallel >= needed


@pytest.mark.parametrize("op", [op for op in all_ops() if op.family in BACKEND.templates], ids=lambda op: op.name)
def test_every_op_has_shapes_that_fill_a_gpu(op):
    sizes = [max(map(math.prod, op.example(op.stored_shape(shape)).shapes)) for shape in BACKEND.filling_shapes(op)]
    assert min(sizes) >= 2**26


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(16384, 2, 4096), (4096, 50257, 1), (2**23, 4, 1), (1, 2**22, 16)], ids=str)
def test_the_default_reduction_tile_fits_the_shape(recorded, shape, dtype):
    op = get_op("sum")
    template = BACKEND.template(op)
    config = template.default(op, dtype, shape, H100)
    columns = config.knobs["tile_columns"]
    tile = (config.threads * config.elements_per_thread // columns, columns)
    sizes = shape[:2] if shape[2] == 1 else shape[1:]
    assert math.prod(size / (math.ceil(size / side) * side) for size, side in zip(sizes, tile, strict=True)) >= 0.5
    assert template.trusts_default(op, dtype, shape, H100)


@pytest.mark.parametrize(
    ("shape", "uses_torch"), [((2**22, 4, 4), True), ((16384, 64, 64), True), ((2, 4, 4), False)], ids=str
)
def test_untuned_a_large_reduction_that_no_tile_fits_goes_to_torch(shape, uses_torch):
    assert choose(get_op("sum"), torch.bfloat16, shape, H100).uses_torch == uses_torch
