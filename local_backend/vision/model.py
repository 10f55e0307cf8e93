"""A vision model's own forward pass, and the place where its pictures enter its language model."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from local_backend.kernels.cpu import threads
from local_backend.vision.pictures import Picture, PlacedPicture, Tensors


class _Embedded(Exception):
    """Ends a forward pass where the language model would begin."""


@dataclass
class OwnCache:
    """What transformers keeps of a sequence's first `length` tokens, and the logits after them."""

    cache: Any
    rope_deltas: torch.Tensor | None
    """M-RoPE's offset of the positions after the pictures. transformers keeps it in the model."""
    length: int
    logits: torch.Tensor


class VisionModel:
    """Calls a model as transformers would, though a runner has replaced its attention."""

    def __init__(self, model: Any) -> None:
        """Make it before the runner, which changes the model."""
        self._model = model
        self.device, self.dtype = model.device, model.dtype
        # SDPA drops a soft cap.
        is_capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
        self._attention = "eager" if is_capped else model.config._attn_implementation
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._keeps_logits = "logits_to_keep" in parameters

    def embed(self, picture: Picture, tensors: Tensors) -> torch.Tensor:
        """What the language model is given for each of the picture's tokens."""

        def stop(embeddings: torch.Tensor) -> torch.Tensor:
            raise _Embedded(embeddings[0])

        inputs = token_types(len(picture.tokens), [PlacedPicture(0, len(picture.tokens), picture)]) | tensors
        try:
            with self._changing_embeddings(stop):
                self.call(picture.tokens, inputs)
        except _Embedded as done:
            embeddings: torch.Tensor = done.args[0]
        return embeddings

    @contextlib.contextmanager
    def replacing(self, rows: list[tuple[int, torch.Tensor]]) -> Iterator[None]:
        """For one forward pass, puts each run of embeddings in at its offset."""

        def replace(embeddings: torch.Tensor) -> torch.Tensor:
            for offset, run in rows:
                embeddings[0, offset : offset + len(run)] = run
            return embeddings

        with self._changing_embeddings(replace):
            yield

    def prefill(self, prompt: list[int], inputs: Tensors) -> OwnCache:
        """In one pass, since a picture's tokens may attend to each other in both directions."""
        state = OwnCache(None, None, 0, torch.empty(0))
        self.extend(state, prompt, [len(prompt) - 1], inputs)
        return state

    def extend(
        self, state: OwnCache, tokens: list[int], offsets: list[int], inputs: Tensors | None = None
    ) -> torch.Tensor:
        """Add `tokens` to `state`, and return the logits at `offsets`, which end with the last token's."""
        logits = self.call(tokens, inputs or {}, len(tokens) - offsets[0], state)
        logits = logits[[offset - len(tokens) for offset in offsets]]
        state.length, state.logits = state.length + len(tokens), logits[-1:]
        return logits

    def call(
        self, tokens: list[int], inputs: Tensors, num_logits: int = 1, state: OwnCache | None = None
    ) -> torch.Tensor:
        """The logits of the last `num_logits` tokens."""
        options: dict[str, Any] = {name: self._to_model(value) for name, value in inputs.items()}
        if self._keeps_logits:
            options["logits_to_keep"] = num_logits
        if state is not None:
            options[self._cache_name] = state.cache
        with self._as_loaded(state), threads.all_torch_threads() if inputs else contextlib.nullcontext():
            ids = torch.tensor([tokens], device=self.device)
            output = self._model(input_ids=ids, use_cache=state is not None, **options)
        if state is not None:
            state.cache = output[self._cache_name]
        logits: torch.Tensor = output.logits[0, -num_logits:].float()
        return logits

    def _to_model(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self.device, self.dtype if value.is_floating_point() else None)

    @contextlib.contextmanager
    def _as_loaded(self, state: OwnCache | None) -> Iterator[None]:
        """With its own attention, and with no other sequence's positions."""
        body, runners = self._model.base_model, self._model.config._attn_implementation
        has_deltas = hasattr(body, "rope_deltas")
        self._model.set_attn_implementation(self._attention)
        if has_deltas and state is not None:
            body.rope_deltas = state.rope_deltas
        try:
            yield
            if has_deltas and state is not None:
                state.rope_deltas = body.rope_deltas
        finally:
            if has_deltas:
                body.rope_deltas = None
            self._model.set_attn_implementation(runners)

    @contextlib.contextmanager
    def _changing_embeddings(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        num_calls = 0

        def hook(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            nonlocal num_calls
            num_calls += 1
            return args, kwargs | {"inputs_embeds": change(kwargs["inputs_embeds"])}

        with self._model.get_decoder().register_forward_pre_hook(hook, with_kwargs=True):
            yield
        if num_calls != 1:
            raise RuntimeError("the pictures did not reach the language model")


def token_types(length: int, placed: list[PlacedPicture]) -> Tensors:
    """The inputs that tell a prompt's pictures from its text."""
    found = {name: values.new_zeros(1, length) for name, values in placed[0].picture.token_types.items()}
    for start, end, picture in placed:
        for name, values in picture.token_types.items():
            found[name][0, start:end] = values
    return found
