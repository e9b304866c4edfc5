"""In each of the command's processes: tuning a problem when it is first looked up."""

import datetime
import functools
import sys
import threading
from collections import defaultdict
from typing import Any

import torch

from foretune.autotune.arguments import matches
from foretune.autotune.program.session import Session
from foretune.kernels.config import DeviceModel, Problem
from foretune.kernels.configs import lookup
from foretune.kernels.configs.shape_index import ShapeIndex
from foretune.kernels.ops.registry import base_name
from foretune.kernels.triton_kernels.choosing import LaunchChooser
from foretune.kernels.triton_kernels.patching import patch_triton

_COLLECTIVE_TIMEOUT = datetime.timedelta(days=1)


def start() -> None:
    """Tune from now on. It is called again after each import that may give it more to do."""
    if lookup.tuner is None:
        lookup.tuner = ProgramTuner(Session.from_variable())
        patch_triton()
        _let_collectives_wait()
    if "torch._dynamo" in sys.modules:
        # A traced launch has no values to tune on.
        torch.compiler.set_stance("force_eager")


def _let_collectives_wait() -> None:
    """While one rank tunes, the others may wait in a collective for longer than the program allows."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    # Every group is made here. If that changes, `foretune tune` still explains a timeout afterwards.
    if make_group := getattr(module, "_new_process_group_helper", None):

        @functools.wraps(make_group)
        def make_patient_group(*args: Any, **kwargs: Any) -> Any:
            if isinstance(timeout := kwargs.get("timeout"), datetime.timedelta):
                kwargs["timeout"] = max(timeout, _COLLECTIVE_TIMEOUT)
            return make_group(*args, **kwargs)

        vars(module)["_new_process_group_helper"] = make_patient_group


class ProgramTuner:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock, self._is_busy = threading.RLock(), False
        self._met: set[tuple[DeviceModel, Problem]] = set()
        self._op_shapes: dict[tuple[DeviceModel, str, str], ShapeIndex] = defaultdict(ShapeIndex)

    def names(self, op: str) -> bool:
        patterns = [pattern for pattern in self._session.ops if pattern != "all"]
        return any(matches(pattern, name) for pattern in patterns for name in (op, base_name(op)))

    def tune(self, chooser: lookup.ConfigChooser[Any]) -> None:
        model, ops = chooser.model, self._session.ops
        if model is None or (ops and "all" not in ops and not self.names(chooser.problem.op)):
            return
        if not chooser.is_real:
            return
        with self._lock:
            if self._is_busy:  # The call is the tuner's own.
                return
            self._is_busy = True
            try:
                self._tune(chooser, model)
            finally:
                self._is_busy = False

    def _tune(self, chooser: lookup.ConfigChooser[Any], model: DeviceModel) -> None:
        # Only now, since most of a command's processes launch nothing, and these load Optuna.
        from foretune.autotune.program.worker import tune_here
        from foretune.autotune.run.plan import near_shape

        problem = chooser.sized_problem if isinstance(chooser, LaunchChooser) else chooser.problem
        if (model, problem) in self._met:
            return
        if not isinstance(chooser, LaunchChooser):
            # As in a workload, near sizes share a winner. Otherwise generating text would tune at every token.
            shapes = self._op_shapes[model, problem.op, problem.dtype]
            if near_shape(problem.shape, shapes) is not None:
                return
            shapes.add(problem.shape)
        self._met.add((model, problem))
        tune_here(self._session, chooser, model)
