"""Find the fastest way of feeding a model pictures that agrees with its own forward pass."""

import contextlib
import io
import random
from typing import Any

import PIL.Image
import torch

from local_backend.tokenizer.vocabulary import Vocabulary
from local_backend.vision.model import VisionModel, token_types
from local_backend.vision.pictures import PictureProcessor
from local_backend.vision.runner import PictureRunner

_SIZE = 96, 64
_CONTINUED = 3  # tokens


class PictureCheck:
    """A short prompt with a picture, and the logits that the model's own processor and forward pass give."""

    def __init__(
        self, model: VisionModel, processor: PictureProcessor, vocabulary: Vocabulary, **settings: Any
    ) -> None:
        self._model = model
        shown = PIL.Image.frombytes("RGB", _SIZE, random.Random(0).randbytes(3 * _SIZE[0] * _SIZE[1]))
        shown.save(file := io.BytesIO(), "PNG")
        self._picture = picture = processor.process(file.getvalue(), "A test picture", **settings)
        self._tensors = processor.tensors_of([picture])
        if max(picture.tokens) >= len(vocabulary):
            raise NotImplementedError("its tokens for pictures are outside its vocabulary")
        # The second time shows a processor that numbers pictures, or treats the first differently.
        for count in (2, 1):
            text = f"Look\n{processor.placeholder_text}" * count + "\nWhat is in it? One, two, three."
            self._tokens, self._placed = processor.expand(vocabulary.encode(text), [picture] * count)
            tokens, types, tensors = processor.run(text, [shown] * count, **settings)
            if tokens != self._tokens:
                raise NotImplementedError("its processor does more than expand each picture's token")
        self._expected = model.call(tokens, {name: one[None] for name, one in types.items()} | tensors)

    def embeddings_suffice(self) -> bool:
        """If so, the arithmetic is the same and the logits equal. A tolerance could hide a small effect."""
        with contextlib.suppress(KeyError, TypeError, ValueError, RuntimeError):
            rows = [(self._placed[0].start, self._model.embed(self._picture, self._tensors))]
            with self._model.replacing(rows):
                found = self._model.call(
                    self._tokens, {"position_ids": torch.arange(len(self._tokens))[None]}
                )
            return torch.equal(found, self._expected)
        return False

    def verify_own_cache(self, runner: PictureRunner) -> None:
        prompt = self._tokens[:-_CONTINUED]
        state = self._model.prefill(prompt, token_types(len(prompt), self._placed) | self._tensors)
        runner.catch_up(state, self._tokens[:-1])
        runner.catch_up(state, self._tokens)
        found, expected = state.logits.float(), self._expected.float()
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        if not (found - expected).norm() <= tolerance * (expected - expected.mean()).norm():
            raise ArithmeticError(
                "after a picture, its cache gives other logits than its ordinary forward pass"
            )
