"""`on_limit="close"`: end loops, and finish a valid answer within `max_tokens`.

A cut is a spot in the reply with an ending that makes the reply valid. The closer always knows one cut that
fits within the limit, the floor, and only tokens before it may be shown. So the model runs freely, and an
answer that ends by itself is never changed. At the limit, or in a loop, the reply goes back to a cut. There
the open value is ended, and the model writes the rest if there is room. If not, the ending is appended.
"""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from hfclient.structured.streaming.json_text import Path, pointer_to
from hfclient.structured.streaming.loops import LoopDetector, Repetition
from hfclient.structured.streaming.reasoning import ReasoningTags
from local_backend.answers.endings import Ending
from local_backend.answers.parts import SEPARATOR, JsonPart, ReplyPart, Spot
from local_backend.answers.plan import AnswerPlan, count_values, words_of
from local_backend.chat.arguments import ArgumentReader
from local_backend.chat.parser import ParsedDelta, ToolCallFragment
from local_backend.engine.outputs import TokenOutput
from local_backend.tokenizer.markers import SYMBOL

_LOOP_TOKENS = 160  # of repeats. Fewer may be a right answer, such as a list of zeros
_LOOP_DIGITS = 28  # in a JSON number, which the grammar itself ends at 40
_TOKENS_FOR_A_VALUE = 12  # kept back for each required value, so that the model can still write it
_MAX_RESUMES = 32
_COSTLY_INTERVAL = 8  # tokens
_MAX_TRIED = 48  # cuts, at one time
_REASONING, _CONTENT = -2, -1


class Resume(NamedTuple):
    """Generate again: replay `Closer.outputs`, append `tokens`, and go on."""

    tokens: list[int]


class Finish(NamedTuple):
    """The reply is `Closer.outputs`, and then these tokens, which deliver `delta`."""

    tokens: list[int]
    delta: ParsedDelta


class _Section:
    """A part in its reply. `number` is a tool call's, or `_REASONING` or `_CONTENT`."""

    def __init__(
        self,
        number: int,
        tool: str | None,
        part: ReplyPart,
        outputs: list[TokenOutput],
        closed: tuple[str, ...],
    ) -> None:
        self.number = number
        self.tool = tool
        self.part = part
        self.outputs = outputs
        self.closed = closed
        """What was closed before this attempt."""
        self.loops = LoopDetector()
        self.marks: list[tuple[int, int]] = []
        """After each token that left nothing held back: the text's length, and the number of tokens."""
        self.written = ""
        """Where the model does not write arguments as JSON, its own text."""
        self.written_by: dict[int, int] = {}
        """The length of that, by the number of tokens."""

    def mark_before(self, offset: int) -> tuple[int, int] | None:
        index = bisect.bisect_right(self.marks, offset, key=lambda mark: mark[0])
        return self.marks[index - 1] if index else None

    def pointer(self, path: Path) -> str:
        return pointer_to((self.number, *path) if self.number >= 0 else path)


class _Cut(NamedTuple):
    """The reply's first `keep` tokens, `rest` of the section's text, and an ending."""

    section: _Section
    keep: int
    rest: str
    ending: Ending
    written: str
    """`rest` and the ending, as the model would write them."""


class Closer:
    """Follows one choice, over all of its attempts."""

    def __init__(self, plan: AnswerPlan, reasoning_tags: Callable[[], ReasoningTags]) -> None:
        self._plan = plan
        self._reasoning_tags = reasoning_tags
        self._tags = plan.layout.opened
        shortest = plan.shortest
        spare = plan.max_tokens - len(shortest.tokens)
        self._reserve = min(_TOKENS_FOR_A_VALUE, spare // (2 * max(1, shortest.num_values)))
        self._floor: _Cut | None = None
        """`None` is the start, where the ending is the shortest answer."""
        self._num_resumes = 0
        self._resumed_from: _Cut | None = None
        self._begin([], ())

    @property
    def num_safe(self) -> int:
        """How many of `outputs` will stay."""
        return self._floor.keep if self._floor else 0

    def add(self, output: TokenOutput) -> Resume | Finish | None:
        self._read(output)
        if (section := self._section) is None:
            return None
        if (loop := section.loops.loop()) and self._is_long(section, loop):
            if action := self._end_loop(section, loop):
                return action
            self._raise_floor(section, len(section.part.text))  # these repeats stay
        elif not (section.part.is_costly and len(self.outputs) % _COSTLY_INTERVAL):
            self._raise_floor(section, section.loops.settled - SEPARATOR)
        return None

    def at_limit(self) -> Resume | Finish | None:
        """`None` if the reply is free text, which stays as it was cut."""
        section = self._section
        if section and (loop := section.loops.loop()) and (action := self._end_loop(section, loop)):
            return action
        if not self._plan.is_constrained and (section is None or section.number < 0):
            return None
        floor = self._floor
        if floor is not None and self._num_values(floor) and self._may_resume(floor, at_limit=True):
            return self._resume(floor)
        return self._finish_now()

    def at_stop_string(self) -> Finish | None:
        """`None` if the text is whole without what follows."""
        section = self._section
        if not self._plan.is_constrained:
            return None
        last = self._spots[-1][1] if self._spots else None
        ending = section.part.ending(last) if section and last else self._floor and self._floor.ending
        return (
            None
            if ending and not ending.text and section and section.number != _REASONING
            else self._finish_now()
        )

    def _finish_now(self) -> Finish:
        floor = self._floor
        later = [cut for owner, spot in self._spots[-_MAX_TRIED:] if (cut := self._cut(owner, spot))]
        cuts = [*filter(None, [floor]), *(cut for cut in later if self._fits(cut, 0))]
        if not cuts:
            self._begin([], (*self.closed, ""))
            return Finish(self._plan.shortest.tokens, self._plan.shortest.delta)
        return self._finish(min(reversed(cuts), key=self._num_values))

    def _begin(self, outputs: list[TokenOutput], closed: tuple[str, ...]) -> None:
        self.outputs: list[TokenOutput] = []
        self.closed = tuple(dict.fromkeys(closed))
        self._data = bytearray()
        self._section: _Section | None = None
        self._spots: list[tuple[_Section, Spot]] = []
        """Those after the floor."""
        self._num_tried = 0
        for output in outputs:
            self._read(output)

    def _read(self, output: TokenOutput) -> None:
        self.outputs.append(output)
        self._data += self._plan.vocabulary.token_bytes[output.token.id or 0]
        delta = output.delta
        pieces = [(_REASONING, None, delta.reasoning), (_CONTENT, None, delta.content), *delta.calls]
        for number, name, text in pieces:
            if not text and name is None:
                continue
            if (section := self._section) is None or section.number != number:
                part = ReplyPart() if number == _REASONING else self._plan.new_part(name)
                section = self._section = _Section(number, name, part, self.outputs, self.closed)
                if number == _REASONING:
                    self._tags = self._tags or self._reasoning_tags()
            self._spots += [(section, spot) for spot in section.part.feed(text)]
            section.loops.feed(text)
            if text and not delta.written and self._data.endswith(text.encode()):
                section.marks.append((len(section.part.text), len(self.outputs)))
        if delta.written and (section := self._section) is not None:
            section.written += delta.written
            if self._data.endswith(SYMBOL.sub("", delta.written).encode()):
                section.marks.append((len(section.part.text), len(self.outputs)))
                section.written_by[len(self.outputs)] = len(section.written)

    def _raise_floor(self, section: _Section, settled: int) -> None:
        """To the last spot that is before any suspected repeats, and that leaves room."""
        end = len(self._spots)
        while (
            end > self._num_tried
            and self._spots[end - 1][0] is section
            and self._spots[end - 1][1].offset > settled
        ):
            end -= 1
        for index in reversed(range(max(self._num_tried, end - _COSTLY_INTERVAL), end)):
            if (cut := self._cut(*self._spots[index])) and self._fits(cut, self._reserve):
                self._floor, end = cut, end - index - 1
                del self._spots[: index + 1]
                break
        self._num_tried = end

    def _cut(self, section: _Section, spot: Spot) -> _Cut | None:
        mark = section.mark_before(spot.offset)
        if mark is None or mark[1] < self.num_safe or (ending := section.part.ending(spot)) is None:
            return None
        text, members = section.part.text, self._plan.layout.syntax.members
        if members is None or section.tool is None:
            return _Cut(section, mark[1], rest := text[mark[0] : spot.offset], ending, rest + ending.text)
        try:
            whole = members.write(text[: spot.offset] + ending.text)
        except RecursionError:  # the model nests without end, so an earlier spot must do
            return None
        # The last tokens may have begun markup that the ending does not have, such as a comma.
        index = bisect.bisect_left(section.marks, mark)
        for length, keep in reversed(section.marks[max(0, index - _MAX_TRIED) : index + 1]):
            kept = section.written[: section.written_by[keep]]
            if keep >= self.num_safe and whole.startswith(kept):
                return _Cut(section, keep, text[length : spot.offset], ending, whole[len(kept) :])
        return None

    def _num_values(self, cut: _Cut) -> int:
        if cut.section.number == _REASONING:
            return self._plan.shortest.num_values
        return count_values(cut.ending)

    def _fits(self, cut: _Cut, reserve: int) -> bool:
        room = self._plan.max_tokens - cut.keep - reserve * self._num_values(cut) - len(self._suffix(cut))
        text = cut.written
        return len(text.encode(errors="surrogatepass")) <= room or len(self._plan.encode(text)) <= room

    def _suffix(self, cut: _Cut) -> list[int]:
        """The tokens that follow the section."""
        plan, number = self._plan, cut.section.number
        if number == _REASONING and plan.is_constrained:
            assert self._tags is not None
            return plan.markers.encode(self._tags.closing + self._tags.separator) + plan.shortest.tokens
        return plan.end_of_calls(number + 1) if number >= 0 else []

    def _is_long(self, section: _Section, loop: Repetition) -> bool:
        part = section.part
        if loop.in_digits and isinstance(part, JsonPart) and part.is_in_number:
            return len(part.text) - loop.repeats >= _LOOP_DIGITS
        _, first = section.mark_before(loop.repeats) or (0, 0)
        return len(self.outputs) - first >= _LOOP_TOKENS

    def _end_loop(self, section: _Section, loop: Repetition) -> Resume | Finish | None:
        words = words_of(section.part.text[loop.start :])
        if words and words in self._plan.source_words:  # it is copying
            return None
        for spot in section.part.loop_spots(loop):
            if (cut := self._cut(section, spot)) and self._fits(cut, 0):
                return self._resume(cut) if self._may_resume(cut, at_limit=False) else self._finish(cut)
        return None

    def _may_resume(self, cut: _Cut, *, at_limit: bool) -> bool:
        if self._num_resumes >= _MAX_RESUMES or cut is self._resumed_from:
            return False
        if cut.section.number == _REASONING:
            return True
        ending = cut.ending
        if at_limit and ending.closer not in ('"', "]"):  # only a string or a list can have run away
            return False
        is_inner = bool(ending.ended and ending.ended[0])  # more follows, unless it is the root that ends
        return is_inner and self._closer_text(cut) is not None

    def _closer_text(self, cut: _Cut) -> str | None:
        """What the model would write to end the innermost value."""
        section, ending, layout = cut.section, cut.ending, self._plan.layout
        if layout.syntax.members is None or section.tool is None:
            # A number has no closer, so the separator that the grammar expects must end it.
            return cut.rest + (ending.closer or ending.text[:1])
        kept = section.written[: section.written_by[cut.keep]]
        reader = ArgumentReader(layout.syntax.members, layout.outlines[section.tool])
        value_end = len(reader.feed(kept)[0] + cut.rest + ending.closer)
        before = reader.json
        needs_follower = bool(layout.syntax.members.followers) and ending.closer == '"'
        for piece in cut.written if needs_follower else [cut.written]:
            reader.feed(piece)
            if value_end in reader.ends:
                break
        end = reader.ends.get(value_end)
        # Half of a string may read as another type.
        if end is None or not reader.json.startswith(before + cut.rest + ending.closer):
            return None
        if needs_follower:  # a raw quotation mark ends nothing without what follows it
            return reader.written[len(kept) :]
        return cut.written[: end - len(kept) + (0 if ending.closer else 1)]

    def _resume(self, cut: _Cut) -> Resume:
        section, ending = cut.section, cut.ending
        tokens = self._plan.encode(self._closer_text(cut) or "")
        if section.number == _REASONING:
            assert self._tags is not None
            tokens += self._plan.markers.encode(self._tags.closing)
        inner = ending.ended[0]
        paths = [inner, *(path for path in ending.filled if path[: len(inner)] == inner)]
        self._num_resumes, self._resumed_from = self._num_resumes + 1, cut
        self._begin(section.outputs[: cut.keep], (*section.closed, *map(section.pointer, paths)))
        return Resume(tokens)

    def _finish(self, cut: _Cut) -> Finish:
        section, ending, text = cut.section, cut.ending, cut.rest + cut.ending.text
        closed = [section.pointer(path) for path in (*ending.ended, *ending.filled)] or [""]
        self.outputs = section.outputs[: cut.keep]
        self.closed = tuple(dict.fromkeys([*section.closed, *closed]))
        if section.number == _REASONING:
            answer = self._plan.shortest.delta
            delta = ParsedDelta(text, answer.content, answer.calls, answer.written)
        elif section.number == _CONTENT:
            delta = ParsedDelta(content=text)
        else:
            delta = ParsedDelta(calls=[ToolCallFragment(section.number, None, text)])
            delta.written = cut.written if section.written else ""
        return Finish(self._plan.encode(cut.written) + self._suffix(cut), delta)
