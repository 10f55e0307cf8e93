"""Learn a model's thoughts and the text round its answers, and put its whole format together."""

import re
from dataclasses import replace

from hfclient.structured.streaming.reasoning import ReasoningTags
from local_backend.chat.formats import CALL_NAME, AnswerWrapper, ReplyFormat, ToolCallSyntax
from local_backend.chat.learning import known
from local_backend.chat.learning.calls import CallLearner, with_placeholders
from local_backend.chat.learning.probe import (
    ANSWER,
    NAMES,
    THINKING_OFF,
    THINKING_ON,
    THOUGHT,
    TemplateProbe,
    reply,
)
from local_backend.chat.template import ChatMessage, ChatTemplate


def learn_format(template: ChatTemplate) -> ReplyFormat:
    return _FormatLearner(TemplateProbe(template)).learn() if template.exists else ReplyFormat()


class _FormatLearner:
    """Works out where a reply begins, and reads each kind of turn from there."""

    def __init__(self, probe: TemplateProbe) -> None:
        self._probe = probe
        self._prompt = probe.prompt()
        before, shown, self._after_answer = probe.turn(reply(content=ANSWER)).partition(ANSWER)
        self._before_answer = before if shown else self._prompt
        switched = (probe.prompt(THINKING_ON), probe.prompt(THINKING_OFF))
        prompts = [
            one for one in switched if probe.shared_start(one, self._prompt)
        ]  # or it changes the question
        self._header = probe.shared_start(self._prompt, self._before_answer, *prompts)
        """What precedes every reply. A prompt may go on to open a thought, or to close one."""
        self._thoughts = known.thoughts_named_by(probe.template)

    def learn(self) -> ReplyFormat:
        self._learn_thought()
        if self._without_thought(self._prompt.removeprefix(self._header)).strip():
            self._header = self._before_answer  # the prompt ends in instructions that a history lacks
        syntax = CallLearner(self._probe, self._call_text).learn()
        wrapper = self._wrapper(syntax)
        thoughts = [self._before_wrapper(tags, wrapper) for tags in self._thoughts]
        if syntax is not None:
            syntax, preambles = self._with_leads(syntax, wrapper, thoughts)
            thoughts += preambles
        shows_tools = NAMES[1] in self._probe.tool_prompt
        learnt = ReplyFormat(tuple(thoughts), wrapper, syntax, shows_tools)
        return known.completed(learnt, self._probe)

    def _learn_thought(self) -> None:
        """Some templates show a thought only with thinking on, and some only before a call."""
        probe = self._probe
        text = probe.turn(reply(content=ANSWER, thinks=True), THINKING_ON)
        before, shown, after = text.partition(THOUGHT)
        if precedes_answer := ANSWER in after:
            after = after.partition(ANSWER)[0]
        else:
            before, shown, after = probe.turn(reply({}, thinks=True), THINKING_ON).partition(THOUGHT)
        closing = probe.tag.search(after)
        if not shown or closing is None or after[: closing.start()].strip():
            return
        opening, separator = self._opening(before, closing[0]), after[closing.end() :]
        if not opening.strip() or closing[0] in probe.template.end_names:
            return
        if not precedes_answer:
            separator = separator[: len(separator) - len(separator.lstrip())]
        learnt = [ReasoningTags(opening, closing[0], separator)]
        if self._before_answer == self._prompt + closing[0] and opening not in self._prompt:
            learnt.append(ReasoningTags(closing[0], "", ""))  # the closing tag alone says that there is none
        self._thoughts = learnt + [tags for tags in self._thoughts if tags.closing != closing[0]]

    def _opening(self, before: str, closing: str) -> str:
        """`before` is all that precedes a thought."""
        probe = self._probe
        start = self._before_answer
        if not before.startswith(start):
            start = probe.shared_start(before, self._header)
        opening = before.removeprefix(start)
        if not opening.strip():  # a history leaves it out, or else every prompt has it
            named = [tags.opening for tags in self._thoughts if tags.closing == closing]
            last = probe.tag.findall(before)[-1:] if closing in self._before_answer else []
            opening = [*named, *last, self._prompt.removeprefix(before)][0]
        tags = probe.tag.findall(opening)
        return opening.rstrip() if tags and opening.rstrip().endswith(tags[-1]) else opening

    def _without_thought(self, text: str) -> str:
        """The start of a reply, without the empty or open thought that the template may add."""
        for opening, closing, separator in self._thoughts:
            begin = re.escape(opening.strip())
            if closing and (found := re.match(rf"\s*({begin})?\s*{re.escape(closing)}", text)):
                return text[found.end() :].removeprefix(separator)
            if text.strip() == opening.strip():
                return ""
        return text

    def _call_text(self, turn: ChatMessage, earlier: list[ChatMessage]) -> str:
        """What the model would generate for this turn, or nothing if that is not clear."""
        text = self._probe.turn(turn, earlier=earlier)
        bare = self._header.rstrip()
        headers = [self._header, *(bare.removesuffix(tags.opening) for tags in self._thoughts), bare]
        if (header := next((one for one in headers if text.startswith(one)), None)) is None:
            return ""
        answer, has_end = self._probe.until_end(self._after_answer)
        if has_end and (trailer := self._probe.tag.split(self._after_answer[len(answer) :], 1)[1]).strip():
            text = text.removesuffix(trailer)  # some templates end every chat with instructions
        text, has_end = self._probe.until_end(self._without_thought(text.removeprefix(header)))
        return (
            text if has_end else text.removesuffix(self._probe.shared_end(text, self._after_answer)).rstrip()
        )

    def _wrapper(self, syntax: ToolCallSyntax | None) -> AnswerWrapper:
        probe = self._probe
        opening = self._without_thought(self._before_answer.removeprefix(self._header))
        others = [tags.opening for tags in self._thoughts[:1]] + ([syntax.first] if syntax else [])
        # Where nothing else can stand in its place, it is only a header that the prompt lacks.
        if not opening.strip() or all(one.startswith(opening) for one in others):
            opening = ""
        has_separator = any(tags.separator.strip() for tags in self._thoughts)
        closing, has_end = probe.until_end(self._after_answer)
        if (tag := probe.tag.match(closing.lstrip())) and syntax and syntax.first.startswith(tag[0]):
            return AnswerWrapper(opening, closing.rstrip())  # or an answer's end would be taken for a call
        if not has_end:
            closing = closing.removesuffix(probe.shared_end(closing, probe.turn(reply({})))).rstrip()
        if opening and not closing:
            return AnswerWrapper(opening, stop=self._earlier_answers_end())
        return AnswerWrapper(opening, closing if tag and (opening or has_separator) else "")

    def _earlier_answers_end(self) -> str:
        """The tag after an answer that is not the last turn, unless it is an end token."""
        probe = self._probe
        tag = probe.tag.match(probe.earlier_turn(reply(content=ANSWER)).partition(ANSWER)[2])
        return tag[0] if tag and tag[0] not in probe.template.end_names else ""

    @staticmethod
    def _before_wrapper(tags: ReasoningTags, wrapper: AnswerWrapper) -> ReasoningTags:
        return tags._replace(separator=tags.separator.removesuffix(wrapper.opening))

    def _with_leads(
        self, syntax: ToolCallSyntax, wrapper: AnswerWrapper, thoughts: list[ReasoningTags]
    ) -> tuple[ToolCallSyntax, list[ReasoningTags]]:
        """Adds how calls begin after a thought and after text. Such text may have a channel of its own."""
        probe, preambles = self._probe, []

        def lead(text: str, after: str) -> str:
            found = with_placeholders(text.partition(after)[2], syntax).partition(CALL_NAME)
            return found[0] if found[1] else ""

        if thoughts:
            thought = probe.turn(reply({}, thinks=True), THINKING_ON).partition(THOUGHT)[2]
            syntax = replace(syntax, after_thought=lead(thought, thoughts[0].closing))
        text = probe.turn(reply({}, content=ANSWER))
        opening = self._without_thought(text.partition(ANSWER)[0].removeprefix(self._header))
        after_text = lead(text, ANSWER)
        if not wrapper.opening or opening == wrapper.opening:
            syntax = replace(syntax, after_text="" if probe.until_end(after_text)[1] else after_text)
        elif thoughts and after_text == thoughts[0].closing + syntax.after_thought and opening.strip():
            preambles.append(thoughts[0]._replace(opening=opening))
        return syntax, preambles
