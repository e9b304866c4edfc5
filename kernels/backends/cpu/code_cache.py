"""Object code on disk. Whatever goes wrong here costs a compile and nothing else."""

import hashlib
from pathlib import Path

from foretune.kernels.backends.trust import may_load, store
from foretune.kernels.folders import cache_folder

_DIGEST_SIZE = 32


def key_of(*parts: str) -> str:
    """The name of the code that `parts` (source, compiler, processor) determine."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40]


def read(key: str) -> bytes | None:
    """The code stored under `key`, unless it is missing or damaged, or others could have written it."""
    if not may_load(_path(key), cache_folder()):
        return None
    try:
        content = _path(key).read_bytes()
    except OSError:
        return None
    code = content[_DIGEST_SIZE:]
    return code if content[:_DIGEST_SIZE] == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    store(_path(key), _digest(key, code) + code, cache_folder())


def _path(key: str) -> Path:
    return cache_folder() / "cpu" / f"{key}.o"


def _digest(key: str, code: bytes) -> bytes:
    # With the key in it, another processor's code is refused even under this one's file name.
    return hashlib.sha256(key.encode() + code).digest()
