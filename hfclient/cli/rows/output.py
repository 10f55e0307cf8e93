"""The file that `-o` names. It appears whole or not at all."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from hfclient.cli.errors import CommandError
from hfclient.cli.files import naming, temporary_file
from hfclient.cli.terminal import escape_controls


class OutputFile:
    """`path` is `None` for a pipe or a device, which cannot be replaced."""

    def __init__(self, name: str) -> None:
        self._is_stdout = name in ("-", "/dev/stdout")
        self.name = "standard output" if self._is_stdout else name
        if os.path.isdir(name) or name.endswith(("/", os.sep)) or not name:
            raise CommandError(f"-o {name} is a folder. Name a file, such as answers.jsonl.")
        if (suffix := Path(name).suffix.lower()) in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip"):
            raise CommandError(f"{suffix} files are not written. Name a .jsonl, .csv or .tsv file.")
        if not self._is_stdout and os.path.exists(name) and not os.access(name, os.W_OK):
            raise CommandError(f"{name} is read-only. Name another output.")
        is_stream = self._is_stdout or (os.path.exists(name) and not os.path.isfile(name))
        self.path = None if is_stream else Path(os.path.realpath(name))

    @property
    def partial_name(self) -> str:
        """Where the rows of a failed run go, if this file has a better run's."""
        stem, suffix = os.path.splitext(self.name)
        return f"{stem}.partial{suffix}"

    def scratch_file(self) -> IO[bytes]:
        """In the output's folder, so that one that cannot be written is found before anything is paid for."""
        try:
            return temporary_file(self.path)
        except OSError as error:
            raise CommandError(f"{self.name} cannot be written in its folder: {error.strerror}.") from None

    def write(self, lines: Iterable[str]) -> None:
        data = (line.encode(errors="backslashreplace") for line in lines)  # lone surrogates, as JSON escapes
        with naming("Standard output" if self._is_stdout else self.name):
            if self._is_stdout and sys.stdout.isatty():
                sys.stdout.writelines(map(escape_controls, lines))
            elif self._is_stdout:
                sys.stdout.buffer.writelines(data)
                sys.stdout.flush()
            elif self.path is None:
                with open(self.name, "wb") as device:
                    device.writelines(data)
            else:
                _replace_atomically(self.path, data)


def _replace_atomically(path: Path, data: Iterable[bytes]) -> None:
    draft = path.with_name(f".hfclient-{os.urandom(6).hex()}.part")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.writelines(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
