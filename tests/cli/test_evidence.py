"""`--choice`, quotes, `--confidence` and `--on-limit`."""

import csv
import json
import re
from pathlib import Path

import pytest

from tests.cli.support import only_line, terminal
from tests.support.fake import says, streams

BILL = json.dumps(
    {
        "type": "object",
        "properties": {
            "vendor": {"type": "string", "x-quoted": True},
            "issued": {"type": "string", "format": "date", "x-quoted": True},
            "total": {"type": "number", "x-quoted": True},
        },
        "required": ["vendor", "issued", "total"],
    }
)
SOURCE = "Acme Ltd billed us 1,542.24 on 4 March 2025."
PASSAGES = '{"vendor": "Acme Ltd", "issued": "4 March 2025", "total": "1,542.24"}'
VALUES = {"vendor": "Acme Ltd", "issued": "2025-03-04", "total": 1542.24}
LOCAL = ["--local", "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "--temperature", 0]
STORY = (
    '{"type": "object", "properties": {"story": {"type": "string", "minLength": 1}}, "required": ["story"]}'
)


def rows():
    return [json.loads(line) for line in Path("out.jsonl").read_text("utf-8").splitlines()]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--choice", "red, dark", "--choice", "blue"], ["red, dark", "blue"]),
        (["--choice", "red, blue"], ["red", "blue"]),
    ],
)
def test_chat_shows_the_options_and_takes_only_those(hfclient, at, server, flags, options):
    server.script(streams(options[0]), streams("green"))
    assert hfclient("chat", *at, *flags, "Hi").stdout == f"{options[0]}\n"
    assert all(option in json.dumps(server.posts[0].body["messages"]) for option in options)
    assert str(options) in only_line(hfclient("chat", *at, *flags, "Hi"), 5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--choice", "yes", "no"], "only one option"),
        (["--choice", "yes,"], "an empty option"),
        (["--choice", "a,b", "--regex", "a"], "Pass --regex or --choice, and not both"),
        (["--schema", BILL, "--locale", "klingon"], "klingon"),
        (["--schema", STORY, "--on-limit", "close"], "--local"),
    ],
)
def test_wrong_flags_are_refused(hfclient, at, server, flags, message):
    assert message in only_line(hfclient("chat", *at, *flags, "Hi"), 2)
    assert server.posts == []


def test_a_pipe_gets_the_converted_values_alone(hfclient, at, server):
    server.script(streams(PASSAGES))
    result = hfclient("chat", *at, "--schema", BILL, SOURCE)
    assert (json.loads(result.stdout), result.stderr) == (VALUES, "")


def test_two_readings_need_a_locale(hfclient, at, server):
    server.script(streams(PASSAGES.replace("4 March 2025", "04/03/2025")))
    command = ["chat", *at, "--schema", BILL, SOURCE.replace("4 March 2025", "04/03/2025")]
    assert "--locale" in only_line(hfclient(*command), 5)
    assert json.loads(hfclient(*command, "--locale", "en_GB").stdout) == VALUES


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_is_shown_the_marked_source(at, server, monkeypatch, no_colour):
    monkeypatch.setenv("NO_COLOR", no_colour)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    server.script(streams(PASSAGES))
    with terminal("chat", *at, "--schema", BILL, SOURCE) as screen:
        assert screen.finish() == 0
    shown, colours = re.subn(r"\x1b\[[\d;]+m", "", screen.screen.decode())
    assert bool(colours) is not bool(no_colour)
    assert shown.splitlines() == [
        PASSAGES,
        "",
        SOURCE,
        "^^^^^^^^ vendor    ^^^^^^^^ total = 1542.24",
        "                               ^^^^^^^^^^^^ issued = 2025-03-04",
    ]


def test_confidence_that_a_server_does_not_give_is_said_to_be_unknown(hfclient, at, server):
    server.script(streams("a"))
    result = hfclient("chat", *at, "--choice", "a,b", "--confidence", "Hi")
    assert result.stdout == "a\n"
    assert "The confidence is unknown" in only_line(result, 0)


def test_a_batch_writes_values_and_their_spans_when_resumed_too(hfclient, at, server):
    server.script(says(PASSAGES))
    command = ["batch", "-", *at, "--schema", BILL, "--checkpoint", "kept", "--input-format", "text"]
    for output in ("out.jsonl", "out.csv"):
        assert hfclient(*command, "-o", output, stdin=SOURCE).exit_code == 0
    (row,) = rows()
    assert (row["text"], row["parsed"], len(server.posts)) == (PASSAGES, VALUES, 1)
    assert row["evidence"]["/total"] == {"span": [19, 27], "confidence": None, "options": None}
    (cells,) = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert list(cells) == ["prompt", *VALUES, "text", "error", "evidence"]
    assert (cells["issued"], cells["total"]) == ("2025-03-04", "1542.24")
    assert json.loads(cells["evidence"]) == row["evidence"]


def test_many_rows_with_nothing_to_quote_do_not_stop_a_batch(hfclient, at, server):
    server.script(says(PASSAGES))
    text = "No date here.\n" * 12 + SOURCE
    assert hfclient("batch", "-", "-o", "out.jsonl", *at, "--schema", BILL, stdin=text).exit_code == 1
    assert [row["parsed"] for row in rows()] == [None] * 12 + [VALUES]


@pytest.mark.usefixtures("reuse_smol")
@pytest.mark.parametrize("command", ["chat", "generate"])
def test_a_local_models_confidence_goes_to_standard_error(hfclient, command):
    result = hfclient(command, *LOCAL, "--choice", "Paris,Rome", "--confidence", "The capital of France is")
    assert result.stdout in ("Paris\n", "Rome\n")
    assert re.search(
        r"Confidence:\n  answer  \d\.\d\d  \(among the options: \w+ \S+, \w+ \S+\)", result.stderr
    )


@pytest.mark.usefixtures("reuse_smol")
def test_a_closed_answer_is_marked(hfclient):
    options = [*LOCAL, "--schema", STORY, "--max-tokens", 8, "--on-limit", "close"]
    result = hfclient("chat", *options, "Tell a long story.")
    assert json.loads(result.stdout)["story"]
    assert "Closed at a loop or the token limit: story." in only_line(result, 0)
    result = hfclient("batch", "-", "-o", "out.jsonl", *options, "--confidence", stdin="Tell a long story.")
    assert '1 of the answers had a loop or reached their token limit (see "closed").' in result.stderr
    (row,) = rows()
    assert (row["closed"], row["error"], list(row["evidence"])) == (["/story"], None, ["/story"])
