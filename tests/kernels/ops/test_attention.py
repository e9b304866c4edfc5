"""Attention beside torch's: values, layouts, special values and errors."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import foretune
from foretune import Config
from foretune.autotune.verify.verifier import Verifier
from foretune.kernels.backends import backend_named
from foretune.kernels.backends.cpu import compiler, runtime
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.factory import site_of
from foretune.kernels.ops import get_op
from foretune.kernels.ops.attention import flash_attention
from support.beside_torch import on_our_kernels

NAME = "scaled_dot_product_attention"
OP, CPU = get_op(NAME), torch.device("cpu")
TEMPLATE = backend_named("cpu").template(OP)
ours, torchs = foretune.scaled_dot_product_attention, F.scaled_dot_product_attention
torchs_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def launches():
    torch.manual_seed(0)
    with on_our_kernels() as counts:
        yield counts


def inputs(queries, keys, dtype=torch.float32, group=3, width=24, value_width=24, batch=2, heads=2):
    """Views as transformers makes them, with NaN in the gaps."""

    def view(length, count, size):
        whole = torch.full((batch, length + 1, count, size + 3), math.nan, dtype=dtype)
        return whole[:, :length, :, :size].normal_().transpose(1, 2)

    return view(queries, heads * group, width), view(keys, heads, width), view(keys, heads, value_width)


def assert_like_torchs(function, *tensors, **options):
    found = function(*tensors, enable_gqa=True, **options)
    expected = torchs(*tensors, enable_gqa=True, **options)
    assert (found.dtype, found.shape, found.stride()) == (expected.dtype, expected.shape, expected.stride())
    exact = torchs(*(x.double() if x.is_floating_point() else x for x in tensors), enable_gqa=True, **options)
    # Rounding the weights and the result costs an epsilon each, and a float32 score of 10 is off by as many.
    error = max(2 * torch.finfo(found.dtype).eps, 4e-6)
    torch.testing.assert_close(found.double(), exact, rtol=error, atol=error, equal_nan=True)
    return found


def kernel(dtype, threads=2, **knobs):
    return foretune.get_kernel(NAME, dtype, (1, 1, 1, 1), CPU, config=Config("register_copy", threads, **knobs))


def flash(*args, **kwargs):
    return site_of(flash_attention).call(*flash_attention.bind(*args, **kwargs))


@pytest.mark.usefixtures("never_torch")
@every_dtype
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 333), (7, 150), (70, 70), (150, 33)])
def test_plain_causal_and_masked_calls_have_torchs_values_and_strides(dtype, queries, keys):
    for width, value_width in [(64, 64), (1, 1), (37, 37), (24, 70)]:
        tensors = inputs(queries, keys, dtype, width=width, value_width=value_width)
        assert_like_torchs(ours, *tensors)
        assert_like_torchs(ours, *tensors, is_causal=True, scale=0.1)
    tensors = inputs(queries, keys, dtype)
    for shape in [(queries,), (2, 1, 1), (1, 6, queries), (6, 1)]:
        mask = torch.randn(*shape, keys + 2)[..., :keys]
        for each in (mask > -0.5, mask, mask.to(dtype)):
            assert_like_torchs(ours, *tensors, each)


@pytest.mark.usefixtures("never_torch")
@pytest.mark.parametrize("name", [NAME, f"{NAME}_causal", f"{NAME}_masked"])
@pytest.mark.parametrize("shape", [(3, 3, 200, 64), (2, 300, 100, 32)], ids=str)
def test_every_config_passes_the_tuners_check(name, shape):
    verifier = Verifier(get_op(name), torch.bfloat16, shape, CPU)
    for config in foretune.search_space(name, torch.bfloat16, shape, CPU):
        verifier.check(foretune.get_kernel(name, torch.bfloat16, shape, CPU, config=config).call)


@pytest.mark.usefixtures("never_torch")
@every_dtype
@pytest.mark.parametrize("queries", [1, 9])
def test_masked_rows_and_special_values_give_what_torch_gives(dtype, queries):
    query, key, value = inputs(queries, 200, dtype, batch=6, heads=1)
    allowed = torch.ones(6, 3, queries, 200, dtype=torch.bool)
    allowed[:, 0], allowed[:, 1, :, :150] = False, False
    query[1, :, :, 0], key[2, :, 5, 0], value[3, :, 5, 1], value[4, :, 160, 2] = math.nan, math.nan, math.inf, math.inf
    for hidden in (None, -math.inf, torch.finfo(dtype).min if dtype != torch.float16 else -math.inf):
        mask = torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, hidden) if hidden else allowed
        for function in (ours, kernel(dtype, threads=4)):
            found = assert_like_torchs(function, query, key, value, mask)
            assert bool(found[0, 0].any()) == (hidden not in (None, -math.inf))


@pytest.mark.usefixtures("never_torch")
@pytest.mark.parametrize("block_m", [32, 512])
def test_special_values_behind_a_causal_mask_reach_the_rows_that_they_reach_in_torch(block_m):
    query, key, value = inputs(600, 700, batch=1, heads=1, width=4, value_width=4)
    value[..., 40, 0], value[..., 511, 1], value[..., 650, 2], key[..., 590, 0] = math.inf, math.nan, math.inf, math.nan
    found = assert_like_torchs(kernel(torch.float32, block_m=block_m), query, key, value, is_causal=True)
    assert found[..., :512, 2].isfinite().all()


@pytest.mark.usefixtures("never_torch")
def test_large_scores_do_not_overflow():
    query, key, value = inputs(9, 300)
    assert_like_torchs(ours, query.round() * 64, key.round() * 64, value, scale=1)


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("sizes", [(1e-39, 3e38), (3e38, 1e-39)], ids=str)
def test_dot_products_lose_no_subnormal_factor(queries, sizes):
    query, key, value = inputs(queries, 40, torch.bfloat16)
    query.fill_(sizes[0]), key.zero_()[..., 3, :].fill_(sizes[1])
    assert_like_torchs(kernel(torch.bfloat16, dot_products=True), query, key, value, scale=0.5)


@pytest.mark.parametrize(("queries", "keys"), [(1, 65), (2, 1025), (50, 50)])
def test_result_is_the_same_on_any_number_of_threads(queries, keys):
    tensors, results, before = inputs(queries, keys, batch=1, heads=3), [], torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(assert_like_torchs(kernel(torch.float32, block_n=64), *tensors))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.usefixtures("never_torch")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("queries", [1, 9])
def test_flash_attention_has_both_results_of_torchs_kernel(dtype, queries):
    tensors, mask = inputs(queries, 100, dtype), torch.randn(2, 1, queries, 100)
    mask[0, 0, 0] = -math.inf
    for options in [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": mask}, {"attn_mask": mask[0, 0].to(dtype)}]:
        error = max(2 * torch.finfo(dtype).eps, 1e-5)
        found, expected = flash(*tensors, **options), torchs_flash(*tensors, **options)
        torch.testing.assert_close(found, expected, check_stride=True, rtol=error, atol=error)
        torch.testing.assert_close(found[1], torchs_flash(*(x.float() for x in tensors), **as_floats(options))[1])


def as_floats(options):
    return {name: x.float() if name == "attn_mask" else x for name, x in options.items()}


def test_calls_that_no_kernel_covers_get_torchs_result_or_error(launches):
    def outcome(function, *args, **kwargs):
        torch.manual_seed(0)
        try:
            return function(*args, **kwargs)
        except (RuntimeError, TypeError, IndexError) as error:
            return f"{error!r}"

    (q, k, v), mask, grouped = inputs(5, 7, group=1), torch.randn(5, 7), inputs(5, 7)
    calls = [
        *[(q[0], k[0], v[0]), (q, k[:1], v[:1]), (q[..., ::2], k[..., ::2], v), (q, k[..., :5], v), grouped],
        *[(q, k.half(), v), (q, k[:, :0], v[:, :0]), (q, k, v, None, 0.5), (q, k, v, None, 0.0, 1)],
        *[(q, k, v, each) for each in (mask[0], mask[:, :1], mask[:3], mask.half(), mask.long(), mask.t())],
        (q, k, v, mask, 0.0, True),
    ]
    pairs = [(outcome(ours, *call), outcome(torchs, *call)) for call in calls]
    pairs += [(outcome(ours, q, k, v, scale=x), outcome(torchs, q, k, v, scale=x)) for x in (0.0, -1.0)]
    for each in (mask > 0, mask[None]):
        pairs.append((outcome(flash, q, k, v, attn_mask=each), outcome(torchs_flash, q, k, v, attn_mask=each)))
    for found, expected in pairs:
        assert found == expected if isinstance(expected, str) else torch.equal(found, expected)
    assert ours(q.clone().requires_grad_(), k, v).grad_fn.name() == "ScaledDotProductFlashAttentionForCpuBackward0"
    assert not launches


def test_results_on_meta_lie_as_real_ones_do():
    for value_width, mask in itertools.product((24, 8), (None, torch.zeros(5, 7), torch.zeros(1, 5, 7))):
        call = OP.bind(*inputs(5, 7, value_width=value_width), mask, enable_gqa=True)
        bare = tuple(torch.empty_strided(x.shape, x.stride(), device="meta") for x in call.tensors)
        found, expected = OP.on_meta(call._replace(tensors=bare)), OP.reference(*call.tensors, *call.options)
        assert (found.shape, found.stride()) == (expected.shape, expected.stride())


def test_a_longer_cache_compiles_nothing():
    query, key, value = inputs(1, 600)
    ours(query, key[:, :, :1], value[:, :, :1], enable_gqa=True)
    ours(query, key, value, enable_gqa=True)
    loaded = len(compiler._loaded)
    for keys in range(2, 600, 23):
        ours(query, key[:, :, :keys], value[:, :, :keys], enable_gqa=True)
    assert len(compiler._loaded) == loaded


@pytest.mark.parametrize("arch", ["x86_64-avx2", "aarch64-neon"])
@pytest.mark.usefixtures("never_torch")
def test_code_for_narrower_registers_is_right(arch, monkeypatch):
    def prepare(op, dtype, config, geometry, device):
        return runtime.launch_of(TEMPLATE.bind(op, dtype, config, geometry, arch))

    monkeypatch.setitem(vars(TEMPLATE), "prepare", prepare)
    tensors = inputs(45, 150, torch.bfloat16, width=37, value_width=37)
    assert_like_torchs(ours, *tensors, is_causal=True)
    assert_like_torchs(ours, *tensors, torch.rand(45, 150) > 0.5)
