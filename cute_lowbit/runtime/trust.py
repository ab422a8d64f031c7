"""Whether another user could change a file. A compiled kernel runs with all the rights of its process."""

import grp
import os
import pwd
import stat
from pathlib import Path


def exposure(path: Path) -> str | None:
    """How another user can write to it, or replace it through a folder above. It need not exist yet."""
    path = path.resolve()
    for place in (path, *path.parents):
        try:
            status = place.stat()
        except OSError:
            continue
        if status.st_uid not in (0, os.geteuid()):
            return f"{place} belongs to another user, who can write to it (chown it, or use a copy)"
        by_group = status.st_mode & stat.S_IWGRP and not _is_our_own_group(status.st_gid)
        # In a sticky folder such as /tmp, others can add entries but not replace ours.
        is_guarded = place != path and status.st_mode & stat.S_ISVTX
        if (by_group or status.st_mode & stat.S_IWOTH) and not is_guarded:
            return f"other users can write to {place} (run chmod go-w on it)"
    return None


def _is_our_own_group(gid: int) -> bool:
    """Many systems give each user a group of their own, and a umask that lets it write."""
    try:
        group, user = grp.getgrgid(gid), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def make_folder(folder: Path, mode: int) -> None:
    """With its parents, none of them more open than `mode` whatever the umask."""
    for place in (*reversed(folder.parents), folder):
        if not place.is_dir():
            place.mkdir(mode, exist_ok=True)
