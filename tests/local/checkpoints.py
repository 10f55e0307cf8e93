"""Edit saved checkpoints, and compare what a client makes of one with a reference model."""

import copy
import json

import huggingface_hub.hf_api
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import constants

import hfclient as hf
from hfclient import Client, LocalOptions
from tests.support.hub import FakeHub
from tests.support.parts import SENTENCE, save_small, small_tokenizer


def amend(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(folder, edit, file="model.safetensors"):
    """`edit` takes the stored tensors, and changes them in place."""
    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(folder / file).items()}
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})
    return folder


def refusal(name, kind=hf.Unsupported, **options):
    with (
        Client(name, backend="local", local=LocalOptions(**options)) as client,
        pytest.raises(kind) as caught,
    ):
        client.wait_until_ready()
    return caught.value


@torch.inference_mode()
def assert_same_logits(name, reference, tolerance=2e-3, **options):
    with Client(name, backend="local", local=LocalOptions(cache_tokens=256, **options)) as client:
        tokens = list(client.text_generation_stream(SENTENCE, max_tokens=6, logprobs=True).tokens())
    assert len(tokens) > 1
    prompt, written = small_tokenizer().encode(SENTENCE), [token.id for token in tokens]
    logits = reference.eval()(input_ids=torch.tensor([prompt + written[:-1]]), use_cache=False).logits
    expected = logits[0, len(prompt) - 1 :].float().log_softmax(-1).max(-1).values
    assert [token.logprob for token in tokens] == pytest.approx(expected.tolist(), abs=tolerance)


def save_fp8(folder, model, block, scale_dtype=torch.float32, **settings):
    """Save in DeepSeek's layout, with a scale for each block. Returns the dequantised model."""
    quantized = {}

    def round_to_fp8(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            rows, columns = tensors[key].shape
            grid = (-(-rows // block[0]), -(-columns // block[1]))
            scales = (2 ** (-9 + 3 * torch.rand(grid))).to(scale_dtype)
            each = (
                scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
            )
            quantized[key] = (tensors[key] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
            quantized[f"{key}_scale_inv"] = scales
            tensors[key] = quantized[key].float() * each

    rewrite(save_small(folder, model), round_to_fp8)
    reference = copy.deepcopy(type(model).from_pretrained(folder, use_kernels=False))
    rewrite(folder, lambda tensors: tensors.update(quantized))
    settings |= {"quant_method": "fp8", "weight_block_size": block}
    amend(folder / "config.json", quantization_config=settings)
    return reference


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty Hub on the loopback interface, and an empty cache, for this process."""
    with FakeHub({}) as fake:
        template = fake.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", fake.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", fake.url)
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)
        yield fake
