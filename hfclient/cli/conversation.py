"""The user's side of a conversation at a terminal: the line editor, and the commands."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator

from hfclient.cli.terminal import note, note_table
from hfclient.errors import install_hint
from hfclient.limits import abridge

_PROMPT = "> "
# One line, whose first word has a slash only at its start: /etc/hosts is not a command.
_COMMAND = re.compile(r"/[\w?-]*([ \t].*)?")
_HELP = [
    ("/clear", "Forget the conversation. The system message stays."),
    ("/exit", "Leave. So does Ctrl-D."),
    ("/help", "Show this. To send a message that looks like a command, put a space before it."),
    ("Ctrl-C", "Stop the answer, or clear the line. On an empty line, leave."),
]
_EDITOR_HELP = [("Alt-Enter", "Begin a new line. So does Esc and then Enter."), ("Up", "An earlier message.")]


def typed_messages(on_clear: Callable[[], None]) -> Iterator[str]:
    """What the user types, until they leave. Commands are run, and not yielded."""
    note("Type a message. /help lists the commands, and Ctrl-D ends the conversation.")
    editor = _editor() if sys.stdout.isatty() else None
    read = editor or _plain_reader()
    while True:
        try:
            text = read()
        except EOFError:
            if editor is None:
                note("")
            return
        if not _COMMAND.fullmatch(command := text.rstrip()):
            if text.strip():
                yield text.removeprefix(" ") if text.startswith(" /") else text
        elif command == "/exit":
            return
        elif command == "/clear":
            on_clear()
            note("The conversation is forgotten.")
        elif command == "/help":
            note_table(_HELP + _EDITOR_HELP if editor else _HELP)
        else:
            note(f"{abridge(command)} is not a command: see /help. To send it, put a space before it.")


def _plain_reader() -> Callable[[], str]:
    if not sys.stdout.isatty():
        return input
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` editing and history
    return functools.partial(input, _PROMPT)


def _editor() -> Callable[[], str] | None:
    """Reads a message of any number of lines. Its history is kept in memory."""
    try:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.filters import Condition
        from prompt_toolkit.key_binding import KeyBindings
        from prompt_toolkit.output import create_output
        from prompt_toolkit.output.vt100 import Vt100_Output
    except ImportError:
        note(f"Each pasted line is a message, without prompt_toolkit. {install_hint('chat')}")
        return None
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    has_text = Condition(lambda: bool(session.default_buffer.text))
    keys.add("c-c", filter=has_text)(lambda event: event.app.exit(result=""))
    output = create_output()
    # Only menus need the cursor's position, and a terminal that does not report it would delay each message.
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False
    session = PromptSession[str](
        [("ansicyan", _PROMPT)],
        key_bindings=keys,
        prompt_continuation="  ",
        enable_suspend=True,
        output=output,
    )
    return session.prompt
