"""The fake model: a parsed request and the tokens that answer it, independent of any wire format."""

import json
import random
import re
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from hfclient.errors import UsageError
from hfclient.structured.schema.traversal import inline_root, wrap_in_object
from hfclient.testing.fake.samples import sample
from hfclient.testing.fake.script import Reply, as_text
from hfclient.types.constraints import Compiled, JsonSchema, Regex

FULL_CONSTRAINT: ContextVar[object] = ContextVar("FULL_CONSTRAINT", default=None)
"""In process, the caller's own constraint. What is sent lacks the keywords that the server cannot enforce."""

StopCause = Literal["eos", "stop_string", "length", "tool_calls"]

_DEFAULT_TEXT = "This is a reply from a fake endpoint."
# A token is a word or a run of punctuation, with the white space before it.
tokenize = re.compile(r"\s*\w+|\s*[^\w\s]+|\s+").findall


class ForcedTool(BaseModel):
    """The tool that a request's `tool_choice` makes the model call."""

    name: str
    parameters: dict[str, Any] | None = None


class ParsedRequest(BaseModel):
    """What a request asks of the model, whichever route it came by."""

    model_config = ConfigDict(strict=True, defer_build=True, arbitrary_types_allowed=True)

    model: str | None = None
    prompt: str
    chat: bool = False
    stream: bool = False
    include_usage: bool = False
    max_tokens: int | None = Field(default=None, ge=1)
    stop: list[str] = []
    include_stop_string: bool = False
    seed: int | None = None
    temperature: float | None = None
    n: int = Field(default=1, ge=1, le=128)
    logprobs: bool = False
    forced_tool: ForcedTool | None = None
    constraint: SkipValidation[Compiled | None] = None

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        return cls(**{name: value for name, value in fields.items() if value is not None})


@dataclass
class FakeOutput:
    """The tokens that answer a request. All of its `n` choices are the same."""

    request: ParsedRequest
    reasoning: list[str]
    content: list[str]
    tool_calls: list[tuple[str, list[str]]]
    stop_cause: StopCause
    scripted_finish_reason: str | None

    @property
    def text(self) -> str:
        return "".join(self.content)

    @property
    def prompt_tokens(self) -> int:
        return max(1, len(tokenize(self.request.prompt)))

    @property
    def completion_tokens(self) -> int:
        """Of one choice, with its EOS token."""
        count = len(self.reasoning) + len(self.content) + sum(len(tokens) for _, tokens in self.tool_calls)
        return count + 1 if self.stop_cause in ("eos", "tool_calls") else count


def generate(request: ParsedRequest, reply: Reply) -> FakeOutput:
    """The scripted reply, or else a made-up one, cut by the request's stop strings and token limit."""
    text = "" if reply.content is None else as_text(reply.content)
    calls = [(name, tokenize(as_text(arguments))) for name, arguments in reply.tool_calls]
    if reply.content is None and not calls:
        if tool := request.forced_tool:
            schema = JsonSchema({**(tool.parameters or {}), "type": "object"}, tool.name)
            calls = [(tool.name, tokenize(sample(schema)))]
        else:
            text = _default_text(request)
    stops = [(at + len(stop), at) for stop in request.stop if stop and (at := text.find(stop)) >= 0]
    if stops:
        end, start = min(stops)
        text, calls = text[: end if request.include_stop_string else start], []
    cause: StopCause = "stop_string" if stops else "tool_calls" if calls else "eos"
    output = FakeOutput(request, tokenize(reply.reasoning), tokenize(text), calls, cause, reply.finish_reason)
    if request.max_tokens is not None and output.completion_tokens > request.max_tokens:
        left = request.max_tokens
        for tokens in (output.reasoning, output.content, *(tokens for _, tokens in calls)):
            del tokens[left:]
            left -= len(tokens)
        output.tool_calls, output.stop_cause = [call for call in calls if call[1]], "length"
    return output


def _default_text(request: ParsedRequest) -> str:
    if request.constraint is not None:
        return sample(_full_constraint(request.constraint))
    if request.seed is None or request.temperature == 0:
        return _DEFAULT_TEXT
    return " ".join(random.Random(request.seed).choices(_DEFAULT_TEXT.rstrip(".").split(), k=8)) + "."


def _full_constraint(sent: Compiled) -> Compiled:
    full = FULL_CONSTRAINT.get()
    if isinstance(full, JsonSchema) and isinstance(sent, JsonSchema):
        # For a server that needs an object, the client wraps the schema in one with a single key.
        root, keys = inline_root(full.schema), list(sent.schema.get("properties", ()))
        retyped = root.get("type", "object") != sent.schema.get("type", "object")
        if len(keys) == 1 and (retyped or "properties" not in root):
            return JsonSchema(wrap_in_object(full.schema, keys[0]), full.name)
    return full if isinstance(full, JsonSchema | Regex) else sent


def parse_schema(schema: object) -> JsonSchema:
    """A request may give a schema as an object or as JSON text."""
    schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise UsageError("The schema must be a JSON object.")
    return JsonSchema(schema, "answer")
