"""`embed` and `rerank`: check the texts, ask for them piece by piece, and check the numbers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import TypeVar

from hfclient import errors
from hfclient.backends.base import Backend, CallContext, Event, Runtime, read_whole
from hfclient.backends.fallback import Route
from hfclient.backends.same_model import SameModelBackend, is_same_model
from hfclient.batch.cells import without_progress_bar
from hfclient.client.handle import ClientHandle
from hfclient.client.parameters import check_flag
from hfclient.client.plain_json import plain_json
from hfclient.limits import CHARACTERS, Limit, abridge
from hfclient.types.request import Request
from hfclient.types.results import Meta
from hfclient.types.retrieval import SCORE_ROUNDING, Embeddings, RankedDocument, Ranking
from hfclient.types.settings import check_range
from hfclient.types.wire import Usage

TEXTS = Limit(1_000_000, "texts", "Send them in several calls, or use `hfclient embed`.")

# The most for one request to a server. It is under OpenAI's limit on tokens and TEI's on a body,
# and brief enough for a server on a CPU to answer within the timeout.
PIECE_TEXTS, PIECE_CHARACTERS = 256, 64_000
_TEXTS_PER_TURN = 2048  # are checked before the event loop's other tasks get a turn

_Result = TypeVar("_Result", Embeddings, Ranking)


async def embed(handle: ClientHandle, texts: object, *, dimensions: object, truncate: object) -> Embeddings:
    request = Request(
        "embedding",
        texts=await _check_texts("texts", [texts] if isinstance(texts, str) else texts, handle.runtime),
        dimensions=None if dimensions is None else check_range("dimensions", dimensions),
        truncate=check_flag("truncate", truncate),
    )
    guarded = tuple(
        Route(SameModelBackend(other, handle.info), settings) for other, settings in handle.fallbacks
    )
    return await _run(handle.replace(fallbacks=guarded), request, _embeddings)


async def rerank(
    handle: ClientHandle, query: object, documents: object, *, top_n: object, truncate: object
) -> Ranking:
    if not isinstance(query, str):
        raise errors.UsageError(f"query must be a string, not {type(query).__name__}.")
    request = Request(
        "rerank",
        prompt=plain_json("query", query),
        texts=await _check_texts("documents", documents, handle.runtime),
        truncate=check_flag("truncate", truncate),
    )
    kept = None if top_n is None else check_range("top_n", top_n)
    return await _run(handle, request, lambda answers: _ranking(answers, kept))


async def _check_texts(name: str, given: object, runtime: Runtime) -> tuple[str, ...]:
    """Read on the caller's own thread, which a database cursor may need."""
    # A table would give its columns' names, and a set has no order for the results to follow.
    kind = type(without_progress_bar(given))
    is_table = hasattr(kind, "columns") or hasattr(kind, "column_names")
    if is_table or isinstance(given, str | bytes | Mapping | Set) or not isinstance(given, Iterable):
        raise errors.UsageError(
            f"{name} must be a list of strings, not a {kind.__name__}.",
            hint="Pass one of its columns." if is_table else None,
        )
    texts: list[str] = []
    characters = 0
    for text in given.to_pylist() if hasattr(given, "to_pylist") else given:
        label = f"{name}[{len(texts)}]"
        if not isinstance(text, str):
            raise errors.UsageError(f"{label} must be a string, not {abridge(text)}.")
        characters += len(text)
        TEXTS.check(len(texts) + 1, name)
        CHARACTERS.check(characters, name)
        texts.append(text if type(text) is str and text.isascii() else plain_json(label, text))
        if len(texts) % _TEXTS_PER_TURN == 0:
            await runtime.sleep(0)
    return tuple(texts)


@dataclass
class _Answers:
    """What one backend has answered so far."""

    meta: Meta
    model: str = ""
    tokens: int | None = 0
    vectors: list[list[float]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    are_logits: bool = False

    def __len__(self) -> int:
        return len(self.vectors) + len(self.scores)

    def add(self, event: Event, meta: Meta) -> None:
        model, usage = event.chunk.model, event.chunk.usage
        if len(self) and not is_same_model(model, self.model):
            raise errors.ProtocolError(
                f"Some texts were answered by {self.model[:200]}, and others by {model[:200]}.",
                code="mixed_models",
                hint="Give all replicas the same model, under the same name.",
            )
        self.meta, self.model = meta, model
        self.tokens = None if self.tokens is None or usage is None else self.tokens + usage.prompt_tokens
        for vector in event.vectors or ():
            self.vectors.append(vector)
            _check_vector(vector, len(self.vectors) - 1, len(self.vectors[0]))
        self.scores += event.scores or ()
        self.are_logits |= event.are_logits

    @property
    def usage(self) -> Usage | None:
        if self.tokens is None:
            return None
        return Usage(prompt_tokens=self.tokens, completion_tokens=0, total_tokens=self.tokens)


async def _run(handle: ClientHandle, request: Request, finish: Callable[[_Answers], _Result]) -> _Result:
    if not handle.settings.instrument:
        return finish(await _ask_all(handle.chain(), request, handle.new_context()))
    from hfclient.client.telemetry import CallTrace

    trace = CallTrace(handle)
    context = trace.handle.new_context()
    trace.start(request)
    try:
        answers = await _ask_all(trace.handle.chain(), request, context)
        result = finish(answers)
    except BaseException as error:
        trace.end(context.stats, error=error)
        raise
    trace.record_answer(answers.model, answers.meta, answers.usage, generates=False)
    trace.end(context.stats)
    return result


async def _ask_all(chain: Backend, request: Request, context: CallContext) -> _Answers:
    """One backend answers for all: two may scale their numbers differently, even for the same model."""
    texts, most = request.texts, PIECE_TEXTS
    answers, stats, switches = _Answers(Meta(chain.info.name)), context.stats, 0
    while (start := len(answers)) < len(texts):
        piece = texts[start:] if chain.info.is_local else _piece(texts, start, most)
        try:
            event, meta = await read_whole(chain, dataclasses.replace(request, texts=piece), context)
        except errors.ContextOverflow as error:
            if chain.info.is_local and start == 0:  # which names the text itself
                raise
            raise _too_long(error, request, start, piece) from error
        except errors.BadRequest as error:
            error.add_note(f"The request held {_name(request)}[{start}:{start + len(piece)}].")
            raise
        if stats.switches != switches:
            answers, switches, most = _Answers(meta), stats.switches, PIECE_TEXTS
            if start:
                continue
        answers.add(event, meta)
        if (taken := len(answers) - start) < len(piece):
            most = taken  # so that a rate limit is not charged for texts that stay behind
    answers.meta = dataclasses.replace(
        answers.meta, attempts=stats.attempts, waited=stats.waited, validated=True
    )
    return answers


def _piece(texts: tuple[str, ...], start: int, most: int) -> tuple[str, ...]:
    piece, characters = texts[start : start + most], 0
    for count, text in enumerate(piece):
        characters += len(text)
        if count and characters > PIECE_CHARACTERS:
            return piece[:count]
    return piece


def _name(request: Request) -> str:
    return "texts" if request.task == "embedding" else "documents"


def _too_long(
    error: errors.ContextOverflow, request: Request, start: int, piece: tuple[str, ...]
) -> errors.ContextOverflow:
    """A server does not say which text it means."""
    name = _name(request)
    longest = start + max(range(len(piece)), key=lambda index: len(piece[index]))
    which = f"{name}[{start}] is too long."
    if len(piece) > 1:
        which = f"One of {name}[{start}:{start + len(piece)}] is too long; {name}[{longest}] is the longest."
    hint = "Split it into passages, or pass truncate=True."
    if request.truncate:
        hint = "This server does not truncate it, so split it into passages."
    named = errors.ContextOverflow(f"{which} {errors.summary(error)}", hint=hint, **errors.facts_of(error))
    named.prompt_tokens, named.context_length = error.prompt_tokens, error.context_length
    return named


def _check_vector(vector: list[float], index: int, size: int) -> None:
    if len(vector) != size:
        raise errors.ProtocolError(
            f"The vector of texts[{index}] has {len(vector):,} dimensions, and the first has {size:,}.",
            code="wrong_size",
        )
    if not math.isfinite(sum(vector)):
        raise errors.ProtocolError(
            f"The vector of texts[{index}] holds NaN or infinity.", hint="Run the model in 32 bits."
        )


def _embeddings(answers: _Answers) -> Embeddings:
    return Embeddings(answers.vectors, answers.usage, answers.meta)


def _ranking(answers: _Answers, top_n: int | None) -> Ranking:
    raw = answers.scores
    scores = list(map(_sigmoid, raw)) if answers.are_logits else raw
    for index, score in enumerate(scores):
        if not -SCORE_ROUNDING <= score <= 1 + SCORE_ROUNDING:
            raise errors.ProtocolError(f"The score of documents[{index}] is {score}, and not from 0 to 1.")
    # By the raw scores, since a sigmoid rounds large logits to the same number.
    order = sorted(range(len(raw)), key=lambda index: -raw[index])[:top_n]
    results = [RankedDocument(index, min(max(scores[index], 0.0), 1.0)) for index in order]
    return Ranking(results, answers.usage, answers.meta)


def _sigmoid(logit: float) -> float:
    """Written so that neither sign overflows."""
    return math.exp(min(logit, 0.0)) / (1 + math.exp(-abs(logit)))
