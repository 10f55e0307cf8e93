"""`hfclient chat` with no message, on a real terminal."""

import contextlib

import pytest

from hfclient.errors import install_hint
from tests.cli.support import terminal
from tests.cli.test_processes import unfinished
from tests.support.fake import chunk, document, streams

ENTER, ALT_ENTER, UP, CTRL_C, CTRL_D = "\r", "\x1b\r", "\x1b[A", "\x03", "\x04"
EDITOR_PROMPT = "\x1b[?2004h"  # it switches bracketed paste on, once the terminal is in raw mode


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Chat:
    """Types at each prompt, once it has come."""

    def __init__(self, screen, prompt):
        self.screen = screen
        self._prompt = prompt
        self._prompts = 0

    def type(self, *entries):
        for entry in entries:
            self._prompts += 1
            self.screen.expect(self._prompt, self._prompts)
            self.screen.type(entry)

    def leave(self, how):
        self.type(how)
        assert self.screen.finish() == 0
        return self.screen.screen.decode()


@pytest.fixture
def chat(at, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("HOME", str(tmp_path))

    @contextlib.contextmanager
    def start(*options, has_editor=True):
        if not has_editor:
            (tmp_path / "prompt_toolkit.py").write_text("raise ImportError")
            monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        with terminal("chat", *at, *options) as screen:
            yield Chat(screen, EDITOR_PROMPT if has_editor else "> ")

    return start


def sent(server):
    return [[message["content"] for message in post.body["messages"]] for post in server.posts]


def test_a_message_may_have_several_lines(chat, server, tmp_path):
    server.script(streams("Yes."))
    with chat() as user:
        user.type(pasted("/clear\rNé 高\r\n\rthe end") + ENTER, f"one{ALT_ENTER}two{ENTER}", UP + ENTER)
        user.leave(CTRL_D)
    assert [turns[-1] for turns in sent(server)] == ["/clear\nNé 高\n\nthe end", "one\ntwo", "one\ntwo"]
    assert not list(tmp_path.iterdir())  # no history file


@pytest.mark.parametrize("has_editor", [True, False])
def test_commands(chat, server, has_editor):
    server.script(streams("Yes."))
    lines = [
        "first",
        "/help",
        "",
        "/claer",
        "/tmp is full",
        " /tmp is full",
        "/clear ",
        "/etc/hosts is what?",
    ]
    with chat("--system", "Be brief.", has_editor=has_editor) as user:
        user.type(*(line + ENTER for line in lines))
        shown = user.leave("/exit" + ENTER)
    assert sent(server) == [
        ["Be brief.", "first"],
        ["Be brief.", "first", "Yes.", "/tmp is full"],
        ["Be brief.", "/etc/hosts is what?"],
    ]
    assert "Forget the conversation" in shown
    assert shown.count("is not a command") == 2
    assert ("Alt-Enter" in shown, install_hint("chat") in shown) == (has_editor, not has_editor)


def test_a_conversation_outlives_an_error_and_ctrl_c(chat, server):
    error = document({"error": "Too long"}, 400)
    server.script(streams("One."), error, unfinished(chunk("Endless")), streams("Two."))
    with chat() as user:
        user.type("first" + ENTER, "second" + ENTER, "unsent" + CTRL_C, "third" + ENTER)
        user.screen.expect("Endless")
        user.screen.type(CTRL_C)
        assert server.left.acquire(timeout=120)
        user.type("fourth" + ENTER)
        shown = user.leave(CTRL_D)
    assert "Too long" in shown
    assert [turns[-1] for turns in sent(server)] == ["first", "second", "third", "fourth"]
    assert sent(server)[-1] == ["first", "One.", "fourth"]


def test_ctrl_c_on_an_empty_line_leaves(chat):
    with chat() as user:
        user.type(CTRL_C)
        assert user.screen.finish() == 130


def test_the_effort_has_a_flag(hfclient, at, server):
    server.script(streams("Yes."))
    hfclient("chat", *at, "--reasoning-effort", "low", "Hi")
    assert server.posts[-1].body["reasoning_effort"] == "low"


def test_ctrl_c_ends_a_single_answer(chat, server):
    server.script(unfinished(chunk("Endless")))
    with chat("Hi") as user:
        user.screen.expect("Endless")
        user.screen.type(CTRL_C)
        assert user.screen.finish() == 130


def test_piped_input_is_one_message_and_never_a_command(hfclient, at, server):
    server.script(streams("Yes."))
    for text in ("/exit", "one\ntwo"):
        assert hfclient("chat", *at, stdin=f"{text}\n").stdout == "Yes.\n"
    assert sent(server) == [["/exit"], ["one\ntwo"]]
