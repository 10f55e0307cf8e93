"""Pictures, and vision models of real architectures with small random weights and their own processors."""

import functools
import io
import random
import struct

import PIL.Image

from tests.support.parts import ANIMALS_PROMPT, SENTENCE, random_config

_TEMPLATE = (
    "{% for turn in messages %}<s>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def noise(seed, size=(48, 32)):
    return PIL.Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def bomb(side):
    """A small PNG that says that it is a huge square."""
    data = saved(noise(0))
    return data[:16] + struct.pack(">II", side, side) + data[24:]


def asking(*content):
    return [{"role": "user", "content": list(content)}]


@functools.cache
def _trained():
    import tokenizers

    trained = tokenizers.ByteLevelBPETokenizer()
    texts = [SENTENCE, ANIMALS_PROMPT, *["\n\n\n"] * 9]  # Gemma's blank line merges with a line break
    trained.train_from_iterator(texts, 300, 1, show_progress=False, special_tokens=["<pad>", "<s>", "</s>"])
    return trained.to_str()


def _tokenizer(**special):
    import tokenizers
    import transformers

    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_trained()),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=special,
    )


def _text(family, tokenizer, **settings):
    return random_config(
        family, vocab_size=len(tokenizer), max_position_embeddings=1024, pad_token_id=0, **settings
    )


def _tower(family, **settings):
    return random_config(family, **{"image_size": 32, "patch_size": 8, "num_hidden_layers": 1} | settings)


def _idefics3(hf):
    tokenizer = _tokenizer(
        image_token="<image>", around="<fake_token_around_image>", end="<end_of_utterance>"
    )
    pictures = hf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    config = hf.Idefics3Config(
        text_config=_text("Llama", tokenizer),
        vision_config=_tower("Idefics3Vision"),
        image_token_id=tokenizer.image_token_id,
        pad_token_id=0,
        scale_factor=2,
    )
    return config, hf.Idefics3Processor(pictures, tokenizer, image_seq_len=4), "<image>"


def _llava(hf, text="Llama", **settings):
    tokenizer = _tokenizer(image_token="<image>")
    pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": 48}, crop_size={"height": 48, "width": 48})
    config = hf.LlavaConfig(
        text_config=_text(text, tokenizer, **settings),
        vision_config=_tower("CLIPVision", image_size=48),
        image_token_id=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    processor = hf.LlavaProcessor(
        pictures,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    return config, processor, "<image>"


def _gemma3(hf):
    tokenizer = _tokenizer(boi_token="<start_of_image>", image_token="<soft>", eoi_token="<end_of_image>")
    layers = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
    config = hf.Gemma3Config(
        text_config=_text("Gemma3Text", tokenizer, **layers),
        vision_config=_tower("SiglipVision"),
        mm_tokens_per_image=16,
        image_token_index=tokenizer.image_token_id,
    )
    pictures = hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    return config, hf.Gemma3Processor(pictures, tokenizer, image_seq_length=16), "<start_of_image>"


def _qwen(hf, family="Qwen3VL", **settings):
    from local_backend.loading.processor import without_video

    tokenizer = _tokenizer(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 1.0,
    }
    tower = {"depth": 2, "hidden_size": 32, "embed_dim": 32, "intermediate_size": 48, "num_heads": 2}
    tower |= {
        "patch_size": 8,
        "out_hidden_size": 32,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
    }
    config = getattr(hf, f"{family}Config")(
        text_config=_text(f"{family}Text", tokenizer, rope_parameters=rope, **settings).to_dict(),
        vision_config=tower,
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        vision_start_token_id=tokenizer.vision_start_token_id,
    )
    pictures = hf.Qwen2VLImageProcessorPil(patch_size=8, size={"shortest_edge": 256, "longest_edge": 8192})
    kind = hf.Qwen2VLProcessor if family == "Qwen2VL" else hf.Qwen3VLProcessor
    processor = without_video(kind)(pictures, tokenizer)
    return config, processor, "<|vision_start|><|image_pad|><|vision_end|>"


_FAMILIES = {
    "Idefics3": _idefics3,
    "Llava": _llava,
    "Gemma3": _gemma3,
    "Qwen2VL": functools.partial(_qwen, family="Qwen2VL"),
    "Qwen3VL": _qwen,
    "Qwen3_5": functools.partial(_qwen, family="Qwen3_5", layer_types=["linear_attention", "full_attention"]),
    "Recurrent": functools.partial(_llava, text="Lfm2", layer_types=["conv", "full_attention"]),
}


def save_vision_model(folder, family):
    """Returns the model and its processor."""
    import torch
    import transformers

    config, processor, placeholder = _FAMILIES[family](transformers)
    processor.chat_template = _TEMPLATE.replace("PICTURE", placeholder)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and any(part in name for part in ("projector", "connector", "merger")):
            torch.nn.init.normal_(weight, std=0.2)  # Gemma's starts at zero
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = 2, 0
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor
