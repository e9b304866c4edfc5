"""Our attention for the layers of transformers, which look theirs up by name in a table that all models share.

We put a function of ours under `sdpa`. For any layer that isn't patched, and any call that is more than plain
attention, it calls the one that was there.
"""

import functools
import inspect
import itertools
import sys
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from foretune.kernels.compiler_internals import is_exporting
from foretune.kernels.dispatch import functional, takeover
from foretune.kernels.ops.references import as_shipped
from foretune.kernels.torch_internals import (
    PLAIN_TYPES,
    as_in_a_new_thread,
    function_modes,
    is_intercepted,
    is_rewritten,
    never_compiled_alone,
)

MARK = "_foretune_attends"
_TABLE = "ALL_ATTENTION_FUNCTIONS"
_SHIPPED = as_shipped(F, "scaled_dot_product_attention")


class Mark:
    """On a patched layer. Saved models name this class, and loading one makes it anew."""

    def __init__(self) -> None:
        install()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, ()


def looks_attention_up(kind: type[nn.Module]) -> bool:
    """Whether a class's `forward` reads the table, and we can take the place of what is in it."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and _TABLE in code.co_names and install()


def install() -> bool:
    table: Any = getattr(sys.modules.get("transformers.modeling_utils"), _TABLE, None)
    # In older releases it is a plain dict.
    return hasattr(table, "register") and _install(table.__class__)


@functools.cache
def _install(interface: Any) -> bool:
    theirs = interface()["sdpa"]
    if not theirs.__module__.startswith("transformers.") or hasattr(theirs, "__wrapped__"):
        return False
    # Any other keyword that it names, such as a position bias or a cap on the scores, may change what it computes.
    code = theirs.__code__
    keywords = frozenset(name for name in (*code.co_varnames, *code.co_consts) if type(name) is str)

    @functools.wraps(theirs)
    @never_compiled_alone
    def attend(module: Any, *args: Any, **kwargs: Any) -> Any:
        if (takeover.is_everywhere or MARK in module.__dict__) and len(args) == 4 and _may_replace(module, *args):
            given = [name for name, value in kwargs.items() if value is not None and value is not False]
            if not kwargs.get("dropout") and keywords.intersection(given) <= {"dropout", "scaling", "is_causal"}:
                return _attention(module, *args, kwargs.get("scaling"), kwargs.get("is_causal"))
        return theirs(module, *args, **kwargs)

    if is_alike := _computes_ours(theirs):
        interface.register("sdpa", attend)
    return is_alike


def _may_replace(module: Any, query: Any, key: Any, value: Any, mask: Any) -> bool:
    is_watched = is_exporting() if is_dynamo_compiling() else is_intercepted()
    if is_watched or F.scaled_dot_product_attention is not _SHIPPED or (function_modes() and is_rewritten()):
        return False
    if type(query) not in PLAIN_TYPES or not query.is_cpu or query.dim() != 4:
        return False
    if mask is not None and mask.shape[-1] != key.shape[2]:  # Some releases cut a longer mask to size.
        return False
    needs_gradient = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    return not needs_gradient and query.shape[1] == key.shape[1] * getattr(module, "num_key_value_groups", 1)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: Any, is_causal: Any) -> Any:
    """Grouped keys and values are read where they lie. Given a mask, transformers would repeat them for each head."""
    if query.shape[2] == 1 or mask is not None:
        is_causal = False
    elif is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if is_causal and key.shape[2] > query.shape[2]:  # The rest of a static cache, which may hold anything.
        key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
    result = functional.scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale, True)
    return result.transpose(1, 2).contiguous(), None


def _computes_ours(theirs: Any) -> bool:
    """Tried in float64, which we leave to torch."""
    with as_in_a_new_thread():
        numbers = torch.arange(2 * 4 * 5 * 5, dtype=torch.float64, device="cpu").sin().view(2, 4, 5, 5)
        key, value = numbers[:, :2], numbers[:, 2:]
        try:
            for queries, is_masked, is_causal in itertools.product((1, 3, 5), (False, True), (None, False, True)):
                module, query = SimpleNamespace(num_key_value_groups=2, is_causal=True), numbers[:, :, :queries]
                arguments = module, query, key, value, query[:, :1] > -0.5 if is_masked else None
                results = theirs(*arguments, scaling=0.3, is_causal=is_causal), _attention(*arguments, 0.3, is_causal)
                if results[0][1] is not None or not torch.allclose(results[0][0], results[1][0]):
                    return False
        except Exception:
            return False
    return True
