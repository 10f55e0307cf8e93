"""Parse a reply into reasoning, content and tool calls, however it is cut into tokens.

A reply is optional reasoning, and then content, calls, or content and then calls. `ChatConstraint` runs the
same parser to know what may come next, so only well-formed calls ever arrive here.
"""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hfclient.structured.streaming.reasoning import MAX_LEADING_SPACE, THINK_TAGS, ReasoningTags
from hfclient.structured.streaming.stops import StopFilter
from local_backend.chat.arguments import ArgumentReader, BraceScanner
from local_backend.chat.layout import Frames, ReplyLayout, ReplyStart
from local_backend.tokenizer.markers import SYMBOL

Stage = Literal["start", "reasoning", "content", "frame", "arguments"]
"""The start comes again after a thought. A frame is the fixed text round arguments, names included."""


class ToolCallFragment(NamedTuple):
    """A piece of a streamed tool call. Only the first has the name."""

    number: int
    name: str | None
    arguments: str


@dataclass(slots=True)
class ParsedDelta:
    """What one token adds to a reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCallFragment] = field(default_factory=list)
    written: str = ""
    """The arguments as the model wrote them, where that is not JSON."""


class ReplyParser:
    """A state machine over a reply's text. Each `_in_*` method takes its own text, and returns the rest."""

    def __init__(self, layout: ReplyLayout) -> None:
        self._layout = layout
        self.stage: Stage = "start"
        self.start: ReplyStart = layout.start()
        self.thought = THINK_TAGS
        """The tags of the last thought that was begun."""
        self._unbegun = layout.opened
        """The thought that the prompt opened, while a call may still take its place."""
        self._has_thought = False
        self._held = ""
        self._until_end = StopFilter(())
        self._frames: Frames = {}
        self.tool = ""
        self.calls = 0
        self.braces = BraceScanner()
        self.reader: ArgumentReader | None = None
        if layout.opened:
            self.thought = layout.opened
            if layout.call_marker is None:
                self._begin_thought(layout.opened)

    @property
    def held(self) -> str:
        """Text whose meaning depends on what follows."""
        return self._held or self._until_end.held

    @property
    def in_call(self) -> bool:
        """Whether a call or a header has begun. Those are matched exactly, spaces included."""
        if self.stage == "start" and self.start.opening.strip() and not self._unbegun:
            return True
        return self.stage in ("frame", "arguments") or bool(SYMBOL.match(self.held))

    @property
    def is_free(self) -> bool:
        """Whether any text may come, so long as it makes no marker wrongly."""
        if self.stage == "start":
            return self._unbegun is not None or not self.start.is_fixed
        return self.stage == "reasoning" or (self.stage == "content" and not self._layout.strict)

    @property
    def in_thought(self) -> bool:
        return self.stage == "reasoning" or (self.stage == "start" and self._unbegun is not None)

    @property
    def named_tool(self) -> str | None:
        """The tool whose frame is whole, where it may yet grow into that of a longer name."""
        return self._frames.get(self._held) if self.stage == "frame" else None

    def feed(self, text: str) -> ParsedDelta:
        delta = ParsedDelta()
        while text:
            text = getattr(self, f"_in_{self.stage}")(text, delta)
        return _without_symbols(delta)

    def finish(self) -> ParsedDelta:
        """Flush the text that was held back as the possible start of a marker."""
        held, layout = self.held, self._layout
        if self.in_thought:
            return _without_symbols(ParsedDelta(reasoning=held))
        is_call = self.stage == "frame" and self.closing_text() is None
        if self.stage == "start":
            opening, is_marked = self.start.opening, SYMBOL.match(held.lstrip()) is not None
            may_think = any(one.startswith(held.lstrip()) for one in self.start.thoughts)
            is_call = layout.must_call or (is_marked and not may_think and not opening.startswith(held))
            if not is_call:  # half of a header is no content
                held = held.removeprefix(opening) if held.startswith(opening) and not is_marked else ""
        if is_call and held and not self.calls:  # cut before the tool's name
            return ParsedDelta(calls=[ToolCallFragment(0, "", "")])
        return _without_symbols(ParsedDelta(content=held if self.stage in ("start", "content") else ""))

    def expected_texts(self) -> list[str]:
        """Outside free text, the rest of each fixed text that may be in progress."""
        options = list(self._frames)
        if self.stage == "start":
            options = [*self.start.thoughts, *self.start.frames]
            options += [] if self._layout.must_call else [self.start.opening]
        return [option.removeprefix(self.held) for option in options if option.startswith(self.held)]

    def closing_text(self) -> str | None:
        """The text that ends the reply, or `None` if a call has begun."""
        held = self.held
        for ending in (frame for frame, name in self._frames.items() if name is None):
            if ending.startswith(held):
                return ending.removeprefix(held)
            if held.startswith(ending) and held.removeprefix(ending).isspace():
                return ""
        return None

    def pending_markers(self) -> list[tuple[str, list[str]]]:
        """In free text, what would now complete a marker, each with the only texts that may follow it."""
        layout = self._layout
        if self.stage == "reasoning":
            following = layout.start(self.thought)
            if following.is_fixed:
                return [(rest, [following.opening]) for rest in _completions(self.thought.closing, self.held)]
            return []
        text = self.held if self.stage == "content" else self.held.lstrip()
        if self._unbegun and (marker := layout.call_marker):
            return [
                (marker.removeprefix(text), [frame.removeprefix(marker) for frame in layout.marked_frames])
            ]
        found = [(marker, rest) for marker in layout.markers for rest in _completions(marker, text)]
        if self.stage != "content" and text:
            found += [(one, one.removeprefix(text)) for one in layout.triggers if one.startswith(text)]
        return [(rest, layout.followers[trigger]) for trigger, rest in found]

    def _in_start(self, text: str, delta: ParsedDelta) -> str:
        text, self._held = self._held + text, ""
        if self._unbegun:
            return self._before_thought(text, self._unbegun)
        return self._in_fixed_start(text) if self.start.is_fixed else self._in_free_start(text)

    def _before_thought(self, text: str, opened: ReasoningTags) -> str:
        marker = str(self._layout.call_marker)
        if text.lstrip().startswith(marker):
            self._unbegun = None
            self._begin_frame(self._layout.marked_frames)
            return text.lstrip()
        if self._holds(text, [marker]):
            return ""
        self._begin_thought(opened)
        return text

    def _in_free_start(self, text: str) -> str:
        stripped, triggers = text.lstrip(), self._layout.triggers
        if self._has_thought:
            text = stripped
        for opening, tags in self.start.thoughts.items():
            if stripped.startswith(opening):
                self._begin_thought(tags)
                return stripped.removeprefix(opening)
        if stripped.startswith(triggers):
            self._begin_frame(self.start.frames)
            return stripped
        if self._holds(text, (*self.start.thoughts, *triggers)):
            return ""
        self._begin_content()
        return text

    def _in_fixed_start(self, text: str) -> str:
        """A constrained answer may begin as a thought or a call does, so only a whole opening counts."""
        start, is_strict = self.start, self._layout.strict
        for opening, tags in start.thoughts.items():
            if text == opening or (
                text.startswith(opening) and not (is_strict and text.startswith(start.opening))
            ):
                self._begin_thought(tags)
                return text.removeprefix(opening)
        is_answer = text.startswith(start.opening) and not self._layout.must_call
        if text in start.frames or (not is_answer and text.startswith(tuple(start.frames))):
            self._begin_frame(start.frames)
            return text
        may_go_on = any(one.startswith(text) for one in (*start.thoughts, *start.frames))
        if (may_go_on and (is_strict or not is_answer)) or (start.opening.startswith(text) and not is_answer):
            self._held = text
            return ""
        self._begin_content()
        return text.removeprefix(start.opening)

    def _holds(self, text: str, openings: Sequence[str]) -> bool:
        stripped = text.lstrip()
        is_blank_after_thought = self._has_thought and not stripped
        if is_blank_after_thought or (
            any(one.startswith(stripped) for one in openings) and (stripped or len(text) < MAX_LEADING_SPACE)
        ):
            self._held = text
            return True
        return False

    def _begin_thought(self, tags: ReasoningTags) -> None:
        self.stage, self.thought, self._unbegun, self._has_thought = "reasoning", tags, None, True
        self._until_end = StopFilter([tags.closing])
        if not tags.closing:
            self._end_thought()

    def _end_thought(self) -> None:
        self.stage, self.start = "start", self._layout.start(self.thought)

    def _begin_content(self) -> None:
        self.stage, self._until_end = "content", StopFilter(self._layout.markers)

    def _begin_frame(self, frames: Frames) -> None:
        self.stage, self._frames = "frame", frames

    def _in_reasoning(self, text: str, delta: ParsedDelta) -> str:
        delta.reasoning += self._until_end.feed(text)
        if not self._until_end.stopped:
            return ""
        self._end_thought()
        return self._until_end.rest

    def _in_content(self, text: str, delta: ParsedDelta) -> str:
        whole, content = self._until_end.held + text, self._until_end.feed(text)
        delta.content += content
        if not self._until_end.stopped:
            return ""
        self._begin_frame(self._layout.frames_after_text)
        return whole[len(content) :]

    def _in_frame(self, text: str, delta: ParsedDelta) -> str:
        held = self._held = self._held + text
        whole = [frame for frame, name in self._frames.items() if name is not None and held.startswith(frame)]
        if not whole or any(len(frame) > len(held) and frame.startswith(held) for frame in self._frames):
            return ""
        frame = max(whole, key=len)
        self.stage, self.tool, self._held = "arguments", str(self._frames[frame]), ""
        delta.calls.append(ToolCallFragment(self.calls, self.tool, ""))
        self.calls += 1
        if members := self._layout.syntax.members:
            self.reader = ArgumentReader(members, self._layout.outlines[self.tool])
        return held.removeprefix(frame)

    def _in_arguments(self, text: str, delta: ParsedDelta) -> str:
        if (reader := self.reader) is not None:
            before = reader.length
            arguments, end = reader.feed(text)
            delta.written += reader.written[before : reader.length]
            text = reader.written
        else:
            text = text if self.braces.depth else text.lstrip()
            self.braces, end = self.braces.scan(text)
            arguments = text[:end]
        if arguments:
            delta.calls.append(ToolCallFragment(self.calls - 1, None, arguments))
        if end is None:
            return ""
        self._begin_frame(self._layout.frames(self.calls))
        return text[end:]


def _completions(marker: str, text: str) -> list[str]:
    """Each text that would complete `marker` after `text`."""
    return [marker[length:] for length in range(len(marker)) if text.endswith(marker[:length])]


def _without_symbols(delta: ParsedDelta) -> ParsedDelta:
    """Drop special tokens that were not part of a marker."""
    delta.reasoning, delta.content = SYMBOL.sub("", delta.reasoning), SYMBOL.sub("", delta.content)
    return delta


class Detokenizer:
    """Turns tokens into deltas of whole characters, and cuts only the content, at a stop string or markup."""

    def __init__(self, layout: ReplyLayout, symbols: Mapping[int, str], stops: Sequence[str] = ()) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._symbols = symbols
        self._stops = StopFilter(stops)
        self._markup = StopFilter(layout.markup)
        self._filters = [self._markup] if layout.markup else []
        self._filters += [self._stops] if stops else []
        self._num_tokens = 0
        self.parser = ReplyParser(layout)
        self.reasoning_tokens = 0
        """The tags are counted too."""
        self.has_tool_calls = False
        self.stopped = False
        closings = [tags.closing for tags in (*layout.reasoning_tags, layout.opened) if tags]
        firsts = {text[:1] for text in (*stops, *layout.markup, *layout.markers, *closings)}
        self._find_watched = re.compile("|".join(map(re.escape, sorted(firsts - {""}))) or "(?!)").search
        self._plain_stage: Stage | None = None
        """Set while nothing is held back, so that text which begins no marker passes straight through."""

    @property
    def hit_markup(self) -> bool:
        return self._markup.stopped and not self._stops.stopped

    def feed(self, token: int, piece: bytes) -> ParsedDelta:
        self._num_tokens += 1
        if self._plain_stage is not None and piece:
            text = piece.decode(errors="replace")
            if "\ufffd" not in text and not self._find_watched(text):
                if self._plain_stage == "content":
                    return ParsedDelta("", text, [])
                self.reasoning_tokens = self._num_tokens
                return ParsedDelta(text, "", [])
        symbol = self._symbols.get(token, "")  # half a character must not linger into what a marker begins
        return self._parse(self._utf8.decode(piece, final=bool(symbol)) + symbol)

    def flush(self) -> ParsedDelta:
        """The text held back as a possible marker or stop string. An incomplete character is dropped."""
        return self._apply_stops(self.parser.finish(), content_ends=True)

    def _parse(self, text: str) -> ParsedDelta:
        parser = self.parser
        was_reasoning = parser.stage == "reasoning"
        delta = parser.feed(text)
        if was_reasoning or parser.stage == "reasoning":
            self.reasoning_tokens = self._num_tokens
        delta = self._apply_stops(delta, content_ends=bool(delta.calls))
        holds = parser.held or self._stops.held or self._markup.held or self._utf8.getstate()[0]
        is_plain = parser.stage in ("content", "reasoning") and not (holds or self.stopped)
        self._plain_stage = parser.stage if is_plain else None
        return delta

    def _apply_stops(self, delta: ParsedDelta, *, content_ends: bool) -> ParsedDelta:
        for cut in self._filters:
            delta.content = cut.feed(delta.content) + (cut.flush() if content_ends else "")
            self.stopped |= cut.stopped
        if self.stopped:
            delta.calls = []
        self.has_tool_calls |= bool(delta.calls)
        return delta
