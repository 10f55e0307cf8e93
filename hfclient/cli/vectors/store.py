"""The checkpoint of `hfclient embed`: an SQLite file of vectors, found by their text and their settings."""

import array
import contextlib
import os
import sqlite3
from collections.abc import Iterator

from hfclient import Embeddings
from hfclient.batch.fingerprint import digest
from hfclient.cli.errors import FAILED, UNAVAILABLE, CommandError

_APPLICATION_ID = int.from_bytes(b"hfcv")
_SCHEMA = f"""
    BEGIN EXCLUSIVE;
    PRAGMA application_id = {_APPLICATION_ID};
    CREATE TABLE IF NOT EXISTS runs (settings TEXT PRIMARY KEY, answered_by TEXT, size INTEGER);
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

    def add(self, texts: list[str], embeddings: Embeddings) -> None:
        pairs = zip(texts, embeddings.vectors, strict=True)
        rows = [(self._key(text), self._truncate, array.array("d", one).tobytes()) for text, one in pairs]
        with self._database:
            self._check_source(embeddings.meta.answered_by, len(embeddings.vectors[0]))
            self._database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)

    def _key(self, text: str) -> str:
        return digest([self._settings, text])

    def _check_source(self, answered_by: str, size: int) -> None:
        """Two backends may scale their vectors differently, even for the same model."""
        self._database.execute(
            "INSERT OR IGNORE INTO runs VALUES (?, ?, ?)", (self._settings, answered_by, size)
        )
        query = "SELECT answered_by, size FROM runs WHERE settings = ?"
        first, first_size = self._database.execute(query, (self._settings,)).fetchone()
        if (first, first_size) != (answered_by, size):
            afresh = f", or delete {self._name} to start afresh" if self._name else ""
            raise CommandError(
                f"The vectors so far are from {first}, with {first_size:,} dimensions, and the next from "
                f"{answered_by}, with {size:,}. One file must not mix them. "
                f"Run again with the first{afresh}.",
                UNAVAILABLE,
            )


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
