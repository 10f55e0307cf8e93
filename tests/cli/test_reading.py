"""Files as people save them give the same rows as clean ones, or a message that names the cause."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import random
import re

import pytest

from hfclient.batch.cells import dump_json
from hfclient.cli import text as text_module
from hfclient.cli.errors import CommandError
from hfclient.cli.rows import json_rows
from hfclient.cli.rows.reader import read_rows
from hfclient.cli.rows.template import PromptTemplate
from hfclient.cli.text import decode, load_json

CSV = 'id,review\n007,"Café, then; tea"\n010,"Two\nlines — ""good"""\n'
ROWS = [{"id": "007", "review": "Café, then; tea"}, {"id": "010", "review": 'Two\nlines — "good"'}]
SEMICOLONS = 'id;review\n007;"Café, then; tea"\n010;"Two\nlines — ""good"""\n'
TABS = 'id\treview\n007\tCafé, then; tea\n010\t"Two\nlines — ""good"""\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def prompt_of(row):
    """The text of a lone user message, or else the messages."""
    if [message["role"] for message in row.messages] == ["user"]:
        return row.messages[0]["content"]
    return [(message["role"], message["content"]) for message in row.messages] or None


@pytest.fixture
def read(tmp_path):
    """The fields of a file's rows, or their prompts."""

    def run(name, data, template="{review}", *, prompts=False, kind=None, encoding=None, system=None):
        path = tmp_path / name
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        rows = read_rows(str(path), PromptTemplate(template, system), kind, encoding)
        return [prompt_of(row) if prompts else row.fields for row in rows]

    return run


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16le", "utf-16be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, end):
    for name, text in [("a.csv", CSV), ("a.CSV", SEMICOLONS), ("a.tsv", TABS), ("a.jsonl", JSONL)]:
        data = text.replace("\n", end).encode(encoding)
        assert read(name, data) == read("a.txt", data) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\n" + SEMICOLONS,
        "Reviews, by month; 2024\n\n" + SEMICOLONS,
        "Review\n" + CSV,
        "Reviews, March\n" + CSV,
        "Review,\n,\n" + CSV,
        "Exported by,Ana\n\n" + CSV,
        "\n\n" + CSV.replace("010", "\n,\n  \n010") + ",\n\n",
        CSV.replace("010", "\ufeffid,review\n010") + "\x1a",
        CSV.replace("id,review", " id , review ").replace(',"', ', "'),
        CSV.replace("review\n", "review,,\n").replace('"\n', '",,\n'),
        CSV.rstrip(),
        "Review\n" + SEMICOLONS.replace('"\n', '";\n'),
        ",Review\n" + CSV,
        CSV.replace("010", "ID,Review\n010"),
        "Review, March\n" + CSV,
        "Review, March\n\n" + SEMICOLONS,
        "# Exported: today\n# Source: shop\n" + TABS,
        "Review, March\nBy Ana\n\n" + SEMICOLONS,
        "Review, March,\nBy Ana,\n,\n" + CSV,
        "Review\nMarch 2024\n\n" + TABS,
        "Column,review\n\n" + SEMICOLONS,
    ],
)
def test_untidy_tables(read, text):
    assert read("a.csv", text) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "template", "prompts"),
    [
        ("a.csv", "Review Text,ID\nx,1\n", "{id}: {review_text}", ["1: x"]),
        ("a.csv", ",type,text\n0,text,Hello\n1,image,A cat\n", "{text}", ["Hello", "A cat"]),
        ("a.csv", ",text\n0,text\n1,b\n", "{text}", ["text", "b"]),
        ("a.csv", "id,,text\n1,x,text\n2,y,b\n", "{text}", ["text", "b"]),
        ("a.csv", "messages,prompt\n12,Hi\nYo,\n", None, ["Hi", "Yo"]),
        ("a.txt", "I paid 1,000 dollars\nWhy?\n", None, ["I paid 1,000 dollars", "Why?"]),
        ("a.txt", "Hi, there\nOne, two\n", None, ["Hi, there", "One, two"]),
        ("a.csv", "a\nx\n", '{{name}} {"b": {"c": 1}} {a}', ['{name} {"b": {"c": 1}} x']),
        ("a.csv", "name,Name\nx,y\n", "{Name}", ["y"]),
        (
            "a.csv",
            'PROMPT\nOne, two\nprompt, please\n"A; ""b"""\n',
            None,
            ["One, two", "prompt, please", 'A; "b"'],
        ),
        ("a.csv", "prompt,note\n,x\nHi,\n", None, [None, "Hi"]),
        ("a.csv", 'messages\n"[{""role"": ""User"", ""content"": ""Hi""}]"\n', None, ["Hi"]),
        ("a.tsv", 'id\tprompt\n1\t"Good" tea\n2\t5" disk\n', None, ['"Good" tea', '5" disk']),
        ("a.tsv", 'id\tprompt\n1\t"Open\n2\tshut"\n', None, ['"Open', 'shut"']),
        ("a.jsonl", '"Hi"\n\n{"Prompt": "a\u2028b"}\n{"prompt": 1.50}\n', None, ["Hi", "a\u2028b", "1.50"]),
        ("a.jsonl", '{"a": [1, "é"], "b": null}', "{a}{b}", ['[1, "é"]']),
        ("a.txt", 'Hi, there\n\n "Why?" \nprompt\n{x}\n', None, ["Hi, there", '"Why?"', "prompt", "{x}"]),
        ("a.txt", "prompt\nHi, there\n", None, ["Hi, there"]),
        ("a.txt", "Prompt, March\nBy Ana\n\nid;prompt\n1;Hi\n", None, ["Hi"]),
        ("a.txt", "prompt| id\nHi, there| 1\n", None, ["Hi, there"]),
        ("a.txt", "id, prompt\n1, Hi\n", None, ["Hi"]),
        ("a.txt", 'prompt, id\nHi, 1\n"Loud, but good", 2\n', None, ["Hi", "Loud, but good"]),
        ("a.txt", 'sep=,\nprompt\nHi\n"Loud, but good"\n', None, ["Hi", "Loud, but good"]),
        ("a.csv", "# a\n# b\n# c\n# d\nprompt\nHi\n", None, ["Hi"]),
        ("a.csv", "Prompt\n\nprompt,id\nHi,1\n", None, ["Hi"]),
        ("a.csv", "kind,prompt\nx,Hi\n\ny,prompt\nz,Yo\n", None, ["Hi", "prompt", "Yo"]),
        ("a.csv", "id;prompt\na;x, prompt, y\nb;c, d, e\n", None, ["x, prompt, y", "c, d, e"]),
        ("a.txt", '{"a": 1} means?\n', None, ['{"a": 1} means?']),
        ("a.txt", '[\n "a",\n "b"\n]', None, ["a", "b"]),
        ("a.txt", '["a"] is a list?\n', None, ['["a"] is a list?']),
        ("a.txt", "Prompt,,\nprompt\nLoud, but good\n", None, ["Loud, but good"]),
        ("a.txt", "one\ntwo\n", "Say {line}", ["Say one", "Say two"]),
        ("a.csv", "a,a.__class__\n{a},b\n", "{{{a}}} {a.__class__}", ["{{a}} b"]),
        ("a.csv", "a\nx\n", 'Like {"b": {"c": 1}}, {}: {a}', ['Like {"b": {"c": 1}}, {}: x']),
    ],
)
def test_prompts(read, name, text, template, prompts):
    assert read(name, text, template, prompts=True) == prompts


def test_no_column_is_lost(read, capsys):
    rows = read("a.csv", ",note,review,note\n0,a,b,c\n1,d,e\n")
    assert [list(row.items()) for row in rows] == [
        [("column_1", "0"), ("note", "a"), ("review", "b"), ("note_4", "c")],
        [("column_1", "1"), ("note", "d"), ("review", "e"), ("note_4", "")],
    ]
    notes = capsys.readouterr().err
    assert "note_4" in notes
    assert "1 short row as ending in empty cells, the first on line 3" in notes


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", "id;reviews\n1;x\n", r"It has: id, reviews. Did you mean \{reviews\}"),
        ("a.csv", CSV + "3,Good, but late\n", "line 5: the row has 3 cells"),
        ("a.csv", "review,id\nx,1\nExported today\n", "line 3: the row has 1 cell,"),
        ("a.csv", 'id,review\n1,"Open\n2,x\n', "line 2: a cell begins with a quote"),
        ("a.csv", "review,review\nx,y\n", "two columns"),
        ("a.csv", "Review,REVIEW\nx,y\n", "both"),
        ("a.csv", "id,kind\n1,order\n2,review\n3,order\n", "line 3: this looks like the header"),
        ("a.csv", "id,kind,body\n1,,Hm\n2,review,Good\n3,order,Bad\n", "line 3: this looks like the header"),
        ("a.csv", "id,review,note\n1,Good, but it broke,\n2,Fine,\n", "line 2: the row has 4 cells"),
        ("a.csv", CSV + "review,id\nx,1\n", "line 5: the header comes again"),
        ("a.csv", b"PK\x03\x04....", "workbook"),
        ("a.csv", "review\ncafé au lait\nx\0", "line 3.*NUL"),
        (
            "a.csv",
            "review\nとても良い、\n".encode("shift_jis"),
            "not UTF-8, UTF-16 or Windows-1252.*--encoding",
        ),
        ("a.csv", "review\nОтлично\n".encode("cp1251"), "--encoding"),
        ("a.csv", "review\n质量不错，值得购买\n".encode("gbk"), "--encoding"),
        ("a.csv", "review\nΤέλειο προϊόν\nΕξαιρετική ποιότητα\n".encode("cp1253"), "--encoding"),
        (
            "a.csv",
            "review\nA café\n".encode() + "Zoë\n".encode("cp1252"),
            "line 3: UTF-8 text has a stray byte",
        ),
        ("a.csv", "review\nx\n".encode("utf-8-sig") + b"\xe9", "line 3: UTF-8 text has a stray byte"),
        ("a.csv", "review\nx".encode("utf-16")[:-1], "not UTF-8, UTF-16"),
        ("a.jsonl", JSONL + '{"review": "cut', "line 3: not valid JSON"),
        ("a.jsonl", JSONL + '{"id": 1}', 'line 3: there is no field "review"'),
        ("a.jsonl", JSONL + "[1]", "line 3: a row must be an object"),
        ("a.jsonl", '{"review": ' + "[" * 10_000, "line 1: it is nested too deeply"),
        ("a.json", json.dumps(ROWS[0], indent=2), "not JSON Lines"),
        ("a.json", json.dumps(ROWS, indent=2)[:-2], "line 9: the array has no end"),
        ("a.json", json.dumps(ROWS, indent=2)[:-9], "line 8: item 2 is not valid JSON"),
        ("a.json", json.dumps(ROWS) * 2, "the array has ended, and more follows"),
        ("a.json", json.dumps(ROWS).replace("}, {", "} {"), "expected ','"),
        ("a.json", json.dumps([*ROWS, {"id": 1}]), r'item 3 \(line 1\): there is no field "review"'),
        ("a.json", json.dumps([*ROWS, 12]), "item 3 .*must be an object"),
        ("a.json", '[{"review": "a", "review": "b"}]', "occurs twice"),
        ("a.csv", "review,\nGreat\nLoud,good\n", "line 3: 'good' is past the last named column"),
        ("a.csv", "id,review,\n1,Loud, but good\n", "line 2: 'but good' is past"),
        ("a.csv", "```csv\nreview\nGreat\n```\n", "code fence"),
        ("a.txt", '[{"review": "a"}, {"review": "b', "item 2 is not valid JSON"),
        ("a.json", '{"review":{"x":"a","y":"b"}}', "a whole table in one object"),
        ("a.json", '{"review": ["a", "b"], "id": [1, 2]}', "a whole table in one object"),
        ("a.json", "[" * 10_000, "nested too deeply"),
        ("a.txt", " [ ]\n", "no rows"),
        ("a.jsonl.bz2", bz2.compress(JSONL.encode()), "bzip2"),
        ("a.jsonl.xz", lzma.compress(JSONL.encode()), "with xz"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", r"\.xls"),
    ],
)
def test_what_is_ambiguous_is_refused(read, name, data, cause):
    with pytest.raises(CommandError, match=cause):
        read(name, data)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id\treview\n1\tx\n", "--template.*--input-format text"),
        ("id,Review Text\n1,Good\n", "--template.*--input-format text"),
        ('[\n ["a"],\n ["b"]\n]', "no column names"),
        ('{"messages": {"role": "user", "content": "Hi"}}', "must be a list"),
    ],
)
def test_data_is_not_taken_for_prompts_unless_told(read, text, cause):
    with pytest.raises(CommandError, match=cause):
        read("a.txt", text, None)
    assert read("a.txt", "a\tb\nc\td\n", None, kind="text", prompts=True) == ["a\tb", "c\td"]


def test_windows_text_that_is_utf_8_by_chance(read):
    texts = ["Schön", "Ich weiß…", "NESCAFÉ®"]
    assert read("a.csv", "\n".join(["review", *texts]).encode("cp1252"), prompts=True) == texts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_never_misread(encoding):
    chance = random.Random(3)
    alphabet = "ab é€ß…¿#!?$^\x07\x1b\t\nЖя日本語😀👍🏽─ɐم"
    for length in [*range(8)] * 20 + [40, 600, 3000] * 5:
        text = "".join(chance.choices(alphabet, k=length))
        assert decode(text.encode(encoding), "x") == text


@pytest.mark.parametrize(
    "text",
    [
        "é",
        "café",
        "Zoë!",
        "¿Qué?",
        "€5 each",
        "Sää on hyvä, yöllä äärettömän kylmää",
        "“Ça va” – oui",
        "id;price\n1;£20\n2;€5",
        "x" * 70_000 + "é",
    ],
    ids=len,
)
def test_windows_1252_is_read_to_its_last_byte_with_a_note(text, capsys):
    assert decode(text.encode("cp1252"), "x") == text
    assert "read as Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize("end", [b"caf\xe9", b"caf\xe9 noir", "😀".encode()[:-1], "я".encode()[:-1]])
def test_utf_8_with_a_stray_or_cut_character_is_refused(end):
    with pytest.raises(CommandError, match="line 2: UTF-8 text has a stray byte"):
        decode("A naïve question, asked twice\n".encode() + end, "x")


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16le", "utf-16be", "utf-8-sig"])
def test_a_named_encoding(read, encoding):
    assert read("a.csv", "review\nОтлично\n".encode(encoding), encoding=encoding) == [{"review": "Отлично"}]


def test_bytes_outside_the_named_encoding_are_refused_with_their_line(read):
    with pytest.raises(CommandError, match="line 5002: this is not utf-8 text"):
        read("a.csv", b"review\n" + b"Fine\n" * 5000 + b"caf\xe9\n", encoding="utf-8")


@pytest.mark.parametrize(
    "rows",
    [
        ["Great", "review, in short: bad", "Fine", "Loud", "Slow, yet fine"],
        ["Loud, but good", "a;b", "x|y", "review"],
        ["Great", "review, in short: bad"],
    ],
)
@pytest.mark.parametrize("title", ["", "Shop\nMarch\n", "Review,,\n", "Review;\nBy Ana;\n;\n", "Review\n\n"])
def test_one_column_keeps_every_row_whole(read, title, rows):
    assert read("a.csv", title + "\n".join(["review", *rows]), prompts=True) == rows


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.csv", "prompt\nGreat\nFine\nprompt, in short: bad\nLoud, but good\nSlow, yet fine", 4),
        ("a.csv", "prompt\nprompt, in short: bad\nLoud, but good", 2),
        ("a.csv", "prompt\nprompt,short\nLoud,good", 2),
        ("a.csv", "prompt\nGreat\nfine;prompt\nLoud;good", 3),
        ("a.csv", "comment\nGreat\nprompt, in short: bad\nLoud, but good", 3),
        ("a.csv", "kind\norder\nrefund\norder\nprompt\norder", 5),
        ("a.csv", "prompt\nNice, prompt\nLoud, but good", 2),
        ("a.csv", "prompt\nGreat\n\nprompt, in short: bad\nLoud, but good", 4),
        ("a.csv", "prompt\nGreat\n\nprompt,short\nLoud,good", 4),
        ("a.txt", "Hi\nprompt, please\nLoud, but good", 2),
        ("a.txt", "Hi\nQuick, prompt, kind\nRed, green, blue", 2),
    ],
)
def test_a_row_that_could_be_the_header_is_refused(read, name, text, line):
    with pytest.raises(CommandError, match=f"line {line}: this .* header"):
        read(name, text, None)


def test_no_row_of_one_column_is_dropped_or_cut(read):
    chance = random.Random(4)
    cells = [
        "Great",
        "review",
        "Review, in short: bad",
        "review,x",
        "Nice, review",
        "Loud, but good",
        "a;b",
        "review; so",
        "a|b",
    ]
    read_whole = 0
    for _ in range(300):
        rows = chance.choices(cells, k=chance.randint(1, 6))
        with contextlib.suppress(CommandError):
            assert read("a.csv", "\n".join(["review", *rows]), prompts=True) == rows
            read_whole += 1
    assert read_whole > 150


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "values"])
@pytest.mark.parametrize("name", ["a.json", "a.txt"])
@pytest.mark.parametrize(("column", "template"), [("prompt", None), ("data", "{data}")])
def test_a_data_frames_json_is_read_or_refused_with_the_cause(read, orient, name, column, template):
    pandas = pytest.importorskip("pandas")
    for frame in (
        pandas.DataFrame({column: ["a"]}),
        pandas.DataFrame({"n": [1, 2], column: ["a", "b"]}, [*"xy"]),
    ):
        for indent in 0, 2:
            text = frame.to_json(orient=orient, indent=indent)
            if orient == "records":
                assert read(name, text, template, prompts=True) == list(frame[column])
                continue
            with pytest.raises(CommandError, match='not JSON Lines.*orient="records", lines=True'):
                read(name, text, template)
        lines = frame.to_json(orient="records", lines=True)
        assert read(name, lines, template, prompts=True) == list(frame[column])


@pytest.mark.parametrize("name", ["a.json", "a.txt"])
def test_an_array_is_read_in_pieces_however_long_its_line(read, monkeypatch, name):
    rows = [{"review": f'{number} ]}},"é' * number} for number in range(1, 60)]
    for module in (text_module, json_rows):
        monkeypatch.setattr(module, "MAX_LINE_LENGTH", 1000)
    monkeypatch.setattr(json_rows, "_CHUNK", 7)
    assert read(name, json.dumps(rows)) == read(name, json.dumps(rows, indent=1).encode("utf-16")) == rows
    with pytest.raises(CommandError, match="item 60 .* or it is over"):
        read(name, json.dumps([*rows, "x" * 5000]))


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", JSONL), ("a.CSV", CSV), ("a.json", json.dumps(ROWS))])
def test_gzip_is_read_whole_or_not_at_all(read, name, text):
    data = gzip.compress(text.encode())
    members = gzip.compress(text[:20].encode()) + gzip.compress(text[20:].encode())
    assert read(f"{name}.gz", data) == read(name, data) == read("a", members) == ROWS
    wrong_sum = data[:-8] + bytes(4) + data[-4:]
    for damaged in (*(data[:end] for end in range(2, len(data))), wrong_sum, data + b"more"):
        with pytest.raises(CommandError, match="gzip that is cut or damaged"):
            read(f"{name}.gz", damaged)


def test_a_lone_row_may_hold_an_object(read):
    assert read("a.json", '{"review": {"stars": 2}}', prompts=True) == ['{"stars": 2}']


OWN = [{"role": "system", "content": "Own."}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("row", "shared", "system"),
    [
        ({"prompt": "Hi", "system": "Row."}, None, "Row."),
        ({"prompt": "Hi", "System Prompt": "Row."}, "All.", "All.\n\nRow."),
        ({"prompt": "Hi", "system": " "}, "All.", "All."),
        ({"messages": OWN, "system": "Row."}, "All.", "All.\n\nRow.\n\nOwn."),
        ({"messages": OWN, "system": "Own."}, None, "Own."),
        ({"messages": OWN, "system": None}, None, "Own."),
    ],
)
def test_a_rows_system_message(read, row, shared, system):
    prompts = read("a.jsonl", json.dumps(row), None, prompts=True, system=shared)
    assert prompts == [[("system", system), ("user", "Hi")]]


def test_a_system_message_must_be_text(read):
    with pytest.raises(CommandError, match='line 1: "system" is the system message, so it must be text'):
        read("a.jsonl", '{"prompt": "Hi", "system": ["a"]}', None)


def test_a_column_that_looks_like_a_setting_and_is_not_sent_gets_a_note(read, capsys):
    text = "review,system,max_tokens\nSlow,Linux,5\n"
    assert read("a.csv", text, prompts=True) == ["Slow"]
    assert re.findall('"(.*)" is only copied', capsys.readouterr().err) == ["system", "max_tokens"]
    assert read("a.csv", text, "{system}: {review}", prompts=True) == ["Linux: Slow"]
    assert re.findall('"(.*)" is only copied', capsys.readouterr().err) == ["max_tokens"]


def test_an_endless_line_is_refused(read, monkeypatch):
    monkeypatch.setattr(text_module, "MAX_LINE_LENGTH", 20)
    with pytest.raises(CommandError, match="line 2: the line is over"):
        read("a.txt", "Hi\n" + "x" * 21, None)


def test_json_keeps_its_numbers():
    text = '{"a": [0.1000000000000000000001, 1e999, 1.50, 12345678901234567890123], "b": {}}'
    assert dump_json(load_json(text, "x")) == text
    assert dump_json(load_json('[NaN, Infinity, "\u2028"]', "x")) == '[null, "inf", "\\u2028"]'


def test_whatever_a_csv_writer_writes_is_read_back(read):
    chance = random.Random(1)
    for _ in range(300):
        names = ["review", *"abc"[: chance.randint(0, 3)]]
        chance.shuffle(names)
        rows = [
            {name: "x" + "".join(chance.choices('ab,;|"\n \té', k=chance.randint(0, 6))) for name in names}
            for _ in range(chance.randint(1, 5))
        ]
        text = io.StringIO()
        quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.DictWriter(text, names, delimiter=chance.choice(",;\t|"), quoting=quoting)
        writer.writeheader()
        writer.writerows(rows)
        assert read("a.csv", text.getvalue()) == rows, text.getvalue()


def test_damage_gives_rows_or_a_message(read):
    chance = random.Random(2)
    refused = []
    for _ in range(400):
        name, text = chance.choice([("a.csv", CSV), ("a.tsv", TABS), ("a.jsonl", JSONL), ("a.txt", CSV)])
        data = bytearray(text.encode(chance.choice(["utf-8", "utf-8", "utf-16", "cp1252"])))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + chance.randint(0, 2)] = chance.choices(
                b'\0\xff\x81",;\t\r\n{[', k=chance.randint(0, 2)
            )
        try:
            read(name, bytes(data))
        except CommandError as error:
            refused.append(error.message)
    assert 60 < len(refused) < 380
    assert all(re.search(r"a\.\w+", message) for message in refused)
