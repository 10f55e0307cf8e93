"""Text generation that returns a complete, valid answer or raises a precise error."""

from hfclient.batch.datasets import map_dataset
from hfclient.client.clients import AsyncClient, Client
from hfclient.client.streams import AsyncChatStream, AsyncTextStream, ChatStream, TextStream
from hfclient.errors import (
    APIError,
    AuthError,
    BadRequest,
    ColdStartTimeout,
    ConnectionFailed,
    ContextOverflow,
    EndpointFailed,
    EndpointPaused,
    HFClientError,
    ModelLoading,
    NotFound,
    OutputError,
    OutputInvalid,
    OutputTruncated,
    PaymentRequired,
    ProtocolError,
    RateLimited,
    RequestTimeout,
    ServerError,
    StreamInterrupted,
    Unsupported,
    UsageError,
)
from hfclient.schemas import SchemaReport, check_schema
from hfclient.server.embedded import serve
from hfclient.types.constraints import Choice, Generate, Grammar, Guide, Regex, Write
from hfclient.types.evidence import Evidence
from hfclient.types.images import Image
from hfclient.types.quoted import Quoted
from hfclient.types.results import BatchItem, ChatCompletion, Meta, ServerInfo, Status, TextGeneration, Token
from hfclient.types.retrieval import Embeddings, Ranking
from hfclient.types.settings import LocalOptions
from hfclient.types.wire import ChatChoice, ChatCompletionChunk, Message, ToolCall, Usage

__all__ = [
    "APIError",
    "AsyncChatStream",
    "AsyncClient",
    "AsyncTextStream",
    "AuthError",
    "BadRequest",
    "BatchItem",
    "ChatChoice",
    "ChatCompletion",
    "ChatCompletionChunk",
    "ChatStream",
    "Choice",
    "Client",
    "ColdStartTimeout",
    "ConnectionFailed",
    "ContextOverflow",
    "Embeddings",
    "EndpointFailed",
    "EndpointPaused",
    "Evidence",
    "Generate",
    "Grammar",
    "Guide",
    "HFClientError",
    "Image",
    "LocalOptions",
    "Message",
    "Meta",
    "ModelLoading",
    "NotFound",
    "OutputError",
    "OutputInvalid",
    "OutputTruncated",
    "PaymentRequired",
    "ProtocolError",
    "Quoted",
    "Ranking",
    "RateLimited",
    "Regex",
    "RequestTimeout",
    "SchemaReport",
    "ServerError",
    "ServerInfo",
    "Status",
    "StreamInterrupted",
    "TextGeneration",
    "TextStream",
    "Token",
    "ToolCall",
    "Unsupported",
    "Usage",
    "UsageError",
    "Write",
    "check_schema",
    "map_dataset",
    "serve",
]
