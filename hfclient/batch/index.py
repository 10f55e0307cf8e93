"""Which stored answer belongs to which row, wherever the row now stands.

A row is known by its input's digest and its *occurrence*: how many rows before it have that digest. So equal
rows keep their own samples, and no answer is given to two rows. An answer is *loose* if its occurrence is
unknown or is no longer in the input. It goes to the first equal row that has no answer of its own.
"""

import errno
import threading
from collections.abc import Iterator
from typing import Any

from hfclient.batch.lines import disk_error

_SCHEMA = """
PRAGMA journal_mode = OFF;
BEGIN;
-- `rank` is the occurrence, and for a loose answer the index of the row that it was stored for.
CREATE TABLE answers (input, loose, rank, row, start, PRIMARY KEY (input, loose, rank)) WITHOUT ROWID;
CREATE TABLE stored_rows (row INTEGER PRIMARY KEY, input);
CREATE TABLE counts (input PRIMARY KEY, count) WITHOUT ROWID;
"""


class AnswerIndex:
    """The offsets of a checkpoint's records. SQLite moves them to a temporary file past about 2 MB."""

    def __init__(self) -> None:
        import sqlite3  # only a batch with a checkpoint needs it

        self._lock = threading.RLock()  # a finalizer may close the index at any time
        self._failure = sqlite3.OperationalError
        self._closed = False
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._database.executescript(_SCHEMA)

    def add(self, digest: str, occurrence: int | None, row: int, offset: int) -> None:
        """A later record for the same row replaces an earlier one."""
        loose, rank = (True, row) if occurrence is None else (False, occurrence)
        self._query("REPLACE INTO answers VALUES (?, ?, ?, ?, ?)", digest, loose, rank, row, offset)
        self._query("REPLACE INTO stored_rows VALUES (?, ?)", row, digest)

    def count(self, digest: str) -> int:
        """Count one more row of the input, and return its occurrence."""
        occurrence: int = self._query("SELECT count FROM counts WHERE input = ?", digest) or 0
        self._query("REPLACE INTO counts VALUES (?, ?)", digest, occurrence + 1)
        return occurrence

    def restart_count(self) -> None:
        self._query("DELETE FROM counts")

    def has(self, digest: str) -> bool:
        return bool(self._query("SELECT 1 FROM answers WHERE input = ? LIMIT 1", digest))

    def has_other_at(self, row: int, digest: str) -> bool:
        return bool(self._query("SELECT 1 FROM stored_rows WHERE row = ? AND input != ?", row, digest))

    def pin(self, digest: str, occurrence: int, row: int) -> None:
        """Reserve a loose answer for the row that still stands where it was stored."""
        update = "UPDATE OR IGNORE answers SET loose = 0, rank = ? WHERE input = ? AND loose = 1 AND rank = ?"
        self._query(update, occurrence, digest, row)

    def loosen_uncounted(self) -> None:
        """Once the whole input is counted, free the answers of the equal rows that it has lost."""
        self._query(
            "UPDATE OR IGNORE answers SET loose = 1, rank = row "
            "WHERE loose = 0 AND rank >= (SELECT count FROM counts WHERE counts.input = answers.input)"
        )

    def take(self, digest: str, occurrence: int) -> Iterator[int]:
        """The offset of the row's own answer, and then those of loose ones, each of which comes only once."""
        select = "SELECT start FROM answers WHERE input = ? AND loose = ? AND rank = ?"
        first_loose = "SELECT min(rank) FROM answers WHERE input = ? AND loose = 1"
        if (offset := self._query(select, digest, False, occurrence)) is not None:
            yield offset
        while (rank := self._query(first_loose, digest)) is not None:
            offset = self._query(select, digest, True, rank)
            self._query("DELETE FROM answers WHERE input = ? AND loose = 1 AND rank = ?", digest, rank)
            yield offset

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._database.close()

    def _query(self, statement: str, *values: object) -> Any:
        """The first value of the first row, if there is one."""
        with self._lock:
            if self._closed:
                raise ValueError("The checkpoint is closed.")
            try:
                found = self._database.execute(statement, values).fetchone()
            except self._failure as error:
                what = "The checkpoint's index, a temporary file in $TMPDIR or /var/tmp,"
                raise disk_error(what, OSError(errno.EIO, str(error))) from error
        return found[0] if found else None
