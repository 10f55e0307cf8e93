"""What only a real process shows: terminals, signals, pipes and imports."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from tests.cli.support import started, terminal
from tests.support.fake import ASLEEP, DONE, HOLD, chunk, document, events, streams


def test_help_loads_nothing_heavy():
    code = """
import sys
from hfclient.cli import main
for name in ([], *([name] for name in main.list_commands(None))):
    assert main([*name, "--help"], standalone_mode=False) == 0
heavy = {"torch", "transformers", "starlette", "uvicorn", "ray", "jsonschema"} & set(sys.modules)
assert not heavy, heavy
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("--base-url URL") >= 6


def let_the_next_read_begin():
    """Python leaves a signal that comes just as a socket's read begins unhandled until that read ends."""
    time.sleep(0.2)


def test_a_terminal_shows_the_wait_and_then_the_answer_as_it_comes(at, server):
    server.script(ASLEEP, events(chunk(reasoning="Hm"), chunk('{"name": "An'), HOLD))
    with terminal("chat", *at, "--schema", '{"type": "object"}', "Hi") as screen:
        screen.expect("The model is not ready")
        screen.expect('Thinking...\r\x1b[K{"name": "An')
        let_the_next_read_begin()
        screen.type("\x03")
        assert screen.finish() == 130
    assert screen.screen.endswith(b"An^C\r\n")
    assert server.left.acquire(timeout=10)


def test_a_model_cannot_drive_the_terminal(at, server):
    server.script(streams("a\x1b", "]0;title\x07", "\x9b2J\x08\r\u202e", "\tb\r\nc"))
    with terminal("chat", *at, "Hi") as screen:
        assert screen.finish() == 0
    assert screen.screen == b"a\\u001b]0;title\\u0007\\u009b2J\\u0008\\u202e\tb\r\nc\r\n"


def test_a_conversation_remembers_and_outlives_an_error(at, server):
    server.script(streams("One."), document({"error": "Too long"}, 400), streams("Two."))
    with terminal("chat", *at) as screen:
        for turn, line in enumerate(["first\n", "second\n", "third\n", "\x04"], 1):
            screen.expect("> ", times=turn)
            screen.type(line)
        assert screen.finish() == 0
    assert b"Too long" in screen.screen
    assert [message["content"] for message in server.posts[-1].body["messages"]] == ["first", "One.", "third"]


def test_ctrl_c_is_quiet_on_pipes(at, server):
    server.script(events(chunk("né😀"), HOLD))
    with started("chat", *at, "Hi", env=os.environ | {"PYTHONIOENCODING": "ascii"}) as process:
        assert process.stdout.read(7).decode() == "né😀"
        let_the_next_read_begin()
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (130, b"")


def test_a_closed_pipe_is_quiet(at, server):
    closed = threading.Event()
    server.script(lambda seen: closed.wait(30) and events(chunk("a"), chunk(reason="stop"), DONE))
    with started("chat", *at, "Hi") as process:
        process.stdout.close()
        closed.set()
        assert (process.wait(30), process.stderr.read()) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's /dev/full")
def test_a_full_disk_is_one_line(at, server):
    server.script(streams("1"))
    with open("/dev/full", "w") as full, started("chat", *at, "--regex", "1", "Hi", stdout=full) as process:
        assert (process.wait(30), process.stderr.read()) == (1, b"hfclient: No space left on device.\n")


def test_ctrl_c_is_quiet_between_making_a_coroutine_and_starting_it(at):
    code = """
import hfclient.cli, hfclient.client.streams
finish = hfclient.client.streams.finish
def interrupted(coroutine):
    hfclient.client.streams.finish = finish
    raise KeyboardInterrupt
hfclient.client.streams.finish = interrupted
hfclient.cli.main()
"""
    done = subprocess.run([sys.executable, "-c", code, "chat", *at, "Hi"], input=b"", capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")
