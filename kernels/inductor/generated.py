"""The choice among the configs of a Triton kernel that Inductor has generated."""

import ast
import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foretune.kernels.config import DeviceModel
from foretune.kernels.configs import lookup
from foretune.kernels.dtypes import dtype_name, torch_dtype
from foretune.kernels.errors import NotTunedError
from foretune.kernels.inductor import launches
from foretune.kernels.inductor.internals import TritonKernel
from foretune.kernels.inductor.spec import PREFIX, InductorSpec, digest, problem_of
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Arguments, Knobs, KnobSpace

# A larger tile than this, and than Inductor's own, takes long to compile and doesn't fit in registers.
_LARGEST_TILE = 2**14
# A tile that is this many times smaller than all of Inductor's own leaves most threads idle.
_REACH = 16
_NOT_GENERATED = re.compile(r"@triton_heuristics\.(template|user_autotune)\(")


def compile_kernel(name: str, source: str, torchs: Callable[[str], Any]) -> Any:
    """What the graph is to launch. `torchs(source)` is Inductor's way to compile it."""
    if watcher := launches.watcher_of(source):
        kernel = TritonKernel(name, source)
        return launches.Watched(lambda: kernel.pinned(kernel.configs[0]), lambda args: watcher(kernel, args))
    if _NOT_GENERATED.search(source) or not (kernel := TritonKernel(name, source)).would_be_timed:
        return torchs(source)
    spec = _GeneratedSpec(kernel, source)
    if not lookup.tuner:
        # It may be in a branch of `torch.cond` that never runs, so strict mode refuses only a launch.
        with contextlib.suppress(NotTunedError):
            return torchs(kernel.pinned_source(spec.choose(spec.problem, kernel.device)))
    return launches.Watched(lambda: kernel.pinned(spec.choose(spec.problem, kernel.device)), spec.tune_on)


class _GeneratedSpec(InductorSpec):
    def __init__(self, kernel: TritonKernel, source: str) -> None:
        super().__init__(PREFIX + kernel.family)
        self._kernel = kernel
        self.model_ops = re.sub(r"^triton_([a-z]+_fused_*)?|_\d+$", "", kernel.name)
        code, sizes = _code_and_sizes(source, kernel.name)
        symbols = {f"{axis}numel": size for axis, size in kernel.size_hints.items() if f"{axis}numel" not in sizes}
        pointees = [torch_dtype(kind[1:]) for kind in kernel.types.values() if kind.startswith("*")]
        dtype = next((dtype_name(dtype) for dtype in pointees if dtype), "none")
        self.problem = problem_of(self.name, dtype, {"code": digest(f"{code} {kernel.types}")}, sizes, symbols)
        if "tl.dot" in code:
            self.allow_tf32(self.problem, kernel.device)
        self._scratch: dict[str, Tensor] = {}

    def space(self, problem: Problem, model: DeviceModel) -> KnobSpace:
        kernel = self._kernel
        least, most = min(map(_tile, kernel.configs)) // _REACH, max(_LARGEST_TILE, *map(_tile, kernel.configs))
        values = {knob: kernel.values(knob) for knob in kernel.configs[0]}
        return KnobSpace(values, lambda config: least <= _tile(config) <= most and kernel.allows(config))

    def default(self, problem: Problem, model: DeviceModel) -> Knobs:
        return self._kernel.configs[0]

    def tune_on(self, args: Sequence[Any]) -> bool:
        """Locks and counters end up differently with each config, so they are kept apart, unchecked."""
        arguments = self._kernel.named(args)
        arguments["further"] = args[len(arguments) :]
        for name, value in arguments.items():
            if name.startswith(("ws_ptr", "sem_ptr")) and not value.is_floating_point():
                self._scratch[name], arguments[name] = value, None
        self.choose(self.problem, self._kernel.device, arguments)
        self._scratch = {}
        return False

    def run(self, config: Knobs, arguments: Arguments) -> None:
        for name, value in arguments.items():  # An output may hold the answer from an earlier step.
            if name.startswith("out_ptr") and name not in self._kernel.updated:
                _distinct(value).fill_(torch.nan if value.is_floating_point() else 1)
        self.timed(config, arguments)()

    def timed(self, config: Knobs, arguments: Arguments) -> Callable[[], Any]:
        scratch = {name: tensor.clone() for name, tensor in self._scratch.items()}
        *args, further = ({**arguments, **scratch}).values()
        launch = self._kernel.bind(config, [*args, *further])
        # Launched again and again, it would run a counter or an index past its end.
        updated = [*scratch.values(), *(arguments.get(name) for name in self._kernel.updated)]
        counters = [(x, x.clone()) for x in updated if isinstance(x, Tensor) and not x.is_floating_point()]

        def call() -> None:
            for counter, start in counters:
                counter.copy_(start)
            launch()

        return call


def _code_and_sizes(source: str, name: str) -> tuple[str, dict[str, int]]:
    """The functions without their decorators, comments and the kernel's name, and the sizes that the kernel fixes."""
    functions, sizes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)], {}
    for function in functions:
        function.decorator_list, function.name = [], "kernel" if function.name == name else function.name
    code = "\n".join(map(ast.unparse, functions))
    fixed = re.compile(r"^    (\w+numel) = (\d+)\n", re.MULTILINE)
    sizes = {axis: int(size) for axis, size in fixed.findall(code)}
    return fixed.sub("", code), sizes


def _tile(config: Knobs) -> int:
    return math.prod(value for name, value in config.items() if name.endswith("BLOCK"))


def _distinct(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
