"""Run the spans that have pictures, beside a runner that knows only tokens.

Where a picture is only a run of embeddings, its sequence stays in the paged KV cache, and is batched,
chunked, preempted and cached like any other. Where it also changes the mask, the positions or later layers,
the sequence runs alone through transformers' own forward pass and cache, and its blocks only limit memory.
"""

import copy
import itertools
import secrets
import threading
from dataclasses import dataclass

import torch

from local_backend.engine.block_pool import PromptImage
from local_backend.engine.sequence import TokenSpan
from local_backend.kernels.cuda.graphs import CUDAGraphRunner
from local_backend.runners.runner import ModelRunner
from local_backend.vision.model import OwnCache, VisionModel, token_types
from local_backend.vision.pictures import Picture, PictureProcessor, PlacedPicture


@dataclass
class _PagedPicture:
    """The `inputs` of a picture whose embeddings are all that the model needs of it."""

    processor: PictureProcessor
    picture: Picture

    def embeddings(self, model: VisionModel) -> torch.Tensor:
        picture = self.picture
        if picture.embeddings is None:
            picture.embeddings = model.embed(picture, self.processor.tensors_of([picture]))
            picture.tensors = None
        return picture.embeddings


@dataclass
class _UnpagedPrompt:
    """The `inputs` of a prompt that transformers runs. A call's requests all go on from one pass over it."""

    processor: PictureProcessor
    tokens: list[int]
    placed: list[PlacedPicture]
    prefilled: OwnCache | None = None

    def new_cache(self, model: VisionModel) -> OwnCache:
        if self.prefilled is None:
            tensors = self.processor.tensors_of([one.picture for one in self.placed])
            self.prefilled = model.prefill(self.tokens, token_types(len(self.tokens), self.placed) | tensors)
        return copy.deepcopy(self.prefilled)


def prompt_images(
    processor: PictureProcessor, prompt: list[int], placed: list[PlacedPicture], *, paged: bool
) -> tuple[PromptImage, ...]:
    if paged:
        return tuple(
            PromptImage(start, end, one.digest, _PagedPicture(processor, one)) for start, end, one in placed
        )
    # Its blocks are never written, so from the first token on they must match no other call's.
    return (PromptImage(0, len(prompt), secrets.token_bytes(32), _UnpagedPrompt(processor, prompt, placed)),)


class PictureRunner:
    """Takes over a runner's `forward`. The runner keeps its class, and the engine its other members."""

    def __init__(self, model: VisionModel, runner: ModelRunner) -> None:
        self._model = model
        self.lock = threading.Lock()
        """Held during a step. Whoever holds it may use the model."""
        # Without it, the model may be recurrent, and continue rightly only by a token at a time.
        self.is_paged = runner.prefix_caching
        self._forward_text = runner.forward
        # A graph would replay the embeddings of the placeholders.
        self._forward_eager = runner.eager.forward if isinstance(runner, CUDAGraphRunner) else runner.forward
        runner.forward = self.forward  # type: ignore[method-assign]

    def forward(self, spans: list[TokenSpan]) -> torch.Tensor:
        with self.lock:
            if not any(map(_runs_alone, spans)):
                return self._forward_text(spans)
            states: list[torch.Tensor] = []
            for is_alone, group in itertools.groupby(spans, _runs_alone):
                run = list(group)
                states += map(self._forward_alone, run) if is_alone else [self._forward_text(run)]
        wanted = [one for one in states if len(one)]
        return torch.cat(wanted) if wanted else states[0]

    def _forward_alone(self, span: TokenSpan) -> torch.Tensor:
        images = span.sequence.images
        if isinstance(images[0].inputs, _UnpagedPrompt):
            return self._forward_unpaged(span, images[0].inputs)
        rows = []
        for image in images:
            start, end = max(image.start, span.start), min(image.end, span.end)
            if start < end:
                embeddings = image.inputs.embeddings(self._model)
                rows.append((start - span.start, embeddings[start - image.start : end - image.start]))
        with self._model.replacing(rows):
            return self._forward_eager([span])

    def _forward_unpaged(self, span: TokenSpan, prompt: _UnpagedPrompt) -> torch.Tensor:
        if not span.is_last_chunk:
            return torch.empty(0, 0)
        sequence = span.sequence
        state = sequence.past_key_values = sequence.past_key_values or prompt.new_cache(self._model)
        self.catch_up(state, sequence.tokens[: span.end])
        if not span.drafts:
            return state.logits
        # On a copy, since that cache cannot drop the drafts that are rejected.
        drafted = [token for draft in span.drafts for token in draft.tokens]
        offsets = [end - 1 for end in itertools.accumulate(len(draft.tokens) for draft in span.drafts)]
        return torch.cat([state.logits, self._model.extend(copy.deepcopy(state), drafted, offsets)])

    def catch_up(self, state: OwnCache, tokens: list[int]) -> None:
        while pending := tokens[state.length : None if self.is_paged else state.length + 1]:
            self._model.extend(state, pending, [len(pending) - 1])


def _runs_alone(span: TokenSpan) -> bool:
    for image in span.sequence.images:
        if isinstance(image.inputs, _UnpagedPrompt) or (image.start < span.end and span.start < image.end):
            return True
    return False
