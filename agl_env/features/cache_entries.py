"""Files in the cache directory, which hold features and other derived arrays.

Entries are written atomically, so an interrupted process keeps what it finished. If the cache
directory is read-only, its entries are still used, and new ones last until the process exits.
"""

import errno
import logging
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from agl_env import store
from agl_env.errors import AGLError

READ_ONLY_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)

log = logging.getLogger("agl")
_overlays: dict[Path, TemporaryDirectory] = {}  # read-only cache directory -> its new entries


def read_cache_entry(name: str | Path) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
    """Return the arrays and metadata of an entry, or None if it is missing or damaged.

    Args:
        name: The entry's path relative to the cache directory.
    """
    root = store.get_cache_directory()
    for directory in (Path(_overlays[root].name), root) if root in _overlays else (root,):
        with suppress(FileNotFoundError, PermissionError, AGLError):
            return store.read_arrays(directory / name)
    return None


def write_cache_entry(name: str | Path, arrays: dict[str, np.ndarray], **metadata: Any) -> None:
    """Store an entry under `name`, a path relative to the cache directory."""
    root = store.get_cache_directory()
    if root not in _overlays:
        try:
            return store.write_arrays(root / name, arrays, **metadata)
        except OSError as error:
            if error.errno not in READ_ONLY_ERRNOS:
                raise
        log.warning("the cache %s is read-only; set AGL_CACHE to keep new features", root)
        _overlays.setdefault(root, TemporaryDirectory(prefix="agl-cache-"))
    store.write_arrays(Path(_overlays[root].name) / name, arrays, **metadata)


@contextmanager
def acquire_cache_lock(name: str | Path, blocking: bool = True) -> Generator[bool]:
    """Hold a lock across processes. It only prevents duplicate work, so a read-only cache has none.

    Args:
        name: The lock file's path relative to the cache directory.
        blocking: Wait for the lock.

    Yields:
        False if `blocking` is False and another process holds the lock, else True.
    """
    path, is_available = store.get_cache_directory() / name, True
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path).acquire(blocking=blocking))
        except OSError as error:
            is_available = not isinstance(error, Timeout)
        yield is_available
