"""Find the texts that are most like a query: the cosine of TF-IDF vectors, over an inverted index."""

import heapq
import itertools
import math
import unicodedata
from collections import defaultdict

from hfclient.structured.quotes.source import units

_STEM = 4  # letters, so that inflected forms of a word meet
_MAX_CHARACTERS = 4_000  # of one text
_MAX_POSTINGS = 20_000  # for one query. Rare features come first, and common ones say little


class LexicalIndex:
    """Its features are words, their beginnings, and pairs of words. In CJK, a word is a character."""

    def __init__(self, texts: list[str]) -> None:
        features = [_features(text) for text in texts]
        postings = defaultdict(list)
        for index, found in enumerate(features):
            for feature in found:
                postings[feature].append(index)
        self._postings: dict[str, list[int]] = dict(postings)
        self._weights = {one: math.log(1 + len(texts) / len(found)) ** 2 for one, found in postings.items()}
        self._norms = [math.sqrt(math.fsum(map(self._weights.__getitem__, one))) for one in features]

    def nearest(self, text: str, count: int) -> list[int]:
        """Indices, the nearest first. Ties, and texts that share nothing with it, come in their order."""
        shared = sorted((len(self._postings[one]), one) for one in _features(text) if one in self._postings)
        scores: defaultdict[int, float] = defaultdict(float)
        visited = 0
        for size, feature in shared:
            if visited > _MAX_POSTINGS:
                break
            visited, weight = visited + size, self._weights[feature]
            for index in self._postings[feature]:
                scores[index] += weight
        best = heapq.nsmallest(count, scores, key=lambda index: (-scores[index] / self._norms[index], index))
        others = (index for index in range(len(self._norms)) if index not in scores)
        return [*best, *itertools.islice(others, count - len(best))]


def _features(text: str) -> set[str]:
    folded = unicodedata.normalize("NFKC", text[:_MAX_CHARACTERS]).casefold()
    words = [unit for unit in units(folded) if unit[0].isalnum() or not unit.isascii()]
    stems = [f"{word[:_STEM]}-" for word in words if len(word) >= _STEM]
    return {*words, *stems, *map(" ".join, itertools.pairwise(words))}
