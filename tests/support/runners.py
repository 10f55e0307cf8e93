"""Hold a runner to transformers' ordinary forward pass."""

import random

import torch

from local_backend.engine.block_pool import BlockPool
from local_backend.engine.scheduler import Scheduler
from local_backend.engine.sequence import DraftTokens, Sequence


@torch.inference_mode()
def assert_matches_plain_forward(runner, reference, tolerance=2e-4):
    """Prompts are chunked and share prefixes, drafts are added, and the pool is too small for all."""
    reference.set_attn_implementation("eager")
    rng = random.Random(0)
    pool = BlockPool(runner.cache_tokens // 16, prefix_caching=runner.prefix_caching)
    scheduler = Scheduler(pool, 4, 20, runner.long_rope_threshold)
    stem = rng.choices(range(3, 300), k=45)
    sequences = [
        Sequence(stem[:size] + rng.choices(range(3, 300), k=3)) for size in (35, 20, 0, 45, 44, 9, 33)
    ]
    scheduler.waiting.extend(sequences)
    compared, drafted, preempted = 0, 0, False

    def with_drafts(span):
        longer = span._replace(drafts=(DraftTokens([5]), DraftTokens([6, 7])))
        may = runner.prefix_caching and span.is_last_chunk and longer.draft_end < 56 and rng.random() < 0.5
        return longer if may and scheduler.allocate_drafts(longer) else span

    while scheduled := scheduler.schedule():
        preempted |= any(sequence.num_cached_tokens is not None for sequence in scheduler.waiting)
        spans = [with_drafts(span) for _, span in scheduled]
        states = runner.forward(spans)
        logits = iter(runner.logits(states) if len(states) else ())
        for span in spans:
            sequence = span.sequence
            for point in span.sample_offsets:
                tokens = sequence.tokens[: span.start] + span.tokens[: point + 1]
                expected = reference(torch.tensor([tokens]), use_cache=False).logits[0, -1].float()
                torch.testing.assert_close(next(logits), expected, atol=tolerance, rtol=5 * tolerance)
                compared += 1
            drafted += len(span.drafts)
            kept = span._replace(drafts=span.drafts[:1])
            if span.is_last_chunk:
                sequence.tokens += [5] * len(kept.drafts) + rng.choices(
                    range(3, 300), k=rng.choice([1, 1, 2, 7])
                )
            scheduler.mark_computed(kept)
            if len(sequence.tokens) > 55:
                scheduler.remove(sequence)
    assert compared > 30
    assert preempted
    assert any(sequence.num_cached_tokens for sequence in sequences) == bool(drafted) == runner.prefix_caching
