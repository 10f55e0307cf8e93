"""One contract, and the same weights: the local engine, our own server, and five real servers."""

import asyncio

import pytest

from hfclient import AsyncClient, Client
from hfclient.testing import FakeEndpoint, run_contract
from tests.support.parts import MODEL
from tests.support.served import served
from tests.support.servers import url_fixture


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


def failed(*names):
    return dict.fromkeys(names, "failed")


# The table in docs/servers.md gives these too.
NOT_PASSED = {
    "llamacpp": {},
    "ollama": {"regex": "unsupported"},
    "vllm": failed("reply_shape"),
    "sglang": failed("reply_shape", "errors", "seeds", "tools"),
    "transformers": failed("chunk_shape", "errors", "stop_strings", "schema", "tools", "text_schema")
    | {"regex": "unsupported"},
}


@pytest.mark.servers
@pytest.mark.parametrize("dialect", NOT_PASSED)
def test_other_servers(request, dialect):
    fixture = "llamacpp" if dialect == "llamacpp" else url_fixture(dialect)  # its template has tools
    with Client(request.getfixturevalue(fixture)) as client:
        # Where nothing is enforced, each answer would run to the limit.
        report = run_contract(client, max_tokens=16 if dialect == "transformers" else 64)
    assert (report.dialect, not_passed(report)) == (dialect, NOT_PASSED[dialect])


def test_our_gateway_repairs_what_old_tgi_gets_wrong():
    with served(FakeEndpoint("tgi", version="2.4.1").async_client()) as url, Client(url) as client:
        report = run_contract(client)
    assert not_passed(report) == {}
