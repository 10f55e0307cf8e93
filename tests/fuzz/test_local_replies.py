"""The local engine's parser of reasoning, content and tool calls."""

import json

from hypothesis import assume, given
from hypothesis import strategies as st

from hfclient.structured.grammar.outline import outline_of
from hfclient.structured.streaming.reasoning import THINK_TAGS
from local_backend.chat.formats import DEFAULT_SYNTAX, ToolCallSyntax
from local_backend.chat.layout import ReplyLayout
from local_backend.chat.parser import Detokenizer, ReplyParser
from tests.fuzz.mutations import JSON, pieces_of, texts_of
from tests.support.replies import scripted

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
    frames = [*layout.frames(0), *layout.frames(1), *layout.triggers, layout.syntax.first, layout.syntax.last]
    text = data.draw(texts_of(*frames, "<think>", "</think>", "<", "[", "{", "}", '"', "\\", " ", "\n", "a"))
    whole = parse(layout, [text])
    assume(all(arguments[:1] in "{" for _, arguments in whole[2]))  # the mask allows no other start
    assert parse(layout, data.draw(pieces_of(text))) == whole


TEXT = st.text("aN1 \n\"'\\<>/[]{},:)=高", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@given(
    st.sampled_from(["xml", "pairs", "typed", "python", "delimited"]),
    st.lists(st.dictionaries(st.sampled_from(["a", "ab", "c"]), VALUES), min_size=1, max_size=3),
    st.data(),
)
def test_arguments_that_are_not_json_are_read_as_they_were_written(family, arguments, data):
    syntax, calls = scripted(family, "plain").prompts.format.syntax, list(zip(TOOLS, arguments, strict=False))
    outlines = {}
    for name, values in calls:
        properties = {key: {"type": TYPES.get(type(value), "null")} for key, value in values.items()}
        outlines[name] = outline_of(json.dumps({"type": "object", "properties": properties}))
    layout = ReplyLayout(syntax=syntax, tools=tuple(outlines), outlines=outlines, may_call=True)
    text = syntax.write([(name, json.dumps(values)) for name, values in calls])
    reasoning, content, read = parse(layout, data.draw(pieces_of(text)))
    assert (reasoning, content, [(name, json.loads(values)) for name, values in read]) == ("", "", calls)


@given(LAYOUTS, st.lists(st.sampled_from(["a<", "b", " a"]), max_size=2), st.data())
def test_the_short_way_for_plain_text_changes_nothing(layout, stops, data):
    text = data.draw(texts_of("<think>", "</think>", layout.syntax.first, "<", "高", "\ufffd", " ", "a", "b"))
    pieces = [piece.encode("latin-1") for piece in data.draw(pieces_of(text.encode().decode("latin-1")))]
    fast, plain = Detokenizer(layout, {}, stops), Detokenizer(layout, {}, stops)
    for piece in pieces:
        plain._plain_stage = None
        assert fast.feed(0, piece) == plain.feed(0, piece)
    assert (fast.flush(), fast.reasoning_tokens) == (plain.flush(), plain.reasoning_tokens)
