"""Decide between null and a passage, for an optional quote, by the passage's whole probability.

Greedy decoding sets null against the opening quotation mark, and errs both ways. That mark has the weight of
every string that the model might invent, for which the mask then forces some passage. And after examples
that are mostly null, null wins where a passage was nearly as likely. So the best passage is written out
wherever it has a chance, held back, and compared with null.
"""

import json
import math
from typing import NamedTuple

from hfclient.structured.grammar.outline import is_optional_quote
from hfclient.structured.instructions import text_of
from hfclient.structured.streaming.cursor import JsonCursor, Scalar
from hfclient.types.request import Request
from local_backend.answers.plan import AnswerPlan, words_of
from local_backend.engine.outputs import TokenOutput

# Null has one spelling, while a value's weight is spread over passages that differ by a word. So a passage is
# kept at a twentieth of null's probability. It needs even odds if it repeats an earlier value, or if examples
# with few nulls have taught the model to avoid null. Both figures come from benchmarks/accuracy.py.
_LOW_ODDS = math.log(1 / 20)
_FEW_NULLS = 0.25


class Rewrite(NamedTuple):
    """The held tokens give way to these."""

    tokens: list[int]
    odds: float | None = None
    """If they open a passage that is still to be judged: the log-odds of that opening against null."""


class NullJudge:
    """Filters the tokens of one attempt at the content."""

    def __init__(self, plan: AnswerPlan, earlier: list[TokenOutput], odds: float | None = None) -> None:
        """`earlier` are the outputs that are settled, and `odds` is from the `Rewrite` that follows them."""
        assert plan.content is not None
        self._plan = plan
        self._pieces = plan.vocabulary.token_bytes
        self._cursor = JsonCursor(plan.content.outline, plan.content.spelled)
        self._cursor.feed("".join(output.delta.content for output in earlier))
        self.held: list[TokenOutput] = []
        self._odds = odds
        self._least_odds = 0.0 if _shows_few_nulls(plan.request) else _LOW_ODDS
        self._lead = ""
        """What the first held token has before the quotation mark."""

    def feed(self, output: TokenOutput) -> list[TokenOutput] | Rewrite:
        """The outputs that are settled, unless the reply has to go back."""
        cursor = self._cursor
        start, num_scalars = len(cursor.text), len(cursor.scalars)
        cursor.feed(output.delta.content)
        ended = cursor.scalars[num_scalars:]
        if not self.held:
            begun = [one for one in (*ended, *filter(None, [cursor.open_scalar])) if one.start >= start]
            if len(begun) != 1 or not self._is_judged(begun[0], output):
                return [output]
            self._lead = cursor.text[start : begun[0].start]
            if cursor.text[begun[0].start] != '"':
                return self._try_passage(output) or [output]
            ended = [one for one in ended if one.start >= start]
        self.held.append(output)
        return self._judge(ended[0] if ended else None)

    def _is_judged(self, scalar: Scalar, output: TokenOutput) -> bool:
        is_item = scalar.frame is not None and scalar.frame.is_array
        is_whole_token = self._pieces[output.token.id or 0] == output.delta.content.encode()
        return is_whole_token and not is_item and is_optional_quote(scalar.shapes)

    def _try_passage(self, output: TokenOutput) -> Rewrite | None:
        """In place of null, if a passage might yet be kept."""
        if output.sampled is None or not f"{self._lead}null".startswith(output.delta.content):
            return None
        opening = f'{self._lead}"'.encode()
        for token, logprob in output.sampled.top_logprobs:
            if (
                self._pieces[token].startswith(opening)
                and logprob - output.sampled.logprob > self._least_odds
            ):
                return Rewrite([token], logprob - output.sampled.logprob)
        return None

    def _judge(self, ended: Scalar | None) -> list[TokenOutput] | Rewrite:
        """Forced tokens have no figure, and count as certain. Odds only fall, so a passage can lose early."""
        odds = self._opening_odds(self.held[0]) if self._odds is None else self._odds
        odds += sum(output.sampled.raw_logprob for output in self.held[1:] if output.sampled)
        if ended is None and odds >= self._least_odds:
            return []
        held, self.held, self._odds = self.held, [], None
        if ended is not None and odds >= (0.0 if self._repeats(ended) else self._least_odds):
            return held
        return Rewrite(self._plan.encode(f"{self._lead}null"))

    def _opening_odds(self, first: TokenOutput) -> float:
        """Both are taken after the mask, which leaves their ratio as it was."""
        null = f"{self._lead}null".encode()
        for token, logprob in first.sampled.top_logprobs if first.sampled else ():
            if first.sampled and self._pieces[token] and null.startswith(self._pieces[token]):
                return first.sampled.logprob - logprob
        return math.inf

    def _repeats(self, scalar: Scalar) -> bool:
        """Whether it is part of an earlier string of its object, or holds one."""
        text, place = self._cursor.text, scalar.path[:-1]
        strings = [one for one in self._cursor.scalars if one.path[:-1] == place and text[one.start] == '"']
        words = {one.start: f" {words_of(json.loads(text[one.start : one.end]))} " for one in strings}
        own = words.pop(scalar.start)
        return any(own in other or other in own for other in words.values())


def _shows_few_nulls(request: Request) -> bool:
    """Among the members of the answers that the conversation already holds."""
    answers = "".join(text_of(turn) for turn in request.messages or () if turn["role"] == "assistant")
    return answers.count('": null') < _FEW_NULLS * answers.count('": ')
