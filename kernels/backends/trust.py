"""Whether compiled code on disk is safe to load. Whoever can change it, or a folder on the way to it, can run as us.

A checksum is no defence, since they can change that too.
"""

import os
import stat
import sys
from pathlib import Path

from foretune.kernels.errors import warn_once
from foretune.kernels.folders import write_whole


def may_load(path: Path, cache: Path) -> bool:
    """Whether `path`, which is in `cache`, exists and only this user or root can change it. Warns if others can."""
    try:
        cause = exposure(path, cache)
    except OSError:
        return False
    if cause:
        advice = "make it yours alone (chmod go-w), or name another cache"
        warn_once(f"{cause}, so the code there isn't loaded, and is compiled again; {advice}", ("exposed", cache))
    return not cause


def store(path: Path, content: bytes, cache: Path) -> bool:
    """Write a file of `cache`, unless that fails or it could never be loaded."""
    try:
        # First what is there, so that nothing is made at the far end of somebody's link.
        if not may_load(next(filter(os.path.lexists, path.parents), cache), cache):
            return False
        write_whole(path, content)
    except OSError:
        return False
    return may_load(path, cache)


def exposure(path: Path, cache: Path) -> str | None:
    """How another user could change `path`, or None. Raises `OSError` if it doesn't exist."""
    if sys.platform == "win32":
        return None
    # In a user namespace, root's files appear under another id.
    trusted = {os.geteuid(), 0, os.stat("/").st_uid}
    for part in (*reversed(path.absolute().parents), path):
        status, is_in_cache = part.lstat(), part.is_relative_to(cache)
        if status.st_uid not in trusted:
            return f"{part} belongs to another user"
        if stat.S_ISLNK(status.st_mode):
            part.stat()  # Raises for a loop of links.
            target = part.parent / part.readlink()
            if cause := exposure(target, target if is_in_cache else cache):
                return cause
        elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and (is_in_cache or not _guards_entries(part, status)):
            return f"other users can write to {part}"
    return None


def _guards_entries(folder: Path, status: os.stat_result) -> bool:
    """Whether others can't replace our entries in a folder above the cache, although its mode lets them write.

    So it is in a sticky one such as /tmp, and where the group is the user's alone, as many systems set it up.
    """
    import grp
    import pwd

    if status.st_mode & stat.S_ISVTX:
        return True
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    is_alone = user.pw_uid != 0 and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
    # With an access control list, the group's bits stand for everybody on it.
    has_list = sys.platform != "linux" or "system.posix_acl_access" in os.listxattr(folder)
    return is_alone and not has_list and not status.st_mode & stat.S_IWOTH
