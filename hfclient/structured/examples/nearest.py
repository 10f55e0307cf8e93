"""Find the texts that are most like a query, by the cosine of TF-IDF vectors over an inverted index."""

import bisect
import heapq
import itertools
import math
import unicodedata
from collections import defaultdict

from hfclient.structured.quotes.source import units

_STEM = 4  # letters, so that inflected forms of a word meet
_MAX_CHARACTERS = 4_000  # of one text
_MAX_POSTINGS = 20_000  # for one query. Rare features come first, and common ones say little
_MAX_RERANKED = 50
_COVERED = 0.5  # what a feature still counts once a chosen text has it


class LexicalIndex:
    """Its features are words, their beginnings, and pairs of words. In CJK, a word is a character."""

    def __init__(self, texts: list[str]) -> None:
        features = [_features(text) for text in texts]
        postings = defaultdict(list)
        for index, found in enumerate(features):
            for feature in found:
                postings[feature].append(index)
        self._postings: dict[str, list[int]] = dict(postings)
        self._weights = {one: math.log(1 + len(texts) / len(found)) for one, found in postings.items()}
        self._norms = [math.sqrt(math.fsum(map(self._weights.__getitem__, one))) for one in features]

    def nearest(self, text: str, count: int) -> list[int]:
        """Indices, the nearest first. Each next one favours the words that those before it lack.

        Ties, and texts that share nothing with the query, come in their order.
        """
        weights = {one: self._weights[one] for one in _features(text) if one in self._weights}
        ranked = self._ranked(weights, max(count, _MAX_RERANKED))
        shared = {
            index: [one for one in weights if self._has(index, one)] for index in ranked[:_MAX_RERANKED]
        }
        chosen: list[int] = []
        while shared and len(chosen) < count:
            scores = {
                i: math.fsum(map(weights.__getitem__, found)) / self._norms[i] for i, found in shared.items()
            }
            chosen.append(best := max(scores, key=lambda index: (scores[index], -index)))
            for feature in shared.pop(best):
                weights[feature] *= _COVERED
        taken = set(ranked)
        unrelated = (index for index in range(len(self._norms)) if index not in taken)
        return list(itertools.islice(itertools.chain(chosen, ranked[_MAX_RERANKED:], unrelated), count))

    def _has(self, index: int, feature: str) -> bool:
        postings = self._postings[feature]
        return postings[bisect.bisect_right(postings, index) - 1] == index

    def _ranked(self, weights: dict[str, float], count: int) -> list[int]:
        scores: defaultdict[int, float] = defaultdict(float)
        visited = 0
        for feature in sorted(weights, key=lambda one: (-weights[one], one)):
            if visited > _MAX_POSTINGS:
                break
            visited += len(self._postings[feature])
            for index in self._postings[feature]:
                scores[index] += weights[feature]
        return heapq.nsmallest(count, scores, key=lambda index: (-scores[index] / self._norms[index], index))


def _features(text: str) -> set[str]:
    written = units(unicodedata.normalize("NFKC", text[:_MAX_CHARACTERS]))
    written = [unit for unit in written if unit[0].isalnum() or not unit.isascii()]
    words = [word.casefold() for word in written]
    stems = [f"{word[:_STEM]}-" for word in words if len(word) >= _STEM]
    # In pairs, any name is like any other, and so is any number: "in Oslo" meets "in Lima".
    shapes = [
        "#" if word[0].isdigit() else "A" if word.istitle() else word.casefold() for word in written[1:]
    ]
    return {
        *words,
        *stems,
        *map(" ".join, itertools.pairwise(["^", *words[:1], *shapes, "$"] if words else [])),
    }
