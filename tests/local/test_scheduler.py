"""The scheduler and the block pool, with no model."""

import random

import pytest

from local_backend.engine.block_pool import BLOCK_SIZE, BlockPool
from local_backend.engine.scheduler import Scheduler, Sequence


def step(scheduler):
    scheduled = scheduler.schedule()
    for _, span in scheduled:
        scheduler.mark_computed(span)
    return [(span.start, span.end) for _, span in scheduled]


def test_simultaneous_requests_compute_a_shared_prefix_once():
    scheduler = Scheduler(BlockPool(64), max_batch=8, max_step_tokens=512)
    scheduler.waiting.extend(Sequence([*range(40), 100 + number]) for number in range(3))
    assert step(scheduler) == [(0, 41)]
    assert step(scheduler) == [(32, 41), (32, 41)]


def test_a_long_prompt_does_not_stop_a_running_stream():
    scheduler = Scheduler(BlockPool(64), max_batch=8, max_step_tokens=32)
    running = Sequence([1, 2])
    scheduler.waiting.extend([running, Sequence(list(range(500)))])
    step(scheduler)
    running.tokens.append(3)
    assert step(scheduler) == [(2, 3), (30, 61)]


@pytest.mark.parametrize("seed", range(10))
def test_under_pressure_every_sequence_reads_its_own_prefix_and_no_block_leaks(seed):
    rng, pool = random.Random(seed), BlockPool(12)

    def copy_block(source, target):
        memory.update({(target, at): memory[source, at] for at in range(BLOCK_SIZE)})

    scheduler = Scheduler(pool, max_batch=5, max_step_tokens=24, copy_block=copy_block if seed % 2 else None)
    stems = [rng.choices(range(2), k=70) for _ in range(3)]
    lengths = {
        Sequence(rng.choice(stems)[: rng.randint(1, 70)]): rng.randint(70, 12 * BLOCK_SIZE) for _ in range(30)
    }
    scheduler.waiting.extend(lengths)
    memory = {}  # for each slot, the whole prefix that its contents depend on

    while scheduler.running or scheduler.waiting:
        scheduled = scheduler.schedule()
        assert 0 < sum(span.end - span.start for _, span in scheduled) <= 24
        assert len(scheduler.running) <= 5
        for sequence, span in scheduled:
            for at in range(span.end):
                slot = sequence.block_table.blocks[at // BLOCK_SIZE], at % BLOCK_SIZE
                if at >= span.start:
                    memory[slot] = sequence.tokens[: at + 1]
                assert memory[slot] == sequence.tokens[: at + 1]
            scheduler.mark_computed(span)
        for sequence in list(scheduler.running):
            if not sequence.num_pending:
                sequence.tokens += rng.choices(range(2), k=rng.randint(1, 9))
            if len(sequence.tokens) >= lengths[sequence] or rng.random() < 0.01:
                scheduler.remove(sequence)

    assert pool.num_free_blocks == pool.num_blocks
    assert any(sequence.num_cached_tokens for sequence in lengths)


def test_a_long_queue_adds_nothing_to_a_step_and_forgets_what_was_cancelled():
    class Watched(Sequence):
        looks = 0

        def __getattribute__(self, name):
            Watched.looks += 1
            return super().__getattribute__(name)

    def looks_in_400_steps(queued):
        scheduler = Scheduler(BlockPool(256), max_batch=8, max_step_tokens=32)
        scheduler.waiting.extend(Watched([number]) for number in range(queued))
        scheduler.waiting[-1].finished, Watched.looks = True, 0
        for _ in range(400):
            step(scheduler)
            for sequence in scheduler.running:
                sequence.tokens.append(0)
        assert len(scheduler.waiting) == queued - 8 - 1
        return Watched.looks

    assert looks_in_400_steps(3000) < 1.1 * looks_in_400_steps(20)
