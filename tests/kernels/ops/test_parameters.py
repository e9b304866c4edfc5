import inspect

import pytest
import torch
from torch import Tensor

from foretune.kernels.errors import DefinitionError
from foretune.kernels.ops import Call
from foretune.kernels.ops.parameters import Parameters


def attend(
    query: Tensor, mask: Tensor | None = None, drop: float = 0.0, is_causal: bool = False, *, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    return query, mask, drop, is_causal, scale


PARAMETERS = Parameters(inspect.signature(attend), {"scale": 0.5})
bind = PARAMETERS.forwarding("attend", Call)


def test_call_is_sorted_into_tensors_scalars_and_options():
    assert bind("q") == Call(("q",), (0.5,), (0.0, False, ("mask", "scale")))
    assert bind("q", "m", [1], scale=2, out="o") == Call(("q", "m"), (2,), ((1,), False, ()), "o")


@pytest.mark.parametrize("keywords", [{}, {"mask": "m"}, {"scale": 3.0, "is_causal": True}])
def test_reference_gets_the_arguments_that_were_bound(keywords):
    tensors, scalars, options, *_ = bind("q", **keywords)
    assert PARAMETERS.as_reference(attend)(*tensors, *scalars, *options) == attend("q", **keywords)


def test_schema_has_each_parameter_and_result():
    rest = "float drop=0., bool is_causal=False, float? scale=None"
    expected = f"attend(Tensor query, Tensor? mask=None, {rest}) -> (Tensor, Tensor)"
    assert str(torch._C.parse_schema("attend" + PARAMETERS.schema())) == expected


def test_parameter_that_no_schema_can_spell_is_named():
    def windowed(x: Tensor, window: range): ...

    with pytest.raises(DefinitionError, match='no type for "window: range"'):
        Parameters(inspect.signature(windowed), {}).schema()
