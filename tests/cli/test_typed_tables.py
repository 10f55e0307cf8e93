"""Parquet and xlsx give the rows that the same table gives as text, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import random
import re
import sys
import zipfile
from decimal import Decimal

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from hfclient.batch.cells import dump_json
from hfclient.cli.errors import CommandError
from hfclient.cli.rows.reader import read_rows
from hfclient.cli.rows.template import PromptTemplate
from tests.cli.test_reading import prompt_of

TABLE = [["id", "review"], [1, "Good"], [2, "Loud, but good"]]
ROWS = [{"id": 1, "review": "Good"}, {"id": 2, "review": "Loud, but good"}]


@pytest.fixture
def read(tmp_path):
    def run(data, template="{review}", *, name="table", prompts=False, sheet=None):
        (tmp_path / name).write_bytes(data)
        rows = read_rows(str(tmp_path / name), PromptTemplate(template), sheet=sheet)
        return [prompt_of(row) if prompts else row.fields for row in rows]

    return run


def parquet(columns, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, **options)
    return file.getvalue()


def xlsx(rows=TABLE, *, merge=(), formats=(), **other_sheets):
    book = openpyxl.Workbook()
    for title, content in {"Sheet": rows, **other_sheets}.items():
        sheet = book.active if title == "Sheet" else book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in content:
            sheet.append(row)
    for cells in merge:
        book.active.merge_cells(cells)
    for cell, pattern in formats:
        book.active[cell].number_format = pattern
    book.save(file := io.BytesIO())
    return file.getvalue()


def archive(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as packed:
        for name, content in parts.items():
            packed.writestr(name, content)
    return file.getvalue()


def edited(data, pattern, replacement):
    """The workbook as another program would have written its sheet."""
    with zipfile.ZipFile(io.BytesIO(data)) as packed:
        parts = {name: packed.read(name).decode() for name in packed.namelist()}
    name = "xl/worksheets/sheet1.xml"
    parts[name], count = re.subn(pattern, replacement, parts[name])
    assert count
    return archive(parts)


def test_parquets_types(read):
    moment = datetime.datetime(2024, 3, 1, 12, 30)
    cases = [
        (pyarrow.array([2**60 + 1, None]), "1152921504606846977", "null"),
        (pyarrow.array([0.1, float("nan")], "float32"), "0.1", "null"),
        (pyarrow.array([1.5, float("inf")]), "1.5", '"inf"'),
        (pyarrow.array([Decimal("1.50"), Decimal("0.00")]), "1.50", "0.00"),
        (pyarrow.array([moment.date(), None]), '"2024-03-01"', "null"),
        (
            pyarrow.array([moment, moment.replace(hour=0, minute=0)], "timestamp[ns]"),
            f'"{moment}"',
            '"2024-03-01"',
        ),
        (pyarrow.array([datetime.timedelta(hours=1), None], "duration[ns]"), '"1:00:00"', "null"),
        (pyarrow.array(["é".encode(), b"\xff"]), '"é"', '"/w=="'),
        (pyarrow.array(["a", "a"]).dictionary_encode(), '"a"', '"a"'),
        (pyarrow.array([{"a": [moment.time()]}, {"a": None}]), '{"a": ["12:30:00"]}', '{"a": null}'),
        (pyarrow.array([[(1, True)], None], pyarrow.map_("int8", "bool")), '{"1": true}', "null"),
    ]
    for values, *expected in cases:
        rows = read(parquet({"review": ["x", None], "value": values}))
        assert [dump_json(row["value"]) for row in rows] == expected


def test_parquets_messages_lose_the_fields_that_only_other_rows_have(tmp_path):
    parts = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    given = [[{"role": "user", "content": parts}], [{"role": "user", "content": parts[:1], "name": "Ana"}]]
    (tmp_path / "a").write_bytes(parquet({"messages": [*given, None]}))
    assert [row.messages for row in read_rows(str(tmp_path / "a"), PromptTemplate(None))] == [*given, []]


def test_parquet_is_read_a_batch_at_a_time(tmp_path):
    (tmp_path / "a").write_bytes(parquet({"prompt": [f"{n:01000}" for n in range(20_000)]}))
    before = pyarrow.total_allocated_bytes()
    rows = read_rows(str(tmp_path / "a"), PromptTemplate(None))
    assert next(rows).place == "row 1"
    assert pyarrow.total_allocated_bytes() - before < 8_000_000
    rows.close()


@pytest.mark.parametrize(
    "data",
    [
        xlsx(),
        gzip.compress(xlsx()),
        xlsx([["Review"], [], *TABLE], merge=["A1:B1"]),
        xlsx([["Review"], ["March"], *TABLE]),
        xlsx([["By", "Ana"], [], TABLE[0], [], TABLE[1], [" "], TABLE[0], TABLE[2], []]),
        xlsx([[], *([None, *row] for row in TABLE)]),
        xlsx([TABLE[0], [], *TABLE[1:]], merge=["A1:A2", "B1:C2", "B3:C3"]),
        xlsx([["Read me"]], Empty=[], Data=TABLE, hidden=TABLE[:2]),
        edited(xlsx(), 'ref="A1:B3"', 'ref="A1:A2"'),
        edited(xlsx(), 'ref="A1:B3"', 'ref="A1:XFD1048576"'),
        edited(xlsx(), r' r="\w+"', ""),
        edited(xlsx(), "<v>2</v>", "<f>A2+1</f><v>2.0</v>"),
    ],
    ids=range(12),
)
def test_untidy_workbooks(read, data):
    assert read(data) == read(data, name="a.csv") == ROWS


def test_a_cell_is_read_as_it_is_meant(read):
    cases = [
        (datetime.date(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
        (datetime.datetime(2024, 3, 1, 12, 30), "d/m/yy h:mm", "2024-03-01 12:30:00"),
        (datetime.time(9, 5), "h:mm", "09:05:00"),
        (1234, "00000", "01234"),
        (12345, r"000\-0000", "001-2345"),
        ("007", "@", "007"),
        (0.075, "0.0%", "7.5%"),
        (1, "0%", "100%"),
        (1234.5, "#,##0.00", "1234.5"),
        (1e14, "General", "100000000000000"),
        (0.7999999999999999, "General", "0.8"),
        (True, "General", "true"),
        ("a_x000D_\nb_x0041_", "General", "a\r\nb_x0041_"),
    ]
    formats = [(f"A{number}", pattern) for number, (_, pattern, _) in enumerate(cases, 2)]
    data = xlsx([["review"], *([value] for value, _, _ in cases)], formats=formats)
    assert read(data, prompts=True) == [text for _, _, text in cases]


def test_a_title_over_one_column(read):
    assert read(xlsx([["Review"], [], ["review"], ["Good"], ["review"]]), prompts=True) == ["Good", "review"]


def test_a_merged_cell_counts_in_each_of_its_rows(read):
    data = xlsx([["shop", "review"], ["A", "x"], [None, "y"], [None, "z"]], merge=["A2:A3"])
    assert read(data, "{shop}{review}", prompts=True) == ["Ax", "Ay", "z"]


def test_odd_cells_outside_the_prompt_are_kept_or_noted(read, capsys):
    data = xlsx([["id", "review"], ["=1+1", "a"], ["#N/A", "b", "aside"], [3, '=""']])
    data = edited(data, r'<c r="B4"><f>', '<c r="B4" t="str"><f>')
    assert read(edited(data, '<row r="3"', '<row r="3" hidden="1"')) == [
        {"id": None, "review": "a"},
        {"id": "#N/A", "review": "b", "column_3": "aside"},
        {"id": 3, "review": None},
    ]
    assert re.findall(r"row \d: \w+ \w+", capsys.readouterr().err) == [
        "row 2: a formula",
        "row 3: hidden and",
    ]


def test_a_sheet_can_be_named(read):
    data = xlsx(April=TABLE[:2])
    assert read(data, sheet="april") == ROWS[:1]
    with pytest.raises(CommandError, match='no sheet "May". It has: "Sheet", "April"'):
        read(data, sheet="May")
    with pytest.raises(CommandError, match="Drop --sheet"):
        read(b"review\nx", sheet="May")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (xlsx(April=TABLE), 'columns are in "Sheet", "April". Name one with --sheet'),
        (xlsx([["a"]], April=[["b"]]), "No visible one has"),
        (xlsx([]), "no rows"),
        (xlsx([["id", "reviews"], [1, "x"]]), r"Did you mean \{reviews\}"),
        (xlsx([["review", "review"], ["x", "y"]]), "two columns"),
        (xlsx([*TABLE, [3, "#REF!"]]), 'row 4: "review" is the error #REF!'),
        (xlsx([*TABLE, [None, "=B2"]]), "row 4: a formula has no stored value"),
        (edited(xlsx([*TABLE, [3, "=B2"]]), "<v ?/>|<v></v>", "<v>0</v>"), "row 4: a formula has no"),
        (xlsx([*TABLE, ["Total"]], merge=["A4:B4"]), "row 4: a merged cell"),
        (xlsx([*TABLE, ["review", "id"]]), "row 4: the header comes again"),
        (xlsx([["id", "kind"], [1, "review"], [2, "order"]]), "row 2: this looks like the header"),
        (xlsx([["Review"], ["review"], ["Good"]]), "row 2: this may be the header"),
        (xlsx()[:-30], "cannot be read as a workbook"),
        (edited(xlsx(), '<row r="3".*', ""), "cannot be read as a workbook"),
        (archive({"content.xml": ""}), r"OpenDocument file \(.ods\)"),
        (archive({"a.csv": "review\nx"}), "a zip archive"),
        (parquet({"review": ["x"]})[:-3], "cannot be read as Parquet"),
        (parquet({"text": ["x"]}), 'no column "review"'),
        (parquet({"review": pyarrow.array([], "string")}), "no rows"),
        (parquet({"review": [b"a", b"\xff"]}), 'row 2: "review" holds bytes that are not UTF-8'),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused(read, data, cause):
    with pytest.raises(CommandError, match=cause):
        read(data, name="a.parquet")


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx"])
def test_a_placeholder_is_not_taken_for_prompts(read, name):
    with pytest.raises(CommandError, match="cannot be read as"):
        read(b"oid sha256:4d7a\nsize 12345\n", None, name=name)


@pytest.mark.parametrize(
    ("package", "data"), [("pyarrow", parquet({"a": [1]})), ("openpyxl", xlsx())], ids=[0, 1]
)
def test_a_missing_extra_is_named(read, monkeypatch, package, data):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(CommandError, match=rf'needs {package}.*your clone.*pip install "\.\[tables\]"'):
        read(data)


def in_every_format(rows):
    names, text = list(rows[0]), io.StringIO()
    table = [names, *(list(row.values()) for row in rows)]
    csv.writer(text).writerows(table)
    lines = "".join(json.dumps(row, default=str) + "\n" for row in rows).encode()
    return {
        "a.csv": text.getvalue().encode(),
        "a.jsonl": lines,
        "a.jsonl.gz": gzip.compress(lines),
        "a.json": json.dumps(rows, default=str, indent=2, ensure_ascii=False).encode(),
        "a.parquet": parquet(pyarrow.Table.from_pylist(rows), row_group_size=2, write_page_checksum=True),
        "a.xlsx": xlsx(table),
    }


def random_rows(chance):
    makers = {
        "review": lambda: (
            "x" + "".join(chance.choices("ab0 ,;|\"'\n\t\\[]{}<&é語😀", k=chance.randrange(12)))
        ),
        "code": lambda: f"{chance.randrange(1000):05}",
        "count": lambda: chance.choice([None, chance.randint(-(10**12), 10**12)]),
        "price": lambda: chance.choice([None, chance.randrange(1, 9999, 2) / 8]),
        "day": lambda: datetime.date(1950, 1, 1) + datetime.timedelta(chance.randrange(40_000)),
    }
    names = ["review", *chance.sample(list(makers)[1:], chance.randrange(5))]
    chance.shuffle(names)
    return [{name: makers[name]() for name in names} for _ in range(chance.randint(1, 6))]


def test_one_table_gives_the_same_prompts_in_every_format(read):
    chance = random.Random(5)
    for _ in range(30):
        rows = random_rows(chance)
        template = "/".join(f"{{{name}}}" for name in rows[0])
        expected = ["/".join("" if value is None else str(value) for value in row.values()) for row in rows]
        for name, data in in_every_format(rows).items():
            assert read(data, template, name=name, prompts=True) == expected, (name, rows)


def test_a_cut_or_damaged_file_never_gives_fewer_rows(read):
    chance = random.Random(6)
    refused = []
    for _ in range(8):
        rows = random_rows(chance)
        files = in_every_format(rows)
        for name in ["a.jsonl.gz", "a.json", "a.parquet", "a.xlsx"] * 5:
            data, at = bytearray(files[name]), chance.randrange(len(files[name]))
            data[at:] = chance.choice([b"", bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]])
            try:
                assert len(read(data, name=name)) == len(rows)
            except CommandError as error:
                refused.append(name in error.message)
    assert (len(refused) > 80, all(refused)) == (True, True)
