"""The self-check in 16 bits: rounding must not cost a model its batching, and a fault must."""

import pytest
import torch

from local_backend.kernels.torch_attention import TorchAttention
from local_backend.runners import selection, self_check
from local_backend.runners.runner import RaggedRunner, SequentialRunner
from tests.support.parts import random_model

EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 1}


def choose(model):
    return selection.choose_runner(model.bfloat16(), 112, 112, fast_paths=False)


def mixture(seed, **settings):
    model = random_model("Mixtral", **EXPERTS | {"num_hidden_layers": 4} | settings).requires_grad_(False)
    torch.manual_seed(seed)
    model.model.embed_tokens.weight.normal_(0, 0.2)
    return model


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_experts_that_flip_on_rounding_do_not_cost_batching(monkeypatch):
    errors, misses = self_check.SelfCheck._errors, []

    def recorded(check, runner, texts):
        found = errors(check, runner, texts)
        misses.append(max(found) > 1)
        return found

    monkeypatch.setattr(self_check.SelfCheck, "_errors", recorded)
    for seed in range(100):  # which of them flip depends on the processor
        assert isinstance(choose(mixture(seed)), RaggedRunner)
        if any(misses):
            return
    pytest.fail("no expert flipped, so nothing was tested")


@torch.inference_mode()
def test_a_deep_model_gets_a_wider_tolerance_up_to_a_limit():
    deep = {"num_hidden_layers": 16}
    models = random_model("Llama"), random_model("Llama", **deep), mixture(0, initializer_range=1.0, **deep)
    calm, noisy, chaotic = (self_check.SelfCheck(model.bfloat16())._tolerance for model in models)
    assert 0.05 <= calm < noisy < chaotic == 0.25


def a_wrong_scale(spans, query, cache, config):
    return TorchAttention(spans, query.device)(query, cache, config._replace(scale=0.8 * config.scale))


def a_short_memory(spans, query, cache, config):
    return TorchAttention(spans, query.device)(query, cache, config._replace(window=12))


def wrong_after_several_tokens(spans, query, cache, config):
    output = TorchAttention(spans, query.device)(query, cache, config)
    if spans[0].start and spans[0].num_tokens > 1:
        output[: spans[0].num_tokens] *= 0.5
    return output


def overflowing_once(spans, query, cache, config):
    output = TorchAttention(spans, query.device)(query, cache, config)
    return output * torch.inf if spans[0].sequence.tokens[0] == 11 else output


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
@pytest.mark.parametrize(
    "fault", [a_wrong_scale, a_short_memory, wrong_after_several_tokens, overflowing_once]
)
def test_a_fault_is_still_found(monkeypatch, family, fault):
    monkeypatch.setattr(selection, "TorchAttention", lambda spans, device: lambda *args: fault(spans, *args))
    with pytest.warns(RuntimeWarning, match="logits differ"):
        assert isinstance(choose(random_model(family, **EXPERTS)), SequentialRunner)
