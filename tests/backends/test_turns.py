"""What is sent of a conversation: earlier answers, other SDKs' objects, tools' results and a prefix."""

import collections
import dataclasses
import datetime
import enum
import json
import pickle

import pydantic
import pytest

from hfclient import Client, Unsupported, UsageError
from tests.support.fake import DONE, chunk, events, says
from tests.support.parts import Person, check_published, weather

ASK = {"role": "user", "content": "Weather in Oslo?"}
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TURN = {"role": "assistant", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "Rain"}
SIGNED = CALL | {"extra_content": {"google": {"thought_signature": "c2ln"}}}
BEGUN = {"role": "assistant", "content": "It is"}


def sent(client, server, messages, **options):
    server.script(says("ok"))
    client.chat(messages, **options)
    return server.posts[-1].body["messages"]


def detail(**fields):
    return [{"type": "reasoning.text", "index": 0, **fields}]


def thinking(text):
    return [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]


ENCRYPTED = [{"type": "reasoning.encrypted", "index": 1, "data": "AAAA"}]
# A turn's fields beside its call, and the deltas in which they stream.
THOUGHTS = {
    "DeepSeek": ({"reasoning_content": "Hm."}, [{"reasoning_content": "H"}, {"reasoning_content": "m."}]),
    "DeepSeek, with no thought": ({"reasoning_content": ""}, [{"reasoning_content": ""}]),
    "vLLM": ({"reasoning": "Hm."}, [{"reasoning": "H"}, {"reasoning": "m."}]),
    "OpenRouter": (
        {"reasoning": "Hm.", "reasoning_details": detail(text="Hm.", signature="c2ln") + ENCRYPTED},
        [
            {"reasoning": "H", "reasoning_details": detail(text="H")},
            {"reasoning": "m.", "reasoning_details": detail(text="m.")},
            {"reasoning_details": detail(signature="c2ln")},
            {"reasoning_details": ENCRYPTED},
        ],
    ),
    "Gemini": ({"tool_calls": [SIGNED]}, []),
    "Mistral": ({"content": thinking("Hm.")}, [{"content": thinking("H")}, {"content": thinking("m.")}]),
    "MiniMax": ({"content": "<think>Hm.</think>\n\n"}, [{"content": "<think>H"}, {"content": "m.</think>"}]),
}


@pytest.mark.all_modes
@pytest.mark.parametrize(("fields", "deltas"), THOUGHTS.values(), ids=THOUGHTS)
def test_a_thought_goes_back_with_its_calls_as_it_came(client, server, fields, deltas):
    turn = TURN | fields
    streamed = [*deltas, {"tool_calls": [turn["tool_calls"][0] | {"index": 0}]}]
    answers = (
        says(turn.get("content"), "tool_calls", **{key: turn[key] for key in turn.keys() - {"content"}}),
        events(*(chunk(**delta) for delta in streamed), DONE),
    )
    for answer in answers:
        server.script(answer)
        message = client.chat_stream([ASK], tools=[weather]).final().message
        for form in (message, message.to_dict(), pickle.loads(pickle.dumps(message))):
            assert sent(client, server, [ASK, form, RESULT])[1] == turn


def test_a_thought_without_calls_stays_here(client, server):
    server.script(says("Rain.", reasoning_content="Hm.", reasoning_details=ENCRYPTED))
    message = client.chat([ASK]).message
    assert message.reasoning == "Hm."
    for form in (message, message.to_dict()):
        assert sent(client, server, [ASK, form, ASK])[1] == {"role": "assistant", "content": "Rain."}


def test_a_dicts_own_keys_are_sent(client, server):
    flat = {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}
    messages = [ASK | {"weight": 0}, BEGUN | {"reasoning": "Hm.", "reasoning_content": "Hm."}, flat, RESULT]
    assert sent(client, server, messages) == messages


def test_openais_objects_lose_what_only_that_sdk_knows(client, server):
    types = pytest.importorskip("openai.types.chat")
    call = SIGNED | {"index": 0, "function": CALL["function"] | {"parsed_arguments": Person(name="A", age=1)}}
    fields = TURN | {"tool_calls": [call], "reasoning_content": "Hm.", "annotations": []}
    calling = types.ParsedChatCompletionMessage[Person].construct(**fields)
    cited = [{"type": "url_citation"}]
    answering = types.ParsedChatCompletionMessage[Person].construct(
        **BEGUN, parsed=object(), annotations=cited
    )
    expected = TURN | {"tool_calls": [SIGNED], "reasoning_content": "Hm."}
    for form in (calling, calling.model_dump(warnings=False), calling.to_dict(warnings=False)):
        assert sent(client, server, [ASK, form, RESULT, answering, ASK])[1::2] == [expected, BEGUN]
    check_published(server.posts[-1].body, "CreateChatCompletionRequest")


def test_the_hubs_objects(client, server):
    hub = pytest.importorskip("huggingface_hub")
    message = hub.ChatCompletionOutputMessage.parse_obj_as_instance(TURN | {"junk": 1})
    assert sent(client, server, [ASK, message, RESULT])[1] == TURN


class Role(enum.Enum):
    ASSISTANT = "assistant"


class Foreign(pydantic.BaseModel, extra="allow"):
    role: Role | str = Role.ASSISTANT
    prefix: bool = False


def test_other_objects_are_put_in_the_protocols_form(client, server):
    call = {"id": "a", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    turns = [Foreign(tool_calls=[call], raw=b"\xff"), Foreign(**RESULT, tool_name="weather")]
    assert sent(client, server, turns) == [TURN, RESULT | {"name": "weather"}]


@dataclasses.dataclass
class Reading:
    day: datetime.date
    rain: float | None = None


@pytest.mark.all_modes
@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([], "[]"),
        ({}, "{}"),
        ({"sky": "grå"}, '{"sky": "grå"}'),
        (None, "null"),
        (0, "0"),
        (False, "false"),
        (("a", "b"), '["a", "b"]'),
        ([{"text": "hit", "price": 3}], '[{"text": "hit", "price": 3}]'),
        ([{"type": "text", "text": "hit", "price": 3}], '[{"type": "text", "text": "hit", "price": 3}]'),
        ([{"type": "file", "name": "a"}], '[{"type": "file", "name": "a"}]'),
        (Person(name="A", age=1), '{"name": "A", "age": 1}'),
        ([Reading(datetime.date(2024, 2, 29))], '[{"day": "2024-02-29", "rain": null}]'),
    ],
)
def test_a_tools_data_is_sent_as_json(client, server, value, text):
    assert sent(client, server, [ASK, TURN, RESULT | {"content": value}])[2]["content"] == text


@pytest.mark.parametrize("content", ["", [{"type": "text", "text": "Rain"}]])
def test_a_tools_text_is_sent_as_it_is(client, server, content):
    assert sent(client, server, [ASK, TURN, RESULT | {"content": content}])[2]["content"] == content


class Indexed:
    def __getitem__(self, index):
        return [ASK, TURN, RESULT][index]


@pytest.mark.parametrize(
    "kind",
    [tuple, collections.deque, iter, lambda turns: dict(enumerate(turns)).values(), lambda _: Indexed()],
)
def test_a_conversation_in_any_ordered_iterable(client, server, kind):
    assert sent(client, server, kind([ASK, TURN, RESULT])) == [ASK, TURN, RESULT]


def test_a_conversation_from_a_data_frame(client, server):
    arrow, _ = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    cell = arrow.table({"messages": [[ASK, TURN, RESULT]]}).to_pandas()["messages"][0]
    assert not isinstance(cell, list)
    assert sent(client, server, cell) == [ASK, TURN, RESULT]


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([Foreign(content=b"\xff\xd8")], r"messages\[0\] holds bytes"),
        ([Foreign(content=object())], "plain JSON"),
        ([Foreign(content="Look", images=["AAAA"])], "images"),
        ([ASK | {"content": b"Hi"}], "content"),
        ([ASK | {"content": [{"type": "image", "image": b"\xff"}]}], "bytes"),
        ([RESULT | {"content": b"Rain"}], "content"),
        ([RESULT | {"content": {"photo": b"\xff"}}], "bytes"),
        ([RESULT | {"content": object()}], "plain JSON"),
        ([RESULT | {"content": {"text": "\ud83d"}}], "surrogate"),
        ([Foreign(content="\ud83d")], "surrogate"),
        ("a\ud83d", r"lone surrogate, '\\ud83d'"),
        ([{"role": "tool"}], "content"),
        (ASK, "list"),
        ({"Hi"}, "list"),
        (7, "list"),
    ],
)
def test_what_cannot_be_sent_is_a_usage_error(messages, words):
    with pytest.raises(UsageError, match=words):
        Client("org/m").chat_stream(messages)


WAYS_TO_CONTINUE = [
    ({"prefix": True}, {}),
    ({"partial": True}, {}),
    ({}, {"chat_template_kwargs": {"continue_final_message": True, "add_generation_prompt": False}}),
    ({}, {"extra_body": {"continue_final_message": True}}),
]


@pytest.mark.all_modes
@pytest.mark.parametrize("owner", ["vllm", "sglang", "llamacpp"])
@pytest.mark.parametrize(("mark", "options"), WAYS_TO_CONTINUE)
def test_a_known_server_is_told_to_continue_in_its_own_words(client, server, owner, mark, options):
    assert sent(client, server.play(owner, {}), [ASK, BEGUN | mark], **options) == [ASK, BEGUN]
    body = server.posts[-1].body
    assert body["continue_final_message"] is True
    assert "chat_template_kwargs" not in body


def test_only_a_marked_last_answer_is_continued(client, server):
    server.play("vllm", {})
    for messages in ([ASK, BEGUN], [ASK, BEGUN | {"prefix": False}], [BEGUN | {"prefix": True}, ASK]):
        sent(client, server, messages)
        assert "continue_final_message" not in server.posts[-1].body


def test_an_unknown_server_gets_the_callers_own_mark(client, server):
    assert sent(client, server, [ASK, BEGUN | {"prefix": True}])[1] == BEGUN | {"prefix": True}
    with pytest.raises(Unsupported, match="prefix"):
        client.chat([ASK, BEGUN], chat_template_kwargs={"continue_final_message": True})
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    client.chat([ASK, BEGUN], chat_template_kwargs=flags)
    assert server.posts[-1].body["chat_template_kwargs"] == flags


def test_a_server_that_cannot_continue_is_not_asked(client, server):
    server.play_tgi("2.4.1")
    with pytest.raises(Unsupported, match="continue"):
        client.chat([ASK, BEGUN | {"prefix": True}])
    assert server.posts == []


def test_each_row_of_a_batch_is_continued_or_not_by_itself(client, server):
    server.play("vllm", {}).script(lambda seen: says(json.dumps(seen.body.get("continue_final_message"))))
    items = client.batch([[ASK, BEGUN | {"prefix": True}], [ASK]], progress=False)
    assert [item.result.text for item in items] == ["true", "null"]


@pytest.mark.servers
@pytest.mark.parametrize("fixture", ["llama_url", "vllm_url", "sglang_url"])
def test_a_real_server_continues(connect, request, fixture):
    client = connect(request.getfixturevalue(fixture))
    messages = [
        {"role": "user", "content": "Count to ten."},
        {"role": "assistant", "content": "One, two, three, four,", "prefix": True},
    ]
    options = {"temperature": 0, "max_tokens": 4}
    for result in (client.chat(messages, **options), client.chat_stream(messages, **options).final()):
        assert result.text.startswith(" five")
        assert result.usage.completion_tokens == 4


@pytest.mark.servers
def test_under_a_schema_llama_server_gives_the_prefix_too(connect, llama_url):
    client, begun = connect(llama_url), {"role": "assistant", "content": '{"sky": "r', "prefix": True}
    schema = {"type": "object", "properties": {"sky": {"enum": ["clear", "rain"]}}, "required": ["sky"]}
    options = {"response_format": schema, "temperature": 0, "max_tokens": 30}
    for result in (client.chat([ASK, begun], **options), client.chat_stream([ASK, begun], **options).final()):
        assert result.parsed == {"sky": "rain"}
