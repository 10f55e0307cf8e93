"""`batch --labels`."""

import datetime
import json
from decimal import Decimal
from pathlib import Path

import pytest

from hfclient.cli.rows.comparison import is_same
from tests.cli.support import PERSON, only_line
from tests.support.fake import says

CHOICE = ["--choice", "yes,no"]


@pytest.fixture
def batch(hfclient, at, server):
    """Each row's prompt is its answer."""
    server.script(lambda seen: says(seen.body["messages"][-1]["content"]))

    def run(rows, *options, labels="label"):
        is_text = isinstance(rows, str)
        name = "in.csv" if is_text else "in.jsonl"
        lines = rows if is_text else "\n".join(json.dumps({"prompt": a, "label": b}) for a, b in rows)
        Path(name).write_text(lines, "utf-8")
        return hfclient("batch", name, "-o", "out.jsonl", *at, "--labels", labels, *options)

    return run


def report(result):
    lines = result.stderr[result.stderr.index("Accuracy") :].splitlines()
    return [" ".join(line.split()) for line in lines if not line.startswith("hfclient:")]


def test_failed_rows_are_wrong_blank_ones_are_left_out_and_resumed_ones_count(batch, server):
    rows = "prompt,Label\nyes,Yes \nno,yes\nmaybe,no\nno,\nno,no\n"
    first, again = batch(rows, *CHOICE), batch(rows, *CHOICE)
    assert (first.exit_code, len(server.posts)) == (1, 6)
    assert report(first) == report(again)
    assert report(again) == [
        'Accuracy against "label", over 4 rows; 1 failed row counted as wrong; 1 row with no label left out:',
        "answer 50.0% 2 of 4",
    ]


def test_each_field_counts_apart_and_a_missing_key_is_null(batch):
    schema = {"type": "object", "properties": {"total": {}, "to": {}, "tags": {}, "note": {}}}
    rows = [
        ('{"total": 12.5, "to": {"city": "Oslo"}, "tags": null}', '{"total": 12.50, "to": {"city": "Oslo"}}'),
        ('{"total": 3, "to": {"city": "Rome"}}', {"total": "3.00", "to": None, "tags": ["a"]}),
    ]
    assert report(batch(rows, "--schema", json.dumps(schema)))[1:] == [
        "total 100.0% 2 of 2",
        "to.city 50.0% 1 of 2",
        "tags 50.0% 1 of 2",
        "note 100.0% 2 of 2 (null in every label)",
        "all fields 50.0% 1 of 2",
    ]


def test_a_column_that_is_named_after_a_field_scores_that_field(batch):
    rows = 'prompt,age\n"{""name"": ""A"", ""age"": 31}",31.0\n"{""name"": ""B"", ""age"": 2}",3\n'
    assert report(batch(rows, "--schema", json.dumps(PERSON), labels="age"))[1:] == ["age 50.0% 1 of 2"]


@pytest.mark.parametrize(("label", "options"), [("1,542.00", []), ("1.542", ["--locale", "de"])])
def test_a_plain_number_is_read_as_people_write_it(batch, label, options):
    rows = [('{"age": 1542}', label)]
    schema = {"type": "object", "properties": {"age": {"type": "integer"}}}
    assert "age 100.0% 1 of 1" in report(batch(rows, "--schema", json.dumps(schema), *options))


def test_a_type_says_how_its_labels_are_read(batch):
    Path("bill.py").write_text(
        "import datetime, decimal, pydantic\n"
        "class Bill(pydantic.BaseModel):\n    total: decimal.Decimal\n    code: str\n    day: datetime.date\n"
    )
    answer = '{"total": "12.50", "code": "1.10", "day": "2025-04-03"}'
    rows = [(answer, {"total": "12.5", "code": "1.1", "day": "03/04/2025"})]
    lines = report(batch(rows, "--schema", "bill.py:Bill"))
    assert lines[1:4] == ["total 100.0% 1 of 1", "code 0.0% 0 of 1", "day 0.0% 0 of 1"]
    assert "two readings were counted as wrong (1), the first on line 1 (03/04/2025)" in lines[-1]


@pytest.mark.parametrize(
    ("label", "value", "locale", "expected"),
    [
        ("1.542,24", Decimal("1542.24"), None, True),
        ("1.542", 1.542, None, True),
        ("1.542", 1542, "de", True),
        ("12.50", 12.5, "de", True),
        ("many", 3, None, False),
        ("007", "7", None, False),
        (1, "1.0", None, True),
        ("TRUE", True, None, True),
        ("maybe", False, None, False),
        ("4 March 2025", "2025-03-04", None, True),
        ("03/04/2025", datetime.date(2025, 4, 3), "en_GB", True),
        ("03/04/2025", datetime.date(2025, 4, 3), "en_US", False),
        ("2025-03-04 12:30:00", "2025-03-04T12:30:00", None, True),
        ("Jose\u0301  Ruiz", "josé ruiz", None, True),
        ([{"a": "1", "b": None}], [{"a": 1}], None, True),
        (["a", "b"], ["b", "a"], None, False),
        (["a", "b"], {"b", "a"}, None, True),
    ],
)
def test_values_are_compared_by_type(label, value, locale, expected):
    assert is_same(label, value, locale) is expected


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("prompt,gold\nyes,yes", [], 'no column "label", which --labels names. It has: prompt, gold.'),
        ("prompt,label\nyes,", [], "is blank in every row"),
        ("text,label\nyes,yes", ["--template", "{text} {Label}"], "the model would see the labels"),
        ("prompt,label\nyes,{oops", ["--schema", json.dumps(PERSON)], 'line 2: "label" is not valid JSON'),
        ("prompt,label\nyes,Ana", ["--schema", json.dumps(PERSON)], "Write it as a JSON object"),
    ],
)
def test_labels_that_cannot_be_scored_are_refused_before_anything_is_sent(
    batch, server, rows, options, message
):
    assert message in only_line(batch(rows, *options), 2)
    assert server.posts == []


def test_the_labels_are_not_sent(batch, server):
    result = batch("prompt,label\nyes,secret", *CHOICE)
    assert "line 2: the label 'secret' is no option of --choice" in result.stderr
    assert "secret" not in json.dumps(server.posts[0].body)


def test_labelled_rows_among_the_examples_get_a_note(batch):
    result = batch("prompt,label\nyes,yes\nno,no", *CHOICE, "--examples", "in.csv")
    assert "--examples has the answers to 2 of the labelled rows" in result.stderr
