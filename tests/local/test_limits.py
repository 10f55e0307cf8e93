"""What a request holds cannot crash or hold up the process that has the engine."""

import asyncio
import json
import threading

import numpy as np
import pytest

import hfclient as hf
from hfclient import Choice, Grammar
from hfclient.isolation import TooCostly, pool
from hfclient.structured.grammar.measures import CHAIN
from local_backend.chat import length, template
from local_backend.constraints import matcher, native, sources, worker
from local_backend.constraints.base import StepDeferred
from local_backend.engine.loaded_model import LoadedModel
from local_backend.tokenizer.vocabulary import Vocabulary
from tests.processes.children import ask, close, in_child, needs_fork
from tests.support.masks import next_tokens, placed, small_matchers, walk

REPEATS = "((a{1000}){1000}){1000}"
AMBIGUOUS = 'start: e\ne: e e | /[a-z]/ | " "'
SUMS = 'start: "sum(" NUMBER (", " NUMBER)~2..4 ") is the answer"\nNUMBER: /[0-9]{1,3}/'
WORDS = "word " * 740_000


@pytest.fixture(scope="module")
def small(small_folder):
    with hf.Client(small_folder, backend="local") as client:
        yield client


def chain(name, count, link='"a" {0}'):
    lines = [f"{name}{at}: {link.format(f'{name}{at + 1}')}" for at in range(count)]
    return "\n".join([f"start: {name}0", *lines, f'{name}{count}: "a"'])


def with_json(schema):
    return f"start: %json {json.dumps(schema)}"


class TestLark:
    @pytest.mark.parametrize(
        ("source", "limit"),
        [
            pytest.param(f"start: /{REPEATS}/", "forced text", id="repeats"),
            pytest.param(f"start: / {REPEATS} /x", "forced text", id="verbose"),
            pytest.param(f'start: "b" | /{REPEATS}/', "forced text", id="one alternative"),
            pytest.param('start: ("a"~1000)~1000', "forced text", id="rule repeats"),
            pytest.param(with_json({"type": "string", "pattern": f"^{REPEATS}$"}), "forced text", id="json"),
            pytest.param(chain("T", 40, "{0} {0}"), "forced text", id="doubling"),
            pytest.param(chain("T", 40, '({0} | "b") ({0} | "c")'), "parts in a terminal", id="wide"),
            pytest.param(chain("T", 4000), CHAIN.unit, id="terminals"),
            pytest.param(chain("r", 4000), CHAIN.unit, id="rules"),
            pytest.param(chain("r", 900, "(" * 25 + "{0}" + ")" * 25), "within one another", id="deep"),
            pytest.param("start: " + "(" * 100_000, "nested groups", id="nesting"),
        ],
    )
    def test_past_a_limit(self, small, source, limit):
        with pytest.raises(hf.UsageError, match=f"over the limit of .*{limit}") as caught:
            small.chat("Hi", response_format=Grammar(source))
        assert caught.value.code == "limit_exceeded"

    def test_the_deepest_that_is_allowed_fits_the_stack(self, small):
        source = chain("r", 900, "(" * 20 + "{0}" + ")" * 20)
        assert small.chat("Hi", response_format=Grammar(source)).text == "a"

    def test_one_that_cannot_end(self, small):
        with pytest.raises(hf.UsageError, match="can never end"):
            small.chat("Hi", response_format=Grammar('start: "a" start'))

    @pytest.mark.parametrize(
        ("source", "placement"),
        [
            pytest.param(SUMS, "here", id="plain"),
            pytest.param(
                '%import common.INT\n?start: INT // a count\n  | "none"\n%ignore " "', "here", id="Lark"
            ),
            pytest.param(SUMS + "\n// a comment" * 1000, "after_trial", id="long"),
            pytest.param(chain("r", 90, "{0}~0..9000"), "worker", id="nested counts"),
            pytest.param("start: /a{50000}/", "worker", id="forced"),
            pytest.param("start: T\nT: /a*/ & ~/aa/", "worker", id="intersection"),
            pytest.param(with_json({"type": "null"}), "worker", id="json"),
            pytest.param('start: "a" @', "worker", id="not understood"),
        ],
    )
    def test_only_what_is_measured_runs_here(self, source, placement):
        assert sources.from_lark(source, "It").placement == placement

    @pytest.mark.parametrize(
        "lexeme",
        [
            "/a+/",
            '"a"+',
            "/(a|aa)*/",
            r"/[a\x61]+/",
            r"/(a|\x61)+/",
            "/(a.{0})+/",
            "/a{1,99999}/",
            '("a".."a")+',
        ],
    )
    def test_a_greedy_lexeme_that_may_force_text_for_ever_does_not_run_here(self, lexeme):
        assert sources.from_lark(f'start: A "a"\nA: {lexeme}', "It").placement == "worker"

    @pytest.mark.parametrize(
        "lexeme",
        [
            r"/\d+/",
            '("a" | "b")+',
            "/(yes|no)*/",
            r"/[^\n]+/",
            r"/\p{L}+/",
            "/ {0,8}/",
            '("a".."z")+',
            "/.*/",
        ],
    )
    def test_one_with_a_choice_or_a_small_count_does(self, lexeme):
        assert sources.from_lark(f'start: (A " "*)+ "a"\nA: {lexeme}', "It").placement == "here"


class TestWorker:
    @pytest.mark.parametrize("source", [SUMS, AMBIGUOUS, 'start: "the quick " /é+/ "brown fox"'])
    def test_it_takes_the_same_steps(self, source):
        written = sources.from_lark(source, "It")
        assert list(walk(placed(written, "worker"))) == list(walk(placed(written, "here")))

    def test_a_reply_outlives_its_worker(self):
        written = sources.from_lark(SUMS, "It")
        steps = walk(placed(written, "worker"))
        first = [next(steps) for _ in range(3)]
        pool.close_idle()
        assert [*first, *steps] == list(walk(placed(written, "here")))

    @pytest.mark.parametrize("after", [0, 1, 4])
    def test_a_reply_that_moves_there_is_the_same(self, small, monkeypatch, after):
        def answer(comment):
            grammar = Grammar(f"{SUMS} // {comment}")
            result = small.chat("Hi", response_format=grammar, n=2, temperature=1, seed=1)
            return [one.message.content for one in result.choices]

        expected, moved = answer("here"), []
        accept, step = matcher.GrammarConstraint.accept_token, worker.WorkerGrammar.step

        def slow(constraint, token):
            if len(constraint._accepted) == after:
                constraint._grammar.charge(started=-100)
            accept(constraint, token)

        def watched(*arguments):
            moved.append(threading.current_thread().name)
            return step(*arguments)

        monkeypatch.setattr(matcher.GrammarConstraint, "accept_token", slow)
        monkeypatch.setattr(worker.WorkerGrammar, "step", watched)
        assert answer(after) == expected
        assert set(moved) == {"hfclient-constraint"}

    def test_an_ambiguous_grammar_moves_there_and_then_fails(self, monkeypatch):
        monkeypatch.setattr(matcher, "_BURST_SECONDS", 0.01)
        monkeypatch.setattr(matcher, "_WORKER_MASK_SECONDS", -1)
        constraint = small_matchers().compile(Grammar(AMBIGUOUS))[0]()
        with pytest.raises(hf.UsageError, match="seconds of CPU time for one answer"):
            list(walk(constraint, count=1000))
        with pytest.raises(StepDeferred):
            constraint.next_step()

    def test_a_mask_that_was_promised_here_may_be_forced_there(self):
        constraint = placed(sources.from_lark(SUMS, "It"), "worker")
        with pytest.raises(StepDeferred) as deferred:
            constraint.bitmask()
        deferred.value.compute()
        allowed = np.unpackbits(constraint.bitmask(), bitorder="little")
        assert np.flatnonzero(allowed).tolist() == constraint.next_step().tokens[:1]

    def test_llguidances_own_limits_are_named(self):
        source = sources.from_lark("start: " + " | ".join(f'"a" "b" "{at}"' for at in range(10_001)), "It")
        with pytest.raises(hf.UsageError, match=native.ROW_ITEMS.unit):
            list(walk(placed(source, source.placement)))

    def test_a_runaway_is_killed(self, small, monkeypatch):
        monkeypatch.setattr(worker, "_STEP_SECONDS", 0.3)
        with pytest.raises(TooCostly):
            small.chat("Hi", response_format=Grammar('start: /a+/ "a"'))
        assert small.chat("Hi", response_format=Choice(["a"])).text == "a"

    def test_the_deadline_ends_a_compilation(self, small):
        grammar = Grammar("start: /(?i)" + r"[\pL]?" * 100_000 + "/")
        small.wait_until_ready()
        with pytest.raises(hf.RequestTimeout):
            small.with_options(deadline=0.1).chat("Hi", response_format=grammar)

    @pytest.mark.parametrize(("text", "is_complete"), [("true", True), ("tr", False), ("trux", False)])
    def test_it_judges_a_text_that_a_stop_string_cut(self, text, is_complete):
        for source in (with_json({"type": "boolean"}), 'start: "true" | "false"'):
            assert small_matchers().is_complete(Grammar(source), text) == is_complete


def test_a_choice_of_many_options_stays_here():
    options = [f'{at} "\\/\x7f\n🦜' for at in range(20_000)]
    constraint = small_matchers().compile(Choice(options))[0]()
    assert constraint.can_rewind
    assert list(walk(constraint, count=30))[-1] is None
    assert next_tokens(constraint) is None


class TestPrompts:
    @pytest.fixture
    def encoded(self, monkeypatch):
        """The length of each text that is tokenized."""
        lengths, encode = [], Vocabulary.encode
        monkeypatch.setattr(
            Vocabulary, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text)
        )
        return lengths

    @pytest.mark.parametrize(
        "call",
        [
            pytest.param(lambda client: client.text_generation(WORDS), id="text"),
            pytest.param(lambda client: client.chat(WORDS), id="chat"),
            pytest.param(lambda client: client.chat([{"role": "user", "content": ""}] * 40_000), id="turns"),
            pytest.param(
                lambda client: client.chat(
                    "Hi", tools=[{"name": "f", "description": WORDS, "parameters": {}}]
                ),
                id="tools",
            ),
            pytest.param(
                lambda client: client.chat([{"role": "system", "content": f"{WORDS}</think>"}]),
                id="seen only once rendered",
            ),
        ],
    )
    def test_one_that_is_far_too_long_is_not_tokenized_whole(self, small, encoded, call):
        with pytest.raises(hf.ContextOverflow) as caught:
            call(small)
        assert caught.value.context_length
        assert sum(encoded) < 50_000

    def test_a_text_that_fits_passes_however_it_is_cut(self, monkeypatch):
        monkeypatch.setattr(length, "_SLICE", 101)
        vocabulary, text = small_matchers()._vocabulary, " the" * 500
        count = len(vocabulary.encode(text))
        assert len(text) > 2 * count
        length.LengthCheck(vocabulary, count).check_text(text)
        with pytest.raises(hf.ContextOverflow):
            length.LengthCheck(vocabulary, count // 2).check_text(text)

    def test_reasoning_that_the_template_drops_does_not_count(self, small_folder):
        source = "{% for turn in messages %}{{ turn.content.split('</think>')[-1] }}{% endfor %}"
        turns = [
            {"role": "assistant", "content": f"<think>{WORDS}</think>a"},
            {"role": "user", "content": "b"},
        ]
        with hf.Client(small_folder, backend="local", local=hf.LocalOptions(chat_template=source)) as client:
            assert client.chat(turns, max_tokens=1).usage.prompt_tokens < 5

    @pytest.mark.parametrize(
        ("value", "limit"),
        [
            pytest.param(lambda: WORDS * 3, length.PROMPT_CHARACTERS, id="characters"),
            pytest.param(lambda: ["<s>" * 30_000] * 2, template.SPECIAL_NAMES, id="names"),
        ],
    )
    def test_what_the_template_may_not_show_has_limits(self, small, value, limit):
        with pytest.raises(hf.UsageError, match=f"{limit.maximum:,} {limit.unit}"):
            small.chat("Hi", chat_template_kwargs={"unused": value()})


def test_a_call_is_prepared_away_from_the_event_loop(small_folder, monkeypatch):
    threads, prepare = [], LoadedModel.prepare
    monkeypatch.setattr(
        LoadedModel,
        "prepare",
        lambda *arguments: threads.append(threading.get_ident()) or prepare(*arguments),
    )

    async def main():
        async with hf.AsyncClient(small_folder, backend="local") as client:
            await client.chat("Hi", max_tokens=1)

    asyncio.run(main())
    assert len(threads) == 1
    assert threads != [threading.get_ident()]


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
class TestForks:
    @staticmethod
    def code_of(work):
        with pytest.raises(hf.UsageError) as caught:
            in_child(work)
        return caught.value.code

    def test_a_used_client_and_its_stream_are_refused_and_can_be_closed(self, small):
        with small.chat_stream("Hi", response_format=Choice(["one two"])) as stream:
            assert self.code_of(stream.final) == "forked"
            assert stream.final().text == "one two"
        assert self.code_of(lambda: ask(small, "Hi")) == "forked"
        in_child(lambda: close(small))
        assert small.chat("Hi", response_format=Choice(["a"])).text == "a"

    def test_an_unused_client_works(self, small, small_folder):
        def answer(client):
            return client.chat("Hi", response_format=Grammar(SUMS), temperature=0).text

        expected = answer(small)
        with hf.Client(small_folder, backend="local") as unused:
            assert in_child(lambda: answer(unused)) == expected

    def test_no_engine_starts_if_one_was_at_work(self, small, small_folder):
        began, may_end = threading.Event(), threading.Event()

        class Waiting(hf.Guide):
            def is_final_state(self, state):
                began.set()
                return may_end.wait(60)

        call = threading.Thread(target=small.chat, args=("Hi",), kwargs={"response_format": Waiting()})
        call.start()
        try:
            began.wait(60)
            assert self.code_of(lambda: ask(hf.Client(small_folder, backend="local"), "Hi")) == "forked"
        finally:
            may_end.set()
            call.join()
