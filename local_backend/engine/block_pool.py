"""Allocation of KV cache blocks, and the prefix cache. It deals in block numbers; the runner has the tensors.

A full block is cached under its tokens and those before it, so that other requests can share it. Blocks
that no sequence refers to stay cached until they are evicted, least recently used first.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

BLOCK_SIZE = 16
_MIN_BRANCH_BLOCKS = 2  # a shorter prefix is not worth a snapshot, and the step that ends at it
_MAX_COMPARED = 32  # blocks, for a partial match

# The id of the prefix before a block, and the block's tokens. Ids are never reused, so a key cannot match
# once the blocks before it have been evicted.
BlockKey = tuple[int, tuple[int | bytes, ...]]


class PromptImage(NamedTuple):
    """A picture that takes the place of `tokens[start:end]`. Those are the same for any picture."""

    start: int
    end: int
    digest: bytes
    """Of all that its embeddings depend on."""
    inputs: Any = None
    """What the runner needs to embed it."""


@dataclass
class BlockTable:
    """The KV cache blocks of one sequence, in order."""

    blocks: list[int] = field(default_factory=list)
    num_cached: int = 0
    prefix_id: int = 0
    long_rope: bool = False
    """Whether its keys were computed with LongRoPE's long factors."""
    images: Sequence[PromptImage] = ()
    branch: tuple[int, int] | None = None
    """For a recurrent model: the length and the id of a cached prefix that has no snapshot of its state."""

    def next_block_key(self, tokens: list[int]) -> BlockKey | None:
        """The key of the first block that is not yet in the prefix cache, if `tokens` fill it."""
        block = self.next_block(tokens)
        return (self.prefix_id, block) if len(block) == BLOCK_SIZE else None

    def next_block(self, tokens: list[int]) -> tuple[int | bytes, ...]:
        """Its tokens, with a picture's digest for each of that picture's, so that two never share a block."""
        start = self.num_cached * BLOCK_SIZE
        block: list[int | bytes] = [*tokens[start : start + BLOCK_SIZE]]
        for image in self.images:
            for at in range(max(image.start, start), min(image.end, start + len(block))):
                block[at - start] = image.digest
        return tuple(block)


class BlockPool:
    """Hands out reference-counted blocks, and finds cached prefixes."""

    def __init__(
        self, num_blocks: int, *, prefix_caching: bool = True, retention: tuple[int, int] | None = None
    ) -> None:
        """`retention` is for memory that is committed as it is used.

        With more unused blocks cached than its first number, one is evicted before a new block is taken.
        That number grows, up to its second, whenever blocks are asked for again after their eviction.
        """
        self._num_retained, self._max_retained = retention or (num_blocks, num_blocks)
        self._evicted: OrderedDict[BlockKey, int] = OrderedDict()
        """The prefix ids of the blocks that would still be cached at the greatest retention."""
        self.num_blocks = num_blocks
        self.prefix_caching = prefix_caching
        self._free_blocks = list(reversed(range(num_blocks)))
        self._ref_counts = [0] * num_blocks
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._cached: dict[BlockKey, tuple[int, int]] = {}
        self._keys: dict[int, BlockKey] = {}
        self._children: dict[int, dict[BlockKey, None]] = {}
        """The cached blocks that follow each prefix id, the newest last."""
        self._prefix_ids = itertools.count(1)

    @property
    def num_free_blocks(self) -> int:
        return len(self._free_blocks) + len(self._evictable)

    def match_prefix(
        self,
        tokens: list[int],
        *,
        long_rope: bool = False,
        images: Sequence[PromptImage] = (),
        has_snapshot: Callable[[int], bool] | None = None,
    ) -> BlockTable:
        """Take the longest cached prefix. The last token is left out, since its logits are needed.

        With `has_snapshot`, it ends at the last prefix id that has one.
        """
        # Long and short sequences start from different roots, so they never share a block.
        table = BlockTable(prefix_id=-1 if long_rope else 0, long_rope=long_rope, images=images)
        prefix, resumable = tokens[:-1], (0, table.prefix_id)
        while (key := table.next_block_key(prefix)) in self._cached:
            block, table.prefix_id = self._cached[key]
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1
            table.blocks.append(block)
            table.num_cached += 1
            if has_snapshot is None or has_snapshot(table.prefix_id):
                resumable = table.num_cached, table.prefix_id
        self._learn_from_miss(replace(table), prefix)
        if table.num_cached - resumable[0] >= _MIN_BRANCH_BLOCKS:
            table.branch = table.num_cached * BLOCK_SIZE, table.prefix_id
        table.num_cached, table.prefix_id = resumable
        self.free(table, keep=table.num_cached * BLOCK_SIZE)
        return table

    def _learn_from_miss(self, table: BlockTable, tokens: list[int]) -> None:
        num_hits = table.num_cached
        while (key := table.next_block_key(tokens)) and key in self._evicted:
            table.prefix_id, table.num_cached = self._evicted.pop(key), table.num_cached + 1
        if num_missed := table.num_cached - num_hits:  # doubled, or it would trail conversations that grow
            self._num_retained = min(2 * (self._num_retained + num_missed), self._max_retained)

    def is_cached(self, key: BlockKey) -> bool:
        return key in self._cached

    def match_partial_block(self, table: BlockTable, tokens: list[int]) -> tuple[int, int]:
        """How many tokens after the matched prefix a recently cached block begins with, and that block."""
        wanted, best = table.next_block(tokens[:-1]), (0, 0)
        for key in itertools.islice(reversed(self._children.get(table.prefix_id, {})), _MAX_COMPARED):
            common = next((at for at, token in enumerate(wanted) if token != key[1][at]), len(wanted))
            best = max(best, (common, self._cached[key][0]))
        return best

    def allocate(self, table: BlockTable, length: int) -> bool:
        """Grow `table` to hold `length` tokens, wholly or not at all."""
        needed = -(-length // BLOCK_SIZE) - len(table.blocks)
        if needed > self.num_free_blocks:
            return False
        for _ in range(needed):
            if self._free_blocks and len(self._evictable) <= self._num_retained:
                block = self._free_blocks.pop()
            else:
                block, _ = self._evictable.popitem(last=False)
                key = self._keys.pop(block)
                self._evicted[key] = self._cached[key][1]
                while len(self._evicted) > self._max_retained - self._num_retained:
                    self._evicted.popitem(last=False)
                del self._cached[key], self._children[key[0]][key]
                if not self._children[key[0]]:
                    del self._children[key[0]]
            self._ref_counts[block] = 1
            table.blocks.append(block)
        return True

    def cache_full_blocks(self, table: BlockTable, tokens: list[int], num_computed: int) -> None:
        """Add the blocks that the first `num_computed` tokens fill to the prefix cache."""
        num_full = num_computed // BLOCK_SIZE if self.prefix_caching else 0
        while table.num_cached < num_full and (key := table.next_block_key(tokens)):
            if key not in self._cached:
                block = table.blocks[table.num_cached]
                self._cached[key], self._keys[block] = (block, next(self._prefix_ids)), key
                self._children.setdefault(table.prefix_id, {})[key] = None
            table.prefix_id = self._cached[key][1]
            table.num_cached += 1

    def free(self, table: BlockTable, keep: int = 0) -> None:
        """Free all but the blocks that hold the first `keep` tokens."""
        # Last block first, so that the ends of prompts are evicted before their shared beginnings.
        while len(table.blocks) > -(-keep // BLOCK_SIZE):
            block = table.blocks.pop()
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._keys:
                    self._evictable[block] = None
                else:
                    self._free_blocks.append(block)
