"""The step loop. The caller turns the crank; threads live outside."""

import contextlib
import itertools
import time
import traceback
from collections.abc import Iterator
from typing import NamedTuple

import torch

from hfclient.errors import ServerError
from local_backend.engine.cache import PagePool
from local_backend.engine.drafting import Drafter
from local_backend.engine.picking import pick_all
from local_backend.engine.row import Row
from local_backend.engine.sampler import Choice, Sampling
from local_backend.engine.scheduler import Scheduler, Span
from local_backend.model.memory import is_out_of_memory
from local_backend.model.runner import RaggedRunner, Runner
from local_backend.text.vocabulary import Vocabulary

Plan = list[tuple[Row, Span]]

_CALM_STEPS = 256  # after this many without running out of memory, passes may be twice as large again
_CHOICE_COST = 0.7  # of a row's being in a step at all, in tokens
_ANY = Choice(Sampling(), None, None, [], {})


class Pace(NamedTuple):
    step_tokens: int
    """The most in a step: enough to keep the device busy."""
    step_cost: int
    """What a step costs however small it is, in tokens. Reading the weights is most of that."""


class Engine:
    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        pool: PagePool,
        max_batch: int,
        pace: Pace,
        *,
        drafts: bool,
        picks_on_device: bool,
    ) -> None:
        self._runner = runner
        self._picks_on_device = picks_on_device
        self._width = len(vocabulary)
        self._drafter = Drafter(vocabulary)
        self._drafts = drafts and runner.shares_pages  # the library's own cache cannot forget a wrong guess
        self._step_tokens, self._step_cost = max(pace.step_tokens, 2 * max_batch), pace.step_cost
        # On a GPU the copies would take longer to launch than a few tokens do to compute.
        copy_page = None
        if isinstance(runner, RaggedRunner) and runner.network.device.type == "cpu":
            copy_page = runner.store.copy_page
        self.scheduler = Scheduler[Row](
            pool, max_batch, self._step_tokens, runner.short_length, pace.step_cost, copy_page
        )
        self._pass_tokens = self._step_tokens
        """How many tokens memory allows in one forward pass, as far as is known."""
        self._calm = 0
        self.last_step = 0.0
        """When a step last ended."""

    @property
    def rows(self) -> list[Row]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, row: Row) -> None:
        with _alone(row):
            row.advance()
        if not row.done:  # a reply that is wholly forced needs no model
            self.scheduler.waiting.append(row)

    @torch.inference_mode()
    def step(self) -> None:
        if plan := self.scheduler.schedule():
            guessed = (
                self._with_guesses(plan) if self._drafts and self._pass_tokens == self._step_tokens else plan
            )
            if guessed == plan or self._pass(guessed) is not None:
                self._run(plan)
        self.scheduler.sweep()
        self.last_step = time.monotonic()
        self._calm += 1
        if self._calm % _CALM_STEPS == 0:
            self._pass_tokens = min(2 * self._pass_tokens, self._step_tokens)

    def _with_guesses(self, plan: Plan) -> Plan:
        # The more rows share a step, the less a row gains by needing fewer.
        saving, guessed = _CHOICE_COST + self._step_cost / len(plan), []
        for row, span in plan:
            with _alone(row):
                if span.reaches_end and (guesses := row.guess(self._drafter, saving)):
                    longer = span._replace(guesses=guesses)
                    span = longer if self.scheduler.room_for_guesses(longer) else span
            guessed.append((row, span))
        return guessed

    def _run(self, plan: Plan) -> None:
        size = sum(span.end - span.start for _, span in plan)
        if size <= self._pass_tokens:
            failure = self._pass(plan)
            if failure is None:
                return
            if is_out_of_memory(failure):
                # Where one token is too much, the row was at fault and not the size of the pass.
                self._pass_tokens, self._calm = size // 2 or self._step_tokens, 0
            if len(plan) == 1 and size <= self._pass_tokens:
                plan[0][0].fail(_model_failed(failure))
                return
        if len(plan) > 1:
            # Halves need less memory, and narrow a failure down to the row that causes it.
            self._run(plan[: len(plan) // 2])
            self._run(plan[len(plan) // 2 :])
        else:
            row, span = plan[0]  # the rest of it is left for later steps
            self._run([(row, span._replace(end=span.start + self._pass_tokens))])

    def _pass(self, plan: Plan) -> Exception | None:
        """Run the model once and sample, or return what stopped the model."""
        try:
            states = self._runner.forward([span for _, span in plan])
            # A GPU is still at work, so the masks cost no time.
            choices = [choice for row, span in plan for choice in _choices(row, span)]
            picks = iter(pick_all(self._runner, states, choices, self._width, self._picks_on_device))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the tensors that filled the memory
            for row, _ in plan:  # the library's cache may be half written, so a second try starts afresh
                row.model_state = None
            return error
        for row, span in plan:
            right, its_picks = 0, list(itertools.islice(picks, len(span.choice_points)))
            if its_picks and not row.done:
                with _alone(row):
                    right = row.take(its_picks, span.guesses, self._drafter)
            self.scheduler.computed(span._replace(guesses=span.guesses[:right]))
        return None


def _choices(row: Row, span: Span) -> list[Choice]:
    if span.reaches_end and not row.done:
        with _alone(row):
            return row.choices(span.guesses)
    return [_ANY] * len(span.choice_points)


@contextlib.contextmanager
def _alone(row: Row) -> Iterator[None]:
    """An error fails this row and no other. One from a user's guide reaches the caller as it was raised."""
    try:
        yield
    except BaseException as error:
        row.fail(_model_failed(error) if is_out_of_memory(error) else error)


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
