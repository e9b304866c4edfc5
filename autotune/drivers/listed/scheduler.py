"""Spreading a run over devices. Every device model does every task, on whichever of its devices is free."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from foretune.autotune.drivers.listed.agenda import Agenda
from foretune.autotune.drivers.listed.local import DeviceLostError, DeviceTuner
from foretune.autotune.drivers.listed.plan import TuningRequest
from foretune.autotune.session import budget
from foretune.autotune.session.folder import forget_run
from foretune.autotune.session.report import Progress, Results
from foretune.autotune.session.task import TuningOutcome, TuningTask
from foretune.kernels.errors import warn

# Ctrl-C doesn't end an endless wait on every platform.
_POLL_S = 0.5


def tune_listed(request: TuningRequest, tuners: Sequence[DeviceTuner]) -> list[Results]:
    """Do everything, saving each winner as it arrives, and close the tuners. The deadline drops what is in progress."""
    agendas = {model: Agenda(request, tuner) for model, tuner in {tuner.model: tuner for tuner in tuners}.items()}
    working, progress = list(tuners), Progress(request.deadline, resumed=sum(each.total for each in agendas.values()))
    running: dict[Future[TuningOutcome], tuple[DeviceTuner, TuningTask]] = {}
    # A worker ends with the thread that started it, and a pool's threads last until it is shut down.
    with ThreadPoolExecutor(len(tuners)) as threads, contextlib.ExitStack() as stack:
        for tuner in tuners:
            stack.callback(tuner.close)
        while (left_s := request.deadline - budget.now()) > 0:
            busy = [tuner for tuner, _ in running.values()]
            for tuner in working:
                if tuner not in busy and (task := agendas[tuner.model].take()):
                    running[threads.submit(tuner.tune, task)] = tuner, task
            if not running:
                break
            for future in wait(running, min(left_s, _POLL_S), FIRST_COMPLETED).done:
                tuner, task = running.pop(future)
                try:
                    outcome = agendas[tuner.model].record(task, future.result())
                    progress.show(outcome, sum(each.total for each in agendas.values()))
                except DeviceLostError as error:
                    warn(str(error))
                    working.remove(tuner)
                    agendas[tuner.model].give_back(task, any(other.model == tuner.model for other in working))
        if not running and not any(agenda.results().is_unfinished for agenda in agendas.values()):
            for finish in (forget_run, *(tuner.finish for tuner in working)):
                finish(request.run)
    for future, (tuner, task) in running.items():
        if not future.exception():  # It ended just as the budget did.
            agendas[tuner.model].record(task, future.result())
    for agenda in agendas.values():
        agenda.save_half_learned_rules()
    return [agenda.results() for agenda in agendas.values()]
