"""Where Triton keeps our compiled code.

Triton's own cache fails a compile if it can't be written, trusts damaged files and other users', and can't be moved,
because it records absolute paths. So inside `our_cache()` its files go through `_CacheManager`. Other compiles in the
process, on this thread or another, are left as they were.
"""

import contextlib
import contextvars
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foretune.kernels import triton_internals
from foretune.kernels.backends.trust import exposure, may_load, store
from foretune.kernels.folders import cache_folder

_ours = contextvars.ContextVar("foretune.compiling", default=False)


@contextlib.contextmanager
def our_cache() -> Iterator[None]:
    """Keep what Triton builds in this block, its C launchers included, in `compiled_folder()`."""
    settings = triton_internals.knobs.cache
    [manager] = triton_internals.attributes(settings, "manager_class")
    if manager is None:  # Otherwise it is ours already, or the user's remote cache.
        settings.manager_class = functools.partial(_manager, triton_internals.FileCacheManager)
    token = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(token)


def compiled_folder() -> Path:
    """Triton's cache folder if the user has chosen one, and otherwise a folder in ours."""
    folder = Path(triton_internals.knobs.cache.dir)
    # torch.compile sets TRITON_CACHE_DIR by itself, to a folder in its own cache. That is nobody's choice.
    inductor = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    by_torch = bool(inductor and folder.parent == Path(inductor, "triton"))
    chosen = (os.environ.get("TRITON_CACHE_DIR") or os.environ.get("TRITON_HOME")) and not by_torch
    return folder if chosen else cache_folder() / "triton"


def _manager(tritons: Any, key: str, **purpose: bool) -> Any:
    return _CacheManager(key) if _ours.get() and not any(purpose.values()) else tritons(key, **purpose)


class _CacheManager:
    """The files of one compile, behind the interface of Triton's `CacheManager`."""

    def __init__(self, key: str) -> None:
        self._key, self._folder = key, compiled_folder()
        self._cache = cache_folder() if self._folder.parent == cache_folder() else self._folder

    def get_file(self, filename: str) -> str | None:
        spare = [self._in_spare(filename)] if _spare_folder.cache_info().currsize else []
        places = (*spare, (self._folder / self._key / filename, self._cache))
        return next((str(path) for path, cache in places if may_load(path, cache) and os.access(path, os.R_OK)), None)

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        if store(path := self._folder / self._key / filename, content, self._cache):
            return str(path)
        path, spare = self._in_spare(filename)
        if store(path, content, spare):
            return str(path)
        raise OSError(f"can't write to {self._folder} or {spare}")

    def _in_spare(self, filename: str) -> tuple[Path, Path]:
        spare = Path(_spare_folder().name)
        return spare / self._key / filename, spare

    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            digests = json.loads(Path(self.get_file(f"{filename}.digests") or "").read_bytes())
            paths = {name: self.get_file(name) or "" for name in digests}
            return paths if _digests(paths) == digests else None
        except (OSError, ValueError, TypeError):
            return None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps(_digests(group)), f"{filename}.digests")


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    """Stands in for a cache that can't be written or trusted, until the process ends."""
    for parent in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"):
        with contextlib.suppress(OSError):
            if not exposure(Path(parent), Path(parent, "foretune")):
                return tempfile.TemporaryDirectory(prefix="foretune-", dir=parent, ignore_cleanup_errors=True)
    raise OSError("there is no folder for compiled code that is safe from other users; set FORETUNE_CACHE_DIR")


def _digests(paths: dict[str, str]) -> dict[str, str]:
    return {name: hashlib.sha256(Path(path).read_bytes()).hexdigest() for name, path in paths.items()}
