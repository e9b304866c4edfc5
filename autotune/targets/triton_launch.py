"""A launch that a running program makes, as a thing to tune on copies of its own arguments."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from foretune.autotune.failures import CandidateError, Failure
from foretune.autotune.targets.base import SCREEN
from foretune.autotune.targets.triton_case import LaunchCase, Program
from foretune.autotune.targets.triton_kernel import TritonProblem
from foretune.autotune.verify.guarded import Slot, same_bits, without_repeats
from foretune.kernels.backends import backend_named
from foretune.kernels.errors import UsageError
from foretune.kernels.spec import Knobs, knobs_key
from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.keys import Arguments, flattened, tensor_of
from foretune.kernels.triton_kernels.pruning import TritonConfig

_CANDIDATE_RUNS, _WINNER_RUNS, _DEFAULT_RUNS = 2, 4, 6
_MOST_COMPILERS = 16


@dataclass(eq=False)
class LaunchProblem(TritonProblem):
    """`exempt` are the arguments that go unchecked. `mark` is as in `Program`."""

    arguments: Arguments
    exempt: Collection[str]
    mark: Callable[[str], None]

    @property
    def _arguments(self) -> Arguments:
        return self.arguments

    def remark(self) -> str:
        return ""

    def open(self) -> None:
        self._refuse_the_interpreter()
        _refuse_what_no_copy_holds(self.tunable, self.arguments)
        tensors = [tensor for value in flattened(self.arguments.values()) if (tensor := tensor_of(value)) is not None]
        # One copy to check on and one to time on. The copies of the outputs come on top.
        needed = 2 * sum({(storage := x.untyped_storage()).data_ptr(): storage.nbytes() for x in tensors}.values())
        if needed > (free := backend_named(self.model.backend).free_memory(self.device)):
            sizes = f"they take {needed / 2**30:,.2f} GiB, and {free / 2**30:,.2f} GiB is free"
            raise CandidateError(Failure("out of memory", sizes))
        self._case = LaunchCase(self.tunable, self.arguments, program=Program(self.exempt, self.mark))
        self._find = self.tunable.candidates.finder(self.arguments)

    def screen(self) -> list[tuple[Knobs, str]]:
        """Compile on many cores, which is most of the time that tuning takes. Errors are met again one by one."""
        candidates = self.candidates()
        if isinstance(candidates, list) and len(candidates) <= self.trials:
            launches = []
            for knobs in candidates:
                with contextlib.suppress(Exception):
                    self.mark(knobs_key(knobs))
                    launches.append(self._case.runner.warm_up_arguments(self._config(knobs)))
            self.mark(SCREEN)
            with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)) as pool:
                list(pool.map(self._compile, launches))
        return []

    def _compile(self, arguments: Arguments) -> None:
        self.mark(SCREEN)  # It raises if tuning is to stop, so the rest are not compiled.
        with contextlib.suppress(Exception), torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            self.tunable.kernel.run(**arguments)

    def verify(self, config: Knobs) -> None:
        self._check_repeatedly(self._config(config), _CANDIDATE_RUNS)

    def confirm(self, config: Knobs) -> None:
        self._check_repeatedly(self._config(config), _WINNER_RUNS)

    def _check_repeatedly(self, config: TritonConfig, runs: int) -> None:
        self._case.check(config)
        if (unsteady := self._unsteady(config, runs)) and (unsteady := unsteady - self._unsteady_by_default):
            cause = f"the bits of {min(unsteady)[0]} differ from run to run, and the default's don't"
            raise CandidateError(Failure("unsteady", cause))

    @functools.cached_property
    def _unsteady_by_default(self) -> set[Slot]:
        assert self._case.basis is not None, "a config has passed"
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


def _refuse_what_no_copy_holds(tunable: Tunable, arguments: Arguments) -> None:
    """A candidate that reached memory through an address would write to the program's own tensors."""
    # No count or time in milliseconds is this large, and a random seed seldom this small.
    low, high = 2**32 if "pointer_type" in tunable.usage.calls else 2**42, 2**48
    for name in tunable.layout.parameters:
        for value in flattened([arguments.get(name)]):
            tensor = tensor_of(value)
            if isinstance(tensor, Tensor):
                is_table = tensor.dtype in (torch.int64, torch.uint64) and name in tunable.usage.read
                numbers = tensor.view(torch.int64) if is_table else None
                is_hidden = (
                    numbers is not None and 8 * int(((numbers >= low) & (numbers < high)).sum()) > numbers.numel()
                )
            else:
                fields = getattr(value, "__dict__", {}).values()
                is_hidden = tensor is not None or any(isinstance(field, Tensor) for field in fields)
                is_hidden |= type(value) is int and low <= value < high
            if is_hidden:
                raise UsageError(f"{name} seems to hold the address of a tensor, which can't be copied")
