"""Read the modules of a model that sentence-transformers saved, in any version's layout.

A setting that changes the result and is not run here is refused by name.
"""

from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

import torch
from transformers.modeling_utils import load_state_dict

from hfclient import errors
from hfclient.types.json import Json
from local_backend.encoders.pooling import POOLERS, Dense, Normalize
from local_backend.loading.hub import MODULES, ModelFiles
from local_backend.loading.kinds import SENTENCE_CONFIG

_TRANSFORMER_CONFIGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
# The last three matter only to FlashAttention, and to methods that tell queries from documents.
_TRANSFORMER_KEYS = {
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"),
    *("unpad_inputs", "query_length", "document_length"),
}
_OLD_POOLING_KEYS = {  # in the order in which their vectors are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLING_KEYS = {"word_embedding_dimension", "embedding_dimension", "pooling_mode", "include_prompt"}
_ROUTING_KEYS = ("module_input_name", "module_output_name")
_DENSE_KEYS = {"in_features", "out_features", "bias", "activation_function", "use_residual"}


class Pipeline(NamedTuple):
    """A transformer, and what comes before and after it. The defaults describe a bare cross-encoder."""

    files: ModelFiles
    """The transformer's."""
    pooling: tuple[str, ...] = ()
    """Empty if the transformer has a head that gives the score."""
    layers: tuple[torch.nn.Module, ...] = ()
    max_length: int | None = None
    lowers_case: bool = False
    prompt: str = ""
    pools_prompt: bool = True
    dimensions: int | None = None
    """The size that its vectors are always cut to."""
    has_modules: bool = False


def read(files: ModelFiles) -> Pipeline:
    if files.get(MODULES) is None:
        return Pipeline(files)
    modules = [(_class_name(files, entry), _folder(files, entry)) for entry in files.read_modules()]
    names = [name for name, _ in modules]
    if names[:1] != ["Transformer"]:
        raise refusal(files, f"begins with the module {names[0]}" if names else "lists no modules")
    pipeline, has_head = _read_transformer(modules.pop(0)[1])
    if not has_head:
        if names[1:2] != ["Pooling"]:
            raise refusal(files, f"has {names[1] if modules else 'nothing'} in place of a Pooling module")
        pipeline = _read_pooling(modules.pop(0)[1], pipeline)
    elif modules:
        raise refusal(files, f"has the module {names[1]} after its classifier")
    layers = tuple(_read_layer(name, folder) for name, folder in modules if name != "Dropout")
    config = files.read_json(SENTENCE_CONFIG)
    default = config.get("default_prompt_name")
    prompt = (config["prompts"][default] if default else None) or ""
    return pipeline._replace(layers=layers, prompt=prompt, dimensions=config.get("truncate_dim"))


def refusal(files: ModelFiles, fact: str) -> errors.Unsupported:
    return errors.Unsupported(
        f"{files.name} {fact}, which the local backend does not run.",
        code="unsupported_module",
        hint="Use another model, or run this one on a server and pass its base_url.",
    )


def _class_name(files: ModelFiles, entry: Json) -> str:
    """The library has moved its classes between packages, and kept their names."""
    path: str = entry["type"]
    if not path.startswith("sentence_transformers."):
        raise refusal(files, f"has a module of its own, {path}")
    return path.rpartition(".")[2]


def _folder(files: ModelFiles, entry: Json) -> ModelFiles:
    path = PurePosixPath(entry["path"].replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"the path {entry['path']!r} leaves the model's folder.")
    return files.within(path.as_posix()) if path.parts else files


def _check_keys(files: ModelFiles, module: str, config: Json, known: Iterable[str]) -> None:
    if unknown := sorted(key for key in config.keys() - known if config[key]):
        raise refusal(files, f"sets {unknown[0]} in its {module} module")


def _read_transformer(files: ModelFiles) -> tuple[Pipeline, bool]:
    """Also says whether the transformer has a classifier's head."""
    config: Json = next(filter(None, map(files.read_json, _TRANSFORMER_CONFIGS)), {})
    max_length = config.get("max_seq_length")
    for key, arguments in config.items():
        if key.endswith(("_args", "_kwargs")) and isinstance(arguments, dict):
            arguments.pop("trust_remote_code", None)  # only the caller may give that
            if key in ("tokenizer_args", "processor_kwargs"):
                max_length = arguments.pop("model_max_length", max_length)
    _check_keys(files, "Transformer", config, _TRANSFORMER_KEYS)
    if (task := config.get("transformer_task", "feature-extraction")) not in _OUTPUTS:
        raise refusal(files, f"has the transformer_task {task!r}")
    plain = {"method": "forward", "method_output_name": _OUTPUTS[task]}
    modalities = config.get("modality_config") or {"text": plain}
    if "message" in modalities:
        raise refusal(files, "puts its texts through a chat template")
    if modalities.get("text") != plain:
        raise refusal(files, f"reads text with the modality_config {modalities.get('text')}")
    if max_length is not None and not (type(max_length) is int and max_length > 0):
        raise ValueError(f"max_seq_length is {max_length!r}.")
    lowers_case = bool(config.get("do_lower_case"))
    pipeline = Pipeline(files, max_length=max_length, lowers_case=lowers_case, has_modules=True)
    return pipeline, task == "sequence-classification"


def _read_pooling(files: ModelFiles, pipeline: Pipeline) -> Pipeline:
    config = files.read_json("config.json")
    _check_keys(files, "Pooling", config, {*_POOLING_KEYS, *_OLD_POOLING_KEYS})
    given = config.get("pooling_mode") or [mode for key, mode in _OLD_POOLING_KEYS.items() if config.get(key)]
    modes = (given,) if isinstance(given, str) else tuple(given)
    if not modes:
        raise errors.Unsupported(
            f"{files.name} does not say how its tokens are pooled.",
            code="unsupported_module",
            hint="Set pooling_mode in the config.json of its Pooling module, or download it again.",
        )
    if unknown := [mode for mode in modes if mode not in POOLERS]:
        raise refusal(files, f"has the pooling mode {unknown[0]!r}")
    return pipeline._replace(pooling=modes, pools_prompt=config.get("include_prompt", True))


def _read_layer(name: str, files: ModelFiles) -> torch.nn.Module:
    if name not in ("Normalize", "Dense", "LayerNorm"):
        raise refusal(files, f"has the module {name}")
    config = files.read_json("config.json")
    for key in _ROUTING_KEYS:
        if (feature := config.pop(key, None)) not in (None, "sentence_embedding", "scores"):
            raise refusal(files, f"has a {name} module for its {feature}")
    layer: torch.nn.Module
    if name == "Normalize":
        return Normalize()
    if name == "Dense":
        _check_keys(files, name, config, _DENSE_KEYS)
        activation = _activation(files, config.get("activation_function", "torch.nn.Tanh"))
        sizes = config["in_features"], config["out_features"]
        layer = Dense(*sizes, config.get("bias", True), activation, config.get("use_residual", False))
    else:
        layer = torch.nn.Sequential()
        layer.add_module("norm", torch.nn.LayerNorm(config["dimension"]))
    if (path := files.get("model.safetensors") or files.get("pytorch_model.bin")) is None:
        raise FileNotFoundError(f"its {name} module has no weights.")
    # Another thread that is building a model may have changed torch's default type.
    layer.float().load_state_dict(load_state_dict(str(path), weights_only=True))
    return layer.eval()


def _activation(files: ModelFiles, path: str) -> torch.nn.Module:
    """Nothing is imported by a name that a file gives."""
    name = path.rpartition(".")[2]
    if not (path.startswith("torch.nn.") and name in ("Identity", *torch.nn.modules.activation.__all__)):
        raise refusal(files, f"has the activation {path}")
    activation: torch.nn.Module = getattr(torch.nn, name)()
    return activation
