"""A fake endpoint is no kinder in process than on its port."""

import threading
from typing import get_args

import httpx
import pytest

import hfclient as hf
from hfclient.testing import FakeEndpoint
from hfclient.testing.fake import transport
from hfclient.testing.fake.servers import ServerName
from tests.support.fake import DONE, chunk, events

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
# No grammar engine enforces these, so no server is told of them.
UNENFORCED = [
    {"type": "string", "pattern": "^(?=.*9)[0-9]{3}$"},
    {"type": "array", "items": {"type": "integer"}, "contains": {"multipleOf": 7}},
    hf.Regex(r"([a-z])[0-9]\1(?<=q)"),
]


def outcome(client, form):
    try:
        return client.chat("Hi", response_format=form).text
    except hf.HFClientError as error:
        return type(error)


@pytest.mark.parametrize("dialect", get_args(ServerName))
def test_a_made_up_reply_fits_only_what_was_sent(dialect):
    forms = [{"type": "integer", "minimum": 5}, *UNENFORCED]
    with FakeEndpoint(dialect) as fake, hf.Client("m", base_url=fake.url) as other:
        in_process = [outcome(fake.client("m"), form) for form in forms]
        assert in_process == [outcome(other, form) for form in forms]
    assert hf.OutputInvalid in in_process


@pytest.mark.parametrize(
    ("method", "path", "options", "expected"),
    [
        ("POST", "", {"headers": {"X-Key": "line\nbreak"}}, httpx.LocalProtocolError),
        ("POST", "", {"headers": {"X-Key": "padded "}}, httpx.LocalProtocolError),
        ("POST", "", {"headers": {"X Key": "a"}}, httpx.LocalProtocolError),
        ("POST", "", {"headers": {f"X-{number}": "a" for number in range(120)}}, 431),
        ("POST", "", {"headers": [("Authorization", "Bearer key"), ("Authorization", "Bearer other")]}, 401),
        ("POST", "", {"json": CHAT | {"padding": "a" * 2000}}, 400),
        ("PUT", "", {}, 405),
        ("HEAD", "/absent", {}, 404),
        ("POST", "", {}, 200),
    ],
)
def test_a_raw_request_fares_alike(monkeypatch, method, path, options, expected):
    def send(url, **connection):
        headers = {"Authorization": "Bearer key"}
        with httpx.Client(verify=False, timeout=120, headers=headers, **connection) as http:
            try:
                return http.request(method, url, **{"json": CHAT} | options).status_code
            except httpx.LocalProtocolError as error:
                return type(error)

    monkeypatch.setattr(transport, "_MAX_BODY_BYTES", 1000)
    with FakeEndpoint("vllm", api_key="key") as fake:
        url = f"{fake.url}/v1/chat/completions{path}"
        assert (send(url, transport=fake.transport), send(url)) == (expected, expected)


@pytest.mark.all_modes
def test_a_slow_script_times_out(reach):
    never = threading.Event()
    fake = FakeEndpoint().script(lambda request: never.wait(0.3) or "Late.")
    with pytest.raises(hf.RequestTimeout):
        reach(fake, "m", timeout=0.01, max_retries=0).chat("Hi")


@pytest.mark.all_modes
def test_a_long_pause_in_a_stream_times_out(reach):
    fake = FakeEndpoint().script(events(chunk("a"), 30.0, chunk(reason="stop"), DONE))
    with pytest.raises(hf.RequestTimeout):
        reach(fake, "m", timeout=0.1, max_retries=0).chat_stream("Hi").final()
