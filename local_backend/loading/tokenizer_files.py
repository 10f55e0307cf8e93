"""Load the tokenizer and chat template: an adapter's where it has them, and otherwise its base model's."""

import contextlib
import copy
import gc
from collections.abc import Iterator
from typing import Any

import transformers

from hfclient import errors
from hfclient.types.settings import LocalOptions
from local_backend.loading import memory
from local_backend.loading.failures import examples, reading
from local_backend.loading.hub import ModelFiles

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "tiktoken.model")


def load(base: ModelFiles, adapters: list[ModelFiles], config: Any, options: LocalOptions) -> Any:
    """`adapters` are in the order in which they are merged, so the last has the last word."""
    sources = [base, *adapters]
    with reading(sources[-1], "tokenizer"):
        owner = next((files for files in reversed(adapters) if files.has(*_VOCABULARIES)), base)
        templates = (_chat_template(files) for files in reversed(sources) if adapters)
        template = next(filter(None, templates), None)
        later = [files.read_json("tokenizer_config.json") for files in sources[sources.index(owner) + 1 :]]
    # transformers corrects some tokenizers' classes by the model's name, which a folder in the cache hides.
    config = copy.copy(config)
    config.name_or_path = base.name
    with reading(owner, "tokenizer"), _gc_paused() if owner.folder else contextlib.nullcontext():
        settings = owner.arguments(options.trust_remote_code) | {"config": config}
        tokenizer = _from_pretrained(
            owner.path, settings, has_template=bool(options.chat_template or template)
        )
        _drop_build_tables(tokenizer)
        if template and not (owner is sources[-1] and getattr(tokenizer, "chat_template", None)):
            tokenizer.chat_template = template
        for end in filter(None, (content.get("eos_token") for content in later)):
            tokenizer.eos_token = end["content"] if isinstance(end, dict) else end
    memory.trim_heap()  # or what parsing has freed adds to the weights' peak
    return tokenizer


def check_added_tokens(name: str, base: ModelFiles, tokenizer: Any, model: Any, trust: bool) -> None:
    """Refuse an adapter's new tokens if they have no embeddings. A token for padding needs none."""
    rows = model.get_input_embeddings().weight.shape[0]
    if len(tokenizer) <= rows:
        return
    with reading(base, "tokenizer"):
        known = transformers.AutoTokenizer.from_pretrained(base.path, **base.arguments(trust)).get_vocab()
    beyond = {token for token, index in tokenizer.get_vocab().items() if index >= rows}
    if added := sorted(beyond - {tokenizer.pad_token, *known}):
        raise errors.Unsupported(
            f"The adapter {name} adds tokens, but lacks their embeddings: {examples(added)}.",
            hint="Save it with save_pretrained(..., save_embedding_layers=True).",
        )


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Each merge becomes a list and a tuple. So many set off a full collection, longer than the load."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _drop_build_tables(tokenizer: Any) -> None:
    """transformers' own classes keep what they built their backend from, at twice the backend's size."""
    if hasattr(tokenizer, "backend_tokenizer") and type(tokenizer).__module__.startswith("transformers."):
        for name in ("_vocab", "_merges"):
            vars(tokenizer).pop(name, None)


def _chat_template(files: ModelFiles) -> str | dict[str, str] | None:
    if path := files.get("chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    template: str | list[dict[str, str]] | None = files.read_json("tokenizer_config.json").get(
        "chat_template"
    )
    return (
        {entry["name"]: entry["template"] for entry in template} if isinstance(template, list) else template
    )


def _from_pretrained(path: str, settings: dict[str, Any], *, has_template: bool) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, **settings)
    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    # transformers prefers mistral-common's tokenizer where that is installed, and it ignores every template.
    converted: Any = transformers.AutoTokenizer.from_pretrained(path, mistral_format=False, **settings)
    if not (has_template or converted.chat_template):
        return tokenizer
    if converted.bos_token is None:
        converted.bos_token, converted.eos_token = tokenizer.bos_token, tokenizer.eos_token
        converted.add_bos_token = True
    return converted
