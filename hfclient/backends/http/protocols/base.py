"""What a dialect is."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

from hfclient.backends.http import unwrap
from hfclient.backends.http.protocols.openai import Reader
from hfclient.errors import Unsupported
from hfclient.structured.grammar.gbnf import normalise
from hfclient.structured.schema.relax import SchemaSupport, relax
from hfclient.structured.schema.traversal import Schema, wrap_in_object
from hfclient.types.constraints import Grammar
from hfclient.types.json import Json
from hfclient.types.request import Request

# Sent only where a server's own default (16 or 100) would cut the answer.
DEFAULT_MAX_TOKENS = 1024
_NEUTRAL = {
    "n": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}


class TextFilter(Protocol):
    stopped: bool

    def feed(self, text: str) -> str: ...

    def flush(self) -> str: ...


@dataclass
class Plan:
    """A request in one server's words, and how to read its reply."""

    path: str
    body: Json
    reader: Reader
    model: str | None
    filters: list[Callable[[], TextFilter]] = field(default_factory=list)
    unenforced: list[str] = field(default_factory=list)
    native: bool = False
    """The route has a format of its own, so OpenAI's schema does not apply to it."""
    limit_is_ours: bool = False
    json_lines: bool = False
    splits_reasoning: bool = False
    otherwise: "Callable[[], Plan] | None" = None
    """What to send, or to raise, if the route turns out not to exist."""

    def fit(self, schema: Schema, abilities: SchemaSupport, *root_needs: str) -> Schema:
        """The schema to send. Given `root_needs`, a root that is no object or has none of them is wrapped."""
        fitted, self.unenforced = relax(schema, abilities)
        if root_needs and (fitted.get("type", "object") != "object" or not fitted.keys() & root_needs):
            self.filters.append(unwrap.ValueFilter)
            return wrap_in_object(fitted, unwrap.KEY)
        return fitted


class Dialect:
    name: ClassVar[str]
    needs_model: ClassVar[bool] = True
    about_route: ClassVar[str | None] = None
    """Where the server describes itself."""
    version_key: ClassVar[str] = "version"

    def may_be(self, listed: Json) -> bool:
        """Whether this first entry of /v1/models, empty if there is none, could come from such a server."""
        return False

    def confirms(self, listed: Json, about: Json) -> bool:
        return True

    def encode(self, request: Request, server: "Server") -> Plan:
        raise NotImplementedError

    def continuation(self, server: "Server") -> Json | None:
        """The fields that make it go on with a final assistant message; `None` if it cannot."""
        return None

    def gbnf(self, grammar: Grammar) -> str:
        if grammar.is_lark:
            raise Unsupported(
                f'A {self.name} server takes GBNF and not Lark. Rewrite it, or use backend="local".'
            )
        return normalise(grammar.source)

    def refuse(self, params: Json, *names: str, way_out: str = 'use backend="local"') -> None:
        """Take out settings that the server would ignore. Only a value that changes nothing may go unsaid."""
        for name in names:
            if name in params and params.pop(name) != _NEUTRAL.get(name):
                raise Unsupported(
                    f"This route of a {self.name} server cannot honour {name}. Drop it, or {way_out}."
                )


class Server(NamedTuple):
    dialect: Dialect
    model: str | None
    version: str | None = None

    def is_at_least(self, *version: int) -> bool:
        """False if the version is not known. So is `is_before`."""
        return self._numbers >= version

    def is_before(self, *version: int) -> bool:
        return () < self._numbers < version

    @property
    def _numbers(self) -> tuple[int, ...]:
        release = re.match(r"v?([0-9]{1,6})\.([0-9]{1,6})\.([0-9]{1,6})", self.version or "")
        return tuple(map(int, release.groups())) if release else ()
