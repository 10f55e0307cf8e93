"""The two clients. Each method checks its arguments, and runs the one shared implementation."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Self, Unpack, cast, overload

from typing_extensions import TypeForm

from hfclient.backends.runtimes import AsyncRuntime, SyncRuntime, run_sync
from hfclient.batch.job import BatchInput, BatchJob
from hfclient.client import counting, retrieval
from hfclient.client.base import BaseClient
from hfclient.client.streams import AsyncChatStream, AsyncTextStream, ChatStream, TextStream, chunks, texts
from hfclient.types.constraints import OtherFormat
from hfclient.types.request import BatchParams, Messages, Params
from hfclient.types.results import BatchItem, ChatCompletion, ServerInfo, T, TextGeneration
from hfclient.types.retrieval import Embeddings, Ranking

if TYPE_CHECKING:
    from hfclient.batch.iterators import AsyncBatch


class Client(BaseClient):
    """Generates text on a server or in this process. Safe to share between threads."""

    _runtime = SyncRuntime()

    @overload
    def chat(
        self, messages: Messages, *, response_format: TypeForm[T], **params: Unpack[Params]
    ) -> ChatCompletion[T]: ...
    @overload
    def chat(
        self, messages: Messages, *, response_format: OtherFormat[T] = None, **params: Unpack[Params]
    ) -> ChatCompletion[T]: ...
    def chat(
        self, messages: Messages, *, response_format: object = None, **params: Unpack[Params]
    ) -> ChatCompletion[Any]:
        """Answer a conversation, or a single user message."""
        call = self._call("chat", messages, response_format, params)
        return cast("ChatCompletion[Any]", run_sync(call.final()))

    @overload
    def chat_stream(
        self, messages: Messages, *, response_format: TypeForm[T], **params: Unpack[Params]
    ) -> ChatStream[T]: ...
    @overload
    def chat_stream(
        self, messages: Messages, *, response_format: OtherFormat[T] = None, **params: Unpack[Params]
    ) -> ChatStream[T]: ...
    def chat_stream(
        self, messages: Messages, *, response_format: object = None, **params: Unpack[Params]
    ) -> ChatStream[Any]:
        """`chat`, chunk by chunk."""
        return ChatStream(self._call("chat_stream", messages, response_format, params), chunks)

    @overload
    def text_generation(
        self, prompt: str, *, response_format: TypeForm[T], **params: Unpack[Params]
    ) -> TextGeneration[T]: ...
    @overload
    def text_generation(
        self, prompt: str, *, response_format: OtherFormat[T] = None, **params: Unpack[Params]
    ) -> TextGeneration[T]: ...
    def text_generation(
        self, prompt: str, *, response_format: object = None, **params: Unpack[Params]
    ) -> TextGeneration[Any]:
        """Continue a prompt, with no chat template."""
        call = self._call("text_generation", prompt, response_format, params)
        return cast("TextGeneration[Any]", run_sync(call.final()))

    @overload
    def text_generation_stream(
        self, prompt: str, *, response_format: TypeForm[T], **params: Unpack[Params]
    ) -> TextStream[T]: ...
    @overload
    def text_generation_stream(
        self, prompt: str, *, response_format: OtherFormat[T] = None, **params: Unpack[Params]
    ) -> TextStream[T]: ...
    def text_generation_stream(
        self, prompt: str, *, response_format: object = None, **params: Unpack[Params]
    ) -> TextStream[Any]:
        """`text_generation`, piece by piece."""
        return TextStream(self._call("text_generation_stream", prompt, response_format, params), texts)

    @overload
    def batch(
        self,
        conversations: BatchInput,
        *,
        response_format: TypeForm[T],
        **params: Unpack[BatchParams],
    ) -> Generator[BatchItem[T], None, None]: ...
    @overload
    def batch(
        self,
        conversations: BatchInput,
        *,
        response_format: OtherFormat[T] = None,
        **params: Unpack[BatchParams],
    ) -> Generator[BatchItem[T], None, None]: ...
    def batch(
        self,
        conversations: BatchInput,
        *,
        response_format: object = None,
        concurrency: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
        template: str | None = None,
        system: str | None = None,
        **params: Unpack[Params],
    ) -> Generator[BatchItem[Any], None, None]:
        """`chat` for each conversation, several at once, in input order. A bad row fails alone.

        An error that every row would meet is raised. With `checkpoint`, a rerun skips what is stored.
        With `template`, such as "Rate: {review}", it takes a table or dicts, and makes each row a prompt.
        """
        from hfclient.batch.iterators import iterate  # here, to keep `import hfclient` quick

        job = BatchJob(
            self._handle, response_format, params, concurrency, checkpoint, progress, template, system
        )
        return iterate(job, conversations)

    def embed(
        self, texts: str | Iterable[str], *, dimensions: int | None = None, truncate: bool = False
    ) -> Embeddings:
        """A vector for each text, in order. A text that is too long raises, unless `truncate` is set."""
        return run_sync(retrieval.embed(self._handle, texts, dimensions=dimensions, truncate=truncate))

    def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, truncate: bool = False
    ) -> Ranking:
        """Score each document against the query, and keep the `top_n` best."""
        return run_sync(retrieval.rerank(self._handle, query, documents, top_n=top_n, truncate=truncate))

    def count_tokens(
        self, messages: Messages, *, response_format: object = None, **params: Unpack[Params]
    ) -> int:
        """The length of the prompt that `chat` would make of the same arguments."""
        return run_sync(counting.count_tokens(self._handle, messages, response_format, params))

    def wait_until_ready(self) -> ServerInfo:
        """Wake the endpoint, or load the local model, within `cold_start_timeout`."""
        return run_sync(self._ready())

    def close(self) -> None:
        """Free the connections, or the local model."""
        run_sync(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    """Generates text on a server or in this process, on asyncio or trio."""

    _runtime = AsyncRuntime()

    @overload
    async def chat(
        self, messages: Messages, *, response_format: TypeForm[T], **params: Unpack[Params]
    ) -> ChatCompletion[T]: ...
    @overload
    async def chat(
        self, messages: Messages, *, response_format: OtherFormat[T] = None, **params: Unpack[Params]
    ) -> ChatCompletion[T]: ...
    async def chat(
        self, messages: Messages, *, response_format: object = None, **params: Unpack[Params]
    ) -> ChatCompletion[Any]:
        """Answer a conversation, or a single user message."""
        call = self._call("chat", messages, response_format, params)
        return cast("ChatCompletion[Any]", await call.final())

    @overload
    def chat_stream(
        self, messages: Messages, *, response_format: TypeForm[T], **params: Unpack[Params]
    ) -> AsyncChatStream[T]: ...
    @overload
    def chat_stream(
        self, messages: Messages, *, response_format: OtherFormat[T] = None, **params: Unpack[Params]
    ) -> AsyncChatStream[T]: ...
    def chat_stream(
        self, messages: Messages, *, response_format: object = None, **params: Unpack[Params]
    ) -> AsyncChatStream[Any]:
        """`chat`, chunk by chunk. The call itself is not awaited."""
        return AsyncChatStream(self._call("chat_stream", messages, response_format, params), chunks)

    @overload
    async def text_generation(
        self, prompt: str, *, response_format: TypeForm[T], **params: Unpack[Params]
    ) -> TextGeneration[T]: ...
    @overload
    async def text_generation(
        self, prompt: str, *, response_format: OtherFormat[T] = None, **params: Unpack[Params]
    ) -> TextGeneration[T]: ...
    async def text_generation(
        self, prompt: str, *, response_format: object = None, **params: Unpack[Params]
    ) -> TextGeneration[Any]:
        """Continue a prompt, with no chat template."""
        call = self._call("text_generation", prompt, response_format, params)
        return cast("TextGeneration[Any]", await call.final())

    @overload
    def text_generation_stream(
        self, prompt: str, *, response_format: TypeForm[T], **params: Unpack[Params]
    ) -> AsyncTextStream[T]: ...
    @overload
    def text_generation_stream(
        self, prompt: str, *, response_format: OtherFormat[T] = None, **params: Unpack[Params]
    ) -> AsyncTextStream[T]: ...
    def text_generation_stream(
        self, prompt: str, *, response_format: object = None, **params: Unpack[Params]
    ) -> AsyncTextStream[Any]:
        """`text_generation`, piece by piece. The call itself is not awaited."""
        return AsyncTextStream(self._call("text_generation_stream", prompt, response_format, params), texts)

    @overload
    def batch(
        self,
        conversations: BatchInput | AsyncIterable[object],
        *,
        response_format: TypeForm[T],
        **params: Unpack[BatchParams],
    ) -> AsyncBatch[T]: ...
    @overload
    def batch(
        self,
        conversations: BatchInput | AsyncIterable[object],
        *,
        response_format: OtherFormat[T] = None,
        **params: Unpack[BatchParams],
    ) -> AsyncBatch[T]: ...
    def batch(
        self,
        conversations: BatchInput | AsyncIterable[object],
        *,
        response_format: object = None,
        concurrency: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
        template: str | None = None,
        system: str | None = None,
        **params: Unpack[Params],
    ) -> AsyncBatch[Any]:
        """`chat` for each conversation, several at once, in input order. The call itself is not awaited.

        A bad row fails alone, and an error that every row would meet is raised. With `checkpoint`, a
        rerun asks only for what is missing. With `template`, it takes a table or dicts.
        """
        from hfclient.batch.iterators import AsyncBatch  # here, to keep `import hfclient` quick

        job = BatchJob(
            self._handle, response_format, params, concurrency, checkpoint, progress, template, system
        )
        return AsyncBatch(job, conversations)

    async def embed(
        self, texts: str | Iterable[str], *, dimensions: int | None = None, truncate: bool = False
    ) -> Embeddings:
        """A vector for each text, in order. A text that is too long raises, unless `truncate` is set."""
        return await retrieval.embed(self._handle, texts, dimensions=dimensions, truncate=truncate)

    async def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, truncate: bool = False
    ) -> Ranking:
        """Score each document against the query, and keep the `top_n` best."""
        return await retrieval.rerank(self._handle, query, documents, top_n=top_n, truncate=truncate)

    async def count_tokens(
        self, messages: Messages, *, response_format: object = None, **params: Unpack[Params]
    ) -> int:
        """The length of the prompt that `chat` would make of the same arguments."""
        return await counting.count_tokens(self._handle, messages, response_format, params)

    async def wait_until_ready(self) -> ServerInfo:
        """Wake the endpoint, or load the local model, within `cold_start_timeout`."""
        return await self._ready()

    async def aclose(self) -> None:
        """Free the connections, or the local model."""
        await self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
