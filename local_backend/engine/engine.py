"""The step loop: schedule, run, accept. `EngineThread` calls it.

A GPU runs a forward pass while the host goes on, so the host does what it can after the launch: the last
step's text, and this step's masks. With overlap scheduling, it also leaves a step's tokens in flight on the
device, and launches the next step on them before it reads them. That step has no drafts, and forced text
comes a step late, so the engine runs ahead only while its requests gain little from those.
"""

import copy
import functools
import math
import time
import traceback
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from hfclient.errors import ServerError
from hfclient.types.settings import LocalOptions
from local_backend.constraints.base import StepDeferred
from local_backend.engine.backlog import Backlog
from local_backend.engine.block_pool import BLOCK_SIZE, BlockPool
from local_backend.engine.request import EngineRequest
from local_backend.engine.sampling import (
    NO_TOKENS,
    PendingTokens,
    SampledToken,
    SamplingInput,
    SamplingParams,
    start_sampling,
)
from local_backend.engine.scheduler import Scheduler
from local_backend.engine.sequence import DraftTokens, InFlightToken, TokenSpan
from local_backend.engine.speculative import DraftProposer
from local_backend.loading.mapped_files import FileStamp, Mappings, find_change
from local_backend.loading.memory import is_out_of_memory
from local_backend.runners import selection
from local_backend.runners.hybrid import HybridRunner
from local_backend.runners.runner import ModelRunner, RaggedRunner
from local_backend.tokenizer.vocabulary import Vocabulary

ScheduledBatch = list[tuple[EngineRequest, TokenSpan]]

_OOM_RECOVERY_STEPS = 256  # after this many steps without running out of memory, the token limit doubles
_REQUEST_OVERHEAD = 0.7  # the cost of having a request in a step at all, in tokens
_GREEDY = SamplingInput(SamplingParams(), None, None, NO_TOKENS, {})
_MIN_GAIN = 0.1  # tokens a step, below which a request is not worth looking for drafts
_PROBE_STEPS = 32  # how often drafts are looked for all the same, in case a reply has begun to copy
# Each reader that is woken takes the GIL, so many streams get their text at most this often.
_MANY_STREAMS, _SEND_SECONDS = 16, 0.02
# What the CPU's prefix cache keeps of old prompts until some come back, as a share of the weights.
_RETAINED_SHARE, _MIN_RETAINED_BYTES = 0.02, 4 << 20


class _InFlightStep(NamedTuple):
    """A step whose tokens are unread, and the row of each request that gets one."""

    pending: PendingTokens
    rows: list[tuple[EngineRequest, int]]


class Engine:
    """Generates the tokens of many requests together, one step at a time."""

    def __init__(
        self,
        runner: ModelRunner,
        vocabulary: Vocabulary,
        device: torch.device,
        options: LocalOptions,
        weight_files: Collection[FileStamp] = (),
    ) -> None:
        self._runner = runner
        self._mapped_files = (
            list(filter(Mappings().may_include, weight_files)) if device.type == "cpu" else []
        )
        self._vocab_size = len(vocabulary)
        self._sample_on_device = options.fast_paths and selection.can_sample_on(device)
        self._proposer = DraftProposer(vocabulary)
        # transformers' own cache cannot drop rejected drafts.
        self._speculative = options.fast_paths and runner.prefix_caching
        is_cuda = selection.is_cuda(device)
        self._overlaps = is_cuda and options.fast_paths
        self._in_flight: _InFlightStep | None = None
        self._unsent: dict[EngineRequest, None] = {}
        self._sent_at = 0.0
        self._steps_since_probe = 0
        # The tokens that keep the device busy, and a step's fixed cost in tokens: mostly reading the weights.
        max_step_tokens, self._step_overhead = (4096, 128) if is_cuda else (256, 8)
        self._max_step_tokens = max(max_step_tokens, 2 * options.max_batch)
        num_blocks, on_cpu = runner.cache_tokens // BLOCK_SIZE, device.type == "cpu" and not is_cuda
        # Memory is committed lazily only on the CPU, and a size that the user chose is meant to be used.
        retention = None
        if on_cpu and options.cache_tokens is None and isinstance(runner, RaggedRunner):
            block_bytes = max(1, runner.kv_cache.bytes_per_token * BLOCK_SIZE)
            weight_bytes = sum(file.size for file in weight_files)
            at_first = max(_MIN_RETAINED_BYTES, int(_RETAINED_SHARE * weight_bytes)) // block_bytes
            retention = min(at_first, num_blocks // 8), num_blocks // 8
        hybrid = runner if isinstance(runner, HybridRunner) else None
        snapshots = hybrid if hybrid and hybrid.max_snapshots else None
        prefix_caching = runner.prefix_caching or snapshots is not None
        # On a GPU the copies would take longer to launch than a few tokens do to compute.
        copies = on_cpu and runner.prefix_caching
        self.scheduler = Scheduler[EngineRequest](
            BlockPool(num_blocks, prefix_caching=prefix_caching, retention=retention),
            min(options.max_batch, hybrid.max_sequences) if hybrid else options.max_batch,
            self._max_step_tokens,
            runner.long_rope_threshold,
            self._step_overhead,
            runner.kv_cache.copy_block if copies and isinstance(runner, RaggedRunner) else None,
            snapshots,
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
        return bool(self.scheduler.running or self.scheduler.waiting or self.backlog or self._in_flight)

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
        scheduled = self.scheduler.schedule()
        requests = [request for request, _ in scheduled]
        self._steps_since_probe += 1
        if self._in_flight is not None:
            requests += [request for request, _ in self._in_flight.rows]
            self._run_ahead(scheduled)
        elif scheduled:
            self._run(scheduled)
        for request in dict.fromkeys([one for one in requests if not (one.ready or one.finished)]):
            self.backlog.add(request)
        if not (self._overlaps and any(one.ready and not one.finished for one in requests)):
            self._send_text()  # no launch is sure to follow
        self.scheduler.remove_finished()
        if not self.busy:  # an idle engine must not keep a cancelled request alive
            self._unsent.clear()
        self.is_stalled = not requests and bool(self.backlog) and not self.backlog.has_due
        self.last_step_time = time.monotonic()
        self._steps_since_oom += 1
        if self._steps_since_oom % _OOM_RECOVERY_STEPS == 0:
            self._token_limit = min(2 * self._token_limit, self._max_step_tokens)

    def _advance(self, request: EngineRequest) -> None:
        try:
            request.jump_forward()
            request.send_text()
        except BaseException as error:
            _interrupt(request, error)
        if request.finished:  # a reply that is wholly forced needs no model
            return
        if not request.ready:
            self.backlog.add(request)
        elif not request.is_scheduled:
            request.is_scheduled = True
            self.scheduler.add(request, first=request.is_follow_up)

    def _run(self, batch: ScheduledBatch) -> None:
        """Normally one forward pass, which either has draft tokens or is left in flight."""
        may_run_ahead = False
        if self._speculative and self._token_limit == self._max_step_tokens:
            # A lookup for a lone request costs little beside a CPU's step.
            period = _PROBE_STEPS if self._overlaps else min(_PROBE_STEPS, len(batch) // 2)
            if is_probe := self._steps_since_probe >= period:
                self._steps_since_probe = 0
            may_run_ahead = self._may_run_ahead(batch)
            drafted = self._add_drafts(batch, is_probe) if is_probe or not may_run_ahead else batch
            if drafted != batch and self._forward(drafted) is None:
                return
        self._run_or_split(batch, may_run_ahead)

    def _may_run_ahead(self, batch: ScheduledBatch) -> bool:
        """Whether the next step gains more from an early launch than from drafts and forced tokens."""
        if not self._overlaps or self._steps_since_probe + 1 >= _PROBE_STEPS:
            return False
        if self._runner.long_rope_threshold < math.inf:  # a step's encoding depends on the lengths
            return False
        gain = 0.0
        for request, _ in batch:
            if request.images:  # some models run these with their own cache
                return False
            gain += request.gain
        return gain < _MIN_GAIN * len(batch)

    def _run_ahead(self, batch: ScheduledBatch) -> None:
        """Launch a step before reading the tokens of the one in flight."""
        if not batch or self._forward(batch, self._may_run_ahead(batch)) is not None:
            self._steps_since_probe = _PROBE_STEPS  # a pass that failed is run again alone, and split there
            self._collect([])

    def _run_or_split(self, batch: ScheduledBatch, may_run_ahead: bool = False) -> None:
        """A batch that fails is halved, which needs less memory and isolates a request that is at fault."""
        size, (request, span) = sum(span.end - span.start for _, span in batch), batch[0]
        if size <= self._token_limit:
            if (error := self._forward(batch, may_run_ahead)) is None:
                return
            if is_out_of_memory(error):
                # If one token is too much, the request is at fault and not the size of the pass.
                self._token_limit, self._steps_since_oom = size // 2 or self._max_step_tokens, 0
            if len(batch) == 1 and size <= self._token_limit:
                request.fail(_model_failed(error))
                return
        if len(batch) > 1:
            self._run_or_split(batch[: len(batch) // 2])
            self._run_or_split(batch[len(batch) // 2 :])
        else:  # the rest of its prefill is left for later steps
            self._run_or_split([(request, span._replace(end=span.start + self._token_limit))])

    def _add_drafts(self, batch: ScheduledBatch, is_probe: bool) -> ScheduledBatch:
        # The more requests share a step's fixed cost, the less one gains by needing fewer steps.
        saving, drafted = _REQUEST_OVERHEAD + self._step_overhead / len(batch), []
        for request, span in batch:
            if (is_probe or request.gain >= _MIN_GAIN) and span.is_last_chunk:
                try:
                    may_draft = self.scheduler.may_draft(request)
                    if may_draft and (drafts := request.propose_drafts(self._proposer, saving)):
                        longer = span._replace(drafts=drafts)
                        span = longer if self.scheduler.allocate_drafts(longer) else span
                except BaseException as error:
                    _interrupt(request, error)
            drafted.append((request, span))
        return drafted

    def _forward(self, batch: ScheduledBatch, may_run_ahead: bool = False) -> Exception | None:
        """Run the model once, sample and accept, or return the model's error."""
        if self._weights_changed():  # a truncated file cannot even be read
            return None
        try:
            num_rows = [span.num_sampled for _, span in batch]
            states = self._runner.forward([span for _, span in batch])
            # A GPU is still running the model, so the text and the masks cost no time here.
            if len(self._unsent) < _MANY_STREAMS or time.monotonic() >= self._sent_at + _SEND_SECONDS:
                self._send_text()
            batch = self._collect(batch)
            inputs = _sampling_inputs(batch, num_rows)
            pending = start_sampling(self._runner, states, inputs, self._vocab_size, self._sample_on_device)
            sampled = None if may_run_ahead and pending.on_device is not None else pending.read()
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the tensors that filled the memory
            for request, _ in batch:  # transformers' cache may be half written
                request.past_key_values = None
            return error
        if self._weights_changed():
            return None
        row, in_flight = 0, []
        for (request, span), count in zip(batch, num_rows, strict=True):
            if not count or request.finished or span.end < len(request.tokens):
                span = span._replace(drafts=())
            elif not request.ready:  # its mask was deferred, so its last token is run again
                span, request.past_key_values = span._replace(end=span.end - 1, drafts=()), None
            elif sampled is None:
                request.in_flight = InFlightToken(pending.on_device, row)
                in_flight.append((request, row))
            else:
                num_accepted = self._accept(request, sampled[row : row + count], span.drafts)
                if num_accepted < len(span.drafts):
                    span = span._replace(drafts=span.drafts[:num_accepted])
            self.scheduler.mark_computed(span)
            row += count
        self._in_flight = _InFlightStep(pending, in_flight) if in_flight else None
        return None

    def _weights_changed(self) -> bool:
        """If so, every request has failed."""
        if error := find_change(self._mapped_files):
            self.fail_all(functools.partial(copy.copy, error))
        return error is not None

    def _collect(self, batch: ScheduledBatch) -> ScheduledBatch:
        """Accept the tokens in flight. Returns `batch`, less any of them that was not appended."""
        step, self._in_flight = self._in_flight, None
        if step is None:
            return batch
        for request, _ in step.rows:
            request.in_flight = None
        try:
            sampled = step.pending.read()
        except Exception as error:
            for request, _ in step.rows:
                request.fail(_model_failed(error))
            raise
        valid: dict[EngineRequest, int] = {}
        for request, row in step.rows:
            position = len(request.tokens)
            if not request.finished:
                self._accept(request, [sampled[row]], ())
            # An end token is not appended, and forced text may take its place.
            if len(request.tokens) == position or request.tokens[position] != sampled[row].token:
                valid[request] = position
        if not valid:
            return batch
        return [(one, span._replace(end=min(span.end, valid.get(one, span.end)))) for one, span in batch]

    def _accept(
        self, request: EngineRequest, sampled: list[SampledToken], drafts: tuple[DraftTokens, ...]
    ) -> int:
        self._unsent[request] = None
        try:
            return request.accept(sampled, drafts, self._proposer)
        except BaseException as error:
            _interrupt(request, error)
            return 0

    def _send_text(self) -> None:
        unsent, self._unsent, self._sent_at = self._unsent, {}, time.monotonic()
        for request in unsent:
            try:
                request.send_text()
            except BaseException as error:
                _interrupt(request, error)


def _sampling_inputs(batch: ScheduledBatch, num_rows: list[int]) -> list[SamplingInput]:
    """A row whose token is not wanted after all, as when forced text came after its launch, is greedy."""
    inputs: list[SamplingInput] = []
    for (request, span), count in zip(batch, num_rows, strict=True):
        if count and request.ready and not request.finished and span.end == len(request.tokens):
            try:
                inputs += request.sampling_inputs(span.drafts)
                continue
            except BaseException as error:
                _interrupt(request, error)
        inputs += [_GREEDY] * count
    return inputs


def _interrupt(request: EngineRequest, error: BaseException) -> None:
    """An error fails only this request. One from a user's guide reaches the caller as it was raised."""
    if isinstance(error, StepDeferred):
        request.defer(error)
    else:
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
