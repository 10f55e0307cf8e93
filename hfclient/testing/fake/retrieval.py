"""A fake embedding model and reranker. Texts are near to the extent that they share words."""

import math
import re
import zlib

DIMENSIONS = 64


def embed(text: str, dimensions: int | None = None) -> list[float]:
    """A hashed bag of words, of length 1."""
    vector = [0.01] * (dimensions or DIMENSIONS)
    for word in re.findall(r"\w+", text.lower()):
        vector[zlib.crc32(word.encode()) % len(vector)] += 1
    norm = math.hypot(*vector)
    return [number / norm for number in vector]


def relevance(query: str, document: str) -> float:
    """Above 0 and below 1."""
    cosine = sum(left * right for left, right in zip(embed(query), embed(document), strict=True))
    return 0.01 + 0.98 * cosine
