"""One reply in the making: its own steering, sampler and stop rules."""

import math
from collections.abc import Callable

from hfclient.errors import ServerError
from hfclient.types.results import Token
from hfclient.types.wire import FinishReason, TokenLogprob, TopLogprob
from local_backend.engine.drafting import Drafter, Transcript
from local_backend.engine.picking import Pick
from local_backend.engine.sampler import Choice, Sampler
from local_backend.engine.scheduler import Guess, Sequence
from local_backend.guides.steering import Force, Foresight, Sample, Steering
from local_backend.mailbox import Ending, Letter, Piece
from local_backend.text.decoding import TextDecoder
from local_backend.text.vocabulary import Vocabulary

# A small greedy model can repeat itself until its context is full, which takes many minutes on a CPU.
_LOOP_TOKENS = 512
_LONGEST_PERIOD = 64


def _loops(tokens: list[int]) -> bool:
    return any(
        tokens[period] == tokens[0] and tokens[period:] == tokens[:-period]
        for period in range(1, _LONGEST_PERIOD + 1)
    )


class Row(Sequence):
    def __init__(
        self,
        prompt: list[int],
        *,
        index: int,
        max_tokens: int,
        ends_loops: bool,
        steering: Steering,
        sampler: Sampler,
        decoder: TextDecoder,
        vocabulary: Vocabulary,
        trim_space: bool,
        logprobs: bool,
        post: Callable[[Letter], None],
    ) -> None:
        """With `trim_space` the reply begins a text, so SentencePiece's leading space is dropped."""
        super().__init__(list(prompt))
        self._index = index
        self._max_tokens = max_tokens
        self._ends_loops = ends_loops
        self._steering = steering
        self._sampler = sampler
        self._decoder = decoder
        self._vocabulary = vocabulary
        self._trim_space = trim_space
        self._logprobs = logprobs
        self._post = post
        self._generated = 0
        self._has_text = False
        self._step = Sample()
        self._transcript = Transcript(len(prompt))
        self._unsent: Guess | None = None
        self.done = False
        """Also set by the caller's thread, to cancel."""

    def advance(self) -> None:
        """Append whatever is forced, until the reply ends or a token must be sampled."""
        while not self.done:
            step = self._steering.next()
            if step is None:
                self._finish("stop")
            elif self._generated >= self._max_tokens:
                self._finish("length")
            elif isinstance(step, Force):
                self._force(step)
            elif self._ends_loops and self._generated >= _LOOP_TOKENS and _loops(self.tokens[-_LOOP_TOKENS:]):
                self._finish("length", "repetition")
            else:
                self._step = step
                return

    def guess(self, drafter: Drafter, saving: float) -> tuple[Guess, ...]:
        steering = self._steering
        if not (isinstance(steering, Foresight) and steering.can_rewind):
            return ()
        room = self._max_tokens - self._generated
        guesses, self._unsent = drafter.propose(self.tokens, self._transcript, steering, room, saving)
        return tuple(guesses)

    def choices(self, guesses: tuple[Guess, ...]) -> list[Choice]:
        """The next choice, and the one after each guess."""
        choices = [self._sampler.choice(self._step.bits)]
        if guesses:
            steering = self._steering
            assert isinstance(steering, Foresight)
            with steering.tentatively():
                for count, guess in enumerate(guesses, 1):
                    steering.assume(guess.tokens[0])
                    choices.append(self._sampler.choice(steering.mask(), guesses[:count]))
        return choices

    def take(self, picks: list[Pick], guesses: tuple[Guess, ...], drafter: Drafter) -> int:
        """Use picks for as long as they bear the guesses out. Returns how many guesses were right."""
        scored, self._unsent = (*guesses, self._unsent), None
        for right, (pick, guess) in enumerate(zip(picks, scored, strict=True)):
            length = len(self.tokens)
            self._sample(pick)
            if guess is not None:
                drafter.score(guess, pick.token == guess.tokens[0])
            if guess is None or self.done or self.tokens[length:] != guess.tokens:
                return right
        return len(guesses)

    def _sample(self, pick: Pick) -> None:
        if not math.isfinite(pick.logprob):
            _ = self._step.bits  # raises if it is the grammar that has failed
            raise ServerError(
                "The local model failed: its logits are not numbers.",
                hint='Try LocalOptions(dtype="float32")',
                status=500,
            )
        self._sampler.spend()
        if self._step.instead_of_end and pick.token in self._vocabulary.end_tokens:
            self._force(self._step.instead_of_end)
        else:
            self._append(pick, self._trim_space)
        self.advance()

    def fail(self, error: BaseException) -> None:
        self.done = True
        self._post(error)

    def _force(self, step: Force) -> None:
        for token in step.tokens:
            if self.done:
                return
            if self._generated >= self._max_tokens and token not in self._vocabulary.end_tokens:
                self._finish("length")
            else:
                self._append(Pick(token, 0.0, []), step.as_encoded)

    def _append(self, pick: Pick, trim_space: bool) -> None:
        token = pick.token
        if token in self._vocabulary.end_tokens:
            self._finish("stop")
            return
        self.tokens.append(token)
        self._generated += 1
        self._steering.accept(token)
        self._sampler.record(token)
        piece = self._vocabulary.pieces[token]
        begins_text = not self._has_text and not self._decoder.in_call
        trim = trim_space and self._vocabulary.adds_space and begins_text
        self._has_text |= bool(piece)
        parts = self._decoder.feed(token, piece.removeprefix(b" ") if trim else piece)
        described = Token(token, parts.content, pick.logprob, not piece)
        self._post(Piece(self._index, described, parts, self._describe(pick)))
        if self._decoder.stopped:
            self._finish("stop")

    def _finish(self, reason: FinishReason, detail: str | None = None) -> None:
        self.done = True
        decoder = self._decoder
        parts = decoder.flush()
        if reason == "stop" and decoder.called:
            reason = "tool_calls"
        self._post(
            Ending(
                self._index,
                parts,
                reason,
                raw_reason=detail or reason,
                cut=decoder.stopped,
                generated=self._generated,
                reasoned=decoder.reasoned,
                reused=self.reused or 0,
            )
        )

    def _describe(self, pick: Pick) -> TokenLogprob | None:
        if not self._logprobs:
            return None

        def entry(token: int, logprob: float) -> TopLogprob:
            piece = self._vocabulary.pieces[token]
            return TopLogprob(
                token=piece.decode(errors="backslashreplace"), logprob=logprob, bytes=list(piece)
            )

        others = [entry(*pair) for pair in pick.alternatives]
        return TokenLogprob(**dict(entry(pick.token, pick.logprob)), top_logprobs=others)
