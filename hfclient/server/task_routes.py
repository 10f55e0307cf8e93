"""The routes that generate nothing: embeddings, reranking and counting tokens."""

import base64
import contextlib
import struct
import uuid
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from starlette.types import ASGIApp

from hfclient.client import counting, retrieval
from hfclient.client.parameters import Arguments
from hfclient.errors import ContextOverflow
from hfclient.limits import Limit
from hfclient.server.body import parse_body
from hfclient.server.errors import HTTPError, overflow_error
from hfclient.server.messages import FailFastList
from hfclient.server.model import ServedModel
from hfclient.server.protocol import ChatCompletionRequest, CompletionRequest, RequestModel
from hfclient.server.responses import encode_in_slices, json_response
from hfclient.types.json import Json
from hfclient.types.retrieval import Embeddings, Ranking

# A text of 3 bytes has a vector of many kilobytes, but a score of a few bytes.
EMBEDDED_TEXTS = Limit(2_048, "texts", "Send them in several requests.")
RANKED_DOCUMENTS = Limit(10_000, "documents", "Send them in several requests.")


def _as_texts(value: Any) -> Any:
    if isinstance(value, list) and any(type(item) in (int, list) for item in value):
        message = (
            "This server embeds text, and not token ids, which may be another tokenizer's. Send strings: "
            "in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False."
        )
        raise HTTPError(400, "unsupported", message, "input")
    return [value] if isinstance(value, str) else value


def _document_text(value: Any) -> Any:
    return value["text"] if isinstance(value, dict) and value.keys() == {"text"} else value


class EmbeddingRequest(RequestModel):
    """The body of /v1/embeddings."""

    ignored_fields = ("model", "user")

    input: Annotated[FailFastList[str], BeforeValidator(_as_texts), Field(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False


class RerankRequest(RequestModel):
    """The body of /v1/rerank."""

    ignored_fields = ("model", "user")

    query: str
    documents: Annotated[FailFastList[Annotated[str, BeforeValidator(_document_text)]], Field(min_length=1)]
    top_n: Annotated[int, Field(ge=0)] = 0
    """0 means all, as in vLLM."""
    return_documents: bool = False
    truncate: bool = False


class _ChatCountRequest(ChatCompletionRequest):
    """A conversation to count. Its template has written the special tokens."""

    unsupported_fields: ClassVar[Mapping[str, object]] = {
        **ChatCompletionRequest.unsupported_fields,
        "add_special_tokens": False,
        "return_token_strs": False,
    }


class _PromptCountRequest(CompletionRequest):
    """A prompt to count, as /v1/completions would read it."""

    unsupported_fields: ClassVar[Mapping[str, object]] = {
        **CompletionRequest.unsupported_fields,
        "add_special_tokens": True,
        "return_token_strs": False,
        "inputs": None,
    }
    alternatives: ClassVar[Mapping[str, str]] = {
        "inputs": "TGI's reply needs each token's text and offsets. Send prompt or messages, as to vLLM."
    }

    prompt: Annotated[list[str], BeforeValidator(lambda text: [text])]


class TokenizeRequest(RequestModel):
    """The body of /tokenize, which is one of two."""

    has_pictures = True

    counted: _ChatCountRequest | _PromptCountRequest

    @classmethod
    def from_body(cls, body: bytes) -> "TokenizeRequest":
        data = parse_body(body)
        kind = _PromptCountRequest if data.get("messages") is None else _ChatCountRequest
        return cls.model_construct(counted=kind.from_data(data))


async def embed(model: ServedModel, request: EmbeddingRequest) -> ASGIApp:
    EMBEDDED_TEXTS.check(len(request.input), "input")
    with _advising_truncate():
        result = await retrieval.embed(
            model.observed_handle, request.input, dimensions=request.dimensions, truncate=request.truncate
        )
    encode = _as_base64 if request.encoding_format == "base64" else list
    vectors = await model.handle.runtime.compute(lambda: list(map(encode, result.vectors)))
    data = [{"object": "embedding", "index": n, "embedding": vector} for n, vector in enumerate(vectors)]
    return await _reply(model, result, {"object": "list", "data": data})


async def rerank(model: ServedModel, request: RerankRequest) -> ASGIApp:
    RANKED_DOCUMENTS.check(len(request.documents), "documents")
    documents, top_n = request.documents, request.top_n or None
    with _advising_truncate():
        result = await retrieval.rerank(
            model.observed_handle, request.query, documents, top_n=top_n, truncate=request.truncate
        )
    results: list[Json] = [{"index": one.index, "relevance_score": one.score} for one in result.results]
    if request.return_documents:
        for entry in results:
            entry["document"] = {"text": documents[entry["index"]]}
    return await _reply(model, result, {"id": f"rerank-{uuid.uuid4().hex}", "results": results})


async def tokenize(model: ServedModel, request: TokenizeRequest) -> ASGIApp:
    def check() -> Arguments:
        return request.counted.calls(model.defaults)[0]

    event = await counting.tokenize(model.observed_handle, check)
    assert event.chunk.usage is not None
    body: Json = {"count": event.chunk.usage.prompt_tokens, "max_model_len": model.handle.info.context_length}
    if event.token_ids is not None:
        body["tokens"] = event.token_ids
    return json_response(body)


@contextlib.contextmanager
def _advising_truncate() -> Iterator[None]:
    try:
        yield
    except ContextOverflow as error:
        raise overflow_error(error, 'Split the longest text, or send "truncate": true.') from None


def _as_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


async def _reply(model: ServedModel, result: Embeddings | Ranking, body: Json) -> ASGIApp:
    body["model"] = await model.name_in(result.meta)
    model.metrics.record_usage(usage := result.usage)
    if usage is not None:
        body["usage"] = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.total_tokens}
    return json_response(await encode_in_slices(body))
