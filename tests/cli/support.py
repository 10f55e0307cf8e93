"""The command as a process of its own, on pipes or on a real terminal."""

import contextlib
import fcntl
import os
import pty
import select
import subprocess
import sys
import termios

from tests.support.parts import ROOT

COMMAND = [sys.executable, "-m", "hfclient"]
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}


def only_line(result, code):
    """The error of a run that failed as it should."""
    assert (result.exit_code, result.stderr.count("\n")) == (code, 1), result.output
    return result.stderr


@contextlib.contextmanager
def started(*arguments, **streams):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    with subprocess.Popen([*COMMAND, *map(str, arguments)], cwd=ROOT, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


class Terminal:
    """A pseudo-terminal that a command runs in, and all that it has shown."""

    def __init__(self, master, process):
        self._master = master
        self._process = process
        self.screen = b""

    def type(self, text):
        os.write(self._master, text.encode())

    def expect(self, text, times=1):
        while self.screen.count(text.encode()) < times:
            assert self._read(), self.screen

    def finish(self):
        while self._read():
            pass
        return self._process.wait(120)

    def _read(self):
        assert select.select([self._master], [], [], 120)[0], self.screen
        try:
            data = os.read(self._master, 65536)
        except OSError:  # how Linux says that the other end is closed
            data = b""
        self.screen += data
        return data


@contextlib.contextmanager
def terminal(*arguments):
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (24, 100))
    try:
        with started(
            *arguments,
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),  # so that a typed Ctrl-C is a signal
        ) as process:
            os.close(slave)
            yield Terminal(master, process)
    finally:
        os.close(master)
