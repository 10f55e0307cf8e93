"""Hybrids and Llama 4 as on a GPU: under the paged attention kernel, and with no wait for the host."""

import pytest
import torch

from benchmarks.gpu import rehearsal
from local_backend.engine.block_pool import BlockTable
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels.cuda.block_tables import DeviceBlockTables
from local_backend.kernels.cuda.paged_attention import PagedAttention
from local_backend.runners import selection, transformers_model
from local_backend.runners.hybrid import HybridRunner
from tests.cuda.test_devices import DeviceChecker
from tests.support.hybrids import hybrid_model
from tests.support.parts import random_model


@pytest.mark.parametrize(
    "case", ["Qwen3_5Text", "Qwen3Next", "OlmoHybrid", "Lfm2", "GraniteMoeHybrid", "NemotronH", "FalconH1"]
)
@torch.no_grad()
def test_a_step_never_comes_back_to_the_host(case):
    model = hybrid_model(case).to("meta", torch.bfloat16)
    model.set_attn_implementation(transformers_model.ATTENTION)
    sequences = [Sequence([1] * 70, BlockTable([0] * 5)), *(Sequence([1], BlockTable([1])) for _ in range(4))]
    with DeviceChecker() as checker:
        runner = selection._ragged_runner(model)
        runner = HybridRunner(
            runner.model, runner.make_attention, 48, runner.long_rope_threshold, runner.mixers, 8
        )
        runner.forward([TokenSpan(one, 0, len(one.tokens)) for one in sequences])
        sequences[0].tokens += [1] * 3
        sequences[4].tokens += [1] * 2  # with slots between them, so that their states are gathered
        states = runner.forward([TokenSpan(sequences[0], 70, 73), TokenSpan(sequences[4], 1, 3)])
    assert states.is_meta
    assert len(states) == 2
    assert checker.transfers == 0


@pytest.mark.filterwarnings("error::RuntimeWarning:local_backend")
def test_a_hybrid_gets_the_attention_kernel_and_no_graphs():
    with rehearsal.rehearsal():
        runner = selection.choose_runner(hybrid_model("Lfm2", num_key_value_heads=1), 112, 112)
    assert isinstance(runner, HybridRunner)
    assert isinstance(runner.make_attention, DeviceBlockTables)


@pytest.mark.filterwarnings("error::RuntimeWarning:local_backend")
@torch.inference_mode()
def test_llama_4_past_its_chunks_under_the_attention_kernel():
    settings = {"num_local_experts": 1, "num_key_value_heads": 1, "no_rope_layers": [1, 0]}
    settings |= {
        "intermediate_size_mlp": 48,
        "attention_chunk_size": 16,
        "floor_scale": 24,
        "attn_scale": 1.0,
    }
    sequence = Sequence(list(range(3, 43)), BlockTable([2, 0, 1]))
    with rehearsal.rehearsal():
        runner = selection.choose_runner(random_model("Llama4Text", **settings), 48, 48)
        runner.forward([TokenSpan(sequence, 0, 28)])
        found = runner.forward([TokenSpan(sequence, 28, 40)])
    assert runner.make_attention == PagedAttention.from_spans
    expected = random_model("Llama4Text", **settings)(torch.tensor([sequence.tokens])).logits[:, -1]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)
