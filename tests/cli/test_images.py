"""`--image`."""

import base64
import json
from pathlib import Path

import pytest

from tests.cli.support import only_line, terminal
from tests.support.fake import says, streams
from tests.support.vision import noise, saved

FILES = {f"{name}.png": saved(noise(name)) for name in "abc"}


@pytest.fixture(autouse=True)
def files(tmp_path):
    for name, data in FILES.items():
        (tmp_path / name).write_bytes(data)


def contents(server):
    """Each request's messages, with a picture as the name of its file."""
    names = {f"data:image/png;base64,{base64.b64encode(data).decode()}": name for name, data in FILES.items()}

    def brief(content):
        if isinstance(content, str):
            return content
        return [part["text"] if "text" in part else names[part["image_url"]["url"]] for part in content]

    return [[brief(turn["content"]) for turn in seen.body["messages"]] for seen in server.seen if seen.body]


def test_chat(hfclient, at, server):
    server.script(streams("A cat."))
    assert hfclient("chat", *at, "--image", "a.png", "--image", "b.png", "Which?").stdout == "A cat.\n"
    assert hfclient("chat", *at, "--image", "c.png").exit_code == 0
    assert contents(server) == [[["a.png", "b.png", "Which?"]], [["c.png"]]]


def test_a_conversation_begins_with_the_picture(at, server, tmp_path):
    server.script(streams("A cat."))
    with terminal("chat", *at, "--image", tmp_path / "a.png") as screen:
        for number, line in enumerate(("What?\n", "Sure?\n", "\x04"), 1):
            screen.expect("\x1b[?2004h", number)  # each prompt switches bracketed paste on
            screen.type(line)
        assert screen.finish() == 0
    assert contents(server)[-1] == [["a.png", "What?"], "A cat.", "Sure?"]


@pytest.mark.parametrize(
    ("image", "words"),
    [
        ("d.png", "'d.png' cannot be read"),
        (__file__, "not a PNG"),
        ("http://example.invalid/a.png", "Download it"),
    ],
    ids=["missing", "text", "URL"],
)
def test_a_bad_picture_stops_before_anything_is_sent(hfclient, at, server, image, words):
    assert words in only_line(hfclient("chat", *at, "--image", image, "Hi"), 2)
    Path("in.csv").write_text(f"prompt,photo\nHi,a.png\nHi,{image}\n")
    line = only_line(hfclient("batch", "in.csv", "-o", "out.jsonl", *at, "--image", "photo"), 2)
    assert words in line
    assert "line 3" in line
    assert not server.seen


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--image", "photo"], [["a.png", "One"], ["b.png"]]),
        (
            ["--image", "{id}.png", "--template", "What is it?"],
            [["a.png", "What is it?"], ["b.png", "What is it?"]],
        ),
        (
            ["--image", "c.png", "--image", "{Photo}", "--template", "{id}?"],
            [["c.png", "a.png", "a?"], ["c.png", "b.png", "b?"]],
        ),
        (["--image", "c.png", "--template", "{id}"], [["c.png", "a"], ["c.png", "b"]]),
    ],
)
def test_batch(hfclient, at, server, options, expected):
    server.script(says("A cat."))
    Path("in.csv").write_text("id,prompt,photo\na,One,a.png\nb,,b.png\n")
    result = hfclient("batch", "in.csv", "-o", "out.jsonl", *at, "--concurrency", 1, *options)
    assert result.exit_code == 0, result.output
    assert contents(server) == [[content] for content in expected]
    assert "base64" not in Path("out.jsonl").read_text()


def test_a_row_without_its_picture_is_not_sent_and_a_changed_one_is_sent_again(hfclient, at, server):
    server.script(says("A cat."))
    Path("in.csv").write_text("id,photo\n1,a.png\n2,\n3,b.png\n")
    command = [
        "batch",
        "in.csv",
        "-o",
        "out.jsonl",
        *at,
        "--template",
        "What?",
        "--concurrency",
        1,
        "--image",
    ]
    assert '"picture", which --image names' in only_line(hfclient(*command, "picture"), 2)
    assert hfclient(*command, "photo").exit_code == 1
    assert "no picture" in json.loads(Path("out.jsonl").read_text().splitlines()[1])["error"]
    Path("a.png").write_bytes(FILES["c.png"])
    hfclient(*command, "photo")
    assert contents(server) == [[[name, "What?"]] for name in FILES]


def test_a_list_of_files_with_examples(hfclient, at, server):
    server.script(says("cat"))
    Path("in.txt").write_text("a.png\n")
    Path("shown.csv").write_text("line,answer\nb.png,dog\n")
    options = ["--image", "{line}", "--template", "What?", "--examples", "shown.csv"]
    result = hfclient("batch", "in.txt", "-o", "out.jsonl", *at, *options)
    assert result.exit_code == 0, result.output
    assert contents(server) == [[["b.png", "What?"], "dog", ["a.png", "What?"]]]
    Path("shown.csv").write_text("input,answer\nb.png,dog\n")
    assert 'such as "line"' in only_line(hfclient("batch", "in.txt", "-o", "out.jsonl", *at, *options), 2)
