"""An unmodified transformers model on a ragged batch.

The model sees one batch of one long sequence. Only attention mixes tokens, so only the attention function,
which transformers lets us replace, needs to know where sequences begin and end.
"""

from typing import Any

import torch
import transformers

from local_backend.runners.batch import AttentionConfig, ForwardBatch

ATTENTION = "hfclient_ragged"
_UNUSED_BY_ATTENTION = {"position_ids", "cache_position", "logits_to_keep"}


class TransformersModel:
    """The model's own forward pass, with our attention. Its hidden states are already logits."""

    supports_partial_logits = False

    def __init__(self, model: Any) -> None:
        self._model = model
        self.device = model.device
        # That warning looks for padding in the tokens, which waits for the device. A ragged batch has none.
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                module.warn_if_padding_and_no_attention_mask = lambda *given: None  # type: ignore[method-assign]

    def hidden_states(self, batch: ForwardBatch) -> torch.Tensor:
        output = self._model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            logits_to_keep=batch.sample_indices,
            use_cache=False,
            ragged_batch=batch,
        )
        logits: torch.Tensor = output.logits[0]
        return logits

    def logits(self, states: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
        return states.float()


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    ragged_batch: ForwardBatch,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, head, token, dimension], and returns [1, token, head, dimension]."""
    if attention_mask is not None:
        raise NotImplementedError("the model makes an attention mask of its own")
    # Such as the keys that an indexer picked, which are all of them in a text as short as the self-check's.
    for name, argument in others.items():
        if isinstance(argument, torch.Tensor) and name not in _UNUSED_BY_ATTENTION:
            raise NotImplementedError(f"its attention takes {name}")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = query.shape[2] ** -0.5 if scaling is None else scaling
    kv = torch.cat([key.flatten(1), value.flatten(1)], 1)
    config = AttentionConfig(scale, sliding_window, softcap, s_aux)
    output = ragged_batch.attend(query, kv, key.shape[1], config)
    return output.view(1, *query.shape[:2], -1), None


transformers.AttentionInterface.register(ATTENTION, _attend)
