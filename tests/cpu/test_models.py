"""Whole models on the kernels: what a load keeps, 8-bit weights, remembered verdicts, and giving way."""

import os
import sys
import warnings

import pytest
import torch
import transformers
from torch.utils._pytree import tree_map_only

import hfclient as hf
from hfclient import Client, LocalOptions
from local_backend import disk_cache
from local_backend.engine.block_pool import BlockTable
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels.cpu import compiler, stored_weight
from local_backend.kernels.cpu.matrix import Linear, Matrix
from local_backend.kernels.cpu.paged_attention import CpuAttention
from local_backend.kernels.cpu.stored_weight import StoredWeight
from local_backend.kernels.torch_attention import TorchAttention
from local_backend.loading import cpu_weights, loader, memory
from local_backend.loading.mapped_files import Mappings
from local_backend.runners import native_llama, selection
from local_backend.runners.self_check import SelfCheck
from local_backend.runners.transformers_model import TransformersModel
from tests.local.checkpoints import amend, assert_same_logits, refusal, rewrite
from tests.local.test_runners import build
from tests.support.hybrids import hybrid_model
from tests.support.parts import MODEL, SENTENCE, random_model, save_small
from tests.support.runners import assert_matches_plain_forward

pytestmark = pytest.mark.filterwarnings("error:The local model runs more slowly")


def publish(folder, model, dtype=torch.bfloat16):
    """Save it in 16 bits, and return those weights in float32."""
    save_small(folder, model.to(dtype))
    # The default attention of older transformers leaves out the soft cap of Gemma 2.
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def load(folder, **options):
    return loader.load(str(folder), LocalOptions(**options), None)[0]


def kinds(model):
    return {name: weight.matrix.kind for name, weight in stored_weight.stored_weights(model)}


@pytest.mark.parametrize(
    "case", ["Llama-biased", "Qwen3", "Gemma3Text", "Mixtral", "GptOss", "GPT2", "Llama4Text", "Qwen3Next"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_give_float32s_logits_and_are_never_widened_whole(tmp_path, monkeypatch, case, dtype):
    reference = publish(tmp_path, (hybrid_model if case == "Qwen3Next" else build)(case), dtype)
    monkeypatch.setattr(StoredWeight, "widen", lambda weight: pytest.fail(f"widened {weight.shape}"))
    model = load(tmp_path)
    assert set(kinds(model).values()) == {str(dtype).removeprefix("torch.")}
    assert all(one.numel() < 1000 for one in model.parameters() if not isinstance(one, StoredWeight))
    if case == "Qwen3Next":
        assert_same_logits(tmp_path, reference, 2e-5)
    else:
        assert_matches_plain_forward(selection.choose_runner(model, 112, 112), reference, 2e-5)


def test_tensors_that_are_stored_in_32_bits_keep_them(tmp_path):
    def refine(tensors):
        for key in ("lm_head.weight", "model.norm.weight", "model.layers.0.self_attn.k_proj.weight"):
            tensors[key] = tensors[key].float() + 1e-3 * torch.randn(tensors[key].shape)

    publish(tmp_path, build("Llama"))
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        rewrite(tmp_path, refine), dtype=torch.float32
    )
    found = kinds(model := load(tmp_path))
    assert (found["lm_head.weight"], found["model.layers.0.mlp.up_proj.weight"]) == ("float32", "bfloat16")
    assert_matches_plain_forward(selection.choose_runner(model, 112, 112), reference, 2e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_published_weights_are_read_from_their_file():
    model = load(MODEL)
    [file] = model.weight_files
    spans = [(one.start, one.end) for one in Mappings()._mappings if one.path == str(file.path)]
    matrices = [weight.matrix.data for _, weight in stored_weight.stored_weights(model)]
    assert sum(data.nbytes for data in matrices) > 0.99 * file.size
    assert all(any(start <= data.data_ptr() < end for start, end in spans) for data in matrices)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_dtype_rounds_only_the_weights(tmp_path, dtype):
    save_small(tmp_path)
    assert set(kinds(load(tmp_path, dtype=dtype)).values()) == {dtype}
    rounded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=getattr(torch, dtype)).float()
    assert_same_logits(tmp_path, rounded, 2e-5, dtype=dtype)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("columns", [7, 32])
def test_any_other_use_of_a_stored_weight_is_that_of_float32(is_transposed, columns):
    def products(one):
        linear = torch.nn.functional.linear(torch.ones(2, columns), one[1], bias=torch.ones(5))
        return (
            linear,
            torch.ones(2, columns) @ one[2].T,
            torch.ones(2, 5) @ one[0],
            torch.ones(3, 2, 5).bmm(one),
        )

    def write_to_an_earlier_view(one):
        expert = one[1]
        one.div_(2)
        return torch.nn.functional.linear(torch.ones(columns), expert), expert.mul_(3)

    for use in (
        lambda one: one.mT @ one,
        lambda one: one[-1].T * 2,
        lambda one: one[torch.tensor([2, 0]), 1:],
        lambda one: one[torch.tensor(True)],
        lambda one: torch.cat([one, one.data]).sum(1),
        lambda one: one.to(torch.float64),
        lambda one: one.div_(3),
        lambda one: one[:, :2].mul_(2),
        lambda one: one.data[1].T[3].zero_(),
        lambda one: torch.add(one, 1, out=one),
        lambda one: setattr(one, "data", torch.ones(3, 5, columns)),
        write_to_an_earlier_view,
    ):
        values = torch.randn(3, 5, columns).bfloat16().float()
        weight = StoredWeight.of(values.bfloat16(), is_transposed)
        assert (weight.dtype, weight.shape, len(weight)) == (torch.float32, values.shape, 3)
        assert weight[1].T.shape == (columns, 5)
        found, expected = use(weight), use(values)
        torch.testing.assert_close(tree_map_only(StoredWeight, StoredWeight.widen, found), expected)
        torch.testing.assert_close(products(weight), products(values))


def test_falcon_multiplies_by_a_transpose_without_widening(tmp_path, monkeypatch):
    config = transformers.FalconConfig(
        vocab_size=300, hidden_size=32, num_hidden_layers=2, num_attention_heads=4
    )
    reference = publish(tmp_path, transformers.FalconForCausalLM(config))
    monkeypatch.setattr(StoredWeight, "widen", lambda weight: pytest.fail(f"widened {weight.shape}"))
    with warnings.catch_warnings(action="ignore"):
        assert_same_logits(tmp_path, reference, 2e-5)


def test_an_encoder_is_refused_in_8_bits_too(tmp_path):
    save_small(tmp_path, random_model("Bert", is_decoder=False, initializer_range=0.02))
    assert "both directions" in str(refusal(tmp_path, quantize="int8"))


def test_a_passing_failure_is_not_remembered(tmp_path, monkeypatch):
    publish(tmp_path, build("Gemma2"))
    with monkeypatch.context() as patch:
        patch.setattr(TransformersModel, "hidden_states", lambda *given: bytes(1 << 60))
        with pytest.warns(RuntimeWarning, match="one request at a time"):
            selection.choose_runner(load(tmp_path), 112, 112)
    assert selection.choose_runner(load(tmp_path), 112, 112).prefix_caching


def test_weights_that_are_overwritten_in_place_are_noticed(tmp_path):
    publish(tmp_path, build("Llama"))
    file = tmp_path / "model.safetensors"
    content = file.read_bytes()
    with Client(tmp_path, backend="local") as overwritten, Client(tmp_path, backend="local") as replaced:
        overwritten.wait_until_ready()
        os.utime(file, ns=(0, 0))  # since the clock may not have moved
        file.write_bytes(content)
        with pytest.raises(hf.UsageError, match="model.safetensors was written to") as caught:
            overwritten.chat("Hi", max_tokens=1)
        assert caught.value.code == "weights_changed"
        expected = replaced.text_generation(SENTENCE, max_tokens=5).text
        (tmp_path / "new").write_bytes(bytes(len(content)))
        (tmp_path / "new").replace(file)
        assert replaced.text_generation(SENTENCE, max_tokens=5).text == expected


@pytest.mark.parametrize("case", ["Llama-biased", "Phi3", "Mixtral", "GptOss", "GPT2"])
def test_8_bit_weights_run_as_plain_pytorch_runs_them(tmp_path, case):
    exact = publish(tmp_path, build(case))
    model, rounded = load(tmp_path, quantize="int8"), load(tmp_path, quantize="int8")
    assert set(kinds(model).values()) == {"int8"}
    stored_weight.unwrap_weights(rounded)
    for name, weight in exact.named_parameters():
        error = (rounded.get_parameter(name) - weight).norm()
        assert 0 < error < 0.01 * weight.norm() if name in kinds(model) else error == 0
    assert_matches_plain_forward(selection.choose_runner(model, 112, 112), rounded, 5e-3)
    for fast_paths in (True, False):
        assert_same_logits(tmp_path, rounded, quantize="int8", fast_paths=fast_paths)


def test_a_router_is_not_rounded():
    model = build("Phi3")
    model.model.layers[0].mlp.router = torch.nn.Linear(32, 4)
    cpu_weights.prepare(model, quantize=True)
    assert [name for name, kind in kinds(model).items() if kind != "int8"] == [
        "model.layers.0.mlp.router.weight"
    ]


def test_real_weights_in_8_bits_are_close(smol):
    def ask(client):
        result = client.text_generation("The capital of France is", max_tokens=1, logprobs=True)
        return result.text, result.choices[0].logprobs.content[0].logprob

    with Client(MODEL, backend="local", local=LocalOptions(quantize="int8")) as rounded:
        (text, logprob), (exact_text, exact) = ask(rounded), ask(smol)
    assert text == exact_text == " Paris"
    assert 0 < abs(logprob - exact) < 0.15


def test_8_bits_are_refused_off_the_cpu_and_other_widths_anywhere(small_folder):
    assert refusal(small_folder, quantize="int8", device="meta").code == "quantize_needs_cpu"
    with pytest.raises(hf.UsageError, match='quantize must be "int8" or None'):
        LocalOptions(quantize="int4")


@pytest.fixture
def checks(monkeypatch):
    """One entry for each load that ran the self-checks."""
    made, begin = [], SelfCheck.__init__
    monkeypatch.setattr(SelfCheck, "__init__", lambda *given: made.append(1) or begin(*given))
    return made


@pytest.mark.parametrize("case", ["Mistral", "Gemma2", "Llama4Text", "Qwen3Next", "Bloom", "Rwkv"])
def test_a_second_load_takes_the_same_path_without_the_checks(tmp_path, checks, case):
    reference = publish(tmp_path, (hybrid_model if case == "Qwen3Next" else build)(case))
    paths = []
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            runner = selection.choose_runner(model := load(tmp_path), None, 4096)
        inner = getattr(runner, "model", None), getattr(runner, "make_attention", None)
        has_pools = case == "Mistral" or all(one.pool for _, one in stored_weight.stored_weights(model))
        said = [str(one.message) for one in caught if one.category is RuntimeWarning]
        paths.append((type(runner), *map(type, inner), runner.cache_tokens, has_pools, said))
    assert paths[0] == paths[1]
    with warnings.catch_warnings(action="ignore"):
        assert_same_logits(tmp_path, reference, 5e-5)
    assert len(checks) == 1


def test_a_verdict_lasts_only_while_nothing_changes(tmp_path, checks, monkeypatch):
    def is_checked(**options):
        checks.clear()
        selection.choose_runner(load(tmp_path / "model", **options), 112, 112)
        return bool(checks)

    publish(tmp_path / "model", build("Llama"))
    digest, host = disk_cache.source_digest, compiler.host()
    for change in (
        lambda: None,
        lambda: os.utime(tmp_path / "model/model.safetensors", ns=(1, 1)),
        lambda: amend(tmp_path / "model/config.json", rms_norm_eps=1e-4),
        lambda: monkeypatch.setattr(torch, "__version__", f"{torch.__version__}.1"),
        lambda: monkeypatch.setattr(transformers, "__version__", f"{transformers.__version__}.1"),
        lambda: monkeypatch.setattr(
            disk_cache, "source_digest", lambda path: digest(path) if path.name == "cpu" else ""
        ),
        lambda: monkeypatch.setattr(
            compiler, "host", lambda: host._replace(features=f"{host.features},{host.features}")
        ),
    ):
        change()
        assert [is_checked(), is_checked()] == [True, False]
    assert [is_checked(quantize="int8"), is_checked(dtype="float16"), is_checked()] == [True, True, False]


def skewed(function):
    return lambda *arguments, **more: function(*arguments, **more) * 0.9


@pytest.mark.parametrize("fault", [skewed, lambda function: None], ids=["wrong", "missing"])
@pytest.mark.parametrize(
    ("case", "owner", "name", "paths"),
    [
        ("Llama", native_llama.NativeLlama, "logits", ["the fused Llama layers"]),
        ("Llama", Linear, "__call__", ["the fused Llama layers", "the CPU's matrix kernels"]),
        ("GptOss", Linear, "__call__", ["the CPU's matrix kernels"]),
        ("Phi3", CpuAttention, "__call__", ["the CPU's attention kernel"]),
    ],
    ids=range(4),
)
def test_a_broken_kernel_gives_way_with_a_warning_at_every_load(
    tmp_path, monkeypatch, case, owner, name, paths, fault
):
    reference = publish(tmp_path, build(case))
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    for _ in range(2):
        with pytest.warns(RuntimeWarning) as caught:
            runner = selection.choose_runner(load(tmp_path), 112, 112)
        assert [str(one.message).split("without ")[1].partition(":")[0] for one in caught] == paths
    assert_matches_plain_forward(runner, reference)


def test_attention_that_is_wrong_only_on_long_sequences_gives_way(monkeypatch):
    attend = CpuAttention.__call__
    monkeypatch.setattr(CpuAttention, "__call__", lambda one, *given: attend(one, *given) * (one.length < 64))
    with pytest.warns(RuntimeWarning, match="differ from those of plain attention"):
        runner = selection.choose_runner(build("Phi3"), 112, 112)
    assert runner.make_attention is TorchAttention


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_without_a_compiler_the_model_runs_losslessly_in_pytorch(tmp_path, monkeypatch, quantize):
    reference = publish(tmp_path, build("Llama"))
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    monkeypatch.setattr(compiler, "host", compiler.host.__wrapped__)
    with pytest.warns(RuntimeWarning, match="runs more slowly, without the CPU's kernels|8-bit") as caught:
        assert_same_logits(tmp_path, reference, 2e-5, quantize=quantize)
    assert len(caught) == (2 if quantize else 1)


def test_wrong_rounding_gives_way(tmp_path, monkeypatch):
    reference = publish(tmp_path, build("Llama"))
    monkeypatch.setattr(Matrix, "quantize_into", lambda source, rounded, pool: rounded.data.fill_(1))
    with pytest.warns(RuntimeWarning, match="without 8-bit weights"):
        assert_same_logits(tmp_path, reference, 2e-5, quantize="int8")


def test_a_token_outside_the_vocabulary_fails_and_reads_nothing():
    runner = selection.choose_runner(random_model("Llama"), 112, 112)
    for token in (300, 1 << 40):
        with pytest.raises(IndexError):
            runner.forward([TokenSpan(Sequence([token], BlockTable([0])), 0, 1)])


def test_a_write_during_a_step_fails_the_call(tmp_path, monkeypatch):
    publish(tmp_path, build("Llama"))
    logits = native_llama.NativeLlama.logits

    def meanwhile(*given):
        os.utime(tmp_path / "model.safetensors", ns=(0, 0))
        return logits(*given)

    with Client(tmp_path, backend="local") as client:
        client.wait_until_ready()
        monkeypatch.setattr(native_llama.NativeLlama, "logits", meanwhile)
        with pytest.raises(hf.UsageError, match="was written to"):
            client.chat("Hi", max_tokens=1)


def test_a_truncated_file_is_not_read(tmp_path):
    publish(tmp_path, build("Llama"))
    with Client(tmp_path, backend="local") as client:
        client.wait_until_ready()
        os.truncate(tmp_path / "model.safetensors", 0)
        with pytest.raises(hf.UsageError, match="was written to"):
            client.chat("Hi", max_tokens=1)


def test_weights_that_would_not_fit_in_float32_stay_as_they_are(tmp_path, monkeypatch):
    reference = publish(tmp_path, build("Llama"))
    monkeypatch.setattr(compiler, "host", lambda: 1 / 0)
    monkeypatch.setattr(memory, "physical_bytes", lambda: 100_000)
    with pytest.warns(RuntimeWarning, match="without the CPU's kernels"):
        runner = selection.choose_runner(model := load(tmp_path), 112, 112)
    assert list(kinds(model).values()) == ["bfloat16"] * 16
    assert_matches_plain_forward(runner, reference, 2e-5)
