"""A client pickles, and deep-copies, as its arguments."""

import copy
import pickle
import types

import httpx
import pytest

from hfclient import AsyncClient, Client, LocalOptions, UsageError
from hfclient.client.base import get_handle
from hfclient.testing import Failure, FakeEndpoint
from tests.processes.children import ask, close


def repickled(value):
    return pickle.loads(pickle.dumps(value))


class Named(Client):
    def __init__(self, name, url):
        super().__init__("m", base_url=url)
        self.names = [name]


class Owner:
    def __init__(self, url, spare_url):
        self.kinds = []
        self.spare = Client("m", base_url=spare_url, on_status=self.record)
        self.client = Client("m", base_url=url, max_retries=0, fallbacks=[self.spare], on_status=self.record)

    def record(self, status):
        self.kinds.append(status.kind)


@pytest.fixture
def down():
    with FakeEndpoint() as fake:
        yield fake.script(Failure(500), repeat=True)


@pytest.mark.parametrize("duplicate", [repickled, copy.deepcopy])
@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_a_used_client_keeps_its_settings_and_fallbacks(echo, down, kind, duplicate):
    spare = kind("m", base_url=echo.url, api_key="spare-key", headers=types.MappingProxyType({"x-a": "1"}))
    client = kind("first", base_url=down.url, api_key="first-key", fallbacks=[spare])
    variant = client.with_options(max_retries=0, headers={"x-b": "2"})
    ask(variant, "Hi")
    other = duplicate(variant)
    close(client), close(spare)

    assert ask(other, "Hi") == "Hi"
    for fake in (down, echo):
        original, copied = fake.requests
        assert (copied.headers, copied.body) == (original.headers, original.body)
    close(other)
    with pytest.raises(UsageError, match="closed"):
        ask(other, "closed")


def test_a_shallow_copy_shares_the_backend(echo):
    with echo.client(on_status=lambda status: None) as client:
        assert get_handle(copy.copy(client)) is get_handle(client)


def test_a_deep_copy_keeps_what_would_not_pickle(echo):
    assert ask(copy.deepcopy(echo.client(on_status=lambda status: None)), "Hi") == "Hi"


@pytest.mark.parametrize("duplicate", [repickled, copy.deepcopy])
def test_a_subclass_keeps_its_attributes(echo, duplicate):
    client = Named("mine", echo.url)
    with duplicate(client) as other:
        assert (type(other), other.names, ask(other, "Hi")) == (Named, ["mine"], "Hi")
        assert other.names is not client.names


def test_on_status_may_be_a_method_of_the_clients_owner(echo, down):
    spare = repickled(Owner(down.url, echo.url).spare)
    owner = get_handle(spare).settings.on_status.__self__
    assert ask(owner.client, "Hi") == "Hi"
    assert owner.kinds == ["fallback"]


def test_a_fake_endpoints_client_pickles_if_it_uses_the_port(echo):
    with repickled(echo.client(base_url=echo.url)) as client:
        assert ask(client, "Hi") == "Hi"


def test_a_token_from_the_environment_is_not_in_the_pickle(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert b"hf_secret" not in pickle.dumps(Client("org/m"))


def test_a_local_client_pickles_unloaded(tiny):
    answer = tiny.chat("Hi", max_tokens=3, temperature=0).text
    with repickled(tiny) as other:
        assert get_handle(other).info.context_length is None
        assert other.chat("Hi", max_tokens=3, temperature=0).text == answer
    options = LocalOptions(max_batch=3)
    assert get_handle(repickled(Client("m", backend="local", local=options))).info.local_options == options


@pytest.mark.parametrize("in_fallback", [False, True])
@pytest.mark.parametrize("name", ["http_client", "on_status"])
def test_what_cannot_be_pickled_is_named(name, in_fallback):
    client = Client("org/m", **{name: httpx.Client() if name == "http_client" else lambda status: None})
    with pytest.raises(UsageError, match=name) as caught:
        pickle.dumps(Client("org/m", fallbacks=[client]) if in_fallback else client)
    assert caught.value.code == "not_picklable"
