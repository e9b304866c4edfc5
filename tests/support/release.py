"""What a release promises to keep: its pickles, its signatures and its flags.

To freeze a release's, run `python -m support.release samples/release-X`, in `tests`.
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
from foretune.kernels import backends, folders
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.problem import Problem
from support.rules import save_tuned

PUBLIC_MODULES = ("foretune", "foretune.autotune", "foretune.math", "foretune.nn", "foretune.profile")
ROW_MODULES = {"LayerNorm": 8, "RMSNorm": 8, "Softmax": -1, "LogSoftmax": -1}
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
    """The activations and the linear layer."""
    names = [name for name in foretune.nn.__all__ if name not in (*ROW_MODULES, "CrossEntropyLoss")]
    return [getattr(nn, name)(*[8, 3][: 2 * (name == "Linear")]) for name in names]


def foreign_modules():
    """Those of transformers."""
    from transformers.activations import ACT2FN
    from transformers.pytorch_utils import Conv1D

    return [Conv1D(3, 8), *(ACT2FN[name] for name in FOREIGN_ACTIVATIONS)]


def patched_torch_modules():
    return _patched(*[getattr(nn, name)(argument) for name, argument in ROW_MODULES.items()], *torch_modules())


def patched_foreign_modules():
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return _patched(LlamaRMSNorm(8), *foreign_modules())


def _patched(*modules):
    # As accelerate's hooks leave it.
    modules[-1]._old_forward = modules[-1].forward
    model = nn.ModuleList(modules)
    assert len(foretune.patch(model).swapped) == len(modules)
    return model


def loss():
    return _patched(nn.CrossEntropyLoss(ignore_index=2))[0]


def kernels():
    """With an exact entry, an explicit config, a config from a rule, and a default."""
    model = backends.backend_named("cpu").identify(torch.device("cpu"))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        # A kernel holds the path of its file, and this one says nothing of the machine.
        patch.setattr(folders, "SHIPPED", Path("sample"))
        patch.delenv("FORETUNE_CONFIG_DIR", raising=False)
        patch.chdir(folder)
        times = {(20,): [1.0], (80,): [4.0]}
        save_tuned(folders.SHIPPED, model, ("tanh", "float32"), [CONFIG.as_dict()], times, dict.fromkeys(times, 900.0))
        entry = Entry(Problem("silu", "float32", (40,)), CONFIG.as_dict(), time_us=1.0, torch_us=2.0)
        save_entries(folders.SHIPPED, model, [entry])
        asked = ("silu", 40, None), ("elu", 40, CONFIG), ("tanh", 40, None), ("softmax", (5, 8), None)
        return [foretune.get_kernel(op, torch.float32, shape, "cpu", config=config) for op, shape, config in asked]


def user_op():
    @foretune.elementwise
    def frozen_blend(a, b, weight: float = 0.25):
        return a * fm.tanh(b) * weight + fm.maximum(b, 0)

    return frozen_blend


def row_op():
    """With two results, and a kernel of it."""

    @foretune.rowwise
    def frozen_centre(x, scale: float = 1.0):
        return (x - fm.mean(x)) * scale, x * x

    return frozen_centre, foretune.get_kernel("frozen_centre", torch.float32, (5, 8), "cpu")


def functions():
    return {name: f for name, f in vars(foretune).items() if getattr(f, "__module__", "").endswith("functional")}


PICKLED = {"torch_modules": patched_torch_modules, "foreign_modules": patched_foreign_modules}
PICKLED |= {make.__name__: make for make in (loss, kernels, user_op, row_op, functions)}


if __name__ == "__main__":
    out = Path(sys.argv[1])
    torch.manual_seed(0)
    for name, make in PICKLED.items():
        (out / f"{name}.pickle").write_bytes(pickle.dumps(make(), protocol=4))
    for name, table in (("signatures", signatures()), ("flags", flags())):
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (out / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
