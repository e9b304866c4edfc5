"""Any layout gives torch's values, shape and strides, and nothing outside a view is written."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import foretune
from foretune import Config
from foretune.kernels.ops import get_op

pytestmark = pytest.mark.usefixtures("never_torch")

# How a kernel walks memory depends on a dtype only by its width.
DTYPES = [torch.float32, torch.bfloat16]
CONFIGS = [
    Config("direct", 2),
    Config("explicit_parallel", 3, 4),
    Config("register_copy", 1, 1),
    Config("register_copy", 2, 16),
    Config("register_copy", 2, 8, prefetch=False),
    Config("register_copy", 2, 32, streaming=True),
]
shapes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 5, 16, 33]), max_size=4)


@st.composite
def views(draw, shape, dtype, may_expand=True):
    """A tensor of `shape`, permuted, stepped, offset or expanded, and the buffer behind it."""
    strides, extent = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for axis in draw(st.permutations(range(len(shape))) | st.just(range(len(shape))[::-1])):
        if not (may_expand and draw(st.integers(0, 7)) == 7):
            strides[axis] = extent
            extent = extent * max(shape[axis], 1) + draw(st.sampled_from([0, 0, 0, 3]))
    offset = draw(st.integers(0, 9))
    buffer = torch.randn(offset + extent + 40, generator=torch.Generator().manual_seed(extent)).to(dtype)
    return buffer.as_strided(shape, strides, offset), buffer


def assert_like_torch(result, op, tensors):
    torch.testing.assert_close(result, op.reference(*(x.double() for x in tensors)).to(result.dtype))
    expected = op.reference(*tensors)
    # Along an axis of length 1, a fused op's stride needn't be that of torch's two steps.
    assert [s for s, n in zip(result.stride(), result.shape, strict=True) if n > 1] == [
        s for s, n in zip(expected.stride(), expected.shape, strict=True) if n > 1
    ]


@settings(max_examples=600)
@given(st.data(), shapes, st.sampled_from(DTYPES), st.sampled_from(CONFIGS))
def test_any_inputs_give_torchs_result(data, shape, dtype, config):
    op = get_op(data.draw(st.sampled_from(["silu", "bias_add", "bias_add_relu", "silu_and_mul"])))
    if op.name == "silu_and_mul":
        shape = [*shape[:-1], 2 * shape[-1]] if shape else [2]
    tensors = [data.draw(views(shape, dtype))[0]]
    if op.name.startswith("bias"):
        tail = shape[data.draw(st.integers(0, len(shape))) :]
        tensors.append(data.draw(views([data.draw(st.sampled_from([n, n, 1])) for n in tail], dtype))[0])
    assert_like_torch(foretune.get_kernel(op.name, dtype, (1, 1), "cpu", config=config)(*tensors), op, tensors)


@settings(max_examples=300)
@given(st.data(), shapes, st.sampled_from(DTYPES), st.sampled_from(CONFIGS), st.booleans())
def test_only_the_view_is_written(data, shape, dtype, config, inplace):
    out, buffer = data.draw(views(shape, dtype, may_expand=False))
    x = out if inplace else data.draw(views(shape, dtype))[0]
    expected = buffer.clone()
    expected.as_strided(shape, out.stride(), out.storage_offset()).copy_(x.clamp(-0.5, 0.25))
    kernel = foretune.get_kernel("hardtanh", dtype, shape, "cpu", config=config)
    assert (kernel(x, -0.5, 0.25, inplace=True) if inplace else kernel(x, -0.5, 0.25, out=out)) is out
    assert torch.equal(buffer, expected)


@pytest.mark.parametrize("config", CONFIGS, ids=repr)
@pytest.mark.parametrize("shape", [(25088, 16), (700, 3), (70000, 8), (301, 511), (77, 513), (3, 40001), (5000, 1)])
def test_long_calls_are_shared_out_without_gaps(shape, config):
    x, bias = torch.randn(shape), torch.randn(shape[1])
    out = torch.full((x.numel() + 1,), torch.nan)[1:].view(shape)
    foretune.get_kernel("bias_add", x.dtype, shape, "cpu", config=config)(x, bias, out=out)
    assert torch.equal(out, x + bias)


def test_channels_last_stays_channels_last():
    x = torch.randn(2, 5, 7, 3).contiguous(memory_format=torch.channels_last)
    assert foretune.gelu(x).stride() == x.stride()
    assert torch.equal(foretune.bias_add(x, x[0, :, :1, :1]), x + x[0, :, :1, :1])


def test_a_batch_of_one_image_stays_channels_last_through_a_convolution():
    x = torch.randn(4, 5, 3).permute(2, 0, 1).unsqueeze(0)
    convolve = torch.nn.Conv2d(3, 2, 1)
    assert convolve(foretune.relu(x)).stride() == convolve(x.relu()).stride()


@settings(max_examples=300)
@given(st.data(), st.lists(st.sampled_from([1, 1, 2, 3]), max_size=5))
def test_axes_of_length_one_get_torchs_strides_too(data, shape):
    x, bias = (data.draw(views(shape[cut:], torch.float32))[0] for cut in (0, data.draw(st.integers(0, 2))))
    assert foretune.silu(x).stride() == torch.nn.functional.silu(x).stride()
    assert foretune.bias_add(x, bias).stride() == (x + bias).stride()


def test_data_off_its_dtypes_alignment_can_be_streamed():
    x = torch.frombuffer(bytearray(4001), dtype=torch.float32, offset=1)
    kernel = foretune.get_kernel("hardtanh", x.dtype, x.shape, "cpu", config=CONFIGS[-1])
    assert kernel(x, 1, 2, inplace=True).tolist() == [1] * 1000


@pytest.mark.parametrize("shift", [-40, -1, 1, 40])
def test_an_output_that_partly_overlaps_its_input_gets_the_right_values(shift):
    buffer = torch.randn(1000)
    x, out = buffer[100:900], buffer[100 + shift : 900 + shift]
    expected = x.relu()
    assert torch.equal(foretune.relu(x, out=out), expected)


def test_an_output_may_hold_the_bias():
    x = torch.randn(50, 600)
    expected = x + x[0]
    assert torch.equal(foretune.bias_add(x, x[0], out=x), expected)
