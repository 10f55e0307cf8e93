"""Find an adapter's base model, and merge the adapter into it through peft.

The result is a plain transformers model, so every fast path applies. peft only warns where an adapter does
not fit, or where merging changes what it computes; here those are errors.
"""

import collections
import functools
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from hfclient import errors
from local_backend.loading import weights
from local_backend.loading.failures import examples, reading
from local_backend.loading.hub import ADAPTER_CONFIG, ModelFiles

# What these add depends on the input. Some would also load further models as they are attached.
_UNMERGEABLE_TYPES = ("ADAPTION_PROMPT", "POLY", "SHADOW", "XLORA")
_UNMERGEABLE_SETTINGS = ("alora_invocation_tokens", "arrow_config")
# They changed the base weights before training, by chance or from data, so a load cannot repeat that.
_UNREPEATABLE_INITS = ("pissa_niter", "lora_ga", "corda", "astra")
_PROBE_TOKENS = 16
_CHECK_BASE = f"Check base_model_name_or_path in its {ADAPTER_CONFIG}."


def find_base(files: ModelFiles) -> tuple[ModelFiles, list["Adapter"]]:
    """The whole model that `files` rests on, and the adapters to merge into it, in order."""
    stack: list[Adapter] = []
    while not any(adapter.files is files for adapter in stack):
        with reading(files, "adapter config"):
            if not files.is_adapter():
                break
            stack.insert(0, Adapter(files))
            files = stack[0].find_base([adapter.files for adapter in stack])
    return files, stack


class Adapter:
    """A peft adapter that can be merged. Making one reads only its config."""

    def __init__(self, files: ModelFiles) -> None:
        import peft  # slow, and most models need none

        self.files = files
        content = files.read_json(ADAPTER_CONFIG)
        kind, task = content.get("peft_type"), content.get("task_type")
        if kind not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
            raise errors.Unsupported(
                f"{files.name} has the peft_type {kind!r}, which peft {peft.__version__} does not know.",
                hint="If peft saved it, run `pip install --upgrade peft`.",
            )
        if task not in (None, "CAUSAL_LM"):
            raise errors.Unsupported(
                f"{files.name} is an adapter for the task {task}, and not for a causal language model.",
                hint="Use one whose task_type is CAUSAL_LM.",
            )
        if content.get("megatron_config"):  # it makes peft import the module that the config names
            content["megatron_config"] = None
        self._config: Any = peft.PeftConfig.from_peft_type(**content | {"inference_mode": True})
        if self._config.is_prompt_learning or kind in _UNMERGEABLE_TYPES:
            raise self._unmergeable(f"it is of the type {kind}")
        if setting := next(filter(content.get, _UNMERGEABLE_SETTINGS), None):
            raise self._unmergeable(f"it has {setting}")
        if (init := str(content.get("init_lora_weights"))).lower().startswith(_UNREPEATABLE_INITS):
            raise errors.Unsupported(
                f"The adapter {files.name} was trained on base weights that {init} had changed, "
                "and it does not hold those changes.",
                hint="Save it merged, or have peft convert it to a plain LoRA as it is saved.",
            )

    def find_base(self, above: list[ModelFiles]) -> ModelFiles:
        """The model that the config names. Whole weights beside an adapter may have it merged already."""
        name = self._config.base_model_name_or_path
        try:
            base = self._find_named(name, above)
        except (errors.NotFound, errors.AuthError, errors.ConnectionFailed) as error:
            if self.files.is_whole_model():
                raise errors.Unsupported(
                    f"{self.files.name} has an adapter whose base model {name!r} cannot be had, "
                    "beside whole weights that may or may not hold it already.",
                    hint=f"If they do, remove {ADAPTER_CONFIG}. If they are its base, "
                    "set base_model_name_or_path there to their folder.",
                ) from error
            if not isinstance(error, errors.NotFound):
                raise
            raise errors.NotFound(
                f"The base model of the adapter {self.files.name} cannot be found: {errors.summary(error)}",
                hint=f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to a folder or a Hub id.",
                status=404,
            ) from error
        if base is not self.files and self.files.is_whole_model():
            warnings.warn(
                f"{self.files.name} is loaded as an adapter on {name}, without the whole weights beside it. "
                f"To use those, remove {ADAPTER_CONFIG}.",
                RuntimeWarning,
                stacklevel=1,
            )
        return base

    def _find_named(self, name: str | None, above: list[ModelFiles]) -> ModelFiles:
        if not name:
            raise errors.NotFound("Its config names none.", status=404)
        # peft takes a relative path from the working directory, which may have been the adapter's own.
        if self.files.folder and not os.path.isdir(name) and (self.files.folder / name).is_dir():
            name = str(self.files.folder / name)
        base = ModelFiles(name, self._config.revision, self.files.token)
        if _is_same(base, self.files) and base.is_whole_model():
            return self.files
        if any(_is_same(base, files) for files in above):
            raise errors.NotFound(f"{name} is an adapter that rests on itself.", status=404)
        return base

    @functools.cached_property
    def _stored(self) -> dict[str, torch.Tensor]:
        with reading(self.files, "weights"):
            if (path := self.files.adapter_weights()) is None:
                raise FileNotFoundError("There is no adapter_model.safetensors or adapter_model.bin.")
            return weights.read_headers([path])

    @property
    def paths(self) -> list[Path]:
        """Its weights and its config."""
        path = self.files.adapter_weights()
        assert path is not None
        return [path, path.with_name(ADAPTER_CONFIG)]

    @property
    def names_a_language_model(self) -> bool:
        return any(".language_model." in key for key in self._stored)

    def merge_into(self, model: Any) -> Any:
        import peft

        name, path = self.files.name, self.paths[0]
        with reading(self.files, "adapter"), torch.no_grad(), warnings.catch_warnings():
            # peft's advice on tied embeddings and stray keys is followed below.
            warnings.filterwarnings("ignore", r".*(tie_word_embeddings|adapter keys)", module="peft")
            is_resized = self._resize_embeddings(model)
            adapted: Any = peft.PeftModel(model, self._config)
            report = adapted.load_adapter(str(path.parent), "default", torch_device="cpu")
            if unused := sorted(key for key in report.unexpected_keys if not _is_second_copy(adapted, key)):
                raise errors.Unsupported(
                    f"The adapter {name} has weights that match no module of its base: {examples(unused)}.",
                    code="unused_weights",
                    hint=_CHECK_BASE,
                )
            if missing := sorted(report.missing_keys):
                raise errors.Unsupported(
                    f"The adapter {name} lacks weights: {examples(missing)}.", hint=_CHECK_BASE
                )
            expected = _probe(adapted.eval(), model)
            _untie_adapted_weights(adapted)
            model = adapted.merge_and_unload().eval()
            if is_resized and any(layer.weight.isnan().any() for layer in _embeddings(model)):
                raise errors.Unsupported(
                    f"The adapter {name} adds tokens, but lacks their input or output embeddings.",
                    hint="Save it with save_pretrained(..., save_embedding_layers=True).",
                )
            if not _agree(_probe(model, model), expected, model.dtype):
                raise self._unmergeable(
                    "the merged model's logits differ from the adapter's, or are not finite"
                )
        return model

    def _resize_embeddings(self, model: Any) -> bool:
        """Give the vocabulary its size in training. New rows are NaN until the adapter fills them."""
        layers = _embeddings(model)
        names = [name for name, module in model.named_modules() if any(module is layer for layer in layers)]
        owners = tuple(f".{name.rpartition('.')[2]}" for name in names)
        before = model.get_input_embeddings().weight.shape[0]
        sizes = [
            tensor.shape[0]
            for key, tensor in self._stored.items()
            if key.removesuffix(".weight")
            .removesuffix(".base_layer")
            .removesuffix(".token_adapter")
            .endswith(owners)
        ]
        trained = getattr(self._config, "trainable_token_indices", None) or []
        for indices in trained.values() if isinstance(trained, dict) else [trained]:
            sizes += [index + 1 for index in indices if index >= before]
        if max(sizes, default=before) == before:
            return False
        model.resize_token_embeddings(max(sizes), mean_resizing=False)
        for layer in _embeddings(model):
            layer.weight[before:] = torch.nan
        return True

    def _unmergeable(self, cause: str) -> errors.Unsupported:
        return errors.Unsupported(
            f"The adapter {self.files.name} cannot be merged into its base model: {cause}.",
            hint="Use a kind that changes weights, such as LoRA, or run this one with peft itself.",
        )


def _is_same(one: ModelFiles, other: ModelFiles) -> bool:
    if one.folder and other.folder:
        return one.folder.samefile(other.folder)
    return (one.name, one.revision or "main") == (other.name, other.revision or "main")


def _is_second_copy(adapted: Any, key: str) -> bool:
    """With resized embeddings, peft also saves what was trained in them under its wrapper's own names."""
    match = re.fullmatch(
        r"(.+\.(?:modules_to_save|token_adapter))\.(weight|bias|trainable_tokens_delta)", key
    )
    return match is not None and match[1] in dict(adapted.named_modules(remove_duplicate=False))


def _embeddings(model: Any) -> list[Any]:
    return [
        layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None
    ]


def _untie_adapted_weights(adapted: Any) -> None:
    """Merging into a shared matrix would also change its other user, such as the head of tied embeddings."""
    users = collections.Counter(
        id(weight) for module in adapted.modules() for weight in module.parameters(recurse=False)
    )
    for module in adapted.modules():
        layer = module._modules.get("base_layer")
        if layer is not None and users[id(weight := layer._parameters.get("weight"))] > 1:
            users[id(weight)] -= 1
            layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)


def _probe(forward: Any, model: Any) -> torch.Tensor:
    """Logits for a few ordinary tokens. The ends of a vocabulary hold placeholders for images."""
    size = model.config.get_text_config().vocab_size
    tokens = torch.linspace(size // 4, size // 2, _PROBE_TOKENS).long().to(model.device)
    logits: torch.Tensor = forward(input_ids=tokens[None], use_cache=False).logits[0].float()
    return logits


def _agree(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """By the median position, since rounding may send a token to another expert."""
    is_masked = expected.isneginf() & found.isneginf()
    found, expected = found.masked_fill(is_masked, 0), expected.masked_fill(is_masked, 0)
    distances = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    return bool(distances.median() <= (1e-3 if dtype == torch.float32 else 0.2))
