"""Makes a model want to say a given text. The template, tokenizer, masks and engine stay real."""

import re

import pytest

from local_backend.chat.prompts import PromptBuilder
from local_backend.runners.runner import RaggedRunner
from local_backend.tokenizer.markers import any_of

_BIAS = 1000.0


class Puppet:
    """Where a mask forbids the script, the model takes the longest piece of it that is allowed.

    Once the reply has left the script, the model wants only to end.
    """

    def __init__(self):
        self._script = b""
        self._prompt = []
        self._names = []
        self._ids = {}
        self._vocabulary = None

    def wants(self, text):
        """Special tokens are written by name."""
        self._script = text.encode()

    @property
    def prompt(self):
        """The last one, as text."""
        return self._text(self._prompt).decode()

    @property
    def prompt_tokens(self):
        return self._prompt

    def read(self, builder, tokens):
        self._prompt = tokens
        if builder.markers.vocabulary is not self._vocabulary:
            self._vocabulary = builder.markers.vocabulary
            self._names = list(self._vocabulary.token_bytes)
            for name, token in builder._template.special_tokens.items():
                self._names[token] = name.encode()
            self._special = re.compile(any_of(builder._template.special_tokens).pattern.encode())
            self._ids = {name: token for token, name in enumerate(self._names)}

    def bias(self, tokens, logits):
        said = self._text(tokens[len(self._prompt) :])
        rest = self._script[len(said) :] if self._script.startswith(said) else b""
        if special := self._special.search(rest, 1, 64):  # no token runs on into a special token's name
            rest = rest[: special.start()]
        logits[list(self._vocabulary.end_tokens)] += _BIAS
        for length in range(1, min(len(rest), 32) + 1):
            if (token := self._ids.get(rest[:length])) is not None:
                logits[token] = _BIAS * (1 + length)

    def _text(self, tokens):
        return b"".join(self._names[token] for token in tokens)


@pytest.fixture
def puppet(monkeypatch):
    puppet, prompt, forward = Puppet(), PromptBuilder.build, RaggedRunner.forward

    def watched(builder, *arguments):
        made = prompt(builder, *arguments)
        puppet.read(builder, made[0])
        return made

    def biased(runner, spans):
        logits, start = logits_of(runner, forward(runner, spans)), puppet.prompt_tokens
        texts = [s.sequence.tokens[: s.start] + s.tokens[: at + 1] for s in spans for at in s.sample_offsets]
        for row, tokens in zip(logits, texts, strict=True):
            if start and tokens[: len(start)] == start:
                puppet.bias(tokens, row)
        return logits

    logits_of = RaggedRunner.logits
    monkeypatch.setattr(RaggedRunner, "logits", lambda runner, logits, tokens=slice(None): logits[:, tokens])
    monkeypatch.setattr(PromptBuilder, "build", watched)
    monkeypatch.setattr(RaggedRunner, "forward", biased)
    return puppet
