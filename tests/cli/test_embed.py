"""`hfclient embed`."""

import datetime
import gzip
import json
import sqlite3
from decimal import Decimal
from pathlib import Path

import pytest

from hfclient.cli import embed as command
from hfclient.testing import FakeEndpoint
from tests.cli.support import only_line
from tests.support.fake import FakeServer, document

TOO_LONG = "This model's maximum context length is 8 tokens. However, you requested 9 tokens in the input."


def vector(text):
    return [float(len(text)), 0.1]


def answer(seen):
    texts = seen.body["input"]
    if any("long" in text for text in texts) and not seen.body.get("truncate_prompt_tokens"):
        return document({"error": {"message": TOO_LONG}}, 400)
    data = [{"index": index, "embedding": vector(text)} for index, text in enumerate(texts)]
    return document({"model": "m", "data": data, "usage": {"prompt_tokens": 1, "total_tokens": 1}})


def other_model(seen):
    data = [
        {"index": index, "embedding": vector(text)[::-1]} for index, text in enumerate(seen.body["input"])
    ]
    return document({"model": "m", "data": data})


@pytest.fixture
def embed(hfclient, at, server):
    server.script(answer)
    return lambda *arguments, **keywords: hfclient("embed", *arguments, *at, "--max-retries", 0, **keywords)


def rows(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text("utf-8").splitlines()]


def files():
    return sorted(path.name for path in Path().iterdir())


def sent(server):
    texts = [text for seen in server.posts for text in seen.body["input"]]
    server.seen.clear()
    return texts


def test_each_row_keeps_its_fields_and_gets_the_clients_vector(hfclient):
    Path("in.csv").write_text("id;Body;embedding\n007;A red kettle;old\n008;A lamp;old\n009;A lamp;old\n")
    with FakeEndpoint("vllm") as endpoint, endpoint.client() as client:
        options = ["--base-url", endpoint.url, "--column", "body", "--dimensions", 4]
        result = hfclient("embed", "in.csv", "-o", "out.jsonl", *options)
        vectors = client.embed(["A red kettle", "A lamp", "A lamp"], dimensions=4).vectors
    assert result.exit_code == 0, result.output
    assert "3 of 3 rows embedded, 0 failed" in result.stderr
    first = {"id": "007", "Body": "A red kettle", "input_embedding": "old"}
    assert rows()[0] == {**first, "embedding": vectors[0], "error": None}
    assert [row["embedding"] for row in rows()] == vectors
    assert files() == ["in.csv", "out.jsonl"]


@pytest.mark.parametrize(
    ("data", "options", "texts"),
    [
        (b"one, two\nthree\n", [], ["one, two", "three"]),
        (b'["a", "b"]', [], ["a", "b"]),
        (gzip.compress(b'{"prompt": "no", "text": "a"}\n{"prompt": 7}\n', mtime=0), [], ["a", "7"]),
        (b"title,body\nA,{b}\n", ["--template", "{title}: {body}"], ["A: {b}"]),
        (b"{a},b\nx,y\n", ["--column", "{a}"], ["x"]),
    ],
)
def test_which_text_is_embedded(embed, server, data, options, texts):
    result = embed("-", "-o", "-", *options, stdin=data)
    assert [json.loads(line)["embedding"] for line in result.stdout.splitlines()] == list(map(vector, texts))
    assert (sent(server), files()) == (texts, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "out.jsonl"], "It has: id, body. Name the one to embed with --column."),
        (["-o", "out.jsonl", "--column", "bdy"], 'Did you mean "body"?'),
        (["-o", "out.jsonl", "--column", "body", "--template", "{body}"], "Pass only one"),
        (["-o", "out.csv", "--column", "body"], "Name a .jsonl or .parquet file"),
        (["-o", "out.npy", "--column", "body"], "Name a .jsonl or .parquet file"),
        (["-o", "out.jsonl", "--column", "body", "--checkpoint", "in.csv"], "is the input too"),
        (["-o", "out.jsonl", "--column", "body", "--dimensions", 0], "--dimensions"),
    ],
)
def test_bad_arguments_send_and_write_nothing(embed, server, options, message):
    Path("in.csv").write_text("id,body\n1,a\n")
    assert message in only_line(embed("in.csv", *options), 2)
    assert (server.posts, files()) == ([], ["in.csv"])


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_an_empty_or_long_row_fails_alone_and_is_named(embed, server, name):
    import pyarrow.parquet

    def outcomes(name):
        found = rows(name) if name.endswith("jsonl") else pyarrow.parquet.read_table(name).to_pylist()
        return [row["error"].partition(":")[0] if row["error"] else row["embedding"][0] for row in found]

    Path("in.csv").write_text("id,text\n1,a\n2,too long\n3, \n4,bb\n")
    result = embed("in.csv", "-o", name)
    assert result.exit_code == 1
    assert "first failure is on line 3: ContextOverflow" in result.stderr
    assert "--truncate" in result.stderr
    assert outcomes(name) == [1, "ContextOverflow", "UsageError", 2]

    sent(server)
    assert "line 4: UsageError: The row's text is empty" in embed("in.csv", "-o", name, "--truncate").stderr
    assert sent(server) == ["too long", "a"]
    assert outcomes(name) == [1, 8, "UsageError", 2]

    # The cut text's vector is not used without the flag, and the worse run does not replace the better.
    assert "is left as it was" in embed("in.csv", "-o", name).stderr
    assert outcomes(name.replace(".", ".partial."))[1] == "ContextOverflow"
    assert outcomes(name)[1] == 8


def test_a_run_that_stops_keeps_the_output_and_resumes(embed, server, monkeypatch):
    monkeypatch.setattr(command, "_CALL_ROWS", 2)
    Path("in.txt").write_text("a\nb\nc\nd\ne\n")
    Path("out.jsonl").write_text("earlier")
    server.script(answer, document({"error": "Broken"}, 500))
    assert "Run the same command again" in only_line(embed("in.txt", "-o", "out.jsonl"), 3)
    assert Path("out.jsonl").read_text() == "earlier"

    server.script(other_model)
    assert "must not mix" in only_line(embed("in.txt", "-o", "out.jsonl"), 3)

    server.script(answer)
    sent(server)
    assert embed("in.txt", "-o", "out.jsonl").exit_code == 0
    assert sent(server) == ["c", "d", "a", "e", "a"]  # the stored "a" shows that the model is the same
    assert [row["prompt"] for row in rows()] == list("abcde")
    assert files() == ["in.txt", "out.jsonl"]


def test_replicas_share_a_file_if_their_vectors_agree(hfclient, server, monkeypatch):
    monkeypatch.setattr(command, "_CALL_ROWS", 2)
    Path("in.txt").write_text("\n".join("abcdefgh"))
    with FakeServer() as second:
        options = ["in.txt", "-o", "out.jsonl", "-m", "m", "--base-url", f"{server.url},{second.url}"]
        server.script(answer), second.script(answer)
        assert hfclient("embed", *options).exit_code == 0
        assert len(rows()) == 8
        assert second.posts
        second.script(other_model)
        assert "must not mix" in only_line(hfclient("embed", *options), 3)


def test_a_named_checkpoint_is_kept_and_serves_only_its_own_settings(embed, hfclient, server):
    options = ["-", "-o", "-", "--checkpoint", "vectors.db"]
    for more, texts in (([], ["a"]), ([], []), (["--dimensions", 2], ["a"])):
        assert embed(*options, *more, stdin="a").exit_code == 0
        assert sent(server) == texts
    hfclient("embed", *options, "--base-url", server.url, "-m", "other", "--dialect", "vllm", stdin="a")
    assert sent(server) == ["a"]

    database = sqlite3.connect("vectors.db")
    database.execute("BEGIN EXCLUSIVE")
    assert "Another run" in only_line(embed(*options, stdin="a"), 2)
    database.close()


def test_another_file_is_not_taken_for_a_checkpoint(embed):
    database = sqlite3.connect("shop.db")
    database.execute("CREATE TABLE vectors (a)")
    database.close()
    Path("notes").write_text("x")
    Path("answers").write_text('{"format": "hfclient-checkpoint"}\n' * 10)
    for name in ("shop.db", "notes", "answers"):
        before = Path(name).read_bytes()
        assert "not a checkpoint" in only_line(embed("-", "-o", "-", "--checkpoint", name, stdin="a"), 2)
        assert Path(name).read_bytes() == before


def test_a_refusal_leaves_no_file(embed, server):
    server.script(document({"error": "Invalid key"}, 401))
    assert "AuthError" in only_line(embed("-", "-o", "out.parquet", stdin="a"), 4)
    assert files() == []


def test_parquet_keeps_its_columns_types(embed, monkeypatch):
    import pyarrow.parquet

    monkeypatch.setattr("hfclient.cli.vectors.writer._GROUP_ROWS", 2)
    texts = ["a", "bb", "ccc", "dddd", "eeeee"]
    others = {"day": datetime.date(2024, 3, 1), "total": Decimal("1.50"), "raw": b"\xff", "tags": [1]}
    table = pyarrow.table({"text": texts} | {name: [value] * 5 for name, value in others.items()})
    pyarrow.parquet.write_table(table, "in.parquet", row_group_size=3)
    assert embed("-", "-o", "out.parquet", stdin=Path("in.parquet").read_bytes()).exit_code == 0
    out = pyarrow.parquet.read_table("out.parquet")
    assert out.select(table.column_names).equals(pyarrow.parquet.read_table("in.parquet"))
    assert out["embedding"].type == pyarrow.list_(pyarrow.float32())
    assert out["embedding"].to_pylist() == [pytest.approx(vector(text)) for text in texts]


def test_json_becomes_parquet_with_no_value_changed(embed):
    import pyarrow.parquet

    first = {"text": "a", "n": 1, "x": 1, "id": 2**60 + 1, "mixed": 1, "ok": True, "tags": ["é"]}
    second = {"text": "b", "n": 2**60 + 1, "x": 0.5, "id": 0.5, "mixed": "one", "late": None}
    Path("in.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(second)}\n")
    assert embed("in.jsonl", "-o", "out.parquet").exit_code == 0
    assert pyarrow.parquet.read_table("out.parquet").drop_columns(["embedding", "error"]).to_pydict() == {
        "text": ["a", "b"],
        "n": [1, 2**60 + 1],
        "x": [1.0, 0.5],
        "id": [str(2**60 + 1), "0.5"],
        "mixed": ["1", "one"],
        "ok": [True, None],
        "tags": ['["é"]', None],
        "late": [None, None],
    }
