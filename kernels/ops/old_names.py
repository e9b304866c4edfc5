"""How stored things name the built-in ops that an earlier release let users' own ops share a name with.

Such a built-in may be stored as `foretune.NAME`, and what is stored as plain `NAME` may be the user's.
"""

import re

PREFIX = "foretune."

_ONCE_SHARED = re.compile(
    r"(softmax|log_softmax|layer_norm|rms_norm|add_rms_norm|cross_entropy)(_backward)?"
    r"|(silu|gelu|gelu_tanh)_and_mul_backward|linear_(no_bias|transposed|transposed_no_bias)"
)


def built_ins_name(name: str) -> str:
    """`foretune.NAME` if `name` was once shared, and otherwise `name`."""
    return PREFIX + name if _ONCE_SHARED.fullmatch(name) else name


def users_name(name: str) -> str:
    """`my_NAME` if `name` was once shared, and otherwise `name`. Users are told to rename their ops so."""
    return f"my_{name}" if _ONCE_SHARED.fullmatch(name) else name
