"""Read an embedding model or a reranker. As in `loader.py`, the weights come last."""

from typing import Any

import transformers

from hfclient import errors
from hfclient.types.settings import LocalOptions
from local_backend.loading import (
    hub_kernels,
    loader,
    quantization,
    sentence_modules,
    tokenizer_files,
    weights,
)
from local_backend.loading.failures import quantization_refusal, reading
from local_backend.loading.hub import ModelFiles
from local_backend.loading.kinds import ModelKind
from local_backend.loading.mapped_files import FileStamp
from local_backend.loading.sentence_modules import Pipeline, refusal

_GENERATION_OPTIONS = ("cache_tokens", "chat_template", "quantize")


def load(root: ModelFiles, kind: ModelKind, options: LocalOptions) -> tuple[Any, Any, Pipeline]:
    """The transformer, its tokenizer, and the modules round it."""
    device = loader.choose_device(options.device)
    dtype, trust = loader.choose_dtype(options.dtype, device), options.trust_remote_code
    if given := [name for name in _GENERATION_OPTIONS if getattr(options, name) is not None]:
        raise errors.Unsupported(
            f"{given[0]} is for models that generate text, and {root.name} is {kind.description}.",
            hint=f"Leave LocalOptions({given[0]}=...) unset.",
        )
    with reading(root, "modules' config"):
        pipeline = sentence_modules.read(root)
    files = pipeline.files
    with reading(files, "config"):
        if files.is_adapter():
            raise refusal(files, "is a peft adapter on an encoder")
        config = loader.read_config(files, trust)
        auto_class = _auto_class(pipeline, kind, config)
    tokenizer = tokenizer_files.load(files, [], config, options)
    _check_tokenizer(pipeline, tokenizer)

    with reading(files, "weights"), hub_kernels.allowed(trust):
        paths = files.weights(getattr(config, "transformers_weights", None))
        stamps = [FileStamp.of(path.resolve()) for path in paths]
        stored = weights.read_headers(paths)
        quantization.check_tensors(files.name, stored, None)
        settings = loader.build_settings(files, paths, device, trust)
        with loader.BUILD_LOCK:
            model, report = auto_class.from_pretrained(files.path, config=config, dtype=dtype, **settings)
        weights.check(
            files.name, model, _without_heads(model, report) if pipeline.pooling else report, stored, None
        )
        model = model.to(device).eval()
    model.weight_files = stamps
    return model, tokenizer, pipeline


def _auto_class(pipeline: Pipeline, kind: ModelKind, config: Any) -> Any:
    files = pipeline.files
    if getattr(config, "quantization_config", None):
        raise quantization_refusal(
            f"{files.name} is quantised, which is run only for models that generate text."
        )
    if hasattr(config, "use_cache"):
        config.use_cache = False
    if not pipeline.pooling:
        if kind.purpose != "rerank" or config.num_labels != 1:
            raise ModelKind(files.name, None, f"a classifier with {config.num_labels} labels").refusal(
                "rerank"
            )
        return transformers.AutoModelForSequenceClassification
    # A T5 that was saved without its decoder no longer says that it is an encoder-decoder.
    if not (config.is_encoder_decoder or type(config).is_encoder_decoder):
        return transformers.AutoModel
    if type(config) not in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        raise refusal(files, f"is the encoder of a {config.model_type} model")
    return transformers.AutoModelForTextEncoding


def _check_tokenizer(pipeline: Pipeline, tokenizer: Any) -> None:
    files = pipeline.files
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise refusal(files, f"has a tokenizer that is written in Python, {type(tokenizer).__name__}")
    # Without its files, transformers makes a tokenizer for which every word is unknown.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise errors.Unsupported(
            f"The tokenizer of {files.name} has no vocabulary.", hint="It needs tokenizer.json or vocab.txt."
        )
    if tokenizer.chat_template and not pipeline.has_modules:  # as sentence-transformers would run it
        raise refusal(files, "puts its texts through a chat template")


def _without_heads(model: Any, report: dict[str, Any]) -> dict[str, Any]:
    """Pooling reads the last layer's states, so any head may be absent, or be left over from training."""
    parts = {name for name, _ in model.named_children()} - {"pooler"}

    def matters(key: str) -> bool:
        return key.removeprefix(f"{model.base_model_prefix}.").partition(".")[0] in parts

    missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
    return report | {
        "missing_keys": missing,
        "unexpected_keys": list(filter(matters, report["unexpected_keys"])),
    }
