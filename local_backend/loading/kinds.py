"""What a model is for, as its config files tell, so that a call that it cannot answer downloads nothing."""

import threading
from dataclasses import dataclass
from typing import Literal

from hfclient import errors
from hfclient.limits import Limit
from hfclient.types.json import Json
from hfclient.types.request import Task
from local_backend.loading.failures import reading
from local_backend.loading.hub import ADAPTER_CONFIG, MODULES, ModelFiles

Purpose = Literal["generation", "embedding", "rerank"]

COUNTED_TOKENS = Limit(1_000_000, "tokens", "Count it in parts.")
SENTENCE_CONFIG = "config_sentence_transformers.json"
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForImageTextToText")
_METHODS = {"generation": "chat() or text_generation()", "embedding": "embed()", "rerank": "rerank()"}
_VERBS = {
    "generation": "generate text",
    "embedding": "embed texts",
    "rerank": "rerank documents",
    "conversation": "count the tokens of a conversation, tools or a schema",
}
_NEEDS = {
    "generation": "To generate text, use a causal language model.",
    "embedding": "To embed, use a model that sentence-transformers saved, such as "
    "sentence-transformers/all-MiniLM-L6-v2: its modules.json says how tokens are pooled.",
    "rerank": "To rerank, use a cross-encoder with one label, such as cross-encoder/ms-marco-MiniLM-L6-v2.",
    "conversation": "To count the tokens of a text, pass just that string.",
}


@dataclass
class ModelKind:
    """`purpose` is `None` for a model that no method fits."""

    name: str
    purpose: Purpose | None
    description: str
    is_guess: bool = False
    """Nothing marks it as a generator or as anything else. Loading it as one will tell."""
    needs_reload: bool = False
    """It began to load as an embedder, and a call has since chosen it as a generator."""

    def check(self, task: Task | None) -> None:
        """`None` is a wait for the model, whatever it is."""
        if task is None or task == "count":
            if self.purpose is None:
                raise self.refusal("generation")
        elif self.purpose != (wanted := task if task in ("embedding", "rerank") else "generation"):
            raise self.refusal(wanted)

    def refusal(self, wanted: str) -> errors.Unsupported:
        fits = f"Call {_METHODS[self.purpose]} with it. " if self.purpose and not self.is_guess else ""
        return errors.Unsupported(
            f"{self.name} is {self.description}, so it cannot {_VERBS[wanted]}.",
            code="wrong_task",
            hint=fits + _NEEDS[wanted],
        )


class _PooledGenerator(ModelKind):
    """A causal model with a pooling, such as GritLM. It loads one way, which the first call chooses.

    A wait or a count chooses nothing. It loads the embedder, which a chat may still replace.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, None, "")
        self._lock = threading.Lock()
        self._is_chosen = False

    def check(self, task: Task | None) -> None:
        generates = task in ("chat", "completion")
        with self._lock:
            if self.purpose is None:
                self.purpose = "generation" if generates else "embedding"
                self.description = f"loaded for {self.purpose}, which this client's first call chose"
            elif generates and not self._is_chosen:
                self.needs_reload = True
            self._is_chosen |= generates or task == "embedding"
        if not self.needs_reload:
            super().check(task)


def identify(files: ModelFiles) -> ModelKind | None:
    """`None` if the config is missing or damaged, which the loader explains."""
    with reading(files, "config"):
        has_modules = files.get(MODULES) is not None
        try:
            config = files.read_json("config.json")
        except ValueError:
            return _sentence_transformer(files) if has_modules else None
        kind = _transformer(files.name, config) if config else None
        if has_modules and (kind is None or kind.is_guess or kind.purpose != "generation"):
            return _sentence_transformer(files)
        if any(str(module.get("type")).endswith(".Pooling") for module in files.read_modules()):
            return _PooledGenerator(files.name)
        if kind is not None:
            return kind
        if files.get(ADAPTER_CONFIG) is not None:
            return ModelKind(files.name, "generation", f"a peft adapter without {MODULES}", is_guess=True)
    return None


def _sentence_transformer(files: ModelFiles) -> ModelKind:
    model_type = files.read_json(SENTENCE_CONFIG).get("model_type", "SentenceTransformer")
    if model_type == "SentenceTransformer":
        return ModelKind(files.name, "embedding", "an embedding model")
    if model_type == "CrossEncoder":
        return ModelKind(files.name, "rerank", "a reranker")
    raise errors.Unsupported(
        f"{files.name} is a {model_type} of sentence-transformers, which the local backend does not run.",
        code="unsupported_module",
        hint="Use a SentenceTransformer, which gives one dense vector for a text, or a CrossEncoder.",
    )


def _transformer(name: str, config: Json) -> ModelKind:
    architecture, family = str(next(iter(config.get("architectures") or ()), "")), config.get("model_type")
    if architecture.endswith("ForSequenceClassification"):
        labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)  # transformers' default
        if labels == 1:
            return ModelKind(name, "rerank", "a reranker")
        return ModelKind(name, None, f"a classifier with {labels} labels")
    if architecture.endswith("ForMaskedLM") and not config.get("is_decoder"):
        description = "a masked language model, which attends in both directions and has no pooling or score"
        return ModelKind(name, None, description)
    if architecture.endswith(_GENERATORS) and not config.get("is_encoder_decoder"):
        return ModelKind(name, "generation", "a model that generates text")
    return ModelKind(
        name, "generation", f"a model of the type {family!r} with no pooling or score", is_guess=True
    )
