"""What is slow to work out and can be worked out again: compiled kernels, and the self-checks' verdicts.

An entry that is missing, damaged or cannot be written only costs time.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("HFCLIENT_CACHE"):
        return Path(os.path.expanduser(chosen))
    bases = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
    # Without a home there is no cache: code must not be loaded from wherever the program was started.
    return Path(next(filter(os.path.isabs, bases), os.devnull), "hfclient")


@functools.cache
def source_digest(package: Path) -> str:
    """For keys, so that an entry never outlives the code that made it."""
    sources = [path.read_bytes() for path in sorted(package.rglob("*.py"))]
    if not sources:  # as in a frozen program, where two versions could not be told apart
        return os.urandom(_DIGEST_BYTES).hex()
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


def read(kind: str, key: object) -> bytes | None:
    """`key` counts by its `repr`."""
    path = _path(kind, key)
    try:
        with path.open("rb") as file:
            # Entries are run as code, so another user's are not trusted.
            if hasattr(os, "geteuid") and os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
                return None
            checksum, content = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return content if checksum == _checksum(path, content) else None


def write(kind: str, key: object, content: bytes) -> None:
    path = _path(kind, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # so that a reader never sees half
            draft = Path(scratch, path.name)
            draft.write_bytes(_checksum(path, content) + content)
            draft.chmod(0o644)
            draft.replace(path)


def _path(kind: str, key: object) -> Path:
    return folder() / kind / hashlib.sha256(repr(key).encode()).hexdigest()


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
