"""What every protocol produces: an HTTP request, and the way to read its reply."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import pydantic

from hfclient.errors import ProtocolError, Unsupported
from hfclient.types.evidence import Findings
from hfclient.types.json import Json
from hfclient.types.results import Token
from hfclient.types.wire import ChunkChoice

if TYPE_CHECKING:
    from hfclient.backends.http.urls import Endpoint

_Model = TypeVar("_Model", bound=pydantic.BaseModel)

DEFAULT_MAX_TOKENS = 1024  # sent only where a server's own default (16 or 100) would cut the answer
SCHEMA_MISMATCH = "The server's reply does not fit the schema."
NO_EFFECT = {
    "n": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
_WAYS_OUT = {
    "needs_local": 'use backend="local"',
    "needs_text_generation": "use text_generation()",
    "needs_modelfile": "set it in the model's Modelfile",
}


class PayloadReader(Protocol):
    """Turns a route's JSON body (if `whole`) or event into a chat chunk, which is not yet validated."""

    def __call__(
        self, payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool
    ) -> tuple[Json, Token | None]: ...


class TextFilter(Protocol):
    """Edits one choice's text as it streams. It may hold some back until `flush`."""

    stopped: bool

    def feed(self, text: str) -> str: ...

    def flush(self) -> str: ...


class FindingsReader(Protocol):
    """Follows one reply, for what it tells of the answer's values."""

    def take(self, payload: Json) -> None:
        """Called before a payload is validated."""

    def add(self, choice: ChunkChoice) -> None:
        """Called after."""

    def finish(self, index: int, content: str) -> Findings | None: ...


@dataclass
class PreparedRequest:
    """A request encoded for one server, and how to decode the reply."""

    path: str
    body: Json
    reader: PayloadReader
    model: str | None
    filters: list[Callable[[], TextFilter]] = field(default_factory=list)
    unenforced: list[str] = field(default_factory=list)
    native: bool = False
    """The route has a format of its own, so OpenAI's schema does not apply to it."""
    uses_default_limit: bool = False
    json_lines: bool = False
    parses_reasoning: bool = False
    findings: Callable[[], FindingsReader] | None = None
    if_not_found: "Callable[[], PreparedRequest] | None" = None
    """What to send, or to raise, if the route turns out not to exist."""


class JsonReply(NamedTuple):
    """A successful response's JSON, and its headers."""

    payload: Any
    headers: Mapping[str, str]


class Ask(Protocol):
    """The way to a server for a task that generates nothing, which may take several requests."""

    endpoint: "Endpoint"
    learnt: dict[str, object]
    """For what a dialect need ask only once. It is emptied when a model or route is not found."""

    async def __call__(self, path: str, body: Json | None, *, at: "Endpoint | None" = None) -> JsonReply:
        """POST `body`, or GET without one."""


class TaskAnswer(NamedTuple):
    """What such a task found."""

    tokens: int | None = None
    model: str | None = None
    vectors: list[list[float]] | None = None
    scores: list[float] | None = None
    are_logits: bool = False
    token_ids: list[int] | None = None


def refuse_settings(server: str, params: Json, codes: Mapping[str, str]) -> None:
    """Remove the settings in `codes`, which the server would ignore. Raises unless a value has no effect."""
    for name, code in codes.items():
        if name in params and params.pop(name) != NO_EFFECT.get(name):
            raise Unsupported(
                f"This route of the {server} server cannot honour {name}.",
                code=code,
                hint=f"Drop it, or {_WAYS_OUT[code]}.",
            )


def warn_ignored(server: str, params: Json, names: Iterable[str]) -> None:
    """Remove settings that the server ignores and that an answer can be right without."""
    for name in names:
        if name in params and params.pop(name) != NO_EFFECT.get(name):
            warnings.warn(f"This {server} server ignores {name}, so it has no effect.", stacklevel=1)


def validate(model: type[_Model], payload: object, *, repair: bool = True) -> _Model:
    try:
        return model.model_validate(payload)
    except pydantic.ValidationError as error:
        problems = error.errors(include_url=False)
    described = [
        f"{'.'.join(map(str, problem['loc'])) or 'the reply'}: {problem['msg']}"
        + ("" if isinstance(problem["input"], dict | list) else f" (got {repr(problem['input'])[:200]})")
        for problem in problems[:8]
    ]
    text = f"{SCHEMA_MISMATCH} {'; '.join(described)}."
    if repair:
        raise ProtocolError(text)
    raise ProtocolError(text, code="needs_repair", hint="With repair=True, known departures are mended.")


def read_count(value: object) -> int | None:
    """Servers send counts as numbers or as digits."""
    return int(str(value)) if re.fullmatch(r"[0-9]{1,12}", str(value)) else None


def logprob_entry(token: str, logprob: float | None, top: list[tuple[str, Any]]) -> Json:
    others = [{"token": text, "logprob": value, "bytes": None} for text, value in top]
    return {"token": token, "logprob": logprob, "bytes": None, "top_logprobs": others}
