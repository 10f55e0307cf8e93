"""The fake model: a parsed request and the tokens that answer it, independent of any wire format."""

import itertools
import json
import random
import re
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from hfclient.errors import UsageError
from hfclient.testing.fake.samples import sample
from hfclient.testing.fake.script import Reply, as_text
from hfclient.types.constraints import Compiled, JsonSchema

StopCause = Literal["eos", "stop_string", "length", "tool_calls"]

_DEFAULT_TEXT = "This is a reply from a fake endpoint."
# A token is a word or a run of punctuation, with the white space before it.
tokenize = re.compile(r"\s*\w+|\s*[^\w\s]+|\s+").findall


class ForcedTool(BaseModel):
    """The tool that a request's `tool_choice` makes the model call."""

    name: str
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    is_named: bool = False


class ParsedRequest(BaseModel):
    """What a request asks of the model, whichever route it came by."""

    model_config = ConfigDict(strict=True, defer_build=True, arbitrary_types_allowed=True)

    model: str | None = None
    prompt: str
    prompt_tokens: int = 1
    chat: bool = False
    stream: bool = False
    include_usage: bool = False
    max_tokens: int | None = Field(default=None, ge=1)
    stop: list[str] = []
    stop_keeps: Literal["nothing", "string", "token"] = "nothing"
    """What the text keeps of a stop string: with "token", all of the token in which it ends."""
    seed: int | None = None
    temperature: float | None = None
    n: int = Field(default=1, ge=1, le=128)
    logprobs: bool = False
    forced_tool: ForcedTool | None = None
    constraint: SkipValidation[Compiled | None] = None
    """As the server's grammar engine enforces it."""

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        request = cls(**{name: value for name, value in fields.items() if value is not None})
        request.prompt_tokens = max(1, len(tokenize(request.prompt)))
        return request


@dataclass
class FakeOutput:
    """The tokens that answer a request. All of its `n` choices are the same."""

    request: ParsedRequest
    reasoning: list[str]
    content: list[str]
    tool_calls: list[tuple[str, list[str]]]
    stop_cause: StopCause
    scripted_finish_reason: str | None
    stop_string: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.content)

    @property
    def prompt_tokens(self) -> int:
        return self.request.prompt_tokens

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
        if request.forced_tool:
            name, arguments = made_up_call(request.forced_tool)
            calls = [(name, tokenize(arguments))]
        else:
            text = _default_text(request)
    text, stop = _cut_at_stop(text, request)
    if stop:
        calls = []
    cause: StopCause = "stop_string" if stop else "tool_calls" if calls else "eos"
    reasoning, content = tokenize(reply.reasoning), tokenize(text)
    output = FakeOutput(request, reasoning, content, calls, cause, reply.finish_reason, stop)
    if request.max_tokens is not None and output.completion_tokens > request.max_tokens:
        left = request.max_tokens
        for tokens in (output.reasoning, output.content, *(tokens for _, tokens in calls)):
            del tokens[left:]
            left -= len(tokens)
        output.tool_calls, output.stop_cause = [call for call in calls if call[1]], "length"
        output.stop_string = None
    return output


def made_up_call(tool: ForcedTool) -> tuple[str, str]:
    return tool.name, sample(JsonSchema({**(tool.parameters or {}), "type": "object"}, tool.name))


def _cut_at_stop(text: str, request: ParsedRequest) -> tuple[str, str | None]:
    """The text up to the stop string that ends first, and that string."""
    stops = [(at + len(stop), at, stop) for stop in request.stop if stop and (at := text.find(stop)) >= 0]
    if not stops:
        return text, None
    end, start, stop = min(stops)
    if request.stop_keeps == "token":
        end = next(at for at in itertools.accumulate(map(len, tokenize(text))) if at >= end)
    return text[: start if request.stop_keeps == "nothing" else end], stop


def _default_text(request: ParsedRequest) -> str:
    if request.constraint is not None:
        return sample(request.constraint)
    if request.seed is None or request.temperature == 0:
        return _DEFAULT_TEXT
    return " ".join(random.Random(request.seed).choices(_DEFAULT_TEXT.rstrip(".").split(), k=8)) + "."


def parse_schema(schema: object) -> JsonSchema:
    """A request may give a schema as an object or as JSON text."""
    schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise UsageError("The schema must be a JSON object.")
    return JsonSchema(schema, "answer")
