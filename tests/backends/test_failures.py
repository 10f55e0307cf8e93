"""An error names its own cause, and a busy client is not taken for a dead server."""

import asyncio
import errno
import socket
import threading
import time

import pytest

import hfclient as hf
from hfclient.backends.http.protocols import errors
from hfclient.backends.http.transport import transports
from hfclient.testing import Failure
from hfclient.testing.fake.raw import RawResponse
from tests.support.fake import says
from tests.support.wire import WireServer, deaf_port

PAGE = "<html><head><title>504 Gateway Time-out</title><style>p{}</style></head><h1>nginx</h1></html>"


def failure(client, kind=hf.ConnectionFailed, **params):
    with pytest.raises(kind) as caught:
        client.with_options(max_retries=0).chat("Hi", **params)
    return caught.value


@pytest.fixture
def closed_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def proxy(monkeypatch):
    def use(url):
        for name in ("https_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "")

    return use


@pytest.mark.all_modes
def test_a_dead_proxy(connect, proxy, closed_port):
    proxy(f"http://ana:secret@127.0.0.1:{closed_port}")
    error = failure(connect("m", base_url="https://127.0.0.1:1"))
    assert (error.code, "HTTPS_PROXY" in error.hint) == ("proxy_failed", True)
    assert f"through the proxy 127.0.0.1:{closed_port}" in str(error)
    assert "secret" not in str(error)


@pytest.mark.parametrize(
    ("status", "code", "hint"),
    [
        (b"407 Login", "proxy_refused", "user name and password"),
        (b"403 No", "proxy_refused", "allow this host"),
        (b"502 Down", "unreachable", "the proxy can reach it"),
    ],
)
def test_a_proxy_that_makes_no_tunnel(connect, proxy, authority, status, code, hint):
    with WireServer(authority.valid, tunnel=True).in_thread() as server:
        server.tunnel_status = status
        proxy(server.proxy)
        error = failure(connect("m", base_url="https://127.0.0.1:1"))
    assert (error.code, hint in error.hint) == (code, True)


@pytest.mark.all_modes
@pytest.mark.parametrize("fault", ["private CA", "another name", "no TLS"])
def test_a_handshake_that_fails(connect, authority, monkeypatch, fault):
    if fault == "another name":
        monkeypatch.setenv("SSL_CERT_FILE", authority.bundle)
    tls = authority.issue("DNS:other.example") if fault == "another name" else authority.valid
    with WireServer(tls).in_thread() as wire:
        if fault == "no TLS":
            wire._talk = lambda stream: stream.send(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        error = failure(connect("m", base_url=wire.url))
    hint = {"private CA": "SSL_CERT_FILE", "another name": "certificate lists", "no TLS": "write http://"}[
        fault
    ]
    assert hint in error.hint
    assert "base_url" not in str(error)


@pytest.mark.all_modes
def test_too_many_open_files(connect, server, monkeypatch):
    client = connect("m", base_url=server.url, dialect="vllm")

    def refuse(*arguments, **keywords):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "__init__", refuse)
        error = failure(client)
    assert (error.code, "ulimit -n" in error.hint) == ("out_of_sockets", True)


@pytest.mark.all_modes
def test_a_closed_port_still_points_at_the_url(connect, closed_port):
    error = failure(connect("m", base_url=f"http://127.0.0.1:{closed_port}"))
    assert (error.code, "base_url" in error.hint) == ("unreachable", True)


@pytest.mark.parametrize(("slow_after", "posts"), [(0, 1), (1000, 2)])
def test_a_gateways_timeout_is_retried_only_if_it_came_quickly(
    client, server, monkeypatch, slow_after, posts
):
    monkeypatch.setattr(errors, "SLOW_SECONDS", slow_after)
    server.script(RawResponse([PAGE.encode()], 504))
    with pytest.raises(hf.ServerError) as caught:
        client.with_options(max_retries=1).chat("Hi")
    assert (caught.value.code, len(server.posts)) == ("gateway_timeout", posts)
    assert "504 Gateway Time-out: nginx" in str(caught.value)
    assert "<" not in str(caught.value)


@pytest.mark.parametrize(
    ("params", "hint"),
    [
        ({"response_format": {"enum": [f"label {at}" for at in range(500)]}}, "Cut its enums"),
        ({"tools": [{"name": "f", "description": "word " * 500}]}, "Offer fewer"),
        ({}, "Shorten the prompt"),
    ],
)
def test_an_overflow_blames_what_fills_the_context(client, server, params, hint):
    server.script(Failure(400, "This model's maximum context length is 100 tokens."))
    assert hint in failure(client, hf.ContextOverflow, **params).hint


def test_a_starved_event_loop_is_not_a_dead_server(server, monkeypatch):
    monkeypatch.setattr(transports, "CONNECT_SECONDS", 0.02)
    server.script(says("ok"))

    async def main():
        async with hf.AsyncClient("m", base_url=server.url, max_retries=0) as client:
            calls = asyncio.gather(*(client.chat("Hi") for _ in range(4)))
            for _ in range(12):  # each turn outlasts the time for connecting
                time.sleep(0.025)
                await asyncio.sleep(0)
            monkeypatch.setattr(transports, "CONNECT_SECONDS", 60)
            return [answer.text for answer in await calls]

    assert asyncio.run(main()) == ["ok"] * 4


@pytest.mark.all_modes
def test_a_server_that_never_accepts_is_unreachable(connect, monkeypatch):
    monkeypatch.setattr(transports, "CONNECT_SECONDS", 0.05)
    with deaf_port() as port:
        assert failure(connect("m", base_url=f"http://127.0.0.1:{port}")).code == "unreachable"


def test_sync_calls_share_their_threads(server, monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(
        threading.Thread, "start", lambda thread: started.append(thread.name) or start(thread)
    )
    monkeypatch.setattr("hfclient.backends.http.transport.watchdog.IDLE_SECONDS", 600)
    server.script(says("ok"))
    with hf.Client("m", base_url=server.url) as client:
        for _ in range(10):
            client.chat("Hi")
    assert (started.count("hfclient-connect"), started.count("hfclient-watchdog")) == (1, 1)
