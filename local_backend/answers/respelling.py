"""Rewrite the dates and numbers that a model spelled as people do, so that the text fits the schema."""

import json

from hfclient.structured.grammar import ir
from hfclient.structured.streaming.cursor import JsonCursor, Scalar, admitting
from local_backend.constraints.passages import BoundSchema


class Respeller:
    """Filters one JSON document. A value that may need rewriting is held back until it is whole."""

    def __init__(self, schema: BoundSchema) -> None:
        self._schema = schema
        self._cursor = JsonCursor(schema.outline)
        self._sent = 0
        self._num_scalars = 0

    def feed(self, text: str) -> str:
        self._cursor.feed(text)
        scalar = self._cursor.open_scalar
        return self._release(scalar.start if scalar and self._leaves(scalar) else len(self._cursor.text))

    def flush(self, *, is_whole: bool) -> str:
        if is_whole:
            self._cursor.finish()
        return self._release(len(self._cursor.text))

    def _release(self, end: int) -> str:
        text, pieces = self._cursor.text, []
        for scalar in self._cursor.scalars[self._num_scalars :]:
            if (written := self._rewritten(scalar)) is not None:
                pieces += [text[self._sent : scalar.start], written]
                self._sent = scalar.end
        pieces.append(text[self._sent : end])
        self._sent, self._num_scalars = end, len(self._cursor.scalars)
        return "".join(pieces)

    def _leaves(self, scalar: Scalar) -> list[ir.StringVariant | ir.NumberVariant]:
        """Those that the grammar lets this scalar spell."""
        is_string, frame = self._cursor.text[scalar.start] == '"', scalar.frame
        if not is_string and frame is not None and frame.is_array:
            return []
        kind = ir.StringVariant if is_string else ir.NumberVariant
        return [one for one in scalar.shapes if isinstance(one, kind) and one in self._schema.spelled]

    def _rewritten(self, scalar: Scalar) -> str | None:
        if not (leaves := self._leaves(scalar)):
            return None
        schema, written = self._schema, self._cursor.text[scalar.start : scalar.end]
        text = json.loads(written) if written.startswith('"') else written
        as_is = admitting(scalar.shapes, written)
        # A value that fits stays, unless it was copied and the caller's locale gives it another meaning.
        is_spelled = any(one in as_is for one in leaves)
        if is_spelled and not (schema.source.locale and schema.source.find_mention("number", text)):
            return None
        others = [one for one in as_is if one not in leaves]
        if others and (scalar.frame is None or len(scalar.frame.shapes) < 2):  # as under `date | str`
            return None
        for leaf in leaves:
            # Which of a union's objects this is may not be known yet, so the result must suit all of them.
            if (value := schema.respelled(leaf, text)) and admitting(tuple(others), value) == others:
                return value
        return None
