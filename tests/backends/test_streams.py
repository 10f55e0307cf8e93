"""The life of a stream and of its connection."""

import asyncio
import contextlib
import gc
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest

from hfclient import AsyncClient, AuthError, Client, StreamInterrupted, UsageError
from hfclient.backends.http import exchange
from tests.support.fake import HOLD, Answer, chunk, events, says, streams

pytestmark = pytest.mark.all_modes

ENDLESS = events(chunk("a"), chunk("b"), HOLD)


def let_the_read_begin():
    """Makes it likely that another thread is inside its read. The outcome must be the same if it is not."""
    time.sleep(0.1)


def test_creating_a_stream_sends_nothing_and_entering_it_raises(client, server):
    server.script(Answer([], 401))
    stream = client.chat_stream("Hi")
    assert server.seen == []
    with pytest.raises(AuthError), stream:
        pytest.fail("entered")


def test_views_share_one_position(client, server):
    server.script(streams("a", "b", "c"))
    with client.chat_stream("Hi") as stream:
        assert next(stream).choices[0].delta.content == "a"
        assert next(stream.iter_text()) == "b"
        assert list(stream.iter_text()) == ["c"]
        assert list(stream) == []
    assert stream.final().text == "abc"


def test_leaving_the_block_frees_the_connection(client, server):
    server.script(ENDLESS)
    with client.chat_stream("Hi") as stream:
        next(stream)
    assert server.left.acquire(timeout=60)
    with pytest.raises(StreamInterrupted, match="closed") as caught:
        stream.final()
    assert caught.value.partial_text == "a"


def test_break_frees_the_connection(client, server):
    server.script(ENDLESS)
    stream = client.chat_stream("Hi")
    for _ in stream:
        break
    assert server.left.acquire(timeout=60)


def test_dropping_a_stream_frees_the_connection(client, server):
    server.script(ENDLESS)
    next(client.chat_stream("Hi"))
    assert server.left.acquire(timeout=60)


def test_a_finalizer_may_run_while_the_watchdog_starts(server, monkeypatch):
    """The collector can run on the new thread before it has started, and close an earlier stream there."""
    start, closed = threading.Thread.start, []

    def start_after_a_finalizer(thread):
        if thread.name == "hfclient-watchdog":
            start(finalizer := threading.Thread(target=earlier.close))
            finalizer.join(30)
            closed.append(not finalizer.is_alive())
        start(thread)

    with Client("m", base_url=server.script(streams("a")).url) as client:
        earlier = client.chat_stream("Hi")
        earlier.final()
        for thread in threading.enumerate():
            if thread.name == "hfclient-watchdog":
                thread.join(30)
        monkeypatch.setattr(threading.Thread, "start", start_after_a_finalizer)
        assert client.chat_stream("Hi").final().text == "a"
    assert closed == [True]


def test_a_finished_stream_gives_its_connection_back(client, server, monkeypatch):
    monkeypatch.setattr(exchange, "_DRAIN_SECONDS", 60)  # or a slow server's connection is dropped
    server.script(streams("a"))
    for _ in range(3):
        client.chat_stream("Hi").final()
    assert len({seen.port for seen in server.posts}) == 1


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancelling_frees_a_pool_of_one_without_warnings(server, backend):
    server.script(ENDLESS, ENDLESS, says("ok"))

    async def main():
        async with httpx.AsyncClient(limits=httpx.Limits(max_connections=1)) as http:
            async with AsyncClient("m", base_url=server.url, http_client=http, timeout=60) as client:
                with anyio.CancelScope() as scope:
                    async for _ in client.chat_stream("Hi"):
                        scope.cancel()
                async for _ in client.chat_stream("Hi"):
                    break
                text = (await client.chat("Hi")).text
            gc.collect()
            return text, http.is_closed

    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert anyio.run(main, backend=backend) == ("ok", False)
    assert [str(warning.message) for warning in caught] == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_one_async_client_in_two_event_loops(server):
    client = AsyncClient("m", base_url=server.script(says("ok")).url)
    assert [asyncio.run(client.chat("Hi")).text for _ in range(2)] == ["ok", "ok"]
    asyncio.run(client.aclose())


def test_the_sync_client_inside_an_event_loop(server):
    async def main():
        with Client("m", base_url=server.script(Answer([], 500), streams("ok")).url) as client:
            return client.chat_stream("Hi").final().text

    assert asyncio.run(main()) == "ok"


def test_with_options_shares_connections_and_leaves_the_original_alone(connect, server):
    server.script(says("ok"))
    client = connect("m", base_url=server.url, headers={"X-A": "1"})
    with client.with_options(headers={"X-B": "2"}) as other:
        other.chat("Hi")
    client.chat("Hi")
    assert [(seen.headers["X-A"], seen.headers["X-B"]) for seen in server.posts] == [("1", "2"), ("1", None)]
    assert server.posts[0].port == server.posts[1].port
    client.close()
    with pytest.raises(UsageError, match="closed"):
        other.chat("Hi")


@pytest.mark.parametrize("opening", [False, True], ids=["reading", "opening"])
@pytest.mark.parametrize("resume", [False, True])
def test_closing_from_elsewhere_ends_a_waiting_read(client, server, opening, resume):
    asked, closed = threading.Event(), threading.Event()

    def answer(seen):
        asked.set()
        if opening:
            closed.wait(60)
        return ENDLESS

    server.play("vllm", {}).script(answer)
    stream = client.with_options(timeout=1e10, resume=resume).chat_stream("Hi")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(stream.final)
        assert asked.wait(60)
        let_the_read_begin()
        stream.close()
        closed.set()
        assert isinstance(reading.exception(timeout=60), StreamInterrupted)
    assert len(server.posts) == 1
    assert server.left.acquire(timeout=60)


def test_more_streams_than_one_pool_holds(client, server):
    server.script(ENDLESS)
    with contextlib.ExitStack() as running:
        opened = [running.enter_context(client.chat_stream("Hi")) for _ in range(40)]
        assert [next(stream.iter_text()) for stream in opened] == ["a"] * 40
    assert all(server.left.acquire(timeout=60) for _ in opened)


def test_closing_the_client_ends_a_waiting_read(client, server):
    server.script(ENDLESS)
    with ThreadPoolExecutor() as pool, client.chat_stream("Hi") as stream:
        reading = pool.submit(stream.final)
        let_the_read_begin()
        client.close()
        assert isinstance(reading.exception(timeout=60), StreamInterrupted)
