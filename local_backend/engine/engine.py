"""The step loop: schedule, run, accept. `EngineThread` calls it."""

import contextlib
import itertools
import time
import traceback
from collections.abc import Callable, Iterator

import torch

from hfclient.errors import ServerError
from hfclient.types.settings import LocalOptions
from local_backend.constraints.base import StepDeferred
from local_backend.engine.backlog import Backlog
from local_backend.engine.block_pool import BLOCK_SIZE, BlockPool
from local_backend.engine.request import EngineRequest
from local_backend.engine.sampling import NO_TOKENS, SampledToken, SamplingInput, SamplingParams, sample_batch
from local_backend.engine.scheduler import Scheduler, TokenSpan
from local_backend.engine.speculative import DraftProposer
from local_backend.loading.memory import is_out_of_memory
from local_backend.runners.runner import ModelRunner, RaggedRunner
from local_backend.runners.selection import can_sample_on
from local_backend.tokenizer.vocabulary import Vocabulary

ScheduledBatch = list[tuple[EngineRequest, TokenSpan]]

_OOM_RECOVERY_STEPS = 256  # after this many steps without running out of memory, the token limit doubles
_REQUEST_OVERHEAD = 0.7  # the cost of having a request in a step at all, in tokens
_GREEDY = SamplingInput(SamplingParams(), None, None, NO_TOKENS, {})


class Engine:
    """Generates the tokens of many requests together, one step at a time."""

    def __init__(
        self, runner: ModelRunner, vocabulary: Vocabulary, device: torch.device, options: LocalOptions
    ) -> None:
        self._runner = runner
        self._vocab_size = len(vocabulary)
        self._sample_on_device = options.fast_paths and can_sample_on(device)
        self._proposer = DraftProposer(vocabulary)
        # transformers' own cache cannot drop rejected drafts.
        self._speculative = options.fast_paths and runner.prefix_caching
        # The tokens that keep the device busy, and a step's fixed cost in tokens: mostly reading the weights.
        max_step_tokens, self._step_overhead = (4096, 128) if device.type == "cuda" else (256, 8)
        self._max_step_tokens = max(max_step_tokens, 2 * options.max_batch)
        num_blocks, on_cpu = runner.cache_tokens // BLOCK_SIZE, device.type == "cpu"
        # Memory is committed lazily only on the CPU, and a size that the user chose is meant to be used.
        max_evictable = num_blocks // 8 if on_cpu and options.cache_tokens is None else None
        self.scheduler = Scheduler[EngineRequest](
            BlockPool(num_blocks, prefix_caching=runner.prefix_caching, max_evictable=max_evictable),
            options.max_batch,
            self._max_step_tokens,
            runner.long_rope_threshold,
            self._step_overhead,
            # On a GPU the copies would take longer to launch than a few tokens do to compute.
            runner.kv_cache.copy_block if on_cpu and isinstance(runner, RaggedRunner) else None,
        )
        self._token_limit = self._max_step_tokens
        """How many tokens fit in memory in one forward pass, as far as is known."""
        self._steps_since_oom = 0
        self.backlog = Backlog()
        self.is_stalled = False
        """Whether the last step found nothing to do but wait for a helper."""
        self.last_step_time = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.backlog)

    def add_request(self, request: EngineRequest) -> None:
        if request.group.size == 1:
            self._advance(request)
        else:
            self.backlog.add(request)

    def fail_all(self, make_error: Callable[[], Exception]) -> None:
        for request in (*self.scheduler.sequences, *self.backlog.requests):
            if not request.finished:
                request.fail(make_error())

    @torch.inference_mode()
    def step(self) -> None:
        if self.backlog:
            for request in self.backlog.take_due():
                self._advance(request)
            self.backlog.start_helpers()
        if scheduled := self.scheduler.schedule():
            for batch, sampled in self._run(scheduled):
                self._accept(batch, sampled)
            for request, _ in scheduled:
                if not (request.ready or request.finished):
                    self.backlog.add(request)
        self.scheduler.remove_finished()
        self.is_stalled = not scheduled and bool(self.backlog) and not self.backlog.has_due
        self.last_step_time = time.monotonic()
        self._steps_since_oom += 1
        if self._steps_since_oom % _OOM_RECOVERY_STEPS == 0:
            self._token_limit = min(2 * self._token_limit, self._max_step_tokens)

    def _advance(self, request: EngineRequest) -> None:
        with _fail_on_error(request):
            request.jump_forward()
        if request.finished:  # a reply that is wholly forced needs no model
            return
        if not request.ready:
            self.backlog.add(request)
        elif not request.is_scheduled:
            request.is_scheduled = True
            self.scheduler.add(request, first=request.is_follow_up)

    def _run(self, batch: ScheduledBatch) -> Iterator[tuple[ScheduledBatch, list[SampledToken]]]:
        """Yields each forward pass that succeeded. Normally there is one, with draft tokens."""
        if self._speculative and self._token_limit == self._max_step_tokens:
            drafted = self._add_drafts(batch)
            if drafted != batch and isinstance(sampled := self._forward(drafted), list):
                yield drafted, sampled
                return
        yield from self._run_or_split(batch)

    def _run_or_split(self, batch: ScheduledBatch) -> Iterator[tuple[ScheduledBatch, list[SampledToken]]]:
        """A batch that fails is halved, which needs less memory and isolates a request that is at fault."""
        size, (request, span) = sum(span.end - span.start for _, span in batch), batch[0]
        if size <= self._token_limit:
            outcome = self._forward(batch)
            if isinstance(outcome, list):
                yield batch, outcome
                return
            if is_out_of_memory(outcome):
                # If one token is too much, the request is at fault and not the size of the pass.
                self._token_limit, self._steps_since_oom = size // 2 or self._max_step_tokens, 0
            if len(batch) == 1 and size <= self._token_limit:
                request.fail(_model_failed(outcome))
                return
        if len(batch) > 1:
            yield from self._run_or_split(batch[: len(batch) // 2])
            yield from self._run_or_split(batch[len(batch) // 2 :])
        else:  # the rest of its prefill is left for later steps
            yield from self._run_or_split([(request, span._replace(end=span.start + self._token_limit))])

    def _add_drafts(self, batch: ScheduledBatch) -> ScheduledBatch:
        # The more requests share a step's fixed cost, the less one gains by needing fewer steps.
        saving, drafted = _REQUEST_OVERHEAD + self._step_overhead / len(batch), []
        for request, span in batch:
            with _fail_on_error(request):
                may_draft = span.is_last_chunk and self.scheduler.may_draft(request)
                if may_draft and (drafts := request.propose_drafts(self._proposer, saving)):
                    longer = span._replace(drafts=drafts)
                    span = longer if self.scheduler.allocate_drafts(longer) else span
            drafted.append((request, span))
        return drafted

    def _forward(self, batch: ScheduledBatch) -> list[SampledToken] | Exception:
        """Run the model once and sample, or return the error."""
        try:
            states = self._runner.forward([span for _, span in batch])
            # A GPU is still running the model, so computing the masks here costs no time.
            inputs = [one for request, span in batch for one in _sampling_inputs(request, span)]
            return sample_batch(self._runner, states, inputs, self._vocab_size, self._sample_on_device)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the tensors that filled the memory
            for request, _ in batch:  # transformers' cache may be half written
                request.past_key_values = None
            return error

    def _accept(self, batch: ScheduledBatch, sampled: list[SampledToken]) -> None:
        remaining = iter(sampled)
        for request, span in batch:
            num_accepted, tokens = 0, list(itertools.islice(remaining, len(span.sample_offsets)))
            if tokens and not request.ready:  # its mask was deferred, so its last token is run again
                span, request.past_key_values = span._replace(end=span.end - 1), None
            elif tokens and not request.finished:
                with _fail_on_error(request):
                    num_accepted = request.accept(tokens, span.drafts, self._proposer)
            self.scheduler.mark_computed(span._replace(drafts=span.drafts[:num_accepted]))


def _sampling_inputs(request: EngineRequest, span: TokenSpan) -> list[SamplingInput]:
    if span.is_last_chunk and request.ready and not request.finished:
        with _fail_on_error(request):
            return request.sampling_inputs(span.drafts)
    return [_GREEDY] * len(span.sample_offsets)


@contextlib.contextmanager
def _fail_on_error(request: EngineRequest) -> Iterator[None]:
    """An error fails only this request. One from a user's guide reaches the caller as it was raised."""
    try:
        yield
    except StepDeferred as step:
        request.defer(step)
    except BaseException as error:
        request.fail(_model_failed(error) if is_out_of_memory(error) else error)


def _model_failed(cause: BaseException) -> ServerError:
    error = ServerError(f"The local model failed: {cause}", status=500)
    if is_out_of_memory(cause):
        error = ServerError(
            f"The local model ran out of memory, even for this request alone: {cause!r}.",
            code="out_of_memory",
            hint="Shorten the request, or lower LocalOptions(cache_tokens=...).",
            status=500,
        )
    error.__cause__ = cause
    return error
