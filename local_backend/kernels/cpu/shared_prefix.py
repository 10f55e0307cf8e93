"""Find the prefixes that are cheaper to read once, in place, than to gather for each sequence."""

from collections import defaultdict
from typing import NamedTuple

from local_backend.engine.block_pool import BLOCK_SIZE
from local_backend.engine.scheduler import TokenSpan


class SharedPrefix(NamedTuple):
    """KV cache blocks, and the indices of the spans that begin with them."""

    blocks: list[int]
    members: list[int]


def find_shared_prefixes(spans: list[TokenSpan], min_saving: int) -> list[SharedPrefix]:
    """Each saves `min_saving` blocks of copying or more. No span is in two."""
    prefixes = [span.blocks[: span.start // BLOCK_SIZE] for span in spans]
    candidates: list[tuple[int, SharedPrefix]] = []
    branches = [(0, list(range(len(spans))))]
    for depth, members in branches:
        first, last = min(prefixes[member] for member in members), max(prefixes[member] for member in members)
        # The common prefix of the least and the greatest is common to all.
        while depth < len(first) and first[depth] == last[depth]:
            depth += 1
        if len(members) == 1:  # a lone sequence saves a copy only of contiguous blocks
            depth = next((at for at, block in enumerate(first) if block != first[0] + at), depth)
            candidates.append((depth // 2, SharedPrefix(first[:depth], members)))
            continue
        candidates.append((depth * len(members), SharedPrefix(first[:depth], members)))
        forks = defaultdict(list)
        for member in members:
            if len(prefixes[member]) > depth:
                forks[prefixes[member][depth]].append(member)
        branches += [(depth, fork) for fork in forks.values()]
    shared, taken = [], set[int]()
    for saving, (blocks, members) in sorted(candidates, reverse=True):
        free = [member for member in members if member not in taken]
        if blocks and free and saving * len(free) >= min_saving * len(members):
            shared.append(SharedPrefix(blocks, free))
            taken.update(free)
    return shared
