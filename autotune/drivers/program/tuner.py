"""In each of the command's processes: tuning a problem when it is first looked up."""

import contextlib
import os
import socket
import threading
from collections import defaultdict
from datetime import timedelta
from typing import Any

from foretune.autotune.arguments import matches
from foretune.autotune.drivers.program import own_thread
from foretune.autotune.drivers.program.session import Session
from foretune.autotune.session.report import say_once
from foretune.autotune.session.workload import near_shape
from foretune.autotune.tables import say
from foretune.kernels import torch_overrides
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs import lookup
from foretune.kernels.configs.shape_index import ShapeIndex
from foretune.kernels.errors import FileError
from foretune.kernels.factory import forget_plans
from foretune.kernels.observe import recording
from foretune.kernels.ops.registry import base_name
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.triton_kernels.patching import patch_triton


def start() -> None:
    """Tune from now on."""
    session = Session.from_variable()
    if os.access(session.steps, os.W_OK):
        lookup.tuner = tuner = ProgramTuner(session)
        os.register_at_fork(after_in_child=tuner.start_afresh)
        own_thread.heed_forks_and_exits()
        with contextlib.suppress(FileError):  # Only the estimate of the gain is lost.
            recording.join(session.calls_path, is_temporary=True)
    else:
        cause = f"it can't write to {session.out}; give an --out that every node shares"
        say(f"warning: {socket.gethostname()} takes no part in tuning, as {cause}")
    patch_triton()
    # While one rank tunes, the others may wait for it for longer than the program allows.
    torch_overrides.raise_timeouts(timedelta(days=1))


class ProgramTuner:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._met: set[tuple[DeviceModel, Problem]] = set()
        self._op_shapes: dict[tuple[DeviceModel, Kind], ShapeIndex] = defaultdict(ShapeIndex)
        self._callers: set[int] = set()
        self._was_forked_while_busy = self._has_seen_a_kernel = False
        self.start_afresh()

    def start_afresh(self) -> None:
        """In a fork, the other threads are gone, and whatever they had locked stays so."""
        self._turn, self._notes_lock = threading.Lock(), threading.Lock()
        self._was_forked_while_busy |= bool(self._callers)
        self._callers = set()

    def names(self, op: str) -> bool:
        patterns = [pattern for pattern in self._session.ops if pattern != "all"]
        return any(matches(pattern, name) for pattern in patterns for name in (op, base_name(op)))

    def tune(self, chooser: lookup.ConfigChooser[Any]) -> None:
        model, ops, caller = chooser.model, self._session.ops, threading.get_ident()
        if model and chooser.is_real and not self._has_seen_a_kernel:
            self._has_seen_a_kernel = True
            with contextlib.suppress(OSError):
                self._session.lookup_mark.touch()
        if model is None or (ops and "all" not in ops and not self.names(chooser.problem.op)):
            return
        # A caller comes again only from a signal handler.
        if not chooser.is_real or own_thread.is_tuner() or caller in self._callers:
            return
        if self._was_forked_while_busy:
            say_once("warning: a process that was forked in the middle of tuning tunes nothing itself")
            return
        self._callers.add(caller)
        try:
            if not self._has_met(model, chooser.problem):
                self._tune(chooser, model)
        finally:
            self._callers.discard(caller)

    def _tune(self, chooser: lookup.ConfigChooser[Any], model: DeviceModel) -> None:
        # Only now, since it loads Optuna, and most of a command's processes launch nothing.
        from foretune.autotune.drivers.program.call import ProgramCall

        problem, call = chooser.problem, ProgramCall(self._session, chooser, model)
        # With nothing locked, since that work may be waiting for a rank or a thread that has yet to tune.
        call.finish_queued_work()
        with self._turn:
            if self._has_met(model, problem):
                return
            call.tune()
            if chooser.spec.launches_kernels:  # They have remembered their untuned configs.
                forget_plans()
            with self._notes_lock:
                self._met.add((model, problem))
                if not chooser.spec.needs_evidence:
                    self._op_shapes[model, problem.kind].add(problem.shape)

    def _has_met(self, model: DeviceModel, problem: Problem) -> bool:
        """As in a workload, an op's near sizes share a winner. Otherwise generating text would tune at every token."""
        with self._notes_lock:
            return (model, problem) in self._met or bool(
                near_shape(problem.shape, self._op_shapes[model, problem.kind])
            )
