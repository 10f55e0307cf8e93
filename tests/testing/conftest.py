import contextlib

import anyio.from_thread
import pytest

from tests.support.modes import Blocking
from tests.support.parts import ROOT
from tests.support.servers import llama_server, wait_for


@pytest.fixture
def portal(mode):
    with contextlib.ExitStack() as stack:
        yield None if mode == "sync" else stack.enter_context(anyio.from_thread.start_blocking_portal(mode))


@pytest.fixture(params=["in process", "on a port"])
def reach(request, portal):
    """Makes a fake endpoint's own client, in the test's mode, with a socket and without."""
    with contextlib.ExitStack() as stack:

        def make(fake, *model, **options):
            if request.param == "on a port":
                options["base_url"] = stack.enter_context(fake).url
            if portal is None:
                return stack.enter_context(fake.client(*model, **options))
            return stack.enter_context(Blocking(fake.async_client(*model, **options), portal))

        yield make


@pytest.fixture(scope="session")
def llamacpp(tmp_path_factory):
    log, template = tmp_path_factory.mktemp("llamacpp") / "log", ROOT / "tests" / "data" / "tools.jinja"
    with llama_server(log, "--chat-template-file", template) as url:
        yield wait_for(url)
