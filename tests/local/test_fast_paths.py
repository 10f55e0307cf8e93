"""Each fast path against the plain one, and what happens when it is broken."""

import itertools
import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hfclient as hf
from hfclient import Client, LocalOptions
from local_backend.constraints.grammar import MatcherCache
from local_backend.engine.block_pool import BLOCK_SIZE, BlockPool
from local_backend.engine.request import RequestState
from local_backend.engine.scheduler import Scheduler
from local_backend.engine.sequence import Sequence
from local_backend.runners import fused_llama, selection
from local_backend.tokenizer.vocabulary import Vocabulary
from tests.support.parts import MODEL, ROOT, random_model, save_small, small_tokenizer
from tests.support.runners import assert_matches_plain_forward

TICKETS = json.loads((ROOT / "tests/data/tickets.json").read_text(encoding="utf-8"))
PLAIN = LocalOptions(fast_paths=False)


@pytest.fixture
def drafts(monkeypatch):
    """Counts the drafts that were run, and those that were accepted."""
    counts, accept = Counter(), RequestState.accept

    def counting(request, sampled, sent, proposer):
        accepted = accept(request, sampled, sent, proposer)
        counts.update(sent=len(sent), accepted=accepted)
        return accepted

    monkeypatch.setattr(RequestState, "accept", counting)
    return counts


def test_real_weights_give_the_same_answers_and_log_probabilities(smol, drafts):
    def ask(client, number):
        chat = [("system", TICKETS["system"]), ("user", TICKETS["items"][number]["text"])]
        settings = {"temperature": 0.8, "seed": 1, "repetition_penalty": 1.1} if number % 2 else {}
        messages = [{"role": role, "content": text} for role, text in chat]
        result = client.chat(messages, response_format=TICKETS["schema"], top_logprobs=2, **settings)
        tokens = result.choices[0].logprobs.content
        return result.text, [other.logprob for token in tokens for other in (token, *token.top_logprobs)]

    with Client(MODEL, backend="local", local=PLAIN) as plain, ThreadPoolExecutor(4) as pool:
        expected = list(pool.map(ask, [plain] * 4, range(4)))
        assert drafts["sent"] == 0
        found = [ask(smol, 0), ask(smol, 1), *pool.map(ask, [smol] * 2, range(2, 4))]
    assert 20 < drafts["accepted"] < drafts["sent"]
    for (text, logprobs), (plain_text, plain_logprobs) in zip(found, expected, strict=True):
        assert text == plain_text
        assert logprobs == pytest.approx(plain_logprobs, abs=2e-3)


NUMBERS = {"type": "array", "items": {"enum": [12, 123, "ab", "abc", True]}, "minItems": 5, "maxItems": 9}


@pytest.mark.parametrize(
    "settings",
    [
        {"logit_bias": dict.fromkeys((70, 71, 72), 8)},
        {"logit_bias": {70: 9, 71: 9}, "frequency_penalty": 0.2, "presence_penalty": 1, "stop": "ddddddd"},
        {"response_format": hf.Regex("([ab]{2}--[ab]){8}"), "repetition_penalty": 1.3},
        {"response_format": NUMBERS},
        {"response_format": hf.Grammar('start: word "!"\nword[max_tokens=9]: /[ab]+/'), "top_k": 2},
    ],
    ids=["free", "penalised", "regex", "schema", "one-way grammar"],
)
def test_speculative_decoding_changes_no_token(small_folder, drafts, settings):
    def texts(options):
        with Client(small_folder, backend="local", local=options) as client:
            for seed in range(6):
                limit = 90 if "response_format" in settings else 20 + seed
                more = {"seed": seed, "temperature": seed % 3, "max_tokens": limit}
                result = client.text_generation("abba [12, 123] ddee", **settings, **more)
                yield result.text, result.finish_reason, result.usage.completion_tokens

    assert list(texts(None)) == list(texts(PLAIN))
    if isinstance(settings.get("response_format"), hf.Grammar):
        assert drafts["sent"] == 0
    else:
        assert 0 < drafts["accepted"] < drafts["sent"]


def test_speculative_decoding_leaves_the_distribution_as_it_is(tmp_path, drafts):
    model, length, count = random_model(initializer_range=0.1), 3, 800
    save_small(tmp_path, model)
    with Client(tmp_path, backend="local", local=LocalOptions(max_batch=1)) as client:
        settings = {"response_format": hf.Regex(f"[#$]{{{length}}}"), "temperature": 1}
        results = [
            client.text_generation("#$$#$#", n=100, seed=seed, **settings) for seed in range(count // 100)
        ]
    seen = Counter(choice.text for result in results for choice in result.choices)
    assert len(seen) == 2**length
    assert count / 8 < drafts["accepted"] < drafts["sent"]
    ids, misfit = {"#": 5, "$": 6}, 0
    for text, times in seen.items():
        with torch.no_grad():
            logits = model(torch.tensor([[ids[sign] for sign in "#$$#$#" + text]])).logits[0, 5:-1, 5:7]
        chances = [
            float(request[ids[sign] - 5]) for request, sign in zip(logits.softmax(-1), text, strict=True)
        ]
        misfit += (times - count * math.prod(chances)) ** 2 / (count * math.prod(chances))
    assert misfit < 24.3  # chi-squared with 7 degrees of freedom, at 0.001


def test_a_draft_that_breaks_the_grammar_does_the_reply_no_harm():
    vocabulary = Vocabulary(small_tokenizer(), 300, {2})
    constraint = MatcherCache(vocabulary).compile(hf.Regex("[#$]{2}"))[0]()
    constraint.accept_token(5)
    expected = constraint.bitmask().tolist()
    with constraint.lookahead():
        assert constraint.accept_draft(99) is None
        assert not constraint.bitmask().any()
    assert constraint.bitmask().tolist() == expected
    constraint.accept_token(6)
    assert constraint.next_step() is None


def test_a_long_text_gets_the_same_tokens():
    tokenizer, text = small_tokenizer(), "Café, ab c. " * 2000
    assert Vocabulary(tokenizer, 300, {2}).encode(text) == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("fault", [lambda states: states * 0.9, None], ids=["wrong", "missing"])
def test_broken_fused_layers_fall_back_with_a_warning(monkeypatch, fault):
    """They run where the CPU's kernels do not, as in 16-bit arithmetic."""
    states = fused_llama.FusedLlama.hidden_states
    monkeypatch.setattr(fused_llama.FusedLlama, "hidden_states", lambda *given: fault(states(*given)))
    with pytest.warns(RuntimeWarning, match="without the fused Llama layers") as caught:
        runner = selection.choose_runner(random_model("Llama").half(), 112, 112)
    assert len(caught) == 1
    assert_matches_plain_forward(runner, random_model("Llama").half(), tolerance=0.02)


@pytest.mark.parametrize(("length", "beside_decoding", "alone"), [(200, 27, 200), (5000, 14, 256)])
def test_a_long_prompt_makes_a_step_only_a_few_times_as_long(length, beside_decoding, alone):
    scheduler = Scheduler(BlockPool(400), max_batch=8, max_step_tokens=256, step_overhead=8)
    decoding = Sequence([1, 2])
    scheduler.waiting.append(decoding)
    scheduler.mark_computed(scheduler.schedule()[0][1])
    scheduler.waiting.append(Sequence(list(range(length))))
    decoding.tokens.append(3)
    assert [span.end - span.start for _, span in scheduler.schedule()] == [1, beside_decoding]
    decoding.finished = True
    assert [span.end - span.start for _, span in scheduler.schedule()] == [alone]


def test_old_blocks_are_evicted_before_more_memory_is_touched():
    pool, touched = BlockPool(1000, retention=(10, 100)), set()
    for number in range(100):
        block_table = pool.match_prefix(tokens := [0] * 32 + [number + 1] * 33)
        assert len(block_table.blocks) == (2 if number else 0)
        pool.allocate(block_table, len(tokens))
        pool.cache_full_blocks(block_table, tokens, len(tokens))
        touched.update(block_table.blocks)
        pool.free(block_table)
    assert len(touched) <= 16


@pytest.mark.parametrize(("most", "hits"), [(100, [0, 1, 6, 6]), (12, [0, 0, 0, 0])])
def test_the_cache_grows_to_hold_prompts_that_come_back(most, hits):
    pool, touched, found = BlockPool(1000, retention=(2, most)), set(), []
    for _ in hits:
        found.append(0)
        for number in range(6):
            block_table = pool.match_prefix(tokens := [number] * (5 * BLOCK_SIZE + 1))
            found[-1] += len(block_table.blocks) == 5
            pool.allocate(block_table, len(tokens))
            pool.cache_full_blocks(block_table, tokens, len(tokens))
            touched.update(block_table.blocks)
            pool.free(block_table)
    assert found == hits
    assert len(touched) <= min(most, 30) + 7


@pytest.mark.parametrize("users", [2, 4])
def test_the_cache_keeps_up_with_conversations_that_grow(users):
    pool, chats, misses = BlockPool(8000, retention=(7, 1000)), [[user] * 32 for user in range(users)], 0
    for _, chat in itertools.product(range(10), chats):
        block_table = pool.match_prefix(chat)
        misses += len(chat) - len(block_table.blocks) * BLOCK_SIZE > 32
        chat += [9] * 352
        pool.allocate(block_table, len(chat))
        pool.cache_full_blocks(block_table, chat, len(chat) - 32)
        pool.free(block_table)
    assert 0 < misses <= 5
