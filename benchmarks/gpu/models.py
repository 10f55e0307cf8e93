"""Random weights in real shapes, and a tokenizer to go with them. Nothing is downloaded."""

import random
from typing import Any

import tokenizers
import torch
import transformers

_LLAMA_3 = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
_SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "initializer_range": 0.05}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 128256}
_WINDOWS = {**_SMALL, "sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
TOY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "initializer_range": 0.2}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 1000}

SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "1B": ("Llama", {**_LLAMA_3, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}),
    "8B": ("Llama", {**_LLAMA_3, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}),
    "windows": ("Qwen3", {**_WINDOWS, "use_sliding_window": True}),
    "soft cap": ("Gemma2", {**_WINDOWS, "attn_logit_softcapping": 2.0}),
    "sinks": ("GptOss", {**_WINDOWS, "num_local_experts": 2, "num_experts_per_tok": 2}),
    "position table": ("GPT2", _SMALL | {"pad_token_id": None}),  # as GPT-2 has none
    "experts": ("Qwen3Moe", _SMALL | _EXPERTS),
    "hybrid": ("Qwen3_5Text", _SMALL | _HYBRID),
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEMPLATE = "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}</s>{% endfor %}<s>assistant\n"


def build_model(shape: str, device: torch.device, dtype: torch.dtype, overrides: dict[str, Any]) -> Any:
    """The same weights at every call."""
    family, sizes = SHAPES[shape]
    sizes = {**sizes, **overrides, "max_position_embeddings": 8192, "tie_word_embeddings": shape == "1B"}
    if shape == "hybrid":
        sizes["num_hidden_layers"] = 2
    elif "layer_types" in sizes:
        sizes["layer_types"] = sizes["layer_types"][: sizes["num_hidden_layers"]]
    config = getattr(transformers, f"{family}Config")(**_TOKENS | sizes)
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a recurrent state must decay slowly for a wrong one to show
            parameter.data.fill_(-3)
    return model


def build_tokenizer(texts: list[str], size: int) -> Any:
    """It knows the words of `texts`. Made-up words fill it, so that masks cost what they really do."""
    rng = random.Random(0)
    syllables = [a + b + c for a in "bcdfghklmnprstvw" for b in "aeiou" for c in ("", "n", "r", "s")]
    words = ("".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(4 * size))
    trained = tokenizers.ByteLevelBPETokenizer()
    corpus = [*(texts * 20), *(f" {word}" for word in words)]
    trained.train_from_iterator(corpus, size, 1, show_progress=False, special_tokens=["<pad>", "<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(trained.to_str()),
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=_TEMPLATE,
    )
