"""The local engine's parser of reasoning, content and tool calls."""

import json

from hypothesis import assume, given
from hypothesis import strategies as st

from hfclient.structured.streaming.reasoning import THINK_TAGS
from local_backend.chat.parser import ReplyLayout, ReplyParser
from local_backend.chat.tools import DEFAULT_SYNTAX, ToolCallSyntax
from tests.fuzz.mutations import JSON, pieces_of, texts_of

SYNTAXES = [
    DEFAULT_SYNTAX,
    ToolCallSyntax(
        '<tool_call>\n{"name": "',
        '", "arguments": ',
        '}\n</tool_call>\n<tool_call>\n{"name": "',
        "}\n</tool_call>",
    ),
    ToolCallSyntax('{"name": "', '", "parameters": ', "", "}"),
    ToolCallSyntax("[TOOL_CALLS]", "[CALL_ID]\0[ARGS]", "[TOOL_CALLS]", ""),
]
TOOLS = ("f", "f2", "g")
LAYOUTS = st.builds(
    ReplyLayout,
    opened=st.sampled_from([None, THINK_TAGS]),
    reasoning_tags=st.just((THINK_TAGS,)),
    syntax=st.sampled_from(SYNTAXES),
    tools=st.just(TOOLS),
    may_call=st.just(True),
)
CALLS = st.lists(
    st.tuples(st.sampled_from(TOOLS), st.dictionaries(st.text('{}"\\a'), JSON, max_size=2).map(json.dumps)),
    min_size=1,
    max_size=3,
)


def parse(layout, pieces):
    parser = ReplyParser(layout)
    deltas, calls = [*map(parser.feed, pieces), parser.finish()], {}
    for number, name, arguments in (fragment for delta in deltas for fragment in delta.calls):
        name, earlier = calls.get(number, (name, ""))
        calls[number] = name, earlier + arguments
    reasoning, content = (
        "".join(getattr(delta, part) for delta in deltas) for part in ("reasoning", "content")
    )
    return reasoning, content, list(calls.values())


@given(LAYOUTS, CALLS, st.booleans(), st.data())
def test_calls_are_read_as_they_were_written(layout, calls, thinks, data):
    calls = calls if layout.syntax.between else calls[:1]
    thought = "a" if thinks or layout.opened else ""
    start = f"{'' if layout.opened else '<think>'}a</think>\n\n" if thought else ""
    pieces = data.draw(pieces_of(start + layout.syntax.write(calls)))
    assert parse(layout, pieces) == (thought, "", calls)


@given(LAYOUTS, st.data())
def test_any_text_is_read_alike_however_it_is_cut(layout, data):
    frames = [*layout.frames(0), *layout.frames(1), *layout.triggers, *layout.syntax]
    text = data.draw(texts_of(*frames, "<think>", "</think>", "<", "[", "{", "}", '"', "\\", " ", "\n", "a"))
    whole = parse(layout, [text])
    assume(all(arguments[:1] in "{" for _, arguments in whole[2]))  # the mask allows no other start
    assert parse(layout, data.draw(pieces_of(text))) == whole
