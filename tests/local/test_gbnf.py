"""GBNF through the local engine's real masks, against references that share no code with it."""

import itertools

import pytest
import transformers

import hfclient as hf
from hfclient import Client, Grammar
from hfclient.structured.grammar.gbnf import lexemes, parse
from local_backend.constraints.base import ForcedTokens
from local_backend.constraints.grammar import MatcherCache
from local_backend.tokenizer.vocabulary import Vocabulary
from tests.support.grammars import EXAMPLES, random_grammars
from tests.support.parts import MODEL, small_tokenizer

END = 2


def judge(tokenizer):
    """Tells whether a model that takes the longest token allowed can write a text, and end there."""
    vocabulary = Vocabulary(tokenizer, len(tokenizer), {END})
    matchers, ids = MatcherCache(vocabulary), {piece: id for id, piece in enumerate(vocabulary.token_bytes)}

    def allows(source, text):
        constraint, rest = matchers.compile(Grammar(source))[0](), text.encode()
        while (step := constraint.next_step()) is not None:
            if isinstance(step, ForcedTokens):
                tokens = step.tokens
            elif not rest:
                return bool(step.allowed[END])
            else:
                starts = [ids.get(rest[:length]) for length in range(min(len(rest), 16), 0, -1)]
                tokens = [token for token in starts if token is not None and step.allowed[token]][:1]
            written = b"".join(vocabulary.token_bytes[token] for token in tokens)
            if not tokens or not rest.startswith(written):
                return False
            rest = rest.removeprefix(written)
            for token in tokens:
                constraint.accept_token(token)
        return not rest

    return allows


@pytest.fixture(scope="module")
def allows():
    return judge(transformers.AutoTokenizer.from_pretrained(MODEL))


@pytest.fixture(scope="module")
def small(small_folder):
    with Client(small_folder, backend="local") as client:
        yield client


@pytest.mark.parametrize(("steps", "seeds"), [(lexemes._MAX_STEPS, range(100, 200)), (0, range(200, 220))])
def test_random_grammars_have_the_references_language(monkeypatch, steps, seeds):
    """With no steps to search for large lexemes, each character is one."""
    monkeypatch.setattr(lexemes, "_MAX_STEPS", steps)
    # Few tokens make masks quick, and these span the grammars' parts.
    words = ["".join(letters) for letters in itertools.product("ab", repeat=3)]
    allows = judge(small_tokenizer().train_new_from_iterator(words, 270, show_progress=False))
    for grammar in random_grammars(seeds):
        allowed = {text for text in grammar.texts() if allows(grammar.source, text)}
        assert allowed == grammar.language, grammar.source


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_the_examples(allows, example, nested):
    """A grammar without recursion is one lexeme, so each is also tried inside one that has it."""
    source = example.source
    if nested:
        source = source.replace("root ::=", 'root ::= "~" root "~" | inner\ninner ::=')
    assert [text for text in example.valid + example.invalid if allows(source, text)] == example.valid


def test_a_json_string_is_one_lexeme():
    """Its masks are then precomputed. A lexeme for each character makes them many times slower."""
    rules = parse(EXAMPLES["json"].source)
    chosen = lexemes.choose_lexemes(rules, {})
    assert rules["quoted"] in chosen


@pytest.mark.all_modes
@pytest.mark.parametrize(
    ("source", "text"),
    [
        (r'root ::= "d\u00e9cade" [\u0430-\u044f]+ "\U0001F44D"', "décadeда👍"),
        ('root ::= thing "t"\nthing ::= "car" | "carton"', "cart"),
        ('root ::= word "s"\nword ::= [a-z]+', "cats"),
        ('root ::= start "!"\nstart ::= "a" | "b"', "b!"),
        ('?start: "a" | "b"', "b"),
        ('root ::= root "+1" | "1"', "1+1+1"),
    ],
)
def test_the_model_can_write_what_the_grammar_allows(connect, small_folder, puppet, source, text):
    puppet.wants(text)
    result = connect(small_folder, backend="local").chat("Hi", response_format=Grammar(source))
    assert (result.parsed, result.meta.validated) == (text, True)


@pytest.mark.parametrize("example", ["chess", "list", "japanese", "escapes", "no-lexer"])
def test_random_weights_write_nothing_else(small, example):
    source, is_valid, *_ = EXAMPLES[example]
    result = small.text_generation("Hi", grammar=Grammar(source), temperature=3, seed=0, n=6)
    assert [choice.parsed for choice in result.choices if not is_valid(choice.parsed)] == []


def test_tokens_by_name_and_by_id(small, puppet):
    puppet.wants("<s>ab<pad>c")
    result = small.chat("Hi", response_format=Grammar('root ::= <s> !<[0]>* <[0]> "c"'))
    assert (result.text, result.usage.completion_tokens) == ("abc", 5)
    with pytest.raises(hf.BadRequest, match="<nothing>, which is not one token"):
        small.chat("Hi", response_format=Grammar("root ::= <nothing>"))


@pytest.mark.all_modes
@pytest.mark.parametrize("rule", ["root ::=", "start:"])
def test_a_stop_string_ends_an_answer_only_where_the_grammar_can(connect, small_folder, puppet, rule):
    client = connect(small_folder, backend="local")
    puppet.wants("x=1\ny=2")
    for ask in (client.chat, lambda *prompt, **options: client.chat_stream(*prompt, **options).final()):
        with pytest.raises(hf.OutputInvalid, match="stop string") as caught:
            ask("Hi", response_format=Grammar(rf'{rule} "x=1" "\n" "y=2"'), stop="\n")
        assert (caught.value.result.text, caught.value.result.meta.validated) == ("x=1", False)
        result = ask("Hi", response_format=Grammar(rf'{rule} "x=1" ("\n" "y=2")?'), stop="\ny")
        assert (result.parsed, result.meta.validated) == ("x=1", True)
