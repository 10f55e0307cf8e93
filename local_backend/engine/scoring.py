"""Score given tokens: the model's own log-probability for each, with no mask, penalty or temperature."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from local_backend.engine.outputs import ScoreOutput
from local_backend.engine.request import EngineRequest, check_finite
from local_backend.engine.sampling import NO_TOKENS, SampledToken, SamplingInput, SamplingParams
from local_backend.engine.sequence import DraftTokens
from local_backend.engine.speculative import DraftProposer
from local_backend.tensors import IntArray

_MAX_DRAFT_TOKENS = 64
_PARAMS = SamplingParams()


class Probe(NamedTuple):
    """Asks how likely it is that the token at `position` is one of `targets`."""

    position: int
    targets: IntArray


@dataclass(eq=False, kw_only=True)
class ScoringRequest(EngineRequest):
    """Teacher forcing. The known tokens run as drafts that are always accepted, so one pass scores many."""

    text: list[int]
    """The prompt and the tokens to score. `tokens` is its beginning, up to the next probe."""
    probes: deque[Probe]
    """By position, and at most one for each."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._logprobs: list[float] = []

    def jump_forward(self) -> None:
        self.ready = bool(self.probes)
        if self.probes:
            self.tokens += self.text[len(self.tokens) : self.probes[0].position]
        else:
            self.finished = True
            self.emit(ScoreOutput(self.index, self._logprobs))

    def propose_drafts(self, proposer: DraftProposer, saving: float) -> tuple[DraftTokens, ...]:
        drafts, start = [], len(self.tokens)
        for probe in self.probes:
            if probe.position - len(self.tokens) > _MAX_DRAFT_TOKENS:
                break
            if probe.position > start:
                drafts.append(DraftTokens(self.text[start : probe.position]))
                start = probe.position
        return tuple(drafts)

    def sampling_inputs(self, drafts: tuple[DraftTokens, ...]) -> list[SamplingInput]:
        probes = [self.probes[index] for index in range(len(drafts) + 1)]
        return [SamplingInput(_PARAMS, None, None, NO_TOKENS, {}, targets=one.targets) for one in probes]

    def accept(
        self, sampled: list[SampledToken], drafts: tuple[DraftTokens, ...], proposer: DraftProposer
    ) -> int:
        for one in sampled:
            check_finite(one)
            self._logprobs.append(one.logprob)
            self.tokens += self.text[len(self.tokens) : self.probes.popleft().position]
        self.jump_forward()
        return len(drafts)
