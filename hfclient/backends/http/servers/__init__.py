"""One module for each kind of server. Nothing outside this package knows their quirks."""

from hfclient.backends.http.servers import (
    hfclient,
    llamacpp,
    ollama,
    openai,
    router,
    sglang,
    tei,
    tgi,
    transformers,
    vllm,
)
from hfclient.backends.http.servers.base import Dialect
from hfclient.errors import UsageError

# In the order of detection. Ollama is last: its model list is not distinctive, and SGLang has its routes too.
DIALECTS = [
    openai.DIALECT,
    openai.SERVICE,
    hfclient.DIALECT,
    llamacpp.DIALECT,
    vllm.DIALECT,
    sglang.DIALECT,
    transformers.DIALECT,
    router.DIALECT,
    tgi.DIALECT,
    tei.DIALECT,
    ollama.DIALECT,
]


def choose(name: str | None, host: str) -> Dialect | None:
    """The dialect, if it is known without asking the server."""
    hosted = next((dialect for dialect in DIALECTS if dialect.host == host), None)
    if name is None or (hosted is not None and hosted.name == name):
        return hosted
    for dialect in DIALECTS:
        if dialect.name == name:
            return dialect
    names = ", ".join(dict.fromkeys(dialect.name for dialect in DIALECTS))
    raise UsageError(f"dialect must be one of {names}, or None to detect it, not {name!r}.")
