"""Which module a call belongs to, and whether it is part of a backward pass.

Modules are found on the Python stack. Hooks would tell as much, but they slow every module down, turn off
torch's fused transformer layers, and stay in a model that is copied or pickled.
"""

import sys
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from torch.nn import Module

from foretune.kernels.torch_internals import ENGINE_FRAME, MODULE_FRAME, running_node

_TAG = "foretune.module"

_names_by_root: WeakKeyDictionary[Module, WeakKeyDictionary[Module, str]] = WeakKeyDictionary()


def find_caller() -> tuple[str, str]:
    """The path from the outermost running module to the innermost, if any runs, and `forward` or `backward`."""
    node, modules = running_node(), _running_modules()
    if node is None:
        return _name(modules[0], modules[-1]) if modules else "", "forward"
    if not modules:
        return node.metadata.get(_TAG, ""), "backward"
    # A checkpointed block runs again here, without the model around it.
    known = (names[modules[0]] for names in list(_names_by_root.values()) if modules[0] in names)
    return next(known, None) or _name(modules[0], modules[-1]), "backward"


def tag(node: Any, module: str) -> None:
    """Let an autograd node know its module. The stack won't say, and it may be another thread's."""
    if module and node:
        node.metadata[_TAG] = module


def _running_modules() -> list[Module]:
    """The modules whose `forward` is running, innermost first, as far out as a call of the autograd engine."""
    modules = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and (code := frame.f_code).co_name != ENGINE_FRAME:
        if code.co_name in ("forward", MODULE_FRAME) and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            if isinstance(owner, Module):
                modules.append(owner)
        frame = frame.f_back
    return modules


def _name(module: Module, root: Module) -> str:
    names = _names_by_root.get(root)
    if names is None or module not in names:
        prefix = type(root).__name__
        names = WeakKeyDictionary({child: name for name, child in root.named_modules(prefix=prefix)})
        # One that the root calls but doesn't own has no path.
        names.setdefault(module, f"{prefix}.<{type(module).__name__}>")
        _names_by_root[root] = names
    return names[module]
