"""The user's cache. Code is loaded from it, so no other user may be able to write there."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

PRIVATE = stat.S_IRWXU
CLOCK_MARGIN = 2.0  # seconds, within which a file could change again and keep its times


def cache_root() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "jspec")


def cache_folder(name: str) -> Path:
    """Make a private folder in the cache, or raise an `OSError`."""
    root = cache_root()
    for folder in (root, root / name):
        folder.mkdir(PRIVATE, parents=True, exist_ok=True)
        _close(folder)
        if not is_trusted(folder):
            cause = "Another user owns it, or can write to it"
            raise PermissionError(errno.EACCES, cause, str(folder))
    return root / name


def is_trusted(path: Path) -> bool:
    """Return whether only this user and root can have written it."""
    if os.name == "nt":  # Its home folders are private, and it has no such modes.
        return True
    status = path.stat()
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (0, os.geteuid()) and not shared


def _close(folder: Path) -> None:
    """Shut others out of a folder of this user's, and delete the files that they could change."""
    status = folder.stat()
    if os.name == "nt" or status.st_uid != os.geteuid() or not status.st_mode & 0o077:
        return
    with suppress(OSError):  # A cache that is read-only still serves.
        folder.chmod(PRIVATE)
        for entry in folder.iterdir():
            if entry.is_file() and not is_trusted(entry):
                entry.unlink(missing_ok=True)
