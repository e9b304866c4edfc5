"""Learning the rules for what a command has tuned, once it has ended."""

from collections.abc import Sequence

from foretune.autotune.arguments import parse_devices
from foretune.autotune.drivers.listed.local import LocalTuner
from foretune.autotune.drivers.listed.plan import TuningRequest
from foretune.autotune.drivers.listed.scheduler import tune_listed
from foretune.autotune.drivers.program.session import Session
from foretune.autotune.session import budget
from foretune.autotune.session.output_file import OutputFile
from foretune.autotune.session.report import Results
from foretune.kernels.backends import require_backend
from foretune.kernels.catalog import find_spec
from foretune.kernels.problem import Problem


def learn_rules(session: Session, results: Results) -> None:
    """Add them to `results`. A launch's arguments are gone, so its kernel's rule comes from its searches' times."""
    tuned = [(outcome.entry, outcome) for outcome in results.outcomes if outcome.entry]
    if not tuned:
        return
    ours = [e.problem for e, _ in tuned if (spec := find_spec(e.problem.op)) and not spec.needs_evidence]
    if ours and budget.now() < session.deadline:
        _compare(session, results, ours)
    file = OutputFile(session, results.model)
    code = {problem: (entry.kernel_hash, entry.compiler) for problem, entry in file.entries.items()}
    tuned = [(e, outcome) for e, outcome in tuned if code.get(e.problem) == (e.kernel_hash, e.compiler)]
    learner, made_with = file.learner, {entry.problem.kind: code[entry.problem] for entry, _ in tuned}
    learner.note_current(
        entry for problem, entry in file.entries.items() if made_with.get(problem.kind) == code[problem]
    )
    # These have a rule from better times.
    settled = {problem.kind for problem in ours if not learner.is_due(problem.kind)}
    for entry, outcome in tuned:
        if entry.problem.kind not in settled and file.entries[entry.problem].config == entry.config:
            learner.note_compared(outcome)
    for kind in filter(learner.is_due, made_with):
        learner.save(kind)
    results.rules = [*({rule.key: rule for rule in results.rules} | learner.learned).values()]


def _compare(session: Session, results: Results, problems: Sequence[Problem]) -> None:
    """Our own kernels need no program, so their winners are timed side by side, if this process has the device too."""
    for device in parse_devices("cpu" if results.model.backend == "cpu" else "all"):
        if require_backend(device).identify(device) == results.model:
            run = f"{session.run}-rules"
            request = TuningRequest(
                out=session.out, run=run, deadline=session.deadline, problems=problems, rules_only=True
            )
            [compared] = tune_listed(request, [LocalTuner(device)])
            results.rules, results.comparisons = compared.rules, compared.comparisons
            return
