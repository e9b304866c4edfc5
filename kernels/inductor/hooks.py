"""Taking Inductor's choices over once the program imports it, and keeping torch's caches true to the config files."""

import contextlib
import functools
import hashlib
from pathlib import Path

import torch

from foretune.kernels.compiler_internals import before_inductor_compiles, when_inductor_is_imported
from foretune.kernels.configs import lookup
from foretune.kernels.errors import NotTunedError, warn_once
from foretune.kernels.folders import config_folders
from foretune.kernels.inductor import spec  # noqa: F401  It makes Inductor's entries known to `check` and `show`.
from foretune.kernels.modes import current_mode

is_patched = False
"""Whether Inductor's choices come from the files. Mode `torch` leaves them to Inductor all the same."""


@functools.cache
def install() -> None:
    """It costs a program that never compiles nothing."""
    when_inductor_is_imported(_hook)


def refuse_timing(kernel: str, by: str = "Inductor") -> None:
    """Called when `by` is about to time `kernel`, on a path that no entry can take the place of."""
    _warn_or_raise(
        f"{by} times {kernel}, and no entry can stand in for that", by, "turn off the option that asks for it"
    )


def _warn_or_raise(cause: str, subject: str, way_out: str) -> None:
    if (mode := current_mode()) == "strict":
        raise NotTunedError(f"{cause}, and the mode is strict; {way_out}")
    if mode == "tuned":
        warn_once(f"{cause}; {way_out}", subject)


def _is_on() -> bool:
    return is_patched and current_mode() != "torch"


def _hook() -> None:
    try:
        from foretune.kernels.inductor import generated, internals, templates
    except ImportError as error:
        cause = f"the Inductor of torch {torch.__version__} is unknown to us ({error}), so it times as it likes"
        before_inductor_compiles(lambda: _warn_or_raise(cause, cause, "upgrade Foretune") if _is_on() else None)
    else:
        internals.hook_caches(_state_of_files)
        internals.hook_choices(_is_on, templates.select, generated.compile_kernel, refuse_timing)


def _state_of_files() -> str | None:
    """All that the choices in a graph depend on. None while tuning, when a cached graph would hide its problems."""
    if lookup.tuner:
        return None
    digest = hashlib.sha256(f"{current_mode()} {is_patched}".encode())
    for folder in config_folders():
        with contextlib.suppress(OSError):
            for path in sorted(folder.glob("*.json")):
                digest.update(_digest_of(path, path.stat().st_ctime_ns) if path.is_file() else b"")
    return digest.hexdigest()


@functools.lru_cache(maxsize=256)
def _digest_of(path: Path, stamp: int) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()
