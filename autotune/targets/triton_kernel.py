"""Triton kernels as things to tune: on what `inputs` builds, or on copies of a running program's arguments."""

import contextlib
import functools
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foretune.autotune.failures import CandidateError, Failure, failure_of
from foretune.autotune.targets.base import SCREEN, DeviceProblem, Timed
from foretune.autotune.targets.triton_case import LaunchCase, Program
from foretune.autotune.verify.guarded import Guarded, Slot, same_bits, tensors_by_slot, without_repeats
from foretune.autotune.verify.tolerance import poison
from foretune.kernels import triton_internals
from foretune.kernels.backends import backend_named
from foretune.kernels.config import Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.errors import DefinitionError, UsageError
from foretune.kernels.spec import Arguments, Knobs, Space, knobs_key
from foretune.kernels.torch_overrides import on_trial
from foretune.kernels.triton_kernels.candidates import describe
from foretune.kernels.triton_kernels.definition import TritonSpec
from foretune.kernels.triton_kernels.examples import example_of, has_other_helpers
from foretune.kernels.triton_kernels.keys import Launch, TritonConfig, flattened, tensor_of, tensors_in
from foretune.kernels.triton_kernels.source import with_heuristics
from foretune.kernels.triton_kernels.tunable_spec import TunableSpec

_CANDIDATE_RUNS, _WINNER_RUNS, _DEFAULT_RUNS = 2, 4, 6
_MOST_COMPILERS = 16


@dataclass(eq=False)
class TritonProblem(DeviceProblem):
    """A problem of any Triton kernel. Only a subclass has arguments to run it on."""

    spec: TritonSpec

    # A large tile may take ptxas minutes.
    time_limit_s = 180.0

    @functools.cached_property
    def launch(self) -> Launch:
        self.spec.check_device(self.model)
        return self.spec.sketch(self.problem)

    def candidates(self) -> Space:
        return self.spec.space_for(self.launch)

    def default(self) -> Knobs:
        return self.spec.default_for(self.launch)

    def is_current(self, entry: Entry) -> bool:
        return super().is_current(entry) and not has_other_helpers(entry.example, self.launch)

    def open(self) -> None:
        # `triton.jit` reads the variable once, so the kernel stays interpreted if it is unset later.
        if triton_internals.knobs.runtime.interpret or not isinstance(self.spec.jitted, triton_internals.JITFunction):
            raise UsageError("TRITON_INTERPRET is set, and the interpreter's times say nothing of a GPU's; unset it")
        self._case = self._new_case()

    def _new_case(self) -> LaunchCase:
        raise UsageError(f"only a program that launches {self.spec.name} can run it: foretune tune -- COMMAND")

    def _config(self, knobs: Knobs) -> TritonConfig:
        if (config := self.spec.find(knobs, self._case.launch)) is None:
            raise UsageError(f"{describe(knobs)} is not valid for these arguments")
        return config

    def verify(self, config: Knobs) -> None:
        self._case.check(self._config(config))

    def timed(self, config: Knobs) -> Timed:
        return self._case.timed(self._config(config))

    def example(self, config: Knobs) -> Any:
        arguments = self._case.runner.warm_up_arguments(self._config(config))
        return example_of(with_heuristics(self.spec.heuristics, {}, arguments), config)


@dataclass(eq=False)
class InputsProblem(TritonProblem):
    """A problem of a `tunable` kernel that was asked for by name."""

    spec: TunableSpec

    def remark(self) -> str:
        return "" if self.spec.reference else "with no reference, candidates were only checked against each other"

    def _inputs(self, shape: Shape) -> Launch:
        with on_trial({}, poison):
            return self.spec.arguments(self.problem.at(shape), self.device)

    def _new_case(self) -> LaunchCase:
        return LaunchCase(self.spec, self._inputs(self.problem.shape))

    def example(self, config: Knobs) -> Any:
        """Warm-up builds the rest from `inputs`."""
        return {name: word for name, word in super().example(config).items() if "@" in str(word)} or None

    def free_axes(self) -> list[int]:
        """Each value of a `tl.constexpr` is another kernel, of which no probe says anything."""
        layout = self.spec.layout
        axes = layout.axes_of(self.problem) if self.spec.inputs and not self.problem.unkeyed else []
        return [axis for axis, name in enumerate(axes) if name not in layout.constexprs]

    def probe(self, shape: Shape, configs: Sequence[Knobs]) -> dict[str, Failure | None]:
        if self.spec.find(configs[0], launch := self._inputs(shape)) is None:
            return {}
        with contextlib.suppress(DefinitionError):
            results = self._check_all(self.spec.made_up(with_extreme_ends(launch.kwargs)), configs)
            if None in results.values():
                return results
        return self._check_all(launch, configs)  # The kernel or its reference can't take such values.

    def _check_all(self, launch: Launch, configs: Sequence[Knobs]) -> dict[str, Failure | None]:
        # With room for a kernel that has no masks to run to the end of its last tile.
        case = LaunchCase(self.spec, launch, slack=0.25)
        results: dict[str, Failure | None] = {}
        for place, knobs in enumerate(configs):
            is_settled = self.spec.reference and place > 1 and None in results.values()
            if is_settled or (config := self.spec.find(knobs, launch)) is None:
                continue
            try:
                case.check(config)
                results[knobs_key(knobs)] = None
            except Exception as error:
                if (failure := failure_of(error)).spoils_process:
                    raise
                # A launch passes over a config that Triton refuses.
                if not isinstance(error.__cause__, triton_internals.refusals()):
                    results[knobs_key(knobs)] = failure
        return results


@dataclass(eq=False)
class LaunchProblem(TritonProblem):
    """The problem of a launch that a running program is making."""

    arguments: Launch
    program: Program

    def __post_init__(self) -> None:
        self.launch, spec = self.arguments, self.spec
        config_hooks = (config.pre_hook for config in spec.autotuner.configs)
        self.may_draw_random = any((spec.reference, spec.hook("pre_hook"), spec.hook("post_hook"), *config_hooks))

    def _new_case(self) -> LaunchCase:
        # A candidate that reached memory through an address would write to the program's own tensors.
        for name in self.spec.layout.parameters:
            if any(_hides_a_tensor(self.spec, name, value) for value in flattened([self.launch.get(name)])):
                raise UsageError(f"{name} seems to hold the address of a tensor, which can't be copied")
        storages = [tensor.untyped_storage() for tensor in tensors_in(*self.launch.values())]
        # One copy to check on and one to time on. The copies of the outputs come on top.
        needed = 2 * sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        if needed > (free := backend_named(self.model.backend).free_memory(self.device)):
            sizes = f"they take {needed / 2**30:,.2f} GiB, and {free / 2**30:,.2f} GiB is free"
            raise CandidateError(Failure("out of memory", sizes))
        return LaunchCase(self.spec, self.launch, program=self.program)

    def screen(self) -> list[tuple[Knobs, str]]:
        """Compile on many cores, which is most of the time that tuning takes. Errors are met again one by one."""
        candidates, launches = self.candidates(), []
        if isinstance(candidates, list) and len(candidates) <= self.trials:
            for knobs in candidates:
                with contextlib.suppress(Exception):
                    self.program.mark(knobs_key(knobs))
                    launches.append(self._case.runner.warm_up_arguments(self._config(knobs)))
            self.program.mark(SCREEN)
            with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)) as pool:
                list(pool.map(self._compile, launches))
        return []

    def _compile(self, arguments: Arguments) -> None:
        self.program.mark(SCREEN)  # It raises if tuning is to stop, so the rest are not compiled.
        with contextlib.suppress(Exception), torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            self.spec.autotuner.fn.run(**arguments)

    def verify(self, config: Knobs, runs: int = _CANDIDATE_RUNS) -> None:
        super().verify(config)
        if (unsteady := self._unsteady(self._config(config), runs)) and (unsteady := unsteady - self._usually_unsteady):
            cause = f"the bits of {min(unsteady)[0]} differ from run to run, and the default's don't"
            raise CandidateError(Failure("unsteady", cause))

    def confirm(self, config: Knobs) -> None:
        self.verify(config, _WINNER_RUNS)

    @functools.cached_property
    def _usually_unsteady(self) -> set[Slot]:
        return self._unsteady(self._case.basis, _DEFAULT_RUNS)

    def _unsteady(self, config: TritonConfig, runs: int) -> set[Slot]:
        """The outputs whose bits differ between runs. An exempt one counts too, since only its layout is excused."""
        ran = self._case.run(config)
        first, unsteady = {slot: without_repeats(ran.after[slot]).clone() for slot in ran.changed}, set()
        for _ in range(runs - 1):
            del ran
            ran = self._case.run(config)
            unsteady |= {slot for slot, x in first.items() if not same_bits(x, ran.after[slot])}
        return unsteady


def _hides_a_tensor(spec: TritonSpec, name: str, value: Any) -> bool:
    # No count or time in milliseconds is this large, and a random seed seldom this small.
    low, high = 2**32 if "pointer_type" in spec.usage.calls else 2**42, 2**48
    if not isinstance(tensor := tensor_of(value), Tensor):
        has_tensor = tensor is not None or any(isinstance(x, Tensor) for x in getattr(value, "__dict__", {}).values())
        return has_tensor or (type(value) is int and low <= value < high)
    if tensor.dtype not in (torch.int64, torch.uint64) or name not in spec.usage.read:
        return False
    numbers = tensor.view(torch.int64)
    return 8 * int(((numbers >= low) & (numbers < high)).sum()) > numbers.numel()


def with_extreme_ends(arguments: Arguments) -> dict[str, Any]:
    """A copy in which each input ends with its greatest value, after its least.

    A config that loses a tail would otherwise get a maximum right by luck, and a long sum within the tolerance.
    """
    memory = Guarded(arguments)
    copy = memory.bind(memory.copy())
    for tensor in map(without_repeats, tensors_by_slot(copy).values()):
        if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 2:
            low, high = (float(end) for end in tensor.aminmax())
            if low < high and math.isfinite(high - low):  # Otherwise it is an output, a constant or a mask.
                row = tensor[(-1,) * (tensor.ndim - 1)]
                # Signs stay as they were, since a kernel may take a logarithm.
                row[-2:-1] = 2 * low if low < 0 else low / 2
                row[-1] = 4 * high if high > 0 else high / 2
    return copy
