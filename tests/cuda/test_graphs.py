"""The whole CUDA path on the CPU: kernels, padding, static buffers, and the fallback when one is broken."""

import math

import pytest
import torch

from benchmarks.gpu import rehearsal
from hfclient import Client, LocalOptions
from local_backend.engine import engine, sampling
from local_backend.engine.block_pool import BlockTable
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels.cuda import graphs, host_sync, paged_attention
from local_backend.kernels.torch_attention import TorchAttention
from local_backend.loading.loader import choose_dtype
from local_backend.runners import selection
from local_backend.runners.fused_llama import FusedLlama
from local_backend.runners.runner import RaggedRunner
from tests.support.parts import random_model, save_small
from tests.support.runners import assert_matches_plain_forward

ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 1, "sliding_window": 24}
EXPERTS = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "DeepseekV3": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    | {"first_k_dense_replace": 0, "moe_intermediate_size": 16, "q_lora_rank": 8, "kv_lora_rank": 8}
    | {"num_key_value_heads": 4, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    | {"sliding_window": None},
}


@pytest.fixture(autouse=True)
def _as_on_cuda():
    with rehearsal.rehearsal():
        yield


@pytest.mark.filterwarnings("error::RuntimeWarning:local_backend")
def test_padded_steps_in_static_buffers(monkeypatch):
    family, settings = "Mistral", ONE_LAYER
    monkeypatch.setattr(graphs, "CAPTURE_SIZES", (1, 4, 12))  # so that some steps are too large for any
    runner = selection.choose_runner(random_model(family, **settings), 112, 112)
    sizes, load, buffer = set(), runner._write_inputs, runner._inputs.data_ptr()
    monkeypatch.setattr(runner, "_write_inputs", lambda *given: sizes.add(given[1]) or load(*given))
    assert_matches_plain_forward(runner, random_model(family, **settings))
    assert sizes >= {4, 12}
    assert runner._inputs.data_ptr() == buffer


@pytest.mark.parametrize(("limit", "value"), [("_MAX_SAMPLED", 2), ("_SPARE_TILES", 0)])
@torch.inference_mode()
def test_a_step_with_more_rows_or_tiles_than_its_graph_runs_eagerly(monkeypatch, limit, value):
    monkeypatch.setattr(graphs, "CAPTURE_SIZES", (32,))
    monkeypatch.setattr(graphs, "SMALL_STEP", 28)
    eager = RaggedRunner(FusedLlama(random_model(**ONE_LAYER)), TorchAttention, 112, math.inf)
    spans = [TokenSpan(Sequence([5 + n] * 10, BlockTable([n])), 0, 10) for n in range(3)]
    expected = eager.forward(spans)
    torch.testing.assert_close(graphs.CUDAGraphRunner(eager).forward(spans), expected)
    monkeypatch.setattr(graphs, limit, value)
    torch.testing.assert_close(graphs.CUDAGraphRunner(eager).forward(spans), expected)


@pytest.mark.filterwarnings("error::RuntimeWarning:local_backend")
def test_tokens_in_flight_reach_a_graph(monkeypatch, tmp_path):
    monkeypatch.setattr(engine, "_MIN_GAIN", math.inf)
    ahead, forward = [], graphs.CUDAGraphRunner.forward

    def spy(runner, spans):
        ahead.append(spans[0].sequence.in_flight is not None)
        return forward(runner, spans)

    monkeypatch.setattr(graphs.CUDAGraphRunner, "forward", spy)
    save_small(tmp_path, random_model(**ONE_LAYER))
    texts = []
    for fast_paths in (True, False):
        with Client(tmp_path, backend="local", local=LocalOptions(fast_paths=fast_paths)) as client:
            texts.append(client.text_generation("Hi", max_tokens=8, temperature=1, seed=0).text)
    assert texts[0] == texts[1]
    assert sum(ahead) >= 7


@pytest.mark.filterwarnings("error::RuntimeWarning:local_backend")
@pytest.mark.parametrize("family", EXPERTS)
def test_mixtures_of_experts_get_graphs(monkeypatch, family):
    monkeypatch.setattr(graphs, "CAPTURE_SIZES", (4, 28))
    runner = selection.choose_runner(random_model(family, **ONE_LAYER | EXPERTS[family]), 112, 112)
    assert isinstance(runner, graphs.CUDAGraphRunner)  # whose logits the self-check has compared
    assert runner.sizes == (4, 28)


def test_a_padding_token_in_the_config_costs_no_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "CAPTURE_SIZES", (4,))
    model = random_model("GPT2", num_hidden_layers=1, num_attention_heads=1, pad_token_id=0)
    assert isinstance(selection.choose_runner(model, 112, 112), graphs.CUDAGraphRunner)


def test_a_model_that_waits_for_the_gpu_keeps_the_kernel_and_gets_no_graphs():
    model = random_model("Mixtral", **ONE_LAYER | EXPERTS["Mixtral"])
    model.set_experts_implementation("eager")  # a loop over the experts that were hit
    with pytest.warns(RuntimeWarning, match="without CUDA graphs.*waits for the GPU"):
        runner = selection.choose_runner(model, 112, 112)
    assert isinstance(runner, RaggedRunner)
    assert runner.make_attention is not TorchAttention


def test_only_the_sizes_that_do_not_wait_are_captured(monkeypatch):
    monkeypatch.setattr(host_sync, "_has_grouped_kernel", lambda rows: len(rows) <= 2 * 4)
    model = random_model("Mixtral", **ONE_LAYER | EXPERTS["Mixtral"])
    model.set_experts_implementation("grouped_mm")
    assert selection.choose_runner(model, 112, 112).sizes == (1, 4)


def without_triton(name, grid, **arguments):
    raise ModuleNotFoundError("No module named 'triton'")


def ignoring_windows(name, grid, launch=paged_attention.launch, **arguments):
    launch(name, grid, **arguments | ({"window": 10**6} if name == "attend" else {}))


@pytest.mark.parametrize("launch", [without_triton, ignoring_windows])
def test_a_broken_kernel_falls_back(monkeypatch, launch):
    monkeypatch.setattr(paged_attention, "launch", launch)
    with pytest.warns(RuntimeWarning, match="without the paged attention kernel"):
        runner = selection.choose_runner(random_model(**ONE_LAYER), 112, 112)
    assert runner.make_attention is TorchAttention
    assert_matches_plain_forward(runner, random_model(**ONE_LAYER))


def test_a_graph_that_replays_old_inputs_falls_back(monkeypatch):
    monkeypatch.setattr(
        graphs, "GraphCapturer", lambda: lambda work: graphs.CapturedGraph(lambda: None, work())
    )
    with pytest.warns(RuntimeWarning, match="without CUDA graphs.*differ"):
        runner = selection.choose_runner(random_model(**ONE_LAYER), 112, 112)
    assert isinstance(runner, RaggedRunner)


def test_sampling_that_disagrees_goes_to_the_host(monkeypatch, tmp_path):
    outcomes, errors = sampling.sample_on_device, [1]
    monkeypatch.setattr(
        sampling, "sample_on_device", lambda *given: outcomes(*given) + (errors.pop() if errors else 0)
    )
    save_small(tmp_path, random_model(**ONE_LAYER | {"num_hidden_layers": 2}))
    texts = []
    with pytest.warns(RuntimeWarning, match="without sampling on the device"):  # noqa: PT031
        for fast_paths in (True, False):
            with Client(tmp_path, backend="local", local=LocalOptions(fast_paths=fast_paths)) as client:
                texts.append(client.text_generation("Hi", max_tokens=5, temperature=1, seed=0).text)
    assert texts[0] == texts[1] != ""


@pytest.mark.parametrize(("has_bfloat16", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_older_cards_get_float16(monkeypatch, has_bfloat16, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    assert choose_dtype(None, torch.device("cuda")) == dtype
