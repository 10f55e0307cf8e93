"""SGLang, as seen at 0.5.23 without a tool parser."""

import dataclasses
import itertools
import json
from typing import Any, ClassVar

from hfclient.testing.fake.engines import GrammarRefused, xgrammar
from hfclient.testing.fake.generation import FakeOutput, ParsedRequest, made_up_call
from hfclient.testing.fake.raw import RawResponse, document, events
from hfclient.testing.fake.script import Reply, as_text
from hfclient.testing.fake.servers.fastapi import SETTING_RANGES, FakeFastAPI, ValidRange
from hfclient.testing.fake.servers.openai import RequestRejected, StreamedBody, finish_on_last_token
from hfclient.types.constraints import Compiled, Grammar, JsonSchema, Regex
from hfclient.types.json import Json

_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError"}
_ROLES = ("system", "user", "assistant", "tool", "function", "developer")
_GRAMMAR_KINDS: dict[type, str] = {Regex: "regex", Grammar: "ebnf"}
_MAX_STOPS = 32
_EOS_TOKEN = 2


class FakeSGLang(FakeFastAPI):
    """SGLang."""

    name = owner = "sglang"
    default_version = "0.5.23"
    checks_model = False
    reasoning_key = "reasoning_content"
    ranges: ClassVar[dict[str, ValidRange]] = SETTING_RANGES | {
        "temperature": ValidRange("[0, inf)", lambda value: value >= 0),
        "repetition_penalty": ValidRange("(0, 2]", lambda value: 0 < value <= 2),
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seeds = itertools.count()

    def get_routes(self) -> dict[str, object]:
        about = {"version": self.version, "enable_deterministic_inference": False, "tool_call_parser": None}
        return {**super().get_routes(), "/server_info": about}

    def error_body(self, status: int, message: str) -> Json:
        if status == 401:
            return {"error": "Unauthorized"}
        kind = _ERROR_TYPES.get(status, "InternalServerError")
        return {"object": "error", "message": message, "type": kind, "param": None, "code": status}

    def malformed(self, message: str) -> RawResponse:
        return document(self.error_body(400, message) | {"type": "Bad Request"}, 400)

    # Requests

    def parse(self, body: Json, *, chat: bool) -> ParsedRequest:
        if body.get("tool_choice") == "required" and not body.get("tools"):
            self.reject("Tools cannot be empty if tool choice is set to required.")
        request = super().parse(body, chat=chat)
        if chat and any(message["role"] not in _ROLES for message in body["messages"]):
            raise RequestRejected(self.malformed(f"'role' must be one of {', '.join(map(repr, _ROLES))}."))
        if ":" in (name := request.model or "") and name != self.model:
            self.reject(f"LoRA adapter '{name.partition(':')[2]}' was requested, but LoRA is not enabled.")
        if len(request.stop) > _MAX_STOPS:
            self.reject(f"at most {_MAX_STOPS} stop strings are allowed, got {len(request.stop)}")
        if not request.prompt:
            self.reject("Prompt cannot be empty")
        if request.forced_tool and request.constraint is not None:
            message = (
                "tool_choice 'required' or a named tool cannot be combined with response_format, regex, or "
                "ebnf: the tool-call constraint and the output constraint cannot both be honored."
            )
            raise RequestRejected(document(self.error_body(400, message) | {"type": "BadRequest"}, 400))
        if request.seed is not None:  # it is ignored
            request.seed = next(self._seeds)
        self._compile(request)
        return request

    def constraint(self, body: Json, *, chat: bool) -> Compiled | None:
        found: list[Compiled] = [kind(body[name]) for kind, name in _GRAMMAR_KINDS.items() if body.get(name)]
        if schema := super().constraint(body, chat=True):
            found.append(schema)
        if len(found) > 1:
            self.reject("Only one of json_schema, regex, ebnf, or structural_tag can be set.")
        return found[0] if found else None

    def _compile(self, request: ParsedRequest) -> None:
        """Narrow the request to what is enforced."""
        try:
            if tool := request.forced_tool:
                xgrammar.check_sglang_gate(tool.parameters or {})
                tool.parameters = xgrammar.enforced_schema(tool.parameters or {})
            if isinstance(request.constraint, JsonSchema):
                xgrammar.check_sglang_gate(request.constraint.schema)
            if request.constraint is not None:
                request.constraint = xgrammar.enforced(request.constraint)
        except GrammarRefused as error:
            kind = _GRAMMAR_KINDS.get(type(request.constraint), "json")
            message = f"Failed to compile {kind} grammar: {error}"
            if not request.stream:
                self.reject(message)
            refusal = self.error_body(400, message) | {"type": "BAD_REQUEST"}
            ending = self.stream(FakeOutput(request, [], [], [], "eos", None)).tail[request.n :]
            raise RequestRejected(events({"error": refusal}, *ending)) from None

    def check_context(self, request: ParsedRequest, limit: int) -> None:
        used, wanted = request.prompt_tokens, request.max_tokens or 0
        if request.chat and wanted > limit:
            self.reject(
                f"max_completion_tokens is too large: {wanted}.This model supports at most {limit} "
                "completion tokens."
            )
        if used >= limit:
            self.reject(
                f"The input ({used} tokens) is longer than the model's context length ({limit} tokens)."
            )
        if used + wanted > limit:
            self.reject(
                f"Requested token count exceeds the model's maximum context length of {limit} tokens. You "
                f"requested a total of {used + wanted} tokens: {used} tokens from the input messages and "
                f"{wanted} tokens for the completion. Please reduce the number of tokens in the input "
                "messages or the completion to fit within the limit."
            )

    # Replies

    def generate(self, request: ParsedRequest, reply: Reply) -> FakeOutput:
        """A forced call comes back as the text of its grammar."""
        if request.forced_tool and (reply.tool_calls or reply.content is None):
            calls = reply.tool_calls or [made_up_call(request.forced_tool)]
            items = [f'{{"name": {json.dumps(name)}, "parameters": {as_text(text)}}}' for name, text in calls]
            reply = dataclasses.replace(reply, content=f"[{', '.join(items)}]", tool_calls=())
        return super().generate(request, reply)

    def usage_fields(self, output: FakeOutput) -> Json:
        counts = super().usage_fields(output)["usage"] | {"reasoning_tokens": len(output.reasoning)}
        if output.request.chat or not output.request.stream:
            counts |= {"prompt_tokens_details": None, "completion_tokens_details": None}
        return {"usage": counts}

    def choice(self, index: int, reason: str | None, logprobs: Json | None = None, **fields: Any) -> Json:
        for key in fields.keys() & {"delta", "message"}:
            fields[key] = {"reasoning_content": None, **fields[key]}
            fields[key].pop("refusal", None)
        return super().choice(index, reason, logprobs, **fields, matched_stop=None)

    def body(self, output: FakeOutput) -> Json:
        body = super().body(output)
        _name_the_stop(body, output)
        weights = [{"version": "default", "start": 0, "end": output.completion_tokens}]
        return body | {"metadata": {"weight_version": "default", "weight_versions": weights}}

    def stream(self, output: FakeOutput) -> StreamedBody:
        stream = super().stream(output)
        if not output.request.chat and output.stop_cause != "eos":
            stream = finish_on_last_token(stream)
        for chunk in (*stream.tokens, *stream.tail):
            if isinstance(chunk, dict):
                _name_the_stop(chunk, output)
                if not output.request.chat:
                    chunk.setdefault("usage", None)
        return stream


def _name_the_stop(payload: Json, output: FakeOutput) -> None:
    for choice in payload["choices"]:
        if choice["finish_reason"] == "stop":
            choice["matched_stop"] = output.stop_string or _EOS_TOKEN
