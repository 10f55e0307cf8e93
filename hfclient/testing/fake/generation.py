"""The fake model: what a request asks for, and the tokens that answer it, in no server's words."""

import json
import random
import re
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from hfclient.backends.http.protocols.unwrap import KEY
from hfclient.errors import UsageError
from hfclient.structured.schema.traversal import wrap_in_object
from hfclient.testing.fake.samples import sample
from hfclient.testing.fake.script import Reply, as_text
from hfclient.types.constraints import Compiled, JsonSchema

MEANT: ContextVar[Compiled | None] = ContextVar("MEANT", default=None)
"""In process, the caller's own constraint. What is sent lacks the keywords that the server cannot enforce."""

_STOCK = "This is a reply from a fake endpoint."
_TOKEN = re.compile(r"\s*\w+|\s*[^\w\s]+|\s+")

Ending = Literal["end", "stop_string", "length", "tool_calls"]


class Function(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class Ask(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True, arbitrary_types_allowed=True)

    model: str | None = None
    prompt: str
    stream: bool = False
    include_usage: bool = False
    max_tokens: int | None = Field(default=None, ge=1)
    stop: list[str] = []
    keeps_stop: bool = False
    seed: int | None = None
    temperature: float | None = None
    n: int = Field(default=1, ge=1, le=128)
    logprobs: bool = False
    must_call: Function | None = None
    constraint: SkipValidation[Compiled | None] = None

    @classmethod
    def of(cls, **fields: Any) -> "Ask":
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        return cls(**{name: value for name, value in fields.items() if value is not None})

    @property
    def prompt_tokens(self) -> int:
        return max(1, len(split(self.prompt)))


@dataclass
class Output:
    thought: list[str]
    pieces: list[str]
    calls: list[tuple[str, list[str]]] = field(default_factory=list)
    ending: Ending = "end"
    scripted_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def tokens(self) -> int:
        """The end token counts too."""
        written = len(self.thought) + len(self.pieces) + sum(len(pieces) for _, pieces in self.calls)
        return written + (self.ending in ("end", "tool_calls"))


def split(text: str) -> list[str]:
    """A token is a word or a run of punctuation, with the blanks before it."""
    return _TOKEN.findall(text)


def generate(ask: Ask, reply: Reply) -> Output:
    if reply.content is None and not reply.tool_calls:
        text, calls = _invent(ask)
    else:
        text = "" if reply.content is None else as_text(reply.content)
        calls = [(name, as_text(arguments)) for name, arguments in reply.tool_calls]
    found = [(at + len(stop), at) for stop in ask.stop if stop and (at := text.find(stop)) >= 0]
    if found:
        end, start = min(found)
        text, calls = text[: end if ask.keeps_stop else start], []
    output = Output(split(reply.reasoning), split(text), [(name, split(given)) for name, given in calls])
    output.ending = "stop_string" if found else "tool_calls" if calls else "end"
    output.scripted_reason = reply.finish_reason
    if ask.max_tokens is not None and output.tokens > ask.max_tokens:
        left = ask.max_tokens
        for pieces in (output.thought, output.pieces, *(pieces for _, pieces in output.calls)):
            del pieces[left:]
            left -= len(pieces)
        output.calls, output.ending = [call for call in output.calls if call[1]], "length"
    return output


def _invent(ask: Ask) -> tuple[str, list[tuple[str, str]]]:
    if tool := ask.must_call:
        return "", [(tool.name, sample(JsonSchema({**(tool.parameters or {}), "type": "object"}, tool.name)))]
    if ask.constraint is not None:
        return sample(_original(ask.constraint)), []
    if ask.seed is None or ask.temperature == 0:
        return _STOCK, []
    return " ".join(random.Random(ask.seed).choices(_STOCK.rstrip(".").split(), k=8)) + ".", []


def _original(sent: Compiled) -> Compiled:
    """The caller's own constraint if it is known, wrapped in an object where the client wrapped it."""
    meant = MEANT.get()
    if isinstance(meant, JsonSchema) and isinstance(sent, JsonSchema):
        has_wrapper = sent.schema.get("properties", {}).keys() == {KEY}
        if has_wrapper and meant.schema.get("properties", {}).keys() != {KEY}:
            return JsonSchema(wrap_in_object(meant.schema, KEY), meant.name)
    return meant or sent


def json_schema(schema: object) -> JsonSchema:
    """A schema as a request gives it."""
    schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise UsageError("The schema must be a JSON object.")
    return JsonSchema(schema, "answer")
