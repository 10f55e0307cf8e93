"""`hfclient.serve`: either client, in either kind of block, and nothing left behind."""

import asyncio
import logging
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest

from hfclient import AsyncClient, Client, Unsupported, UsageError, serve
from hfclient.testing import Failure, FakeEndpoint, Reply
from tests.server.helpers import HI, TIME_LIMIT, events_of, http, text_of, wait_until


def ask(server, **fields):
    headers = {"Authorization": f"Bearer {server.api_key}", "Connection": "close"}
    return http().post(
        f"{server.base_url}/chat/completions", json={"messages": HI, **fields}, headers=headers
    )


def answer(server, **fields):
    response = ask(server, **fields)
    assert response.is_success, response.text
    return response.json()["choices"][0]["message"]["content"]


def new_threads(before):
    """Without the fake's, and the watchdog that is the client's own."""
    names = [thread.name for thread in threading.enumerate() if thread not in before]
    return [name for name in names if name.startswith(("hfclient-serve", "AnyIO", "asyncio"))]


def open_files():
    return len(os.listdir("/dev/fd"))


@pytest.mark.parametrize("kind", ["client", "async_client"])
def test_a_block_leaves_nothing_behind(kind):
    fake = FakeEndpoint().cold_start(300).script("One two.", repeat=True)
    access = logging.getLogger("uvicorn.access")
    threads, files = threading.enumerate(), open_files()
    state = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), access.propagate
    with serve(getattr(fake, kind)("m")) as server:
        assert fake.requests == []
        assert answer(server) == text_of(events_of(ask(server, stream=True))[:-1]) == "One two."
        assert state == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), access.propagate)
        assert server.base_url.startswith("http://127.0.0.1:")
        assert server.base_url in repr(server)
        assert server.api_key not in repr(server)
        assert http().get(f"{server.base_url}/models", headers={"Connection": "close"}).status_code == 401
    assert new_threads(threads) == []
    assert open_files() <= files
    with pytest.raises(httpx.ConnectError):
        ask(server)


class Counting(httpx.AsyncBaseTransport):
    def __init__(self):
        self.inner, self.paths = httpx.AsyncHTTPTransport(verify=False), []

    async def handle_async_request(self, request):
        self.paths.append(request.url.path)
        return await self.inner.handle_async_request(request)

    async def aclose(self):
        await self.inner.aclose()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("is_own", [False, True])
def test_a_blocking_caller_inside_async_with_shares_no_connection_with_the_users_loop(backend, is_own):
    transport = Counting()

    async def main():
        async with (
            httpx.AsyncClient(transport=transport, headers={"X-Team": "a"}) as own,
            AsyncClient("m", base_url=fake.url, http_client=own if is_own else None, timeout=20) as client,
        ):
            assert (await client.chat("Before")).text == "Yes."
            async with serve(client) as server:
                assert answer(server) == "Yes."  # which blocks this loop
                assert (await client.chat("During")).text == "Yes."
                assert answer(server) == "Yes."
            assert (await client.chat("After")).text == "Yes."

    with FakeEndpoint().script("Yes.", repeat=True) as fake:
        anyio.run(main, backend=backend)
    ports = [request.port for request in fake.requests]
    assert ports[0] == ports[2] == ports[4] != ports[1] == ports[3]
    if is_own:
        assert [request.headers["X-Team"] for request in fake.requests] == ["a"] * 5
        assert transport.paths.count("/v1/chat/completions") == 5


def test_a_cancelled_block_still_stops():
    async def main():
        with anyio.CancelScope() as scope:
            async with serve(FakeEndpoint().script("Yes.").client()) as server:
                assert answer(server) == "Yes."
                scope.cancel()
                await anyio.sleep_forever()
        return new_threads(threads)

    threads = threading.enumerate()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(asyncio.run, main()).result() == []


@pytest.mark.parametrize("kind", ["client", "async_client"])
def test_a_clients_settings_hold(kind):
    first = FakeEndpoint(endpoint="acme/m").pause().script(Failure(500, "No"), repeat=True)
    second, waits = FakeEndpoint().script("Second."), []
    settings = {"defaults": {"temperature": 0.25}, "on_status": waits.append, "resume_paused": True}
    client = getattr(first, kind)("one", fallbacks=[getattr(second, kind)("two")], **settings)
    with serve(client) as server:
        reply = ask(server).json()
    assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("two", "Second.")
    assert second.requests[-1].body["temperature"] == 0.25
    assert waits[-1].kind == "fallback"


def test_a_sync_clients_calls_run_side_by_side():
    barrier = threading.Barrier(8, timeout=TIME_LIMIT)
    fake = FakeEndpoint().script(lambda request: str(barrier.wait()), repeat=True)
    with serve(fake.client("m")) as server, ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: answer(server), range(8))) == list("01234567")


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize("stage", ["cold", "headers", "first token", "later token"])
def test_leaving_ends_the_calls_under_way(kind, stage):
    reply = Reply("One two three", stall_after=2 if stage == "later token" else 0)
    threads = threading.enumerate()
    with FakeEndpoint().script(reply) as fake, ThreadPoolExecutor(1) as pool:
        fake.cold_start(600 if stage == "cold" else 0)
        with serve(kind("m", base_url=fake.url)) as server:
            asking = pool.submit(ask, server, stream=stage != "headers")
            wait_until(lambda: fake.requests)
        assert new_threads(threads) == []
        assert "shutting_down" in asking.result().text


def test_the_callers_own_errors_are_told_in_full():
    fake = FakeEndpoint(api_key="right")
    with serve(fake.client("m", api_key="not-right")) as server:
        response = ask(server)
    assert response.json()["error"]["message"].startswith("AuthError: ")
    assert "not-right" not in response.text


def test_a_model_that_is_not_named_is_asked_for_its_name():
    with serve(FakeEndpoint("vllm", model="org/named").client()) as server:
        listed = http().get(f"{server.base_url}/models", headers={"x-api-key": server.api_key})
    assert listed.json()["data"][0]["id"] == "org/named"


def test_a_local_model_is_loaded_once(folder, monkeypatch):
    from local_backend import backend

    started, start = [], backend.EngineThread
    monkeypatch.setattr(backend, "EngineThread", lambda *args: started.append(args) or start(*args))
    with Client(folder, backend="local", defaults={"max_tokens": 4, "temperature": 0}) as client:
        with serve(client) as server:
            assert answer(server) == (text := client.chat("Hi").text)
        assert client.chat("Hi").text == text
    assert len(started) == 1


def test_misuse_is_named(monkeypatch):
    with pytest.raises(UsageError, match="not str"):
        serve("org/m")
    server = serve(FakeEndpoint().client())
    with pytest.raises(UsageError, match="Use it in a block"):
        ask(server)
    with server, pytest.raises(UsageError, match="running already"):
        server.__enter__()
    monkeypatch.delitem(sys.modules, "hfclient.server.running")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(Unsupported, match=r'uvicorn.*pip install "\.\[serve\]"'):
        serve(FakeEndpoint().client())
