"""However and whenever a call is ended, the server sees the hang-up and the client goes on working."""

import asyncio
import contextlib
import gc
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

import hfclient as hf
from hfclient.backends.http.transport import pools
from tests.support.wire import PATIENCE, WireServer, deaf_port

HUGE = "a" * 12_000_000  # more than the kernel's buffers hold
ROUTES = {"tunnel": "tunnel", "handshake": "tls"}


def wire(route, authority):
    return WireServer(None if route == "plain" else authority.valid, tunnel=route == "tunnel")


def pool_of_one(kind, server, authority):
    return kind(verify=authority.trusting, proxy=server.proxy, limits=httpx.Limits(max_connections=1))


def eventually(condition):
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.002)


async def soon(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.0005)


@pytest.fixture(autouse=True)
def _no_collector():
    """It would close what the client forgot."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def leases(monkeypatch):
    """The httpx clients that are on loan."""
    lent, borrow = [], pools.ClientPools.borrow

    @contextlib.contextmanager
    def counted(self):
        with borrow(self) as client:
            lent.append(client)
            try:
                yield client
            finally:
                lent.remove(client)

    monkeypatch.setattr(pools.ClientPools, "borrow", counted)
    return lent


async def turns(count):
    for _ in range(count):
        await anyio.lowlevel.checkpoint()


async def by_scope(call, when):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        await when()
        tasks.cancel_scope.cancel()


async def by_gather_in_a_scope(call, when):
    async def gathered():
        await asyncio.gather(call())

    await by_scope(gathered, when)


def by_cancels(*gaps):
    """`task.cancel()` once, and again after each gap of so many turns."""

    async def cancel(call, when):
        task = asyncio.create_task(call())
        await when()
        task.cancel()
        for gap in gaps:
            await turns(gap)
            task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    return cancel


CANCELS = {
    "scope": by_scope,
    "trio": by_scope,
    "gather": by_gather_in_a_scope,
    "once": by_cancels(),
    "twice": by_cancels(1),
    "always": by_cancels(*[1] * 20),
}


@pytest.mark.parametrize(
    ("how", "route", "reused", "streamed"),
    [
        ("always", "tunnel", False, True),
        ("trio", "tunnel", False, False),
        ("gather", "plain", False, False),
        ("scope", "plain", False, True),
        ("twice", "plain", True, True),
        ("once", "tls", True, False),
    ],
)
def test_cancelling_at_every_turn_of_the_loop(authority, leases, how, route, reused, streamed):
    """The server shares the loop, so the turns are the same each time. Another call waits for the slot."""

    async def cancel_after(count, server):
        finished, answers = [], []
        async with pool_of_one(httpx.AsyncClient, server, authority) as http:
            client = hf.AsyncClient(
                "m", base_url=server.url, http_client=http, max_retries=0, timeout=PATIENCE
            )
            if reused:
                await client.chat("Hi")

            async def call():
                finished.append(await (client.chat_stream("Hi").final() if streamed else client.chat("Hi")))

            async def next_in_line():
                await turns(6)
                answers.append((await client.chat("Hi")).text)

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(next_in_line)
                await CANCELS[how](call, lambda: turns(count))
            assert answers == ["ok"]
            await soon(lambda: server.open == 1 and not leases)
            assert "Requests: 0 active, 0 queued" in repr(
                http._transport_for_url(httpx.URL(server.url))._pool
            )
            await client.aclose()
        await soon(lambda: server.open == 0)
        return finished

    async def main():
        async with wire(route, authority).running() as server:
            count = 0
            while not await cancel_after(count, server):
                count += 1
            return count

    assert anyio.run(main, backend="trio" if how == "trio" else "asyncio") > 10


PHASES = ["tunnel", "handshake", "upload", "headers", "error", "body"]


@pytest.mark.parametrize("how", ["trio", "gather", "always"])
def test_cancelling_in_each_phase_with_our_own_pools(authority, leases, monkeypatch, how):
    monkeypatch.setenv("SSL_CERT_FILE", authority.bundle)

    async def main():
        async with wire("tunnel", authority).running() as server:
            monkeypatch.setenv("HTTPS_PROXY", server.proxy)
            monkeypatch.setenv("no_proxy", "")
            async with hf.AsyncClient("m", base_url=server.url, max_retries=0) as client:
                for server.stall in PHASES:
                    await CANCELS[how](
                        lambda: client.chat_stream(HUGE if server.stall == "upload" else "Hi").final(),
                        lambda: soon(lambda: server.stalled.acquire(blocking=False)),
                    )
                    server.stall = None
                    await soon(lambda: server.open == 0 and not leases)
                assert (await client.chat("Hi")).text == "ok"

    anyio.run(main, backend="trio" if how == "trio" else "asyncio")


@pytest.fixture
def stalling(request, connect, mode, authority):
    """A server that is about to stall, a client whose pool has one slot, and the prompt to send."""
    phase = request.param
    with wire(ROUTES.get(phase, "plain"), authority).in_thread() as server:
        http = pool_of_one(httpx.Client if mode == "sync" else httpx.AsyncClient, server, authority)
        client = connect("m", base_url=server.url, http_client=http, max_retries=0, timeout=None)
        if phase not in ROUTES:
            client.chat("Hi")  # a reused connection, of which httpx shows nothing until the headers
        server.stall = phase
        yield server, client, HUGE if phase == "upload" else "Hi"
        http.close() if mode == "sync" else client.portal.call(http.aclose)


def hangs_up(server):
    server.stall = None
    eventually(lambda: server.open == 0)


@pytest.mark.all_modes
@pytest.mark.parametrize("stalling", PHASES, indirect=True)
def test_a_time_limit_holds_in_each_phase(stalling, leases, mode):
    server, client, prompt = stalling
    limit, seconds = "timeout" if mode == "trio" else "deadline", 0.1
    while not server.stalled.acquire(blocking=False):  # on a busy machine, it may end before the phase
        with pytest.raises((hf.RequestTimeout, hf.BadRequest)) as caught:
            client.with_options(**{limit: seconds}).chat_stream(prompt).final()
        seconds *= 2
    assert caught.value.code == ("bad_request" if server.stall == "error" else limit)
    hangs_up(server)
    assert (client.chat("Hi").text, leases) == ("ok", [])


@pytest.mark.all_modes
@pytest.mark.parametrize("stalling", ["tunnel", "handshake", "upload", "headers", "body"], indirect=True)
def test_closing_the_client_ends_a_call_in_each_phase(stalling, leases):
    server, client, prompt = stalling
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.chat, prompt)
        assert server.stalled.acquire(timeout=PATIENCE)
        client.close()
        assert call.exception(PATIENCE).code in ("client_closed", "interrupted")
    hangs_up(server)
    assert leases == []


@pytest.mark.all_modes
@pytest.mark.parametrize("stalling", ["handshake", "headers"], indirect=True)
def test_closing_a_stream_that_has_not_begun(stalling):
    server, client, prompt = stalling
    stream = client.with_options(max_retries=3).chat_stream(prompt)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(stream.final)
        assert server.stalled.acquire(timeout=PATIENCE)
        stream.close()
        assert call.exception(PATIENCE).code == "stream_closed"
    hangs_up(server)
    assert client.chat("Hi").text == "ok"


@pytest.mark.parametrize("stalling", PHASES, indirect=True)
def test_ctrl_c_in_each_phase(stalling, leases):
    server, client, prompt = stalling
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread takes signals")

    def press():
        assert server.stalled.acquire(timeout=PATIENCE)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), ThreadPoolExecutor() as pool:  # noqa: PT012
            pool.submit(press)
            client.chat(prompt)
    finally:
        signal.signal(signal.SIGUSR1, before)
    hangs_up(server)
    assert (client.chat("Hi").text, leases) == ("ok", [])


@pytest.mark.all_modes
@pytest.mark.parametrize("ending", ["deadline", "client_closed"])
def test_a_resolver_that_never_answers(connect, monkeypatch, ending):
    asked, over, resolve = threading.Event(), threading.Event(), socket.getaddrinfo

    def stuck(host, port, family=0, type=0, proto=0, flags=0):
        if flags & socket.AI_NUMERICHOST:  # trio's test for an address
            return resolve(host, port, family, type, proto, flags)
        asked.set()
        over.wait()
        raise socket.gaierror(socket.EAI_AGAIN, "no answer")

    monkeypatch.setattr(socket, "getaddrinfo", stuck)
    client = connect("m", base_url="http://localhost", deadline=0.1 if ending == "deadline" else None)
    with ThreadPoolExecutor() as pool:
        try:
            call = pool.submit(client.chat, "Hi")
            if ending == "client_closed":
                assert asked.wait(PATIENCE)
                client.close()
            assert call.exception(PATIENCE).code == ending
        finally:
            over.set()


@pytest.mark.all_modes
def test_a_deadline_while_connecting(connect):
    with deaf_port() as port, pytest.raises(hf.RequestTimeout, match="deadline"):
        connect("m", base_url=f"http://127.0.0.1:{port}", deadline=0.1).chat("Hi")


def test_a_connection_that_a_hook_gave_back_is_left_alone(authority):
    """The response is read before we see it, and its connection then serves another request."""
    with WireServer().in_thread() as server:
        with httpx.Client(event_hooks={"response": [httpx.Response.read]}) as http:
            with hf.Client("m", base_url=server.url, http_client=http) as client, client.chat_stream("Hi"):
                pass
            assert http.post(server.url, json={}).is_success
        assert server.accepted == 1


def test_a_hook_that_displaces_our_trace():
    def displace(request):
        request.extensions["trace"] = lambda event, info: None

    with WireServer().in_thread() as server, httpx.Client(event_hooks={"request": [displace]}) as http:
        server.stall = "body"
        with pytest.raises(hf.RequestTimeout):
            hf.Client("m", base_url=server.url, http_client=http, timeout=0.2).chat("Hi")
        hangs_up(server)


@pytest.mark.parametrize("how", ["trio", "always"])
def test_cancelling_a_batch(how, leases):
    async def main():
        async with WireServer().running() as server, hf.AsyncClient("m", base_url=server.url) as client:
            server.stall = "headers"

            async def batch():
                async for _ in client.batch(["Hi"] * 20, concurrency=5):
                    pass

            await CANCELS[how](batch, lambda: soon(lambda: server.open == 5))
            await soon(lambda: server.open == 0 and not leases)

    anyio.run(main, backend="trio" if how == "trio" else "asyncio")


@pytest.mark.parametrize("count", range(4))
@pytest.mark.filterwarnings("ignore:coroutine .connect_tcp.* was never awaited")  # anyio's own
def test_a_loop_that_ends_with_calls_in_flight(count):
    async def main(url):
        call = asyncio.create_task(hf.AsyncClient("m", base_url=url).chat("Hi"))
        await turns(count)
        return call

    with WireServer().in_thread() as server:
        assert asyncio.run(main(server.url)).cancelled()


@pytest.mark.parametrize("phase", ["headers", "body"])
def test_a_starlette_route_whose_client_leaves(phase):
    async def main():
        async with WireServer().running() as upstream, hf.AsyncClient("m", base_url=upstream.url) as client:
            upstream.stall = phase

            async def answers():
                await asyncio.gather(client.chat("Hi"), client.chat("Hi"), client.chat_stream("Hi").final())
                yield b"never"

            app = Starlette(routes=[Route("/", lambda request: StreamingResponse(answers()))])
            gateway = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
            with socket.create_server(("127.0.0.1", 0)) as listener:
                serving = asyncio.create_task(gateway.serve([listener]))
                async with await anyio.connect_tcp(*listener.getsockname()) as visitor:
                    await visitor.send(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
                    for _ in range(3):
                        await soon(lambda: upstream.stalled.acquire(blocking=False))
                await soon(lambda: upstream.open == 0)
                gateway.should_exit = True
                await serving

    asyncio.run(main())
