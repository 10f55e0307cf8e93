"""The real things that tests run against, and the cases that several of them use."""

import functools
import importlib.resources
import json
import shutil
from pathlib import Path

import jsonschema
import pytest
from pydantic import BaseModel, Field

from hfclient import Guide, Write

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANIMALS_PROMPT = "convert to JSON: I saw a puppy a cat and a raccoon during my bike ride in the park"
SHORT_TEKKEN = 12000  # tokens
SENTENCE = "Say Pedro! And then provide a recipe on muffins."


class Animals(BaseModel):
    location: str
    activity: str
    animals_seen: int = Field(ge=1, le=5)
    animals: list[str]


class Person(BaseModel):
    name: str = Field(max_length=12)
    age: int = Field(ge=0, le=120)


class Say(Guide):
    def __init__(self, tokens):
        self.tokens = tokens

    def get_next_instruction(self, state):
        return Write(self.tokens)

    def get_next_state(self, state, token_id):
        return state + 1

    def is_final_state(self, state):
        return state > 0


def published(name):
    """A file of the servers' own specifications, which are other people's data and not in the repository."""
    path = ROOT.parent / "shared" / "specs" / name
    if not path.exists():
        pytest.skip(f"the published {name} is not in ../shared/specs")
    return json.loads(path.read_text())


def check_published(value, schema, source="openai-chat-schemas.json"):
    def allow_null(node):  # OpenAPI 3.0's spelling, which JSON Schema validators ignore
        if isinstance(node, list):
            return [allow_null(item) for item in node]
        if not isinstance(node, dict):
            return node
        plain = {key: allow_null(item) for key, item in node.items()}
        return {"anyOf": [plain, {"type": "null"}]} if node.get("nullable") is True else plain

    components = allow_null(published(source)["components"])
    jsonschema.Draft202012Validator(
        {"$ref": f"#/components/schemas/{schema}", "components": components}
    ).validate(value)


def random_config(family, **settings):
    import transformers

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "vocab_size": 300,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    return getattr(transformers, f"{family}Config")(**sizes | settings)


def random_model(family="Mistral", **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(random_config(family, **settings)).eval()


@functools.cache
def small_tokenizer():
    """Byte-level BPE of 300 tokens, to match `random_model`. It loads and samples in no time."""
    import tokenizers
    import transformers

    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(
        [SENTENCE, ANIMALS_PROMPT], 300, 1, show_progress=False, special_tokens=["<pad>", "<s>", "</s>"]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(trained.to_str()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{% for turn in messages %}<s>{{ turn.content }}</s>{% endfor %}",
    )


def save_small(folder, model=None):
    (model or random_model()).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def short_tekken():
    """Tekken with only its most frequent tokens, which loads many times faster."""
    tekken = json.loads(
        (importlib.resources.files("mistral_common") / "data/tekken_240718.json").read_bytes()
    )
    size = SHORT_TEKKEN - tekken["config"]["default_num_special_tokens"]
    tekken["config"] |= {"default_vocab_size": SHORT_TEKKEN, "num_vocab_tokens": size}
    return json.dumps(tekken | {"vocab": tekken["vocab"][:size]})


def save_with_tokenizer(folder, tokenizer, family="Mistral", **settings):
    """Random weights behind a real tokenizer, in one of the layouts that repositories use."""
    import transformers

    data = importlib.resources.files("mistral_common") / "data"
    width = {"tekken-short": SHORT_TEKKEN, "mixtral": 32000, "smollm": 49152}.get(tokenizer, 131072)
    random_model(family, **{"vocab_size": width} | settings).save_pretrained(folder)
    template = "{{ bos_token }}{% for turn in messages %}[INST] {{ turn.content }} [/INST]{% endfor %}"
    if tokenizer == "smollm":
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    elif tokenizer == "mixtral":
        shutil.copy(data / "tokenizer.model.v1", folder / "tokenizer.model")
        config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": template}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    elif tokenizer == "tekken-short":
        (folder / "tekken.json").write_text(short_tekken())
    else:
        shutil.copy(data / "tekken_240718.json", folder / "tekken.json")
        if tokenizer == "tekken-converted":
            converted = transformers.AutoTokenizer.from_pretrained(
                folder, mistral_format=False, bos_token="<s>", eos_token="</s>", chat_template=template
            )
            converted.save_pretrained(folder)
            (folder / "tekken.json").unlink()
    return folder


def weather(city: str):
    """Look up the weather."""


def weather_lessons():
    """A history from which even the 135M model learns to call `weather`, here for Paris."""
    turns = []
    for city in ("Oslo", "Lima", "Cairo"):
        call = {
            "id": city,
            "type": "function",
            "function": {"name": "weather", "arguments": json.dumps({"city": city})},
        }
        turns += [
            {"role": "user", "content": f"Weather in {city}?"},
            {"role": "assistant", "tool_calls": [call]},
        ]
        turns.append({"role": "tool", "tool_call_id": city, "content": "Sunny"})
    return [*turns, {"role": "user", "content": "Weather in Paris?"}]
