"""One module for each kind of server. Nothing outside this package knows their quirks."""

from hfclient.backends.http.protocols.base import Dialect
from hfclient.backends.http.servers.hfclient import Own
from hfclient.backends.http.servers.llamacpp import LlamaCpp
from hfclient.backends.http.servers.ollama import Ollama
from hfclient.backends.http.servers.openai import OpenAI, OpenAIService
from hfclient.backends.http.servers.router import Router
from hfclient.backends.http.servers.sglang import SGLang
from hfclient.backends.http.servers.tgi import TGI
from hfclient.backends.http.servers.vllm import VLLM
from hfclient.backends.http.urls import ROUTER_HOST
from hfclient.errors import UsageError
from hfclient.types.request import Request

OPENAI, ROUTER = OpenAI(), Router()
# Ollama is last: its model list shows nothing distinctive, and SGLang also has its routes.
DETECTABLE: tuple[Dialect, ...] = (Own(), LlamaCpp(), VLLM(), SGLang(), ROUTER, TGI(), Ollama())

_BY_NAME = {dialect.name: dialect for dialect in (OPENAI, *DETECTABLE)}
_BY_HOST: dict[str, Dialect] = {ROUTER_HOST: ROUTER, "api.openai.com": OpenAIService()}
_PORTABLE = {"max_tokens", "temperature", "seed", "frequency_penalty", "logprobs", "top_logprobs"}


def choose(name: str | None, host: str) -> Dialect | None:
    """The dialect, if it is known without asking the server."""
    known = _BY_HOST.get(host)
    if name is None or (known is not None and known.name == name):
        return known
    if name not in _BY_NAME:
        raise UsageError(f"dialect must be one of {', '.join(_BY_NAME)}, or None to detect it, not {name!r}.")
    return _BY_NAME[name]


def is_portable(request: Request) -> bool:
    """Whether every server reads this request alike."""
    return request.is_chat and request.constraint is None and request.params.keys() <= _PORTABLE
