"""One contract, and the same weights: the local engine, our own server, llama-server and Ollama."""

import asyncio

import pytest

from hfclient import AsyncClient, Client
from hfclient.testing import FakeEndpoint, run_contract
from tests.support.parts import MODEL
from tests.support.served import served


def not_passed(report):
    print(report)
    assert 0 < report.completion_tokens < 500
    assert (report.prompt_tokens < 2500, report.uncounted) == (True, 0)
    return {check.name: check.status for check in report.checks if check.status != "passed"}


def test_local(smol):
    report = run_contract(smol)
    assert not_passed(report) == {"errors": "unsupported"}


@pytest.mark.servers
def test_our_server():
    async def check(url):
        async with AsyncClient(url) as client:
            return await run_contract(client)

    with served(MODEL, backend="local") as url:
        report = asyncio.run(check(url))
    assert not_passed(report) == {}


@pytest.mark.servers
@pytest.mark.parametrize(("dialect", "expected"), [("llamacpp", {}), ("ollama", {"regex": "unsupported"})])
def test_other_servers(request, dialect, expected):
    with Client(request.getfixturevalue(dialect)) as client:
        report = run_contract(client)
    assert (report.dialect, not_passed(report)) == (dialect, expected)


def test_our_gateway_repairs_what_old_tgi_gets_wrong():
    with served(FakeEndpoint("tgi", version="2.4.1").async_client()) as url, Client(url) as client:
        report = run_contract(client)
    assert not_passed(report) == {}
