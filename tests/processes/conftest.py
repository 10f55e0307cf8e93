import pytest

from hfclient.testing import FakeEndpoint
from tests.processes.children import echo_prompt


@pytest.fixture
def echo():
    """A server that says each prompt back, so that another caller's answer shows."""
    with FakeEndpoint("vllm", model="m") as fake:
        yield fake.script(echo_prompt, repeat=True)
