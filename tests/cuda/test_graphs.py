"""The whole CUDA path on the CPU: kernels, padding, static buffers, and the fallback when one is broken."""

import pytest
import torch

from benchmarks.gpu import rehearsal
from hfclient import Client, LocalOptions
from local_backend.engine import sampling
from local_backend.kernels.cuda import graphs, paged_attention
from local_backend.kernels.torch_attention import TorchAttention
from local_backend.loading.loader import choose_dtype
from local_backend.runners import selection
from local_backend.runners.runner import RaggedRunner
from tests.support.parts import random_model, save_small
from tests.support.runners import assert_matches_plain_forward

ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 1, "sliding_window": 24}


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


@pytest.mark.filterwarnings("error::RuntimeWarning:local_backend")
def test_a_model_that_asks_the_host_gets_the_kernel_and_no_graphs():
    runner = selection.choose_runner(random_model("Mixtral", **ONE_LAYER, num_local_experts=2), 112, 112)
    assert isinstance(runner, RaggedRunner)
    assert runner.make_attention == paged_attention.PagedAttention.from_spans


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
