"""The names in earlier releases' pickles, and what each stands for now. No other module knows an old pickle."""

import importlib
import pkgutil
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from foretune.kernels.configs.config_file import read_config_file, save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.migrate import op_in_pickle
from foretune.kernels.problem import Problem


class _Problem:
    def __new__(cls, op: str, dtype: str, shape: tuple[int, ...]) -> Any:
        return Problem(op, dtype, shape)


class _Entry(SimpleNamespace):
    def __init__(self, *fields: Any) -> None:
        super().__init__(problem=fields[0], time_us=fields[3], torch_us=fields[5])


class _Predictor(dict[Any, Any]):
    """Becomes the times from which a `search_shapes` result fits its table."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update({shape: [1 / max(1 - x, 1e-9) for x in row] for shape, row in state["_losses"].items()})


def _kernel(name: str, choice: Any, backend: str) -> Any:
    rebuild, entry = pkgutil.resolve_name("foretune.kernels.factory.kernel:_rebuild"), choice.entry
    timed = entry and (entry.problem.op, entry.problem.dtype, entry.problem.shape, entry.time_us, entry.torch_us)
    config = choice.config.as_dict()
    return rebuild(op_in_pickle(name), backend, config, choice.source, choice.path, choice.uses_torch, timed)


def _user_op(op: Any, doc: str | None) -> Any:
    rebuild = pkgutil.resolve_name("foretune.kernels.dispatch.user_ops:_rebuild")
    # `autocasts` said whether the reference was the user's own.
    reference = op.reference if op.autocasts else None
    return rebuild("elementwise", op.name, op.signature, op.scalars, doc, op.program.steps, (-1,), reference)


_ALIASES: dict[str, dict[str, Any]] = {
    "config": {"Problem": _Problem},
    "configs.entry": {"Entry": _Entry},
    "configs.lookup": {"Choice": SimpleNamespace},
    "configs.predictor": {
        "Predictor": _Predictor,
        **dict.fromkeys(("Weights", "_Region", "GaussianProcess"), SimpleNamespace),
    },
    "dispatch.user_ops": {"_restore": _user_op},
    "factory.kernel": {"_restore": _kernel},
    "lookup": {"Choice": SimpleNamespace},
    "ops.pointwise": {"Elementwise": SimpleNamespace},
    # No pickle names these three, but a script in the manual did.
    "store": {"Entry": Entry, "read_config_file": read_config_file, "save_entries": save_entries},
    "store.entry": {"Entry": _Entry},
}


def install_aliases() -> None:
    """Give each old name its meaning, unless it still has one. A module that is gone is made up."""
    for path, aliases in _ALIASES.items():
        name = f"foretune.kernels.{path}"
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError:
            module = sys.modules[name] = ModuleType(name)
        for alias, meaning in aliases.items():
            vars(module).setdefault(alias, meaning)
