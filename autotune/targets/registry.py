"""Which of the tuner's ways to run and check a kernel suits a spec."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from foretune.autotune.targets.base import DeviceProblem
from foretune.autotune.targets.call import CallProblem
from foretune.autotune.targets.function import FunctionProblem
from foretune.autotune.targets.op import OpProblem
from foretune.autotune.targets.triton_case import Program
from foretune.autotune.targets.triton_kernel import InputsProblem, LaunchProblem, TritonProblem
from foretune.kernels.backends import require_backend
from foretune.kernels.catalog import get_spec
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.lookup import ConfigChooser
from foretune.kernels.functions.spec import FunctionSpec
from foretune.kernels.op_spec import OpSpec
from foretune.kernels.problem import Problem
from foretune.kernels.spec import KernelSpec
from foretune.kernels.triton_kernels.choosing import LaunchChooser
from foretune.kernels.triton_kernels.definition import TritonSpec
from foretune.kernels.triton_kernels.tunable_spec import TunableSpec

RUNNERS: dict[type[KernelSpec], Callable[..., DeviceProblem]] = {
    OpSpec: OpProblem,
    TunableSpec: InputsProblem,
    TritonSpec: TritonProblem,
    FunctionSpec: FunctionProblem,
}
"""Any other spec is run through its own `run`."""


def on_device(problem: Problem, model: DeviceModel, device: torch.device) -> DeviceProblem:
    """A problem that was asked for by name, with arguments that its kernel makes up."""
    spec = get_spec(problem.op)
    runner = next((runner for kind, runner in RUNNERS.items() if isinstance(spec, kind)), CallProblem)
    return runner(spec, problem, model, device)


def in_program(
    chooser: ConfigChooser[Any],
    model: DeviceModel,
    exempt: Callable[[str, Sequence[str]], Collection[str]],
    mark: Callable[[str], None],
) -> DeviceProblem:
    """The problem of a call that a running program is making, on copies of its arguments if the chooser has them.

    `exempt(kernel, parameters)` gives the arguments that go unchecked. `mark(step)` is called before a config runs,
    and raises a `CandidateError` if that one has ended a process before.
    """
    spec, where = chooser.spec, (chooser.problem, model, chooser.device or device_like(model))
    if isinstance(chooser, LaunchChooser):
        program = Program(exempt(spec.name, chooser.spec.layout.parameters), mark)
        return LaunchProblem(chooser.spec, *where, chooser.arguments, program)
    if isinstance(spec, FunctionSpec):
        return FunctionProblem(spec, *where, chooser.arguments, exempt(spec.name, spec.parameters))
    return CallProblem(spec, *where, chooser.arguments) if chooser.arguments else on_device(*where)


def device_like(model: DeviceModel) -> torch.device:
    """The current GPU if it is of this model, else any that is."""
    if model.backend == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    devices = (torch.device("cuda", i) for i in (torch.cuda.current_device(), *range(torch.cuda.device_count())))
    return next(device for device in devices if require_backend(device).identify(device) == model)
