"""Rewrite the dates and numbers that a model spelled as people do, so that the text fits the schema."""

import json

from hfclient.structured.grammar import ir
from hfclient.structured.quotes.schema import as_passages
from hfclient.structured.schema.validator import SchemaValidator
from hfclient.structured.streaming.cursor import JsonCursor, Scalar, admitting
from local_backend.constraints.passages import BoundSchema, is_decimal

_MAX_DOUBTS = 200


class Respeller:
    """Filters one JSON document. A value that may need rewriting is held back until it is whole.

    Under a union of objects, "March 4, 2025" may be one's date or another's string. Then the rest of the
    document is held back too, and the value is rewritten only if the schema needs that.
    """

    def __init__(self, schema: BoundSchema) -> None:
        self._schema = schema
        self._cursor = JsonCursor(schema.outline, schema.spelled)
        self._sent = 0
        self._num_read = 0
        self._edits: dict[Scalar, str] = {}
        self._doubts: list[Scalar] = []
        self._output: list[str] = []

    def feed(self, text: str) -> str:
        self._cursor.feed(text)
        self._read()
        if self._doubts:
            return ""
        scalar = self._cursor.open_scalar
        return self._release(scalar.start if scalar and self._leaves(scalar) else len(self._cursor.text))

    def flush(self, *, is_whole: bool) -> str:
        if is_whole:
            self._cursor.finish()
            self._read()
            self._settle_doubts()
        return self._release(len(self._cursor.text))

    def _read(self) -> None:
        for scalar in self._cursor.scalars[self._num_read :]:
            self._judge(scalar)
        self._num_read = len(self._cursor.scalars)

    def _judge(self, scalar: Scalar) -> None:
        if not (leaves := self._leaves(scalar)):
            return
        schema, written = self._schema, self._cursor.text[scalar.start : scalar.end]
        text = json.loads(written) if written.startswith('"') else written
        as_is = admitting(scalar.shapes, written)
        # A value that fits stays, unless it was copied and the caller's locale gives it another meaning.
        is_copy = schema.context.locale and schema.context.find_mention("number", text)
        if any(one in as_is for one in leaves) and not is_copy:
            return
        is_in_doubt = any(one not in leaves for one in as_is)
        if is_in_doubt and (scalar.frame is None or len(scalar.frame.shapes) < 2):  # as under `date | str`
            return
        # Pydantic keeps all of a Decimal's digits only from a string.
        strings = [one for one in scalar.shapes if isinstance(one, ir.StringVariant) and is_decimal(one)]
        if isinstance(leaves[0], ir.NumberVariant) and len(scalar.frame.shapes if scalar.frame else ()) < 2:
            leaves = [*strings, *leaves]
        if value := next(filter(None, (schema.respelled(leaf, text) for leaf in leaves)), None):
            self._edits[scalar] = value
            if is_in_doubt:
                self._doubts.append(scalar)

    def _settle_doubts(self) -> None:
        """Undo each doubtful edit that the document does as well without."""
        if not self._doubts:
            return
        validator = SchemaValidator(json.dumps(as_passages(json.loads(self._schema.schema))))

        def num_faults() -> int:
            return len(validator.validate("".join(self._output) + self._edited(len(self._cursor.text)))[1])

        edits = self._edits
        self._edits = {scalar: value for scalar, value in edits.items() if scalar not in self._doubts}
        if not num_faults():
            return
        self._edits = edits
        faults = num_faults()
        for scalar in self._doubts[:_MAX_DOUBTS]:
            value = edits.pop(scalar)
            if (without := num_faults()) > faults:
                edits[scalar] = value
            faults = min(faults, without)

    def _edited(self, end: int) -> str:
        text, pieces, position = self._cursor.text, [], self._sent
        for scalar in sorted(self._edits, key=lambda one: one.start):
            pieces += [text[position : scalar.start], self._edits[scalar]]
            position = scalar.end
        return "".join(pieces) + text[position:end]

    def _release(self, end: int) -> str:
        self._output.append(self._edited(end))
        self._sent, self._edits = end, {}
        return self._output[-1]

    def _leaves(self, scalar: Scalar) -> list[ir.StringVariant | ir.NumberVariant]:
        """Those that the grammar lets this scalar spell."""
        is_string, frame = self._cursor.text[scalar.start] == '"', scalar.frame
        if not is_string and frame is not None and frame.is_array:
            return []
        kind = ir.StringVariant if is_string else ir.NumberVariant
        return [one for one in scalar.shapes if isinstance(one, kind) and one in self._schema.spelled]
