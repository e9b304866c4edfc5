"""The rounds of a qualifying run. The first has some of every item, and later ones add ops and dtypes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from foretune.autotune.benchmarks.cases import Case
from foretune.autotune.processes.jobs import ChildJob
from foretune.autotune.qualify import program, work
from foretune.autotune.qualify.place import Place, digest
from foretune.autotune.selftest.run import selftest_jobs
from foretune.kernels.config import Config, Shape
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.ops import Op
from foretune.kernels.ops.activations import ACTIVATIONS
from foretune.kernels.problem import Problem

# An op of every family, and the commonest others.
_FIRST_OPS = ("relu", "sum", "linear", "softmax", "gelu", "silu", "rms_norm")
_ROW_OPS = ("softmax", "rms_norm", "layer_norm", "cross_entropy")
_OTHER_KINDS = ("bias_add", "silu_and_mul", "amax", *_ROW_OPS, *(f"{name}_backward" for name in _ROW_OPS))
_LEADING_OPS = tuple(dict.fromkeys((*_FIRST_OPS, *ACTIVATIONS, *_OTHER_KINDS)))
# That of an activation on 4M elements, whose entry serves every larger size too.
_TELLING_TRAFFIC = 2**23
_REHEARSED_ELEMENTS = 4096
# One process's threads can't keep many cores busy compiling, so a space is spread over several.
_CONFIGS_PER_JOB = 32


class Step(NamedTuple):
    """Jobs whose names begin with their item. Only jobs that time nothing are `parallel`.

    A later run skips a job that is done by its name, so the name must tell its work from any other.

    `seconds` is an estimate for a GPU with 16 cores, with the start of the processes. It sets the step's share of time.
    """

    jobs: Sequence[ChildJob]
    seconds: float
    parallel: bool = False


def item_of(job_name: str) -> str:
    return job_name.split()[0]


@dataclass(frozen=True)
class Plan:
    """`scratch` is a folder that lasts as long as the run, and `program` a file with a `make_step`."""

    place: Place
    ops: Sequence[Op]
    dtypes: Sequence[torch.dtype]
    program: Path
    scratch: Path
    imports: Sequence[str] = ()

    @property
    def _ranked_ops(self) -> list[Op]:
        return sorted(self.ops, key=lambda op: (*_LEADING_OPS, op.name).index(op.name))

    def rounds(self) -> list[list[Step]]:
        """A job may be in several rounds, and runs in the first that has time for it."""
        ops = self._ranked_ops
        leading = [op for op in ops if op.name in _LEADING_OPS] or ops
        first = [op for op in leading if op.name in _FIRST_OPS] or leading[:1]
        dtype, *other_dtypes = self.dtypes
        # Tuning `linear` compiles its whole space, which is also the largest, so timing all of it costs little more.
        swept = self._case(next((op for op in first if op.name == "linear"), first[0]), dtype)
        rounds = [[*self._round("first ops", first, dtype, self.dtypes), self._space(swept), self._program()]]
        if others := leading[len(first) :]:
            rounds.append(self._round("leading ops", others, dtype, [dtype]))
        rounds += (self._round("leading ops", leading, other, [other]) for other in other_dtypes)
        rest = [Case(op, each, shape) for op in ops for each in self.dtypes for shape in self._shapes(op)]
        checks = self._selftest(ops, self.dtypes)
        return [*rounds, [Step(checks, 25 + len(checks), parallel=True)], [self._tuning("at every usual size", rest)]]

    def _round(self, title: str, ops: Sequence[Op], dtype: torch.dtype, checked: Sequence[torch.dtype]) -> list[Step]:
        cases, device = [self._case(op, dtype) for op in ops], self.place.device
        # The activations share all but a line of code, so the other kinds of op say more.
        checks = self._selftest(sorted(ops, key=lambda op: op.name in ACTIVATIONS and op.name != "relu"), checked)
        untimed = [*checks, *(job for case in cases if self.place.is_gpu for job in self._compiling(case))]
        # Every case comes first without torch.compile, which is slow to start and may be broken.
        measuring = [
            ChildJob(f"bandwidth {case}{words}", partial(work.measure, _problem(case), device, rivals))
            for words, rivals in (("", False), (" beside torch.compile", True))
            for case in cases
        ]
        return [
            Step(untimed, 25 + len(untimed), parallel=True),
            self._tuning(f"the {title} in {dtype_name(dtype)}", cases),
            Step(measuring, 30 + 3 * len(cases)),
        ]

    def _selftest(self, ops: Sequence[Op], dtypes: Sequence[torch.dtype]) -> list[ChildJob]:
        # Picked from the whole selftest, in which only one op and dtype of each kind has the huge check.
        jobs = selftest_jobs(self._ranked_ops, self.dtypes, self.place.device)
        return [
            ChildJob(f"selftest {job.name}", partial(work.tally, job.run), job.exclusive)
            for op in ops
            for job in jobs
            if job.name.split()[0] == op.name and job.name.split()[1] in map(dtype_name, dtypes)
        ]

    def _compiling(self, case: Case) -> Iterator[ChildJob]:
        configs = self._configs(case)
        for start in range(0, len(configs), _CONFIGS_PER_JOB):
            some = configs[start : start + _CONFIGS_PER_JOB]
            run = partial(work.compile_configs, _problem(case), some, self.place.device)
            yield ChildJob(f"compiling {case} from config {start}", run)

    def _tuning(self, title: str, cases: Sequence[Case]) -> Step:
        # The tuner spends a short budget on what is called most, and the goal is the activations'.
        calls = {_problem(case): 1000 if case.op.name in ACTIVATIONS else 1 for case in cases}
        options = ["--out", str(self.place.data_folder), "--device", str(self.place.device)]
        options += (f"--import={name}" for name in self.imports)
        name = f"tuning {title} ({digest(str(sorted(calls)).encode())})"
        job = ChildJob(name, partial(work.tune, calls, self.scratch / "workload.json", options))
        return Step([job], 15 + 7 * len(cases))

    def _space(self, case: Case) -> Step:
        run = partial(work.time_config, _problem(case), self.place.device)
        jobs = [ChildJob(f"space {case}: {config}", partial(run, config)) for config in self._configs(case)]
        return Step(jobs, 10 + len(jobs) / 4)

    def _program(self) -> Step:
        folder = self.place.data_folder / "program"
        run = partial(program.tune_and_compare, self.program, folder, self.scratch)
        name = f"program {self.program.name} ({digest(self.program.read_bytes())})"
        return Step([ChildJob(name, run)] if self.place.is_gpu else [], 90)

    def _configs(self, case: Case) -> list[Config]:
        return self.place.backend.template(case.op).space(case.op, case.dtype, case.stored, self.place.model)

    def _case(self, op: Op, dtype: torch.dtype) -> Case:
        return Case(op, dtype, self._shapes(op)[0])

    def _shapes(self, op: Op) -> list[Shape]:
        """The most telling first: one that fills the device, if the usual ones don't."""
        if self.place.is_rehearsal:
            return [(round(_REHEARSED_ELEMENTS ** (1 / len(op.axes))),) * len(op.axes)]
        usual = sorted(op.default_shapes, key=lambda shape: abs(math.log(op.traffic(shape) / _TELLING_TRAFFIC)))
        return [*self.place.backend.filling_shapes(op), *usual]


def _problem(case: Case) -> Problem:
    return Problem(case.op.name, dtype_name(case.dtype), case.stored)
