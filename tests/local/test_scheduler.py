"""The scheduler and the block pool, with no model."""

import random

import pytest

from local_backend.engine.block_pool import BLOCK_SIZE, BlockPool
from local_backend.engine.fairness import ChoiceGroup
from local_backend.engine.scheduler import Scheduler
from local_backend.engine.sequence import Sequence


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


def add_call(scheduler, tokens, n=1):
    group = ChoiceGroup(n)
    choices = [Sequence(list(tokens), group=group) for _ in range(n)]
    for choice in choices:
        scheduler.add(choice)
    return choices


def decode(scheduler):
    """One step. Returns how many tokens each sequence had in it."""
    counts = {}
    for sequence, span in scheduler.schedule():
        scheduler.mark_computed(span)
        counts[sequence] = span.num_tokens
        if span.is_last_chunk:
            sequence.tokens.append(0)
    return counts


@pytest.mark.parametrize("blocks", [64, 1000])
def test_many_choices_give_way_to_other_calls_and_then_take_the_batch_again(blocks):
    scheduler = Scheduler(BlockPool(blocks), max_batch=64, max_step_tokens=256, step_overhead=8)
    choices = add_call(scheduler, [1], n=128)
    assert len(decode(scheduler)) == 64
    chats = [add_call(scheduler, [2, number])[0] for number in range(32)]
    for _ in range(5):
        counts = decode(scheduler)
        assert counts.keys() >= set(chats)
        assert 0 < len(counts.keys() & choices) <= 16
    for chat in chats:
        chat.finished = True
    decode(scheduler)
    assert len(decode(scheduler)) == 64


@pytest.mark.parametrize("blocks", [251, 1000])
def test_a_long_prompt_gives_way_to_short_ones_and_is_still_read(blocks):
    scheduler = Scheduler(BlockPool(blocks), max_batch=64, max_step_tokens=256, step_overhead=8)
    [long] = add_call(scheduler, range(4000))
    assert decode(scheduler) == {long: 256}
    for start in range(0, 64, 8):
        chats = [add_call(scheduler, [-number] * 5)[0] for number in range(start, start + 8)]
        for _ in range(3):
            counts = decode(scheduler)
            assert counts.keys() == {long, *chats}
            assert counts[long] <= 8
        for chat in chats:
            chat.finished = True
    assert decode(scheduler) == {long: 256}


def test_calls_of_like_size_are_not_held_back():
    scheduler = Scheduler(BlockPool(1000), max_batch=64, max_step_tokens=256, step_overhead=8)
    for number in range(2):
        add_call(scheduler, [number], n=32)
    assert len(decode(scheduler)) == 64
    scheduler = Scheduler(BlockPool(1000), max_batch=64, max_step_tokens=256, step_overhead=8)
    for number in range(4):
        add_call(scheduler, [number] * 2000)
    assert sum(decode(scheduler).values()) == 256


@pytest.mark.parametrize("seed", range(24))
def test_under_pressure_every_sequence_reads_its_own_prefix_and_no_block_leaks(seed):
    rng, pool = random.Random(seed), BlockPool(12)

    def copy_block(source, target):
        memory.update({(target, at): memory[source, at] for at in range(BLOCK_SIZE)})

    scheduler = Scheduler(pool, max_batch=5, max_step_tokens=24, copy_block=copy_block if seed % 2 else None)
    scheduler.step_overhead = rng.choice([None, 2])
    stems = [rng.choices(range(2), k=150) for _ in range(3)]
    calls = [
        (rng.choice(stems)[: rng.choice([1, 9, 20, 70, 150])], rng.choice([1, 1, 1, 7])) for _ in range(12)
    ]
    lengths = {}
    memory = {}  # for each slot, the whole prefix that its contents depend on

    while calls or scheduler.sequences:
        while calls and rng.random() < 0.2:
            for sequence in add_call(scheduler, *calls.pop()):
                lengths[sequence] = rng.randint(len(sequence.tokens) + 1, 12 * BLOCK_SIZE)
        for sequence in scheduler.sequences:
            sequence.ready = rng.random() < 0.98
            sequence.finished |= rng.random() < 0.001
        scheduled = scheduler.schedule()
        assert sum(span.end - span.start for _, span in scheduled) <= 24
        assert len(scheduled) <= 5
        assert all(sequence.ready and not sequence.finished for sequence, _ in scheduled)
        assert (
            scheduled
            or not scheduler.sequences
            or any(not s.ready or s.finished for s in scheduler.sequences)
        )
        for sequence, span in scheduled:
            for at in range(span.end):
                slot = sequence.block_table.blocks[at // BLOCK_SIZE], at % BLOCK_SIZE
                if at >= span.start:
                    memory[slot] = sequence.tokens[: at + 1]
                assert memory[slot] == sequence.tokens[: at + 1]
            scheduler.mark_computed(span)
            if not sequence.num_pending:
                sequence.tokens += rng.choices(range(2), k=rng.randint(1, 9))
                sequence.finished = len(sequence.tokens) >= lengths[sequence]

    assert all(sequence.finished for sequence in lengths)
    assert pool.num_free_blocks == pool.num_blocks
    assert any(sequence.num_cached_tokens for sequence in lengths)


class Snapshots(dict):
    """A state is the tokens that it has consumed."""

    has_snapshot, load_snapshot = dict.__contains__, dict.__getitem__

    def __bool__(self):
        return True

    def save_snapshot(self, prefix_id, sequence):
        if len(self) == 2:
            del self[next(iter(self))]
        self[prefix_id] = sequence.past_key_values


def test_choices_do_not_queue_for_a_prefix_too_short_for_a_snapshot():
    scheduler = Scheduler(BlockPool(30), max_batch=8, max_step_tokens=256, snapshots=Snapshots())
    add_call(scheduler, list(range(28)), 8)
    scheduler.mark_computed(scheduler.schedule()[0][1])
    assert len(scheduler.schedule()) == 7


@pytest.mark.parametrize("seed", range(12))
def test_a_recurrent_sequence_starts_only_from_its_own_state(seed):
    rng, pool = random.Random(seed), BlockPool(30)
    scheduler = Scheduler(pool, max_batch=4, max_step_tokens=40, snapshots=Snapshots())
    stems = [rng.choices(range(2), k=150) for _ in range(2)]
    calls = [(rng.choice(stems)[: rng.choice([9, 50, 70, 150])], rng.choice([1, 1, 3])) for _ in range(20)]
    sequences = []
    while calls or scheduler.sequences:
        while calls and rng.random() < 0.2:
            sequences += add_call(scheduler, *calls.pop())
        scheduled = scheduler.schedule()
        assert scheduled or not scheduler.sequences
        for sequence, span in scheduled:
            assert (sequence.past_key_values or []) == sequence.tokens[: span.start]
            sequence.past_key_values = sequence.tokens[: span.end]
            scheduler.mark_computed(span)
            if not sequence.num_pending:
                sequence.tokens += rng.choices(range(2), k=rng.randint(1, 20))
                sequence.finished = len(sequence.tokens) > 170
    assert pool.num_free_blocks == pool.num_blocks
    assert any(sequence.num_cached_tokens for sequence in sequences)


@pytest.mark.parametrize("seed", range(8))
def test_the_shortcut_for_decode_schedules_what_the_full_scheduler_does(seed):
    def run(has_shortcut):
        rng, scheduler = random.Random(seed), Scheduler(BlockPool(num_blocks), 4, 40, step_overhead=2)
        shortcut, taken, steps = scheduler._schedule_decode, [], []
        scheduler._schedule_decode = lambda: (
            (taken.append(shortcut()), taken[-1])[1] if has_shortcut else None
        )
        sequences = [one for size in (3, 70, 9, 20, 5, 30) for one in add_call(scheduler, [size] * size, 1)]
        sequences += add_call(scheduler, [1] * 8, 6)
        while scheduler.sequences:
            spans = sorted((sequences.index(one), span) for one, span in scheduler.schedule())
            steps.append([(number, span.start, span.end) for number, span in spans])
            for _, span in spans:
                scheduler.mark_computed(span)
                if not (sequence := span.sequence).num_pending:
                    sequence.tokens += [7] * rng.choice([1, 1, 1, 1, 9, 20])
                    sequence.finished = len(sequence.tokens) > 120
        return steps, any(taken)

    num_blocks = 14 + 4 * seed
    assert run(has_shortcut=True) == (run(has_shortcut=False)[0], True)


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
