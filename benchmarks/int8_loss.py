"""What `quantize="int8"` loses on a text: perplexity, KL divergence and top-1 agreement with lossless.

The text is cut into windows, each read with no earlier context. Every token but a window's first is scored.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch

from hfclient import LocalOptions
from local_backend.engine.block_pool import BLOCK_SIZE, BlockTable
from local_backend.engine.sequence import DraftTokens, Sequence, TokenSpan
from local_backend.loading import loader
from local_backend.runners.runner import ModelRunner
from local_backend.runners.selection import choose_runner

WINDOW = 256


def load(name: str, options: LocalOptions) -> tuple[ModelRunner, Any]:
    model, tokenizer = loader.load(name, options, None)
    return choose_runner(model, WINDOW, WINDOW), tokenizer


def logprobs(runner: ModelRunner, tokens: list[int]) -> torch.Tensor:
    """Of what follows each token. A runner gives logits at each draft, so all but the first go as drafts."""
    sequence = Sequence(tokens[:1], BlockTable(list(range(WINDOW // BLOCK_SIZE))))
    span = TokenSpan(sequence, 0, 1, tuple(DraftTokens([token]) for token in tokens[1:]))
    return runner.logits(runner.forward([span])).double().log_softmax(-1)


@torch.inference_mode()
def compare(lossless: ModelRunner, int8: ModelRunner, tokens: list[int]) -> None:
    scores = []
    for start in range(0, len(tokens) - 1, WINDOW):
        window = tokens[start : start + WINDOW]
        exact, rounded = logprobs(lossless, window[:-1]), logprobs(int8, window[:-1])
        truth = range(len(window) - 1), window[1:]
        divergence = (exact.exp() * (exact - rounded)).sum(-1)
        agrees = exact.argmax(-1) == rounded.argmax(-1)
        scores.append(torch.stack([-exact[truth], -rounded[truth], divergence, agrees.double()]))
    by_token = torch.cat(scores, dim=1)
    exact_loss, rounded_loss, mean_divergence, agreement = by_token.mean(1).tolist()
    count = by_token.shape[1]
    error = (by_token[1] - by_token[0]).std().item() / math.sqrt(count)
    print(f"Tokens scored         {count}")
    print(f"Perplexity, lossless  {math.exp(exact_loss):.3f}")
    print(f"Perplexity, int8      {math.exp(rounded_loss):.3f}")
    print(f"Change                {math.expm1(rounded_loss - exact_loss):+.2%}, standard error {error:.2%}")
    print(f"Mean KL divergence    {mean_divergence:.5f} nats")
    print(f"Top-1 agreement       {agreement:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="prose in UTF-8; its line breaks and indents become spaces")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16, help=f"the most to read, of {WINDOW} tokens each")
    arguments = parser.parse_args()
    text = " ".join(arguments.file.read_text(encoding="utf-8").split())
    lossless, tokenizer = load(arguments.model, LocalOptions(device="cpu"))
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)[: arguments.windows * WINDOW]
    if len(tokens) < 3:
        parser.error("there is too little text to score")
    int8, _ = load(arguments.model, LocalOptions(device="cpu", quantize="int8"))
    print(f"{arguments.model}, {arguments.file.name}")
    compare(lossless, int8, tokens)


if __name__ == "__main__":
    main()
