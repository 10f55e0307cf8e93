"""Split a reply's text into reasoning, content and tool calls, however it is cut into pieces.

A reply is an optional thought, and then content, calls, or content and then calls. The steering reads a reply
with this class too, to know what may come next, so only well-formed calls ever arrive here.
"""

import functools
import itertools
import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from hfclient.structured.streaming.stops import StopFilter
from local_backend.text.calls import OWN_SYNTAX, CallSyntax, numbered
from local_backend.text.markup import SYMBOL
from local_backend.text.thoughts import Thought

Stage = Literal["start", "thinking", "gap", "content", "frame", "arguments"]
"""The frame is the fixed text round calls' arguments, names included."""

_MARKER = re.compile(rf"{SYMBOL.pattern}|<[^<>]{{1,60}}>|\[[A-Z_]+\]")
_LONGEST_BLANK = _LONGEST_MARKER = 64


@dataclass(frozen=True)
class Layout:
    """What a reply may hold. By default, only content."""

    strict: bool = False
    """The answer is constrained, so markers count only at its very start, and no space is dropped."""
    opened: Thought | None = None
    """The thought that the prompt has begun."""
    thoughts: tuple[Thought, ...] = ()
    """The ones that the reply may begin."""
    syntax: CallSyntax = OWN_SYNTAX
    tools: tuple[str, ...] = ()
    may_call: bool = False
    must_call: bool = False

    def frames(self, calls: int) -> dict[str, str | None]:
        """What may follow that many calls, each with the tool that it calls. A last space is left out."""
        syntax = self.syntax
        frames: dict[str, str | None] = {numbered(syntax.last, calls): None} if calls else {}
        leads = filter(None, [syntax.between]) if calls else [syntax.first, *self._bare]
        for lead, name in itertools.product(leads, self.tools if self.may_call else ()):
            frames[numbered(lead + name + syntax.middle.removesuffix(" "), calls)] = name
        return frames

    @property
    def _bare(self) -> list[str]:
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
        leads = self._bare if self.marker else [self.syntax.first]
        named = [numbered(lead + name + self.syntax.middle[0], 0) for lead in leads for name in self.tools]
        return (self.marker, *named) if self.marker else tuple(named)

    @functools.cached_property
    def sequels(self) -> dict[str, list[str]]:
        """What may follow each trigger."""
        frames = self.frames(0)
        return {one: [f.removeprefix(one) for f in frames if f.startswith(one)] for one in self.triggers}


class CallPart(NamedTuple):
    number: int
    name: str | None
    """Only in a call's first part."""
    arguments: str


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


class Nesting(NamedTuple):
    """How far into a JSON object a text has come."""

    depth: int = 0
    quoted: bool = False
    escaped: bool = False

    def scan(self, text: str) -> tuple[Self, int | None]:
        """The nesting after `text`, and where in it the object ends."""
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


class Splitter:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._thoughts = layout.thoughts
        self.stage: Stage = "start"
        self.held = ""
        """Text whose meaning depends on what follows."""
        self.thought: Thought | None = None
        self.tool = ""
        self.calls = 0
        self.nesting = Nesting()
        self._until = StopFilter(())
        self._recent = ""
        if layout.opened:
            self._think(layout.opened)

    @property
    def in_call(self) -> bool:
        return self.stage in ("frame", "arguments") or bool(SYMBOL.match(self.held))

    def feed(self, text: str) -> Parts:
        parts = Parts()
        while text:  # each stage takes what is its own, and returns the rest
            text = getattr(self, f"_in_{self.stage}")(text, parts)
        return _without_symbols(parts)

    def finish(self) -> Parts:
        """What was held for a marker that never came."""
        is_call = self.stage == "frame" or (self.stage == "start" and self._layout.must_call)
        if is_call and self.held and not self.calls:  # cut before the name, and still no content
            return Parts(calls=[CallPart(0, "", "")])
        if self.stage == "thinking":
            return _without_symbols(Parts(reasoning=self._until.flush()))
        return _without_symbols(Parts(content=self.held if self.stage == "start" else self._until.flush()))

    def fixed(self) -> list[str]:
        """The rest of each fixed text that may be under way, other than in free text."""
        if self.stage == "gap":
            assert self.thought is not None
            options = [self.thought.gap]
        elif self.stage == "start":
            options = [*(thought.opening for thought in self._thoughts), *self._layout.triggers]
        else:
            options = list(self._layout.frames(self.calls))
        return [option.removeprefix(self.held) for option in options if option.startswith(self.held)]

    def closing(self) -> str | None:
        """What would make the call just written the last, unless another has begun."""
        last = numbered(self._layout.syntax.last, self.calls)
        return last.removeprefix(self.held) if self.calls and last.startswith(self.held) else None

    def impending(self) -> list[tuple[str, list[str]]]:
        """In free text, what would now complete a marker, each with the texts that alone may follow it."""
        layout, marker = self._layout, self._layout.marker
        if self.stage == "thinking":
            assert self.thought is not None
            rests = _rests(self.thought.closing, self._recent) if layout.strict else []
            return [(rest, [self.thought.gap]) for rest in rests]
        text = self._recent if self.stage == "content" else self.held.lstrip()
        found = [(marker, rest) for rest in _rests(marker, text)] if marker else []
        if self.stage != "content" and text:
            found += [(one, one.removeprefix(text)) for one in layout.triggers if one.startswith(text)]
        return [(rest, layout.sequels[trigger]) for trigger, rest in found]

    def _think(self, thought: Thought) -> None:
        self.thought, self._thoughts = thought, ()
        self.stage, self._until = "thinking", StopFilter([thought.closing])

    def _in_start(self, text: str, parts: Parts) -> str:
        layout, text, self.held = self._layout, self.held + text, ""
        opening = text if layout.strict else text.lstrip()

        def begins(marker: str) -> bool:
            return opening == marker if layout.strict else opening.startswith(marker)

        if thought := next((one for one in self._thoughts if begins(one.opening)), None):
            self._think(thought)
            return opening.removeprefix(thought.opening)
        if any(map(begins, layout.triggers)):
            self.stage = "frame"
            return opening
        markers = [*(one.opening for one in self._thoughts), *layout.triggers]
        if any(marker.startswith(opening) for marker in markers) and (opening or len(text) < _LONGEST_BLANK):
            self.held = text
            return ""
        self.stage, self._until = "content", StopFilter([layout.marker] if layout.marker else ())
        return text

    def _in_thinking(self, text: str, parts: Parts) -> str:
        parts.reasoning += self._read_until(text)
        if self._until.stopped:
            self.stage, self._recent = "gap", ""
            return self._in_gap(self._until.rest, parts)
        return ""

    def _in_gap(self, text: str, parts: Parts) -> str:
        if self._layout.strict:
            assert self.thought is not None
            gap, self.held = self.thought.gap, self.held + text
            text, over = self.held[len(gap) :], len(self.held) >= len(gap)
        else:
            text, over = text.lstrip(), False
        if text or over:
            self.stage, self.held = "start", ""
        return text

    def _in_content(self, text: str, parts: Parts) -> str:
        if self._layout.marker is None:
            parts.content += text
            return ""
        parts.content += self._read_until(text)
        if not self._until.stopped:
            return ""
        self.stage = "frame"
        return self._layout.marker + self._until.rest

    def _in_frame(self, text: str, parts: Parts) -> str:
        self.held += text
        for frame, name in self._layout.frames(self.calls).items():
            if name is not None and self.held.startswith(frame):
                parts.calls.append(CallPart(self.calls, name, ""))
                text, self.held = self.held.removeprefix(frame), ""
                self.stage, self.tool, self.calls = "arguments", name, self.calls + 1
                return text
        return ""

    def _in_arguments(self, text: str, parts: Parts) -> str:
        text = text if self.nesting.depth else text.lstrip()
        self.nesting, end = self.nesting.scan(text)
        if text:
            parts.calls.append(CallPart(self.calls - 1, None, text[:end]))
        if end is None:
            return ""
        self.stage = "frame"
        return text[end:]

    def _read_until(self, text: str) -> str:
        self._recent = (self._recent + text)[-_LONGEST_MARKER:]
        return self._until.feed(text)


def _rests(marker: str, text: str) -> list[str]:
    """Each text that would complete `marker` after `text`."""
    return [marker[length:] for length in range(len(marker)) if text.endswith(marker[:length])]


def _without_symbols(parts: Parts) -> Parts:
    """A special token that turned out to mark nothing has no text."""
    parts.reasoning, parts.content = SYMBOL.sub("", parts.reasoning), SYMBOL.sub("", parts.content)
    return parts
