"""Hashing the contents of a checkpoint's files. A file is read again only once it has changed."""

import hashlib
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from jspec.checkpoints.writing import write_whole
from jspec.errors import JspecError
from pallas_kernels.user_cache import CLOCK_MARGIN, cache_folder

FORMAT_VERSION = 1
THREADS = 8
SMALL_BYTES = 2**24  # Such a file is hashed in a few milliseconds.


def digest_of(paths: Iterable[Path]) -> str:
    """The digest is the same for a copy of the files, wherever and whenever it was made."""
    with ThreadPoolExecutor(THREADS) as pool:
        digests = sorted(pool.map(_file_digest, set(paths)))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def _file_digest(path: Path) -> bytes:
    try:
        status = path.stat()
        if status.st_size < SMALL_BYTES or time.time() - status.st_ctime < CLOCK_MARGIN:
            return _hashed(path)
        version = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        stamp = repr((FORMAT_VERSION, version)).encode()
        name = hashlib.sha256(bytes(path.resolve())).hexdigest()
        with suppress(OSError):
            kept = (cache_folder("digests") / name).read_bytes()
            if kept[:-32] == stamp:
                return kept[-32:]
        digest = _hashed(path)
    except OSError as error:
        raise JspecError(f"Could not read {path}: {error.strerror}.") from error
    with suppress(OSError):  # Without the cache, it only takes longer.
        write_whole(cache_folder("digests") / name, stamp + digest)
    return digest


def _hashed(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
