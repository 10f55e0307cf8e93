"""vLLM, as seen at 0.33.0 with the hermes tool parser."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any, ClassVar, NoReturn

from hfclient.forks import fork_safe_lock
from hfclient.testing.fake.engines import GrammarRefused, xgrammar
from hfclient.testing.fake.generation import FakeOutput, ParsedRequest, parse_schema
from hfclient.testing.fake.raw import DONE, RawResponse, document, events
from hfclient.testing.fake.servers.fastapi import SETTING_RANGES, FakeFastAPI, ValidRange
from hfclient.testing.fake.servers.openai import RequestRejected, StreamedBody, finish_on_last_token
from hfclient.types.constraints import Choice, Compiled, Grammar, JsonSchema, Regex
from hfclient.types.json import Json

_PARSERS: dict[str, Any] = {"json": parse_schema, "regex": Regex, "choice": Choice, "grammar": Grammar}
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError"}
_MAX_STOPS = 4
_MAX_LOGPROBS = 20
_UNCONSTRAINED_ARGUMENTS = {"const": {"input": "text"}}
_BEYOND_GUIDANCE = re.compile(r'"(uniqueItems|contains|not)": |\(\?<?[=!]')


class FakeVLLM(FakeFastAPI):
    """vLLM. Its constraint fields and its error object depend on its version."""

    name = owner = "vllm"
    default_version = "0.33.0"
    ranges: ClassVar[dict[str, ValidRange]] = SETTING_RANGES | {
        "temperature": ValidRange("[0, 2]", lambda value: 0 <= value <= 2),
        "repetition_penalty": ValidRange("(0, inf)", lambda value: value > 0),
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lock = fork_safe_lock()
        self._backend: str | None = "xgrammar"  # as on a server that has been in use

    def restart(self) -> None:
        self._backend = None

    def get_routes(self) -> dict[str, object]:
        return {**super().get_routes(), "/version": {"version": self.version}}

    def model_card(self) -> Json:
        return {**super().model_card(), "permission": []}

    def truncates(self, body: Json) -> bool:
        return body.get("truncate_prompt_tokens") is not None

    # Errors

    def error_body(self, status: int, message: str, param: str | None = None) -> Json:
        if status == 401:
            return {"error": "Unauthorized"}
        kind = _ERROR_TYPES.get(status, "InternalServerError")
        fields = {"message": message, "type": kind, "param": param, "code": status}
        return {"object": "error", **fields} if self.is_before(0, 10, 1) else {"error": fields}

    def _reject_field(self, message: str, param: str, value: object = None) -> NoReturn:
        message += f" (parameter={param})" if value is None else f" (parameter={param}, value={value})"
        raise RequestRejected(document(self.error_body(400, message, param), 400))

    def _reject_type(self, message: str, param: str) -> NoReturn:
        """A refusal by the request's Pydantic model."""
        body = self.error_body(400, message, f"body.{param}")
        body.get("error", body)["type"] = "Bad Request"
        raise RequestRejected(document(body, 400))

    def reject_setting(self, message: str, name: str, value: float) -> NoReturn:
        if name in ("temperature", "top_p"):
            self._reject_field(message, name, float(value))
        self.reject(message)

    def unknown_model(self, name: str) -> RawResponse:
        message = f"The model `{name}` does not exist. Valid aliases: {self.model}."
        return document(self.error_body(404, message, "model"), 404)

    # Requests

    def parse(self, body: Json, *, chat: bool) -> ParsedRequest:
        self._check_fields(body, chat=chat)
        request = super().parse(body, chat=chat)
        if len(request.stop) > _MAX_STOPS:
            self._reject_type(
                f"List should have at most 4 items after validation, not {len(request.stop)}", "stop"
            )
        if "" in request.stop:
            self.reject("stop cannot contain an empty string.")
        if request.n > 1 and request.temperature is not None and request.temperature < 1e-5:
            self.reject(f"n must be 1 when using greedy sampling, got {request.n}.")
        if not request.prompt:
            self._reject_field("Either prompt or prompt_embeds must be provided and non-empty.", "prompt")
        if body.get("include_stop_str_in_output"):
            request.stop_keeps = "string"
        self._compile(request)
        return request

    def _check_fields(self, body: Json, *, chat: bool) -> None:
        if body.get("stream_options") and not body.get("stream"):
            self._reject_field("Stream options can only be defined when `stream=True`.", "stream_options")
        if body.get("top_logprobs") and not body.get("logprobs"):
            self._reject_field("when using `top_logprobs`, `logprobs` must be set to true.", "top_logprobs")
        if (count := body.get("top_logprobs" if chat else "logprobs") or 0) > _MAX_LOGPROBS:
            message = f"Requested sample logprobs of {count}, which is greater than max allowed: 20"
            self._reject_field(message, "logprobs", count)
        if (body.get("seed") or 0) >= 2**63:
            self._reject_type(f"Input should be less than or equal to {2**63 - 1}", "seed")
        if body.get("tools") == []:
            self._reject_field("`tools` must not be an empty array.", "tools")
        if body.get("tool_choice") not in (None, "none") and not body.get("tools"):
            self._reject_field("When using `tool_choice`, `tools` must be set.", "tool_choice")
        if isinstance(body.get("tool_choice"), dict) and body.get("structured_outputs"):
            self.reject("You can only either use constraints for structured outputs or tools, not both.")

    def constraint(self, body: Json, *, chat: bool) -> Compiled | None:
        given = {kind: body.get(f"guided_{kind}") for kind in _PARSERS} if self.is_before(0, 12) else {}
        if not self.is_before(0, 11):
            given = body.get("structured_outputs") or given
        found: list[Compiled] = [parse(given[kind]) for kind, parse in _PARSERS.items() if given.get(kind)]
        if schema := super().constraint(body, chat=True):
            found.append(schema)
        if len(found) > 1:
            self.reject("You can only use one kind of constraints for structured outputs.")
        return found[0] if found else None

    def _compile(self, request: ParsedRequest) -> None:
        """Narrow the request to what is enforced. Tools go to xgrammar without passing the feature gate."""
        if tool := request.forced_tool:
            try:
                schema = xgrammar.enforced_schema(tool.parameters or {}) if tool.strict else None
            except GrammarRefused:
                self.reject("Invalid structural tag specification.")
            tool.parameters = _UNCONSTRAINED_ARGUMENTS if schema is None else schema
            self._use_backend("xgrammar", request)
        elif request.constraint is not None:
            backend, request.constraint = self._choose_backend(request.constraint)
            self._use_backend(backend, request)

    def _choose_backend(self, constraint: Compiled) -> tuple[str, Compiled]:
        is_schema = isinstance(constraint, JsonSchema)
        try:
            if not isinstance(constraint, JsonSchema) or xgrammar.passes_vllm_gate(constraint.schema):
                return "xgrammar", xgrammar.enforced(constraint)
        except GrammarRefused:
            pass
        source = json.dumps(dataclasses.astuple(constraint))
        if isinstance(constraint, Grammar) or _BEYOND_GUIDANCE.search(source):
            self.reject("Grammar error: neither xgrammar nor guidance supports this constraint.")
        return "outlines" if is_schema and '"patternProperties"' in source else "guidance", constraint

    def _use_backend(self, backend: str, request: ParsedRequest) -> None:
        """The first constraint after a start chooses the grammar backend, for every caller."""
        with self._lock:
            self._backend = in_use = self._backend or backend
        if backend != in_use:
            message = (
                "Structured output processing only supports one backend per engine. The engine is already "
                f"using '{in_use}', but this request resolved to '{backend}'. Configure "
                "`structured_outputs_config.backend` explicitly or use schemas supported by the initialized "
                "backend."
            )
            if request.stream:
                raise RequestRejected(events(self.error_body(400, message), DONE))
            self.reject(message)

    def check_context(self, request: ParsedRequest, limit: int) -> None:
        if (wanted := request.max_tokens or 0) > limit:
            message = f"max_tokens={wanted} cannot be greater than max_model_len={limit}."
            self._reject_field(f"{message} Please request fewer output tokens.", "max_tokens", wanted)
        if request.prompt_tokens > limit:  # it stops counting there
            message = (
                f"This model's maximum context length is {limit} tokens. However, your prompt contains at "
                f"least {limit + 1} input tokens, which exceeds this limit even without any output tokens. "
                "Please reduce the length of the input prompt."
            )
            self._reject_field(message, "input_tokens", limit + 1)

    # Replies

    def finish_reason(self, output: FakeOutput) -> str:
        tool = output.request.forced_tool
        if tool and tool.is_named and output.stop_cause == "tool_calls":
            return output.scripted_finish_reason or "stop"
        return super().finish_reason(output)

    def message(self, output: FakeOutput) -> Json:
        message = _nulls("annotations audio function_call reasoning") | super().message(output)
        message["content"] = output.text
        if output.tool_calls and output.stop_cause == "length":  # the parser gives up, and leaves the markup
            del message["tool_calls"]
            calls = [f'{{"name": "{name}", "arguments": {"".join(text)}' for name, text in output.tool_calls]
            message["content"] += "<tool_call>\n" + "}\n</tool_call><tool_call>\n".join(calls)
        return message

    def deltas(self, output: FakeOutput) -> Iterator[Json]:
        for delta in super().deltas(output):
            yield {"content": None, **delta} if "tool_calls" in delta else delta

    def tool_call_deltas(self, index: int, name: str, tokens: list[str]) -> Iterator[Json]:
        yield {"index": index, **self.tool_call(name, ""), "function": {"name": name}}
        yield from ({"index": index, "function": {"arguments": token}} for token in tokens)

    def body(self, output: FakeOutput) -> Json:
        body, chat = super().body(output), output.request.chat
        of_the_prompt = _nulls("prompt_logprobs prompt_token_ids")
        for choice in body["choices"]:
            choice |= _nulls("token_ids routed_experts weight_versions") | ({} if chat else of_the_prompt)
            choice["stop_reason"] = output.stop_string
        body["usage"] |= _nulls("prompt_tokens_details completion_tokens_details")
        body |= _nulls("service_tier kv_transfer_params ec_transfer_params metrics")
        body["system_fingerprint"] = f"vllm-{self.version}"
        return body | of_the_prompt | _nulls("prompt_text") if chat else body

    def stream(self, output: FakeOutput) -> StreamedBody:
        stream = super().stream(output)
        if output.stop_cause in ("length", "stop_string") and not output.tool_calls:
            stream = finish_on_last_token(stream)
        for chunk in stream.head:
            chunk |= _nulls("prompt_token_ids prompt_text")
        chunks = [chunk for chunk in (*stream.tokens, *stream.tail) if isinstance(chunk, dict)]
        for chunk in chunks:
            for choice in chunk["choices"]:
                chunk["kv_transfer_params"] = choice["token_ids"] = None
                if not output.request.chat:
                    choice |= _nulls("stop_reason prompt_token_ids weight_versions")
                if choice["finish_reason"]:
                    choice |= {"stop_reason": output.stop_string, "weight_versions": None}
        chunks[-1]["system_fingerprint"] = f"vllm-{self.version}"
        return stream


def _nulls(names: str) -> Json:
    return dict.fromkeys(names.split())
