"""`transformers serve`, as seen at 5.27 with a model whose generation config is greedy."""

import json
from collections.abc import Iterator
from typing import Any, ClassVar

from hfclient.testing.fake.generation import FakeOutput, ParsedRequest
from hfclient.testing.fake.raw import RawResponse, plain_text
from hfclient.testing.fake.servers.fastapi import FakeFastAPI
from hfclient.testing.fake.servers.openai import StreamedBody
from hfclient.types.json import Json

_SHARED_FIELDS = {
    *("model", "stream", "stream_options", "max_tokens", "stop", "seed", "temperature", "top_p", "n", "user"),
    *("logprobs", "logit_bias", "frequency_penalty", "presence_penalty", "generation_config"),
}
_COMPLETION_FIELDS = _SHARED_FIELDS | {"prompt", "best_of", "echo", "suffix"}
_CHAT_FIELDS = _SHARED_FIELDS | {
    *("messages", "max_completion_tokens", "top_logprobs", "response_format", "chat_template_kwargs"),
    *("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "reasoning_effort"),
    *("audio", "metadata", "modalities", "moderation", "prediction", "safety_identifier", "service_tier"),
    *("store", "verbosity", "web_search_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
_IGNORED = {"response_format", "tool_choice", "n", "logprobs"}
_DEFAULT_LIMIT = 1024


class FakeTransformers(FakeFastAPI):
    """`transformers serve`."""

    name = "transformers"
    reasoning_key = "reasoning_content"
    default_completion_tokens = None
    role_delta: ClassVar[Json | None] = {"role": "assistant"}

    def get_routes(self) -> dict[str, object]:
        return {**super().get_routes(), "/health": {"status": "ok"}}

    def model_card(self) -> Json:
        owner = self.model.partition("/")[0] if "/" in self.model else "local"
        card = {"id": self.model, "object": "model", "created": 0, "owned_by": owner}
        return card | {"status": {"value": "loaded"}}

    def error_body(self, status: int, message: str) -> Json:
        return {"detail": message}

    def malformed(self, message: str) -> RawResponse:
        """It checks the names of fields, and not their types."""
        return plain_text("Internal Server Error", 500)

    def not_an_object(self) -> RawResponse:
        return self.error(422, "Input should be a valid dictionary")

    def unknown_model(self, name: str) -> RawResponse:
        return self.error(400, f"Server is pinned to '{self.model}'; requested '{name}'.")

    def serves(self, model: str) -> bool:
        return model.removesuffix("@main") == self.model

    def parse(self, body: Json, *, chat: bool) -> ParsedRequest:
        if unexpected := body.keys() - (_CHAT_FIELDS if chat else _COMPLETION_FIELDS):
            self.reject(f"Unexpected fields in the request: {unexpected}", status=422)
        biases = {(int(token),): bias for token, bias in (body.get("logit_bias") or {}).items()}
        if chat and not all(isinstance(bias, float) for bias in biases.values()):
            self.reject(f"`sequence_bias` has to be a dict with floats as values, but is {biases}.")
        config = json.loads(body.get("generation_config") or "{}")
        request = super().parse({name: body[name] for name in body.keys() - _IGNORED}, chat=chat)
        if not config.get("do_sample"):
            request.temperature = 0
        request.max_tokens = request.max_tokens or config.get("max_new_tokens", _DEFAULT_LIMIT)
        request.stop_keeps = "token"
        return request

    def check_context(self, request: ParsedRequest, limit: int) -> None:
        if request.prompt_tokens >= limit:
            self.reject(
                f"The prompt has {request.prompt_tokens} tokens, but the model takes at most {limit}, "
                "prompt and answer (`--max-model-len`)."
            )

    def envelope(self, output: FakeOutput) -> Json:
        envelope = super().envelope(output)
        envelope["model"] = envelope["model"].removesuffix("@main") + "@main"
        if output.request.chat and output.request.stream:
            envelope["system_fingerprint"] = ""
        return envelope

    def choice(self, index: int, reason: str | None, logprobs: Json | None = None, **fields: Any) -> Json:
        return _without_nulls(super().choice(index, reason, None, **fields))

    def message(self, output: FakeOutput) -> Json:
        return _without_nulls(super().message(output))

    def tool_call_deltas(self, index: int, name: str, tokens: list[str]) -> Iterator[Json]:
        return super().tool_call_deltas(index, name, ["".join(tokens)])

    def stream(self, output: FakeOutput) -> StreamedBody:
        stream = super().stream(output)
        return stream._replace(tail=stream.tail[:-1])  # there is no [DONE]


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
