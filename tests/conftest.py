import os
import signal

import pytest

from hfclient import Client, LocalOptions
from hfclient.backends import retry
from hfclient.backends.base import WrapperBackend
from hfclient.client.base import get_handle
from tests.support import servers
from tests.support.fake import FakeServer
from tests.support.modes import MODES, connector
from tests.support.parts import MODEL, ROOT, save_small, save_with_tokenizer

# The tests are of the CPU, and Triton's kernels run in its interpreter. scripts/gpu-check is for a GPU.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
for variable in ("MODEL", "BASE_URL", "API_KEY", "BACKEND", "FALLBACK_KEY"):  # the developer's own servers
    os.environ.pop(f"HFCLIENT_{variable}", None)
# Compiled kernels are shared by the tests' processes, and kept out of the developer's own cache.
os.environ["HFCLIENT_CACHE"] = str(ROOT / ".cache" / "hfclient")
# Read when torch is imported. Threads that spin make small models a hundred times slower on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("all_modes") and "mode" in metafunc.fixturenames:
        metafunc.parametrize("mode", MODES)


def pytest_itemcollected(item):
    """Mark the tests of real servers, and group those of each slow one for `--dist loadgroup`."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else []
    words = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
    if any(f"{name}_url" in words for name in ("llama", *servers.SHARED)):
        item.add_marker(pytest.mark.servers)
    if item.get_closest_marker("servers"):
        for name in servers.SHARED:
            if words & {name, f"{name}_url"}:
                item.add_marker(pytest.mark.xdist_group(name))


def pytest_runtest_setup(item):
    servers.current_test = item


@pytest.fixture
def mode():
    """Logic that is written once runs sync. A test marked `all_modes` runs on asyncio and trio too."""
    return "sync"


@pytest.fixture
def connect(mode):
    """Makes clients of that mode, and closes them."""
    with connector(mode) as make:
        yield make


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.005)
    with FakeServer() as fake:
        yield fake
        fake.shutdown()


@pytest.fixture
def client(connect, server):
    return connect("m", base_url=server.url)


@pytest.fixture(scope="session")
def llama_url(tmp_path_factory):
    with servers.llama_server(tmp_path_factory.mktemp("llama") / "server.log") as url:
        yield servers.wait_for(url)


@pytest.fixture(scope="session")
def ollama_url(tmp_path_factory):
    with servers.shared_server("ollama", tmp_path_factory.mktemp("ollama")) as url:
        yield url


@pytest.fixture(scope="session")
def vllm_url(tmp_path_factory):
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with servers.shared_server("vllm", tmp_path_factory.mktemp("vllm"), *tools) as url:
        yield url


@pytest.fixture(scope="session")
def sglang_url(tmp_path_factory):
    """Without a tool parser, which is its default and the harder case: a forced call comes back as text."""
    with servers.shared_server("sglang", tmp_path_factory.mktemp("sglang")) as url:
        yield url


@pytest.fixture(scope="session")
def transformers_url(tmp_path_factory):
    with servers.shared_server("transformers", tmp_path_factory.mktemp("transformers")) as url:
        yield url


@pytest.fixture(scope="session")
def smol():
    with Client(MODEL, backend="local") as local:
        yield local


class _BorrowedBackend(WrapperBackend):
    """Another client's backend, which stays open when this client closes."""

    async def close(self, runtime):
        pass


@pytest.fixture
def reuse_smol(smol, monkeypatch):
    """A new local client of the same model and options uses `smol`'s engine, because a load takes seconds."""
    from local_backend.backend import LocalBackend

    def create(model, options):
        if (model, options) == (MODEL, LocalOptions()):
            return _BorrowedBackend(get_handle(smol).backend)
        return LocalBackend(model, options)

    monkeypatch.setattr("local_backend.backend.LocalBackend", create)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Small random weights behind SmolLM2's tokenizer. The logits are wider than the tokenizer."""
    return save_with_tokenizer(tmp_path_factory.mktemp("tiny"), "smollm", vocab_size=60000)


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    with Client(tiny_folder, backend="local") as local:
        yield local


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    """Small random weights behind a tokenizer of 300 tokens."""
    return save_small(tmp_path_factory.mktemp("small"))
