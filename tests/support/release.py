"""What a release promises to keep: its pickles, its signatures and its flags.

Run this file with a release on the path to freeze them: `python tests/support/release.py tests/samples/release-X`.
"""

import argparse
import importlib
import inspect
import json
import pickle
import pkgutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import foretune
from foretune import math as fm
from foretune.autotune import cli
from foretune.kernels import backends
from foretune.kernels.problem import Problem
from foretune.kernels.store import Entry, save_entries

PUBLIC_MODULES = ("foretune", "foretune.autotune", "foretune.math", "foretune.nn", "foretune.profile")
# Those of 0.1.0, as its frozen pickles have them.
TORCH_MODULES = (
    *("ELU", "GELU", "SELU", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU", "Linear"),
    *("Mish", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softplus", "Tanh"),
)
FOREIGN_ACTIVATIONS = ("gelu", "gelu_accurate", "gelu_fast", "gelu_new", "gelu_pytorch_tanh", "mish", "silu")
CONFIG = foretune.Config("register_copy", 1, 16)


def signatures():
    """Each public callable's parameters as `[name, kind, default]`, and None for any other public name."""
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(thing)
            if isinstance(thing, type) and not issubclass(thing, nn.Module | BaseException):
                members = [member for member in dir(thing) if not member.startswith("_")]
                found |= {f"{module.__name__}.{name}.{m}": _parameters(getattr(thing, m)) for m in members}
    return found


def _parameters(thing):
    # The constructors of modules and exceptions are torch's and Python's, and change with those.
    if not callable(thing) or (isinstance(thing, type) and issubclass(thing, nn.Module | BaseException)):
        return None
    parameters = inspect.signature(thing).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def flags():
    """By `command flag`, how many values the flag takes, whether it is required, and its choices."""
    found = {}
    for command in (module.name for module in pkgutil.iter_modules(cli.__path__) if module.name[0] != "_"):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"{cli.__name__}.{command}").add_arguments(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                choices = action.choices and sorted(map(str, action.choices))
                found[f"{command} {flag}"] = [action.nargs, action.required, choices]
    return found


def torch_modules():
    return nn.ModuleList(getattr(nn, name)(*[8, 3][: 2 * (name == "Linear")]) for name in TORCH_MODULES)


def foreign_modules():
    from transformers.activations import ACT2FN
    from transformers.pytorch_utils import Conv1D

    return nn.ModuleList([Conv1D(3, 8), *(ACT2FN[name] for name in FOREIGN_ACTIVATIONS)])


def _pickles():
    torch.manual_seed(0)
    models = {"torch_modules": torch_modules(), "foreign_modules": foreign_modules()}
    for model in models.values():
        # As accelerate's hooks leave it.
        model[-1]._old_forward = model[-1].forward
        assert len(foretune.patch(model).swapped) == len(model)

    @foretune.elementwise
    def frozen_blend(a, b, weight: float = 0.25):
        return a * fm.tanh(b) * weight + fm.maximum(b, 0)

    # A kernel holds the path of its file, and this one says nothing of the machine.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORETUNE_CONFIG_DIR", folder)
        entry = Entry(Problem("silu", "float32", (40,)), CONFIG.as_dict(), time_us=1.0, torch_us=2.0)
        save_entries(Path(folder), backends.backend_named("cpu").identify(torch.device("cpu")), [entry])
        tuned = foretune.get_kernel("silu", torch.float32, 40, device="cpu")
        object.__setattr__(tuned._choice, "path", Path("tuned_configs/sample.json"))
    explicit = foretune.get_kernel("elu", torch.float32, 40, device="cpu", config=CONFIG)
    functions = {name: f for name, f in vars(foretune).items() if getattr(f, "__module__", "").endswith("functional")}
    return models | {"kernels": (tuned, explicit), "user_op": frozen_blend, "functions": functions}


if __name__ == "__main__":
    out = Path(sys.argv[1])
    for name, thing in _pickles().items():
        (out / f"{name}.pickle").write_bytes(pickle.dumps(thing, protocol=4))
    for name, table in (("signatures", signatures()), ("flags", flags())):
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (out / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
