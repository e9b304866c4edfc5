"""The other ways to serve a whole model, each at its best."""

import contextlib
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foretune.autotune.benchmarks.rival import compiled


def frozen(model: nn.Module, arguments: Sequence[Any]) -> Callable[..., Tensor]:
    """`model` compiled for these arguments with its weights as constants, which Inductor may then merge and pack."""
    from torch._inductor import config

    function = compiled(model)
    with config.patch(freezing=True):
        function(*arguments)
    return function


def has_onnx_runtime() -> bool:
    return all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime")))


def in_onnx_runtime(model: nn.Module, tensors: Sequence[Tensor]) -> Callable[..., Tensor]:
    """`model` exported for these shapes, with all graph optimisations on, and as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run as usual. After it, they would take the cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, tuple(tensors), path, dynamo=True, external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def run(*tensors: Tensor) -> Tensor:
        feed = {name: x.numpy() for name, x in zip(names, tensors, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run
