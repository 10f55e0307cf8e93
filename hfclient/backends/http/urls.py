"""Where requests go."""

import re
import warnings
from dataclasses import dataclass

import httpx

from hfclient.backends.http import servers
from hfclient.backends.http.servers.router import COMPLETIONS_PATH
from hfclient.backends.http.servers.router import HOST as ROUTER_HOST
from hfclient.errors import UsageError

_RETIRED_HOST = "api-inference.huggingface.co"
# Not hf.space: anyone can run a server there.
_OWN_DOMAINS = (".huggingface.co", ".endpoints.huggingface.cloud", ".hf.co")
_PROVIDERS = {
    "api.anthropic.com": "anthropic",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.openai.com": "openai",
    "api.perplexity.ai": "perplexity",
    "api.x.ai": "x_ai",
    "generativelanguage.googleapis.com": "gcp.gemini",
}
_ROUTE = re.compile(r"/(chat/completions|completions)$|(?<=/v1)/(embeddings|rerank)$")
_AZURE_DEPLOYMENT = r"/openai/deployments/[^/]+$"
# The ends of a host and path under which OpenAI's routes stand without a further /v1.
_COMPLETE_PREFIXES = (
    r"/v\d+[a-z0-9]*(/openai)?$",
    _AZURE_DEPLOYMENT,
    r"\.services\.ai\.azure\.com/models$",
    r"/endpoints/openapi$",  # Vertex AI
    r"/serving-endpoints$",  # Databricks
    r"^models\.github\.ai(/.+)?/inference$",
    r"^gateway\.ai\.cloudflare\.com/v1/[^/]+/[^/]+/(openai|compat|groq|azure-openai/[^/]+/[^/]+)$",
)


@dataclass(frozen=True, repr=False)
class Endpoint:
    """A server's address, and the model to ask it for."""

    url: httpx.URL
    prefix: str
    """The path that OpenAI's routes hang from, usually ending in /v1."""
    model: str | None

    def route(self, path: str) -> httpx.URL:
        """A path with a leading slash starts at the server's root, and one without at `prefix`."""
        names_provider = self.url.host == ROUTER_HOST and self.prefix != "/v1"
        if path == COMPLETIONS_PATH and (names_provider or f"{self.prefix}/completions".endswith(path)):
            path = "completions"
        full = self.prefix.removesuffix("/v1") + path if path.startswith("/") else f"{self.prefix}/{path}"
        query = b"?" + self.url.query if self.url.query else b""
        return self.url.copy_with(raw_path=full.encode() + query)

    @property
    def is_hosted(self) -> bool:
        """Whether this is a service that never sleeps as a whole, so that a bare 503 is an outage."""
        return any(dialect.host == self.url.host for dialect in servers.DIALECTS)

    @property
    def is_azure_openai(self) -> bool:
        is_azure = self.url.host.endswith((".openai.azure.com", ".cognitiveservices.azure.com"))
        return is_azure or re.search(_AZURE_DEPLOYMENT, self.prefix) is not None

    @property
    def is_hugging_face(self) -> bool:
        return f".{self.url.host}".endswith(_OWN_DOMAINS)

    @property
    def provider(self) -> str | None:
        """Its name in OpenTelemetry's conventions, if the address tells."""
        if self.is_hugging_face:
            return "huggingface"
        return "azure.ai.openai" if self.is_azure_openai else _PROVIDERS.get(self.url.host)

    @property
    def address(self) -> tuple[str, int]:
        return self.url.host, self.url.port or {"http": 80, "https": 443}[self.url.scheme]

    def __str__(self) -> str:
        # Without the user name and the query, which may hold keys.
        return f"{self.url.scheme}://{self.url.netloc.decode()}{self.prefix.removesuffix('/v1')}"


def check_model(model: str | None) -> None:
    if model is not None and not model.strip():
        raise UsageError("model is empty.", hint="Pass a model id, or leave it out.")


def resolve_endpoint(model: str | None, base_url: str | httpx.URL | None) -> Endpoint:
    check_model(model)
    try:
        url = httpx.URL(f"https://{ROUTER_HOST}" if base_url is None else str(base_url).strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) <= 65535:
        raise UsageError(
            "The server's address is not an http:// or https:// URL.",
            code="invalid_url",
            hint="Give base_url as in http://localhost:8080.",
        )
    path = url.raw_path.partition(b"?")[0].decode().rstrip("/")
    if url.host == _RETIRED_HOST:
        warnings.warn(f"{_RETIRED_HOST} is retired. Using the router, {ROUTER_HOST}, instead.", stacklevel=3)
        named = _ROUTE.sub("", path).removesuffix("/v1").partition("/models/")[2]
        return resolve_endpoint(model or named or None, None)
    if url.host == ROUTER_HOST and model is None:
        raise UsageError(
            "There is neither a model nor a server.",
            code="needs_model",
            hint='Name a model, as in Client("meta-llama/Llama-3.1-8B-Instruct"), or pass base_url=.',
        )
    prefix, had_route = _ROUTE.subn("", re.sub(r"/generate(_stream)?$", "", path))
    is_complete = had_route or any(re.search(end, url.host + prefix) for end in _COMPLETE_PREFIXES)
    return Endpoint(url, prefix if is_complete else f"{prefix}/v1", model)
