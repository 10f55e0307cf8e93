import contextlib

import pytest

from hfclient import AsyncClient, serve
from hfclient.testing import FakeEndpoint
from tests.server.helpers import KEY
from tests.support.fake import FakeServer, document
from tests.support.parts import random_model, save_small
from tests.support.served import served


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Like `small_folder`, with room for a tool's description."""
    return save_small(tmp_path_factory.mktemp("served"), random_model(max_position_embeddings=1024))


@pytest.fixture(scope="session")
def local_client(folder):
    return AsyncClient(folder, backend="local")


@pytest.fixture(scope="session")
def local_url(local_client):
    """The real engine, with random weights, behind a key."""
    with served(local_client, config={"key": KEY}) as url:
        yield url


@pytest.fixture(scope="session")
def shared_gateway():
    """A gateway and its upstream, for tests that change nothing but the script."""
    with FakeServer() as upstream:
        upstream.play("vllm", {"/version": {"version": "0.12.0"}})
        with served("org/m", base_url=upstream.url, api_key="hf_upstream/secret", max_retries=0) as url:
            yield url, upstream
        upstream.shutdown()


@pytest.fixture(scope="session")
def shared_fake():
    return FakeEndpoint(model="org/m", context_length=2000)


@pytest.fixture(scope="session")
def embedded(shared_fake):
    """`hfclient.serve`, over a sync client of `fake`."""
    with shared_fake.client("org/m", max_retries=0) as client, serve(client) as running:
        yield running


@pytest.fixture
def fake(shared_fake):
    shared_fake.requests.clear()
    return shared_fake.script()


@pytest.fixture
def url(shared_gateway):
    return shared_gateway[0]


@pytest.fixture
def upstream(shared_gateway):
    shared_gateway[1].seen.clear()
    return shared_gateway[1]


@pytest.fixture
def gateway(server):
    """Starts a gateway of the test's own in front of `server`."""
    # Or the gateway would spend the script's first answer on checking that the server generates.
    server.pages.setdefault("/v1/models", document({"data": [{"id": "m"}]}))
    with contextlib.ExitStack() as stack:
        yield lambda **keywords: stack.enter_context(served("m", base_url=server.url, **keywords))
