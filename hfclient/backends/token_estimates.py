"""Predict a request's tokens without a tokenizer, from its length and the usage of recent ones."""

import math
from typing import Any

from hfclient.backends.base import Event
from hfclient.types.request import Request

# Guesses, which real usage replaces.
_TOKENS_PER_BYTE = 0.25
_ANSWER_TOKENS, _MAX_ANSWER_TOKENS = 256, 1024
_TURN_BYTES, _MEDIA_BYTES = 32, 4000  # what a chat template adds to a turn, and what a picture counts as

_LEARNING_RATE = 0.1
_PRIOR_VARIANCE = 100.0**2  # prompts must differ by about this many bytes, squared, to teach the slope


class TokenEstimator:
    """Moving averages. Reserving `max_tokens` for each request would leave most of a limit unused.

    A prompt's tokens are a line in its bytes, and not a ratio: a short one is mostly the chat template.
    """

    def __init__(self) -> None:
        self.mean_error = 0.0
        self._size = self._prompt = self._variance = self._covariance = 0.0
        self._answer: float | None = None
        """Of one choice."""

    def prompt_tokens(self, request: Request, size: int) -> float:
        if not request.generates:  # what chats have taught does not apply
            return max(1.0, size * _TOKENS_PER_BYTE)
        slope = (self._covariance + _PRIOR_VARIANCE * _TOKENS_PER_BYTE) / (self._variance + _PRIOR_VARIANCE)
        return max(1.0, self._prompt + max(0.0, slope) * (size - self._size))

    def estimate(self, request: Request, size: int) -> float:
        if not request.generates:
            return self.prompt_tokens(request, size)
        if self._answer is None:
            answer = min(request.params.get("max_tokens", _ANSWER_TOKENS), _MAX_ANSWER_TOKENS)
        else:
            answer = min(request.params.get("max_tokens", math.inf), self._answer)
        return float(self.prompt_tokens(request, size) + answer * request.n)

    def learn(self, request: Request, size: int, prompt: float, answer: float) -> None:
        if self._answer is None:
            self._size, self._prompt, self._answer = size, prompt, answer / request.n
            return
        self.mean_error = _blend(self.mean_error, abs(prompt + answer - self.estimate(request, size)))
        self._variance = _blend(self._variance, (size - self._size) ** 2)
        self._covariance = _blend(self._covariance, (size - self._size) * (prompt - self._prompt))
        self._size, self._prompt = _blend(self._size, size), _blend(self._prompt, prompt)
        self._answer = _blend(self._answer, answer / request.n)


def _blend(mean: float, value: float) -> float:
    return mean + _LEARNING_RATE * (value - mean)


def prompt_bytes(request: Request) -> int:
    if request.texts:  # a reranker reads the query with each
        return _text_bytes(list(request.texts)) + len(request.texts) * _text_bytes(request.prompt)
    turns = request.messages or [{"content": request.prompt}]
    return _TURN_BYTES * len(turns) + _text_bytes(turns) + _text_bytes(request.params.get("tools"))


def answer_tokens(event: Event) -> float:
    """For a reply that ends without usage. A chunk with text has at least one."""
    texts: list[Any] = []
    for choice in event.chunk.choices:
        calls = [call.function.arguments for call in choice.delta.tool_calls or () if call.function]
        texts += [choice.delta.content, choice.delta.reasoning, *calls]
    return math.ceil(_text_bytes(texts) * _TOKENS_PER_BYTE)


def _text_bytes(value: Any) -> int:
    if isinstance(value, str):
        is_media = value.startswith("data:") and ";base64," in value[:100]
        return _MEDIA_BYTES if is_media else len(value.encode(errors="replace"))
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_text_bytes, value)) if isinstance(value, list) else 0
