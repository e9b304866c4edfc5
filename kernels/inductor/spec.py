"""What Inductor's two kinds of choice have in common, and how their entries are judged with no graph at hand."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from foretune.kernels import backends, catalog
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs import lookup
from foretune.kernels.errors import UsageError, warn_once
from foretune.kernels.modes import current_mode
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Arguments, KernelSpec, Knobs, Space

PREFIX = "inductor."
_TF32_TOLERANCE = 4 * torch.finfo(torch.float16).eps


class InductorSpec(KernelSpec):
    """Only a graph knows the configs, so here any will do. A subclass stands for one choice in a graph."""

    may_draw_random = False
    model_ops = ""

    def __init__(self, name: str) -> None:
        self.name = name

    def tune_command(self, problem: Problem) -> str:
        return "foretune tune --missing -- COMMAND"

    def space(self, problem: Problem, model: DeviceModel) -> Space:
        return []

    def default(self, problem: Problem, model: DeviceModel) -> Knobs:
        return {}

    def allows(self, problem: Problem, config: Knobs, model: DeviceModel) -> bool:
        return type(self) is InductorSpec or super().allows(problem, config, model)

    def fingerprint(self, problem: Problem, model: DeviceModel) -> str:
        """What the kernel computes is in the problem, and which code does so goes with the compiler's version."""
        return "inductor"

    def compiler(self) -> str:
        return f"torch {torch.__version__.partition('+')[0]}"

    def example(self, config: Knobs) -> Any:
        return {"stands_for": self.model_ops}

    def stands_for(self, example: Any) -> str:
        return str(example.get("stands_for", "")) if isinstance(example, dict) else ""

    def prepare(self, problem: Problem, config: Knobs, device: torch.device, example: Any = None) -> None:
        raise UsageError("Inductor compiles its kernels with their graph; run the program once to fill torch's cache")

    def choose(self, problem: Problem, device: torch.device, arguments: Arguments | None = None) -> Knobs:
        """The config to compile. While tuning, it is first tuned on `arguments`, if they are given."""
        backend, mode = backends.backend_for(device), current_mode()
        model = backend.identify(device) if backend else None
        chooser = _Chooser(self, problem, model, arguments or {}, device, is_real=bool(arguments))
        choice = next(chooser.choices(mode))
        if choice.entry is None and mode == "tuned" and not lookup.tuner:
            cause = f"no valid entry for {problem} on {model or device} ({choice.reason})"
            outcome = "so torch.compile takes Inductor's untimed default here, and wherever else one is missing"
            warn_once(f"{cause}, {outcome}; run `{chooser.tune_command()}`", PREFIX)
        return choice.config

    def allow_tf32(self, problem: Problem, device: torch.device) -> None:
        """Where torch may round a float32 product's inputs, two right kernels differ by that much."""
        precisions = [torch.backends.cuda.matmul.fp32_precision]
        if "conv" in self.name:
            precisions.append(torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
        if problem.dtype == "float32" and device.type == "cuda" and "tf32" in precisions:
            self.tolerance = _TF32_TOLERANCE


class _Chooser(lookup.ConfigChooser[Knobs]):
    def defaults(self, mode: str, reason: str) -> Any:
        """The default is what the others were checked against, so nothing can have been found against it."""
        yield lookup.Choice(self.spec.default(self.problem, self.model), "default", reason=reason)  # type: ignore[arg-type]


def problem_of(
    name: str, dtype: str, settings: Mapping[str, str], sizes: Mapping[str, int], symbols: Mapping[str, int]
) -> Problem:
    """Inductor offers only what is right at every value of a size that is a symbol, so the nearest entry may serve."""
    rounded = {axis: 1 << (max(size, 1) - 1).bit_length() for axis, size in symbols.items()}
    return Kind.of(name, dtype, settings).with_sizes(sizes, rounded)


def digest(text: str) -> str:
    """A flag's value that stands for `text`."""
    return "#" + hashlib.sha256(text.encode()).hexdigest()[:10]


@catalog.finders.append
def _find(name: str) -> InductorSpec | None:
    return InductorSpec(name) if name.startswith(PREFIX) else None
