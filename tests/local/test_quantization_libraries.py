"""Methods that need a library of their own. None is a dependency, so each test skips without its library."""

import copy

import pytest
import torch
import transformers

from local_backend.loading import hub_kernels
from tests.local.checkpoints import assert_same_logits
from tests.local.test_adapters import assert_merged, train
from tests.local.test_quantization import fetched
from tests.support.parts import random_model, save_small

__all__ = ["fetched"]

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}


@pytest.fixture(autouse=True)
def no_kernels(fetched):
    """On a CPU with bfloat16, importing bitsandbytes asks the Hub for a kernel, and peft imports it."""
    with hub_kernels.allowed(False):
        yield


def quantize(folder, settings):
    """Quantise a small model with transformers, and save it under `folder`."""
    random_model("Llama", **SIZES, initializer_range=0.1).save_pretrained(folder / "plain")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "plain", quantization_config=settings, device_map="cpu", use_kernels=False
    )
    save_small(folder / "base", model)
    return model


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "schemes",
    [
        ["FP8_DYNAMIC"],
        ["FP8"],
        ["FP8_BLOCK"],
        ["W8A8"],
        ["W4A16"],
        ["W4A16_ASYM"],
        ["NVFP4A16"],
        ["NVFP4"],
        ["W4A16", "W8A16"],
        ["W4A16", "FP8_DYNAMIC"],
        ["FP8_BLOCK", "FP8_DYNAMIC"],
    ],
    ids=" ".join,
)
def test_compressed_tensors(tmp_path, schemes):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    model = random_model("Llama", **SIZES, initializer_range=0.1).requires_grad_(False)
    reference = copy.deepcopy(model)
    targets = [["Linear"]] if len(schemes) == 1 else [["re:.*self_attn.*proj"], ["re:.*mlp.*proj"]]
    config = quantization.QuantizationConfig(
        config_groups=dict(zip(schemes, targets, strict=True)), ignore=["lm_head"]
    )
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            largest = {("int", 4): 7, ("int", 8): 127, ("float", 4): 6, ("float", 8): 448}
            step = 0.4 / largest[scheme.weights.type, scheme.weights.num_bits]
            for key, value in module.named_parameters(recurse=False):
                if key.endswith("global_scale"):
                    value.data.fill_(2)
                elif key.endswith("scale"):
                    value.data.copy_(
                        (256 * step * (1 + torch.rand(value.shape))).to(torch.float8_e4m3fn).float() / 256
                    )
                elif key.endswith("zero_point"):
                    value.data.copy_(torch.randint(1 if scheme.weights.symmetric else 3, value.shape))
            reference.get_submodule(name).weight.copy_(
                fake_quantize(
                    module.weight,
                    module.weight_scale,
                    getattr(module, "weight_zero_point", None),
                    scheme.weights,
                    global_scale=getattr(module, "weight_global_scale", None),
                )
            )
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(save_small(tmp_path / "base", model))
    assert_same_logits(tmp_path / "base", reference)
    assert_merged(tmp_path / "adapter", train(tmp_path, model=reference, is_saved=True))


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    ],
    ids=str,
)
def test_bitsandbytes(tmp_path, settings):
    pytest.importorskip("bitsandbytes")
    reference = quantize(tmp_path, transformers.BitsAndBytesConfig(**settings)).dequantize(torch.float32)
    assert_same_logits(tmp_path / "base", reference)
    assert_merged(tmp_path / "adapter", train(tmp_path, model=reference, is_saved=True))


def test_torchao(tmp_path):
    library = pytest.importorskip("torchao.quantization")
    reference = quantize(tmp_path, transformers.TorchAoConfig(library.Int8WeightOnlyConfig()))
    assert_same_logits(tmp_path / "base", reference)
