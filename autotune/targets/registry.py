"""Which of the tuner's ways to run and check a kernel suits a spec."""

from collections.abc import Callable

import torch

from foretune.autotune.targets.base import DeviceProblem
from foretune.autotune.targets.call import CallProblem
from foretune.autotune.targets.op import OpProblem
from foretune.autotune.targets.triton_kernel import TritonProblem
from foretune.kernels.catalog import get_spec
from foretune.kernels.config import DeviceModel
from foretune.kernels.op_spec import OpSpec
from foretune.kernels.problem import Problem
from foretune.kernels.spec import KernelSpec
from foretune.kernels.triton_kernels.definition import Tunable

RUNNERS: dict[type[KernelSpec], Callable[..., DeviceProblem]] = {OpSpec: OpProblem, Tunable: TritonProblem}
"""Any other spec is run through its own `run`."""


def on_device(problem: Problem, model: DeviceModel, device: torch.device) -> DeviceProblem:
    """A problem that was asked for by name, with arguments that its kernel makes up."""
    spec = get_spec(problem.op)
    runner = next((runner for kind, runner in RUNNERS.items() if isinstance(spec, kind)), CallProblem)
    return runner(spec, problem, model, device)
