"""Each family's thoughts and calls through the engine, with a real tokenizer that has their markers."""

import datetime
import json
from decimal import Decimal
from typing import Literal

import pytest
import transformers

import hfclient as hf
from hfclient import Client, LocalOptions, Quoted
from local_backend.engine.request import RequestState
from tests.support.parts import MODEL, Person, Say, random_model, weather
from tests.support.replies import END_TOKENS, FAMILIES, NO_THINKING, RAW_QUOTES, calling, markers_of, written

ANA, ANA_JSON = Person(name="Ana", age=31), '{"name": "Ana", "age": 31}'
PARIS = [("weather", {"city": "Paris"})]
THOUGHT = 'She is {not "JSON"} <| 高.'
NOT_JSON = ["xml", "pairs", "typed", "python", "delimited"]
# What a model writes before its thought, and between that and its answer, and after the answer.
THINKERS = {
    "pairs": ("<own:think>", "</own:think>", ""),
    "delimited": ("<|aside>musing\n", "<aside|>", ""),
    "channels": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|return|>",
    ),
    "wrapped": ("<|PLAN|>", "<|END_PLAN|><|SAY|>", "<|END_SAY|>"),
}


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("families"), transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens([*END_TOKENS, *markers_of(*FAMILIES.values())], special_tokens=True)
    tokenizer.save_pretrained(folder)
    ends = tokenizer.convert_tokens_to_ids(END_TOKENS)
    random_model(vocab_size=len(tokenizer), max_position_embeddings=2048, eos_token_id=ends).save_pretrained(
        folder
    )
    templates = FAMILIES | {"raw quotes": RAW_QUOTES}
    options = {name: LocalOptions(chat_template=text, cache_tokens=4096) for name, text in templates.items()}
    clients = {name: Client(folder, backend="local", local=local) for name, local in options.items()}
    yield clients
    for client in clients.values():
        client.close()


@pytest.fixture
def client(clients, family):
    return clients[family]


def calls_of(result):
    return [(call.function.name, json.loads(call.function.arguments)) for call in result.tool_calls]


@pytest.mark.parametrize("family", THINKERS)
class TestThoughts:
    @pytest.mark.parametrize(
        ("form", "text"),
        [(None, "Hello!"), (Person, ANA_JSON), (hf.Regex(r"\d+"), "31"), (hf.Choice(["a", "ab"]), "a")],
    )
    def test_they_never_join_the_answer(self, client, family, puppet, form, text):
        before, between, after = THINKERS[family]
        puppet.wants(before + THOUGHT + between + text + after)
        stream = client.chat_stream("Hi", response_format=form)
        deltas = [choice.delta for chunk in stream for choice in chunk.choices]
        assert "".join(delta.reasoning or "" for delta in deltas) == stream.final().reasoning == THOUGHT
        assert "".join(delta.content or "" for delta in deltas) == stream.final().text == text
        assert stream.final().finish_reason == "stop"

    def test_an_answer_needs_none(self, client, family, puppet):
        puppet.wants(written(family, {"role": "assistant", "content": ANA_JSON}))
        for options in ({}, {"response_format": Person}, {"response_format": Person, **NO_THINKING}):
            result = client.chat("Hi", **options)
            assert (result.reasoning, result.text) == (None, ANA_JSON)

    @pytest.mark.parametrize("choice", ["auto", "required"])
    def test_before_a_call(self, client, family, puppet, choice):
        puppet.wants(written(family, calling(PARIS, reasoning=THOUGHT)))
        result = client.chat("Hi", tools=[weather], tool_choice=choice)
        assert (result.reasoning, result.text, calls_of(result)) == (THOUGHT, "", PARIS)

    def test_a_thought_that_is_cut_or_never_closed(self, client, family, puppet):
        puppet.wants(THINKERS[family][0] + "She is")
        assert (
            type(client.chat("Hi", response_format=Person, on_limit="close", max_tokens=60).parsed) is Person
        )
        puppet.wants(THINKERS[family][0] + "and so on, " * 40)
        result = client.chat("Hi", response_format=Person, on_limit="close", max_tokens=50)
        assert (result.reasoning[:9], type(result.parsed)) == ("and so on", Person)
        assert result.usage.completion_tokens <= 50
        for limit in range(1, 6):
            assert client.chat("Hi", max_tokens=limit).text == ""


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        ("channels", "assistant<|channel|>final<|message|>"),
        ("xml", "<think>\n</think>\n\n"),
        ("wrapped", "<|SAY|>"),
    ],
)
def test_a_guide_begins_where_the_answer_does(client, puppet, ending):
    result = client.chat("Hi", response_format=Say("yes"))
    assert (result.text, result.reasoning, puppet.prompt.endswith(ending)) == ("yes", None, True)


@pytest.mark.parametrize("family", ["channels"])
class TestChannels:
    def test_a_schema_starts_after_the_header_whatever_the_model_wants(self, client, puppet):
        puppet.wants(ANA_JSON)
        result = client.chat("Hi", response_format=hf.Choice(["x"]), logprobs=True, **NO_THINKING)
        assert [entry.token for entry in result.choices[0].logprobs.content] == ["", "final", "", "x"]

    def test_a_call_may_be_announced_and_name_its_recipient_after_the_channel(self, client, puppet):
        next_message = "<|end|><|start|>assistant<|channel|>commentary"
        call = ' to=functions.weather json<|message|>{"city": "Paris"}<|call|>'
        puppet.wants(
            f"<|channel|>analysis<|message|>Hm. {next_message}<|message|>I look.{next_message}{call}"
        )
        result = client.chat("Hi", tools=[weather])
        assert (result.reasoning, result.text, calls_of(result)) == ("Hm. I look.", "", PARIS)

    @pytest.mark.parametrize("form", [None, {"type": "object"}])
    def test_the_answer_is_drafted(self, client, puppet, monkeypatch, form):
        accepted, accept = [], RequestState.accept

        def counted(*arguments):
            accepted.append(accept(*arguments))
            return accepted[-1]

        monkeypatch.setattr(RequestState, "accept", counted)
        name = "Ana Maria de la Cruz y Santa Teresa of the Old House by the River"
        text = json.dumps({"name": name, "age": 31})
        puppet.wants(written("channels", {"role": "assistant", "content": text, "reasoning": "Hm."}))
        assert client.chat(f"She is {name}, 31.", response_format=form).text == text
        assert sum(accepted) > 0

    def test_an_answer_can_be_continued(self, client, puppet):
        puppet.wants(" red")
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is", "prefix": True}]
        assert client.chat(turns).text == " red"


@pytest.mark.parametrize("family", ["xml"])
def test_a_call_may_take_the_place_of_a_thought_that_the_prompt_opened(client, family, puppet):
    puppet.wants(written(family, calling(PARIS)))
    result = client.chat("Hi", tools=[weather])
    assert (result.reasoning, calls_of(result)) == (None, PARIS)


def pay(payee: Quoted[str], total: Quoted[Decimal], notes: list[Quoted[str]], due: datetime.date):
    """Pay a bill."""


def rate(comment: str, mood: Literal["good", "bad"] | None, stars: int, tags: list[str]):
    """Rate a film."""


RATING = {"comment": 'A "fine" film\nindeed', "mood": "good", "stars": 4, "tags": ["old", "long"]}


@pytest.mark.parametrize("family", ["raw quotes"])
def test_a_loop_between_raw_quotes_is_ended(client, puppet):
    puppet.wants("<|calls|>[rate(comment='" + "so very " * 300)
    result = client.chat("Hi", tools=[rate], on_limit="close", max_tokens=330, confidence=True)
    assert result.tool_calls[0].parsed["comment"].strip() == "so very"


@pytest.mark.parametrize("family", NOT_JSON)
class TestArguments:
    @pytest.fixture
    def ask(self, client, family, puppet):
        def ask(tool, arguments, question="Hi", method=client.chat, **options):
            puppet.wants(written(family, calling([(tool.__name__, arguments)])))
            return method(question, tools=[tool], tool_choice="required", **NO_THINKING, **options)

        return ask

    def test_they_stream_as_json(self, client, ask):
        stream = ask(rate, RATING, method=client.chat_stream)
        deltas = [call for chunk in stream for one in chunk.choices for call in one.delta.tool_calls or ()]
        assert "".join(delta.function.arguments for delta in deltas) == json.dumps(RATING)
        assert (len(deltas) > 12, stream.final().finish_reason) == (True, "tool_calls")

    def test_quotes_are_passages_and_dates_are_respelled(self, ask, family):
        source = 'Pay "Ana\'s" shop 1,542.24 by 4 March 2025, with thanks.'
        given = {
            "due": "4 March 2025",
            "notes": ["with thanks"],
            "payee": '"Ana\'s" shop',
            "total": "1,542.24",
        }
        if family != "delimited":  # which sorts its keys
            given = {key: given[key] for key in ("payee", "total", "notes", "due")}
        result = ask(pay, given, source)
        expected = given | {"total": Decimal("1542.24"), "due": datetime.date(2025, 3, 4)}
        assert (result.tool_calls[0].parsed, result.meta.unenforced) == (expected, [])
        invented = ask(pay, given | {"payee": "Bob"}, source, on_limit="close", max_tokens=120)
        assert invented.tool_calls[0].parsed["payee"] in source

    def test_a_call_that_is_cut_is_truncated_or_closed(self, ask):
        whole = ask(rate, RATING).usage.completion_tokens
        comments = set()
        for limit in range(1, whole, 9):
            with pytest.raises(hf.OutputTruncated):
                ask(rate, RATING, max_tokens=limit)
        for limit in range(whole - 16, whole, 3):
            try:
                result = ask(rate, RATING, max_tokens=limit, on_limit="close")
            except hf.UsageError:  # no call is so short
                continue
            assert (result.finish_reason, result.usage.completion_tokens <= limit) == ("tool_calls", True)
            comments.add(result.tool_calls[0].parsed["comment"])
        assert RATING["comment"] in comments

    @pytest.mark.parametrize(
        ("key", "loop"), [("comment", "so very " * 300), ("tags", ["again"] * 300)], ids=["text", "list"]
    )
    def test_a_loop_is_ended(self, ask, key, loop):
        result = ask(rate, RATING | {key: loop}, on_limit="close", max_tokens=330)
        value = result.tool_calls[0].parsed[key]
        assert (0 < len(value) < 20, value == loop[: len(value)]) == (True, True)
        assert f"/0/{key}" in result.meta.closed

    def test_each_value_has_a_confidence(self, ask):
        evidence = ask(rate, RATING, confidence=True).evidence
        assert set(evidence) == {"/0/comment", "/0/mood", "/0/stars", "/0/tags/0", "/0/tags/1"}
        assert evidence["/0/mood"].options == pytest.approx({"good": 1, "bad": 0, "null": 0})
        assert [one.confidence for one in evidence.values()] == pytest.approx([1] * 5)
        assert (
            ask(rate, RATING | {"mood": "gold"}, confidence=True, on_limit="close", max_tokens=150)
            .evidence["/0/mood"]
            .confidence
            < 0.01
        )
