"""What a request can do without, when a provider refuses it by name. No I/O.

Each concession either leaves the answer as it is, or is listed in `Meta.unenforced` while validation still
holds the answer to the whole schema. A refusal of anything else, such as a seed or a stop string, is raised.
"""

from __future__ import annotations

import copy
import dataclasses
import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from hfclient.backends.http.protocols.base import NO_EFFECT, PreparedRequest
from hfclient.backends.http.protocols.constraints import drop_parallel_tool_calls, list_unenforced
from hfclient.errors import BadRequest
from hfclient.structured.schema.references import cut_references, inline_references
from hfclient.structured.schema.traversal import Schema, walk
from hfclient.types.constraints import JsonSchema
from hfclient.types.json import Json, objects_in
from hfclient.types.provider_fields import PROVIDER_FIELDS
from hfclient.types.request import Request

if TYPE_CHECKING:
    from hfclient.backends.http.servers.base import DetectedServer

_REFUSES = re.compile(
    r"unsupported|unknown|unrecogni[sz]ed|unexpected|extra (input|field|param)|forbidden|please remove"
    r"|(not|n't) (\w+ ){0,2}(support|permit|allow|accept|recogni|implement)",
    re.IGNORECASE,
)
_FINDS_FAULT = re.compile(r"invalid|not a valid|cannot|failed to", re.IGNORECASE)
_DEMANDS = re.compile(r"is required|must (be|have)|missing", re.IGNORECASE)
_ABOUT_SCHEMA = re.compile(r"schema|response.format|\btools?\b|function|grammar|keyword", re.IGNORECASE)
_VAGUE = re.compile(
    r"(400:? )?(bad request|invalid (request|input|param\w*|argument)s?( error)?|(input )?validation error"
    r"|provider returned error|extra inputs are not permitted)?\W*",
    re.IGNORECASE,
)
# An older vLLM or SGLang that knows only three levels. Any other refusal of an effort is the model's own.
_LISTS_LEVELS = re.compile(r"Input should be \W*low\W+medium\W+or\W+high")
_FAULTS_SCHEMA = re.compile(r"(invalid|unsupported) (json.)?schema", re.IGNORECASE)
_FAULTS_KEYWORDS = re.compile(r"unsupported (json.)?schema (field|keyword|feature)s?\W*$", re.IGNORECASE)

_MAX_REMEMBERED_SCHEMAS = 1024
_REASONING_KEYS = PROVIDER_FIELDS | {"reasoning"}
_LIMIT_NAMES = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
# Without these the model would not know what to write.
_ESSENTIAL = {"type", "properties", "required", "description"}
_REFERENCES = frozenset({"$ref", "$defs", "definitions"})
_INLINING_BUDGET = 100_000  # characters
# These give the answer its shape, and often stand in the path of a fault. They go last.
_STRUCTURAL = {"items", "prefixItems", "additionalProperties", "anyOf", "allOf", "enum", "const"}
# The keywords that count without quotes although they are plain words, unlike "not" or "contains".
_TERMS = {"minimum", "maximum", "pattern", "format", "default", "examples", "title", "strict"}


class Concessions(NamedTuple):
    """What is left out of a request, or renamed."""

    fields: frozenset[str] = frozenset()
    """Keys of the body, or of its messages and their calls."""
    keywords: frozenset[str] = frozenset()
    """Schema keywords, and `strict`."""

    def encode(self, request: Request, server: DetectedServer) -> PreparedRequest:
        if self.keywords:
            schemas = server.dialect.schemas
            lacks = schemas.lacks | (self.keywords - {"strict"} - _REFERENCES)
            schemas = dataclasses.replace(schemas, lacks=lacks)
            server = server._replace(dialect=dataclasses.replace(server.dialect, schemas=schemas))
        prepared = server.encode(request)
        if fields := self.fields - request.extra_body.keys():
            if "parallel_tool_calls" in fields:
                drop_parallel_tool_calls(prepared)
            prepared.body = _without_fields(prepared.body, fields)
        if self.keywords & {"strict", *_REFERENCES}:
            for field in prepared.body.keys() & {"tools", "response_format"} - request.extra_body.keys():
                prepared.body[field] = copy.deepcopy(prepared.body[field])  # it may be the request's own
                for definition in _definitions({field: prepared.body[field]}):
                    list_unenforced(prepared, self._loosen(definition))
        return prepared

    def _loosen(self, definition: Json) -> list[str]:
        """Make the concessions that `SchemaSupport.lacks` cannot, in place. Returns what is lost by them."""
        lost = ["strict"] if "strict" in self.keywords and definition.pop("strict", False) else []
        if self.keywords & _REFERENCES:
            for key in definition.keys() & {"schema", "parameters"}:
                definition[key] = inline_references(definition[key], budget=_INLINING_BUDGET)
                if cut_references(definition[key]):
                    lost.append("$ref")
        return lost

    def after(self, error: BadRequest, sent: Json, recalled: Concessions) -> Concessions:
        """The concessions to try after the body `sent` was refused. `recalled` came from earlier requests."""
        text = error.message[:8000]
        optional = _optional_fields(sent) - self.fields
        if "max_completion_tokens" not in text:  # a server that does not know that name may ignore it
            optional.discard("max_tokens")
        if fields := _refused_fields(text, optional):
            return self._replace(fields=self.fields | fields)
        # A router's next provider may need what the last one refused.
        text_with_aliases = text.replace("thought_signature", "thought_signature extra_content")
        if missed := _named(text_with_aliases, self.fields & recalled.fields & _REASONING_KEYS):
            return self._replace(fields=self.fields - missed)
        return self._replace(keywords=self.keywords | _refused_keywords(error, text, sent))


class ConcessionMemory:
    """The concessions that got one client an answer, so that it is refused only once.

    Keywords are kept for the same schemas alone: a provider that refuses one pattern may take the next.
    """

    def __init__(self, fields: Iterable[str]) -> None:
        self._fields = frozenset(fields)
        self._keywords: dict[int, frozenset[str]] = {}

    def recall(self, request: Request) -> Concessions:
        keywords = self._keywords.get(_schemas_key(request)) if self._keywords else None
        return Concessions(self._fields, keywords or frozenset())

    def keep(self, request: Request, concessions: Concessions) -> None:
        self._fields = concessions.fields
        if concessions.keywords:
            if len(self._keywords) >= _MAX_REMEMBERED_SCHEMAS:
                self._keywords = {}
            self._keywords[_schemas_key(request)] = concessions.keywords


def _schemas_key(request: Request) -> int:
    schema = request.constraint.schema if isinstance(request.constraint, JsonSchema) else None
    return hash(json.dumps([schema, request.params.get("tools")], default=repr))


def _named(text: str, names: Iterable[str], *, plain_words: Iterable[str] = ()) -> frozenset[str]:
    """The names that `text` mentions. One that is also an English word needs quotes, or a path before it."""
    words = set(re.findall(r"[\w$-]+", text))
    quoted = set(re.findall(r"(?<=[\"'`./])[\w$-]+(?=[\"'`:\\]|$| is )", text))
    bare = {word for word in words if not re.fullmatch("[a-z]+", word)} | words.intersection(plain_words)
    return frozenset((quoted | bare).intersection(names))


def _refused_fields(text: str, optional: set[str]) -> frozenset[str]:
    if _VAGUE.fullmatch(text):  # of all that we send, these are the likeliest to be unknown to a server
        return _REASONING_KEYS & optional
    named = _named(text, optional)
    if "reasoning_effort" in named and _LISTS_LEVELS.search(text):
        return frozenset({"reasoning_effort"})
    if _REFUSES.search(text):
        return named - {"reasoning_effort"}
    if _FINDS_FAULT.search(text) and not _DEMANDS.search(text):
        return named & _REASONING_KEYS
    return frozenset()


def _optional_fields(body: Json) -> set[str]:
    names = {name for name, value in NO_EFFECT.items() if body.get(name) == value}
    names |= body.keys() & {"stream_options", "parallel_tool_calls"}
    if body.get("reasoning_effort") not in ("low", "medium", "high"):
        for variables in objects_in([body.get("chat_template_kwargs")]):
            names |= body.keys() & variables.keys() & {"reasoning_effort"}  # the variable says the same
    if messages := objects_in(body.get("messages")):
        names |= body.keys() & _LIMIT_NAMES.keys()
    for message in messages:
        for holder in (message, *objects_in(message.get("tool_calls"))):
            names |= holder.keys() & _REASONING_KEYS
        if any(map(_is_thinking, objects_in(message.get("content")))):
            names.add("thinking")
    return names


def _without_fields(body: Json, names: frozenset[str]) -> Json:
    dropped = names & _optional_fields(body) - _LIMIT_NAMES.keys()
    body = {key: value for key, value in body.items() if key not in dropped - _REASONING_KEYS}
    if keys := dropped & _REASONING_KEYS:
        body["messages"] = [_without_keys(message, keys) for message in body["messages"]]
    for name, other in _LIMIT_NAMES.items():
        if name in names and name in body and other not in body and "messages" in body:
            body[other] = body.pop(name)
    return body


def _without_keys(message: Any, keys: frozenset[str]) -> Any:
    """A copy, since the request keeps its messages for a fallback."""
    if not isinstance(message, dict):
        return message
    kept = {key: value for key, value in message.items() if key not in keys}
    if isinstance(calls := kept.get("tool_calls"), list):
        kept["tool_calls"] = [_without_keys(call, keys) for call in calls]
    if "thinking" in keys and isinstance(parts := kept.get("content"), list):
        kept["content"] = [part for part in parts if not _is_thinking(part)] or ""
    return kept


def _is_thinking(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


def _definitions(body: Json) -> list[Json]:
    """The objects that hold a schema and its `strict`: each tool's function, and the response format's."""
    formats = [form.get("json_schema") for form in objects_in([body.get("response_format")])]
    return objects_in([*formats, *(tool.get("function") for tool in objects_in(body.get("tools")))])


def _refused_keywords(error: BadRequest, text: str, body: Json) -> frozenset[str]:
    definitions = _definitions(body)
    if not (_REFUSES.search(text) or _FINDS_FAULT.search(text) or _DEMANDS.search(text)):
        return frozenset()
    schemas: list[Schema] = objects_in([one.get("schema", one.get("parameters")) for one in definitions])
    sent = {keyword for schema in schemas for _, node in walk(schema) for keyword in node} - _ESSENTIAL
    strict = frozenset({"strict"} if any("strict" in one for one in definitions) else ())
    terms = _TERMS if _ABOUT_SCHEMA.search(f"{text} {error.body!r:.2000}") else ()
    text = re.sub(r"(?i)(response|request|message|json) format", "", text)
    # Strict mode is what makes demands, such as that every object be closed.
    if not _REFUSES.search(text) and _DEMANDS.search(text):
        return strict if _FAULTS_SCHEMA.search(text) or _named(text, strict | sent) else frozenset()
    return (
        _named(text, sent - _STRUCTURAL - _REFERENCES, plain_words=terms)
        or _named(text, strict, plain_words=strict)
        or _named(text, sent)
        or frozenset(sent - _STRUCTURAL - _REFERENCES if _FAULTS_KEYWORDS.search(text) else ())
        or (strict if _FAULTS_SCHEMA.search(text) else frozenset())
    )
