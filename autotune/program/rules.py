"""Learning the rules for what a command has tuned, once it has ended."""

from collections.abc import Sequence
from pathlib import Path

from foretune.autotune.arguments import parse_devices
from foretune.autotune.run import budget
from foretune.autotune.run.device_tuner import LocalTuner
from foretune.autotune.run.learning import Learner
from foretune.autotune.run.output_file import TuningRequest
from foretune.autotune.run.scheduler import TuningRun
from foretune.autotune.run.summary import say
from foretune.autotune.run.task import TuningOutcome
from foretune.autotune.selection import Selection
from foretune.kernels.backends import require_backend
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.ops import find_op
from foretune.kernels.problem import Problem


def learn_rules(folder: Path, model: DeviceModel, outcomes: Sequence[TuningOutcome], deadline: float) -> None:
    """A launch's arguments are gone by now, so its kernel's rule comes from the times that its searches took."""
    tuned = [(outcome.entry, outcome) for outcome in outcomes if outcome.entry]
    if not tuned:
        return
    if (ops := [entry.problem for entry, _ in tuned if find_op(entry.problem.op)]) and budget.now() < deadline:
        _compare_ops(folder, model, ops, deadline)
    file = read_config_file(folder / model.file_name)
    on_file = {(problem, e.kernel_hash, e.compiler) for problem, e in file.entries.items()}
    tuned = [(e, outcome) for e, outcome in tuned if (e.problem, e.kernel_hash, e.compiler) in on_file]
    learner, made_with = Learner(file), {entry.problem.kind: (entry.kernel_hash, entry.compiler) for entry, _ in tuned}
    learner.note_current(e for p, e in file.entries.items() if made_with.get(p.kind) == (e.kernel_hash, e.compiler))
    # An op's rule has just been learned from better times, unless that was cut short.
    due = [key for key in made_with if learner.is_due(key)]
    for entry, outcome in tuned:
        is_as_saved = file.entries[entry.problem].config == entry.config
        if is_as_saved and (not find_op(entry.problem.op) or entry.problem.kind in due):
            learner.note_compared(outcome)
    for key in filter(learner.is_due, made_with):
        learner.save(key)


def _compare_ops(folder: Path, model: DeviceModel, problems: Sequence[Problem], deadline: float) -> None:
    """A built-in op needs no program, so its winners are timed side by side, if this process has the device too."""
    for device in parse_devices("cpu" if model.backend == "cpu" else "all"):
        if require_backend(device).identify(device) == model:
            request = TuningRequest(folder, Selection(), problems, from_workload=True, rules_only=True)
            TuningRun(request, [LocalTuner(device, say=say)], deadline).execute(lambda outcome: None)
            return
