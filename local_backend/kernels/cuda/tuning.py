"""Block sizes for the attention kernel, from the shape of a head and the card.

The rules come from the shared memory and register spills of compiled kernels, and not from timings.
"""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    """What the choice needs to know of a GPU."""

    major: int
    """Its compute capability's first digit."""
    shared_memory: int
    """The most bytes that one program may have."""


class KernelConfig(NamedTuple):
    """A program's rows of queries, the keys that it takes at a time, its warps and its pipeline's stages."""

    rows: int
    keys: int
    warps: int
    stages: int


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return Card(8, 99 * 1024)
    properties = torch.cuda.get_device_properties(device)
    usual = properties.shared_memory_per_block  # AMD's cards have no more to opt in to
    return Card(properties.major, getattr(properties, "shared_memory_per_block_optin", usual))


def padded_size(size: int, least: int = 16) -> int:
    """Triton's shapes are powers of two, and a matrix product needs 16."""
    return max(least, 1 << (size - 1).bit_length())


@functools.cache
def kernel_configs(rows: int, key: int, value: int, itemsize: int, card: Card) -> list[KernelConfig]:
    """For a tile of `rows`: the best that should fit the card, and then ever smaller ones."""
    key, value = padded_size(key), padded_size(value)
    width = max(key, value) * itemsize

    def is_async(rows: int) -> bool:
        """Whether the products are Hopper's, which read their operands from shared memory."""
        return card.major in (9, 10) and itemsize == 2 and rows >= 64

    def shared_memory(config: KernelConfig) -> int:
        # The block table is loaded before the keys that it points to, so a buffer takes two stages.
        buffers = max(1, (config.stages - 1) // 2 + is_async(config.rows))
        elements = config.rows * (key + config.keys) + buffers * config.keys * (key + value)
        return elements * itemsize + 32 * config.keys

    def double_buffered(rows: int, keys: int) -> KernelConfig:
        return KernelConfig(rows, keys, 8 if rows * width >= 2**15 else 4, 3 if is_async(rows) else 5)

    # The accumulator must fit in registers, which float32 shares with operands, as it has no tensor cores.
    # More than 64 rows would fit for small heads, but a decoding stream in a mixed step pays for them all.
    rows = min(padded_size(rows), 128 // itemsize, max(16, 2**16 // itemsize // width))
    config = double_buffered(rows, min(64, max(16, 2**15 // itemsize // width)))
    spills = rows * width >= 2**14 and not is_async(rows)
    if config.keys == 64 and (spills or 2 * shared_memory(config) > card.shared_memory):
        config = double_buffered(rows, 32)  # two programs on a multiprocessor hide each other's waits

    configs = [config, config._replace(stages=3)]
    while (config := configs[-1]).keys > 16 or config.rows > 16:
        configs.append(config._replace(keys=max(16, config.keys // 2), rows=max(16, config.rows // 2)))
    fitting = [config for config in dict.fromkeys(configs) if shared_memory(config) <= card.shared_memory]
    return [*fitting, config._replace(stages=1)]
