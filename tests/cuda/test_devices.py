"""Steps on the meta device, which like a GPU is not the host: nothing may be on the wrong side."""

import pytest
import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu import rehearsal
from local_backend.engine.block_pool import BlockTable
from local_backend.engine.sampling import sample_batch
from local_backend.engine.sequence import DraftTokens, Sequence, TokenSpan
from local_backend.kernels.cuda import graphs, paged_attention
from local_backend.kernels.torch_attention import TorchAttention
from local_backend.runners import fused_llama, transformers_model
from local_backend.runners.runner import RaggedRunner
from tests.support.parts import random_model
from tests.support.sampling import WIDTH, mixed_inputs


class DeviceChecker(TorchDispatchMode):
    """Refuses a call on two devices, and counts what comes back to the host."""

    def __init__(self):
        super().__init__()
        self.transfers = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        given = [one for one in _pytree.tree_leaves((arguments, options)) if isinstance(one, torch.Tensor)]
        assert len({one.device for one in given if one.dim()}) <= 1, f"{operator} mixes devices"
        if given and given[0].is_meta and options.get("device") == torch.device("cpu"):
            self.transfers += 1
            return torch.zeros(given[0].shape, dtype=given[0].dtype)
        return operator(*arguments, **options)  # `item` and its kin raise on meta


def check_launch(name, grid, **arguments):
    assert all(one.is_meta for one in arguments.values() if isinstance(one, torch.Tensor))


def test_the_check_itself():
    with DeviceChecker() as checker:
        torch.ones(2, device="meta").tolist()
        with pytest.raises(AssertionError, match="mixes"):
            torch.ones(2, device="meta").index_select(0, torch.tensor([1]))
        with pytest.raises(RuntimeError, match="meta"):
            bool(torch.ones(1, device="meta"))
    assert checker.transfers == 1


@pytest.mark.parametrize("path", ["plain", "kernel", "graphs"])
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma2", "Phi3", "GPT2"])
@torch.no_grad()
def test_a_step_comes_back_to_the_host_once(monkeypatch, family, path):
    monkeypatch.setattr(paged_attention, "launch", check_launch)
    monkeypatch.setattr(graphs, "GraphCapturer", lambda: rehearsal.record)
    monkeypatch.setattr(graphs, "CAPTURE_SIZES", (64,))
    model = random_model(family, vocab_size=WIDTH + 5, sliding_window=8).to("meta", torch.bfloat16)
    model.set_attn_implementation(transformers_model.ATTENTION)
    spans = [
        TokenSpan(Sequence([1] * 40, BlockTable([3, 1, 0])), 20, 40),
        TokenSpan(Sequence([1] * 9, BlockTable([2])), 8, 9, (DraftTokens([4, 5]),) * 3),
        *(TokenSpan(Sequence([1], BlockTable([4 + n])), 0, 1) for n in range(15)),
    ]
    with DeviceChecker() as checker:
        network = (
            fused_llama.FusedLlama(model)
            if path != "plain" and fused_llama.supports(model)
            else transformers_model.TransformersModel(model)
        )
        runner = RaggedRunner(
            network,
            TorchAttention if path == "plain" else paged_attention.PagedAttention.from_spans,
            320,
            999,
        )
        runner = graphs.CUDAGraphRunner(runner) if path == "graphs" else runner
        states = runner.forward(spans)
        assert checker.transfers == 0
        assert (
            len(sample_batch(runner, states, mixed_inputs(0, rows=20)[1], WIDTH, on_device=path != "plain"))
            == 20
        )
    assert checker.transfers == 1
