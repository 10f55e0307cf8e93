"""Confidence from a server's log-probabilities."""

from __future__ import annotations

import functools
import itertools
import json
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from hfclient.backends.http.protocols.base import FindingsReader
from hfclient.backends.http.protocols.unwrap import KEY
from hfclient.structured.grammar.outline import SchemaOutline, outline_of
from hfclient.structured.schema.traversal import wrap_in_object
from hfclient.structured.streaming.cursor import MAX_OPTIONS, JsonCursor, options_of
from hfclient.structured.streaming.json_text import extract_json, is_complete_json, pointer_to
from hfclient.types.constraints import Choice, JsonSchema
from hfclient.types.evidence import Evidence, Findings
from hfclient.types.json import Json
from hfclient.types.request import Request
from hfclient.types.wire import ChunkChoice, TokenLogprob, TopLogprob

_UNKNOWN_LOGPROB = -9999  # OpenAI's stand-in for a token that is not among the likeliest


def scoring_reader(request: Request, *, is_wrapped: bool) -> Callable[[], FindingsReader]:
    """With `is_wrapped`, the server writes the answer inside an object, as `unwrap.py` says."""
    constraint, outline, labels = request.constraint, None, None
    schema = constraint.schema if isinstance(constraint, JsonSchema) else None
    if isinstance(constraint, Choice) and is_wrapped:
        schema = {"enum": list(constraint.options)}
    elif isinstance(constraint, Choice) and len(constraint.options) <= MAX_OPTIONS:
        labels = {option: option for option in constraint.options}
    if schema is not None:
        outline = outline_of(
            json.dumps(wrap_in_object(schema, KEY) if is_wrapped else schema), close_objects=False
        )
    return functools.partial(LogprobFindings, request.params, outline, labels, is_wrapped)


class LogprobFindings:
    """Confidence from log-probabilities that were taken before the mask."""

    def __init__(
        self,
        params: Mapping[str, Any],
        outline: SchemaOutline | None,
        labels: dict[str, str] | None,
        is_wrapped: bool,
    ) -> None:
        """Log-probabilities beyond those that `params` asks for are not passed on."""
        self._keeps_logprobs, self._top_logprobs = params.get("logprobs"), params.get("top_logprobs", 0)
        self._outline = outline
        self._labels = labels
        self._is_wrapped = is_wrapped
        self._entries: defaultdict[int, list[TokenLogprob]] = defaultdict(list)

    def take(self, payload: Json) -> None:
        pass

    def add(self, choice: ChunkChoice) -> None:
        if choice.logprobs is None or not (entries := choice.logprobs.content):
            return
        self._entries[choice.index] += entries
        choice.logprobs.content = [
            one.model_copy(update={"top_logprobs": one.top_logprobs[: self._top_logprobs]}) for one in entries
        ]
        if not self._keeps_logprobs:
            choice.logprobs = None

    def finish(self, index: int, content: str) -> Findings | None:
        """`content` is as the server sent it. `None` unless the tokens spell it."""
        text = content if self._outline is None else extract_json(content)
        tokens = _Tokens(self._entries.pop(index, []))
        if not text or (start := tokens.data.rfind(text.encode())) < 0:
            return None
        offsets = list(itertools.accumulate((len(one.encode()) for one in text), initial=start))
        found = {
            pointer: tokens.evidence(offsets[first], offsets[end], options)
            for pointer, first, end, options in self._values(text)
        }
        return Findings(found)

    def _values(self, text: str) -> list[tuple[str, int, int, dict[str, str] | None]]:
        if self._outline is None:
            return [("", 0, len(text), self._labels)]
        if not is_complete_json(f"[{text}]"):
            return []
        cursor = JsonCursor(self._outline)
        cursor.feed(text)
        cursor.finish()
        depth = int(self._is_wrapped)
        return [
            (pointer_to(one.path[depth:]), one.start, one.end, options_of(one.shapes))
            for one in cursor.scalars
        ]


class _Tokens:
    """A choice's tokens, by their offsets in its bytes."""

    def __init__(self, entries: list[TokenLogprob]) -> None:
        self._entries = entries
        pieces = list(map(_bytes_of, entries))
        self.data = b"".join(pieces)
        self._starts = list(itertools.accumulate(map(len, pieces), initial=0))

    def evidence(self, start: int, end: int, options: dict[str, str] | None) -> Evidence:
        indices = range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, end))
        logprobs = [self._entries[index].logprob for index in indices]
        if not all(_UNKNOWN_LOGPROB < one < 1e-3 for one in logprobs):
            return Evidence()
        scored = (self._options(index, start, options) for index in indices) if options else ()
        return Evidence(None, min(1.0, math.exp(sum(logprobs))), next(filter(None, scored), None))

    def _options(self, index: int, start: int, options: dict[str, str]) -> dict[str, float] | None:
        """Known only if this one token settles the value, and each option is among its alternatives."""
        here = self._starts[index]
        before, written = self.data[here:start], self.data[start:here]
        listed = {_bytes_of(one): one.logprob for one in self._entries[index].top_logprobs}
        weights = {}
        for text, name in options.items():
            label = (
                text[:-1] if text.startswith('"') else text
            ).encode()  # the closing quote is a token apart
            is_prefix = sum(other.encode().startswith(label) for other in options) > 1
            logprob = listed.get(before + label[len(written) :])
            if is_prefix or logprob is None or logprob <= _UNKNOWN_LOGPROB or not label.startswith(written):
                return None
            weights[name] = math.exp(min(0.0, logprob))
        total = sum(weights.values())
        return {name: weight / total for name, weight in weights.items()} if total else None


def _bytes_of(entry: TopLogprob) -> bytes:
    if entry.bytes is not None and all(0 <= byte < 256 for byte in entry.bytes):
        return bytes(entry.bytes)
    return entry.token.encode(errors="replace")
