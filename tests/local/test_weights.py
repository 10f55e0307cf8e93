"""Weights that the model would not use are refused, unless they have no part in the next token."""

import json
import re

import pytest
import safetensors.torch
import torch
import transformers

from tests.local.checkpoints import amend, assert_same_logits, refusal, rewrite
from tests.support.parts import random_config, random_model, save_small

GLM = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "n_group": 1}


def add(folder, *keys):
    return rewrite(folder, lambda tensors: tensors.update({key: torch.ones(32) for key in keys}))


def shard(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for file in set(places.values()):
        safetensors.torch.save_file(
            {key: tensors[key] for key in tensors if places[key] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def pickle(folder):
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    "key",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.mlp.up_proj.lora_A.weight",
        "model.layers.0.vision_expert.weight",
        "lm_head.bias",
        "score.weight",
    ],
)
def test_an_unused_weight_is_named(tmp_path, key):
    error = refusal(add(save_small(tmp_path), key))
    assert error.code == "unused_weights"
    assert f"MistralForCausalLM does not use: {key}." in str(error)


@pytest.mark.parametrize("store", [shard, pickle])
def test_every_way_of_storing_weights_is_checked(tmp_path, store):
    store(add(save_small(tmp_path / "biased"), "model.norm.bias"))
    assert "model.norm.bias" in str(refusal(tmp_path / "biased"))
    narrow = {"lm_head.weight": torch.ones(300, 32, dtype=torch.int8)}
    store(rewrite(save_small(tmp_path / "narrow"), lambda tensors: tensors.update(narrow)))
    assert "(int8), such as lm_head.weight" in str(refusal(tmp_path / "narrow"))


def test_layers_that_the_config_does_not_build(tmp_path):
    amend(save_small(tmp_path) / "config.json", num_hidden_layers=1)
    assert re.search(r"does not use: model\.layers\.1\..* and 6 more", str(refusal(tmp_path)))


def test_what_a_classs_own_patterns_hide(tmp_path):
    """GLM's class ignores all of layer 46."""
    save_small(tmp_path, random_model("Glm4Moe", num_hidden_layers=47, first_k_dense_replace=47, **GLM))
    add(tmp_path, "model.layers.46.self_attn.o_proj.bias")
    assert "does not use: model.layers.46.self_attn.o_proj.bias." in str(refusal(tmp_path))
    add(tmp_path, "model.layers.47.eh_proj.weight")
    amend(tmp_path / "config.json", num_hidden_layers=46)
    assert "does not use: model.layers.46.input_layernorm.weight" in str(refusal(tmp_path))


@pytest.mark.parametrize(
    ("family", "settings", "keys"),
    [
        ("Llama", {}, ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.k_scale"]),
        ("Llama", {}, ["v_head.summary.weight", "v_head.summary.bias", "mtp.fc.weight"]),
        (
            "Llama",
            {},
            ["vision_tower.norm.weight", "model.audio_tower.norm.weight", "model.mm_projector.0.bias"],
        ),
        ("GPT2", {}, ["transformer.h.0.attn.bias", "h.1.attn.masked_bias"]),
        (
            "GPTNeoX",
            {},
            ["gpt_neox.layers.0.attention.bias", "gpt_neox.layers.0.attention.rotary_emb.inv_freq"],
        ),
        ("Glm4Moe", GLM, ["model.layers.2.eh_proj.weight", "model.layers.2.input_layernorm.weight"]),
        ("Glm4Moe", GLM | {"num_nextn_predict_layers": 1}, ["model.layers.2.input_layernorm.weight"]),
    ],
)
def test_what_has_no_part_in_the_next_token_may_stay(tmp_path, family, settings, keys):
    model = random_model(family, **settings)
    assert_same_logits(add(save_small(tmp_path, model), *keys), model)


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_head_that_was_saved_is_used(tmp_path, differs):
    model = random_model("Llama", tie_word_embeddings=True)
    head = model.lm_head.weight.detach() * (2 if differs else 1)
    rewrite(save_small(tmp_path, model), lambda tensors: tensors.update({"lm_head.weight": head}))
    model.lm_head.weight = torch.nn.Parameter(head)
    assert_same_logits(tmp_path, model)


def test_a_vision_tower_that_is_built_is_checked_too(tmp_path):
    config = transformers.Mistral3Config(
        text_config=random_config("Mistral"), vision_config=random_config("PixtralVision", patch_size=2)
    )
    save_small(tmp_path, transformers.AutoModelForImageTextToText.from_config(config))
    assert "vision_tower.ln_pre.bias" in str(refusal(add(tmp_path, "vision_tower.ln_pre.bias")))


@pytest.mark.filterwarnings("ignore:.*ragged batches")
def test_the_language_model_alone_of_a_checkpoint_with_a_tower(tmp_path):
    config = transformers.Llama4Config(
        text_config=random_config("Llama4Text", num_local_experts=2, intermediate_size_mlp=48),
        vision_config=random_config("Llama4Vision", projector_input_dim=8, projector_output_dim=8),
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    assert_same_logits(save_small(tmp_path, model), model)
