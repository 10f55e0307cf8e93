"""The checkpoint's format, as in docs/batches.md. What one release writes, every later one reads."""

import json
import threading
from collections.abc import Iterator
from typing import Any, TypeGuard

from hfclient.batch.index import AnswerIndex
from hfclient.batch.lines import LineFile
from hfclient.errors import UsageError

Record = dict[str, Any]

VERSION = 1
_FORMAT = "hfclient-checkpoint"
_OPENING = f'{{"format":"{_FORMAT}"'.encode()
_MAX_HEADER_BYTES = 1024 * 1024
_MAX_ROWS = 2**32


class Checkpoint:
    """A checkpoint file: a header line, and then one record for each answer."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._file = LineFile(path)
        self.index = AnswerIndex()
        self.last_index = -1
        """The highest index that an earlier run stored."""
        try:
            self.header, self._start = self._read_header()
        except BaseException:
            self.close()
            raise

    def scan(self) -> None:
        """Find the stored answers. A damaged line is skipped, so that its row is asked again."""
        for offset, line in self._file.read_from(self._start) if self.header else ():
            record = _parse(line)
            if not line.endswith(b"\n"):
                self._file.repair_on_append(offset, whole=bool(record))
            index, digest, occurrence = map(record.get, ("index", "input", "occurrence"))
            if _is_position(index) and isinstance(digest, str) and digest.isascii():
                self.index.add(digest, occurrence if _is_position(occurrence) else None, index, offset)
                self.last_index = max(self.last_index, index)

    def take(self, digest: str, occurrence: int) -> Iterator[Record]:
        """The records of earlier runs that may answer this row, the best first."""
        for offset in self.index.take(digest, occurrence) if self.last_index >= 0 else ():
            yield _parse(self._file.read(offset))

    def add(self, fingerprint: Record, record: Record) -> None:
        """The header is written with the first answer, so any job may reuse a file that has none."""
        line = _line(record)
        with self._lock:
            header = self.header or {"format": _FORMAT, "version": VERSION, **fingerprint}
            self._file.append(line if self.header else _line(header) + line)
            self.header = header

    def close(self) -> None:
        self._file.close()
        self.index.close()

    def _read_header(self) -> tuple[Record | None, int]:
        line = self._file.read(0, _MAX_HEADER_BYTES)
        header = _parse(line)
        is_last = not line.endswith(b"\n") and len(line) < _MAX_HEADER_BYTES
        if is_last and not header and line[: len(_OPENING)] == _OPENING[: len(line)]:
            self._file.repair_on_append(0, whole=False)  # it is empty, or was cut in its first line
            return None, 0
        if header.get("format") != _FORMAT:
            raise UsageError(
                f"{self._path} is not an hfclient checkpoint, and was left as it is.", hint="Name a new file."
            )
        if header.get("version") != VERSION:
            raise UsageError(
                f"The checkpoint {self._path} has version {header.get('version')!r:.20}, and this release "
                f"reads version {VERSION}.",
                hint="Upgrade hfclient.",
            )
        if is_last:
            self._file.repair_on_append(0, whole=True)
        return header, len(line)


def _is_position(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < _MAX_ROWS


def _line(record: Record) -> bytes:
    # ASCII, so that no reader can take a character of an answer for the end of a line.
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def _parse(line: bytes) -> Record:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
