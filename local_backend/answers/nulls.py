"""Choose null for an optional quote where null is likelier than the whole passage.

Greedy decoding sets null against the opening quotation mark, which has the weight of every string that the
model might invent. The mask then forces some passage on it. So the passage is held back until it is whole,
and its probability, before the mask, is compared with that of null.
"""

import math

from hfclient.structured.streaming.cursor import JsonCursor, Scalar
from local_backend.answers.plan import AnswerPlan, is_optional_quote
from local_backend.engine.outputs import TokenOutput


class NullJudge:
    """Filters the tokens of one attempt at the content."""

    def __init__(self, plan: AnswerPlan, earlier: list[TokenOutput]) -> None:
        """`earlier` are the outputs that are settled."""
        assert plan.content is not None
        self._plan = plan
        self._cursor = JsonCursor(plan.content.outline, plan.content.spelled)
        self._cursor.feed("".join(output.delta.content for output in earlier))
        self.held: list[TokenOutput] = []
        self._lead = ""
        """What the first held token has before the quotation mark."""
        self.replacement: list[int] | None = None
        """Set if the held tokens are to give way to these."""

    def feed(self, output: TokenOutput) -> list[TokenOutput]:
        """The outputs that are settled."""
        cursor, text = self._cursor, output.delta.content
        start, num_scalars = len(cursor.text), len(cursor.scalars)
        cursor.feed(text)
        ended = cursor.scalars[num_scalars:]
        if not self.held:
            begun = [one for one in (*ended, *filter(None, [cursor.open_scalar])) if one.start >= start]
            if len(begun) != 1 or not self._is_judged(begun[0], output):
                return [output]
            self._lead = cursor.text[start : begun[0].start]
            ended = [one for one in ended if one.start >= start]
        self.held.append(output)
        if not ended:
            return []
        held, self.held = self.held, []
        if self._null_logprob(held[0]) <= _passage_logprob(held):
            return held
        self.replacement = self._plan.encode(f"{self._lead}null")
        return []

    def _is_judged(self, scalar: Scalar, output: TokenOutput) -> bool:
        is_item = scalar.frame is not None and scalar.frame.is_array
        is_whole_token = (
            self._plan.vocabulary.token_bytes[output.token.id or 0] == output.delta.content.encode()
        )
        is_string = self._cursor.text[scalar.start] == '"'
        return is_string and is_whole_token and not is_item and is_optional_quote(scalar.shapes)

    def _null_logprob(self, first: TokenOutput) -> float:
        """Of the likeliest token that would have begun null in its place."""
        pieces, null = self._plan.vocabulary.token_bytes, f"{self._lead}null".encode()
        others = first.sampled.top_logprobs if first.sampled else []
        return next((p for token, p in others if pieces[token] and null.startswith(pieces[token])), -math.inf)


def _passage_logprob(held: list[TokenOutput]) -> float:
    """The first token is taken after the mask, as null is, which leaves their ratio as it was.

    Forced tokens have no figure, and count as certain.
    """
    first, *rest = (output.sampled for output in held)
    return (first.logprob if first else 0.0) + sum(one.raw_logprob for one in rest if one)
