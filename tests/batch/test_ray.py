"""`map_dataset` on a real Ray cluster, on loopback."""

import collections
import json
import os
import signal
import sys
import threading

import pytest

from hfclient import AuthError, Client, Quoted, Unsupported, UsageError, map_dataset
from hfclient.batch.datasets import Answer
from tests.batch.parts import BAD, echo_but, prompt_of, prompts
from tests.support.fake import document

SCHEMA = {"type": "object", "properties": {"said": {"type": "string"}}, "required": ["said"]}


@pytest.fixture
def ray(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this means loopback only
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    ray = pytest.importorskip("ray")
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was confined."
    # Even with the dashboard and the statistics off, that process would ask the clouds' metadata addresses.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *args, **keywords: None)
    try:
        ray.init(
            address="local",
            num_cpus=3,
            num_gpus=2,  # only counted, and never used
            include_dashboard=False,
            object_store_memory=100 * 2**20,
            log_to_driver=False,
        )
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        yield ray
    finally:
        ray.shutdown()


def test_every_row_comes_out_once_though_a_worker_is_killed(ray, server):
    """One test, because a cluster takes seconds to start."""
    url, lock, both_work = server.url, threading.Lock(), threading.Event()
    requests, killed = collections.Counter(), []

    def make_client():
        gpus = os.environ["CUDA_VISIBLE_DEVICES"]
        who = {"X-Process": str(os.getpid()), "X-Client": os.urandom(8).hex(), "X-GPU": gpus}
        return Client("m", base_url=url, headers=who)

    def answer(seen):
        if not seen.body:  # the kill cut this request short
            return BAD
        process = int(seen.headers["X-Process"])
        with lock:
            requests[process] += 1
            if len(requests) == 2:
                both_work.set()
            if requests[process] == 15 and not killed:  # in its second block
                killed.append(process)
                os.kill(process, signal.SIGKILL)
        both_work.wait(120)
        return echo_but({"row 5": BAD})(seen)

    server.script(answer)
    rows = [{"id": index, "question": text} for index, text in enumerate([*prompts(119), None])]
    dataset = ray.data.from_items(rows, override_num_blocks=12)
    answered = map_dataset(
        dataset,
        make_client,
        prompt=lambda row: row["question"].strip(),
        response_format=SCHEMA,
        actors=2,
        num_gpus=1,
        batch_size=10,
        concurrency=2,
    )
    out = sorted(answered.take_all(), key=lambda row: row["id"])
    assert [{"id": row["id"], "question": row["question"]} for row in out] == rows
    failed = {row["id"]: row["error"].partition(":")[0] for row in out if row["error"]}
    assert failed == {5: "BadRequest", 119: "UsageError"}
    assert all(json.loads(row["parsed"]) == {"said": row["question"]} for row in out if not row["error"])
    assert killed
    whole = [seen for seen in server.posts if seen.body]
    assert len(whole) > len(set(map(prompt_of, whole)))
    assert len({seen.headers["X-Client"] for seen in whole}) == len(requests)
    assert {seen.headers["X-GPU"] for seen in whole} == {"0", "1"}

    for keywords, message in [
        ({"dataset": rows}, "Dataset"),
        ({"make_client": Client("org/m")}, "lambda"),
        ({"actors": 0}, "actors"),
        ({"temperature": -1}, "temperature"),
    ]:
        with pytest.raises(UsageError, match=message):
            map_dataset(**{"dataset": dataset, "make_client": make_client} | keywords)


def test_an_actor_checks_the_columns_first_and_raises_a_fatal_error(server):
    pyarrow = pytest.importorskip("pyarrow")
    from hfclient.batch.datasets import Answer

    def attempt(prompt, prefix):
        with Client("m", base_url=server.url) as client:
            return Answer(lambda: client, prompt, prefix, {})(pyarrow.table({"text": ["a"]}))

    server.script(echo_but({}))
    with pytest.raises(UsageError, match="already has a column 'text'"):
        attempt("text", "")
    with pytest.raises(UsageError, match="no column 'prompt'"):
        attempt("prompt", "answer_")
    assert not server.posts
    table = attempt("text", "answer_")
    assert table.to_pylist() == [
        {"text": "a", "answer_text": '{"said": "a"}', "answer_parsed": None, "answer_error": None}
    ]
    assert set(table.schema.types) == {pyarrow.string()}
    server.script(document({"error": "Invalid token"}, 401))
    with pytest.raises(AuthError):
        attempt("text", "answer_")


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.data", None)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(Unsupported, match=r'your clone.*"\.\[ray\]"'):
        map_dataset([], Client)


@pytest.mark.parametrize("as_defaults", [False, True])
def test_an_actor_adds_the_columns_for_evidence_and_closing(tiny, as_defaults):
    pyarrow = pytest.importorskip("pyarrow")
    keywords = {"response_format": list[Quoted[int]], "on_limit": "close", "max_tokens": 5}
    client = tiny.with_options(defaults=keywords) if as_defaults else tiny
    actor = Answer(lambda: client, "prompt", "", {} if as_defaults else keywords)
    (row,) = actor(pyarrow.table({"prompt": ["only 7"]})).to_pylist()
    direct = tiny.chat("only 7", **keywords)
    assert json.loads(row["evidence"]) == {key: one.to_dict() for key, one in direct.evidence.items()}
    assert json.loads(row["closed"] or "[]") == direct.meta.closed
