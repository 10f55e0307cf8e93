"""Parse a reply into reasoning, content and tool calls, however it is cut into tokens.

A reply is optional reasoning, and then content, calls, or content and then calls. `ChatConstraint` runs the
same parser to know what may come next, so only well-formed calls ever arrive here.
"""

import codecs
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from hfclient.structured.streaming.reasoning import MAX_LEADING_SPACE, ReasoningParser, ReasoningTags
from hfclient.structured.streaming.stops import StopFilter
from local_backend.chat.tools import DEFAULT_SYNTAX, ToolCallSyntax, with_call_id
from local_backend.tokenizer.markers import SYMBOL

Stage = Literal["start", "reasoning", "separator", "content", "frame", "arguments"]
"""The frame is the fixed text round calls' arguments, names included."""

_MARKER = re.compile(rf"{SYMBOL.pattern}|<[^<>]{{1,60}}>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class ReplyLayout:
    """What a reply may hold. By default, only content."""

    strict: bool = False
    """The answer is constrained, so markers count only at its very start, and no space is dropped."""
    opened: ReasoningTags | None = None
    """The reasoning block that the prompt has opened."""
    reasoning_tags: tuple[ReasoningTags, ...] = ()
    """The reasoning blocks that the reply may open."""
    syntax: ToolCallSyntax = DEFAULT_SYNTAX
    tools: tuple[str, ...] = ()
    may_call: bool = False
    must_call: bool = False
    markup: tuple[str, ...] = ()
    """Tags of the prompt that the content must not hold."""

    def frames(self, calls: int) -> dict[str, str | None]:
        """The frames that may follow `calls` calls, less a trailing space, and the tool that each names."""
        syntax = self.syntax
        frames: dict[str, str | None] = {with_call_id(syntax.last, calls): None} if calls else {}
        leads = filter(None, [syntax.between]) if calls else [syntax.first, *self._unmarked_starts]
        for lead, name in itertools.product(leads, self.tools if self.may_call else ()):
            frames[with_call_id(lead + name + syntax.middle.removesuffix(" "), calls)] = name
        return frames

    @property
    def _unmarked_starts(self) -> list[str]:
        """Small models often leave the marker out, and begin with the call's JSON."""
        if self.marker is None or "{" not in self.syntax.first:
            return []
        unmarked = self.syntax.first.removeprefix(self.marker).lstrip()
        return list(dict.fromkeys([unmarked, unmarked[unmarked.find("{") :]]))

    @functools.cached_property
    def marker(self) -> str | None:
        """What begins a call anywhere in free text, if the syntax has such a thing."""
        found = _MARKER.match(self.syntax.first)
        return found[0] if found and self.tools and not self.strict else None

    @functools.cached_property
    def triggers(self) -> tuple[str, ...]:
        """What begins a call at the start of an answer. Without a marker it takes a tool's name."""
        if self.strict:
            return tuple(self.frames(0))
        leads = self._unmarked_starts if self.marker else [self.syntax.first]
        named = [
            with_call_id(lead + name + self.syntax.middle[0], 0) for lead in leads for name in self.tools
        ]
        return (self.marker, *named) if self.marker else tuple(named)

    @functools.cached_property
    def followers(self) -> dict[str, list[str]]:
        """What may follow each trigger."""
        frames = self.frames(0)
        return {one: [f.removeprefix(one) for f in frames if f.startswith(one)] for one in self.triggers}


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


class BraceScanner(NamedTuple):
    """The state of an incremental scan for the brace that closes a JSON object."""

    depth: int = 0
    quoted: bool = False
    escaped: bool = False

    def scan(self, text: str) -> tuple[Self, int | None]:
        """The state after `text`, and where in it the object ends."""
        depth, quoted, escaped = self
        for at, character in enumerate(text):
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            elif character == '"':
                quoted = True
            elif character in "{}":
                depth += 1 if character == "{" else -1
                if not depth:
                    return type(self)(), at + 1
        return type(self)(depth, quoted, escaped), None


class ReplyParser:
    """A state machine over a reply's text. What follows the reasoning goes to the `_in_*` methods."""

    def __init__(self, layout: ReplyLayout) -> None:
        self._layout = layout
        self.reasoning = ReasoningParser(layout.reasoning_tags, opened=layout.opened, exact=layout.strict)
        self._stage: Stage = "start"
        self._held = ""
        self._until_marker = StopFilter([layout.marker] if layout.marker else ())
        self.tool = ""
        self.calls = 0
        self.braces = BraceScanner()

    @property
    def stage(self) -> Stage:
        return self._stage if self.reasoning.stage == "answer" else self.reasoning.stage

    @property
    def held(self) -> str:
        """Text whose meaning depends on what follows."""
        return self.reasoning.held or self._held or self._until_marker.held

    @property
    def in_call(self) -> bool:
        """Whether a call has begun. Its frame is matched exactly, spaces included."""
        return self._stage in ("frame", "arguments") or bool(SYMBOL.match(self.held))

    def feed(self, text: str) -> ParsedDelta:
        delta = ParsedDelta()
        delta.reasoning, text = self.reasoning.feed(text, last=False)
        while text:  # each stage consumes its own text, and returns the rest
            text = getattr(self, f"_in_{self._stage}")(text, delta)
        return _without_symbols(delta)

    def finish(self) -> ParsedDelta:
        """Flush the text that was held back as the possible start of a marker."""
        is_call = self.stage == "frame" or (self.stage == "start" and self._layout.must_call)
        if is_call and self.held and not self.calls:  # cut before the tool's name
            return ParsedDelta(calls=[ToolCallFragment(0, "", "")])
        content = self.held if self.stage in ("start", "content") else ""
        return _without_symbols(ParsedDelta(self.reasoning.feed("", last=True)[0], content))

    def expected_texts(self) -> list[str]:
        """Outside free text, the rest of each fixed text that may be in progress."""
        options = self.reasoning.expected
        if self.stage == "start":
            options += self._layout.triggers
        elif self.stage == "frame":
            options += self._layout.frames(self.calls)
        return [option.removeprefix(self.held) for option in options if option.startswith(self.held)]

    def closing_text(self) -> str | None:
        """The text that ends the list of calls, or `None` if another call has begun."""
        last = with_call_id(self._layout.syntax.last, self.calls)
        return last.removeprefix(self.held) if self.calls and last.startswith(self.held) else None

    def pending_markers(self) -> list[tuple[str, list[str]]]:
        """In free text, what would now complete a marker, each with the only texts that may follow it."""
        layout, marker, tags = self._layout, self._layout.marker, self.reasoning.tags
        if self.stage == "reasoning":
            rests = _completions(tags.closing, self.held) if layout.strict else []
            return [(rest, [tags.separator]) for rest in rests]
        text = self.held if self.stage == "content" else self.held.lstrip()
        found = [(marker, rest) for rest in _completions(marker, text)] if marker else []
        if self.stage != "content" and text:
            found += [(one, one.removeprefix(text)) for one in layout.triggers if one.startswith(text)]
        return [(rest, layout.followers[trigger]) for trigger, rest in found]

    def _in_start(self, text: str, delta: ParsedDelta) -> str:
        layout, text, self._held = self._layout, self._held + text, ""
        start = text if layout.strict else text.lstrip()
        if start in layout.triggers or (start.startswith(layout.triggers) and not layout.strict):
            self._stage = "frame"
            return start
        if any(one.startswith(start) for one in layout.triggers) and (start or len(text) < MAX_LEADING_SPACE):
            self._held = text
            return ""
        self._stage = "content"
        return text

    def _in_content(self, text: str, delta: ParsedDelta) -> str:
        if self._layout.marker is None:
            delta.content += text
            return ""
        delta.content += self._until_marker.feed(text)
        if not self._until_marker.stopped:
            return ""
        self._stage = "frame"
        return self._layout.marker + self._until_marker.rest

    def _in_frame(self, text: str, delta: ParsedDelta) -> str:
        self._held += text
        for frame, name in self._layout.frames(self.calls).items():
            if name is not None and self._held.startswith(frame):
                delta.calls.append(ToolCallFragment(self.calls, name, ""))
                text, self._held = self._held.removeprefix(frame), ""
                self._stage, self.tool, self.calls = "arguments", name, self.calls + 1
                return text
        return ""

    def _in_arguments(self, text: str, delta: ParsedDelta) -> str:
        text = text if self.braces.depth else text.lstrip()
        self.braces, end = self.braces.scan(text)
        if text:
            delta.calls.append(ToolCallFragment(self.calls - 1, None, text[:end]))
        if end is None:
            return ""
        self._stage = "frame"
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
        self._markup = StopFilter(layout.markup) if layout.markup else None
        self._num_tokens = 0
        self.parser = ReplyParser(layout)
        self.reasoning_tokens = 0
        """The tags are counted too."""
        self.has_tool_calls = False

    @property
    def stopped(self) -> bool:
        return self._stops.stopped or self.hit_markup

    @property
    def hit_markup(self) -> bool:
        return self._markup is not None and self._markup.stopped and not self._stops.stopped

    def feed(self, token: int, piece: bytes) -> ParsedDelta:
        was_reasoning = self.parser.stage == "reasoning"
        delta = self.parser.feed(self._utf8.decode(piece) + self._symbols.get(token, ""))
        self._num_tokens += 1
        if was_reasoning or self.parser.stage == "reasoning":
            self.reasoning_tokens = self._num_tokens
        return self._apply_stops(delta, content_ends=bool(delta.calls))

    def flush(self) -> ParsedDelta:
        """The text held back as a possible marker or stop string. An incomplete character is dropped."""
        return self._apply_stops(self.parser.finish(), content_ends=True)

    def _apply_stops(self, delta: ParsedDelta, *, content_ends: bool) -> ParsedDelta:
        for cut in filter(None, (self._markup, self._stops)):
            delta.content = cut.feed(delta.content) + (cut.flush() if content_ends else "")
        if self.stopped:
            delta.calls = []
        self.has_tool_calls |= bool(delta.calls)
        return delta
