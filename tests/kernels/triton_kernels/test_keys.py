import json
import string

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foretune.autotune.arguments import split_names
from foretune.kernels.configs.fields import parse_problem, problem_fields
from foretune.kernels.errors import UsageError
from foretune.kernels.problem import Kind
from foretune.kernels.triton_kernels.keys import KeyLayout

LAYOUT = KeyLayout("op", ("n", "FLAG"), ("index", "x", "bias", "n", "FLAG", "OTHER"), frozenset({"FLAG", "OTHER"}))
LETTERS = string.printable + "\0\x7f\xa0\xe9\u2028\U0001d11e"
HALF = torch.zeros(1, dtype=torch.float16)

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.floats(),
    st.text(LETTERS, max_size=6),
    st.sampled_from(["True", "1", "nan", "float16", "half", "tl.fp16", "@f", "a:b=c", "%41"]),
    st.sampled_from([torch.float16, torch.int8]),
)


def problem(**arguments):
    return LAYOUT.problem_of({"index": HALF, "x": HALF, "bias": HALF, "n": 8, "FLAG": 2} | arguments)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({}, "op float16 n=8 FLAG=2"),
        ({"OTHER": None}, "op float16 n=8 FLAG=2"),
        ({"FLAG": True}, "op float16 FLAG=True n=8"),
        ({"FLAG": 0}, "op float16 FLAG=0 n=8"),
        ({"FLAG": "relu"}, "op float16 FLAG=relu n=8"),
        ({"FLAG": len}, "op float16 FLAG=@len n=8"),
        ({"bias": None}, "op float16 bias=None n=8 FLAG=2"),
        ({"index": HALF.int(), "bias": HALF.float()}, "op float16 bias=float32 index=int32 n=8 FLAG=2"),
    ],
)
def test_problem_of_a_launch(arguments, text):
    assert str(problem(**arguments)) == text


@given(scalars | st.tuples(st.integers(), st.text(LETTERS, max_size=3)))
def test_any_key_value_comes_back_from_the_file_and_the_command_line(value):
    made = problem(FLAG=value)
    assert parse_problem(json.loads(json.dumps(problem_fields(made)))) == made
    assert (split_names([made.typed], "dtype"), Kind.parse("op", made.typed)) == ([made.typed], made.kind)
    key, dtype = LAYOUT.parse(made)
    assert (repr(key), dtype) == (repr({"n": 8, "FLAG": value}), torch.float16)


@pytest.mark.triton
def test_tritons_own_values_are_understood():
    triton = pytest.importorskip("triton")
    from triton.tools.tensor_descriptor import TensorDescriptor

    tl = triton.language
    assert problem(FLAG=tl.constexpr(2)) == problem()
    assert LAYOUT.parse(problem(FLAG=tl.float32))[0]["FLAG"] == tl.float32
    assert problem(bias=TensorDescriptor.from_tensor(torch.zeros(16), [16])).typed == "float16:bias=float32"
    assert problem(bias=triton.reinterpret(HALF, tl.int16)).typed == "float16:bias=tl.int16"


@pytest.mark.parametrize(
    ("dtype", "shape", "words"),
    [
        ("float16", (8,), r"is \[n, FLAG\]"),
        ("float16:FLAG", (8,), "malformed dtype"),
        ("float16:FLAK=1", (8,), "unknown argument of op"),
        ("flaot16", (8, 2), 'did you mean "float16"'),
    ],
)
def test_problem_that_no_launch_has_is_refused(dtype, shape, words):
    with pytest.raises(UsageError, match=words):
        LAYOUT.parse(Kind.parse("op", dtype).at(shape))
