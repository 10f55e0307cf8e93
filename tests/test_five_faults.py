"""The five faults that hfclient exists to end."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from hfclient import (
    Choice,
    Client,
    ModelLoading,
    OutputInvalid,
    ProtocolError,
    Regex,
    ServerError,
    StreamInterrupted,
)
from tests.support.fake import DONE, chunk, document, events, native, native_stream, says
from tests.support.parts import (
    ANIMALS_PROMPT,
    MODEL,
    SENTENCE,
    Animals,
    Person,
    Say,
    check_published,
    save_with_tokenizer,
)

GENERATION_FAILED = {"error": "Request failed during generation: Server error: ", "error_type": "generation"}
ANIMALS = '{"location": "park", "activity": "bike ride", "animals_seen": 3, "animals": ["puppy"]}'


def ask_for_animals(client):
    return client.text_generation(ANIMALS_PROMPT, grammar=Animals, repetition_penalty=1.3)


class TestGrammarInABatch:
    def test_locally_alone_and_beside_other_grammars(self, smol):
        alone = ask_for_animals(smol).parsed
        assert (alone.location, alone.activity) == ("park", "walk")
        with smol.text_generation_stream("1, 2, 3,", max_tokens=500) as running, ThreadPoolExecutor() as pool:
            animals = pool.submit(ask_for_animals, smol)
            person = pool.submit(smol.chat, "Ana is 31 years old.", response_format=Person)
            year = pool.submit(smol.text_generation, "The year ", grammar=Regex(r"\d{4}"))
            assert animals.result().parsed == alone
            assert person.result().parsed == Person(name="Ana", age=31)
            assert re.fullmatch(r"\d{4}", year.result().text)
            assert "".join(next(running) for _ in range(5)) == " 4, 5"

    @pytest.mark.parametrize(
        "failure", [document(GENERATION_FAILED, 424), document(GENERATION_FAILED), events(GENERATION_FAILED)]
    )
    def test_tgi_failing_is_retried_and_then_names_the_grammar(self, client, server, failure):
        server.play_tgi().script(failure)
        with pytest.raises(ServerError, match="grammar") as caught:
            ask_for_animals(client)
        assert caught.value.body == GENERATION_FAILED
        assert len(server.posts) == 4

    def test_tgi_failing_once(self, client, server):
        server.play_tgi().script(document(GENERATION_FAILED, 424), native(ANIMALS))
        result = ask_for_animals(client)
        assert (result.parsed.animals_seen, result.meta.attempts) == (3, 2)
        sent = server.posts[-1].body["parameters"]
        assert sent["repetition_penalty"] == 1.3
        assert sent["grammar"]["value"]["required"] == ["location", "activity", "animals_seen", "animals"]

    def test_a_reply_that_partly_follows_the_schema(self, client, server):
        server.play_tgi().script(native('{"activity": "bike ride", "animals_seen": 9, "animals": []}'))
        with pytest.raises(OutputInvalid, match="location") as caught:
            ask_for_animals(client)
        assert [error["loc"] for error in caught.value.errors] == [("location",), ("animals_seen",)]
        assert "bike ride" in caught.value.result.text


class TestStreamFromASleepingEndpoint:
    @pytest.mark.all_modes
    @pytest.mark.parametrize("dialect", [None, "tgi"])
    def test_it_waits_and_then_yields(self, connect, server, dialect):
        server.play_tgi().scale_to_zero(6).script(native_stream(" there", " was"))
        statuses = []
        client = connect(server.url, dialect=dialect, on_status=statuses.append)
        assert list(client.text_generation_stream("Once")) == [" there", " was"]
        assert [(status.kind, status.attempt) for status in statuses] == [("cold", n) for n in range(1, 7)]
        assert server.posts[-1].path == "/generate_stream"

    def test_without_waiting_it_raises(self, connect, server):
        server.play_tgi().scale_to_zero(6)
        stream = connect(server.url, wait_for_model=False).text_generation_stream("Once")
        with pytest.raises(ModelLoading):
            list(stream)
        assert len(server.posts) == 1  # which has begun to wake it

    @pytest.mark.parametrize("empty", [events(), events(DONE), events(b": ping\n\n")])
    def test_it_never_ends_empty_in_silence(self, client, server, empty):
        server.play_tgi().script(empty)
        with pytest.raises(StreamInterrupted):
            list(client.text_generation_stream("Once"))


@pytest.fixture(scope="module", params=["tekken", "tekken-converted", "mixtral"])
def mistral(request, tmp_path_factory):
    folder = save_with_tokenizer(tmp_path_factory.mktemp(request.param), request.param)
    with Client(folder, backend="local") as client:
        yield client, AutoTokenizer.from_pretrained(folder)


class TestMistralTokenizers:
    @pytest.mark.parametrize("seed", range(4))
    def test_json_is_a_whole_object(self, mistral, seed):
        client, _ = mistral
        stream = client.chat_stream("Invent a person.", response_format=Person, temperature=1, seed=seed)
        assert Person.model_validate_json("".join(stream.iter_text())) == stream.final().parsed
        result = client.text_generation("JSON:", grammar=Person, temperature=1, seed=seed)
        assert result.text.startswith('{"name": "')

    @pytest.mark.parametrize("text", [" two  spaces\n", "🦜 高领 é", "</s> and ▁ are text"])
    def test_forced_text_comes_out_byte_for_byte(self, mistral, text):
        client, _ = mistral
        assert client.chat("Hi", response_format=Say(text)).text == text
        assert client.chat("Hi", response_format=Choice([text])).text == text

    def test_written_ids_give_their_sentence(self, mistral):
        client, tokenizer = mistral
        guide = Say(tokenizer.encode(SENTENCE, add_special_tokens=False))
        assert client.text_generation("Hi", response_format=guide, temperature=2).text == SENTENCE


class TestEosToken:
    STREAM = events(chunk("Hi", role="assistant"), chunk("!", "eos_token", role="assistant"))

    def test_it_arrives_as_stop(self, client, server):
        server.script(self.STREAM, says("Hi!", "eos_token"))
        stream = client.chat_stream("Hi")
        assert [item.choices[0].finish_reason for item in stream] == [None, "stop"]
        for result in (stream.final(), client.chat("Hi")):
            assert (result.text, result.finish_reason, result.meta.raw_finish_reason) == (
                "Hi!",
                "stop",
                "eos_token",
            )

    def test_the_chunks_fit_the_published_schema(self, client, server):
        old = {**chunk("!", "eos_token", tool_calls=None), "id": "", "object": "text_completion"}
        server.script(events({**chunk("Hi", role=None), "system_fingerprint": None}, old))
        chunks = list(client.chat_stream("Hi"))
        assert len(chunks) == 2
        for item in chunks:
            check_published(item.to_dict(), "CreateChatCompletionStreamResponse")

    def test_without_repair_the_field_is_named(self, client, server):
        server.script(self.STREAM, says("Hi!", "eos_token"))
        strict = client.with_options(repair=False)
        with pytest.raises(ProtocolError, match=r"choices\.0\.finish_reason.*eos_token") as caught:
            strict.chat_stream("Hi").final()
        assert caught.value.partial_text == "Hi"
        with pytest.raises(ProtocolError, match=r"choices\.0\.finish_reason.*eos_token"):
            strict.chat("Hi")


@pytest.mark.parametrize("method", ["chat", "text_generation"])
def test_forced_text_is_written_and_not_sampled(smol, method):
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(SENTENCE, add_special_tokens=False)
    result = getattr(smol, method)("Hello.", response_format=Say(tokens), temperature=2)
    assert (result.text, result.finish_reason, result.usage.completion_tokens) == (
        SENTENCE,
        "stop",
        len(tokens),
    )
