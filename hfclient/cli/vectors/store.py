"""The checkpoint of `hfclient embed`: an SQLite file of vectors, found by their text and their settings."""

import array
import contextlib
import math
import os
import sqlite3
from collections.abc import Iterator

from hfclient.batch.fingerprint import digest
from hfclient.cli.errors import FAILED, UNAVAILABLE, CommandError

_MAX_DRIFT = 0.05  # of a vector's length: more than other hardware or 16 bits change, less than a model
_APPLICATION_ID = int.from_bytes(b"hfcv")
_SCHEMA = f"""
    BEGIN EXCLUSIVE;
    PRAGMA application_id = {_APPLICATION_ID};
    CREATE TABLE IF NOT EXISTS probes
        (settings TEXT, truncate INTEGER, text TEXT, UNIQUE (settings, truncate));
    CREATE TABLE IF NOT EXISTS vectors (key TEXT PRIMARY KEY, truncate INTEGER, vector BLOB);
    COMMIT;
"""


class VectorStore:
    """Holds the vectors until the output is written, and for a rerun. Other settings find none of them."""

    def __init__(self, database: sqlite3.Connection, name: str, settings: object, truncate: bool) -> None:
        self._database, self._name = database, name
        self._settings, self._truncate = digest(settings), truncate

    def get(self, text: str) -> list[float] | None:
        """A text that may have lost its end counts only under `--truncate`."""
        query = "SELECT vector FROM vectors WHERE key = ? AND truncate <= ?"
        found = self._database.execute(query, (self._key(text), self._truncate)).fetchone()
        return None if found is None else array.array("d", found[0]).tolist()

    def add(self, texts: list[str], vectors: list[list[float]]) -> None:
        pairs = zip(texts, vectors, strict=True)
        rows = [(self._key(text), self._truncate, array.array("d", one).tobytes()) for text, one in pairs]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)
            probe = (self._settings, self._truncate, min(texts, key=len))
            self._database.execute("INSERT OR IGNORE INTO probes VALUES (?, ?, ?)", probe)

    def probes(self) -> list[str]:
        """Stored texts to embed again. No name shows that a server still has the same model."""
        query = "SELECT DISTINCT text FROM probes WHERE settings = ? AND truncate <= ?"
        return [text for (text,) in self._database.execute(query, (self._settings, self._truncate))]

    def check_probe(self, text: str, vector: list[float], answered_by: str) -> None:
        stored = self.get(text) or []
        if len(stored) != len(vector) or math.dist(stored, vector) > _MAX_DRIFT * math.hypot(*stored):
            afresh = f", or delete {self._name} to start afresh" if self._name else ""
            raise CommandError(
                f"{answered_by} gives another vector for a text that has one already. "
                f"One file must not mix two models' vectors. Run again with the first{afresh}.",
                UNAVAILABLE,
            )

    def _key(self, text: str) -> str:
        return digest([self._settings, text])


@contextlib.contextmanager
def open_store(path: str | None, settings: object, truncate: bool) -> Iterator[VectorStore]:
    """With no path, SQLite uses a temporary file. A file that ends up with no vector is removed."""
    is_unused = False
    try:
        with contextlib.closing(
            sqlite3.connect(os.path.abspath(path) if path else "", timeout=0)
        ) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")  # until the run ends
            (owner,) = database.execute("PRAGMA application_id").fetchone()
            if owner != _APPLICATION_ID and path and os.path.getsize(path):
                raise _not_ours(path)
            database.executescript(_SCHEMA)
            try:
                yield VectorStore(database, path or "", settings, truncate)
            finally:
                is_unused = not database.execute("SELECT 1 FROM vectors").fetchone()
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            raise _not_ours(path) from None
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise CommandError(
                f"Another run has the checkpoint {path}. Wait for it, or name another."
            ) from None
        name = f"The checkpoint {path}" if path else "A temporary file (TMPDIR)"
        raise CommandError(f"{name} cannot be used: {error}.", FAILED) from None
    finally:
        if path and is_unused:
            os.remove(path)


def _not_ours(path: str | None) -> CommandError:
    return CommandError(f"{path} is not a checkpoint of `hfclient embed`. Name another with --checkpoint.")
