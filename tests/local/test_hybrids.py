"""Hybrid models in ragged batches, against transformers' ordinary forward pass."""

import asyncio
import functools
import gc
from typing import Literal

import pytest
import torch
import transformers
from pydantic import BaseModel, Field

from hfclient import AsyncClient, Client, LocalOptions, Regex
from local_backend.engine import loaded_model
from local_backend.engine.block_pool import BlockTable
from local_backend.engine.scheduler import Scheduler
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels.recurrent import RecurrentStep
from local_backend.runners import hybrid, selection
from local_backend.runners.hybrid import HybridRunner
from local_backend.runners.runner import SequentialRunner
from tests.local.test_pressure import exhaust_memory
from tests.local.test_runners import assert_works_through_a_client
from tests.support.hybrids import HYBRIDS, hybrid_config, hybrid_model, with_long_memory
from tests.support.parts import SENTENCE, save_small
from tests.support.runners import assert_matches_plain_forward

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FIVE = ["Qwen3_5Text", "Qwen3Next", "Lfm2", "GraniteMoeHybrid", "NemotronH"]
ONE_OF_EACH_KIND = ["Qwen3_5Text", "Lfm2", "NemotronH"]


class Texts:
    """Three random texts that a runner goes through, and the reference's logits at each of their tokens."""

    def __init__(self, case, dtype=torch.float32):
        self.runner = selection.choose_runner(hybrid_model(case).to(dtype), 1024, 1024)
        self.ids = torch.randint(3, 300, (3, 200), generator=torch.Generator().manual_seed(0))
        self.expected = hybrid_model(case)(self.ids, use_cache=False).logits
        self.sequences = [Sequence([], BlockTable(list(range(13 * n, 13 * n + 13)))) for n in range(3)]

    @torch.inference_mode()
    def errors(self, *ranges):
        """Runs a `(start, end)` of each text. The errors are shares of the logits' spread."""
        spans, expected = [], []
        for number, (start, end) in enumerate(ranges):
            self.sequences[number].tokens = self.ids[number, :end].tolist()
            spans.append(TokenSpan(self.sequences[number], start, end))
            expected.append(self.expected[number, end - 1])
        found, expected = self.runner.logits(self.runner.forward(spans)), torch.stack(expected)
        return (found - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1)


@pytest.mark.parametrize("case", HYBRIDS)
def test_mixed_batches_with_chunks_forced_tokens_and_preemption(case):
    runner = selection.choose_runner(hybrid_model(case), 112, 112)
    assert isinstance(runner, HybridRunner)
    assert_matches_plain_forward(runner, hybrid_model(case), tolerance=5e-4)  # Zamba2 amplifies rounding
    assert runner.num_free_slots == runner.max_sequences


def test_they_are_batched_without_fast_paths():
    runner = selection.choose_runner(hybrid_model("Qwen3_5Text"), 112, 112, fast_paths=False)
    assert isinstance(runner, HybridRunner)
    assert_matches_plain_forward(runner, hybrid_model("Qwen3_5Text"))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08)], ids=str)
@pytest.mark.parametrize("case", FIVE)
def test_long_and_short_spans_alone_and_together(case, dtype, tolerance):
    texts = Texts(case, dtype)
    assert isinstance(texts.runner, HybridRunner)
    errors = torch.cat(
        [
            texts.errors((0, 150)),
            texts.errors((150, 151)),
            texts.errors((151, 152), (0, 1), (0, 70)),
            texts.errors((152, 159), (1, 2), (70, 200)),
            texts.errors((159, 160), (2, 100)),
        ]
    )
    # In 16 bits, a text or two may be routed to other experts.
    assert errors.quantile(1 if dtype == torch.float32 else 0.75) < tolerance


@pytest.mark.parametrize("case", FIVE)
def test_these_weights_show_a_state_that_is_dropped_or_swapped(case):
    texts = Texts(case)
    texts.errors((0, 40), (0, 40), (0, 40))
    first, second, third = texts.sequences
    first.past_key_values, second.past_key_values = second.past_key_values, first.past_key_values
    # Of a scan, only its own state is dropped, and the convolution's is kept.
    with torch.inference_mode():
        texts.runner.state_cache._tensors[-1][third.past_key_values.index] = 0
    assert texts.errors((40, 41), (40, 41), (40, 41)).min() > 0.1


@pytest.mark.parametrize("case", ONE_OF_EACH_KIND)
def test_a_state_that_is_lost_or_ahead_is_rebuilt_in_pieces(case, monkeypatch):
    monkeypatch.setattr(hybrid, "_REBUILD_TOKENS", 24)
    texts, sizes = Texts(case), []
    texts.errors((0, 90), (0, 60), (0, 30))
    texts.sequences[0].past_key_values = None
    with watching_mlps(sizes.append):
        assert texts.errors((90, 91), (59, 60), (30, 33)).max() < 1e-4
    assert max(sizes) == 24
    assert texts.errors((0, 5), (60, 61), (33, 34)).max() < 1e-4


def watching_mlps(see_tokens):
    def hook(module, args, output):
        if type(module).__name__.endswith("MLP"):
            see_tokens(args[0].shape[1])

    return torch.nn.modules.module.register_module_forward_hook(hook)


def test_a_pass_that_fails_half_way_leaves_no_half_state():
    texts = Texts("Qwen3_5Text")
    texts.errors((0, 50), (0, 50), (0, 50))
    with watching_mlps(lambda tokens: tokens > 10 and exhaust_memory()):
        with pytest.raises(RuntimeError, match="memory"):
            texts.errors((50, 51), (50, 70))
        assert texts.errors((50, 51), (50, 52), (50, 51)).max() < 1e-4  # rebuilt in passes that fit
    texts.sequences[0].past_key_values = None
    with watching_mlps(lambda tokens: exhaust_memory()), pytest.raises(RuntimeError, match="memory"):
        texts.errors((51, 52))


@pytest.mark.parametrize("slots", [1, 2])
def test_state_counts_in_the_memory_budget_and_more_sequences_take_turns(monkeypatch, slots):
    # Two layers of a convolution's last 3 inputs and 4 heads' matrices; one layer's keys and values.
    slot_bytes, token_bytes = 2 * (3 * 56 + 4 * 8 * 6) * 4, 2 * 2 * 16 * 4
    monkeypatch.setattr(selection.memory, "kv_cache_budget", lambda device: 2 * slots * slot_bytes)
    runner = selection.choose_runner(hybrid_model("Qwen3_5Text"), 112, 112)
    assert runner.max_sequences == slots
    assert_matches_plain_forward(runner, hybrid_model("Qwen3_5Text"))
    assert selection.memory.tensor_bytes(runner.state_cache) == slots * slot_bytes

    budget = 100 * slot_bytes + 1000 * slots
    monkeypatch.setattr(selection.memory, "kv_cache_budget", lambda device: budget)
    runner = selection.choose_runner(hybrid_model("Qwen3_5Text"), None, 10**6)
    assert (runner.max_sequences, runner.max_snapshots) == (40, 10)
    assert runner.cache_tokens * token_bytes == pytest.approx(budget - 50 * slot_bytes, abs=16 * token_bytes)
    assert selection.memory.tensor_bytes(runner.state_cache) == slot_bytes  # the others are not yet needed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", ["Qwen3_5Text", "Lfm2", "Bamba"])
def test_the_self_check_sees_a_slot_that_is_not_continued(monkeypatch, case, dtype):
    def forgetful(cache, slots, lengths, fresh, device):
        return RecurrentStep(cache, slots, lengths, slots, device)

    monkeypatch.setattr(hybrid, "RecurrentStep", forgetful)
    with pytest.warns(RuntimeWarning, match="logits differ.*one request at a time"):
        runner = selection.choose_runner(hybrid_model(case).to(dtype), 112, 112)
    assert isinstance(runner, SequentialRunner)
    if dtype == torch.float32:
        assert_matches_plain_forward(runner, hybrid_model(case))


def test_a_layer_of_remote_code_is_not_taken_for_its_namesake():
    model = hybrid_model("Lfm2")
    layer = model.model.layers[0].conv
    layer.__class__ = type("Lfm2ShortConv", (type(layer),), {})
    with pytest.warns(RuntimeWarning, match="layers of type conv"):
        assert isinstance(selection.choose_runner(model, 112, 112), SequentialRunner)


@pytest.mark.parametrize("case", FIVE)
def test_through_a_client(tmp_path, case):
    assert_works_through_a_client(tmp_path, hybrid_model(case))


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3_5Moe"])
def test_the_published_layout_with_a_vision_tower(tmp_path, family):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = getattr(transformers, f"{family}Config")(
        text_config=hybrid_config(f"{family}Text").to_dict(), vision_config=vision
    )
    torch.manual_seed(0)
    model = with_long_memory(transformers.AutoModelForImageTextToText.from_config(config))
    assert_works_through_a_client(tmp_path, model)
    assert isinstance(selection.choose_runner(model, 112, 112), HybridRunner)


class Order(BaseModel):
    item: str = Field(min_length=4, max_length=30)
    size: Literal["small", "smaller", "large"]


CALLS = [
    (SENTENCE * 13, {"max_tokens": 6}),  # longer than a step
    ("a", {"max_tokens": 24, "logit_bias": {2: -100}}),
    (SENTENCE, {"response_format": Regex("[a-z]{3} and then, [a-z]{3} or else [0-9]{2}")}),
    (SENTENCE * 2, {"n": 3, "temperature": 1, "seed": 1, "max_tokens": 6}),
    ("b", {"response_format": Order, "confidence": True, "max_tokens": 200}),
    ("c", {"response_format": Order, "on_limit": "close", "max_tokens": 36}),
]


async def ask(client, prompt, settings):
    result = await client.chat(prompt, show_schema=False, **settings)
    evidence = (result.evidence or {}).values() if "confidence" in settings else ()
    scores = [score for one in evidence for score in (one.confidence, *(one.options or {}).values())]
    return [choice.message.content for choice in result.choices], result.meta.closed, scores


async def leave_early(client):
    async with client.text_generation_stream(SENTENCE, max_tokens=200, logit_bias={2: -100}) as stream:
        await anext(aiter(stream))


@pytest.mark.parametrize("case", ONE_OF_EACH_KIND)
def test_callers_of_every_kind_get_what_the_plain_forward_pass_gives(tmp_path, monkeypatch, case):
    save_small(tmp_path, hybrid_model(case))
    runners, preempted, preempt = [], [], Scheduler._preempt

    def plain(model, *args, **options):
        return SequentialRunner(model, 1024, caches=False, chunks=False, positions=False)

    def recorded(*args, **options):
        runners.append(selection.choose_runner(*args, **options))
        return runners[-1]

    async def main(choose, leavers):
        monkeypatch.setattr(loaded_model, "choose_runner", choose)
        options = LocalOptions(cache_tokens=384, max_batch=4)
        async with AsyncClient(tmp_path, backend="local", local=options) as client:
            calls = [ask(client, *call) for call in CALLS]
            answers = await asyncio.gather(*calls, *(leave_early(client) for _ in range(leavers)))
            # Two that outgrow the cache together, so that one is preempted.
            grow = functools.partial(ask, client, settings={"max_tokens": 20, "logit_bias": {2: -100}})
            return answers[: len(CALLS)] + await asyncio.gather(grow("#" * 180), grow("%" * 180))

    expected = asyncio.run(main(plain, 0))
    monkeypatch.setattr(Scheduler, "_preempt", lambda self, one: (preempted.append(1), preempt(self, one)))
    found = asyncio.run(main(recorded, 2))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours[:2] == theirs[:2]
        assert ours[2] == pytest.approx(theirs[2], rel=1e-2)
    assert preempted
    assert len(expected[4][2]) == 5
    assert expected[5][1]
    assert isinstance(runners[0], HybridRunner)


@pytest.mark.parametrize("case", ONE_OF_EACH_KIND)
def test_a_shared_prefix_is_computed_twice_and_then_starts_from_a_snapshot(tmp_path, monkeypatch, case):
    save_small(tmp_path, hybrid_model(case))
    # The longest takes more than a step, and the last two leave the first at other places.
    stems = [SENTENCE * 14, SENTENCE * 5 + "#" * 70, "%" + SENTENCE * 3]

    async def main(max_snapshots):
        monkeypatch.setattr(selection, "_MAX_SNAPSHOTS", max_snapshots)
        async with AsyncClient(tmp_path, backend="local", local=LocalOptions(cache_tokens=2048)) as client:
            results = []
            for stem in stems * 2:
                calls = [client.chat(f"{stem}{end}", max_tokens=5, logprobs=True) for end in "abcde"]
                results += await asyncio.gather(*calls)
        logprobs = [one.logprob for result in results for one in result.choices[0].logprobs.content]
        return logprobs, [result.usage.prompt_tokens_details.cached_tokens for result in results]

    expected, cached = asyncio.run(main(0))
    assert not any(cached)
    for max_snapshots in (1, 32):
        found, cached = asyncio.run(main(max_snapshots))
        assert found == pytest.approx(expected, abs=1e-3)
        assert sum(count > 256 for count in cached[:5]) == 3
        assert all(cached[15:]) == (max_snapshots > 1)


def test_slots_are_reused_without_the_garbage_collector(tmp_path, monkeypatch):
    used, advance = set(), HybridRunner._advance

    def watched(runner, spans):
        used.update(span.sequence.past_key_values.index for span in spans)
        return advance(runner, spans)

    with Client(save_small(tmp_path, hybrid_model("Lfm2")), backend="local") as client:
        first = client.text_generation("a", max_tokens=4).text
        monkeypatch.setattr(HybridRunner, "_advance", watched)
        gc.disable()
        try:
            for prompt in "bcdef":
                client.text_generation(prompt, max_tokens=4)
            assert client.text_generation("a", max_tokens=4).text == first
        finally:
            gc.enable()
    assert used <= {0, 1}


def test_a_client_in_bfloat16_batches_and_scores_as_transformers_does(tmp_path):
    save_small(tmp_path, reference := hybrid_model("Qwen3_5Text"))
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(SENTENCE)
    with Client(tmp_path, backend="local", local=LocalOptions(dtype="bfloat16")) as client:
        tokens = list(client.text_generation_stream(SENTENCE, max_tokens=20, logprobs=True).tokens())
    logprobs = reference(torch.tensor([ids + [token.id for token in tokens]])).logits[0].log_softmax(1)
    errors = [abs(token.logprob - logprobs[len(ids) - 1 + at, token.id]) for at, token in enumerate(tokens)]
    assert len(errors) == 20
    assert torch.stack(errors).mean() < 0.1
