"""A merged adapter gives the logits of peft's unmerged model, or is refused."""

import copy
import shutil

import peft
import pytest
import torch
import transformers

import hfclient as hf
from hfclient import LocalOptions
from local_backend.loading import loader
from local_backend.runners import fused_llama
from tests.local.checkpoints import amend, assert_same_logits, hub, refusal, rewrite, save_fp8
from tests.support.hub import COMMIT
from tests.support.parts import random_config, random_model, save_small, small_tokenizer

__all__ = ["hub"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "error::RuntimeWarning")

WEIGHTS = "adapter_model.safetensors"
TIED = {"tie_word_embeddings": True}


def lora(*targets, **settings):
    return peft.LoraConfig(r=4, target_modules=list(targets or ["q_proj", "down_proj"]), **settings)


def train(folder, config=None, model=None, *, rows=None, is_saved=False, **saving):
    """Saves a base and an adapter under `folder`, and returns peft's unmerged model."""
    model = model or random_model("Llama")
    if not is_saved:
        save_small(folder / "base", model)
    model.name_or_path = str(folder / "base")
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    adapted = peft.get_peft_model(model, copy.deepcopy(config or lora()))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder / "adapter", **saving)
    return adapted.eval()


def load(folder):
    return loader.load(str(folder), LocalOptions(), None)


@torch.inference_mode()
def assert_merged(folder, reference):
    model, _ = load(folder)
    tokens = torch.arange(reference.config.get_text_config().vocab_size)[None]
    torch.testing.assert_close(model(tokens).logits, reference(input_ids=tokens).logits, atol=1e-3, rtol=0)
    assert not any(type(module).__module__.startswith("peft") for module in model.modules())
    return model


KINDS = {
    "lora": lora(task_type="CAUSAL_LM"),
    "dora": lora(use_dora=True),
    "rslora": lora(use_rslora=True, rank_pattern={"q_proj": 2}),
    "pissa": lora(init_lora_weights="pissa"),
    "ia3": peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "loha": peft.LoHaConfig(target_modules=["q_proj"]),
    "vera": peft.VeraConfig(r=4, target_modules=["q_proj"]),
    "saved norm": lora(modules_to_save=["norm"]),
}
ON_EMBEDDINGS = {
    "neither": lora(),
    "input": lora("embed_tokens"),
    "output": lora("lm_head"),
    "both": lora("embed_tokens", "lm_head"),
    "kept tied": lora("embed_tokens", ensure_weight_tying=True),
    "saved input": lora(modules_to_save=["embed_tokens"]),
    "saved both": lora(modules_to_save=["embed_tokens", "lm_head"]),
    "tokens": lora(trainable_token_indices=[80, 299]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_adapter(tmp_path, kind):
    reference = train(tmp_path, KINDS[kind])
    assert fused_llama.supports(assert_merged(tmp_path / "adapter", reference))


@pytest.mark.parametrize("kind", ON_EMBEDDINGS)
@pytest.mark.parametrize(("tied", "rows"), [(True, None), (True, 304), (False, 304)])
def test_embeddings(tmp_path, kind, tied, rows):
    reference = train(
        tmp_path, ON_EMBEDDINGS[kind], random_model("Llama", tie_word_embeddings=tied), rows=rows
    )
    if not tied and kind in ("input", "output", "kept tied"):  # peft saves only the matrix that it adapts
        assert "lacks their input or output embeddings" in str(refusal(tmp_path / "adapter"))
    else:
        assert_merged(tmp_path / "adapter", reference)


@pytest.mark.parametrize(
    ("family", "settings", "config"),
    [
        ("Llama", TIED, lora("embed_tokens", "v_proj")),
        ("GPT2", {}, lora("c_attn", fan_in_fan_out=True, bias="all")),
        (
            "Mixtral",
            {"num_local_experts": 2},
            lora("q_proj", target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
        ),
    ],
)
def test_through_a_client(tmp_path, family, settings, config):
    assert_same_logits(tmp_path / "adapter", train(tmp_path, config, random_model(family, **settings)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits(tmp_path, dtype):
    reference = train(tmp_path)
    assert_same_logits(tmp_path / "adapter", reference, tolerance=0.2, dtype=dtype)


def test_pickled_weights(tmp_path):
    assert_merged(tmp_path / "adapter", train(tmp_path, safe_serialization=False))


def test_a_quantised_base(tmp_path):
    base = save_fp8(tmp_path / "base", random_model("Llama"), (16, 16))
    assert_merged(tmp_path / "adapter", train(tmp_path, model=base, is_saved=True))
    amend(tmp_path / "base/config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert "gptq, so an adapter cannot be merged" in str(refusal(tmp_path / "adapter"))


def test_an_adapter_that_was_trained_beside_a_vision_tower(tmp_path):
    config = transformers.Qwen3_5Config(
        text_config=random_config("Qwen3_5Text", layer_types=["full_attention"] * 2).to_dict(),
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    assert_merged(tmp_path / "adapter", train(tmp_path, lora("q_proj", "qkv"), model))
    text_alone = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", use_kernels=False)
    assert_merged(tmp_path / "adapter", train(tmp_path, model=text_alone, is_saved=True))


def test_an_adapter_on_an_adapter(tmp_path):
    merged = train(tmp_path / "first").merge_and_unload()
    reference = train(tmp_path / "second", lora("v_proj"), merged)
    config = tmp_path / "second/adapter/adapter_config.json"
    amend(config, base_model_name_or_path="../../first/adapter")
    assert_merged(config.parent, reference)
    amend(tmp_path / "first/adapter/adapter_config.json", base_model_name_or_path=str(config.parent))
    assert "rests on itself" in str(refusal(config.parent, hf.NotFound))


def test_its_own_tokenizer_template_and_generation_config(tmp_path):
    train(tmp_path, rows=301)
    adapter = tmp_path / "adapter"
    transformers.GenerationConfig(eos_token_id=7).save_pretrained(tmp_path / "base")
    model, tokenizer = load(adapter)
    assert (len(tokenizer), loader.end_tokens(model, tokenizer)) == (300, {2, 7})

    own = copy.deepcopy(small_tokenizer())
    own.add_special_tokens({"eos_token": "<end>"})
    own.chat_template = None
    own.save_pretrained(adapter)
    transformers.GenerationConfig(eos_token_id=9).save_pretrained(adapter)
    model, tokenizer = load(adapter)
    assert (len(tokenizer), loader.end_tokens(model, tokenizer)) == (301, {300, 9})
    assert tokenizer.chat_template == small_tokenizer().chat_template

    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(adapter)
    defaults = load(adapter)[0].generation_config
    assert (defaults.max_new_tokens, defaults.eos_token_id) == (3, 7)

    (adapter / "chat_template.jinja").write_text("own")
    assert load(adapter)[1].chat_template == "own"
    (adapter / "tokenizer.json").unlink()
    (adapter / "tokenizer_config.json").write_text('{"eos_token": "<pad>"}')
    tokenizer = load(adapter)[1]
    assert (len(tokenizer), tokenizer.chat_template, tokenizer.eos_token_id) == (300, "own", 0)


def test_added_tokens_need_their_embeddings(tmp_path):
    config = lora(trainable_token_indices=[300])
    reference = train(tmp_path, config, random_model("Llama", **TIED), rows=301, save_embedding_layers=False)
    assert_merged(tmp_path / "adapter", reference)
    train(tmp_path, lora(modules_to_save=["embed_tokens"]), rows=301, save_embedding_layers=False)
    assert "lacks their input or output embeddings" in str(refusal(tmp_path / "adapter"))


def test_a_tokenizer_that_outgrew_the_embeddings(tmp_path):
    reference = train(tmp_path)
    own = copy.deepcopy(small_tokenizer())
    own.add_tokens(["<image>"])
    own.save_pretrained(tmp_path / "base")
    own.add_special_tokens({"pad_token": "[PAD]"})
    own.save_pretrained(tmp_path / "adapter")
    assert_merged(tmp_path / "adapter", reference)
    own.add_tokens(["<new>"])
    own.save_pretrained(tmp_path / "adapter")
    assert "lacks their embeddings: <new>." in str(refusal(tmp_path / "adapter"))


def test_whole_weights_beside_an_adapter(tmp_path):
    reference = train(tmp_path)
    both = shutil.copytree(tmp_path / "adapter", tmp_path / "both")
    save_small(both, copy.deepcopy(reference).merge_and_unload())
    with pytest.warns(RuntimeWarning, match="without the whole weights beside it"):
        assert_merged(both, reference)  # and not twice
    (both / WEIGHTS).unlink()
    assert_merged(both, reference)

    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    assert_merged(tmp_path / "base", reference)
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert "may or may not hold it already" in str(refusal(moved))
    amend(moved / "adapter_config.json", base_model_name_or_path=str(moved))
    assert_merged(moved, reference)


def test_an_init_that_changed_the_base_by_chance_is_refused(tmp_path):
    train(tmp_path, lora(init_lora_weights="pissa_niter_2"))
    assert "pissa_niter_2 had changed" in str(refusal(tmp_path / "adapter"))
    amend(tmp_path / "adapter/adapter_config.json", init_lora_weights="lora_ga")
    assert "lora_ga had changed" in str(refusal(tmp_path / "adapter"))


LAYER = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors: tensors.pop(f"{LAYER}.lora_B.weight"), f"lacks weights: {LAYER}.lora_B"),
        (lambda tensors: tensors.pop("base_model.model.lm_head.weight"), "lm_head.weight"),
        (lambda tensors: tensors.update({"base_model.model.x.lora_A.weight": torch.ones(1)}), "no module"),
        (lambda tensors: tensors.update({f"{LAYER}.lora_A.weight": torch.ones(4, 9)}), "size mismatch"),
        (lambda tensors: tensors[f"{LAYER}.lora_A.weight"].fill_(torch.nan), "not finite"),
    ],
)
def test_weights_that_do_not_fit(tmp_path, edit, words):
    train(tmp_path, lora(modules_to_save=["lm_head"]))
    assert words in str(refusal(rewrite(tmp_path / "adapter", edit, WEIGHTS)))


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        (
            {"base_model_name_or_path": "/no/such/base"},
            hf.NotFound,
            "cannot be found: There is no folder /no/such",
        ),
        ({"base_model_name_or_path": None}, hf.NotFound, "names none"),
        ({"target_modules": ["absent"]}, hf.Unsupported, "absent"),
        ({"target_modules": ["q_proj"]}, hf.Unsupported, "match no module of its base"),
        ({"task_type": "SEQ_CLS"}, hf.Unsupported, "the task SEQ_CLS"),
        ({"peft_type": "NEWER"}, hf.Unsupported, "'NEWER'"),
        (
            {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"},
            hf.Unsupported,
            "alora_invocation_tokens",
        ),
    ],
)
def test_configs_that_do_not_fit(tmp_path, changes, kind, words):
    train(tmp_path)
    amend(tmp_path / "adapter/adapter_config.json", **changes)
    assert words in str(refusal(tmp_path / "adapter", kind))


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_prompt_tuning_cannot_be_merged(tmp_path, kind):
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=2)
    config.save_pretrained(tmp_path)
    assert f"it is of the type {config.peft_type.value}" in str(refusal(tmp_path))


def test_a_merge_that_changes_the_logits_is_refused(tmp_path, monkeypatch):
    train(tmp_path)
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *args, **kwargs: None)
    assert "logits differ" in str(refusal(tmp_path / "adapter"))


def test_its_config_imports_nothing(tmp_path, monkeypatch):
    reference = train(tmp_path)
    (tmp_path / "own_module.py").write_text("raise SystemError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    amend(
        tmp_path / "adapter/adapter_config.json",
        auto_mapping={"parent_library": "own_module", "base_model_class": "Own"},
        megatron_config={"any": 1},
        megatron_core="own_module",
    )
    assert_merged(tmp_path / "adapter", reference)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_on_the_hub_and_from_the_cache(tmp_path, hub, monkeypatch, is_mirror):
    if is_mirror:  # which does not say why a file is missing
        handler = hub.RequestHandlerClass
        send = handler.send_header
        monkeypatch.setattr(handler, "send_header", lambda *args: args[2] == "EntryNotFound" or send(*args))
    reference = train(tmp_path)
    amend(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="own/base")
    hub.repositories |= {"own/adapter": tmp_path / "adapter"}
    error = refusal("own/adapter", hf.NotFound)
    assert "adapter own/adapter cannot be found: own/base is neither a folder nor a model" in str(error)

    hub.repositories |= {"own/base": tmp_path / "base"}
    assert_merged("own/adapter", reference)
    hub.status = 503
    assert_merged("own/adapter", reference)


def test_the_base_has_its_own_revision(tmp_path, hub):
    reference = train(tmp_path)
    hub.repositories |= {"own/adapter": tmp_path / "adapter", "own/base": tmp_path / "base"}
    amend(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="own/base")
    assert_same_logits("own/adapter", reference, revision=COMMIT)
    assert next(path for path in hub.paths if "own/base" in path) == "/own/base/resolve/main/config.json"
    amend(tmp_path / "adapter/adapter_config.json", revision="v9")
    assert "own/base has no revision 'v9'" in str(refusal(tmp_path / "adapter", hf.NotFound))


def test_a_merged_model_on_the_hub_that_kept_its_adapters_config(tmp_path, hub):
    train(tmp_path)
    shutil.copy(tmp_path / "adapter/adapter_config.json", tmp_path / "base")
    hub.repositories |= {"own/merged": tmp_path / "base"}
    for hub.status in (None, 503):
        assert_merged("own/merged", random_model("Llama"))
