"""A launch as plain data for an entry: all that Triton's compiler reads of its arguments.

A tensor is its dtype, as in `*float16`, with the words `unaligned` and `large` where Triton specialises on those.
A function is `@module:name`, and a jit function has its source hash after that.
"""

import enum
import inspect
import sys
from typing import Any

import torch

from foretune.kernels import triton_internals
from foretune.kernels.errors import UsageError, quote
from foretune.kernels.spec import Arguments, Knobs
from foretune.kernels.triton_kernels.keys import Kwargs, dtype_of, flattened, tensor_of
from foretune.kernels.triton_kernels.source import is_users_function, module_of, source_hash
from foretune.kernels.triton_kernels.spelling import as_knob, is_tritons, read, text_of

_ALIGNMENT, _LARGE_BYTES = 16, 2**31


def example_of(arguments: Arguments, config: Knobs) -> Kwargs:
    """The example of a jit function's `arguments`. It leaves out what `config` says."""
    words = {name: _describe(value) for name, value in arguments.items() if name not in ("grid", "warmup")}
    return {name: word for name, word in words.items() if name not in config or config[name] != word}


def rebuilt(example: Arguments) -> Kwargs:
    """Arguments that compile to the same code as the example's did, or a `UsageError`. Nothing is imported."""
    return {name: _rebuild(word) for name, word in example.items()}


def has_other_helpers(example: Any, launch: Arguments) -> bool:
    """Whether a jit function that `launch` passes has been edited since it was passed in `example`."""
    given = [_describe(value) for value in flattened(launch.values()) if _is_helper(value)]
    if not (given and isinstance(example, dict)):
        return False
    stored = [word for word in flattened(example.values()) if isinstance(word, str)]
    return any(word not in stored and any(old.startswith(word.split()[0] + " ") for old in stored) for word in given)


def _is_helper(value: Any) -> bool:
    return is_users_function(value.value if is_tritons(value, "constexpr") else value)


def _describe(value: Any) -> Any:
    if is_tritons(value, "constexpr") and not _is_helper(value):
        return {"constexpr": _describe(value.value)}
    if type(value) in (tuple, list, torch.Size):
        return list(map(_describe, value))
    if type(value) is triton_internals.TensorDescriptor:
        return {"descriptor": text_of(value.base.dtype), "block": list(map(int, value.block_shape))}
    if (tensor := tensor_of(value)) is not None and not hasattr(value, "block_shape"):
        is_large = tensor.untyped_storage().nbytes() >= _LARGE_BYTES
        return f"*{text_of(dtype_of(value))}{' unaligned' * bool(tensor.data_ptr() % _ALIGNMENT)}{' large' * is_large}"
    value = value.value if is_tritons(value, "constexpr") else value
    if isinstance(value, enum.Enum):
        return f"@{type(value).__module__}:{type(value).__qualname__}.{value.name}"
    if inspect.isfunction(function := getattr(value, "fn", value)):
        code = f" {source_hash(value)}" if is_users_function(value) else ""
        return f"@{module_of(function)}:{function.__qualname__}{code}"
    word = as_knob(value)
    # The text of any other object may hold an address or a path.
    return f"@:{type(value).__name__}" if isinstance(value, tuple) or str(word).startswith("@") else word


def _rebuild(word: Any) -> Any:
    import triton.language as tl

    match word:
        case list():
            return tuple(map(_rebuild, word))
        case {"constexpr": value}:
            return tl.constexpr(_rebuild(value))
        case {"descriptor": dtype, "block": block}:
            base = torch.empty(block, dtype=read(dtype), device="meta")
            return triton_internals.TensorDescriptor.from_tensor(base, block)
        case str() if word.startswith("*"):
            mock = triton_internals.MockTensor(read(word.split()[0][1:]))
            mock.data_ptr, mock.ptr_range = lambda: int("unaligned" in word), lambda: _LARGE_BYTES * ("large" in word)
            return mock
        case str() if word.startswith("@"):
            module, _, path = word.split()[0][1:].partition(":")
            found: Any = sys.modules.get(module)
            for name in path.split("."):  # A module's `__getattr__` might import something.
                found = vars(found).get(name) if inspect.ismodule(found) else getattr(found, name, None)
            if not (module in sys.modules and (callable(found) or isinstance(found, enum.Enum))):
                raise UsageError(f"its launch passes {quote(path)}, which no imported module holds by that name")
            return found
    return read(word) if isinstance(word, str) else word
