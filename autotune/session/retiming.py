"""Timing the entry on file again: beside other sizes' winners for a rule, or beside the default and torch."""

import json
from collections.abc import Mapping

from foretune.autotune.failures import Failure, ProblemError, StepError
from foretune.autotune.session.attempts import Attempts
from foretune.autotune.session.task import TuningOutcome, TuningTask
from foretune.autotune.targets.base import DeviceProblem
from foretune.kernels.config import Shape
from foretune.kernels.configs.evidence import body_hash
from foretune.kernels.configs.rejection import DISPUTED, Rejection
from foretune.kernels.spec import knobs_key

# These say only that a config doesn't suit a size. After any other failure it is trusted only where it was checked.
_HARMLESS = ("dropped", "layout", "compile", "out of memory")
# On a shared machine, the ratio of two kernels' times moves this much from one minute to the next.
_LEAST_LOSS = 0.05


def rejections_of(subject: DeviceProblem, failures: Mapping[str, tuple[Shape, Failure]]) -> tuple[Rejection, ...]:
    """What the file should say of the configs that failed, each at some shape."""
    return tuple(
        Rejection(subject.problem.at(shape), json.loads(name), kind, body_hash(subject.kernel_hash()))
        for name, (shape, (kind, _)) in failures.items()
        if kind not in _HARMLESS
    )


def compare(task: TuningTask, device: Attempts) -> TuningOutcome:
    assert task.on_file is not None
    unfit = Failure("dropped", "the kernel's rules exclude it at this size")
    failures = {knobs_key(config): unfit for config in task.rivals if not device.subject.can_run(config)}
    own, rivals = knobs_key(task.on_file.config), [*map(knobs_key, task.rivals)]
    ratios = {own: 1.0}
    device.open()
    while left := [name for name in rivals if name not in failures | ratios]:
        try:
            ratios = device.attempt(device.measurer.compare, [own, *left], task.seed)
        except StepError as error:
            if error.step not in left:
                raise ProblemError(f"timing {error.step or 'the other winners'} failed: {error}") from None
            failures[error.step] = error.failure
    return TuningOutcome(
        task.problem,
        "compared",
        failures=tuple((json.loads(name), failure) for name, failure in failures.items()),
        rejections=rejections_of(device.subject, {name: (task.problem.shape, f) for name, f in failures.items()}),
        crowding=device.measurer.crowding(),
        ratios=ratios,
    )


def audit(task: TuningTask, device: Attempts) -> TuningOutcome:
    assert task.on_file is not None
    assert task.audit is not None
    entry, (after_s, checks_results) = task.on_file, task.audit
    names, default = [knobs_key(entry.config)], knobs_key(device.subject.default())
    if default not in names and (checks_results or entry.default_us):
        names.append(default)
    device.open()
    while True:
        try:
            device.attempt(device.measurer.verify, names if checks_results else ())
            ratios = device.attempt(device.measurer.audit, names, entry.use == "torch", after_s)
            break
        except StepError as error:
            if error.step not in names[1:] or error.failure.kind == DISPUTED:
                raise ProblemError(str(error)) from None
            names.pop()  # A default that can't run, or is wrong, is no rival.
    losses = {name: ratio.median for name, ratio in ratios.items() if ratio.median > 1 + max(ratio.noise, _LEAST_LOSS)}
    return TuningOutcome(task.problem, "measured", crowding=device.measurer.crowding(), losses=losses)
