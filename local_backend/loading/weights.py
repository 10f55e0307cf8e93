"""Check that the model has every weight that it needs, and uses every weight that matters.

transformers only logs either fault. An unused tensor is refused unless it is of a kind that is known to have
no part in the next token.
"""

import re
from pathlib import Path
from typing import Any

import safetensors
import torch
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from hfclient import errors
from local_backend.loading import quantization
from local_backend.loading.failures import examples

_DTYPES = str_to_torch_dtype | {
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
# Tables that old versions saved, and that are now computed. The last two serve other runtimes.
_BUFFERS = re.compile(
    r"""(^|\.)(
        (original_)?inv_freq | _?(cos|sin)_cached | rope\.freqs | position_ids | token_type_ids
        | (attn|attention|crossattention)\.(bias|masked_bias|causal_mask) | embed_positions(\._float_tensor)?
        | _extra_state | (self_attn|[kv]_proj)\.(k|v|kv|q|prob)_scale
    )$""",
    re.VERBOSE,
)
# Parts that only read the language model's states, or feed it something other than text.
_OTHER_PARTS = re.compile(
    r"""^((model|transformer|thinker|language_model|bert|roberta|cls)\.)*(
        v_head | value_head | medusa_heads? | multiple_choice_head | pooler | seq_relationship
        | mtp(_\w+)?
        | visual | vit | vqmodel | (vision|audio|image|video|speech)_\w+ | embed_(vision|audio)
        | multi_?modal_projector | mm_projector | connector | talker | token2wav | code2wav
    )(?=\.|$)""",
    re.VERBOSE,
)
_LAYER = re.compile(r"^(?:model\.|language_model\.)*layers\.(\d+)\.")
_PREDICTION_LAYER = re.compile(rf"{_LAYER.pattern}(?:eh_proj|enorm|hnorm|shared_head)\.")


def read_headers(paths: list[Path]) -> dict[str, torch.Tensor]:
    """Each stored tensor's shape and type, without its values."""
    stored: dict[str, Any] = {}
    for path in paths:
        if path.suffix != ".safetensors":
            stored |= load_state_dict(str(path), map_location="meta", weights_only=True)
            continue
        with safetensors.safe_open(path, framework="pt") as file:
            for key in file.offset_keys():
                entry = file.get_slice(key)
                stored[key] = torch.empty(entry.get_shape(), dtype=_DTYPES[entry.get_dtype()], device="meta")
    return {key: tensor for key, tensor in stored.items() if isinstance(tensor, torch.Tensor)}


def check(
    name: str,
    model: Any,
    report: dict[str, Any],
    stored: dict[str, torch.Tensor],
    method: quantization.Quantization | None,
) -> None:
    """`report` is transformers' account of the load."""
    if method:
        name = f"{name}, which is quantised with {method.name},"
    if missing := sorted(report["missing_keys"]):  # transformers has filled them with random numbers
        raise errors.Unsupported(
            f"{name} lacks weights, such as {examples(missing)}.", hint="Use a checkpoint of the whole model."
        )
    if misshapen := sorted(entry[0] for entry in report["mismatched_keys"]):
        raise errors.Unsupported(
            f"{name} has weights of other shapes than its config.json says, such as {examples(misshapen)}.",
            hint="Check that they belong together.",
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    computed = {key for key, _ in model.named_buffers(remove_duplicate=False)}
    prediction_layers = _prediction_layers(model.config.get_text_config(), stored)

    def is_harmless(key: str) -> bool:
        if part := _OTHER_PARTS.match(key):
            return part[0] not in modules
        if (layer := _LAYER.match(key)) and int(layer[1]) in prediction_layers:
            return True
        return key in computed or bool(_BUFFERS.search(key)) or quantization.is_for_activations(key, method)

    candidates = {*report["unexpected_keys"], *_unreported(model, modules, stored, method)}
    if unused := sorted(key for key in candidates if not is_harmless(key)):
        raise errors.Unsupported(
            f"{name} has weights that {type(model).__name__} does not use: {examples(unused)}. "
            "Without them it would be another model.",
            code="unused_weights",
            hint="Check that config.json belongs to these weights, and that transformers is up to date. "
            "If they are only left over from training, save a copy without them.",
        )


def converted_to_floats(model: Any, stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The stored tensors whose type was changed. A model's own code may keep others quantised."""
    held = model.state_dict()
    return {key: tensor for key, tensor in stored.items() if key in held and held[key].dtype != tensor.dtype}


def _prediction_layers(config: Any, stored: dict[str, torch.Tensor]) -> set[int]:
    """DeepSeek and GLM number their multi-token prediction layers on from the ordinary ones."""
    count = getattr(config, "num_hidden_layers", 0)
    if marked := {int(match[1]) for match in map(_PREDICTION_LAYER.match, stored) if match}:
        return {index for index in marked if index >= count}
    return set(range(count, count + (getattr(config, "num_nextn_predict_layers", None) or 0)))


def _unreported(
    model: Any,
    modules: dict[str, Any],
    stored: dict[str, torch.Tensor],
    method: quantization.Quantization | None,
) -> list[str]:
    """Unused tensors that a class's own patterns keep out of the report.

    They are loose: GLM's hide all of layer 46, which is the prediction layer of one size and an ordinary
    layer of the next. So look again for the layer after the last, and for more in a module that was built.
    """
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    held = model.state_dict()
    next_layer = str(getattr(model.config.get_text_config(), "num_hidden_layers", None))
    found = []
    for key in stored:
        if key in held or not any(re.search(pattern, key) for pattern in patterns):
            continue
        owner, _, leaf = key.rpartition(".")
        is_built = isinstance(getattr(modules.get(owner), "weight", None), torch.Tensor)
        layer = _LAYER.match(key)
        if (is_built and (method is None or leaf == "bias")) or (layer and layer[1] == next_layer):
            found.append(key)
    return found
