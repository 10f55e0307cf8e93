"""A dialect: the ways in which one kind of server departs from OpenAI's protocol."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hfclient.backends.http.protocols import constraints, effort, openai, retrieval
from hfclient.backends.http.protocols.base import Ask, PreparedRequest, TaskAnswer
from hfclient.backends.http.servers.answers import plain_request, read_findings
from hfclient.backends.http.servers.grammars import check_gbnf, without_unsafe_stops
from hfclient.errors import Unsupported
from hfclient.structured.grammar.gbnf import normalise
from hfclient.structured.schema.relax import BEYOND_GRAMMARS, SchemaSupport
from hfclient.types.constraints import Grammar
from hfclient.types.json import Json
from hfclient.types.request import Request, Task

_Encoder = Callable[[Request, "DetectedServer"], PreparedRequest]
_Hook = Callable[[PreparedRequest, Request, "DetectedServer"], None]
_WholeTask = Callable[[Request, "DetectedServer", Ask], Awaitable[TaskAnswer]]

_OPENAI_SCHEMAS = SchemaSupport(
    lacks=BEYOND_GRAMMARS,
    formats=frozenset({"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}),
    plain_patterns=True,
)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One kind of server's quirks. The defaults describe an unknown OpenAI-like server."""

    name: str
    host: str | None = None
    """Where it is recognised without a request. A hosted service never scales to zero as a whole."""
    matches: Callable[[Json], bool] = lambda model: False
    """Whether the first entry of /v1/models, empty if there is none, could come from such a server."""
    about_route: str | None = None
    """Where the server describes itself, with its version under `version_key`."""
    version_key: str = "version"
    confirms: Callable[[Json, Json], bool] = lambda model, about: True
    needs_model: bool = True
    capabilities_route: str | None = None
    """Where it lists what a model can do. It must be asked, since it drops pictures in silence."""

    native: Mapping[Task, _Encoder] = field(default_factory=dict)
    """The tasks that use another protocol than OpenAI's."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    unsupported: Mapping[str, str] = field(default_factory=dict)
    """The settings that it would ignore, each with the code of the error to raise instead."""
    top_k_off: int = 0
    logprobs_before_mask: bool = False
    """Its log-probabilities are the model's own. Most servers take them after the grammar's mask."""
    reads_effort: Callable[["DetectedServer"], bool] = lambda server: True
    """Whether OpenAI's `reasoning_effort` is enough. If not, the chat template's variables are set too."""
    ignores_parallel_tool_calls: bool = False
    completions_need_limit: bool = True
    continuation: Json | None = None
    """The fields that make it continue a final assistant message, from version `continuation_since`."""
    continuation_since: tuple[int, ...] = ()
    schemas: SchemaSupport = _OPENAI_SCHEMAS
    adapt: _Hook | None = None
    """Edits a request where the fields above do not suffice."""
    constrain: _Hook = constraints.constrain
    """Puts the request's constraint in the server's own field."""

    # The tasks that generate nothing. `None` if it has no route for one.
    embed: _WholeTask | None = retrieval.embed_openai
    rerank: _WholeTask | None = retrieval.rerank
    count: _WholeTask | None = None


class DetectedServer(NamedTuple):
    """A dialect, with the model and version that are known of one server."""

    dialect: Dialect
    model: str | None
    version: str | None = None
    about: Mapping[str, object] = {}
    """What its dialect's `about_route` gave."""

    def encode(self, request: Request) -> PreparedRequest:
        if self.dialect.name == "hfclient":  # which judges its own answers, and has all of our settings
            return self._encode(request)
        has_raw_logprobs = self.dialect.logprobs_before_mask
        plain = plain_request(request, self.dialect.name, has_raw_logprobs=has_raw_logprobs)
        prepared = self._encode(without_unsafe_stops(plain))
        read_findings(prepared, request, has_raw_logprobs=has_raw_logprobs)
        return prepared

    def _encode(self, request: Request) -> PreparedRequest:
        if self.dialect.reads_effort(self):
            request = effort.as_field_alone(request)
        else:
            request = effort.as_template_variables(request)
        return self.dialect.native.get(request.task, openai.encode)(request, self)

    def gbnf(self, grammar: Grammar) -> str:
        if grammar.is_lark:
            raise Unsupported(
                f"This {self.dialect.name} server takes GBNF and not Lark.",
                code="unsupported_grammar",
                hint='Rewrite it, or use backend="local".',
            )
        check_gbnf(grammar.source, self.dialect.name)
        return normalise(grammar.source)

    def is_at_least(self, *version: int) -> bool:
        """False if the version is not known. So is `is_before`."""
        return self._numbers >= version

    def is_before(self, *version: int) -> bool:
        return () < self._numbers < version

    @property
    def _numbers(self) -> tuple[int, ...]:
        release = re.match(r"v?([0-9]{1,6})\.([0-9]{1,6})\.([0-9]{1,6})", self.version or "")
        return tuple(map(int, release.groups())) if release else ()
