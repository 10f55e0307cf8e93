"""Backends that wrap backends, and servers that are data."""

from collections import Counter

import pytest

import hfclient as hf
from hfclient.backends.http import servers
from hfclient.client.base import get_handle, set_handle
from hfclient.testing import Failure, FakeEndpoint, Reply
from tests.seam import acme
from tests.seam.counting import CountingBackend
from tests.support.fake import says
from tests.support.parts import Person

ANA = {"name": "Ana", "age": 31}


def counted(client):
    counts = Counter()
    set_handle(client, get_handle(client).wrap_attempts(lambda backend: CountingBackend(backend, counts)))
    return counts


def test_a_wrapper_inside_the_retries_sees_every_attempt_on_every_backend():
    spare = FakeEndpoint().script(Failure(500), "spare").client("b")
    client = FakeEndpoint().script(Failure(500), repeat=True).client("a", max_retries=2, fallbacks=[spare])
    counts = counted(client)
    result = client.text_generation("Hi")
    assert counts == {
        ("a at http://fake.invalid", "completion"): 3,
        (result.meta.answered_by, "completion"): 2,
    }
    assert (result.text, result.meta.attempts) == ("spare", 5)


def test_a_wrapper_outside_the_retries_sees_one_request():
    client, counts = FakeEndpoint().script(Failure(500), "up").client("a"), Counter()
    handle = get_handle(client)
    set_handle(client, handle.replace(backend=CountingBackend(handle.backend, counts)))
    assert client.chat("Hi").meta.attempts == 2
    assert counts == {("a at http://fake.invalid", "chat"): 1}


def test_a_wrapper_serves_streams_batches_and_the_local_backend(tiny):
    client = tiny.with_options()
    counts = counted(client)
    client.chat_stream("Hi", max_tokens=1).final()
    assert all(item.result for item in client.batch(["a", "b"], max_tokens=1, progress=False))
    tiny.chat("The original client is not wrapped.", max_tokens=1)
    assert list(counts.values()) == [3]


def test_a_new_server_is_one_dialect(connect, server, monkeypatch):
    monkeypatch.setattr(servers, "DIALECTS", [acme.DIALECT, *servers.DIALECTS])
    client = connect(base_url=server.play("acme", {"/about": {"version": "2.0"}}).script(says("Hi")).url)
    assert client.wait_until_ready() == hf.ServerInfo("acme", "org/m", "2.0")
    assert client.chat("Hi", repetition_penalty=1.1, top_k=0).text == "Hi"
    assert server.posts[-1].body.items() >= {"rep_pen": 1.1, "top_k": -1}.items()
    with pytest.raises(hf.Unsupported, match="acme server cannot honour min_p"):
        client.chat("Hi", min_p=0.1)


def test_a_fallback_inherits_no_metadata_from_a_local_attempt(tiny):
    """The local engine vouches for a Grammar, and this server ignores it."""
    tiny.wait_until_ready()
    spare = FakeEndpoint("llamacpp").script("Not in the grammar.").client("b")
    client = tiny.with_options(timeout=1e-9)
    set_handle(
        client, get_handle(client).replace(fallbacks=get_handle(hf.Client("a", fallbacks=[spare])).fallbacks)
    )
    meta = client.chat("Hi", response_format=hf.Grammar("root ::= [a-z]{900}")).meta
    assert (meta.answered_by, meta.validated, meta.attempts) == ("b at http://fake.invalid", False, 2)
    assert not (meta.request_id or "").startswith("chatcmpl-")


def test_a_fallback_inherits_no_metadata_from_a_remote_attempt(tiny):
    tiny.wait_until_ready()
    first = FakeEndpoint().script(Reply("{", finish_reason="abort"), repeat=True)
    schema = {"type": "integer", "minimum": 1, "maximum": 3, "not": {"const": 2}}
    assert hf.check_schema(schema, dialect="openai").unenforced
    meta = first.client("a", fallbacks=[tiny]).chat("Hi", response_format=schema).meta
    assert (meta.headers, meta.unenforced, meta.validated) == ({}, [], True)


def test_a_validation_retry_stays_with_the_fallback_that_answered():
    first, spare = FakeEndpoint().script(Failure(500), repeat=True), FakeEndpoint().script("No JSON", ANA)
    client = first.client("a", max_retries=0, fallbacks=[spare.client("b")])
    assert client.chat("Hi", response_format=Person, validation_retries=1).parsed == Person(**ANA)
    assert (len(first.requests), len(spare.requests)) == (1, 2)


def test_the_last_fallbacks_text_is_kept_when_it_is_cut():
    spare = FakeEndpoint().script(Reply("Half an", finish_reason="abort")).client("b")
    with pytest.raises(hf.StreamInterrupted) as caught:
        FakeEndpoint().script(Failure(500)).client("a", max_retries=0, fallbacks=[spare]).chat("Hi")
    assert caught.value.partial_text == "Half an"
