import traceback
from collections import namedtuple

import numpy
import pytest
import torch
from transformers import AutoTokenizer

from hfclient import Generate, Guide, OutputTruncated, UsageError, Write
from tests.support.parts import MODEL, Say, weather

END = 2


@pytest.fixture(scope="module")
def encode():
    return AutoTokenizer.from_pretrained(MODEL).encode


class Steps:
    """Matches `Guide` without subclassing it. Its state is the tokens so far."""

    initial_state = ()

    def __init__(self, *instructions):
        self.instructions = list(instructions)
        self.asked_in = []

    def get_next_instruction(self, state):
        self.asked_in.append(state)
        return self.instructions.pop(0)

    def get_next_state(self, state, token_id):
        return (*state, token_id)

    def is_final_state(self, state):
        return not self.instructions


def test_the_model_reads_what_was_written(smol, encode):
    guide = Steps(
        Write(" capital of France is"), Generate(), Write("!"), Generate(encode(" yes") + encode(" no"))
    )
    assert smol.text_generation("The", response_format=guide).text in (
        " capital of France is Paris! yes",
        " capital of France is Paris! no",
    )
    assert guide.asked_in[:3] == [
        (),
        tuple(encode(" capital of France is")),
        tuple(encode(" capital of France is Paris")),
    ]


@pytest.mark.parametrize("kind", [tuple, iter, torch.tensor, numpy.array, lambda ids: torch.tensor([ids])])
def test_ids_are_any_sequence_of_integers(tiny, encode, kind):
    assert tiny.chat("Hi", response_format=Say(kind(encode("a b c")))).text == "a b c"


def test_an_end_token_ends_the_reply_unseen(tiny, encode):
    stream = tiny.text_generation_stream("Hi", response_format=Say([*encode("a"), END, *encode("b")]))
    assert [(token.id, token.text) for token in stream.tokens()] == [(encode("a")[0], "a")]
    assert stream.final().finish_reason == "stop"


def test_max_tokens_may_cut_a_write(tiny):
    assert tiny.chat("Hi", response_format=Say("a b c"), max_tokens=3).finish_reason == "stop"
    with pytest.raises(OutputTruncated) as caught:
        tiny.chat("Hi", response_format=Say("a b c"), max_tokens=2)
    assert (caught.value.result.text, caught.value.result.finish_reason) == ("a b", "length")


def test_written_text_passes_the_stop_check(tiny):
    assert tiny.chat("Hi", response_format=Say("one two three"), stop="wo th").text == "one t"


def test_a_guide_is_copied_for_each_reply(tiny):
    class Copied(Steps):
        def copy(self):
            return Steps(*self.instructions)

    result = tiny.chat("Hi", response_format=Copied(Write("a"), Write("b")), n=2)
    assert [choice.message.content for choice in result.choices] == ["ab", "ab"]


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (Write([]), "empty"),
        (Write(""), "empty"),
        (Generate([]), "empty"),
        (Write([10**6]), "outside"),
        (Generate([-1]), "outside"),
        (Write([1.5]), "token ids"),
        (Write(b"Hello"), "token ids"),
        (Generate(torch.arange(9) == 5), "token ids"),
        (Write("\x04"), "no tokens"),
        ([5], "Write or Generate"),
    ],
)
def test_a_bad_instruction(tiny, instruction, message):
    with pytest.raises(UsageError, match=message):
        tiny.chat("Hi", response_format=Steps(instruction))


def test_an_exception_fails_its_own_request_and_keeps_its_traceback(tiny):
    class Broken(Steps):
        def get_next_state(self, state, token_id):
            raise LookupError("mine")

    with tiny.chat_stream("Hi", max_tokens=200) as other:
        with pytest.raises(LookupError, match="mine") as caught:
            tiny.chat("Hi", response_format=Broken(Generate()))
        assert other.final().usage.completion_tokens == 200
    assert traceback.extract_tb(caught.tb)[-1].name == "get_next_state"


@pytest.mark.all_modes
@pytest.mark.parametrize("method", ["copy", "is_final_state", "get_next_instruction", "get_next_state"])
def test_an_exception_in_any_method_reaches_any_client(connect, small_folder, method):
    def broken(*arguments):
        raise ZeroDivisionError("mine")

    client, guide = connect(small_folder, backend="local"), Steps(Generate())
    setattr(guide, method, broken)
    with pytest.raises(ZeroDivisionError, match="mine") as caught:
        client.chat_stream("Hi", response_format=guide).final()
    assert traceback.extract_tb(caught.tb)[-1].name == "broken"
    assert client.chat("Hi", response_format=Say("on")).text == "on"


def test_the_order_of_calls(tiny, encode):
    calls, (a, b, c) = [], encode("a b c")

    class Counted(Guide):
        def get_next_instruction(self, state):
            calls.append(("instruction", state))
            return Generate([c]) if state else Write([a, b])

        def get_next_state(self, state, token_id):
            calls.append((state, token_id))
            return state + 1

        def is_final_state(self, state):
            calls.append(("final", state))
            return state in (1, 3)  # 1 is inside the Write

    result = tiny.chat("Hi", response_format=Counted())
    assert (result.parsed, result.finish_reason, result.meta.validated) == ("a b c", "stop", False)
    written, sampled = [("instruction", 0), (0, a), (1, b)], [("instruction", 2), (2, c)]
    assert calls == [("final", 0), *written, ("final", 2), *sampled, ("final", 3)]


def test_a_guide_that_starts_final_says_nothing(tiny):
    result = tiny.chat("Hi", response_format=Steps())
    assert (result.text, result.finish_reason, result.usage.completion_tokens) == ("", "stop", 0)


def test_generate_samples_among_its_ids(tiny, encode):
    guide = Say(None)
    guide.get_next_instruction = lambda state: Generate(torch.tensor(encode("a b c")))
    result = tiny.chat("Hi", response_format=guide, temperature=50, seed=0, n=24)
    assert {choice.message.content for choice in result.choices} == {"a", " b", " c"}


def test_a_sampled_end_token_ends_the_reply(tiny):
    guide = Steps(Write("a"), Generate([END]), Write("b"))
    result = tiny.chat("Hi", response_format=guide)
    assert (result.text, result.finish_reason, len(guide.instructions)) == ("a", "stop", 1)


def test_written_text_holds_no_special_token(tiny):
    stream = tiny.text_generation_stream("Hi", response_format=Say("a<|im_end|>b"))
    assert END not in [token.id for token in stream.tokens()]
    assert stream.final().text == "a<|im_end|>b"


def test_instructions_may_be_another_librarys_classes(tiny, encode):
    write, generate = (namedtuple(name, "tokens") for name in ("Write", "Generate"))
    assert tiny.chat("Hi", response_format=Steps(write(encode("a")), generate(encode(" b")))).text == "a b"


def test_a_guide_beside_tools(tiny, puppet):
    puppet.wants("a b")
    assert tiny.chat("Hi", response_format=Steps(Write("a b"), Write(" c")), tools=[weather]).text == "a b c"
    puppet.wants('<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>')
    assert tiny.chat("Hi", response_format=Say("a"), tools=[weather]).tool_calls[0].parsed == {"city": "Oslo"}
