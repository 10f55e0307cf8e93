"""A quantised checkpoint gives the logits of its dequantised weights, or is refused by name."""

import importlib.util
import json
import threading

import kernels
import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

from hfclient import Client, LocalOptions, Unsupported
from local_backend.loading import compressed_tensors, hub, loader, quantization
from tests.local.checkpoints import amend, assert_same_logits, refusal, rewrite, save_fp8
from tests.support.parts import random_config, random_model, save_small

EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
QWEN_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_value_heads": 16}
FP4_VALUES = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


@pytest.fixture(autouse=True)
def fetched(monkeypatch):
    """The kernels that were asked of the Hub. No test here may leave one."""
    asked = []

    def fetch(name, *args, **kwargs):
        asked.append(name)
        raise FileNotFoundError(name)

    monkeypatch.setattr(kernels, "get_kernel", fetch)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch, raising=False)
    monkeypatch.setattr(
        hub_kernels, "_kernels_kernelize", lambda model, **kwargs: asked.append("layers"), raising=False
    )
    yield asked
    assert asked == []


def save_modelopt(folder):
    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            tensors[f"{key}_scale"] = scale = tensors[key].abs().max() / 448
            tensors[key] = (tensors[key] / scale).to(torch.float8_e4m3fn)

    return rewrite(save_small(folder), quantize)


@pytest.mark.parametrize(
    ("config", "side_file", "words"),
    [
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, None, "modelopt (FP8"),
        ({"quant_algo": "FP8"}, None, "modelopt (FP8"),
        (None, {"quantization": {"quant_algo": "FP8"}}, "hf_quant_config.json"),
        ({"quant_method": "fp8"}, None, "fp8 has no scales"),
        (None, None, "float8_e4m3fn"),
    ],
)
def test_modelopts_layout_wherever_it_is_named(tmp_path, config, side_file, words):
    amend(save_modelopt(tmp_path) / "config.json", quantization_config=config)
    if side_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(side_file))
    for trust in (False, True):
        error = refusal(tmp_path, trust_remote_code=trust)
        assert error.code == "unsupported_quantization"
        assert words in str(error)
        assert "weight_scale" in str(error)


def test_a_quantised_kv_cache_leaves_the_weights_as_they_are(tmp_path):
    content = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (save_small(tmp_path) / "hf_quant_config.json").write_text(json.dumps(content))
    assert_same_logits(tmp_path, random_model())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("config", [None, {"quant_method": "fp8"}, {"quant_method": "mxfp4"}], ids=str)
def test_narrow_tensors_without_scales(tmp_path, dtype, config):
    key = "model.layers.1.mlp.up_proj.weight"
    rewrite(save_small(tmp_path), lambda tensors: tensors.update({key: tensors[key].to(dtype)}))
    amend(tmp_path / "config.json", quantization_config=config)
    assert f"({str(dtype).removeprefix('torch.')}), such as {key}" in str(refusal(tmp_path))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"quantization_config": {"quant_method": "exl3"}}, "with exl3"),
        ({"quantization_config": {"bits": 4}}, "unnamed method (bits"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "with MLX"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "with MLX"),
        ({"quantization_config": {"quant_method": "eetq"}}, "trust_remote_code=True"),
    ],
)
def test_the_config_is_enough_to_refuse(tmp_path, changes, words):
    amend(save_small(tmp_path) / "config.json", **changes)
    (tmp_path / "model.safetensors").unlink()
    assert words in str(refusal(tmp_path))


def test_a_method_in_the_text_config(tmp_path):
    text = random_config("Mistral", quantization_config={"quant_method": "exl3"})
    transformers.Mistral3Config(text_config=text).save_pretrained(tmp_path)
    assert "with exl3" in str(refusal(tmp_path))


@pytest.mark.parametrize(
    ("settings", "module", "package"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes", "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 4}, "gptqmodel", "gptqmodel"),
        ({"quant_method": "awq", "bits": 4}, "gptqmodel", "gptqmodel"),
        ({"quant_method": "compressed-tensors"}, "compressed_tensors", "compressed-tensors"),
        ({"quant_method": "torchao", "quant_type": {"default": {}}}, "torchao", "torchao"),
        ({"quant_method": "quanto"}, "optimum", "optimum-quanto"),
        ({"quant_method": "hqq"}, "hqq", "hqq"),
    ],
)
def test_a_missing_library_is_the_next_step(tmp_path, settings, module, package):
    if importlib.util.find_spec(module):
        pytest.skip(f"{package} is installed")
    random_config("Llama", quantization_config=settings).save_pretrained(tmp_path)
    error = refusal(tmp_path)
    assert f"quantised with {settings['quant_method']}" in str(error)
    assert f"pip install {package}" in error.hint


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("family", "settings"), [("Llama", {}), ("Qwen3Moe", QWEN_EXPERTS)])
@pytest.mark.parametrize("scales", [torch.float32, torch.float8_e8m0fnu], ids=str)
def test_fine_grained_fp8(tmp_path, family, settings, scales):
    assert_same_logits(tmp_path, save_fp8(tmp_path, random_model(family, **settings), (16, 16), scales))


def test_fp8_that_is_named_in_the_text_config(tmp_path):
    config = transformers.Mistral3Config(
        text_config=random_config("Mistral"), vision_config=random_config("PixtralVision", patch_size=2)
    )
    reference = save_fp8(tmp_path, transformers.AutoModelForImageTextToText.from_config(config), (16, 16))
    content = json.loads((tmp_path / "config.json").read_text())
    content["text_config"]["quantization_config"] = content.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(content))
    assert_same_logits(tmp_path, reference)


def test_fp8_with_static_activation_scales(tmp_path):
    reference = save_fp8(tmp_path, random_model(), (16, 16), activation_scheme="static")
    key = "model.layers.0.mlp.up_proj.activation_scale"
    assert_same_logits(rewrite(tmp_path, lambda tensors: tensors.update({key: torch.tensor(0.5)})), reference)


def test_fp8_with_one_scale_for_each_matrix(tmp_path):
    def squeeze(tensors):
        tensors.update({key: value.squeeze() for key, value in tensors.items() if "scale" in key})

    reference = save_fp8(tmp_path, random_model(), (64, 64))
    settings = {"quant_method": "fp8", "weight_block_size": None}
    amend(rewrite(tmp_path, squeeze) / "config.json", quantization_config=settings)
    assert_same_logits(tmp_path, reference)


def test_what_transformers_drops_from_compressed_tensors():
    rotation = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
    with pytest.raises(Unsupported, match="transform_config"):
        compressed_tensors.prepare("model", {"transform_config": rotation})
    with pytest.raises(Unsupported, match="experts.0.up_proj.weight_global_scale"):
        compressed_tensors.check_experts("model", ["layers.0.mlp.experts.0.up_proj.weight_global_scale"])


def test_fp8_blocks_that_do_not_divide_a_matrix(tmp_path):
    """transformers would scale 48 rows as two blocks of 24, without a word."""
    save_fp8(tmp_path, random_model(), (32, 32))
    assert "blocks of (32, 32), which do not divide model.layers.0.mlp" in str(refusal(tmp_path))


@pytest.mark.parametrize("trust", [False, True])
def test_mxfp4(tmp_path, trust):
    model = random_model("GptOss", intermediate_size=64, **EXPERTS).requires_grad_(False)

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(key).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            exponents = torch.randint(-5, -2, codes.shape[:-1])
            tensors[f"{key}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
            tensors[f"{key}_scales"] = (exponents + 127).to(torch.uint8)
            model.get_parameter(key).copy_((FP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(2).mT)

    rewrite(save_small(tmp_path, model), quantize)
    amend(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_same_logits(tmp_path, model, trust_remote_code=trust)


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
@pytest.mark.parametrize(("trust", "adapter"), [(False, False), (True, False), (True, True)])
def test_on_cuda_only_trust_keeps_weights_quantised(tmp_path, monkeypatch, method, trust, adapter):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    config = random_config("GptOss", quantization_config={"quant_method": method})
    files, device = hub.ModelFiles(str(tmp_path), None, None), torch.device("cuda", 0)
    quantization.prepare(files, config, device, trust=trust, has_own_code=False, for_adapter=adapter)
    assert config.quantization_config["dequantize"] == (adapter or not trust)


@pytest.mark.filterwarnings("ignore:.*ragged batches")
@pytest.mark.parametrize(
    ("family", "settings", "changes"),
    [
        ("Llama", {}, {"attn_implementation": "kernels-community/flash-attn2"}),
        ("Mixtral", EXPERTS, {"experts_implementation": "sonicmoe"}),
        ("Bamba", MAMBA | {"attn_layer_indices": [1]}, {}),
        ("Qwen3_5Text", LINEAR | {"layer_types": ["linear_attention", "full_attention"]}, {}),
    ],
)
def test_no_kernel_is_fetched(tmp_path, family, settings, changes):
    model = random_model(family, **settings)
    amend(save_small(tmp_path, model) / "config.json", **changes)
    assert_same_logits(tmp_path, model)


def test_a_kernel_that_no_setting_turns_off(tmp_path, monkeypatch, fetched):
    """RWKV asks for its kernel wherever it sees CUDA and ninja."""
    save_small(tmp_path, random_model("Rwkv", attention_hidden_size=32))
    for check in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(f"transformers.models.rwkv.modeling_rwkv.{check}", lambda: True)
    loader.load(str(tmp_path), LocalOptions(), None)
    assert fetched == []
    loader.load(str(tmp_path), LocalOptions(trust_remote_code=True), None)
    assert set(fetched) == {"kernels-community/rwkv"}
    fetched.clear()


def test_other_threads_may_fetch_kernels_during_a_load(small_folder, monkeypatch, fetched):
    def fetch():
        with pytest.raises(FileNotFoundError):
            kernels.get_kernel("own/kernel")

    def finish(model, *args, **kwargs):
        thread = threading.Thread(target=fetch)
        thread.start()
        thread.join()
        return model

    monkeypatch.setattr(quantization, "finish", finish)
    with Client(small_folder, backend="local") as client:
        client.wait_until_ready()
    fetch()
    assert fetched == ["own/kernel"] * 2
    fetched.clear()
