"""Local `embed` and `rerank` against sentence-transformers, on texts of mixed length, on the CPU.

The two take turns in one process, with the same threads, after a warm-up. Times are medians of the rounds,
and the ratio is the median of each round's own. The texts are passages of Python's language reference.
"""

import argparse
import math
import random
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from hfclient import Client, LocalOptions

QUERY = "How does a class decide which method to call?"
FEWEST_WORDS, MOST_WORDS = 4, 120
WARM_UP = 32

Contender = Callable[[list[str]], Any]


def passages(count: int) -> list[str]:
    """Their lengths are spread evenly on a log scale, so that there are as many phrases as paragraphs."""
    words = [
        word for topic in sorted(topics) for word in topics[topic].split() if word.rstrip(".,").isalpha()
    ]
    rng, texts = random.Random(0), []
    for _ in range(count):
        size = round(math.exp(rng.uniform(math.log(FEWEST_WORDS), math.log(MOST_WORDS))))
        start = rng.randrange(len(words) - size)
        texts.append(" ".join(words[start : start + size]))
    return texts


def compare(label: str, ours: Contender, theirs: Contender, texts: list[str], rounds: int) -> None:
    contenders = [ours, theirs]
    wall: list[list[float]] = [[], []]
    cpu: list[list[float]] = [[], []]
    results = [contender(texts[:WARM_UP]) for contender in contenders]
    for number in range(rounds):
        for side in (1, 0) if number % 2 else (0, 1):
            began, cpu_began = time.perf_counter(), time.process_time()
            results[side] = contenders[side](texts)
            wall[side].append(time.perf_counter() - began)
            cpu[side].append(time.process_time() - cpu_began)
    seconds = "".join(f"{statistics.median(times):12.2f}" for times in wall)
    ratios = "".join(f"{statistics.median(np.divide(times[1], times[0])):12.2f}" for times in (wall, cpu))
    print(f"{label:8}{seconds}{ratios}{np.abs(np.subtract(*results)).max():12.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    texts, options = passages(arguments.texts), LocalOptions(device="cpu")
    words = statistics.mean(len(text.split()) for text in texts)
    print(f"{len(texts)} texts of {words:.0f} words on average; {torch.get_num_threads()} threads")
    print(
        " " * 8
        + "".join(f"{one:>12}" for one in ("ours s", "theirs s", "speed-up", "in CPU time", "max diff"))
    )

    with Client(arguments.embedder, backend="local", local=options) as embedder:
        model = SentenceTransformer(arguments.embedder, device="cpu")

        def embed(texts: list[str]) -> list[list[float]]:
            return embedder.embed(texts, truncate=True).vectors

        compare("embed", embed, model.encode, texts, arguments.rounds)

    with Client(arguments.reranker, backend="local", local=options) as reranker:
        cross_encoder = CrossEncoder(arguments.reranker, device="cpu", activation_fn=torch.nn.Sigmoid())

        def rerank(texts: list[str]) -> list[float]:
            results = reranker.rerank(QUERY, texts, truncate=True).results
            return [one.score for one in sorted(results, key=lambda one: one.index)]

        def predict(texts: list[str]) -> Any:
            return cross_encoder.predict([(QUERY, text) for text in texts])

        compare("rerank", rerank, predict, texts, arguments.rounds)


if __name__ == "__main__":
    main()
