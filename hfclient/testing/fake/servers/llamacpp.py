"""llama.cpp's server, as seen at b9222. It leaves out keys that OpenAI sends as null."""

import contextlib
import math
import zlib
from typing import Any, ClassVar, NoReturn

from hfclient.errors import UsageError
from hfclient.testing.fake.engines import GrammarRefused, llamacpp
from hfclient.testing.fake.generation import FakeOutput, ForcedTool, ParsedRequest, parse_schema
from hfclient.testing.fake.raw import DONE, RawResponse, document
from hfclient.testing.fake.script import Failure
from hfclient.testing.fake.servers.openai import (
    USUAL_CONTEXT,
    FakeOpenAI,
    RequestRejected,
    StreamedBody,
    logprob_entries,
    usage,
)
from hfclient.types.constraints import Compiled, Grammar, JsonSchema
from hfclient.types.json import Json

_SLOTS = 4


class FakeLlamaCpp(FakeOpenAI):
    """llama-server."""

    name = owner = "llamacpp"
    default_version = "b9222"
    default_context_length = USUAL_CONTEXT
    checks_model = False
    headers: ClassVar[dict[str, str]] = {"Server": "llama.cpp"}
    reasoning_key = "reasoning_content"
    default_completion_tokens = None
    role_delta: ClassVar[Json | None] = {"role": "assistant", "content": None}

    def get_routes(self) -> dict[str, object]:
        return {**super().get_routes(), "/props": {"build_info": self.version}, "/health": {"status": "ok"}}

    def embeddings(self, body: Json) -> RawResponse:
        return super().embeddings({**body, "dimensions": None})

    def reject_long_text(self, tokens: int, limit: int) -> NoReturn:
        message = f"input ({tokens} tokens) is too large to process. increase the physical batch size"
        self.reject(f"{message} (current batch size: {limit})", status=500)

    def relevance(self, query: str, document: str) -> float:
        score = super().relevance(query, document)
        return math.log(score / (1 - score))

    def error_body(self, status: int, message: str) -> Json:
        kind = "unavailable_error" if status == 503 else self.error_type(status)
        return {"error": {"code": status, "message": message, "type": kind}}

    def loading(self, method: str) -> RawResponse | None:
        return self.fail(Failure(503, "Loading model"))

    def parse(self, body: Json, *, chat: bool) -> ParsedRequest:
        if body.get("top_logprobs") is not None and not body.get("logprobs"):
            self.reject("top_logprobs requires logprobs to be set to true")
        if body.get("grammar") and body.get("tools"):
            self.reject("Cannot use custom grammar constraints with tools.")
        if body.get("grammar") and "json_schema" in body:
            self.reject("Cannot use both json_schema and grammar", status=500)
        request = super().parse(body, chat=chat)
        if request.n > _SLOTS:
            self.reject("n_cmpl cannot be greater than the number of slots, please increase -np")
        try:
            if isinstance(request.constraint, JsonSchema):
                request.forced_tool = None  # the schema wins
                request.constraint = parse_schema(llamacpp.enforced_schema(request.constraint.schema))
            if tool := request.forced_tool:
                tool.parameters = llamacpp.enforced_schema(tool.parameters or {})
        except llamacpp.GrammarBroken:  # it generates free text, in which a chat's parser finds no JSON
            if chat:
                self.reject("Failed to parse input at pos 0", status=500)
            request.constraint = None
        except GrammarRefused as error:
            self.reject(f"JSON schema conversion failed:\n{error}")
        return request

    def check_context(self, request: ParsedRequest, limit: int) -> None:
        if (used := request.prompt_tokens) >= limit:
            message = f"request ({used} tokens) exceeds the available context size ({limit} tokens)"
            body = self.error_body(400, f"{message}, try increasing it")
            body["error"] |= {"type": "exceed_context_size_error", "n_prompt_tokens": used, "n_ctx": limit}
            raise RequestRejected(document(body, 400, **self.headers))

    def forced_tool(self, body: Json) -> ForcedTool | None:
        is_forced = body.get("tool_choice") == "required" and body.get("tools")
        return super().forced_tool(body) if is_forced else None

    def constraint(self, body: Json, *, chat: bool) -> Compiled | None:
        if source := body.get("grammar"):
            with contextlib.suppress(UsageError):
                if llamacpp.parses(source):
                    return Grammar(source)
            return None  # a grammar that does not parse is dropped in silence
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
        entries = logprob_entries(tokens)
        for entry in entries:
            entry["id"] = entry["top_logprobs"][0]["id"] = zlib.crc32(bytes(entry["bytes"])) % 32000
        return {"content": entries}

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
