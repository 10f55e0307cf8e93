"""Fake servers, each of which parses requests and encodes replies as the real one does.

They share no code with the client's protocols, so that a mistake there is not mirrored here.
"""

from typing import Literal

from hfclient.errors import UsageError
from hfclient.testing.fake.servers.llamacpp import FakeLlamaCpp
from hfclient.testing.fake.servers.ollama import FakeOllama
from hfclient.testing.fake.servers.openai import FakeOpenAI
from hfclient.testing.fake.servers.router import FakeRouter
from hfclient.testing.fake.servers.sglang import FakeSGLang
from hfclient.testing.fake.servers.tgi import FakeTGI
from hfclient.testing.fake.servers.transformers import FakeTransformers
from hfclient.testing.fake.servers.vllm import FakeVLLM

ServerName = Literal["openai", "router", "tgi", "vllm", "sglang", "llamacpp", "ollama", "transformers"]
_SERVERS = (FakeOpenAI, FakeRouter, FakeTGI, FakeVLLM, FakeSGLang, FakeLlamaCpp, FakeOllama, FakeTransformers)
_BY_NAME = {server.name: server for server in _SERVERS}


def create_server(
    dialect: str, model: str | None, version: str | None, context_length: int | None = None
) -> FakeOpenAI:
    if not isinstance(dialect, str) or dialect not in _BY_NAME:
        raise UsageError(f"dialect must be one of {', '.join(_BY_NAME)}, not {dialect!r}.")
    if not (isinstance(model, str | None) and isinstance(version, str | None)):
        raise UsageError('model and version must be strings, such as "org/name" and "3.3.6".')
    if context_length is not None and (type(context_length) is not int or context_length < 1):
        raise UsageError(f"context_length must be a number of tokens, 1 or more, not {context_length!r}.")
    return _BY_NAME[dialect](model, version, context_length)
