"""Deadlines, cancellation and other tasks, while arguments are checked and answers validated."""

import contextvars
import json
import threading
from typing import Annotated

import anyio
import pydantic
import pytest

from hfclient import AsyncClient, OutputInvalid, Regex, RequestTimeout, UsageError
from hfclient.backends.runtimes import AsyncRuntime
from hfclient.client.call import Call
from hfclient.structured.regex import matching
from tests.support.fake import says, streams

TENANT = contextvars.ContextVar("tenant")
LOOPS = pytest.mark.parametrize("loop", ["asyncio", "trio"])


class Gate:
    """A type whose validator waits until it is let through."""

    def __init__(self):
        self.entered, self.opened, self.tenants = threading.Event(), threading.Event(), []
        self.kind = list[Annotated[int, pydantic.AfterValidator(self._check)]]

    def _check(self, value):
        self.tenants.append(TENANT.get(None))
        self.entered.set()
        assert self.opened.wait(60)
        return value


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.opened.set()


@pytest.fixture
def hops(monkeypatch):
    """The work that leaves the event loop."""
    works, compute = [], AsyncRuntime.compute

    def record(self, work):
        if "offload" in getattr(work, "__qualname__", ""):
            works.append(work)
        return compute(self, work)

    monkeypatch.setattr(AsyncRuntime, "compute", record)
    return works


def run(server, body, loop="asyncio"):
    async def main():
        async with AsyncClient("m", base_url=server.url, dialect="vllm") as client:
            await body(client)

    anyio.run(main, backend=loop)


@pytest.mark.all_modes
def test_the_deadline_holds_while_a_validator_runs(connect, server, gate, monkeypatch):
    client, finish = connect("m", base_url=server.url, dialect="vllm", deadline=100), Call._finish

    def near_the_deadline(call, reply):
        call._context.stopwatch.started = call._context.stopwatch.now() - 99.9
        return finish(call, reply)

    monkeypatch.setattr(Call, "_finish", near_the_deadline)
    server.script(says("[1]"))
    with pytest.raises(RequestTimeout) as caught:
        client.chat("Hi", response_format=gate.kind)
    assert (caught.value.code, caught.value.partial_text) == ("deadline", "[1]")


def test_a_validator_runs_once_with_the_callers_context_under_a_deadline(client, server, gate):
    server.script(says("[1]"))
    gate.opened.set()
    context = contextvars.copy_context()
    context.run(TENANT.set, "ana")
    assert context.run(client.with_options(deadline=60).chat, "Hi", response_format=gate.kind).parsed == [1]
    assert gate.tenants == ["ana"]


@LOOPS
def test_a_slow_validator_blocks_neither_other_calls_nor_its_cancellation(server, gate, loop):
    server.script(says("[1]"))

    async def body(client):
        TENANT.set("ana")
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: client.chat("Hi", response_format=gate.kind))
            assert await anyio.to_thread.run_sync(gate.entered.wait, 60)
            assert (await client.chat("Hi")).text == "[1]"
            group.cancel_scope.cancel()
        assert gate.tenants == ["ana"]

    run(server, body, loop)


def test_a_costly_match_leaves_the_loop(server, hops, monkeypatch):
    monkeypatch.setattr(matching, "TIMEOUT", 0.2)
    server.script(says("a" * 60))

    async def body(client):
        with pytest.raises(OutputInvalid, match="could not be matched"):
            await client.chat("Hi", response_format=Regex(r"(a+)+\1b"))
        assert hops

    run(server, body)


def test_a_small_call_stays_on_the_loop(server, hops, monkeypatch):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(pattern="^[a-z]+$")
        toys: list[str] = pydantic.Field(default_factory=list)

    server.script(says('{"name": "rex"}'))

    async def body(client):
        for form in (Pet, Pet.model_json_schema(), Regex(r"\{(\S+ ?)+\}"), None):
            await client.chat("Hi", response_format=form)
            hops.clear()
            with monkeypatch.context() as patch:
                patch.setattr("time.thread_time", lambda: 0.0)  # a garbage collection may take any time
                await client.chat("Hi", response_format=form)
            assert hops == []

    run(server, body)


def test_a_stream_checks_a_cheap_schema_at_once_and_a_costly_one_when_it_is_opened(server):
    options = [str(at) for at in range(6000)]
    slow = {"enum": options, "not": {"pattern": "x" * 40_000}}  # a pattern this long is parsed by a worker
    server.script(streams('"1', '7"'))

    async def body(client):
        with pytest.raises(UsageError, match="not valid"):
            client.chat_stream("Hi", response_format={"minimum": "1"})
        stream = client.chat_stream("Hi", response_format={"$defs": {"a": {"minimum": "1"}}} | slow)
        with pytest.raises(UsageError, match="not valid"):
            await stream.final()
        assert server.posts == []

        messages = [{"role": "user", "content": "Hi"}]
        stream = client.chat_stream(messages, response_format=slow, seed=1)
        messages[0]["content"] = "Changed"
        assert [draft async for draft in stream.partials()] == ["1", "17"]
        sent = server.posts[0].body
        assert (sent["seed"], sent["messages"][0]["content"][:2]) == (1, "Hi")
        assert '"5999"' in json.dumps(sent)

    run(server, body)
