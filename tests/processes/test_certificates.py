"""A process loads the CA bundle once, and again only when it has changed."""

import asyncio
import shutil
import ssl
import subprocess

import httpx
import pytest

from hfclient import AsyncClient, Client, ConnectionFailed
from tests.processes.children import ask, in_child, needs_fork

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="makes certificates")


def certificate(folder, name):
    command = (
        f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={name} "
        f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / f"{name}.pem"


@pytest.fixture
def url(echo, tmp_path, monkeypatch):
    """`echo` behind TLS, with a certificate that SSL_CERT_FILE names."""
    path = certificate(tmp_path, "server")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, path.with_suffix(".key"))
    url, loopback = echo.url.replace("http:", "https:"), echo._loopback

    def accept():
        connection, address = loopback.socket.accept()
        return context.wrap_socket(connection, server_side=True), address

    loopback.get_request = accept
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    return url


def test_all_clients_and_event_loops_share_one_load(url, monkeypatch):
    loads, create = [], httpx.create_ssl_context
    monkeypatch.setattr(httpx, "create_ssl_context", lambda: loads.append(1) or create())
    client = AsyncClient("m", base_url=url)
    for one in (client, client, AsyncClient("m", base_url=url), Client("m", base_url=url)):
        assert ask(one, "Hi") == "Hi"
    assert len(loads) == 1


def test_another_file_or_new_contents_are_loaded(url, tmp_path, monkeypatch):
    client, other = AsyncClient("m", base_url=url), certificate(tmp_path, "other")
    assert ask(client, "Hi") == "Hi"
    monkeypatch.setenv("SSL_CERT_FILE", str(other))
    with pytest.raises(ConnectionFailed, match="CERTIFICATE_VERIFY_FAILED"):
        ask(client, "Hi")
    with other.open("ab") as bundle:
        bundle.write((tmp_path / "server.pem").read_bytes())
    assert ask(client, "Hi") == "Hi"


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_leaves_its_parents_tls_sessions_whole(url, echo):
    async def use_and_close(client):
        async with client:
            return (await client.chat("child")).text

    async def main():
        async with AsyncClient("m", base_url=url) as client:
            await client.chat("parent"), blocking.chat("parent")
            assert in_child(lambda: asyncio.run(use_and_close(client))) == "child"
            assert in_child(lambda: (ask(blocking, "child"), blocking.close())[0]) == "child"
            await client.chat("parent"), blocking.chat("parent")

    with Client("m", base_url=url) as blocking:
        asyncio.run(main())
    assert len({request.port for request in echo.requests}) == 4
