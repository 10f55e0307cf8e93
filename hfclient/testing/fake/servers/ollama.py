"""Ollama, as seen at 0.24.0. It leaves out keys that OpenAI sends as null."""

import datetime
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn

from hfclient.testing.fake import retrieval
from hfclient.testing.fake.engines import GrammarRefused, llamacpp
from hfclient.testing.fake.generation import FakeOutput, ForcedTool, ParsedRequest, parse_schema
from hfclient.testing.fake.raw import RawResponse, document, json_lines, plain_text
from hfclient.testing.fake.script import RecordedRequest, ScriptItem
from hfclient.testing.fake.servers.openai import (
    USUAL_CONTEXT,
    FakeOpenAI,
    FakeRoute,
    StreamedBody,
    logprob_entries,
    usage,
)
from hfclient.types.constraints import JsonSchema
from hfclient.types.json import Json

_MAX_LOGPROBS = 20


class _OllamaRoutes(FakeOpenAI):
    """What its two families of routes share."""

    default_version = "0.24.0"
    default_context_length = USUAL_CONTEXT

    def no_route(self, *, wrong_method: bool) -> RawResponse:
        if wrong_method:
            return plain_text("405 method not allowed", 405)
        return plain_text("404 page not found", 404)

    def reject_long_text(self, tokens: int, limit: int) -> NoReturn:
        self.reject("the input length exceeds the context length")

    def serves(self, model: str) -> bool:
        return model.removesuffix(":latest") == self.model.removesuffix(":latest")

    def check_context(self, request: ParsedRequest, limit: int) -> None:
        """It drops the start of a long prompt in silence."""
        request.prompt_tokens = min(request.prompt_tokens, limit)

    def compile(self, request: ParsedRequest, body: Json) -> ParsedRequest:
        if (body.get("top_logprobs") or 0) > _MAX_LOGPROBS:
            self.reject(f"top_logprobs must be between 0 and {_MAX_LOGPROBS}")
        try:
            if isinstance(request.constraint, JsonSchema):
                request.constraint = parse_schema(llamacpp.enforced_schema(request.constraint.schema))
        except llamacpp.GrammarBroken:
            self.reject("model runner has unexpectedly stopped", status=500)
        except GrammarRefused:
            self.reject("invalid JSON schema in format", status=500)
        return request


class _NativeRoutes(_OllamaRoutes):
    """/api/generate and /api/embed."""

    def post_routes(self) -> dict[str, FakeRoute]:
        return {"/api/generate": FakeRoute(self._parse_native, self._respond_native, self._stream_native)}

    def retrieval_routes(self) -> dict[str, Callable[[Json], RawResponse]]:
        return {"/api/embed": self._embed}

    def truncates(self, body: Json) -> bool:
        return bool(body.get("truncate", True))

    def _embed(self, body: Json) -> RawResponse:
        texts, tokens = self.fit_texts(body["input"], body)
        vectors = [retrieval.embed(text, body.get("dimensions")) for text in texts]
        return document({"model": body["model"], "embeddings": vectors, "prompt_eval_count": tokens})

    def error_body(self, status: int, message: str) -> Json:
        return {"error": message}

    def _parse_native(self, body: Json) -> ParsedRequest:
        options, form = body.get("options") or {}, body.get("format")
        request = ParsedRequest.from_fields(
            **{name: options.get(name) for name in ("stop", "seed", "temperature")},
            model=body["model"],
            prompt=body["prompt"],
            stream=body.get("stream", True),
            max_tokens=limit if (limit := options.get("num_predict", 0)) > 0 else None,
            logprobs=body.get("logprobs"),
            constraint=parse_schema({"type": "object"} if form == "json" else form) if form else None,
        )
        return self.compile(request, body)

    def _native_line(self, output: FakeOutput, tokens: list[str], *, done: bool) -> Json:
        request, now = output.request, datetime.datetime.now(datetime.UTC).isoformat()
        line: Json = {"model": request.model, "created_at": now, "response": "".join(tokens), "done": done}
        if request.logprobs and tokens:
            line["logprobs"] = logprob_entries(tokens)
        if done:
            line["done_reason"] = self.finish_reason(output)
            line |= {"prompt_eval_count": output.prompt_tokens, "eval_count": output.completion_tokens}
            line |= {f"{stage}_duration": 1 for stage in ("total", "load", "prompt_eval", "eval")}
        return line

    def _respond_native(self, output: FakeOutput) -> RawResponse:
        return document(self._native_line(output, output.content, done=True))

    def _stream_native(self, output: FakeOutput) -> StreamedBody:
        tokens = [self._native_line(output, [token], done=False) for token in output.content]
        return StreamedBody([], tokens, [self._native_line(output, [], done=True)], json_lines)


class FakeOllama(_OllamaRoutes):
    """Ollama: OpenAI's routes, and its native ones."""

    name = "ollama"
    owner = "library"
    default_completion_tokens = None
    role_delta: ClassVar[Json | None] = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._native = _NativeRoutes(*arguments)

    def get_routes(self) -> dict[str, object]:
        return {**super().get_routes(), "/api/version": {"version": self.version}}

    def handle(
        self, request: RecordedRequest, script: Callable[[RecordedRequest], ScriptItem]
    ) -> RawResponse:
        if request.path.startswith(("/api/generate", "/api/embed")):
            return self._native.handle(request, script)
        return super().handle(request, script)

    def retrieval_routes(self) -> dict[str, Callable[[Json], RawResponse]]:
        return {"/v1/embeddings": self.embeddings}

    def truncates(self, body: Json) -> bool:
        return True

    def error_type(self, status: int) -> str:
        return super().error_type(status) if status in (400, 404) else "api_error"

    def parse(self, body: Json, *, chat: bool) -> ParsedRequest:
        ignored = {"n": None, "max_completion_tokens": body.get("max_tokens")}
        if not chat:
            ignored["logprobs"] = None
        return self.compile(super().parse({**body, **ignored, "model": body["model"]}, chat=chat), body)

    def forced_tool(self, body: Json) -> ForcedTool | None:
        return None

    def envelope(self, output: FakeOutput) -> Json:
        return {**super().envelope(output), "system_fingerprint": "fp_ollama"}

    def choice(self, index: int, reason: str | None, logprobs: Json | None = None, **fields: Any) -> Json:
        if "delta" in fields:
            fields["delta"] = {"role": "assistant", "content": "", **fields["delta"]}
        choice = super().choice(index, reason, logprobs, **fields)
        if logprobs is None:
            del choice["logprobs"]
        return choice

    def message(self, output: FakeOutput) -> Json:
        message = {**super().message(output), "content": output.text}
        del message["refusal"]
        for index, call in enumerate(message.get("tool_calls", ())):
            call["index"] = index
        return message

    def logprobs(self, tokens: list[str], *, chat: bool) -> Json:
        return {"content": logprob_entries(tokens)}

    def tool_call_deltas(self, index: int, name: str, tokens: list[str]) -> Iterator[Json]:
        return super().tool_call_deltas(index, name, ["".join(tokens)])

    def stream(self, output: FakeOutput) -> StreamedBody:
        stream = super().stream(output)
        if output.request.include_usage and not output.request.chat:
            for chunk in (*stream.tokens, stream.tail[0]):
                assert isinstance(chunk, dict)
                chunk["usage"] = usage(0, 0)
        return stream
