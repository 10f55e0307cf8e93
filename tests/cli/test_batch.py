"""`hfclient batch`, from a file to a file."""

import csv
import gzip
import json
import os
import resource
import signal
import threading
from pathlib import Path

import pytest

from hfclient import ConnectionFailed
from hfclient.batch.lines import LineFile, disk_error
from hfclient.cli import refusals
from hfclient.cli.errors import with_hint
from tests.cli.support import PERSON, only_line, started, terminal
from tests.support.fake import HOLD, Answer, document, says
from tests.support.parts import Person


def prompt_of(seen):
    return seen.body["messages"][-1]["content"]


def echo(seen):
    return says(prompt_of(seen))


def rows(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text("utf-8").splitlines()]


def cells(name="out.csv", **dialect):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, **dialect))


@pytest.fixture
def batch(hfclient, at, server):
    server.script(echo)

    def run(name, content, *options, out="out.jsonl"):
        Path(name).write_text(content, "utf-8")
        return hfclient("batch", name, "-o", out, *at, *options)

    return run


def test_rows_keep_their_fields_and_their_order(batch, server):
    second_asked = threading.Event()

    def first_answers_last(seen):
        if prompt_of(seen) == "Hi":
            second_asked.wait(120)
        second_asked.set()
        return echo(seen)

    server.script(first_answers_last)
    own = [{"role": "System ", "content": "Own."}, {"role": "user", "content": "Yo"}]
    given = [{"id": "007", "prompt": "Hi", "cut": "\ud83d"}, {"messages": own, "tags": [1.5, None]}]
    result = batch("in.jsonl", "\n".join(map(json.dumps, given)), "--system", "Shared.")
    assert rows() == [
        given[0] | {"text": "Hi", "parsed": None, "error": None},
        given[1] | {"text": "Yo", "parsed": None, "error": None},
    ]
    assert only_line(result, 0).startswith("2 of 2 rows answered, 0 failed; 10 tokens")
    assert {seen.body["messages"][0]["content"] for seen in server.posts} == {"Shared.", "Shared.\n\nOwn."}
    assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl", "out.jsonl.checkpoint"]


def test_a_rows_system_message_is_sent(batch, server):
    batch("in.csv", "System,prompt\nBe brief.,Hi\n")
    assert server.posts[0].body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
    ]


def test_a_filtered_answer_fails_and_is_kept(batch, server):
    server.script(says("Half", "content_filter"))
    assert batch("in.txt", "Hi").exit_code == 1
    assert (rows()[0]["text"], "content filter" in rows()[0]["error"]) == ("Half", True)


def test_no_formula_hides_behind_a_semicolon(batch):
    batch("in.txt", "x;=1+1\nx;-SUM(A1)\na; b;-1", out="out.csv")
    assert [row[1] for row in cells()[1:]] == ["x;'=1+1", "x;'-SUM(A1)", "a; b;-1"]


@pytest.mark.parametrize("out", ["out.csv", "out.tsv"])
def test_no_formula_appears_whichever_separator_opens_the_table(batch, out):
    formulas = ["=1+1", "@SUM(1)", "-2+3", "+cmd|' /C x'!A0", '"=1"', " =1", "- A(1)", "-1,5+x|y!z", "＝1"]
    texts = [f"Summary:{gap}{formula};\nend" for gap in [*",;|\t\n\r", "\r\n"] for formula in formulas]
    batch("in.json", json.dumps(texts), out=out)
    for delimiter in ",;|\t":
        starts = {cell.lstrip()[:4] for row in cells(out, delimiter=delimiter) for cell in row}
        assert {start for start in starts if start.startswith((*"=@+-＝",))} <= {"-1"}
    own = cells(out, delimiter="," if out == "out.csv" else "\t")
    assert [row[1].replace("'", "") for row in own[1:]] == [text.replace("'", "") for text in texts]


def test_lists_rules_and_numbers_are_not_taken_for_formulas(batch):
    text = "Pros:\n- Quiet (mostly)!\n- **Cheap**, - so\n---\n|a|b|\n|---|:--|\n-5\n[1,-2], @ana"
    batch("in.json", json.dumps([text]), out="out.tsv")
    assert cells("out.tsv", delimiter="\t")[1][1] == text


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
def test_cut_rows_are_marked_also_when_they_come_from_the_checkpoint(batch, server, out):
    server.script(lambda seen: says("x", prompt_of(seen)))
    for _ in range(2):
        result = batch("in.txt", "stop\nlength\ncontent_filter", out=out)
        assert "1 failed, 2 cut short;" in result.stderr
        if out == "out.csv":
            assert cells()[0] == ["prompt", "text", "error", "finish_reason"]
            assert [row[-1] for row in cells()[1:]] == ["", "length", "content_filter"]
        else:
            assert [row.get("finish_reason", "-") for row in rows()] == ["-", "length", "content_filter"]
    assert sorted(map(prompt_of, server.posts)) == ["content_filter", "content_filter", "length", "stop"]


def test_the_mark_gives_way_to_an_input_column_and_spares_a_whole_value(batch, server):
    server.script(lambda seen: says(prompt_of(seen), "length"))
    batch("in.csv", "prompt,finish_reason\n{},mine\n{,mine", "--schema", '{"type": "object"}')
    marks = [(row["finish_reason"], row.get("output_finish_reason")) for row in rows()]
    assert marks == [("mine", None), ("mine", "length")]


def numbered(count):
    return "".join(f"{number}\n" for number in range(count))


def refusing(is_bad):
    def answer(seen):
        return document({"error": f"No: {prompt_of(seen)}"}, 400) if is_bad(prompt_of(seen)) else echo(seen)

    return answer


@pytest.mark.parametrize("good", [0, 5])
def test_the_same_refusal_on_every_row_stops_the_run(batch, server, good):
    Path("out.jsonl").write_text("old")
    server.script(*[echo] * good, refusing(lambda prompt: True))
    message = only_line(batch("in.txt", numbered(300), "--concurrency", 1), 4)
    assert ("10 rows in a row" in message, "--keep-going" in message) == (True, True)
    assert (len(server.posts) < 100, Path("out.jsonl").read_text()) == (True, "old")
    assert "0 of 15" in batch("in.txt", numbered(15), "--keep-going", out="all.jsonl").stderr
    assert len(rows("all.jsonl")) == 15


def test_a_run_of_bad_rows_does_not_stop_it(batch, server):
    server.script(refusing(lambda prompt: prompt.isdigit() and int(prompt) < 25))
    for resumed in ("", " (5 in an earlier run)"):
        assert f"5 of 30 rows answered{resumed}, 25 failed" in batch("in.txt", numbered(30)).stderr
        assert len(rows()) == 30


def test_a_run_that_nothing_answers_stops_even_if_the_probe_passes(batch, server, monkeypatch):
    monkeypatch.setattr(refusals, "_MAX_UNANSWERED", 15)
    server.script(refusing(str.isdigit))
    assert "none was answered" in only_line(batch("in.txt", numbered(30)), 4)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_failed_run_replaces_only_a_worse_output(batch, server, suffix):
    def run(bad):
        Path(f"out.{suffix}.checkpoint").unlink(missing_ok=True)
        server.script(refusing(lambda prompt: prompt in bad))
        return batch("in.txt", "a\nb\nc", out=f"out.{suffix}").stderr

    assert f"Wrote out.{suffix}" in run("ab")
    assert f"Wrote out.{suffix}" in run("a")
    assert f"Wrote out.partial.{suffix}" in run("abc")
    assert f"Wrote out.{suffix}" in run("")
    good = Path(f"out.{suffix}").read_bytes()
    assert f"out.{suffix} is left as it was" in run("b")
    assert Path(f"out.{suffix}").read_bytes() == good
    assert Path(f"out.partial.{suffix}").read_text("utf-8").count("No: b") == 1


def test_a_stopped_run_with_no_checkpoint_gives_up_the_rows_that_it_has(batch, server):
    server.script(echo, document({"error": "No credit"}, 402))
    result = batch("in.txt", "a\nb\nc\n", "--concurrency", 1, out="-")
    assert (result.exit_code, json.loads(result.stdout)["text"]) == (4, "a")
    assert "only the first 1 row" in result.stderr


def test_rows_that_moved_are_not_asked_again(batch, server):
    batch("in.txt", "a\nb\nc\n")
    assert "(2 in an earlier run)" in only_line(batch("in.txt", "c\nx\nb\n"), 0)
    assert ([row["text"] for row in rows()], len(server.posts)) == (["c", "x", "b"], 4)


@pytest.mark.parametrize(
    ("prompt", "answer", "named"),
    [("x" * 9000, "", "A temporary file in"), ("x", "x" * 9000, "checkpoint"), ("x" * 900, "", "out.jsonl:")],
    ids=["rows", "checkpoint", "output"],
)
def test_a_full_disk_names_the_file_and_spares_the_old_output(hfclient, at, server, prompt, answer, named):
    server.script(says(answer))
    Path("out.jsonl").write_text("old")
    Path("in.jsonl").write_text(json.dumps({"prompt": prompt, "pad": "\1" * 900}))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, before[1]))
    try:
        result = hfclient("batch", "in.jsonl", "-o", "out.jsonl", *at)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert named in only_line(result, 1)
    assert Path("out.jsonl").read_text() == "old"
    assert not list(Path().glob(".*"))


def test_a_hint_for_one_cause_is_not_replaced_by_the_general_one():
    error = ConnectionFailed("No answer.", code="tls_failed", hint="Set SSL_CERT_FILE.")
    assert with_hint(error) == "No answer. Set SSL_CERT_FILE."


def test_a_full_disk_is_not_the_endpoints_fault(batch, monkeypatch):
    def append(*_):
        raise disk_error("The checkpoint", OSError(28, "No space left on device"))

    monkeypatch.setattr(LineFile, "append", append)
    assert "No space" in only_line(batch("in.txt", "Hi"), 1)


def test_one_ctrl_d_ends_typed_rows(at, server):
    server.script(echo)
    with terminal("batch", "-", "-o", "-", *at) as screen:
        screen.type("Hi\n\x04")
        assert screen.finish() == 0
    assert b'"text": "Hi"' in screen.screen


def test_no_input_column_is_overwritten(batch):
    result = batch("in.csv", "text,input_text,error\na,b,c\n", "--template", "Say {text}")
    ours = {"text": "Say a", "parsed": None, "error": None}
    assert rows() == [{"input_input_text": "a", "input_text": "b", "input_error": "c"} | ours]
    assert 'kept as "input_error"' in result.stderr


def test_a_table_has_a_column_for_each_field_and_no_formula(batch, server):
    answer = {"name": '=HYPERLINK("x")', "age": -5, "text": " @SUM(1)", "tags": ["é"]}
    server.script(says(json.dumps(answer)))
    either = [{"$ref": "#/$defs/person"}, {"properties": {"text": {}, "tags": {}}}]
    schema = json.dumps({"$defs": {"person": PERSON}, "allOf": either})
    batch("in.csv", "=id;name;prompt\n007;-2+3;+Hi\n", "--schema", schema, out="out.csv")
    assert dict(zip(*cells(), strict=True)) == {
        "'=id": "007",
        "input_name": "'-2+3",
        "prompt": "'+Hi",
        "name": '\'=HYPERLINK("x")',
        "age": "-5",
        "parsed.text": "' @SUM(1)",
        "tags": '["é"]',
        "text": json.dumps(answer),
        "error": "",
    }


def test_a_table_of_answers_that_are_not_objects(batch):
    batch("in.jsonl", '{"prompt": "1"}\n{"prompt": "2", "b": true}', "--schema", "builtins:int", out="o.tsv")
    assert cells("o.tsv", delimiter="\t") == [
        ["prompt", "b", "parsed", "text", "error"],
        ["1", "", "1", "1", ""],
        ["2", "true", "2", "2", ""],
    ]


def test_failed_rows_fail_alone_and_only_they_are_asked_again(batch, server):
    server.script(lambda seen: document({"error": "No"}, 400) if prompt_of(seen) == "2" else echo(seen))
    result = batch("in.csv", "id,prompt\na,1\nb,2\nc,\nd,4\ne,x\n", "--regex", "[0-9]")
    assert (result.exit_code, len(server.posts)) == (1, 4)
    assert "2 of 5 rows answered, 3 failed" in result.stderr
    assert "line 3: BadRequest" in result.stderr
    assert [row["parsed"] or row["error"].partition(":")[0] for row in rows()] == [
        *("1", "BadRequest", "UsageError", "4", "OutputInvalid")
    ]
    server.script(echo)
    result = batch("in.csv", "id,prompt\na,1\nb,2\nc,3\nd,4\ne,5\n", "--regex", "[0-9]")
    assert "5 of 5 rows answered (2 in an earlier run)" in only_line(result, 0)
    assert sorted(map(prompt_of, server.posts[4:])) == ["2", "3", "5"]
    assert [row["text"] for row in rows()] == list("12345")


def test_a_doomed_run_leaves_the_old_output_and_resumes(batch, server):
    Path("out.jsonl").write_text("old")
    os.chmod("out.jsonl", 0o600)
    server.script(echo, document({"error": "No credit"}, 402))
    assert "same command again" in only_line(batch("in.txt", "a\nb\nc\n", "--concurrency", 1), 4)
    assert Path("out.jsonl").read_text() == "old"
    server.script(echo)
    assert batch("in.txt", "a\nb\nc\n", "--concurrency", 1).exit_code == 0
    assert list(map(prompt_of, server.posts)) == ["a", "b", "b", "c"]
    assert (len(rows()), os.stat("out.jsonl").st_mode & 0o777) == (3, 0o600)


@pytest.mark.parametrize(
    ("content", "options"), [("c\nd\n", []), ("a\nb\n", ["--system", "x"]), ("a\nb\n", ["--seed", 1])]
)
def test_another_job_is_not_mixed_in(batch, server, content, options):
    batch("in.txt", "a\nb\n")
    assert "delete" in only_line(batch("in.txt", content, *options), 2)
    assert (len(server.posts), [row["text"] for row in rows()]) == (2, ["a", "b"])


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ('{"prompt": "a"}\n' * 500 + "{", [], "line 501"),
        (
            '{"prompt": "a"}\n{"messages": [{"content": "b"}]}',
            [],
            'line 2: messages[0] must be a dict with a "role".',
        ),
        ('{"prompt": "a", "b": ' + "[" * 400 + "]" * 400 + "}", [], "nested too deeply"),
        ('{"prompt": ""}', [], "only empty prompts"),
        ("\n", [], "no rows"),
        ('{"prompt": "a"}', ["--template", "{{prompt}}"], "names no column"),
        ('{"prompt": "a"}', ["--encoding", "hex"], "not a text encoding"),
        ('{"prompt": "a"}', ["--max-tokens", 0], "--max-tokens must be"),
        ('{"prompt": "a"}', ["-o", "nowhere/out.csv"], "cannot be written"),
        ('{"prompt": "a"}', ["-o", "."], "folder"),
        ('{"prompt": "a"}', ["-o", "out.xlsx"], ".csv"),
        ('{"prompt": "a"}', ["--checkpoint", "./out.jsonl"], "is the output too"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_nothing_is_sent_or_written_unless_all_is_well(batch, server, content, options, cause):
    assert cause in only_line(batch("in.jsonl", content, *options), 2)
    assert (server.seen, os.listdir()) == ([], ["in.jsonl"])


@pytest.mark.parametrize("out", ["in.txt", "./in.txt", "soft", "hard", "schema.json"])
def test_what_is_read_is_never_written(batch, out):
    Path("in.txt").touch()
    Path("schema.json").write_text("{}")
    os.symlink("in.txt", "soft")
    os.link("in.txt", "hard")
    assert "too. Name another" in only_line(batch("in.txt", "1\n", "--schema", "schema.json", out=out), 2)
    assert (Path("in.txt").read_text(), Path("schema.json").read_text()) == ("1\n", "{}")


def test_pipes(hfclient, at, server):
    server.script(echo)
    result = hfclient("batch", "-", "-o", "-", *at, stdin="id;Prompt\r\n1;é\r\n".encode("utf-16"))
    assert json.loads(result.stdout) == {"id": "1", "Prompt": "é", "text": "é", "parsed": None, "error": None}
    result = hfclient("batch", "-", "-o", "-", *at, stdin=gzip.compress(b'[{"prompt": "a"}]'))
    assert json.loads(result.stdout)["text"] == "a"
    os.mkfifo("pipe")
    read = []
    reader = threading.Thread(target=lambda: read.extend(rows("pipe")), daemon=True)
    reader.start()
    hfclient("batch", "-", "-o", "pipe", *at, stdin="Hi")
    reader.join(60)
    assert (read[0]["text"], os.listdir(), Path("pipe").is_fifo()) == ("Hi", ["pipe"], True)


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_killed_run_leaves_no_output_and_resumes(batch, at, server, tmp_path, sent, code):
    held = threading.Event()
    server.script(echo, echo, lambda seen: held.set() or Answer([HOLD], None))
    Path("in.txt").write_text("a\nb\nc\n")
    with started(
        "batch", tmp_path / "in.txt", "-o", tmp_path / "out.jsonl", "--concurrency", 1, *at
    ) as process:
        assert held.wait(120)
        assert "in use by another run" in only_line(batch("in.txt", "a\nb\nc\n"), 2)
        process.send_signal(sent)
        assert process.wait(120) == code
        assert b"Traceback" not in process.stderr.read()
    assert sorted(os.listdir()) == ["in.txt", "out.jsonl.checkpoint"]
    server.script(echo)
    batch("in.txt", "a\nb\nc\n")
    assert list(map(prompt_of, server.posts)) == list("abcc")
    assert [row["text"] for row in rows()] == list("abc")


def test_a_terminal_gets_a_bar_and_no_escape_codes(at, server, tmp_path):
    server.script(says("\x9b2J"))
    (tmp_path / "in.txt").write_text("a\nb\n")
    with terminal("batch", tmp_path / "in.txt", "-o", "-", *at) as screen:
        assert screen.finish() == 0
    assert b"2/2" in screen.screen
    assert screen.screen.count(b"\\u009b2J") == 2


def test_on_llama_server(hfclient, llama_url):
    Path("people.csv").write_bytes(
        "People\r\n\r\nID;Note\r\n01;Zoë is 31.\r\n02;Bob is 45.\r\n".encode("cp1252")
    )
    options = ["--template", "{note}", "--schema", "tests.support.parts:Person", "--temperature", 0]
    result = hfclient("batch", "people.csv", "-o", "out.csv", "--base-url", llama_url, *options)
    assert result.exit_code == 0, result.output
    header, *answers = cells()
    assert header == ["ID", "Note", "name", "age", "text", "error"]
    assert [(row[0], row[3]) for row in answers] == [("01", "31"), ("02", "45")]
    assert all(Person.model_validate_json(row[4]).name == row[2] for row in answers)


def test_in_this_process(hfclient, small_folder):
    options = ["--local", "-m", small_folder, "--regex", "[0-9]{3}"]
    result = hfclient("batch", "-", "-o", "out.jsonl", *options, stdin="a\nb\n")
    assert result.exit_code == 0, result.output
    assert [row["parsed"].isdecimal() for row in rows()] == [True, True]
