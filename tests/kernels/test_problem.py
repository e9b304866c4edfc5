import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretune.kernels.configs.fields import kind_fields, parse_kind, parse_problem, problem_fields
from foretune.kernels.errors import UsageError
from foretune.kernels.problem import Kind
from support.sample_files import seeded

NAMES = st.sampled_from(["B", "H", "T", "numel", "grid", "x", "REVERSE"])
TEXTS = st.sampled_from(
    ["None", "True", "int32", "float16+None", "tl.fp16", "half", "'a:b=c'", "@f", "1.50", "007", "-0"]
)
VALUES = TEXTS | st.integers().map(repr) | st.floats().map(repr)
SIZES = st.dictionaries(NAMES, st.integers(1, 99), max_size=3)


@seeded(200)
@given(st.dictionaries(NAMES, VALUES), SIZES, SIZES)
def test_problem_comes_back_from_its_line_even_with_the_keys_sorted(settings, key, others):
    kind = Kind.of("k", "float16", settings)
    problem = kind.with_sizes(key, {name: size for name, size in others.items() if name not in key})
    again = parse_problem(json.loads(json.dumps(problem_fields(problem), sort_keys=True, allow_nan=False)))
    assert (again, again.axes) == (problem, problem.axes)
    assert parse_kind(kind_fields(problem.kind)) == problem.kind
    assert Kind.parse("k", kind.typed) == kind


def test_line_has_dtypes_flags_and_sizes_by_name():
    problem = Kind.of("k", "float32", {"REVERSE": "False", "ids": "int32"}).with_sizes({"H": 2, "B": 1}, {"T": 128})
    assert json.dumps(problem_fields(problem)) == (
        '{"op": "k", "dtype": "float32", "dtypes": {"ids": "int32"}, "flags": {"REVERSE": false}, '
        '"shape": {"H": 2, "B": 1, "T": 128}, "key": ["H", "B"]}'
    )
    assert str(problem) == "k float32 ids=int32 REVERSE=False H=2 B=1 T<=128"


def test_flags_that_python_calls_equal_are_different_problems():
    lines = [{"op": "k", "dtype": "float32", "flags": {"F": value}, "shape": []} for value in (1, 1.0, True)]
    assert len(set(map(parse_problem, lines))) == 3


def test_key_that_names_a_missing_size_is_refused():
    with pytest.raises(UsageError, match='"shape" lacks "N"'):
        parse_problem({"op": "k", "dtype": "float32", "shape": {"M": 1}, "key": ["M", "N"]})
