"""The state of one reply while it is generated."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from hfclient.errors import ServerError
from hfclient.types.results import Token
from hfclient.types.wire import FinishReason, TokenLogprob, TopLogprob
from local_backend.chat.parser import Detokenizer
from local_backend.constraints.base import ForcedTokens, StepDeferred, TokenConstraint, TokenMask
from local_backend.engine.outputs import EngineOutput, FinishOutput, TokenOutput
from local_backend.engine.sampling import SampledToken, SamplerState, SamplingInput
from local_backend.engine.sequence import DraftTokens, Sequence
from local_backend.engine.speculative import DraftProposer, PromptLookup
from local_backend.tensors import BoolMask, IntArray
from local_backend.tokenizer.vocabulary import Vocabulary

# A small greedy model can repeat itself until its context is full, which takes many minutes on a CPU.
_REPETITION_TOKENS = 512
_MAX_PERIOD = 64
_FORCED_AT_ONCE = 64  # tokens
_GAIN_DECAY = 0.8


@dataclass(eq=False, kw_only=True)
class EngineRequest(Sequence, ABC):
    """What the engine runs: a reply to generate, or tokens to score."""

    index: int
    """What its outputs have as their `choice`."""
    emit: Callable[[EngineOutput], None]

    def __post_init__(self) -> None:
        self.deferred: StepDeferred | None = None
        """A step of the constraint that must be computed before `jump_forward` is called again."""
        self.is_scheduled = False
        self.is_follow_up = False
        """It goes on from a request that has just ended, so it runs while that one's prefix is cached."""
        self.gain = 0.5
        """A moving average of the tokens beyond one that a step gives it, forced or drafted."""

    @abstractmethod
    def jump_forward(self) -> None:
        """Append the tokens that are known, until it is finished or `ready` for the model."""

    @abstractmethod
    def propose_drafts(self, proposer: DraftProposer, saving: float) -> tuple[DraftTokens, ...]: ...

    @abstractmethod
    def sampling_inputs(self, drafts: tuple[DraftTokens, ...]) -> list[SamplingInput]:
        """One for the next token, and one for the token after each draft."""

    @abstractmethod
    def accept(
        self, sampled: list[SampledToken], drafts: tuple[DraftTokens, ...], proposer: DraftProposer
    ) -> int:
        """Returns how many drafts were accepted."""

    def send_text(self) -> None:
        """Emit what has been appended. The next step does not need that, so it can wait for its launch."""

    def defer(self, step: StepDeferred) -> None:
        self.ready, self.deferred = False, step.with_traceback(None)

    def fail(self, error: BaseException) -> None:
        self.finished = True
        self.emit(error)


def check_finite(sampled: SampledToken) -> None:
    if not math.isfinite(sampled.logprob):
        raise ServerError(
            "The local model failed: its logits are not numbers.",
            hint='Try LocalOptions(dtype="float32")',
            status=500,
        )


def _narrowed(mask: TokenMask, tokens: BoolMask) -> TokenMask:
    return TokenMask(tokens if mask.allowed is None else tokens & mask.allowed, mask.instead_of_eos)


@dataclass(eq=False, kw_only=True)
class RequestState(EngineRequest):
    """One choice of a call, with its own constraint, sampler and stop rules."""

    max_tokens: int
    stop_on_repetition: bool
    constraint: TokenConstraint
    sampler: SamplerState
    detokenizer: Detokenizer
    vocabulary: Vocabulary
    trim_space: bool
    """Whether the reply begins a text, so that SentencePiece's leading space is dropped."""
    first_tokens: BoolMask | None = None
    """If set, the first token that is not blank must be one of these."""
    alike: IntArray | None = None
    """If set, each output has the sampled token, with its probability before the mask."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._replayed: deque[int] = deque()
        self._forced: deque[tuple[int, bool]] = deque()
        """Forced tokens that are yet to be appended, each with its `as_encoded`."""
        self._num_generated = 0
        self._unsent: list[tuple[SampledToken, bool]] = []
        """Appended tokens that are yet to be detokenized, each with its `trim_space`."""
        self._num_sent = 0
        self._has_text = False
        self._mask = TokenMask()
        self._lookup = PromptLookup(len(self.tokens))
        self._skipped_draft: DraftTokens | None = None

    def replay(self, tokens: list[int]) -> None:
        """Begin the reply with tokens that its constraint is known to allow."""
        self._replayed.extend(tokens)

    def jump_forward(self) -> None:
        """Jump-forward decoding: append forced tokens until the reply ends or a token must be sampled.

        It may stop short of that, and leave the request not `ready`.
        """
        self.ready, end = False, self._num_generated + _FORCED_AT_ONCE
        try:
            while not (self.finished or self.ready):
                if not (self._forced or self._replayed):
                    self._next_step()
                elif self._num_generated >= end:
                    return
                elif self._replayed:
                    self._replay_next()
                else:
                    self._append_forced(*self._forced.popleft())
        except StepDeferred as deferred:
            self.defer(deferred)

    def _replay_next(self) -> None:
        if self._num_generated >= self.max_tokens:
            self._finish("length")
        else:
            self.constraint.replay_token(self._replayed[0])  # which may be deferred
            self._record(SampledToken(self._replayed.popleft(), 0.0, []), self.trim_space)

    def _next_step(self) -> None:
        step = self.constraint.next_step()
        if step is None:
            self._finish("stop")
        elif self._num_generated >= self.max_tokens:
            self._finish("length")
        elif isinstance(step, ForcedTokens):
            self._force(step)
        elif self.stop_on_repetition and self._is_repeating():
            self._finish("length", "repetition")
        else:
            self._mask, self.ready = (
                step if self.first_tokens is None else _narrowed(step, self.first_tokens),
                True,
            )

    def propose_drafts(self, proposer: DraftProposer, saving: float) -> tuple[DraftTokens, ...]:
        if not self.constraint.can_rewind or self.first_tokens is not None:
            return ()
        with self.constraint.lookahead():
            candidates = proposer.candidates(self.tokens, self._lookup, self.constraint)
            remaining = self.max_tokens - self._num_generated
            drafts, self._skipped_draft = proposer.select(candidates, remaining, saving)
        return tuple(drafts)

    def sampling_inputs(self, drafts: tuple[DraftTokens, ...]) -> list[SamplingInput]:
        inputs = [self.sampler.next_input(self._mask.bitmask)]
        if drafts:
            with self.constraint.lookahead():
                for count, draft in enumerate(drafts, 1):
                    self.constraint.replay_draft(draft.tokens)
                    inputs.append(self.sampler.next_input(self.constraint.bitmask(), drafts[:count]))
        return inputs if self.alike is None else [one._replace(alike=self.alike) for one in inputs]

    def accept(
        self, sampled: list[SampledToken], drafts: tuple[DraftTokens, ...], proposer: DraftProposer
    ) -> int:
        """Append sampled tokens up to the first that differs from its draft. Returns the drafts accepted."""
        before, num_accepted = len(self.tokens), 0
        skipped, self._skipped_draft = self._skipped_draft, None
        for draft in drafts:
            one, length = sampled[num_accepted], len(self.tokens)
            if self._is_as_drafted(draft, one, sampled[num_accepted + 1]):
                self._accept_drafted(one, draft)
            else:
                self._accept_sampled(one)
            proposer.record(draft, one.token == draft.tokens[0])
            if not self.ready or self.tokens[length:] != draft.tokens:
                break
            num_accepted += 1
        else:
            self._accept_sampled(sampled[-1])
            if skipped is not None:
                proposer.record(skipped, sampled[-1].token == skipped.tokens[0])
        self.gain = self.gain * _GAIN_DECAY + (len(self.tokens) - before - 1) * (1 - _GAIN_DECAY)
        return num_accepted

    def _is_as_drafted(self, draft: DraftTokens, sampled: SampledToken, following: SampledToken) -> bool:
        if self.stop_on_repetition and self._num_generated + len(draft.tokens) >= _REPETITION_TOKENS:
            return False  # a loop is looked for at every token
        # A logprob that is not finite may be the grammar's failure, which only its own steps will tell.
        return sampled.token == draft.tokens[0] and math.isfinite(sampled.logprob + following.logprob)

    def _accept_drafted(self, sampled: SampledToken, draft: DraftTokens) -> None:
        """The constraint need not be asked again what follows: the draft has that, and the reply goes on."""
        self.sampler.advance()
        self._append(sampled, self.trim_space)
        for token in draft.tokens[1:]:
            self._append(SampledToken(token, 0.0, []), trim_space=False)

    def _accept_sampled(self, sampled: SampledToken) -> None:
        if not math.isfinite(sampled.logprob):
            _ = self._mask.bitmask  # raises if the grammar is what failed
            check_finite(sampled)
        self.sampler.advance()
        if self._mask.instead_of_eos and sampled.token in self.vocabulary.end_tokens:
            self._force(self._mask.instead_of_eos)
        else:
            self._append(sampled, self.trim_space)
        self.jump_forward()

    def _force(self, step: ForcedTokens) -> None:
        room = self.max_tokens - self._num_generated
        self._forced.extend((token, step.as_encoded) for token in step.tokens[: room + 1])

    def _append_forced(self, token: int, as_encoded: bool) -> None:
        if self._num_generated >= self.max_tokens and token not in self.vocabulary.end_tokens:
            self._finish("length")
        else:
            self._append(SampledToken(token, 0.0, []), as_encoded)

    def _append(self, sampled: SampledToken, trim_space: bool) -> None:
        if sampled.token in self.vocabulary.end_tokens:
            self._finish("stop")
        else:
            self.constraint.accept_token(sampled.token)
            self._record(sampled, trim_space)

    def _record(self, sampled: SampledToken, trim_space: bool) -> None:
        token = sampled.token
        self.tokens.append(token)
        self._num_generated += 1
        self.sampler.record(token)
        self._unsent.append((sampled, trim_space))
        if self.first_tokens is not None and self.vocabulary.token_bytes[token].strip():
            self.first_tokens = None

    def send_text(self) -> None:
        unsent, self._unsent = self._unsent, []
        for sampled, trim_space in unsent:
            self._send_token(sampled, trim_space)
            if self.detokenizer.stopped:  # any tokens after a stop string are dropped
                self._send_finish("stop")
                return

    def fail(self, error: BaseException) -> None:
        self.send_text()
        if not self.detokenizer.stopped:
            super().fail(error)

    def _finish(self, reason: FinishReason, detail: str | None = None) -> None:
        self.send_text()
        if not self.detokenizer.stopped:
            self._send_finish(reason, detail)

    def _send_token(self, sampled: SampledToken, trim_space: bool) -> None:
        token = sampled.token
        piece = self.vocabulary.token_bytes[token]
        self._num_sent += 1
        trim = False
        if not self._has_text:
            trim = trim_space and self.vocabulary.adds_space and not self.detokenizer.parser.in_call
            self._has_text = bool(piece)
        delta = self.detokenizer.feed(token, piece.removeprefix(b" ") if trim else piece)
        described = Token(token, delta.content, sampled.logprob, not piece)
        logprob = self._token_logprob(sampled) if self.sampler.params.logprobs else None
        self.emit(TokenOutput(self.index, described, delta, logprob, None if self.alike is None else sampled))

    def _send_finish(self, reason: FinishReason, detail: str | None = None) -> None:
        self.finished = True
        text = self.detokenizer
        delta = text.flush()
        if reason == "stop" and text.has_tool_calls:
            reason = "tool_calls"
        usage = self._num_sent, text.reasoning_tokens, self.num_cached_tokens or 0
        cuts = text.stopped and not text.hit_markup, text.hit_markup
        self.emit(FinishOutput(self.index, delta, reason, detail or reason, *cuts, *usage))

    def _is_repeating(self) -> bool:
        if self._num_generated < _REPETITION_TOKENS:
            return False
        if self.tokens[-1] not in self.tokens[-1 - _MAX_PERIOD : -1]:  # the usual case, and quick
            return False
        tail, periods = self.tokens[-_REPETITION_TOKENS:], range(1, _MAX_PERIOD + 1)
        return any(tail[period] == tail[0] and tail[period:] == tail[:-period] for period in periods)

    def _token_logprob(self, sampled: SampledToken) -> TokenLogprob:
        def entry(token: int, logprob: float) -> TopLogprob:
            piece = self.vocabulary.token_bytes[token]
            text = piece.decode(errors="backslashreplace")
            return TopLogprob(token=text, logprob=logprob, bytes=list(piece))

        others = [entry(*pair) for pair in sampled.top_logprobs[: self.sampler.params.top_logprobs]]
        return TokenLogprob(**dict(entry(sampled.token, sampled.logprob)), top_logprobs=others)
