"""`--examples FILE`, in the shapes that people have."""

import json
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tests.cli.support import PERSON, only_line
from tests.support.fake import says, streams

PAIRS = {"My card, it failed.": "billing", "Where is it?": "delivery", "Refund me.": "billing"}
CHOICE = ["--choice", "billing,delivery"]


def shown(server):
    """The examples of the last request."""
    turns = [turn["content"] for turn in server.posts[-1].body["messages"] if turn["role"] != "system"]
    return dict(zip(turns[:-1:2], turns[1::2], strict=True))


def table(header, row='"{}",{}'):
    return "\n".join([*header, *(row.format(*pair) for pair in PAIRS.items())])


def lines(make):
    return "\n".join(json.dumps(make(*pair)) for pair in PAIRS.items())


def exchange(text, label):
    roles = {"system": "Sort.", "user": text, "assistant": label}
    return {"messages": [{"role": role, "content": content} for role, content in roles.items()]}


@pytest.fixture
def chat(hfclient, at, server):
    def run(name, content, *options, answer="billing"):
        server.script(streams(answer))
        if content is not None:
            Path(name).write_text(content, "utf-8")
        return hfclient("chat", *at, "--examples", name, *options, "Hi")

    return run


@pytest.fixture
def batch(hfclient, at, server):
    def run(content, *options):
        server.script(says("billing"))
        Path("in.csv").write_text("shop,note,right\nOslo,Late,delivery\n")
        Path("ex.csv").write_text(content)
        return hfclient("batch", "in.csv", "-o", "out.jsonl", *at, *CHOICE, "--examples", "ex.csv", *options)

    return run


SHAPES = {
    "names.jsonl": lines(lambda text, label: {"id": 1, "answer": label, "input": text, "by": "me"}),
    "output.jsonl": lines(lambda text, label: {"input": text, "output": label}),
    "unknown.jsonl": lines(lambda text, label: {"mail": text, "team": label}),
    "lists.jsonl": lines(lambda text, label: [text, label]),
    "tuning.jsonl": lines(exchange),
    "lists.json": json.dumps(list(PAIRS.items()), indent=2),
    "objects.txt": json.dumps([{"text": text, "labels": label} for text, label in PAIRS.items()]),
    "names.csv": table(["Text,Label"]),
    "reversed.csv": table(["team;text"], "{1};{0}"),
    "titled.csv": table(["Exported;2025", "", "text;label"], "{};{} "),
    "pandas.csv": table([",mail,team"], '0,"{}",{}'),
    "unknown.tsv": table(["mail\tteam"], "{}\t{}"),
    "headless.csv": table([]),
    "cases.csv": table(["text,label"]).replace("billing", "Billing"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape(chat, server, name):
    result = chat(name, SHAPES[name], *CHOICE)
    assert (result.exit_code, result.stdout) == (0, "billing\n"), result.output
    assert shown(server) == PAIRS


@pytest.mark.parametrize("header", [["text", "label"], ["mail", "team"]])
def test_a_workbook_and_parquet(chat, server, header):
    book = openpyxl.Workbook()
    for row in [["March"], [], header, *PAIRS.items()]:
        book.active.append(row)
    book.save("ex.xlsx")
    pyarrow.parquet.write_table(pyarrow.table([list(PAIRS), list(PAIRS.values())], header), "ex.parquet")
    for name in ("ex.xlsx", "ex.parquet"):
        assert chat(name, None, *CHOICE).exit_code == 0
        assert shown(server) == PAIRS


def test_a_first_row_whose_answer_is_like_a_name_is_no_header(chat, server):
    result = chat("ex.csv", "Why,question\nGo,order\nHow,question\n")
    assert "has no header" in only_line(result, 0)
    assert shown(server) == {"Why": "question", "Go": "order", "How": "question"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ex.jsonl", '{"text": "007 is 31", "label": {"name": "007", "age": 31}}'),
        ("ex.jsonl", '{"text": "007 is 31", "name": "007", "age": 31}'),
        ("ex.csv", 'text,label\n007 is 31,"{""name"": ""007"", ""age"": 31}"'),
        ("ex.csv", "text,label\n007 is 31,\"{'name': '007', 'age': 31}\""),
        ("ex.csv", "id,bio,Name,Age\n1,007 is 31,007,31"),
    ],
)
def test_an_answer_that_is_an_object(chat, server, name, content):
    result = chat(name, content, "--schema", json.dumps(PERSON), answer='{"name": "A", "age": 1}')
    assert result.exit_code == 0, result.output
    assert json.loads(shown(server)["007 is 31"]) == {"name": "007", "age": 31}


def test_rows_with_no_answer_are_skipped_with_a_note(chat, server):
    result = chat("ex.csv", table(["text,label", "Later,"]), *CHOICE)
    assert "skipped 1 row with no answer, the first on line 2" in only_line(result, 0)
    assert shown(server) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ex.csv", "", "ex.csv has no rows"),
        ("ex.csv", "text,label\n", "ex.csv has no rows"),
        ("ex.csv", "text\nHi\n", "ex.csv has no two columns for an input and its answer. It has: text."),
        ("ex.csv", "a,b,c\n1,2,3\n", "line 2: no name tells the input or the answer. It has: a, b, c."),
        ("ex.csv", "text,b,c\n1,2,3\n", 'line 2: both "b" and "c" could be the answer'),
        ("ex.csv", "text,label,output\n1,2,3\n", 'line 2: both "label" and "output" could be the answer'),
        ("ex.csv", "text,label\n,billing\n", "line 2: there is an answer, and no input"),
        ("ex.csv", "text,label\nA,billing\nLater,\n\nB,sales\n", "ex.csv, line 5: "),
        ("ex.jsonl", '{"instruction": "a", "input": "b", "output": "c"}', "could be the input"),
        ("ex.jsonl", '["a", "billing"]\n{"text": "a"}', "line 2: the example has no answer. It has: text."),
        ("ex.jsonl", '{"input": {"a": 1}, "answer": "billing"}', '"input" is the input, so it must be text'),
        ("ex.json", '[["a", "billing"], ["a", "b", "c"]]', "item 2 (line 1): an example is"),
        ("none.csv", None, "none.csv: No such file"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_sent(chat, server, name, content, message):
    result = chat(name, content, *CHOICE)
    assert (result.exit_code, server.posts) == (2, [])
    assert message in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("content", "options", "prompt"),
    [
        ("note,shop,team\nPaid twice,Rome,billing", ["--template", "{shop}: {note}"], "Rome: Paid twice"),
        (
            "note,by,right\nPaid twice,me,billing",
            ["--template", "<{note}>", "--labels", "right"],
            "<Paid twice>",
        ),
        ("input,answer\nPaid twice,billing", ["--template", "<{note}>"], "<Paid twice>"),
        ("input,answer\nRome: Paid twice,billing", ["--template", "{shop}: {note}"], "Rome: Paid twice"),
    ],
)
def test_a_batch_words_its_examples_as_its_rows(batch, server, content, options, prompt):
    result = batch(content, "--system", "Sort.", *options)
    assert result.exit_code == 0, result.output
    assert shown(server) == {prompt: "billing"}


def test_a_batch_names_the_row_of_a_bad_example(batch, server):
    result = batch("note,right\nA,billing\nB,sales\n", "--template", "{note}")
    assert only_line(result, 2).startswith("hfclient: ex.csv, line 3: ")
    assert server.posts == []


def test_the_output_cannot_replace_the_examples(batch):
    result = batch(table(["note,right"]), "--template", "{note}", "-o", "ex.csv")
    assert "ex.csv is the file of examples too" in only_line(result, 2)
