"""What one reply may hold, as the fixed texts that may come at each place in it."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hfclient.structured.grammar.outline import SchemaOutline
from hfclient.structured.streaming.reasoning import ReasoningTags
from local_backend.chat.formats import CALL_NAME, DEFAULT_SYNTAX, PLACEHOLDER, AnswerWrapper, ToolCallSyntax
from local_backend.tokenizer.markers import SYMBOL

Frames = dict[str, str | None]
"""Fixed texts, each with the tool whose arguments follow it, or with `None` if it ends the reply."""

_NAMING_TAG = re.compile(r"<\w[^<>]{5,60}$")
_MARKER = re.compile(rf"{SYMBOL.pattern}|<[^<>]{{1,60}}>|{_NAMING_TAG.pattern}|\[[A-Z_]+\]")


@dataclass(frozen=True)
class ReplyStart:
    """What may come at the start of a reply, or after a thought."""

    thoughts: Mapping[str, ReasoningTags]
    """By each text that opens one."""
    opening: str
    """What precedes the answer."""
    frames: Frames
    is_fixed: bool
    """One of these must come, exactly. Otherwise white space is skipped, and other text is content."""


@dataclass(frozen=True)
class ReplyLayout:
    """What a reply may hold. By default, only content."""

    strict: bool = False
    """The answer is constrained, so markers count only at its very start, and no space is dropped."""
    opened: ReasoningTags | None = None
    """The reasoning block that the prompt has opened."""
    reasoning_tags: tuple[ReasoningTags, ...] = ()
    """The reasoning blocks that the reply may open."""
    wrapper: AnswerWrapper = field(default_factory=AnswerWrapper)
    syntax: ToolCallSyntax = DEFAULT_SYNTAX
    tools: tuple[str, ...] = ()
    outlines: Mapping[str, SchemaOutline] = field(default_factory=dict, compare=False)
    """Of each tool's arguments, where the syntax does not show a value's type."""
    may_call: bool = False
    must_call: bool = False
    markup: tuple[str, ...] = ()
    """Tags of the prompt that the content must not hold."""

    @property
    def needs_guiding(self) -> bool:
        """Whether the reply has parts besides its answer that a mask must keep well-formed."""
        thoughts = [*self.reasoning_tags, *filter(None, [self.opened])]
        has_headers = any(self.wrapper) or any(tags.separator.strip() for tags in thoughts)
        return bool(self.tools or has_headers or (self.strict and thoughts))

    def start(self, after: ReasoningTags | None = None) -> ReplyStart:
        if after not in self._starts:
            self._starts[after] = self._new_start(after)
        return self._starts[after]

    def frames(self, calls: int) -> Frames:
        """Those that may follow `calls` calls, less a trailing space."""
        if not calls:
            return self.start().frames
        leads = filter(None, [self.syntax.between])
        return {self.syntax.fill(self.syntax.last, calls): None} | self._frames(
            leads, self.syntax.middle, calls
        )

    @functools.cached_property
    def frames_after_text(self) -> Frames:
        """Those that may begin with one of `markers`, or with one of `triggers`."""
        syntax, closing = self.syntax, self._closing
        frames: Frames = {closing: None} if closing else {}
        return frames if self.strict else frames | self._frames(self._free_leads, syntax.middle)

    @functools.cached_property
    def markers(self) -> tuple[str, ...]:
        """What ends the content, wherever it comes."""
        closing = _MARKER.match(self._closing)
        if self.strict:
            return (closing[0],) if closing and SYMBOL.fullmatch(closing[0]) else ()
        markers = [closing[0]] if closing else []
        for lead in self._leads_after_text if self.tools else ():
            if marker := _MARKER.match(PLACEHOLDER.split(lead)[0]):
                markers.append(marker[0])
            elif lead == self.syntax.after_text.lstrip() and not lead.startswith(("{", "[")):
                markers += self._named(lead)
        return tuple(dict.fromkeys(markers))

    @functools.cached_property
    def triggers(self) -> tuple[str, ...]:
        """What begins a call at the start of free text. Without a marker it takes a tool's name."""
        unmarked = [lead for lead in self._free_leads if not _MARKER.match(lead)]
        return (*self.markers, *(text for lead in unmarked for text in self._named(lead)))

    @functools.cached_property
    def followers(self) -> dict[str, list[str]]:
        """What may follow each trigger."""
        return {
            one: [
                f.removeprefix(one) for f in self.frames_after_text if f.startswith(one) or one.startswith(f)
            ]
            for one in self.triggers
        }

    @functools.cached_property
    def call_marker(self) -> str | None:
        """What begins a call in place of the thought that the prompt has opened, which a model may skip."""
        found = _MARKER.match(self.syntax.first.lstrip())
        is_usable = found and self.may_call and self.opened and not self.opened.closing.startswith(found[0])
        return found[0] if found and is_usable else None

    def calls_ending(self, thought: str) -> tuple[str, str] | None:
        """If a thought ends in calls: their marker, and their text from that marker on."""
        syntax, marker = self.syntax, _MARKER.match(self.syntax.first.lstrip())
        ending = (syntax.members.closing if syntax.members else "") + syntax.last
        last = PLACEHOLDER.split(ending.rstrip())[-1].rpartition("\n")[2]
        if not (marker and self.may_call and thought.rstrip().endswith(last)):
            return None
        start = thought.rfind(marker[0])
        while start > 0 and marker[0] in syntax.between and thought[:start].rstrip().endswith(last):
            if (earlier := thought.rfind(marker[0], 0, start)) < 0:
                break
            start = earlier
        return (marker[0], thought[start:].rstrip()) if start >= 0 else None

    @functools.cached_property
    def marked_frames(self) -> Frames:
        return self._frames([self.syntax.first.lstrip()], self.syntax.middle)

    @functools.cached_property
    def _starts(self) -> dict[ReasoningTags | None, ReplyStart]:
        return {}

    def _new_start(self, after: ReasoningTags | None) -> ReplyStart:
        syntax, separator = self.syntax, after.separator if after else ""
        opening = separator + self.wrapper.opening
        possible = self.reasoning_tags
        if after is not None:  # only a model with channels goes on from one to another
            possible = (
                possible[possible.index(after) + 1 :] if after in possible and separator.strip() else ()
            )
            possible = tuple(tags for tags in possible if tags.separator == separator)
        if not (self.strict or opening.strip()):
            return ReplyStart(
                {tags.opening.lstrip(): tags for tags in possible}, "", self.frames_after_text, False
            )
        thoughts = {separator + text: tags for tags in possible for text in _spacings(tags.opening)}
        leads = _spacings(syntax.first)
        if after is not None:
            leads = [separator + leads[-1], *filter(None, [syntax.after_thought])]
        frames = self._frames(leads, syntax.middle)
        for first, middle in syntax.variants:
            frames |= self._frames([separator + first], middle)
        return ReplyStart(thoughts, opening, frames, True)

    def _frames(self, leads: Iterable[str], middle: str, calls: int = 0) -> Frames:
        middle = middle if self.syntax.members else middle.removesuffix(" ")
        names = self.tools if self.may_call else ()
        return {
            self.syntax.fill(lead + CALL_NAME + middle, calls, name): name for lead in leads for name in names
        }

    @property
    def _closing(self) -> str:
        return self.wrapper.closing.lstrip() or ("" if self.strict else self.wrapper.stop)

    @property
    def _leads_after_text(self) -> list[str]:
        syntax, first = self.syntax, self.syntax.first.lstrip()
        leads = [syntax.after_text.lstrip()] if syntax.after_text.strip() else []
        if self.wrapper.opening:
            return leads
        # Models leave out the marker before a tag that holds the tool's name, such as `<function=`.
        if (marker := _MARKER.match(first)) and _NAMING_TAG.fullmatch(
            inner := first[marker.end() :].lstrip()
        ):
            leads.append(inner)
        return list(dict.fromkeys([first, *leads]))

    @property
    def _free_leads(self) -> list[str]:
        """Small models often leave the marker out, and begin with the call's JSON."""
        leads, first = self._leads_after_text, self.syntax.first.lstrip()
        if (marker := _MARKER.match(first)) and "{" in first and not any(self.wrapper):
            unmarked = first.removeprefix(marker[0]).lstrip()
            leads += [unmarked, unmarked[unmarked.find("{") :]]
        return list(dict.fromkeys(leads))

    def _named(self, lead: str) -> list[str]:
        syntax = self.syntax
        following = syntax.middle or (syntax.members.opening if syntax.members else "")
        return [syntax.fill(lead + CALL_NAME + following[0], 0, name) for name in self.tools]


def _spacings(text: str) -> list[str]:
    """A model may leave out the white space that its template puts before a marker."""
    stripped = text.lstrip()
    is_marked = stripped.startswith(("{", "[")) or _MARKER.match(stripped)
    return [text, stripped] if stripped != text and is_marked else [text]
