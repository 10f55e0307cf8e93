"""A keyword from another SDK gets advice that works when it is followed."""

import re

import pytest

from hfclient import AsyncClient, Client
from hfclient.client import keywords
from hfclient.types.request import BatchParams
from hfclient.types.settings import Options


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize(
    ("method", "name", "advice"),
    [
        ("chat_stream", "stream", "Drop it: chat_stream() always streams"),
        ("chat_stream", "extra_headers", "with_options(headers=...)"),
        ("chat_stream", "timeout", "with_options(timeout=...)"),
        ("chat_stream", "model", "with_options(model="),
        ("chat_stream", "extra_query", "base_url"),
        ("chat_stream", "response_model", "'response_format'"),
        ("chat_stream", "guided_choice", "response_format=Choice(...)"),
        ("chat_stream", "verbosity", 'extra_body={"verbosity": ...}'),
        ("chat_stream", "enable_thinking", 'reasoning_effort="none"'),
        ("chat_stream", "continue_final_message", '"prefix": True'),
        ("chat_stream", "temprature", "'temperature'"),
        ("text_generation_stream", "stop_sequences", "'stop'"),
        ("batch", "max_workers", "'concurrency'"),
    ],
)
def test_a_calls_keywords(kind, method, name, advice):
    with pytest.raises(TypeError, match=re.escape(advice)):
        getattr(kind("org/m"), method)("Hi", **{name: True})


@pytest.mark.all_modes
@pytest.mark.parametrize("method", ["chat", "text_generation"])
def test_stream_points_to_the_streaming_method(client, method):
    with pytest.raises(TypeError, match=rf"call {method}_stream\(\)"):
        getattr(client, method)("Hi", stream=True)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("default_headers", "'headers'"),
        ("api_base", "'base_url'"),
        ("provider", "org/model:together"),
        ("proxies", "http_client="),
        ("temperature", "pass temperature= to chat()"),
    ],
)
def test_the_constructors_keywords(name, advice):
    with pytest.raises(TypeError, match=re.escape(advice)):
        Client("org/m", **{name: True})


def test_with_options_names_its_own_keyword():
    with pytest.raises(TypeError, match="Did you mean 'headers'"):
        Client("org/m").with_options(extra_headers={})


def test_advice_names_only_keywords_that_exist():
    constructor = {"model", *Client.__init__.__kwdefaults__}
    assert constructor - {"token", *Options.__annotations__} == keywords._CONSTRUCTOR_ONLY
    assert set(keywords._RENAMED.values()) <= {*constructor, *BatchParams.__annotations__, "response_format"}
