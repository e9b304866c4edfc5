"""The devices of a Ray cluster. Each has an actor that wraps a `LocalTuner`."""

import contextlib
import itertools
import logging
import math
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from foretune.autotune.arguments import import_modules
from foretune.autotune.drivers.listed.local import DeviceLostError, LocalTuner
from foretune.autotune.failures import Stopped, first_line
from foretune.autotune.session.task import TuningOutcome, TuningTask
from foretune.kernels.backends import parse_device
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.entry import Entry
from foretune.kernels.errors import ForetuneError, UsageError, quote, warn
from foretune.kernels.problem import Problem

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise UsageError("--ray needs the `ray` extra: pip install ray") from error

Result = TypeVar("Result")

_ATTEMPTS = 3
_START_LIMIT_S = 180.0
_POLL_S = 0.5
_GPU_NAMES = ("cuda", "gpu", "hip", "rocm")


@contextlib.contextmanager
def cluster_tuners(
    address: str, device: str | None, imports: Sequence[str]
) -> Iterator[tuple[list["RayTuner"], list[str]]]:
    """A tuner for each GPU in the cluster, or for each node's CPU, and a message for each node with none.

    Such a node's model is unknown, so it may end up with no file.
    """
    kind = (device or "all").strip().lower()
    if kind not in ("all", "cpu", *_GPU_NAMES):
        raise UsageError(f"with --ray, --device is cpu, cuda or all, not {quote(kind)}")
    _connect(address)
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        pool = stack.enter_context(ThreadPoolExecutor(64))
        tuners = [stack.enter_context(contextlib.closing(tuner)) for tuner in _tuners(kind, imports)]
        if not (started := list(itertools.compress(tuners, pool.map(_starts, tuners)))):
            raise ForetuneError("no device of the cluster could be used")
        used = {tuner.node["NodeID"] for tuner in started}
        unused = {each.node["NodeID"]: each.node["NodeManagerAddress"] for each in tuners}
        advice = "so its model may not be tuned; once it is usable, run again with --missing"
        yield started, [f"no device of Ray node {unused[node]} was used, {advice}" for node in unused.keys() - used]


def _connect(address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_worker_niceness", "0")  # At Ray's usual 15, any other process would hold up a timing.
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address not in ("local", "auto") and not (host and port.isdigit() and int(port) < 2**16):
        raise UsageError(f"malformed Ray address {quote(address)}; write local, auto or HOST:PORT")
    own = {"include_dashboard": False} if address == "local" else {}
    try:
        if host:  # Ray would go on trying a wrong address for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **own)
    except (OSError, ValueError, RuntimeError) as error:
        raise ForetuneError(f"can't reach Ray at {quote(address)}: {first_line(error)}") from error


def _tuners(kind: str, imports: Sequence[str]) -> list["RayTuner"]:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    gpus = [node for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))]
    if kind in _GPU_NAMES and not gpus:
        raise UsageError(f'device {quote(kind)} was asked for, but the cluster has no GPU; the CPU is "cpu"')
    if gpus and kind != "cpu":
        return [RayTuner(node, "cuda", _gpu_claim(node["Resources"]), imports) for node in gpus]
    # Claiming every core keeps Ray's other work off the node while we time on it.
    cores = [(node, node["Resources"].get("CPU", 0)) for node in nodes]
    return [RayTuner(node, "cpu", {"num_cpus": count}, imports) for node, count in cores if count]


def _gpu_claim(resources: dict[str, float]) -> dict[str, float]:
    """One GPU, and a core on which the host's time per call can be measured, as far as the node has one for each."""
    return {"num_gpus": 1, "num_cpus": min(1, math.floor(100 * resources.get("CPU", 0) / resources["GPU"]) / 100)}


def _starts(tuner: "RayTuner") -> bool:
    try:
        tuner.start()
    except DeviceLostError as error:
        warn(str(error))
        return False
    return True


class _Actor:
    def start(self, device: str, imports: Sequence[str], path: Sequence[str]) -> DeviceModel:
        sys.path += [folder for folder in path if folder not in sys.path]
        import_modules(imports)
        with contextlib.suppress(AttributeError, OSError):  # On a cluster that was already running, only root may.
            os.setpriority(os.PRIO_PROCESS, 0, 0)
        self._tuner = LocalTuner(parse_device(device), imports)
        return self._tuner.model

    def call(self, method: Callable[..., Any], argument: object) -> Any:
        return method(self._tuner, argument)


class RayTuner:
    """One device of one node. If its actor dies, another takes its place and does the problem again."""

    model: DeviceModel

    def __init__(self, node: Any, device: str, resources: dict[str, float], imports: Sequence[str]) -> None:
        self.node = node
        self._name = f"a {device} device of Ray node {node['NodeManagerAddress']}"
        self._options = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], False), **resources}
        files = [os.path.abspath(module) if module.endswith(".py") else module for module in imports]
        self._setup = device, files, [os.getcwd()]
        self._actor: Any = None
        self._closed = threading.Event()

    def start(self) -> None:
        self._actor = ray.remote(_Actor).options(**self._options).remote()
        try:
            model = self._wait(self._actor.start.remote(*self._setup), _START_LIMIT_S)
        except (ray.exceptions.RayError, TimeoutError) as error:
            self._end_actor()
            raise DeviceLostError(f"{self._name} can't be used: {_cause(error)}") from None
        if model != getattr(self, "model", model):
            raise DeviceLostError(f"{self._name} came back as another model, {model}")
        self.model = model

    def current(self, entries: Sequence[Entry]) -> set[Problem]:
        return self._call(LocalTuner.current, entries)

    def tune(self, task: TuningTask) -> TuningOutcome:
        return self._call(LocalTuner.tune, task)

    def finish(self, run: str) -> None:
        with contextlib.suppress(DeviceLostError):
            if self._actor is not None:
                self._call(LocalTuner.finish, run)

    def close(self) -> None:
        self._closed.set()
        self._end_actor()

    def _end_actor(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            ray.kill(actor)

    def _call(self, method: Callable[[LocalTuner, Any], Result], argument: object) -> Result:
        for _ in range(_ATTEMPTS):
            if self._closed.is_set():
                raise Stopped
            if self._actor is None:
                self.start()
            try:
                result: Result = self._wait(self._actor.call.remote(method, argument))
                return result
            except ray.exceptions.RayError as error:
                cause = _cause(error)
                self._end_actor()
        raise DeviceLostError(f"{self._name} was lost {_ATTEMPTS} times over: {cause}")

    def _wait(self, reference: Any, limit_s: float = float("inf")) -> Any:
        waited_s = 0.0
        while not ray.wait([reference], timeout=_POLL_S)[0] and not self._closed.is_set():
            waited_s += _POLL_S
            if waited_s > limit_s:
                raise TimeoutError(f"it wasn't free within {limit_s:g} s")
        if self._closed.is_set():
            raise Stopped
        return ray.get(reference)


def _cause(error: BaseException) -> str:
    return first_line(getattr(error, "cause", None) or error)
