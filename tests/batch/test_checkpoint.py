"""A rerun asks only for what is missing, and never takes an answer to something else."""

import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from typing import Literal

import pydantic
import pytest
from tqdm import tqdm

from hfclient import BadRequest, Choice, Client, HFClientError, NotFound, Regex, UsageError
from hfclient.structured import formats
from hfclient.types.wire import Message
from tests.batch.parts import BAD, Echo, asked, echo, echo_but, prompt_of, prompts, run, said, until
from tests.support.fake import HOLD, Answer, document, says
from tests.support.parts import ROOT

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.fixture
def plain(server):
    """For what does not depend on how the client waits."""
    with Client("m", base_url=server.script(echo).url) as client:
        yield client


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.all_modes
def test_a_rerun_asks_only_for_what_failed(client, server, path):
    server.script(echo_but({"row 2": BAD}))
    first = run(client, prompts(5), checkpoint=path, response_format=Echo)
    assert said(first) == ["row 0", "row 1", BadRequest, "row 3", "row 4"]
    asked(server.script(echo))
    second = run(client, iter(prompts(5)), checkpoint=path, response_format=Echo)
    assert asked(server) == ["row 2"]
    assert [item.resumed for item in second] == [True, True, False, True, True]
    assert [item.result.parsed.said for item in second] == prompts(5)
    assert second[0].result.to_dict() == first[0].result.to_dict()
    assert second[0].result.meta.validated
    assert second[0].result.meta.answered_by == first[0].result.meta.answered_by


def test_the_input_may_be_shorter_or_longer_and_a_failed_row_may_be_corrected(plain, server, path):
    server.script(echo_but({"bad": BAD}))
    run(plain, ["row 0", "bad", "row 2"], checkpoint=path)
    asked(server)
    assert said(run(plain, prompts(1), checkpoint=path)) == prompts(1)
    assert said(run(plain, prompts(4), checkpoint=path)) == prompts(4)
    assert asked(server) == ["row 1", "row 3"]


@pytest.mark.all_modes
@pytest.mark.parametrize("kind", [list, iter])
def test_rows_that_moved_keep_their_answers(client, server, path, kind):
    server.script(echo)
    known = set()
    for order in ("abcd", "abdc", "bcd", "xabcd", "abcy", "stuvwa", "dcbayx"):
        items = run(client, kind(list(order)), checkpoint=path)
        assert said(items) == list(order)
        assert [item.resumed for item in items] == [row in known for row in order]
        assert asked(server) == sorted(set(order) - known)
        known |= set(order)


@pytest.fixture
def sample(plain, server, path):
    """Runs a row for each letter. An answer is the letter and the request's number; those in `bad` fail."""
    numbers = itertools.count()

    def answers(rows, kind=list, bad=()):
        server.script(lambda seen: BAD if (n := next(numbers)) in bad else says(f"{prompt_of(seen)}{n}"))
        items = run(plain, kind(list(rows)), checkpoint=path, concurrency=1)
        return " ".join(item.result.text if item.result else "-" for item in items)

    return answers


@pytest.mark.parametrize("kind", [list, iter])
def test_equal_rows_keep_their_own_samples(sample, kind):
    assert sample("baaa", kind, bad=[2]) == "b0 a1 - a3"
    assert sample("baaa", kind) == "b0 a1 a4 a3"
    assert sample("xbaaa", kind) == "x5 b0 a1 a4 a3"
    for _ in range(2):  # the last is stored under an index that an equal row has used
        assert sample("aaaa", kind) == "a1 a4 a3 a6"


def test_deleting_a_failed_row_does_not_cost_its_twins_answer(sample):
    assert sample("aab", bad=[0]) == "- a1 b2"
    assert sample("ab") == "a1 b2"


@pytest.mark.parametrize(
    ("rows", "kind", "answers"),
    [("aaab", list, "a0 a4 a2 b3"), ("xaab", list, "x4 a0 a2 b3"), ("baaa", iter, "b3 a0 a2 a4")],
)
def test_equal_rows_that_the_first_release_stored(sample, path, rows, kind, answers):
    sample("aaab", bad=[1])
    path.write_text(re.sub(r'"occurrence":\d+,', "", path.read_text()))
    assert sample(rows, kind) == sample(rows, kind) == answers


def test_an_input_that_shares_no_row_is_refused(plain, server, path):
    run(plain, prompts(4), checkpoint=path)
    before = path.read_bytes()
    asked(server)
    with pytest.raises(UsageError, match="other inputs"):
        run(plain, list("abcdef"), checkpoint=path)
    assert (path.read_bytes(), asked(server)) == (before, [])


def test_a_wrapped_generator_is_read_once(plain, server, path):
    for count in (3, 3, 5):
        rows = tqdm(iter(prompts(count)), total=count, disable=True)
        assert said(run(plain, rows, checkpoint=path)) == prompts(count)
    assert asked(server) == prompts(5)


def test_a_withheld_answer_is_asked_again(plain, server, path):
    server.script(echo_but({"row 0": says(None, refusal="No."), "row 1": says("Ha", "content_filter")}))
    run(plain, prompts(3), checkpoint=path)
    server.script(echo)
    assert [item.resumed for item in run(plain, prompts(3), checkpoint=path)] == [False, False, True]


class ForeignMessage(pydantic.BaseModel, extra="allow"):
    role: str = "assistant"


def test_rows_keep_the_digests_of_the_first_release(plain, server, path):
    """These were recorded from that release. What is sent for most of these rows has changed since."""
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turn = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]}
    thought = {"reasoning": "Hm.", "reasoning_content": "Hm."}
    rows = {
        "3e387cacb2b8010247feb144645c80ed": "Zoë",
        "ec0519a68207400be3eb9717e2c121b4": [
            {"role": "user", "content": ({"type": "text", "text": "Hi"},), "name": None, "weight": 0}
        ],
        "6cc0eb8cdce259c1abaa9ef37d1dc0b1": [Message(**turn, **thought)],
        "30eaf0af2d012dde39b61a1109d95cfa": [Message(role="assistant", content=None, refusal="No.")],
        "6e2b5e9e028ed11b803d0c52a4c26593": [
            ForeignMessage(content="Hi", parsed={"a": 1}, annotations=[], reasoning="Hm.", prefix=False)
        ],
        "1c8eca9498aa6ffc1962da6065c668c6": [turn | {"tool_calls": [call | {"index": 0}]} | thought],
        "d194383e628c1efd6013f9ec8ce2302e": [
            {"role": "tool", "tool_call_id": "a", "content": [{"text": "hit", "price": 3}]}
        ],
        "e34e9e5d3c00243ebb6d507fb29fd582": [{"role": "assistant", "content": "It is", "prefix": True}],
    }
    server.script(says("ok"))
    run(plain, rows.values(), checkpoint=path)
    assert {record["index"]: record["input"] for record in lines(path)[1:]} == dict(enumerate(rows))


def test_rows_that_the_first_release_refused_are_told_apart(plain, server, path):
    def rows():
        results = ([], None, {}, {"a": None}, Echo(said="a"))
        return [iter([{"role": "tool", "content": result}]) for result in results]

    run(plain, rows(), checkpoint=path)
    assert len({record["input"] for record in lines(path)[1:]}) == 5
    assert [item.resumed for item in run(plain, rows(), checkpoint=path)] == [True] * 5


def test_a_stored_call_keeps_its_providers_fields(plain, server, path):
    call = {
        "id": "a",
        "function": {"name": "Echo", "arguments": '{"said": "a"}'},
        "extra_content": {"a": "b"},
    }
    server.script(says(None, tool_calls=[call], reasoning_content="Hm."))
    run(plain, ["Hi"], checkpoint=path, tools=[Echo])
    (item,) = run(plain, ["Hi"], checkpoint=path, tools=[Echo])
    assert item.resumed
    assert (item.result.message.reasoning_content, item.result.tool_calls[0].extra_content) == (
        "Hm.",
        {"a": "b"},
    )


def test_a_wrong_lazy_input_costs_no_stored_answer(plain, server, path):
    run(plain, prompts(2), checkpoint=path)
    assert said(run(plain, iter("ab"), checkpoint=path)) == ["a", "b"]
    asked(server)
    assert said(run(plain, prompts(2), checkpoint=path)) == prompts(2)
    assert asked(server) == []


def shape(**fields):
    return pydantic.create_model("Echo", **fields)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"temperature": 1}, "temperature"),
        ({"max_tokens": None}, "max_tokens"),
        ({"stop": "!"}, "stop"),
        ({"extra_body": {"a": 1}}, "extra_body"),
        ({"tools": [Echo]}, "tools"),
        ({"response_format": None}, "schema"),
        ({"response_format": Regex(".*")}, "schema"),
        ({"response_format": shape(said=str, more=(int, 0))}, "schema"),
        ({"response_format": shape(said=str | None)}, "schema"),
        ({"response_format": shape(said=(str, pydantic.Field(description="In French")))}, "schema"),
    ],
)
def test_other_settings_are_refused(plain, server, path, change, cause):
    settings = {"checkpoint": path, "response_format": Echo, "temperature": 0, "max_tokens": 9}
    run(plain, prompts(1), **settings)
    before = path.read_bytes()
    with pytest.raises(UsageError, match=cause):
        run(plain, prompts(2), **settings | change)
    assert (path.read_bytes(), asked(server)) == (before, ["row 0"])


def test_other_spellings_of_one_job_resume(plain, server, path):
    server.script(says("a"))
    run(plain, ["Hi"], checkpoint=path, response_format=Choice(["a", "b"]), max_tokens=9, temperature=0)
    (item,) = run(
        plain.with_options(timeout=5, api_key="another"),
        [[{"content": "Hi", "role": "user"}]],
        checkpoint=str(path),
        grammar=Choice(["b", "a"]),
        max_new_tokens=9,
        temperature=0.0,
        concurrency=3,
        validation_retries=2,
    )
    assert item.resumed


def test_a_schema_is_known_across_processes_and_releases(plain, server, path, monkeypatch):
    def attempt(labels=("row 0", "x"), when=1, **more):
        fields = {"said": Literal[labels], "when": (int, when)} | more
        return run(plain, prompts(1), checkpoint=path, response_format=shape(**fields))[0].resumed

    assert not attempt()
    assert attempt(labels=("x", "row 0"), when=2)  # as from a set, and from a clock
    schema_of = formats.schema_of
    monkeypatch.setattr(formats, "schema_of", lambda adapter: schema_of(adapter) | {"$comment": "new"})
    assert attempt()
    monkeypatch.setattr(pydantic, "VERSION", "2.99")
    assert attempt(said=(Literal["row 0", "x"], pydantic.Field(json_schema_extra={"new": 1})))
    for change in ({"labels": ("row 0", "y")}, {"more": (int, 0)}):
        with pytest.raises(UsageError, match="schema"):
            attempt(**change)


def test_stored_answers_are_validated_again(plain, server, path):
    class Stricter(Echo, title="Echo"):
        @pydantic.field_validator("said")
        @classmethod
        def check(cls, value):
            assert value != "row 1"
            return value

    run(plain, prompts(3), checkpoint=path, response_format=Echo)
    asked(server.script(says('{"said": "better"}')))
    for expected in (["row 1"], []):
        assert said(run(plain, prompts(3), checkpoint=path, response_format=Stricter))[1] == "better"
        assert asked(server) == expected


def test_another_model_is_refused_even_if_only_the_server_names_it(connect, server, path):
    server.play_tgi().scale_to_zero(1).script(echo)
    client = connect(server.url)
    run(client, prompts(2), checkpoint=path)
    assert run(connect("org/m", base_url=server.url), prompts(1), checkpoint=path)[0].resumed
    with pytest.raises(UsageError, match="another model.*org/m.*org/other"):
        run(connect("org/other", base_url=server.url), prompts(3), checkpoint=path)
    server.pages["/v1/models"] = document({"data": [{"id": "org/new", "owned_by": "org/new"}]})
    with pytest.raises(UsageError, match="another model.*org/new"):
        run(client, prompts(3), checkpoint=path)


def test_an_endpoint_that_changes_its_model_in_mid_run_is_noticed(server, path):
    other = document(json.loads(says("b").parts[0]) | {"model": "new"})
    with Client(server.script(echo, other).url) as client, pytest.raises(UsageError, match="'new'"):
        run(client, prompts(3), checkpoint=path, concurrency=1)
    assert len(lines(path)) == 2


def test_a_server_that_answers_404_to_everything_stops_the_run(server, path):
    with Client(server.script(Answer([], 404)).url) as client, pytest.raises(NotFound):
        run(client, prompts(3), checkpoint=path)


def test_a_run_that_got_no_answer_binds_the_file_to_nothing(plain, server, path):
    server.script(BAD, echo)
    run(plain, ["a"], checkpoint=path, top_k=1)
    assert said(run(plain, ["b"], checkpoint=path)) == ["b"]


def test_no_secret_is_stored(server, path):
    server.script(lambda seen: document(json.loads(says("a").parts[0]), set_cookie="id=secret-4"))
    url = server.url.replace("//", "//me:secret-1@") + "?key=secret-2"
    with Client(base_url=url, api_key="secret-3", headers={"X-Key": "secret-5"}) as client:
        run(client, ["secret-6"], checkpoint=path, extra_body={"key": "secret-7"})
    assert len(lines(path)) == 2
    assert b"secret" not in path.read_bytes()


def test_a_file_that_is_cut_anywhere_resumes(plain, server, path):
    rows = ["row 0", "naïve\u2028\n😀", "row 2"]
    run(plain, rows, checkpoint=path, concurrency=1)
    whole = path.read_bytes()
    ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    cuts = {0, 1, 10, *random.Random(0).sample(range(len(whole)), 20)}
    for cut in cuts | {end + step for end in ends for step in (-1, 0, 1)}:
        path.write_bytes(whole[:cut])
        asked(server)
        assert said(run(plain, rows, checkpoint=path)) == rows
        assert asked(server) == sorted(row for row, end in zip(rows, ends[1:], strict=True) if cut < end)
        assert len(lines(path)) == 4


def test_a_damaged_line_costs_only_its_own_row(plain, server, path):
    run(plain, prompts(5), checkpoint=path, concurrency=1)
    header, *records = lines(path)
    records[1]["answer"]["choices"] = []
    records[2]["answer"] = 7
    records[3]["index"] = 10**30
    noise = b"\0\0\xff\n[]\n\n" + b"[" * 100_000 + b"\n"
    path.write_bytes(noise.join(json.dumps(line).encode() + b"\r\n" for line in [header, *records]))
    asked(server)
    assert said(run(plain, prompts(5), checkpoint=path)) == prompts(5)
    assert asked(server) == ["row 1", "row 2", "row 3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "my input"}\n', "not an hfclient checkpoint"),
        (b'{"format":"other"}', "not an hfclient checkpoint"),
        (b"notes", "not an hfclient checkpoint"),
        (b"\n", "not an hfclient checkpoint"),
        (b"\xff" * 2_000_000, "not an hfclient checkpoint"),
        (b'{"format":"hfclient-checkpoint","version":2}\n{"torn', "Upgrade"),
    ],
    ids=range(6),
)
def test_a_file_that_is_not_ours_is_left_alone(plain, server, path, content, message):
    path.write_bytes(content)
    with pytest.raises(UsageError, match=message):
        run(plain, prompts(1), checkpoint=path)
    assert (path.read_bytes(), asked(server)) == (content, [])


def test_a_path_that_cannot_be_a_checkpoint(plain, tmp_path):
    for wrong, message in [(tmp_path, "folder"), (tmp_path / "no" / "file", "cannot be opened")]:
        with pytest.raises(UsageError, match=message):
            run(plain, prompts(1), checkpoint=wrong)


@pytest.mark.all_modes
def test_two_runs_cannot_share_a_file(client, server, path):
    server.script(echo)
    first = client.batch(prompts(3), checkpoint=path, progress=False)
    next(first)
    with pytest.raises(UsageError, match="another run"):
        run(client, prompts(3), checkpoint=path)
    first.close()
    assert said(run(client, prompts(3), checkpoint=path)) == prompts(3)


CHILD = """
import signal, sys, hfclient
signal.signal(signal.SIGINT, signal.default_int_handler)
rows = (f"row {index}" for index in range(20))
list(hfclient.Client("m", base_url=sys.argv[1]).batch(rows, checkpoint=sys.argv[2], concurrency=4))
"""


@posix
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_a_killed_run_keeps_the_answers_that_it_had_not_yet_yielded(plain, server, path, name):
    server.script(echo_but({"row 0": Answer([HOLD], None), "row 7": Answer([HOLD], None)}))
    with subprocess.Popen(
        [sys.executable, "-c", CHILD, server.url, path], stderr=subprocess.DEVNULL
    ) as child:
        try:
            until(lambda: path.exists() and path.read_bytes().count(b"\n") == 19)
            until(lambda: len(server.posts) == 20)
            with pytest.raises(UsageError, match="another run"):
                run(plain, prompts(20), checkpoint=path)
            child.send_signal(getattr(signal, name))
            assert child.wait(60) == -getattr(signal, name)
        finally:
            child.kill()
    asked(server.script(echo))
    assert said(run(plain, prompts(20), checkpoint=path)) == prompts(20)
    assert asked(server) == ["row 0", "row 7"]


@posix
def test_a_full_disk_stops_the_run_resumably(plain, server, path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500))"
    done = subprocess.run([sys.executable, "-B", "-c", limit + CHILD, server.url, path], capture_output=True)
    assert b"cannot be written" in done.stderr
    assert path.stat().st_size == 2500
    stored = {f"row {json.loads(line)['index']}" for line in path.read_bytes().split(b"\n")[1:-1]}
    assert 0 < len(stored) < len(asked(server)) <= len(stored) + 4
    assert said(run(plain, prompts(20), checkpoint=path)) == prompts(20)
    assert set(asked(server)) == set(prompts(20)) - stored
    assert len(lines(path)) == 21


class Ticket(pydantic.BaseModel):
    city: str
    mood: Literal["calm", "angry"]


def weather(city: str) -> str:
    """Today's weather."""
    return city


SAMPLE_ROWS = [
    "My kettle is late, in Tromsø.",
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "All is well in 東京."}],
    "This row failed.",
    "Is it raining in Oslo?",
]
SAMPLE_SETTINGS = {
    "response_format": Ticket,
    "max_tokens": 50,
    "temperature": 0,
    "stop": "END",
    "tools": [weather],
}


@pytest.mark.parametrize("later_pydantic", [False, True])
def test_version_1_opens_whole(server, path, monkeypatch, later_pydantic):
    """Users have files like this one. If this test fails, fix the code, and never the sample."""
    shutil.copy(ROOT / "tests/data/checkpoint-v1.jsonl", path)
    if later_pydantic:
        monkeypatch.setattr(pydantic, "VERSION", "2.99")
    with Client("org/model", base_url=server.script(BAD).url) as client:
        items = run(client, SAMPLE_ROWS, checkpoint=path, **SAMPLE_SETTINGS)
    assert [prompt_of(seen) for seen in server.posts] == ["This row failed."]
    assert items[0].result.parsed == Ticket(city="Tromsø", mood="angry")
    assert items[1].result.parsed == Ticket(city="東京", mood="calm")
    assert isinstance(items[2].error, HFClientError)
    assert items[3].result.tool_calls[0].parsed == {"city": "Oslo"}
    assert (items[0].result.usage.total_tokens, items[0].result.meta.attempts) == (5, 1)
