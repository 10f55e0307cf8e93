"""`hfclient chat` and `hfclient generate`."""

import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import click

from hfclient import ChatCompletion, ChatStream, HFClientError, Image, TextGeneration, TextStream
from hfclient.batch.cells import dump_json
from hfclient.cli.answer_format import AnswerFormat
from hfclient.cli.connection import client_options, connect, fallback_options
from hfclient.cli.conversation import typed_messages
from hfclient.cli.errors import BAD_ANSWER, CommandError, format_error
from hfclient.cli.evidence import note_closed, note_confidence, show_quotes
from hfclient.cli.files import naming
from hfclient.cli.options import examples_option, generation_options
from hfclient.cli.rows.examples import Examples
from hfclient.cli.terminal import StatusLine, escape_controls, note
from hfclient.cli.text import decode

_MAX_PROMPT_SIZE = 64 << 20


@click.command()
@click.argument("message", nargs=-1)
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option(
    "--image", multiple=True, metavar="FILE", help="A picture to go with the message. May be repeated."
)
@examples_option
@generation_options
@client_options
@fallback_options
def chat(
    message: Sequence[str],
    system: str | None,
    image: Sequence[str],
    examples: str | None,
    answer_format: AnswerFormat,
    params: Any,
    settings: dict[str, Any],
) -> None:
    """Answer MESSAGE, and whatever is piped in. At a terminal with neither, hold a conversation.

    \b
      hfclient chat -m meta-llama/Llama-3.1-8B-Instruct "Name a colour."
      hfclient chat --base-url "$URL" --schema person.json <letter.txt | jq .name
    """
    example_file = Examples(examples, answer_format)
    params |= example_file.params
    pictures = [Image(path) for path in image]
    instructions = [{"role": "system", "content": system}] if system else []
    history: list[dict[str, Any]] = []
    if is_conversation := not message and _stdin_is_tty():
        turns: Iterable[str] = typed_messages(on_clear=history.clear)
    else:
        turns = [_read_prompt(message, may_be_empty=bool(pictures))]
    answered = False
    with example_file.naming_rows(), connect(settings) as (client, status):
        for turn in turns:
            content: object = turn
            if pictures and not answered:
                content = [*pictures, turn] if turn else pictures
            asked = {"role": "user", "content": content}
            messages = [*instructions, *history, asked]
            try:
                result = _print_answer(client.chat_stream(messages, **params), answer_format, status)
            except KeyboardInterrupt:
                if not is_conversation:
                    raise
                note("")  # end the line on which the terminal echoed ^C
                note("Stopped. That message and its answer are left out of the conversation.")
            except (HFClientError, CommandError) as error:
                if not answered:
                    raise
                # One failed turn must not lose the conversation so far.
                note(f"hfclient: {error if isinstance(error, CommandError) else format_error(error)}")
            else:
                _show_evidence(result, turn, answer_format, params)
                history += [asked, {"role": "assistant", "content": result.text}]
                answered = True


@click.command()
@click.argument("prompt", nargs=-1)
@generation_options
@client_options
@fallback_options
def generate(
    prompt: Sequence[str], answer_format: AnswerFormat, params: Any, settings: dict[str, Any]
) -> None:
    """Continue PROMPT, and whatever is piped in, with no chat template.

    \b
      hfclient generate --base-url "$URL" --max-tokens 40 "Once upon a time"
    """
    text = _read_prompt(prompt)
    with connect(settings) as (client, status):
        result = _print_answer(client.text_generation_stream(text, **params), answer_format, status)
    _show_evidence(result, text, answer_format, params)


def _stdin_is_tty() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _read_prompt(words: Sequence[str], *, may_be_empty: bool = False) -> str:
    """The words, and then what is piped in. A lone `-` is standard input, even at a terminal."""
    dash = " ".join(words) == "-"
    argument = "" if dash else " ".join(words)
    piped = _read_stdin() if sys.stdin is not None and (dash or not _stdin_is_tty()) else ""
    prompt = "\n\n".join(part for part in (argument, piped) if part.strip())
    if not (prompt or may_be_empty):
        raise click.UsageError("There is no prompt. Pass one as an argument, or on standard input.")
    return prompt


def _read_stdin() -> str:
    # A pipe that the parent process left open would otherwise look like a slow model.
    reminder = threading.Timer(3.0, note, ["Reading standard input. To skip it, add </dev/null."])
    if not _stdin_is_tty():
        reminder.start()
    try:
        data = sys.stdin.buffer.read(_MAX_PROMPT_SIZE + 1)
    except OSError:  # nohup leaves it open for writing only
        return ""
    finally:
        reminder.cancel()
    if len(data) > _MAX_PROMPT_SIZE:
        raise CommandError(f"Standard input is over {_MAX_PROMPT_SIZE >> 20} MiB, too long for a prompt.")
    # `echo` and editors add a line end, which would change what a model continues.
    return decode(data, "Standard input").removesuffix("\n") if data else ""


@naming("Standard output")
def _print_answer(
    stream: ChatStream[Any] | TextStream[Any], answer_format: AnswerFormat, status: StatusLine
) -> ChatCompletion[Any] | TextGeneration[Any]:
    """Streams the answer and returns it. A pipe gets a constrained answer only once it is valid."""
    is_tty = sys.stdout.isatty()
    buffered = answer_format.response_format is not None and not is_tty
    started, line_end = False, ""
    try:
        with stream:
            for item in stream:
                delta = None if isinstance(item, str) or not item.choices else item.choices[0].delta
                if text := item if isinstance(item, str) else delta and delta.content:
                    started = True
                    status.clear()
                    shown = escape_controls(text.replace("\r", "")) if is_tty else text
                    if shown and not buffered:
                        print(shown, end="", flush=True)
                        line_end = "" if shown.endswith("\n") else "\n"
                elif delta and delta.reasoning and not started:
                    status.draw("Thinking...")
            result: ChatCompletion[Any] | TextGeneration[Any] = stream.final()
    except KeyboardInterrupt:
        line_end = ""  # whoever catches it ends the line
        raise
    finally:
        status.clear()
        print(end=line_end, flush=True)
    if isinstance(result, ChatCompletion) and result.message.refusal and not result.text:
        raise CommandError(f"The model refused: {result.message.refusal}", BAD_ANSWER)
    if buffered:
        is_json = answer_format.schema is not None
        print(escape_controls(dump_json(answer_format.to_json(result.parsed))) if is_json else result.text)
    if result.finish_reason == "length" and answer_format.response_format is None:
        note("The answer reached its token limit. For more, raise --max-tokens.")
    elif result.finish_reason == "content_filter":
        note("The server's content filter cut the answer short.")
    return result


@naming("Standard output")
def _show_evidence(
    result: ChatCompletion[Any] | TextGeneration[Any], source: str, answer_format: AnswerFormat, params: Any
) -> None:
    """A pipe gets the answer alone, so only a terminal is shown the source."""
    if answer_format.has_quotes and sys.stdout.isatty():
        show_quotes(source, result.evidence, answer_format.to_json(result.parsed))
    if params.get("confidence"):
        note_confidence(result.evidence)
    note_closed(result.meta.closed)
