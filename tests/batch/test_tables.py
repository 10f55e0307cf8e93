"""`batch` over tables, columns and dicts, with `template=` and `system=`."""

import collections
import dataclasses
import datetime
import io
import json
import random
import sqlite3
import subprocess
import sys
from decimal import Decimal

import pydantic
import pytest
from click.testing import CliRunner

from hfclient import AsyncClient, Client, Image, Quoted, UsageError
from hfclient.batch.tables import SLICE_ROWS
from hfclient.cli import main
from tests.batch.parts import asked, echo, run, said
from tests.support.fake import says

IN_MEMORY = ["pandas", "pandas-arrow", "polars", "arrow", "record-batch", "dataset", "dataset-numpy"]
KINDS = [*IN_MEMORY, "lazy", "reader", "stream"]


@pytest.fixture
def client(server):
    with Client("m", base_url=server.script(echo).url, dialect="vllm") as client:
        yield client


def make(kind, columns):
    import datasets
    import pandas
    import polars
    import pyarrow

    table = pyarrow.table(columns)
    return {
        "pandas": lambda: table.to_pandas(integer_object_nulls=True, maps_as_pydicts="strict"),
        "pandas-arrow": lambda: table.to_pandas(types_mapper=pandas.ArrowDtype),
        "polars": lambda: polars.from_arrow(table),
        "lazy": lambda: polars.from_arrow(table).lazy(),
        "arrow": lambda: table,
        "record-batch": lambda: table.to_batches()[0],
        "reader": lambda: table.to_reader(max_chunksize=2),
        "dataset": lambda: datasets.Dataset(table),
        "dataset-numpy": lambda: datasets.Dataset(table).with_format("numpy"),
        "stream": lambda: datasets.Dataset(table).to_iterable_dataset().with_format("pandas"),
    }[kind]()


def typed_columns():
    import pyarrow

    return {
        "Note": ["a {count} b", None, "  "],
        "count": [2**60 + 1, None, None],
        "share": pyarrow.array([0.1, float("nan"), None], pyarrow.float32()),
        "paid": [True, False, None],
        "day": [datetime.date(2024, 3, 1), None, None],
        "at": pyarrow.array([datetime.datetime(2024, 3, 1, 12, 30), None, None], pyarrow.timestamp("ns")),
        "total": [Decimal("12.50"), None, None],
        "tags": [["é", None], [], None],
        "who": [{"name": "Ana", "city": None}, None, None],
        "raw": [b"text", None, None],
        "unused": [b"\xff", None, None],
    }


TEMPLATE = "{note}|{count}|{share}|{paid}|{day}|{at}|{total}|{tags}|{who}|{raw} {{}}"
PROMPTS = [
    'a {count} b|1152921504606846977|0.1|true|2024-03-01|2024-03-01 12:30:00|12.50|["é", null]|'
    '{"name": "Ana"}|text {}',
    "|||false||||[]|| {}",
    UsageError,
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_has_the_prompts_and_the_checkpoint_of_its_file(client, server, kind, tmp_path):
    import pyarrow.parquet

    items = run(client, make(kind, typed_columns()), template=TEMPLATE, system="Be brief.")
    assert said(items) == PROMPTS
    assert items[2].error.code == "empty_row"
    assert {seen.body["messages"][0]["content"] for seen in server.posts} == {"Be brief."}

    pyarrow.parquet.write_table(pyarrow.table(typed_columns()), tmp_path / "in.parquet")
    flags = ["-m", "m", "--base-url", server.url, "--template", TEMPLATE, "--system", "Be brief."]
    CliRunner().invoke(main, ["batch", str(tmp_path / "in.parquet"), "-o", str(tmp_path / "out"), *flags])
    settings = {"template": TEMPLATE, "system": "Be brief.", "checkpoint": tmp_path / "out.checkpoint"}
    items = run(client, make(kind, typed_columns()), **settings)
    assert [item.resumed for item in items] == [True, True, False]


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_column_is_named_at_the_call(client, kind):
    with pytest.raises(UsageError, match=r'no column "reveiw".*Did you mean \{review\}\?') as caught:
        client.batch(make(kind, {"review": ["a"]}), template="{reveiw}")
    assert caught.value.code == "missing_column"
    with pytest.raises(UsageError, match=r'It has: id, text\. Name one, as in template="\{text\}"'):
        client.batch(make(kind, {"id": [1], "text": ["a"]}))


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow", "dataset"])
def test_without_a_template_rows_bring_their_prompts_as_in_a_file(client, server, kind):
    columns = {
        "prompt": ["a", None],
        "messages": [None, [{"role": "User", "content": "b"}]],
        "system": ["Row.", None],
    }
    assert said(run(client, make(kind, columns), system="All.", concurrency=1)) == ["a", "b"]
    assert [seen.body["messages"][0]["content"] for seen in server.posts] == ["All.\n\nRow.", "All."]


@pytest.mark.parametrize("kind", IN_MEMORY)
def test_a_checkpoint_of_other_prompts_is_refused(client, kind, tmp_path, capsys):
    table, path = make(kind, {"text": ["a", "b"]}), tmp_path / "answers"
    run(client, table, template="{text}", checkpoint=path, progress=True)
    assert "2/2" in capsys.readouterr().err
    for changed in ({"template": "Say {text}"}, {"template": "{text}", "system": "Hi"}):
        with pytest.raises(UsageError, match="other inputs"):
            run(client, table, checkpoint=path, **changed)
    assert all(item.resumed for item in run(client, ["b", "a"], checkpoint=path))


@pytest.mark.parametrize("kind", KINDS)
def test_slices_keep_the_order_and_an_empty_table_has_no_items(kind):
    import pyarrow

    from hfclient.backends.runtimes import run_sync
    from hfclient.batch.source import END, BatchSource

    def read(table):
        source = BatchSource(table, "{n}", may_await=False)
        return [turns[0]["content"] for turns in iter(lambda: run_sync(source.read()), END)]

    numbers = list(range(2 * SLICE_ROWS + 1))
    assert read(make(kind, {"n": numbers})) == list(map(str, numbers))
    if kind not in ("record-batch", "stream"):  # which cannot be made empty here
        assert read(make(kind, {"n": pyarrow.array([], pyarrow.int64())})) == []


def test_a_stream_is_read_only_as_far_as_it_is_needed(client):
    import datasets
    import polars
    import pyarrow

    def endless():
        while True:
            yield {"text": "a"}

    batches = (pyarrow.RecordBatch.from_pylist([row]) for row in endless())
    for stream in (
        pyarrow.RecordBatchReader.from_batches(pyarrow.schema({"text": pyarrow.string()}), batches),
        datasets.IterableDataset.from_generator(endless),
        polars.LazyFrame({"text": ["a"] * 100_000}),
        endless(),
    ):
        items = client.batch(stream, template="{text}", progress=False, concurrency=1)
        assert said([next(items)]) == ["a"]
        items.close()


def test_pandas_own_types_and_labels(client):
    import numpy
    import pandas

    frame = pandas.DataFrame(
        {
            0: [1, 2],
            "x": [0.5, 1.0],
            "n": pandas.array([3, pandas.NA], dtype="Int64"),
            "kind": pandas.Categorical([None, 7]),
            "at": pandas.to_datetime(["2024-03-01", None]),
            "took": pandas.to_timedelta([None, "90s"]),
            "any": [{"n": numpy.int8(1), "gap": pandas.NaT}, numpy.array(["2024-03-01"], "datetime64[ns]")],
        },
        index=pandas.Index([9, 9], name="id"),
    )
    items = run(client, frame, template="{id}|{0}|{x}|{n}|{kind}|{at}|{took}|{any}")
    assert said(items) == ['9|1|0.5|3||2024-03-01||{"n": 1}', '9|2|1.0||7||0:01:30|["2024-03-01"]']
    assert [item.index for item in items] == [0, 1]

    twice = pandas.DataFrame([["a", "b", "c"]], columns=["note", "note", "text"])
    assert said(run(client, twice, template="{text}")) == ["c"]
    for frame in (twice, twice.set_axis(["NOTE", "Note", "text"], axis=1)):
        with pytest.raises(UsageError, match="Rename one"):
            client.batch(frame, template="{note}")
    nested = twice.set_axis(pandas.MultiIndex.from_tuples([("a", "x"), ("a", "y"), ("b", "")]), axis=1)
    assert said(run(client, nested, template="{a_y}{b}")) == ["bc"]


def test_a_column_fills_a_template_of_one_name(client):
    import pandas
    import polars
    import pyarrow

    values = ["a", None]
    columns = [pandas.Series(values, index=[5, 5]), polars.Series(values), pyarrow.chunked_array([values])]
    for column in [*columns, make("dataset", {"text": values})["text"], values]:
        assert said(run(client, column)) == ["a", UsageError]
        assert said(run(client, column, template="Say {text}")) == ["Say a", UsageError]
    assert said(run(client, values, template="{a} {b}")) == [UsageError] * 2


def test_rows_of_fields(client, server):
    import numpy

    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    rows = [
        {"other": 1},
        {"text": {"b", "a"}},
        collections.namedtuple("Row", "text")("tuple"),
        dataclasses.make_dataclass("Row", ["text"])("dataclass"),
        pydantic.create_model("Row", text=str)(text="model"),
        numpy.array([(1, "record")], [("id", int), ("text", "U9")])[0],
        database.execute("select 7 as text").fetchone(),
        {"text": Decimal("NaN")},
        {"text": b"\xff"},
        {"text": object()},
        [{"role": "user", "content": "Hi"}],
    ]
    database.close()
    items = run(client, rows, template="{text}")
    outcomes = [item.error.code if item.error else said([item])[0] for item in items]
    assert outcomes == [
        *("missing_column", '["a", "b"]', "tuple", "dataclass", "model", "record", "7"),
        *("empty_row", "invalid_cell", "invalid_cell", "invalid_row"),
    ]
    asked(server)
    with pytest.raises(UsageError, match="Did you mean"):
        client.batch([{"text": "a"}], template="{txt}")
    with pytest.raises(UsageError, match="Did you mean"):
        run(client, iter([{"text": "a"}, {"txt": "b"}]), template="{txt}")
    assert "template=" in run(client, [{"text": "a"}])[0].error.hint
    assert not server.posts


def test_any_cell_comes_through_as_text(client):
    chance = random.Random(0)
    cells = [
        "x" + "".join(chance.choices(["{", "}", "{a}", "{b}", "%s", "\\1", "\n"], k=6)) for _ in range(20)
    ]
    rows = [{"a": cell, "b": 1} for cell in cells]
    assert said(run(client, rows, template="{a}{b}")) == [f"{cell}1" for cell in cells]


def test_a_dataset_gives_class_names_and_keeps_its_transform_and_order(client):
    import datasets

    label = datasets.ClassLabel(names=["bad", "good"])
    features = datasets.Features({"one": label, "all": datasets.Sequence(label)})
    dataset = datasets.Dataset.from_dict({"one": [1, -1], "all": [[0], [0, 1]]}, features).select([1, 0])
    for same in (dataset, dataset.with_format("pandas", columns=["one"]), dataset.to_iterable_dataset()):
        assert said(run(client, same, template="{one} {all}")) == [' ["bad", "good"]', 'good ["bad"]']
    changed = dataset.with_transform(lambda rows: {"prompt": [f"is {one}" for one in rows["one"]]})
    assert said(run(client, changed)) == ["is -1", "is 1"]
    with pytest.raises(UsageError, match=r'dataset\["test"\]'):
        client.batch(datasets.DatasetDict({"test": dataset}), template="{one}")


def test_pictures_go_before_the_text_and_a_row_without_its_own_fails(client, server, tmp_path):
    import datasets
    import pandas
    import PIL.Image

    picture, file = PIL.Image.new("RGB", (2, 2)), io.BytesIO()
    picture.save(file, "PNG")
    picture.save(tmp_path / "a.png")
    data = file.getvalue()
    stored = [None, {"bytes": data, "path": None}, {"bytes": None, "path": str(tmp_path / "a.png")}]
    stored += [{"bytes": data[:30], "path": None}, {"bytes": None, "path": str(tmp_path / "gone.png")}]
    features = datasets.Features({"ask": datasets.Value("string"), "image": datasets.Image()})
    dataset = datasets.Dataset.from_dict({"ask": ["What?"] * 5, "image": stored}, features)
    frame = pandas.DataFrame({"ask": "What?", "image": [None, picture, [Image(data)], data[:30], stored[3]]})
    server.script(says("A square."))
    for table in (dataset, dataset.to_iterable_dataset(), frame):
        items = run(client, table, template="{ask}{image}")
        codes = [item.error and item.error.code for item in items]
        assert codes == ["empty_row", None, None, "invalid_image", "invalid_image"]
    contents = [seen.body["messages"][0]["content"] for seen in server.posts]
    assert [(first["type"], last["text"]) for first, last in contents] == [("image_url", "What?")] * 6


def test_the_system_message_joins_a_conversations_own_and_is_never_quoted(client, server):
    own = [{"role": "system", "content": "Own."}, {"role": "user", "content": "b"}]
    run(client, ["a", own, iter(own)], system="All {x}.", concurrency=1)
    firsts = [seen.body["messages"][0]["content"] for seen in server.posts]
    assert firsts == ["All {x}.", "All {x}.\n\nOwn.", "All {x}.\n\nOwn."]
    assert own[0]["content"] == "Own."

    server.script(says(json.dumps(["Oslo"])))
    rows = [{"city": "Oslo"}, {"city": "Rome"}]
    found, invented = run(
        client, rows, template="In {city}", system="Oslo", response_format=list[Quoted[str]]
    )
    assert found.result.evidence["/0"].span == (3, 7)
    assert invented.error is not None


def test_bad_settings_are_refused_at_the_call(client):
    for keywords in ({"template": "No column"}, {"template": ""}, {"template": len}, {"system": ["Hi"]}):
        with pytest.raises(UsageError, match=next(iter(keywords))):
            client.batch([{"text": "a"}], **keywords)


def test_the_async_client_takes_tables_and_async_rows(server):
    import anyio

    async def rows():
        yield {"text": "a"}

    async def both():
        async with AsyncClient("m", base_url=server.script(echo).url) as client:
            for source in (rows(), make("polars", {"text": ["a"]})):
                items = client.batch(source, template="Say {text}", system="Hi", progress=False)
                assert said([item async for item in items]) == ["Say a"]

    anyio.run(both)


def test_a_ray_actor_takes_a_template(client):
    from hfclient.batch.datasets import Answer

    actor = Answer(lambda: client, "prompt", "", {"template": "Say {n}", "system": "Hi"})
    answered, empty = actor(make("arrow", {"n": [1, None]})).to_pylist()
    assert answered["text"] == '{"said": "Say 1"}'
    assert "empty" in empty["error"]


def test_pandas_needs_no_other_library():
    code = """
import sys
from hfclient.testing import FakeEndpoint
endpoint = FakeEndpoint()
assert next(endpoint.client().batch([{"a": 1}], template="{a}")).result
assert not sys.modules.keys() & {"numpy", "pandas", "polars", "pyarrow", "datasets"}
sys.modules.update(pyarrow=None, polars=None, datasets=None, narwhals=None)
import pandas
assert next(endpoint.client().batch(pandas.DataFrame({"a": ["b"]}), template="{a}")).result
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def prompts(server):
    return [post.body["messages"][-1]["content"] for post in server.posts]


@pytest.mark.parametrize("kind", ["pandas", "polars", "record-batch"])
def test_chunks_are_refused_and_a_progress_bar_is_seen_through(client, server, kind):
    from tqdm import tqdm

    table = make(kind, {"text": ["a"]})
    with pytest.raises(UsageError, match="in place of each row"):
        list(client.batch(iter([table]), template="Rate {text}"))
    list(client.batch(tqdm(table, disable=True), template="Rate {text}"))
    assert prompts(server) == ["Rate a"]


def test_an_object_gives_its_attribute_and_never_its_repr(client, server):
    import types

    import numpy

    rows = [types.SimpleNamespace(text="a", label="secret"), types.SimpleNamespace(label="secret")]
    items = list(client.batch([*rows, numpy.array(["b", "secret"])], template="Rate {text}"))
    assert [item.error and item.error.code for item in items] == [None, "missing_column", "invalid_row"]
    assert prompts(server) == ["Rate a"]


def test_a_date_that_python_cannot_hold_is_named(client):
    import pyarrow

    with pytest.raises(UsageError, match="rows 0 to 127 cannot be read"):
        list(client.batch(pyarrow.table({"day": pyarrow.array([2**30], "date32")}), template="{day}"))
