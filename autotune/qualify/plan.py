"""The jobs of a qualifying run, in rounds. The first has some of every item, and later ones add ops and dtypes."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from foretune.autotune.benchmarks.harness import Case
from foretune.autotune.processes.jobs import ChildJob
from foretune.autotune.qualify import program, work
from foretune.autotune.qualify.progress import Progress
from foretune.autotune.selftest.run import selftest_jobs
from foretune.autotune.session.folder import digest
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.ops import Op
from foretune.kernels.ops.activations import ACTIVATIONS

# An op of every family, and the commonest others.
_FIRST_OPS = ("relu", "sum", "linear", "softmax", "gelu", "silu", "rms_norm")
_ROW_OPS = ("softmax", "rms_norm", "layer_norm", "cross_entropy")
_OTHER_KINDS = ("bias_add", "silu_and_mul", "amax", *_ROW_OPS, *(f"{name}_backward" for name in _ROW_OPS))
_LEADING_OPS = (*_FIRST_OPS, *ACTIVATIONS, *_OTHER_KINDS)
# That of an activation on 4M elements, whose entry serves every larger size too.
_TELLING_TRAFFIC = 2**23
_REHEARSED_ELEMENTS = 4096
# One process's threads can't keep many cores busy compiling, so a space is spread over several.
_CONFIGS_PER_JOB = 32


class Step(NamedTuple):
    """Only jobs that time nothing are `parallel`. A later run skips a job by its name, so that must tell its work.

    `seconds` is an estimate for a GPU with 16 cores, with the start of the processes. It sets the step's share of time.
    """

    jobs: Sequence[ChildJob]
    seconds: float
    parallel: bool = False


def plan(progress: Progress, example: Path, scratch: Path) -> list[list[Step]]:
    """A job may be in several rounds, and runs in the first that has time for it. `example` has a `make_step`."""
    bench, device = progress.bench, progress.bench.device
    ops = sorted(bench.ops, key=lambda op: (*_LEADING_OPS, op.name).index(op.name))
    options = [f"--device={device}", *(f"--import={name}" for name in bench.imports)]

    def cases(op: Op, dtype: torch.dtype) -> list[Case]:
        """The most telling first: one that fills the device, if the usual ones don't."""
        if progress.is_rehearsal:
            return [Case(op, dtype, (round(_REHEARSED_ELEMENTS ** (1 / len(op.axes))),) * len(op.axes))]
        usual = sorted(op.default_shapes, key=lambda shape: abs(math.log(op.traffic(shape) / _TELLING_TRAFFIC)))
        return [Case(op, dtype, shape) for shape in (*bench.backend.filling_shapes(op), *usual)]

    def checks(some: Sequence[Op], dtypes: Sequence[torch.dtype]) -> Iterator[ChildJob]:
        # Picked from the whole selftest, in which only one op and dtype of each kind has the huge check.
        wanted = {(op.name, dtype_name(dtype)) for op in some for dtype in dtypes}
        # The activations share all but a line of code, so the other kinds of op say more.
        ordered = sorted(ops, key=lambda op: op.name in ACTIVATIONS and op.name != "relu")
        for job in selftest_jobs(ordered, bench.dtypes, device):
            if tuple(job.name.split()[:2]) in wanted:
                yield ChildJob(f"selftest {job.name}", partial(work.check, job.run), job.exclusive)

    def compiling(case: Case) -> Iterator[ChildJob]:
        configs = bench.space(case) if progress.is_gpu else []
        for start in range(0, len(configs), _CONFIGS_PER_JOB):
            run = partial(work.compile_configs, case, configs[start : start + _CONFIGS_PER_JOB], device)
            yield ChildJob(f"compiling {case} from config {start}", run)

    def tuning(title: str, some: Sequence[Case]) -> Step:
        name = f"tuning {title} ({digest(sorted(map(str, some)))})"
        run = partial(work.tune, some, scratch, [f"--out={progress.data_folder}", *options])
        return Step([ChildJob(name, run)], 15 + 7 * len(some))

    def round_of(some: Sequence[Op], dtype: torch.dtype, *also_checked: torch.dtype) -> list[Step]:
        telling = [cases(op, dtype)[0] for op in some]
        untimed = [*checks(some, [dtype, *also_checked]), *(job for case in telling for job in compiling(case))]
        # Every case comes first without torch.compile, which is slow to start and may be broken.
        measuring = [
            ChildJob(f"bandwidth {case}{words}", partial(work.measure, case, [*flags, *options]))
            for words, flags in (("", ["--no-compile"]), (" beside torch.compile", []))
            for case in telling
        ]
        tuned = tuning(f"from {some[0].name} on, in {dtype_name(dtype)}", telling)
        return [Step(untimed, 25 + len(untimed), parallel=True), tuned, Step(measuring, 30 + 3 * len(some))]

    leading = [op for op in ops if op.name in _LEADING_OPS] or ops
    first = [op for op in leading if op.name in _FIRST_OPS] or leading[:1]
    # Tuning `linear` compiles its whole space, which is also the largest, so timing all of it costs little more.
    swept = cases(next((op for op in first if op.name == "linear"), first[0]), bench.dtypes[0])[0]
    space = [ChildJob(f"space {swept}: {c}", partial(work.time_config, swept, c, device)) for c in bench.space(swept)]
    comparison = partial(program.tune_and_compare, example, progress.data_folder / "program", scratch)
    served = [ChildJob(f"program {example.name} ({digest(example.read_bytes())})", comparison)] * progress.is_gpu
    other_checks = list(checks(ops, bench.dtypes))
    return [
        [*round_of(first, *bench.dtypes), Step(space, 10 + len(space) / 4), Step(served, 90)],
        round_of(leading[len(first) :], bench.dtypes[0]) if leading != first else [],
        *(round_of(leading, dtype) for dtype in bench.dtypes[1:]),
        [Step(other_checks, 25 + len(other_checks), parallel=True)],
        [tuning("at every usual size", [case for op in ops for dtype in bench.dtypes for case in cases(op, dtype)])],
    ]
