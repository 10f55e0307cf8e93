"""What only a real process shows: terminals, signals, pipes and imports."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from tests.cli.support import started, terminal
from tests.support.fake import ASLEEP, DONE, HOLD, chunk, events, streams


def test_help_loads_nothing_heavy():
    code = """
import sys
from hfclient.cli import main
for name in ([], *([name] for name in main.list_commands(None))):
    assert main([*name, "--help"], standalone_mode=False) == 0
heavy = {"torch", "transformers", "starlette", "uvicorn", "ray", "jsonschema", "charset_normalizer"}
heavy |= {"pyarrow", "openpyxl"}
heavy &= set(sys.modules)
assert not heavy, heavy
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("--base-url URL") >= 6


def unfinished(*chunks):
    """Python handles a signal that comes just as a read begins only when that read ends, so pings end it."""
    return events(*chunks, *[0.05, b": ping\n\n"] * 2400, HOLD)


def test_a_terminal_shows_the_wait_and_then_the_answer_as_it_comes(at, server):
    server.script(ASLEEP, unfinished(chunk(reasoning="Hm"), chunk('{"name": "An')))
    with terminal("chat", *at, "--schema", '{"type": "object"}', "Hi") as screen:
        screen.expect("The model is not ready")
        screen.expect('Thinking...\r\x1b[K{"name": "An')
        screen.type("\x03")
        assert screen.finish() == 130
    assert screen.screen.endswith(b"An^C\r\n")


def test_a_model_cannot_drive_the_terminal(at, server):
    server.script(streams("a\x1b", "]0;title\x07", "\x9b2J\x08\r\u202e", "\tb\r\nc"))
    with terminal("chat", *at, "Hi") as screen:
        assert screen.finish() == 0
    assert screen.screen == b"a\\u001b]0;title\\u0007\\u009b2J\\u0008\\u202e\tb\r\nc\r\n"


def test_ctrl_c_is_quiet_on_pipes(at, server):
    server.script(unfinished(chunk("né😀")))
    with started("chat", *at, "Hi", env=os.environ | {"PYTHONIOENCODING": "ascii"}) as process:
        assert process.stdout.read(7).decode() == "né😀"
        process.send_signal(signal.SIGINT)
        assert (process.wait(120), process.stderr.read()) == (130, b"")


def test_a_closed_pipe_is_quiet(at, server):
    closed = threading.Event()
    server.script(lambda seen: closed.wait(120) and events(chunk("a"), chunk(reason="stop"), DONE))
    with started("chat", *at, "Hi") as process:
        process.stdout.close()
        closed.set()
        assert (process.wait(120), process.stderr.read()) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's /dev/full")
def test_a_full_disk_is_one_line(at, server):
    server.script(streams("1"))
    with open("/dev/full", "w") as full, started("chat", *at, "--regex", "1", "Hi", stdout=full) as process:
        assert process.wait(120) == 1
        assert process.stderr.read() == b"hfclient: Standard output: No space left on device.\n"


def test_ctrl_c_is_quiet_between_making_a_coroutine_and_starting_it(at):
    code = """
import hfclient.cli, hfclient.client.streams
run_sync = hfclient.client.streams.run_sync
def interrupted(coroutine):
    hfclient.client.streams.run_sync = run_sync
    raise KeyboardInterrupt
hfclient.client.streams.run_sync = interrupted
hfclient.cli.main()
"""
    done = subprocess.run([sys.executable, "-c", code, "chat", *at, "Hi"], input=b"", capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")
