"""What `embed` and `rerank` return."""

from dataclasses import dataclass, field

from hfclient.types.results import Meta, unpickles_with_defaults
from hfclient.types.wire import Usage

SCORE_ROUNDING = 1e-3
"""How far outside 0 to 1 a server's arithmetic may put a score."""


@unpickles_with_defaults
@dataclass(slots=True)
class Embeddings:
    """One vector for each text, in the order of the input."""

    vectors: list[list[float]] = field(repr=False)
    usage: Usage | None
    meta: Meta


@unpickles_with_defaults
@dataclass(frozen=True, slots=True)
class RankedDocument:
    """A document's place in the input, and its relevance from 0 to 1."""

    index: int
    score: float


@unpickles_with_defaults
@dataclass(slots=True)
class Ranking:
    """The documents' scores, best first."""

    results: list[RankedDocument]
    usage: Usage | None
    meta: Meta
