"""Triton's `prune_configs_by`, and telling when a pruning rule must be asked again."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from foretune.kernels.errors import DefinitionError, unknown
from foretune.kernels.triton_kernels.keys import Arguments
from foretune.kernels.triton_kernels.spelling import SCALARS, plain_value

TritonConfig = Any

_FIELDS = ("early_config_prune", "perf_model", "top_k")
# What a tensor's outline and dtype settle, by the names under which torch reports that it was read.
_OUTLINED = frozenset(
    (
        *("shape", "size", "stride", "dim", "ndim", "numel", "nelement", "__len__", "is_contiguous", "nbytes"),
        *("dtype", "element_size", "itemsize", "is_floating_point", "device", "get_device", "is_cuda", "is_cpu"),
    )
)


@dataclass(eq=False)
class Pruning:
    early_config_prune: Callable[..., Iterable[TritonConfig]] | None = None
    perf_model: Callable[..., float] | None = None
    top_k: int | float = 1.0
    reads_beyond_outline: bool = False
    """Whether the rule has been seen to read a tensor's values or address, which may differ at every launch."""
    makes_configs: bool = False
    """Whether there may be configs beyond the list, though there is no `early_config_prune` here."""

    @classmethod
    def parse(cls, fields: Mapping[str, Any] | None) -> "Pruning":
        for name in fields or ():
            if name not in _FIELDS:
                raise DefinitionError(unknown("field of prune_configs_by", name, _FIELDS))
        pruning = cls(**{name: value for name, value in (fields or {}).items() if value is not None})
        top_k = pruning.top_k
        is_count, is_share = (
            isinstance(top_k, int) and top_k >= 1,
            isinstance(top_k, float) and 0 < top_k <= 1,
        )
        if pruning.perf_model and not (is_count or is_share):
            raise DefinitionError(f"top_k must be a count of 1 or more or a share up to 1.0, not {top_k!r}")
        return pruning

    def allowed(self, configs: Sequence[TritonConfig], arguments: Arguments) -> list[TritonConfig]:
        """What `early_config_prune` makes of `configs`. As in Triton, a lone config is never pruned."""
        if self.early_config_prune is None or len(configs) < 2:
            return list(configs)
        # Copies, because some rules edit what they are given. Every argument goes in both places: Triton splits
        # them by how the caller passed them, which the tuner can't know.
        copies = list(map(copy_config, configs))
        with _ReadWatcher(self):
            return list(self.early_config_prune(copies, dict(arguments), **arguments) or ())


def outline(value: Any) -> object:
    """All that a rule can read of an argument, short of a tensor's values and address.

    A rule may query the driver and take far longer than a launch, so it is asked only when an outline is new.
    """
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.device
    if type(value) in SCALARS:
        return type(value), value
    if isinstance(value, tuple | list):
        return tuple(map(outline, value))
    if isinstance(getattr(value, "base", None), Tensor):  # A tensor descriptor or a reinterpreted tensor.
        return outline(list(vars(value).values()))
    if (plain := plain_value(value)) is not value:
        return outline(plain)
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value


class _ReadWatcher(TorchFunctionMode):
    def __init__(self, pruning: Pruning) -> None:
        super().__init__()
        self._pruning = pruning

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # An attribute such as `shape` arrives as its descriptor's `__get__`.
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        given = (*args, *(kwargs or {}).values())
        if name not in _OUTLINED and any(isinstance(value, Tensor | tuple | list) for value in given):
            self._pruning.reads_beyond_outline = True
        return func(*args, **(kwargs or {}))


def copy_config(config: TritonConfig) -> TritonConfig:
    # Not `copy.copy`: Triton's `__setstate__` drops any field that it doesn't know.
    other = object.__new__(type(config))
    vars(other).update(vars(config), kwargs=copy.copy(config.kwargs))
    return other
