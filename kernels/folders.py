"""Where config files and caches live."""

import contextlib
import functools
import os
import uuid
from pathlib import Path
from typing import BinaryIO, Literal

import platformdirs

from foretune.kernels.errors import suggestion, warn_once

# Resolved, so that in a checkout it is the folder that git tracks and not the link to it.
SHIPPED = (Path(__file__).parent.parent / "tuned_configs").resolve()

IMPORTED = "imported"
"""Within a folder of configs, the one that `foretune import` writes. Searches read it, and lookup doesn't."""


class _NamedFolder:
    """A folder from the environment. A relative one stays where it was first found, wherever the program goes."""

    def __init__(self, text: str) -> None:
        # Unlike pathlib's, this expanduser doesn't raise where there is no home folder.
        self._text = os.path.expanduser(text)
        self._path = self._from_here()
        self._is_settled = os.path.isabs(self._text) or os.path.isdir(self._text)

    def path(self) -> Path:
        if not self._is_settled:
            if self._path.is_absolute() and os.path.isdir(self._path):
                self._is_settled = True
            elif os.path.isdir(self._text):  # The program has gone to the folder that the name was meant for.
                self._path, self._is_settled = self._from_here(), True
        return self._path

    def _from_here(self) -> Path:
        try:
            return Path(os.path.abspath(self._text))
        except OSError:  # The working folder is gone.
            return Path(self._text)


@functools.lru_cache(maxsize=1)
def _folders_for(named: str, data_home: str | None) -> tuple[list[_NamedFolder], Path]:
    """The named folders and the user's. `data_home` is an argument only so that a change to it is noticed."""
    return [_NamedFolder(part) for part in named.split(os.pathsep) if part], user_folder()


def _search() -> tuple[list[Path], Path]:
    named, users = _folders_for(os.environ.get("FORETUNE_CONFIG_DIR", ""), os.environ.get("XDG_DATA_HOME"))
    return [folder.path() for folder in named], users


def config_folders() -> list[Path]:
    """The folders that lookup searches, first match first."""
    named, users = _search()
    return list(dict.fromkeys([*named, users, SHIPPED]))


def own_folders() -> list[Path]:
    """The folders whose files are the user's doing, unlike those that came with an installed Foretune."""
    return [folder for folder in config_folders() if folder != SHIPPED or folder == output_folder()]


def output_folder() -> Path:
    """Where `tune` writes when it isn't told."""
    if named := _search()[0]:
        return named[0]
    in_checkout = (SHIPPED.parent / "pyproject.toml").is_file() and (SHIPPED.parent / "kernels").is_dir()
    return SHIPPED if in_checkout else user_folder()


def user_folder() -> Path:
    """The user's own config files."""
    return platformdirs.user_data_path("foretune", appauthor=False)


def cache_folder() -> Path:
    """Compiled code and tuning journals. It may be missing or read-only."""
    named = os.environ.get("FORETUNE_CACHE_DIR")
    return _named_cache(named).path() if named else platformdirs.user_cache_path("foretune", appauthor=False)


def make_folder(folder: Path) -> None:
    """Make a folder of the cache, and those above it. Whatever the umask, only their owner can write to them."""
    for part in (*reversed(folder.parents), folder):
        if not part.is_dir():
            part.mkdir(0o755, exist_ok=True)


def open_in_cache(path: Path, mode: Literal["ab", "xb"]) -> BinaryIO:
    """Open a file for writing, never through a link. Others may read a new one, as an image's users must."""
    make_folder(path.parent)
    return open(path, mode, opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NOFOLLOW", 0), 0o644))


def write_whole(path: Path, content: bytes) -> None:
    """Write a file that readers see whole or not at all."""
    draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        with open_in_cache(draft, "xb") as file:
            file.write(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def warn_of_lost_folders() -> None:
    """Warn, once each, of whatever `FORETUNE_CONFIG_DIR` names that is no folder to search."""
    for folder in _search()[0]:
        if os.path.isfile(folder):
            advice = "FORETUNE_CONFIG_DIR names the folders that hold such files"
            warn_once(f"{folder}: it is a file, and is ignored; {advice}")
        elif not (os.path.isdir(folder) and os.access(folder, os.X_OK)):
            cause, advice = "can't be entered" if os.path.isdir(folder) else "doesn't exist", ""
            with contextlib.suppress(OSError):
                advice = suggestion(folder.name, set(os.listdir(folder.parent)) - {folder.name})
            warn_once(f"FORETUNE_CONFIG_DIR names {folder}, which {cause}, so it gives no entries{advice}", folder)


_named_cache = functools.lru_cache(maxsize=1)(_NamedFolder)

# Relative names are placed now, since the program may change its folder before its first call.
_search()
_named_cache(os.environ.get("FORETUNE_CACHE_DIR", ""))
