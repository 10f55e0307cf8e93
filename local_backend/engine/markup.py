"""Keep the markup that shows tool turns to a model out of its reply.

Small models often answer a tool's result by copying it, tags and all. A mask cannot prevent that, since the
copy begins with the same tokens as a tool call. So a reply that begins so is discarded, and generated again
without those first tokens.
"""

from collections.abc import Callable, Sequence

from local_backend.engine.outputs import EngineOutput, FinishOutput, RestartOutput, TokenOutput
from local_backend.tensors import BoolMask
from local_backend.tokenizer.vocabulary import Vocabulary


class HeldStart:
    """Holds a choice's outputs back until one shows something, so that it can still begin again."""

    def __init__(self, emit: Callable[[EngineOutput], None]) -> None:
        self._emit = emit
        self._held: list[EngineOutput] | None = []

    def __call__(self, output: EngineOutput) -> None:
        if self._held is None:
            self._emit(output)
        elif isinstance(output, TokenOutput) and _is_blank(output):
            self._held.append(output)
        elif isinstance(output, FinishOutput) and output.hit_markup and _is_blank(output):
            self._emit(RestartOutput(output.choice))
        else:
            held, self._held = self._held, None
            for one in (*held, output):
                self._emit(one)


def first_tokens(vocabulary: Vocabulary, markup: Sequence[str]) -> BoolMask:
    """Those that begin neither any of `markup` nor an empty reply."""
    tags = [tag.encode() for tag in markup]
    banned = [
        token
        for token, piece in enumerate(vocabulary.token_bytes)
        if b"<" in piece and any(_begin_alike(piece.lstrip(), tag) for tag in tags)
    ]
    return ~vocabulary.mask([*banned, *vocabulary.end_tokens])


def _begin_alike(one: bytes, other: bytes) -> bool:
    return one.startswith(other) or other.startswith(one)


def _is_blank(output: TokenOutput | FinishOutput) -> bool:
    return not (output.delta.content.strip() or output.delta.reasoning or output.delta.calls)
