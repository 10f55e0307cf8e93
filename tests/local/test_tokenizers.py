"""Whatever a tokenizer does to text, what is forced or streamed comes out byte for byte."""

import json
import random

import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import AddedToken, normalizers, pre_tokenizers

import hfclient as hf
from hfclient import Choice, Client
from local_backend.tokenizer.vocabulary import Vocabulary
from tests.support.parts import Say, random_model, save_small, save_with_tokenizer, small_tokenizer

UNIGRAM = "google-t5/t5-small"  # also NFKC, collapses spaces, and has no tokens for bytes
FRAGMENTS = [
    *(" ", "  ", "\n", "\n\n", "\r\n", "\t", "\x00", "\xa0", "\u2028", "\u200d", "\ufeff", "\ufffd"),
    *("Hello", "WORLD", "İ", "ß", "\xe9", "e\u0301", "\u212b", "ﬁ", "①", "Ａ", "高领", "🦜", "👩\u200d💻"),
    *(" .", " ,", " n't", " 's", '"', "\\", "12345", "▁", "Ġ", "<0x41>", "</s>", "<unk>", " <tag> ", "<tag>"),
]
PLAIN_FRAGMENTS = [" ", "  ", "Hello", "WORLD", "\xe9", "ß", " .", " ,", " n't", " 's", "12345"]


def altered(kind):
    backend = tokenizers.Tokenizer.from_str(small_tokenizer().backend_tokenizer.to_str())
    if kind == "prefix-space":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "stripping-tokens":
        backend.add_tokens(
            [AddedToken("<tag>", lstrip=True, rstrip=True), AddedToken("\xe9"), AddedToken("  ")]
        )
    elif kind != "clean-up":
        backend.normalizer = getattr(normalizers, kind)()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="</s>",
        chat_template=small_tokenizer().chat_template,
        clean_up_tokenization_spaces=kind == "clean-up",
    )


@pytest.fixture(scope="module")
def unigram(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unigram")
    random_model(vocab_size=32128, eos_token_id=1).save_pretrained(folder)
    template = small_tokenizer().chat_template
    transformers.AutoTokenizer.from_pretrained(UNIGRAM, chat_template=template).save_pretrained(folder)
    with Client(folder, backend="local") as client:
        yield client


@pytest.fixture(
    scope="module",
    params=[
        "mixtral",
        "tekken-short",
        "NFC",
        "NFKC",
        "Lowercase",
        "Strip",
        "clean-up",
        "prefix-space",
        "stripping-tokens",
    ],
)
def spelling(request, tmp_path_factory):
    """A client whose tokenizer has a token for every byte."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param in ("mixtral", "tekken-short"):
        save_with_tokenizer(folder, request.param)
    else:
        random_model(vocab_size=320).save_pretrained(folder)
        altered(request.param).save_pretrained(folder)
    with Client(folder, backend="local") as client:
        yield client


def texts(fragments, count=30):
    rng = random.Random(0)
    return ["".join(rng.choices(fragments, k=rng.randint(1, 6))) for _ in range(count)]


def forcings(text):
    """Each way to force `text`, and how to read it back."""
    return [(Say(text), str), (Choice([text]), str), ({"const": text}, json.loads)]


def streamed(client, chat, constraint):
    if chat:
        stream = client.chat_stream("Hi", response_format=constraint)
    else:
        stream = client.text_generation_stream("Hi", response_format=constraint)
    text = "".join(stream.iter_text())
    assert text == stream.final().text
    return text


def assert_forced_exactly(client, fragments):
    for number, text in enumerate(texts(fragments)):
        for constraint, read in forcings(text):
            assert read(streamed(client, number % 2, constraint)) == text


def test_forced_text_comes_out_exactly(spelling):
    assert_forced_exactly(spelling, FRAGMENTS)


def test_sampled_text_is_whole_characters(spelling):
    pattern = hf.Regex("( [a-zA-Z]|[🦜-🦢]|[高领ﬁ▁]){8}")
    for seed in range(4):
        stream = spelling.chat_stream("Hi", response_format=pattern, temperature=2, seed=seed)
        pieces = list(stream.iter_text())
        assert "".join(pieces) == stream.final().text  # which was validated against the pattern
        assert "\ufffd" not in "".join(pieces)


def test_without_byte_tokens_text_is_exact_or_refused(unigram):
    assert_forced_exactly(unigram, PLAIN_FRAGMENTS)
    for text in ["a🦜b", "高", "a\nb", "ﬁ"]:
        for constraint, _ in forcings(text):
            with pytest.raises(hf.HFClientError, match="no tokens for|could not go on"):
                streamed(unigram, True, constraint)


class Dictate(Say):
    """Has each token sampled, so that it takes the path of free text."""

    def get_next_instruction(self, state):
        return hf.Generate([self.tokens[state]])

    def is_final_state(self, state):
        return state == len(self.tokens)


def test_sentencepiece_streams_as_its_own_library_decodes(tmp_path):
    oracle = sentencepiece.SentencePieceProcessor(
        str(save_with_tokenizer(tmp_path, "mixtral") / "tokenizer.model")
    )
    with Client(tmp_path, backend="local") as client:
        for text in ["Hello world", "a 🦜 b", "🦜🦜", *texts(FRAGMENTS, 20)]:
            ids = oracle.encode(text)
            assert streamed(client, True, Dictate(ids)) == oracle.decode(ids)
            # After a prompt, the first piece's space is part of the text.
            assert "Hi" + streamed(client, False, Dictate(ids)) == oracle.decode(oracle.encode("Hi") + ids)


def test_choices_that_part_inside_a_character(spelling):
    options = ["高领", "高腰", "🦜", "🦢", "é", "è"]
    found = {
        spelling.chat("Hi", response_format=Choice(options[at : at + 2]), temperature=50, seed=seed).text
        for at in (0, 2, 4)
        for seed in range(16)
    }
    assert found == set(options)


def test_a_reply_cut_inside_a_character_ends_before_it(small_folder):
    with Client(small_folder, backend="local") as client:
        for limit in range(1, 9):
            with pytest.raises(hf.OutputTruncated) as caught:
                client.chat("Hi", response_format=Choice(["🦜🦜🦜a", "🦜🦜🦜b"]), max_tokens=limit)
            result = caught.value.result
            assert (result.text, result.usage.completion_tokens) == ("🦜" * (limit // 4), limit)


@pytest.mark.parametrize("constraint", [None, hf.Regex("(?s).{20}")], ids=["free", "regex"])
def test_surplus_logits_are_never_sampled(tmp_path, constraint):
    with Client(save_small(tmp_path, random_model(vocab_size=3000)), backend="local") as client:
        stream = client.text_generation_stream(
            "Hi", response_format=constraint, temperature=100, seed=0, max_tokens=90
        )
        assert max(token.id for token in stream.tokens()) < 300
        with pytest.raises(hf.UsageError, match="outside 0 to 299"):
            client.text_generation("Hi", response_format=Dictate([300]))


def test_half_a_surrogate_pair_is_refused(tiny):
    with pytest.raises((hf.BadRequest, hf.UsageError), match="surrogate"):
        tiny.text_generation("a\ud83db")


def test_text_within_a_prompt_loses_nothing_to_the_prefix_space():
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", add_prefix_space=True)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    assert vocabulary.adds_space
    for text in ["\n", "\n\nHi", *texts(FRAGMENTS)]:
        assert (
            b"".join(vocabulary.token_bytes[token] for token in vocabulary.encode_continuation(text))
            == text.encode()
        )


def test_spelling_turns_back_from_a_dead_end_and_never_uses_the_unknown_token():
    pieces = [(piece, -1.0) for piece in ("<unk>", "a", "b", "c", "▁", "xy", "x", "yz")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    backend.normalizer = normalizers.Sequence([normalizers.Replace("x", "a"), normalizers.Replace(" ", "▁")])
    vocabulary = Vocabulary(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), 8, [])
    assert vocabulary.encode_exact(b"xyz") == [6, 7]
    assert vocabulary.encode_exact(b"a<unk>") == [1]


def test_a_tokenizer_longer_than_the_logits(tmp_path):
    save_small(tmp_path, random_model(vocab_size=280))
    with Client(tmp_path, backend="local") as client:
        assert max(small_tokenizer().encode("during my bike ride in the park")) >= 280
        for constraint, read in forcings("during my bike ride in the park"):
            assert read(streamed(client, False, constraint)) == "during my bike ride in the park"


def test_a_tokenizer_that_loses_spaces_is_refused():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    with pytest.raises(hf.Unsupported, match="loses spaces"):
        Vocabulary(tokenizer, len(tokenizer), [])
