"""Each way of running a model, against transformers' ordinary forward pass."""

import pytest
import torch
import transformers

from hfclient import Client, ContextOverflow, OutputTruncated, Regex, Unsupported
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.runners import selection, transformers_model
from local_backend.runners.runner import RaggedRunner, SequentialRunner
from tests.support.parts import SENTENCE, random_config, random_model, save_small
from tests.support.runners import assert_matches_plain_forward

# Longer than the self-check's texts, so that it cannot cover for a window that is ignored.
WINDOWED = {"sliding_window": 24}
MIXED = {**WINDOWED, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LONGROPE = {
    "original_max_position_embeddings": 40,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0, 1.1, 1.2, 1.3],
        "long_factor": [2.0, 4.0, 8.0, 16.0],
    },
}
DYNAMIC = {
    "max_position_embeddings": 56,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0},
}
# Its fourth layer has no chunks and no RoPE, and scales its queries by their position.
LLAMA4 = EXPERTS | {"num_hidden_layers": 4, "intermediate_size_mlp": 48, "floor_scale": 24, "attn_scale": 1.0}
# Its indexer picks 24 keys. Published ones have 64 heads.
DEEPSEEK_V32 = {"index_topk": 24, "index_n_heads": 32, "index_head_dim": 16, "num_key_value_heads": 4}
DEEPSEEK_V32 |= {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
RAGGED = {
    "Llama": {},
    "Llama-biased": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "Llama-yarn": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0}},
    "Llama-dynamic": DYNAMIC,
    "Mistral": WINDOWED,
    "Mixtral": WINDOWED | EXPERTS,
    "Qwen2": {**MIXED, "use_sliding_window": True},
    "Qwen3": {**MIXED, "use_sliding_window": True},
    "Gemma2": {**MIXED, "attn_logit_softcapping": 0.5},
    "Gemma3Text": MIXED,
    "Phi3": WINDOWED,
    "Phi3-longrope": LONGROPE,
    "GptOss": MIXED | EXPERTS,  # attention sinks
    "GPT2": {},
    "Llama4Text": LLAMA4 | {"attention_chunk_size": 32},
    "Llama4Text-untuned": LLAMA4 | {"attention_chunk_size": 16, "attn_temperature_tuning": False},
}
FUSED = {"Llama", "Llama-biased", "Llama-yarn", "Mistral", "Qwen2", "Qwen3"}
SEQUENTIAL = {
    "Mamba": {},
    "Rwkv": {},
    "Bloom": {},  # ALiBi
    "Jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},  # a hybrid of Mamba-1
    "Roberta": {"is_decoder": True, "pad_token_id": 0},  # goes wrong if it is told them
    "Llama4Text-odd": LLAMA4 | {"attention_chunk_size": 24},  # chunks that end inside a block
    "DeepseekV32": DEEPSEEK_V32,
    "OpenAIGPT": {},  # has no cache
}


def build(case):
    """Rounded as published weights are, so that they fit 16 bits. Norms and biases start as constants."""
    model = random_model(case.partition("-")[0], **(RAGGED | SEQUENTIAL)[case]).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_((weight + 0.2 * torch.randn_like(weight) * (weight.dim() == 1)).bfloat16())
    return model


@torch.inference_mode()
def assert_works_through_a_client(folder, reference):
    save_small(folder, reference)
    reference.set_attn_implementation("eager")
    with Client(folder, backend="local") as client:
        stream = client.text_generation_stream(SENTENCE, max_tokens=20, logit_bias={2: -100})
        tokens = [token.id for token in stream.tokens()]
        assert client.chat("Hi", response_format=Regex(r"No\. [0-9]{3}")).text[4:].isdigit()
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(SENTENCE)
    assert len(tokens) == 20
    for token in tokens:
        logits = reference(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1]
        logits[2] -= 100
        assert token == logits.argmax()
        ids.append(token)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("case", RAGGED)
def test_ragged_batches(case, tmp_path):
    for fast_paths in (False, True):
        runner = selection.choose_runner(build(case), 112, 112, fast_paths=fast_paths)
        assert isinstance(runner, RaggedRunner)
        assert runner.supports_partial_logits == (fast_paths and case in FUSED)
        assert_matches_plain_forward(runner, build(case))
    assert_works_through_a_client(tmp_path, build(case))


@pytest.mark.parametrize("case", SEQUENTIAL)
def test_other_models_run_sequentially(case, tmp_path):
    with pytest.warns(RuntimeWarning, match="one request at a time") as caught:
        runner = selection.choose_runner(build(case), 112, 112)
    assert any("recomputes" in str(warning.message) for warning in caught) == (case == "OpenAIGPT")
    assert_matches_plain_forward(runner, build(case))
    with pytest.warns(RuntimeWarning):
        assert_works_through_a_client(tmp_path, build(case))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("family", "text", "vision"),
    [("Gemma3", "Gemma3Text", "SiglipVision"), ("Mistral3", "Mistral", "PixtralVision")],
)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, family, text, vision):
    config = getattr(transformers, f"{family}Config")(
        text_config=random_config(text, **WINDOWED),
        vision_config=random_config(vision, image_size=32, patch_size=2),
    )
    assert_works_through_a_client(
        tmp_path, transformers.AutoModelForImageTextToText.from_config(config).eval()
    )


@pytest.mark.parametrize(
    ("loader", "family", "message"),
    [
        ("AutoModelForMaskedLM", "Bert", "both directions"),
        ("AutoModelForSeq2SeqLM", "T5", "not a causal"),
        ("AutoModel", "ViT", "not a causal"),
    ],
)
def test_a_model_that_cannot_continue_a_text_is_refused(tmp_path, loader, family, message):
    save_small(tmp_path, getattr(transformers, loader).from_config(random_config(family)))
    with Client(tmp_path, backend="local") as client, pytest.raises(Unsupported, match=message):
        client.wait_until_ready()


@pytest.mark.filterwarnings("ignore:.*ragged batches")
@pytest.mark.parametrize("family", ["GPT2", "OpenAIGPT"])
def test_nothing_runs_past_a_table_of_positions(tmp_path, family):
    save_small(tmp_path, random_model(family, max_position_embeddings=32))
    with Client(tmp_path, backend="local") as client:
        for size in (1, 31):
            result = client.text_generation("#" * size, max_tokens=99, logit_bias={2: -100})
            assert (result.finish_reason, result.usage.total_tokens) == ("length", 32)
        with pytest.raises(OutputTruncated):
            client.text_generation("#", response_format=Regex("#{40}[ab]"))
        with pytest.raises(ContextOverflow):
            client.text_generation("#" * 32)


@torch.inference_mode()
def test_an_indexer_whose_scores_tie_runs_as_in_generate():
    """With few heads, many keys score exactly 0, and `topk` breaks ties by the length of the row."""
    settings = DEEPSEEK_V32 | {"index_n_heads": 2}
    with pytest.warns(RuntimeWarning, match="one request at a time"):
        runner = selection.choose_runner(random_model("DeepseekV32", **settings), 112, 112, fast_paths=False)
    reference, sequence, start = random_model("DeepseekV32", **settings), Sequence(list(range(3, 13))), 0
    generated = reference.generate(
        torch.tensor([sequence.tokens]), max_length=70, output_logits=True, return_dict_in_generate=True
    )
    for logits in generated.logits:
        torch.testing.assert_close(runner.forward([TokenSpan(sequence, start, len(sequence.tokens))]), logits)
        start = len(sequence.tokens)
        sequence.tokens.append(int(logits.argmax()))
    at_once = reference(generated.sequences).logits[0, 9:-1]
    assert (at_once - torch.cat(generated.logits)).abs().max() > 0.5  # transformers differs from itself


def test_an_attention_that_takes_more_than_ours_is_not_batched():
    model = build("Gemma2")
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"indices": torch.zeros(1)}), with_kwargs=True
    )
    with pytest.warns(RuntimeWarning, match="its attention takes indices"):
        assert isinstance(selection.choose_runner(model, 112, 112), SequentialRunner)


def test_the_sequential_runners_cache_is_bounded_by_memory(monkeypatch):
    monkeypatch.setattr(selection.memory, "kv_cache_budget", lambda device: 2**20)
    with pytest.warns(RuntimeWarning):
        attentive, recurrent = (
            selection.choose_runner(build(case), None, 10**5) for case in ("Bloom", "Mamba")
        )
    assert attentive.cache_tokens == 2**20 // (2 * 2 * 32 * 4)  # layers, keys and values, width, bytes
    assert recurrent.cache_tokens == 10**5


@pytest.mark.parametrize("case", ["Llama-dynamic", "Phi3-longrope"])
def test_a_fast_path_that_disagrees_falls_back(monkeypatch, case):
    transformers.AttentionInterface.register(
        "faulty", lambda *args, **more: (transformers_model._attend(*args, **more)[0] * 0.9, None)
    )
    monkeypatch.setattr(transformers_model, "ATTENTION", "faulty")
    with pytest.warns(RuntimeWarning, match="logits differ"):
        runner = selection.choose_runner(build(case), 112, 112)
    assert isinstance(runner, SequentialRunner)
    assert_matches_plain_forward(runner, build(case))
