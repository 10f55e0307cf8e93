"""The file that `-o` names. It appears whole or not at all."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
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
        if not self._is_stdout and os.path.exists(name) and not os.access(name, os.W_OK):
            raise CommandError(f"{name} is read-only. Name another output.")
        is_stream = self._is_stdout or (os.path.exists(name) and not os.path.isfile(name))
        self.path = None if is_stream else Path(os.path.realpath(name))

    @property
    def partial_name(self) -> str:
        """Where the rows of a failed run go, if this file has a better run's."""
        stem, suffix = os.path.splitext(self.name)
        return f"{stem}.partial{suffix}"

    @property
    def paths(self) -> dict[str, str | Path | None]:
        """What may be written, for `check_distinct`."""
        return {"output": self.path, "partial output": self.path and self.partial_name}

    def choose_target(
        self, answered: int, failed: int, count: Callable[[Path], tuple[int, int] | None]
    ) -> "OutputFile":
        """A run with failed rows replaces only an output that has as many failures, and no more answers.

        `count` gives the file's answered and failed rows, or `None` if it is not an output.
        """
        if not failed or self.path is None or not self.path.exists():
            return self
        earlier = count(self.path)
        if earlier is None or earlier[0] > answered or (earlier[0] > 0 and earlier[1] < failed):
            return OutputFile(self.partial_name)
        return self

    def describe_written(self, target: "OutputFile") -> str:
        kept = "" if target is self else f" {self.name} is left as it was, since this run did worse."
        return f"Wrote {target.name}.{kept}"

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
                with self.replacing() as file:
                    file.writelines(data)

    @contextlib.contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        """A draft, which takes the file's place if the block ends well."""
        assert self.path is not None
        draft = self.path.with_name(f".hfclient-{os.urandom(6).hex()}.part")
        try:
            with naming(self.name):
                with draft.open("xb") as file:
                    with contextlib.suppress(FileNotFoundError):
                        shutil.copymode(self.path, draft)
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)


def check_distinct(**paths: str | Path | None) -> None:
    """No file that is read may be written, even through a link or a redirection."""
    roles: dict[object, str] = {}
    for role, path in paths.items():
        if path is not None:
            stat = os.stat(path) if os.path.exists(path) else None
            identity = (stat.st_dev, stat.st_ino) if stat else os.path.realpath(path)
            if (other := roles.setdefault(identity, role)) != role:
                raise CommandError(f"The {role} {path} is the {other} too. Name another file for it.")
