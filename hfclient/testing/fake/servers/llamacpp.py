"""llama.cpp's server and Ollama, which is built on it. Both leave out keys that OpenAI sends as null."""

import datetime
from collections.abc import Iterator
from typing import Any, ClassVar

from hfclient.testing.fake.generation import FakeOutput, ForcedTool, ParsedRequest, parse_schema
from hfclient.testing.fake.raw import DONE, RawResponse, document, json_lines
from hfclient.testing.fake.script import Failure
from hfclient.testing.fake.servers.openai import FakeOpenAI, FakeRoute, StreamedBody, logprob_entries, usage
from hfclient.types.constraints import Compiled, Grammar
from hfclient.types.json import Json


class FakeLlamaCpp(FakeOpenAI):
    """llama-server."""

    name = owner = "llamacpp"
    default_version = "b9222"
    checks_model = False
    headers: ClassVar[dict[str, str]] = {"Server": "llama.cpp"}
    reasoning_key = "reasoning_content"
    default_completion_tokens = None
    role_delta: ClassVar[Json | None] = {"role": "assistant", "content": None}

    def get_routes(self) -> dict[str, object]:
        return {**super().get_routes(), "/props": {"build_info": self.version}, "/health": {"status": "ok"}}

    def error_body(self, status: int, message: str) -> Json:
        kind = "unavailable_error" if status == 503 else self.error_type(status)
        return {"error": {"code": status, "message": message, "type": kind}}

    def loading(self, method: str) -> RawResponse | None:
        return self.fail(Failure(503, "Loading model"))

    def forced_tool(self, body: Json) -> ForcedTool | None:
        return super().forced_tool(body) if body.get("tool_choice") == "required" else None

    def constraint(self, body: Json, *, chat: bool) -> Compiled | None:
        if body.get("grammar"):
            return Grammar(body["grammar"])
        if "json_schema" in body:
            return parse_schema(body["json_schema"])
        return super().constraint(body, chat=chat)

    def envelope(self, output: FakeOutput) -> Json:
        return {**super().envelope(output), "system_fingerprint": self.version}

    def usage_fields(self, output: FakeOutput) -> Json:
        """It counts only one of the choices."""
        prompt, generated = output.prompt_tokens, output.completion_tokens
        return {
            "usage": {**usage(prompt, generated), "prompt_tokens_details": {"cached_tokens": 0}},
            "timings": {"prompt_n": prompt, "predicted_n": generated},
        }

    def choice(self, index: int, reason: str | None, logprobs: Json | None = None, **fields: Any) -> Json:
        choice = super().choice(index, reason, logprobs, **fields)
        if logprobs is None and "text" not in fields:
            del choice["logprobs"]
        return choice

    def logprobs(self, tokens: list[str], *, chat: bool) -> Json:
        return {"content": logprob_entries(tokens)}

    def message(self, output: FakeOutput) -> Json:
        message = {**super().message(output), "content": output.text}
        del message["refusal"]
        return message

    def stream(self, output: FakeOutput) -> StreamedBody:
        stream, counts = super().stream(output), self.usage_fields(output)
        if not output.request.chat:  # the usage comes with the finish reason, asked for or not
            finishes = [chunk for chunk in stream.tail if isinstance(chunk, dict) and chunk["choices"]]
            return stream._replace(tail=[*(chunk | counts for chunk in finishes), DONE])
        if stream.tokens and output.stop_cause == "stop_string":
            stream.tokens[-1]["timings"] = counts["timings"]
        return stream


class FakeOllama(FakeOpenAI):
    """Ollama: OpenAI's routes, and its native /api/generate."""

    name = "ollama"
    owner = "library"
    default_version = "0.24.0"
    default_completion_tokens = None
    role_delta: ClassVar[Json | None] = None

    def get_routes(self) -> dict[str, object]:
        return {**super().get_routes(), "/api/version": {"version": self.version}}

    def post_routes(self) -> dict[str, FakeRoute]:
        native = FakeRoute(self._parse_native, self._respond_native, self._stream_native)
        return {**super().post_routes(), "/api/generate": native}

    def error_type(self, status: int) -> str:
        return super().error_type(status) if status in (400, 404) else "api_error"

    def serves(self, model: str) -> bool:
        return model.removesuffix(":latest") == self.model.removesuffix(":latest")

    def parse(self, body: Json, *, chat: bool) -> ParsedRequest:
        ignored = {"n": None, "max_completion_tokens": body.get("max_tokens")}
        return super().parse({**body, **ignored, "model": body["model"]}, chat=chat)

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
        return {"content": logprob_entries(tokens)} if chat else super().logprobs(tokens, chat=False)

    def tool_call_deltas(self, index: int, name: str, tokens: list[str]) -> Iterator[Json]:
        return super().tool_call_deltas(index, name, ["".join(tokens)])

    def stream(self, output: FakeOutput) -> StreamedBody:
        stream = super().stream(output)
        if output.request.include_usage and not output.request.chat:
            for chunk in (*stream.tokens, stream.tail[0]):
                assert isinstance(chunk, dict)
                chunk["usage"] = usage(0, 0)
        return stream

    def _parse_native(self, body: Json) -> ParsedRequest:
        options, form = body.get("options") or {}, body.get("format")
        return ParsedRequest.from_fields(
            **{name: options.get(name) for name in ("stop", "seed", "temperature")},
            model=body["model"],
            prompt=body["prompt"],
            stream=body.get("stream", True),
            max_tokens=limit if (limit := options.get("num_predict", 0)) > 0 else None,
            logprobs=body.get("logprobs"),
            constraint=parse_schema({"type": "object"} if form == "json" else form) if form else None,
        )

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
