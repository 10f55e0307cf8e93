"""Notes and progress on standard error. Text from a model, a server or a file never controls the terminal."""

import contextlib
import io
import logging
import os
import re
import shutil
import sys
import time
import warnings
from collections.abc import Iterator, Sequence

from hfclient import Status

# C0 and C1 controls except tab and line feed, and the bidirectional overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_ERASE_LINE = "\r\x1b[K"
_DISABLE_BARS = "HF_HUB_DISABLE_PROGRESS_BARS"
_LOG_INTERVAL = 10.0


def escape_controls(text: str) -> str:
    """Uses JSON's escapes, so that escaped JSON still has the same value."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(text: str) -> str:
    return escape_controls(" ".join(text.split()))


def note(message: str) -> None:
    print(one_line(message), file=sys.stderr, flush=True)


def note_table(rows: Sequence[Sequence[str]]) -> None:
    """Indented, with its columns aligned."""
    cells = [[escape_controls(re.sub(r"\s", " ", cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip(), file=sys.stderr, flush=True)


def pluralize(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


class _NoteHandler(logging.Handler):
    """Prints each log record as one escaped line."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextlib.contextmanager
def configure_streams() -> Iterator[None]:
    """Make pipes UTF-8 whatever the locale, and print each warning as one escaped line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.showwarning = lambda message, *args, **kwargs: note(f"hfclient: warning: {message}")
        undo.callback(setattr, logging, "lastResort", logging.lastResort)
        logging.lastResort = _NoteHandler(logging.WARNING)
        if not sys.stderr.isatty() and _DISABLE_BARS not in os.environ:
            os.environ[_DISABLE_BARS] = "1"  # loading a local model would fill the log with progress bars
            undo.callback(os.environ.pop, _DISABLE_BARS, None)
        yield


class StatusLine:
    """Shows waits: a terminal gets one line that is redrawn, and a log gets a line every ten seconds."""

    def __init__(self, *, has_progress_bar: bool, quiet_period: float) -> None:
        """Waits that end within `quiet_period` are not logged, so that a quick error is the only line."""
        self._is_tty = sys.stderr.isatty()
        self._has_progress_bar = has_progress_bar
        self._started = time.monotonic()
        self._next_log = quiet_period
        self._drawn = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def on_status(self, status: Status) -> None:
        line = f"[{status.elapsed:.0f} s] {status.message}"
        if not self._has_progress_bar:
            self.draw(line)
        self.log(line, duration=status.delay)

    def log(self, line: str, *, duration: float = 0.0) -> None:
        """`duration` is how long the line will stay true."""
        if not self._is_tty and self.elapsed + duration >= self._next_log:
            self._next_log = self.elapsed + duration + _LOG_INTERVAL
            note(line)

    def draw(self, line: str) -> None:
        if self._is_tty:
            width = shutil.get_terminal_size().columns - 1  # a line that wraps cannot be redrawn
            print(_ERASE_LINE + one_line(line)[:width], end="", file=sys.stderr, flush=True)
            self._drawn = True

    def clear(self) -> None:
        if self._drawn:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
            self._drawn = False
