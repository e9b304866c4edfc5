"""Having a device to ourselves, and all of it."""

import contextlib
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import filelock
import torch

from foretune.autotune.failures import Stopped, first_line
from foretune.autotune.session.report import say_once
from foretune.kernels.backends.cpu.host import physical_cores
from foretune.kernels.config import DeviceModel

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_THREAD_LIMIT")
_LOCK_POLL_S = 0.2
# Not TMPDIR, which schedulers such as Slurm set anew for each job.
_LOCK_FOLDER = tempfile.gettempdir() if sys.platform == "win32" else "/tmp"


@contextlib.contextmanager
def device_to_ourselves(device: torch.device, should_stop: Callable[[], bool]) -> Iterator[None]:
    """Hold a lock that every tuner on this machine shares, and that the system frees if we die."""
    lock = filelock.FileLock(lock_path(device), mode=0o666)
    with contextlib.ExitStack() as stack:
        try:
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except filelock.Timeout:
                say_once(f"waiting for another tuner that is using {device}")
                stack.enter_context(waiting_for(lock, should_stop))
        except (OSError, NotImplementedError) as error:
            say_once(f"warning: can't lock {device} ({first_line(error)}); run no other tuner on it meanwhile")
        yield


def waiting_for(lock: filelock.BaseFileLock, should_stop: Callable[[], bool]) -> AbstractContextManager[object]:
    """Take `lock` for a `with` block, or raise `Stopped` once there is no more reason to wait."""
    try:
        return lock.acquire(poll_interval=_LOCK_POLL_S, cancel_check=should_stop)
    except filelock.Timeout:
        raise Stopped from None


def lock_path(device: torch.device) -> Path:
    """The device's lock. A GPU goes by its UUID, as its index depends on which GPUs a process may see."""
    name = device.type
    if device.type == "cuda":
        name = f"gpu-{getattr(torch.cuda.get_device_properties(device), 'uuid', device.index)}"
    path = Path(_LOCK_FOLDER, f"foretune-{re.sub(r'[^A-Za-z0-9-]', '', name)}.lock")
    # Locking changes a file's mode, and may empty it. Every tuner passes over the same things that are no lock.
    with contextlib.suppress(OSError):
        while not stat.S_ISREG((found := path.lstat()).st_mode) or found.st_size or found.st_nlink > 1:
            path = path.with_stem(f"{path.stem}_")
    return path


def missing_threads(model: DeviceModel) -> str:
    """A warning, if timings in this process have fewer threads than calls on its CPU usually have."""
    if model.backend != "cpu":
        return ""
    # Here, since tuning a GPU must not load the CPU's compiler.
    from foretune.kernels.backends.cpu.runtime import threads_available

    threads = threads_available()
    limits = [f"{name}={os.environ[name]}" for name in _THREAD_LIMITS if os.environ.get(name)]
    # Left alone, torch starts a thread for each physical core, which is no handicap.
    if threads >= (model.units if limits else physical_cores()):
        return ""
    return (
        f"the timings have only {threads} thread{'s' * (threads > 1)} ({', '.join(limits) or 'all that torch has'}), "
        f"but the file is for {model.units} cores; unless programs run under the same limit, tune again without it"
    )
