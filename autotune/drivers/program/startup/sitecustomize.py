"""Python runs this as each process of `foretune run -- COMMAND` or `foretune tune -- COMMAND` starts.

It imports nothing until the program imports Triton or Inductor, or torch in tuning and with `--patch`, so a process
with no use for them is left as it was. Then it hands over to the `sitecustomize` that it hides, if any.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_IS_TUNING = bool(os.environ.get("FORETUNE_SESSION"))
_PATCHES = bool(os.environ.get("FORETUNE_PATCH"))
_COMPILERS = ("triton", "torch._inductor.compile_fx")
_WATCHED = ("torch", "torch._dynamo", "foretune", *_COMPILERS)


class _AfterImports:
    """Calls `_start` when a watched module has been imported and none is half done, as they import each other."""

    def __init__(self) -> None:
        self._finding: set[str] = set()
        self._depth, self._is_off = 0, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if name not in _WATCHED or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        # A loader of this kind is made for the one module, so it can be changed.
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            vars(spec.loader)["exec_module"] = self._then_start(spec.loader.exec_module)
        return spec

    def _then_start(self, execute: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
        def execute_and_start(module: ModuleType) -> None:
            self._depth += 1
            try:
                execute(module)
                if self._depth == 1 and not self._is_off:
                    self._is_off = _start()
            finally:
                self._depth -= 1

        return execute_and_start


def _start() -> bool:
    """Do what the imports so far call for, and say whether that is all there will be to do."""
    is_last = _IS_TUNING or any(name in sys.modules for name in _COMPILERS)
    if not (is_last or _PATCHES):
        return False
    if importlib.util.find_spec("foretune") is None:
        print(f"warning: {sys.executable} has no Foretune, so its kernels are left as they are", file=sys.stderr)
        return True
    import foretune
    from foretune.kernels.nn.everywhere import patch_everywhere

    if _PATCHES:
        patch_everywhere()
    if _IS_TUNING:
        from foretune.autotune.drivers.program.tuner import start

        start()
    elif is_last:
        foretune.patch_triton()
    return is_last


def _run_hidden_one() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    # Off the path, so that no second look finds this file. Children get it again from PYTHONPATH.
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_finder = _AfterImports()
sys.meta_path.insert(0, _finder)
try:
    _run_hidden_one()
finally:
    # Ahead of any finder that the other one has added, which ours asks in turn.
    sys.meta_path.remove(_finder)
    sys.meta_path.insert(0, _finder)
