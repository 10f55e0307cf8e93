"""Tiny random embedding models and rerankers, laid out as sentence-transformers has saved them."""

import json
import string

import torch
import transformers

from hfclient import Client, LocalOptions

CONTEXT = 48
TEXTS = [
    "Two [SEP] boats",
    "",
    "  a dog\n",
    "Lemons, été and 北京",
    "the red fox ran",
    "the old hen sat",
    "a <pad> b",
]
_LETTERS = string.ascii_letters + string.digits + ",.?:"
_VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *_LETTERS, *(f"##{one}" for one in _LETTERS)]
_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": len(_VOCABULARY),
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "pad_token_id": 1,
}


def _save(folder, auto_class, family, settings):
    torch.manual_seed(0)
    model = auto_class.from_config(getattr(transformers, f"{family}Config")(**_SIZES | settings))
    for name, weight in model.named_parameters():
        if name.endswith("bias"):  # zeros would hide one that is left out
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "Bert" else [])]
    vocabulary = {token: index for index, token in enumerate(_VOCABULARY)}
    transformers.BertTokenizer(
        vocabulary, do_lower_case=False, model_max_length=CONTEXT, model_input_names=names
    ).save_pretrained(folder)
    return folder


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def list_modules(folder, *names, first=""):
    paths = [f"{index}_{name}" if index else first for index, name in enumerate(names)]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(zip(names, paths, strict=True))
    ]
    write_json(folder / "modules.json", modules)


def save_embedder(folder, family="Bert", pooling=("mean_tokens",), subfolder="", **settings):
    """In the layout of sentence-transformers 2, which most published models have."""
    auto_class = transformers.AutoModelForTextEncoding if family == "T5" else transformers.AutoModel
    _save(folder / subfolder, auto_class, family, settings)
    list_modules(folder, "Transformer", "Pooling", "Normalize", first=subfolder)
    modes = {"pooling_mode_mean_tokens": False} | {f"pooling_mode_{mode}": True for mode in pooling}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 16} | modes)
    write_json(folder / subfolder / "sentence_bert_config.json", {"max_seq_length": CONTEXT})
    return folder


def save_reranker(folder, family="Bert", num_labels=1):
    return _save(folder, transformers.AutoModelForSequenceClassification, family, {"num_labels": num_labels})


def local(name, **options):
    return Client(name, backend="local", local=LocalOptions(**options))


def scores_of(ranking):
    return [one.score for one in sorted(ranking.results, key=lambda one: one.index)]
