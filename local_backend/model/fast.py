"""The fast paths. Each is tried on top of those before it, and gives way with a warning."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from local_backend.cuda import graphs, proofs
from local_backend.cuda.paged import PagedAttention
from local_backend.model import halves, lean
from local_backend.model.attention import GatheredAttention
from local_backend.model.batch import Planner
from local_backend.model.runner import Network, RaggedRunner, Runner
from local_backend.model.trial import CACHE_TOKENS, Trial

_TRUNK_PAGES = 48  # less copying than this costs less than the further calls that a trunk needs


@contextlib.contextmanager
def attempt(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # an operator may be gone, or fail in any way
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        warnings.warn(
            f"The local model runs more slowly, without {name}: {reason}", RuntimeWarning, stacklevel=1
        )


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


class ChunkAccumulator:
    """The best parts that have proved themselves so far."""

    def __init__(self, model: Any, proved: RaggedRunner, trial: Trial) -> None:
        self._model = model
        self._trial = trial
        self._network, self._planner, self._short_length = proved.network, proved.planner, proved.short_length
        self._wants_graphs = False

    def runner(self, cache_tokens: int) -> RaggedRunner:
        return RaggedRunner(self._network, self._planner, cache_tokens, self._short_length)

    def speed_up(self) -> None:
        if lean.fits(self._model):
            with attempt("the lean layer loop"):
                self._check(network := lean.LeanNetwork(self._model), self._planner)
                self._network = network
        if is_cuda(self._network.device):
            self._for_cuda()
        elif self._network.device.type == "cpu":
            self._for_cpu()

    def finish(self, runner: RaggedRunner) -> Runner:
        """Graphs hold the addresses of the cache, so they come when that has its final size."""
        if self._wants_graphs and runner.cache_tokens >= CACHE_TOKENS:
            with attempt("CUDA graphs"):
                self._trial.check(graphed := graphs.GraphedRunner(runner))
                return graphed
        return runner

    def _check(self, network: Network, planner: Planner) -> None:
        self._trial.check(RaggedRunner(network, planner, CACHE_TOKENS, self._short_length))

    def _for_cuda(self) -> None:
        with attempt("the paged attention kernel"):
            self._check(self._network, witness := proofs.Witness())
            proofs.check_attention(witness)
            self._planner, self._wants_graphs = PagedAttention.of, graphs.can_record(self._model)

    def _for_cpu(self) -> None:
        with attempt("reading shared prefixes once"):
            self._check(self._network, functools.partial(GatheredAttention, trunks=0))
            self._planner = functools.partial(GatheredAttention, trunks=_TRUNK_PAGES)
        if self._model.dtype == torch.float32:
            with attempt("16-bit weights"):
                if isinstance(self._network, lean.LeanNetwork):
                    self._model.to("meta")  # so that each matrix is freed when it has been replaced
                    self._network.halve()
                else:
                    with halves.swapped_into(self._model):
                        self._check(self._network, self._planner)


def picks_on(device: torch.device) -> bool:
    """Whether tokens can be picked where the logits are."""
    with attempt("sampling on the device"):
        proofs.check_picking(device)
        return True
    return False
