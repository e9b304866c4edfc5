import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foretune.autotune.verify.tolerance import WithinTolerance, poison

pytestmark = pytest.mark.triton


def mismatch(got, wanted, tolerance=None):
    return WithinTolerance(wanted, got.dtype, tolerance).mismatch(got)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_another_order_of_summation_passes_and_a_lost_term_does_not(dtype):
    a, b = torch.randn(2, 64, 4096, generator=torch.Generator().manual_seed(0)).to(dtype).float()
    exact = a.double() @ b.double().T
    assert mismatch((a @ b.T).to(dtype), exact) is None
    assert mismatch((a[:, 1:] @ b[:, 1:].T).to(dtype), exact)


def test_zeros_do_not_pass_for_small_values():
    assert mismatch(torch.zeros(9), torch.full((9,), 1e-9))


def test_a_masked_value_does_not_loosen_the_rest():
    assert mismatch(torch.tensor([1, 1.5, -1e30]), torch.tensor([1, 1, -1e30]))


def test_tolerance_applies_to_floats_only():
    assert mismatch(torch.tensor([1.001]), torch.tensor([1.0]))
    assert mismatch(torch.tensor([1.001]), torch.tensor([1.0]), 0.01) is None
    assert mismatch(torch.tensor([2**60 + 1]), torch.tensor([2**60]), 0.01)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_special_values_must_match(special):
    wanted = torch.tensor([1.0, special])
    assert mismatch(wanted, wanted) is None
    assert mismatch(torch.ones(2), wanted)
    assert mismatch(wanted, torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.int64])
def test_poison_is_reported_as_unwritten(dtype):
    out = torch.empty(2, dtype=dtype).fill_(poison(dtype))
    assert mismatch(out, torch.ones(2)) == "element 0 of 2 was never written"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_causal_attention_may_round_its_weights_but_not_miss_a_key(dtype):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 2, 2048, 128, generator=generator).to(dtype).float()
    hidden = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    weights = (q @ k.mT / 128**0.5).masked_fill(hidden, -torch.inf).softmax(-1)
    expected = WithinTolerance(weights @ v, dtype, None)
    # Kernels round the weights, to multiply them on the matrix units.
    out = (weights.to(dtype).float() @ v).to(dtype)
    assert expected.mismatch(out) is None
    for row in (3, 100):
        wrong = out.clone()
        wrong[1, row] = weights[1, row, :row] @ v[1, :row]
        assert expected.mismatch(wrong) is not None


def test_row_that_is_mostly_masked_is_held_to_the_usual_size():
    scores = torch.ones(8, 32)
    scores[0, 4:] = -1e9
    wrong = scores.clone()
    wrong[0, 0] = 1.01
    assert "element 0 " in WithinTolerance(scores, torch.float32, None).mismatch(wrong)


class DeterministicCuda(TorchDispatchMode):
    """Raises as CUDA does under `torch.use_deterministic_algorithms(True)`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name().startswith(("aten::median.dim", "aten::nanmedian.dim", "aten::kthvalue", "aten::histc")):
            raise RuntimeError(f"{func} does not have a deterministic implementation")
        return func(*args, **kwargs or {})


def test_rows_are_judged_in_a_program_that_asks_for_deterministic_algorithms():
    wanted = torch.ones(4, 32)
    with DeterministicCuda():
        assert "element 0 " in mismatch(wanted + 1, wanted)


def test_unwritten_elements_do_not_loosen_their_row():
    wanted = torch.full((4, 32), 100.0)
    wanted[0, 4:] = poison(torch.float32)
    assert mismatch(wanted.where(wanted < 0, wanted + (torch.arange(4) == 0)[:, None]), wanted)


def test_few_values_in_a_large_output_may_cancel():
    wanted = torch.zeros(2**16)
    wanted[1:4] = torch.tensor([1, 1, 1e-9])
    assert mismatch(wanted.where(wanted != wanted[3], -1e-9), wanted) is None
