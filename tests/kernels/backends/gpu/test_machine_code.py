"""What the real compiler makes of the kernels, for GPUs that aren't here."""

import re
import subprocess

import pytest
import torch

pytest.importorskip("triton")

from triton.backends.nvidia.compiler import get_ptxas

from foretune.kernels.backends.gpu.backend import BACKEND
from foretune.kernels.config import Config
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.expression import functions as fn
from foretune.kernels.ops import all_ops, get_op
from foretune.kernels.ops.activations import ACTIVATIONS
from support.expressions import define
from support.gpu_calls import ONE_OF_EACH, compiled, users_op
from support.recording_driver import A100, B200, H100, MI300X

pytestmark = pytest.mark.triton

every_model = pytest.mark.parametrize("model", [A100, H100, B200, MI300X], ids=lambda model: model.arch)
both_vendors = pytest.mark.parametrize("model", [H100, MI300X], ids=lambda model: model.arch)
HALF = torch.float16


# The oldest Triton compiles each activation in one dtype, and the dtypes take turns.
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[pytest.mark.any_triton] * (dtype != DTYPES[turn % 3]))
        for turn, name in enumerate(ACTIVATIONS)
        for dtype in DTYPES
    ],
    ids=str,
)
def test_activation_moves_128_bits_keeps_nan_and_spills_nothing(name, dtype):
    code, used = compiled(name, dtype, (2_048_001,), H100)
    assert (code.wide_loads, code.wide_stores, used.spilled, used.shared) == (1, 1, 0, 0)
    assert code.nan_dropping == 0
    assert code.matching(r"^div\.(rn|full)|^call|\.f64") == 0


@every_model
def test_the_three_strategies_load_differently(model):
    direct, explicit, copy = codes = [compiled("hardtanh", HALF, (2_048_127,), model, c) for c in ONE_OF_EACH]
    # Full blocks, and then the last block's masked loads.
    assert (direct[0].wide_loads, direct[0].loads) == (0, 1)
    assert (explicit[0].wide_loads, explicit[0].loads) == (0, 4 + 4)
    assert (copy[0].wide_loads, copy[0].loads, copy[0].wide_stores) == (1, 1 + 8, 1)
    assert [(code.nan_dropping, used.spilled) for code, used in codes] == [(0, 0)] * 3


@both_vendors
def test_the_variant_for_misaligned_tensors_has_no_vector_access(model):
    code, _ = compiled("relu", HALF, (4096,), model, aligned=False)
    assert (code.loads, code.wide_loads, code.wide_stores) == (16, 0, 0)


@both_vendors
@pytest.mark.parametrize(("name", "shape"), [("bias_add", (25088, 16)), ("silu_and_mul", (1024, 11008))])
def test_rows_get_full_vectors_and_no_integer_division(name, shape, model):
    code, used = compiled(name, HALF, shape, model)
    assert (code.wide_loads, code.wide_stores, used.spilled, used.shared) == (2, 1, 0, 0)
    assert code.matching(r"^(div|rem)\.[su]|^v_rcp_iflag") == 0


def test_a_ragged_bias_leaves_the_tensor_its_vectors():
    code, used = compiled("bias_add", HALF, (1000, 17), H100)
    assert (code.wide_loads, code.wide_stores, used.shared) == (1, 1, 0)


@pytest.mark.parametrize(("model", "names"), [(H100, ("ex2.approx", "(div|rcp).approx")), (MI300X, ("v_exp", "v_rcp"))])
def test_silu_takes_one_fast_exponential_and_one_fast_reciprocal(model, names):
    code, _ = compiled("silu", HALF, (4096,), model, Config("direct", 256))
    assert [code.matching(name) for name in names] == [1, 1]


@both_vendors
def test_every_primitive_compiles_in_a_users_op(model):
    def everything(x, y, scale=1.0):
        smooth = fn.erf(x) + fn.tanh(y) + fn.sigmoid(-x) + fn.expm1(x) + fn.log1p(y) + fn.log(x) * fn.rsqrt(y)
        return fn.where(((x < y) | (x == 0)) & ~(y <= scale), smooth, fn.maximum(x / y, fn.exp(1 / scale)) * -0.0)

    code, used = compiled(define(everything), torch.float32, (4096,), model)
    assert (code.wide_loads, used.spilled, code.matching(r"\.f64|_f64")) == (2, 0, 0)


@both_vendors
@pytest.mark.parametrize("shape", [(1, 25088, 16), (1024, 4096, 1), (1, 4_194_305, 1)], ids=str)
def test_sum_loads_vectors_and_uses_no_atomics(shape, model):
    code, used = compiled("sum", HALF, shape, model)
    assert code.wide_loads >= 2
    assert (code.matching(r"^(atom|red)\.|atomic"), used.spilled) == (0, 0)


@pytest.mark.parametrize("model", [A100, H100, B200], ids=lambda model: model.arch)
@pytest.mark.parametrize("shape", [(1, 1024, 4096), (32, 4, 1)], ids=str)
def test_amax_uses_only_maxima_that_keep_nan(shape, model):
    code, _ = compiled("amax", torch.float32, shape, model)
    assert code.matching(r"max.*\.NaN") > 0
    assert code.nan_dropping == 0


def test_amax_on_amd_checks_for_nan_beside_each_maximum():
    code, _ = compiled("amax", torch.float32, (1024, 4096, 1), MI300X)
    # The maximum of a register and itself only makes a NaN quiet.
    maxima = [a != b for a, b in re.findall(r"v_max_f32\S* \w+, (\S+), (\w+)", code.text)]
    assert code.matching(r"^v_cmp_[ou]_f32") == sum(maxima) > 0


@every_model
def test_half_linear_uses_the_matrix_units_and_float32_never_tf32(model):
    half, used = compiled("linear", HALF, (128, 256, 256), model)
    assert half.matching("mma|mfma") > 0
    assert half.wide_loads > 0
    assert used.spilled == 0
    single, used = compiled("linear", torch.float32, (128, 256, 256), model)
    assert single.matching(r"^fma.*f32|^v_(mfma|fmac?|pk_fma)_f32") > 0
    assert (single.matching("tf32|xf32"), used.spilled) == (0, 0)


@both_vendors
@pytest.mark.parametrize("name", ["sum", "linear"])
def test_strategies_of_the_other_families_load_differently(name, model):
    op = get_op(name)
    shape = op.default_shapes[0]
    first = {c.strategy: c for c in reversed(BACKEND.template(op).space(op, HALF, shape, model))}
    codes = {strategy: compiled(name, HALF, shape, model, config)[0] for strategy, config in first.items()}
    assert codes["direct"].wide_loads == codes["explicit_parallel"].wide_loads == 0 < codes["register_copy"].wide_loads
    assert codes["direct"].loads < codes["explicit_parallel"].loads


@both_vendors
def test_rows_of_odd_length_are_summed_in_vectors(model):
    code, used = compiled("sum", torch.bfloat16, (4096, 50257, 1), model)
    assert (code.wide_loads >= 2, used.spilled) == (True, 0)


@pytest.mark.parametrize("rows", [128, 256])
def test_ptxas_finds_no_loss_of_performance_in_the_largest_tiles(rows, tmp_path):
    config = Config("register_copy", 256, 128, tile_m=rows, tile_k=64, stages=3)
    code, used = compiled("linear", HALF, (4096,) * 3, H100, config)
    (tmp_path / "kernel.ptx").write_text(code.text)
    command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert (code.matching("^wgmma.mma_async") > 0, "registers" in log, used.spilled) == (True, True, 0)
    assert not re.search(r"\(C\d+\)|warning", log), log


@pytest.mark.parametrize(
    "name", [op.name for op in all_ops() if op.is_local and re.search("_backward|_and_mul", op.name)]
)
def test_built_in_gradients_and_gates_take_the_fast_division_in_half_types(name):
    op = get_op(name)
    code, used = compiled(op, torch.bfloat16, op.default_shapes[-1], H100, Config("direct", 256))
    assert (code.matching(r"^div\.(rn|full)|^call"), used.spilled) == (0, 0)


def test_float32_gradients_and_users_ops_keep_the_exact_division():
    for op, dtype in ((get_op("mish_backward"), torch.float32), (users_op(lambda x: 1 / x), HALF)):
        assert compiled(op, dtype, (4096,), H100, Config("direct", 256))[0].matching(r"^div\.rn") > 0


@both_vendors
@pytest.mark.parametrize(("name", "reads", "writes"), [("softmax", 1, 1), ("add_rms_norm", 3, 2)])
def test_a_row_that_fits_in_registers_is_read_once_in_vectors(name, reads, writes, model):
    code, used = compiled(name, torch.bfloat16, (16384, 4096), model)
    assert (code.loads, code.wide_loads, code.wide_stores, used.spilled) == (2 * reads, 2 * reads, 2 * writes, 0)


@both_vendors
def test_a_weights_gradient_takes_vectors_and_no_atomics(model):
    code, used = compiled("layer_norm_backward", torch.bfloat16, (16384, 4096), model)
    assert code.wide_loads >= 3
    assert (code.matching(r"^(atom|red)\.|atomic"), used.spilled) == (0, 0)


@both_vendors
def test_logits_of_odd_length_keep_their_vectors_and_take_the_fast_exponential(model):
    code, used = compiled("cross_entropy_backward", torch.bfloat16, (2048, 50257), model)
    # One in each pass. The single loads are the row's two ends, and on NVIDIA its target and its gradient.
    singles = 3 if model is H100 else 1
    assert (code.wide_loads, code.loads, code.wide_stores, used.spilled) == (3, 3 + singles, 1, 0)
    assert code.matching(r"^div\.(rn|full)|^call|^v_div_scale") == 0


def test_the_three_strategies_load_a_row_differently():
    codes = [compiled("rms_norm", HALF, (4096, 1024), H100, config)[0] for config in ONE_OF_EACH]
    assert [(code.wide_loads, code.loads) for code in codes] == [(0, 2), (0, 8), (2, 2)]
