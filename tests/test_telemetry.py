"""`instrument=True`, with the real SDK, against the published GenAI conventions."""

import contextlib
import pickle
import subprocess
import sys
import types

import anyio
import httpx
import pytest
from opentelemetry import trace
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics
from opentelemetry.semconv.attributes import error_attributes, http_attributes, server_attributes
from opentelemetry.trace import SpanKind, StatusCode

import hfclient as hf
from hfclient.testing import Failure, FakeEndpoint, Reply
from tests.support.fake import HOLD, Answer, chunk, events
from tests.support.parts import ROOT, Person
from tests.support.telemetry import Collector

PUBLISHED = {
    value
    for module in (gen_ai_attributes, error_attributes, http_attributes, server_attributes)
    for name, value in vars(module).items()
    if name.isupper()
}
REPLACED = {"gen_ai.system", "gen_ai.usage.prompt_tokens", "gen_ai.usage.completion_tokens"}
ANA = {"name": "Ana", "age": 31}


@pytest.fixture
def otel(monkeypatch):
    collector = Collector(monkeypatch)
    yield collector
    manual = (ROOT / "docs/production.md").read_text(encoding="utf-8")
    for span in collector.spans:
        names = {*span.attributes, *(name for event in span.events for name in event.attributes)}
        ours = {name for name in names if name.startswith("hfclient.")}
        assert names - ours <= PUBLISHED - REPLACED
        assert [name for name in ours if f"`{name}`" not in manual] == []


@pytest.mark.all_modes
def test_a_call_and_its_attempt(otel, connect):
    with FakeEndpoint().script(ANA) as fake:
        client = connect("org/m", base_url=fake.url, instrument=True)
        result = client.chat("Hi", response_format=Person, temperature=0, max_tokens=50, seed=7, top_k=3)
        port = int(fake.url.rpartition(":")[2])
    (call,), (attempt,) = otel.calls, otel.attempts
    assert (call.name, call.kind, call.status.status_code) == (
        "chat org/m",
        SpanKind.CLIENT,
        StatusCode.UNSET,
    )
    assert dict(call.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai_compatible",
        "gen_ai.output.type": "json",
        "gen_ai.request.model": "org/m",
        "gen_ai.request.temperature": 0.0,
        "gen_ai.request.max_tokens": 50,
        "gen_ai.request.seed": 7,
        "gen_ai.request.top_k": 3,
        "gen_ai.response.id": result.id,
        "gen_ai.response.model": "org/m",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": result.usage.prompt_tokens,
        "gen_ai.usage.output_tokens": result.usage.completion_tokens,
        "server.address": "127.0.0.1",
        "server.port": port,
        "hfclient.answered_by": result.meta.answered_by,
        "hfclient.attempts": 1,
        "hfclient.waited": 0.0,
    }
    assert type(call.attributes["gen_ai.request.temperature"]) is float
    assert attempt.parent.span_id == call.context.span_id
    assert call.start_time <= attempt.start_time <= attempt.end_time <= call.end_time


def test_the_metrics_are_the_published_ones(otel):
    client = FakeEndpoint().script("One two three", Failure(400)).client("m", instrument=True)
    usage = client.text_generation_stream("Hi").final().usage
    with pytest.raises(hf.BadRequest):
        client.text_generation("Hi")
    found, published = otel.metrics(), {}
    meter = types.SimpleNamespace(
        create_histogram=lambda name, description, unit: published.update({name: unit})
    )
    for name in ("operation_duration", "operation_time_to_first_chunk", "token_usage"):
        getattr(gen_ai_metrics, f"create_gen_ai_client_{name}")(meter)
    assert {name: metric.unit for name, metric in found.items()} == published
    points = {name.rpartition(".")[2]: metric.data.data_points for name, metric in found.items()}
    tokens = {point.attributes["gen_ai.token.type"]: point.sum for point in points["usage"]}
    assert tokens == {"input": usage.prompt_tokens, "output": usage.completion_tokens}
    assert [point.attributes.get("error.type") for point in points["duration"]] == [None, "BadRequest"]
    assert points["duration"][0].explicit_bounds[::13] == (0.01, 81.92)
    (first_chunk,) = points["time_to_first_chunk"]
    assert first_chunk.sum == otel.calls[0].attributes["gen_ai.response.time_to_first_chunk"] > 0
    assert first_chunk.attributes["gen_ai.operation.name"] == "text_completion"
    assert set(first_chunk.attributes) <= PUBLISHED


def test_waits_are_events_and_each_attempt_has_a_span(otel):
    spare = FakeEndpoint().script("Spare.").client("b", dialect="vllm")
    fake = FakeEndpoint().script(Failure(503), Failure(429, retry_after=7), Failure(500))
    fake.client("a", max_retries=1, fallbacks=[spare], instrument=True).chat("Hi")
    (call,) = otel.calls
    waits = [event.attributes for event in call.events]
    assert [wait["hfclient.wait.kind"] for wait in waits] == ["cold", "rate_limited", "fallback"]
    assert waits[1]["hfclient.wait.delay"] >= 7
    names = ("hfclient.attempt", "error.type", "http.response.status_code")
    assert [tuple(map(span.attributes.get, names)) for span in otel.attempts] == [
        (1, "ModelLoading", 503),
        (2, "RateLimited", 429),
        (3, "ServerError", 500),
        (4, None, None),
    ]
    assert (call.status.status_code, call.attributes["gen_ai.provider.name"]) == (StatusCode.UNSET, "vllm")
    assert call.attributes["gen_ai.response.model"] == "b"


def test_each_replica_that_is_asked_has_a_span(otel):
    fake = FakeEndpoint().script(Failure(503))
    options = {"base_url": ["http://a", "http://b:81"], "instrument": True}
    fake.client("m", http_client=httpx.Client(transport=fake.transport), **options).chat("Hi")
    addresses = [(span.attributes["server.address"], span.attributes["server.port"]) for span in otel.spans]
    assert addresses == [("a", 80), ("b", 81), ("b", 81)]


def test_an_invalid_answer_fails_the_call_and_its_tokens_count(otel):
    client = FakeEndpoint().script("No JSON", repeat=True).client("m", instrument=True)
    with pytest.raises(hf.OutputInvalid):
        client.chat("Hi", response_format=Person, validation_retries=1)
    (call,) = otel.calls
    assert (call.status.status_code, call.attributes["error.type"]) == (StatusCode.ERROR, "OutputInvalid")
    assert (call.attributes["gen_ai.usage.output_tokens"], len(otel.attempts)) == (6, 2)


@pytest.mark.parametrize("reply", ["PRIVATE answer", Failure(400, "Bad: PRIVATE"), Failure(500, "PRIVATE")])
def test_no_prompt_answer_or_key(otel, reply):
    fake = FakeEndpoint(api_key="PRIVATE-key").script(reply, repeat=True)
    with fake:
        url = fake.url.replace("//", "//PRIVATE@") + "?key=PRIVATE-key"
        headers = {"Authorization": "Bearer PRIVATE-key"}
        for client in (
            fake.client("m", instrument=True),
            fake.client(base_url=url, headers=headers, instrument=True),
        ):
            for form in (None, hf.Regex("PRIVATE[0-9]"), Person):
                with contextlib.suppress(hf.HFClientError):
                    client.chat("PRIVATE prompt", stop="PRIVATE stop", response_format=form)
    assert len(otel.calls) == 6
    assert "PRIVATE" not in otel.everything()


@pytest.mark.all_modes
def test_a_streams_span_lasts_until_it_is_closed_and_is_never_current(otel, connect, server):
    server.script(events(chunk("One"), HOLD))
    stream = connect("m", base_url=server.url, instrument=True).chat_stream("Hi")
    with stream:
        next(iter(stream))
        assert otel.spans == ()
        assert trace.get_current_span() is trace.INVALID_SPAN
    assert [span.status.status_code for span in otel.spans] == [StatusCode.UNSET] * 2
    assert otel.calls[0].attributes["gen_ai.request.stream"] is True


def test_a_cut_stream_fails_both_spans(otel):
    with pytest.raises(hf.StreamInterrupted):
        FakeEndpoint().script(Reply("One two", cut_after=1)).client("m", instrument=True).chat_stream(
            "Hi"
        ).final()
    assert [span.attributes["hfclient.error.code"] for span in otel.spans] == ["interrupted"] * 2


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancelled_call_ends_its_spans(otel, server, backend):
    server.script(Answer([HOLD], None))

    async def main():
        client = hf.AsyncClient("m", base_url=server.url, instrument=True)
        async with client, anyio.create_task_group() as tasks:
            tasks.start_soon(client.chat, "Hi")
            while not server.posts:
                await anyio.sleep(0.01)
            tasks.cancel_scope.cancel()

    anyio.run(main, backend=backend)
    assert [span.attributes["error.type"][:9] for span in otel.spans] == ["Cancelled"] * 2


@pytest.mark.parametrize("backend", ["sync", "asyncio", "trio"])
def test_a_batchs_rows_are_children_of_the_callers_span(otel, backend):
    fake, rows = FakeEndpoint(), ["a", "b", "c"]

    async def main():
        with otel.tracer.start_as_current_span("job") as job:
            if backend == "sync":
                list(fake.client("m", instrument=True).batch(rows, progress=False))
            else:
                async for _ in fake.async_client("m", instrument=True).batch(rows, progress=False):
                    pass
        return job.get_span_context().span_id

    job = anyio.run(main, backend="asyncio" if backend == "sync" else backend)
    assert [span.parent and span.parent.span_id for span in otel.calls] == [job] * 3


def test_a_local_call(otel, small_folder):
    with hf.Client(small_folder, backend="local", instrument=True) as client:
        client.chat("Hi", max_tokens=2, n=2)
    (call,), (attempt,) = otel.calls, otel.attempts
    assert (call.kind, attempt.attributes["hfclient.attempt"]) == (SpanKind.INTERNAL, 1)
    assert call.attributes["gen_ai.request.choice.count"] == len(
        call.attributes["gen_ai.response.finish_reasons"]
    )
    assert "server.address" not in call.attributes


def test_copies_are_traced_too(otel):
    with FakeEndpoint() as fake, hf.Client("m", base_url=fake.url, instrument=True) as client:
        client.with_options(model="n").chat("Hi")
        with pickle.loads(pickle.dumps(client)) as copy:
            copy.chat("Hi")
    assert [span.name for span in otel.calls] == ["chat n", "chat m"]


def test_it_costs_nothing_when_off_and_takes_an_sdk_that_is_set_later():
    code = """
import sys
from hfclient.testing import FakeEndpoint
FakeEndpoint().client("m").chat_stream("Hi").final()
assert not [name for name in sys.modules if "telemetry" in name]
client = FakeEndpoint().client("m", instrument=True)
client.chat("Hi")
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
client.chat("Hi")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stderr, done.stdout.count('"name": "chat m"')) == ("", 1)


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "hfclient.client.telemetry", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(hf.Unsupported, match=r"\[otel\]"):
        hf.Client("org/m", instrument=True)


def test_an_embedding_is_one_span_with_an_attempt_for_each_request(otel):
    endpoint = FakeEndpoint().script(Failure(500))
    result = endpoint.client("m", instrument=True).embed(["a private text"] * 300, dimensions=4)
    [span] = otel.calls
    assert (span.name, len(otel.attempts), len(span.events)) == ("embeddings m", 3, 1)
    assert span.attributes["gen_ai.usage.input_tokens"] == result.usage.prompt_tokens
    assert span.attributes["gen_ai.embeddings.dimension.count"] == 4
    assert "gen_ai.usage.output_tokens" not in span.attributes
    assert "private" not in otel.everything()


def test_a_failed_reranking_marks_its_span(otel):
    with pytest.raises(hf.BadRequest):
        FakeEndpoint().script(Failure(400)).client("m", instrument=True).rerank("q", ["a"])
    [span] = otel.calls
    assert (span.name, span.status.status_code) == ("rerank m", StatusCode.ERROR)
