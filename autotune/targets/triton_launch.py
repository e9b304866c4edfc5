"""A launch that a running program makes, as a thing to tune on copies of its own arguments."""

import contextlib
import fnmatch
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foretune.autotune.failures import CandidateError, Failure
from foretune.autotune.targets.base import SCREEN, Knobs, knobs_key
from foretune.autotune.targets.triton_case import LaunchCase, NothingWrittenError, storage_of
from foretune.autotune.targets.triton_kernel import TritonProblem
from foretune.autotune.verify.guarded import Slot, WrongOutputError, same_bits
from foretune.autotune.verify.tolerance import WithinTolerance, usual_tolerance
from foretune.kernels.backends import backend_named
from foretune.kernels.errors import UsageError
from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.keys import Arguments, flattened, tensor_of
from foretune.kernels.triton_kernels.pruning import TritonConfig

_CANDIDATE_RUNS, _WINNER_RUNS, _DEFAULT_RUNS = 2, 4, 6
_MOST_COMPILERS = 16


@dataclass(eq=False)
class LaunchProblem(TritonProblem):
    """`exempt` are patterns of outputs that go unchecked.

    `mark(step)` is called before a config runs, and raises a `CandidateError` if that one has ended a process before.
    """

    arguments: Arguments
    exempt: Sequence[str]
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
        needed = 2 * sum({storage_of(x): x.untyped_storage().nbytes() for x in tensors}.values())
        if needed > (free := backend_named(self.model.backend).free_memory(self.device)):
            sizes = f"they take {needed / 2**30:,.2f} GiB, and {free / 2**30:,.2f} GiB is free"
            raise CandidateError(Failure("out of memory", sizes))
        self._case: _RealCase = _RealCase(self.tunable, self.arguments, self.exempt, self.mark)
        self._find = self.tunable.candidates.finder(self.arguments)

    def screen(self) -> list[tuple[Knobs, str]]:
        """Compile on many cores, which is most of the time that tuning takes. Errors are met again one by one."""
        candidates = self.candidates()
        if isinstance(candidates, list) and len(candidates) <= self.trials:
            launches = []
            for knobs in candidates:
                with contextlib.suppress(Exception):
                    self.mark(knobs_key(knobs))
                    launches.append(self._case.warm_up_arguments(self._config(knobs)))
            self.mark(SCREEN)
            with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)) as pool:
                list(pool.map(self._compile, launches))
        return []

    def _compile(self, arguments: Arguments) -> None:
        with contextlib.suppress(Exception), torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            self.tunable.kernel.run(**arguments)

    def verify(self, config: Knobs) -> None:
        self._case.check_repeatedly(self._config(config), _CANDIDATE_RUNS)

    def confirm(self, config: Knobs) -> None:
        self._case.check_repeatedly(self._config(config), _WINNER_RUNS)


class _RealCase(LaunchCase):
    """Nobody has said which arguments are outputs, and an output may hold the answer from an earlier launch."""

    def __init__(self, tunable: Tunable, arguments: Arguments, exempt: Sequence[str], mark: Callable[[str], None]):
        self._exempt, self._mark = exempt, mark
        super().__init__(tunable, arguments)

    def _learn_outputs(self) -> None:
        tunable, tensors = self._tunable, self._pristine
        written = [slot for slot in tensors if slot[0] in tunable.usage.written - set(tunable.reset_to_zero)]
        read = {storage_of(x) for slot, x in tensors.items() if slot not in written or slot[0] in tunable.usage.read}
        # Zeros are left, since a config may count on them where it has nothing to write.
        self._poisoned = [
            slot
            for slot in written
            if storage_of(x := tensors[slot]) not in read
            and x.dtype != torch.bool
            and not same_bits(x, torch.zeros_like(x))
        ]
        try:
            values = self._from_default()
        except NothingWrittenError:
            # Never integers, which may be indices or locks.
            self._poisoned = [slot for slot in written if tensors[slot].is_floating_point()]
            values = self._from_default()
        # Repeated launches would run a counter past the end of whatever it indexes.
        self._restored += [
            slot for slot in values if slot[0] in tunable.usage.read and not tensors[slot].is_floating_point()
        ]
        tolerances = {slot: self._tolerance_of(tensors[slot]) for slot in values}
        if tunable.reference:
            values |= (from_reference := self._from_reference())
            tolerances |= dict.fromkeys(from_reference, tunable.tolerance)
        exempt = {slot for slot in tensors if any(fnmatch.fnmatchcase(slot[0], name) for name in self._exempt)}
        self._writable = {*values, *exempt}
        self._expected = {
            slot: WithinTolerance(value, tensors[slot].dtype, tolerances[slot])
            for slot, value in values.items()
            if slot not in exempt
        }

    def _hint(self, slot: Slot) -> str:
        return super()._hint(slot) if self._tunable.reference else ""

    def _tolerance_of(self, output: Tensor) -> float | None:
        """An output is no more exact than what it is computed from, and a float32 product may use TF32."""
        if self._tunable.tolerance is not None:
            return self._tunable.tolerance
        dtypes = {x.dtype for x in self._pristine.values() if x.is_floating_point() and x.itemsize > 1}
        if "dot" in self._tunable.usage.calls and torch.float32 in dtypes:
            dtypes.add(torch.float16)
        return max(map(usual_tolerance, {output.dtype, *dtypes}))

    def _defaults(self, count: int) -> Iterator[TritonConfig]:
        for config in super()._defaults(count):
            with contextlib.suppress(CandidateError):  # It ended an earlier start of the program.
                self._mark(knobs_key(self._tunable.candidates.knobs_of(config)))
                yield config

    def warm_up_arguments(self, config: TritonConfig) -> dict[str, Any]:
        """The arguments of a launch that only compiles. A config's hook may change what is compiled."""
        arguments = self._memory.bind(self._arenas_to_time)
        self._tunable.run_config_hook(config, arguments)
        return {**arguments, **config.all_kwargs(), "warmup": True}

    def check_repeatedly(self, config: TritonConfig, runs: int) -> None:
        try:
            self.check(config)
        except WrongOutputError as error:
            flags = " ".join(dict.fromkeys(f"--exempt {self._tunable.name}:{name}" for name, _ in error.slots))
            advice = f"; if the layout of that output depends on the config, give {flags}" if flags else ""
            raise CandidateError(Failure("wrong", f"{error}{advice}")) from None
        if (unsteady := self._unsteady(config, runs)) and (unsteady := unsteady - self._unsteady_by_default):
            raise WrongOutputError(f"the bits of {min(unsteady)[0]} differ from run to run, and the default's don't")

    @functools.cached_property
    def _unsteady_by_default(self) -> set[Slot]:
        return self._unsteady(self._default, _DEFAULT_RUNS)

    def _unsteady(self, config: TritonConfig, runs: int) -> set[Slot]:
        """The outputs whose bits differ between runs. An exempt one counts too, since only its layout is excused."""
        first = {slot: x.clone() for slot, x in self._run(config).after.items() if slot in self._writable}
        unsteady = set()
        for _ in range(runs - 1):
            after = self._run(config).after
            unsteady |= {slot for slot, x in first.items() if not same_bits(x, after[slot])}
            del after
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
