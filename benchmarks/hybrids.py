"""Hybrid models through `Client`: tokens a second for 1 and 16 callers, batched and on the sequential path.

The weights are random, and nothing is downloaded. The schema is shown in the prompt, as by default, and
the callers share that prefix. It fails if, on free text, 16 callers get less than four times
what one does. The ratio under a schema is lower on a CPU, as forced tokens already fill one caller's passes.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal
from unittest import mock

import torch
import transformers
from gpu.models import build_tokenizer
from pydantic import BaseModel, Field

from hfclient import Client, LocalOptions
from local_backend.runners import mixers

CALLERS, TARGET = 16, 4.0
PROMPT = "Describe the customer of ticket"
# The hidden size, the layers, the size of a head and the vocabulary.
SIZES = {"tiny": (64, 4, 16, 1000), "moderate": (512, 8, 128, 16000)}


class Customer(BaseModel):
    """Its keys and the ends of its options are forced, several tokens at once."""

    name: str = Field(pattern="^[a-z ]{60}$")
    kind_of_account: Literal["personal account", "business account"]
    years_as_a_customer: int = Field(ge=10, le=99)
    wants_a_refund: bool
    summary: str = Field(pattern="^[a-z ]{80}$")


def families(hidden: int, layers: int, head: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each family's config and settings. One layer in four is attention, as in the published models."""

    def kinds(recurrent: str) -> list[str]:
        return [recurrent, recurrent, recurrent, "full_attention"] * (layers // 4)

    heads = hidden // head
    rope = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
    delta_net = {"layer_types": kinds("linear_attention"), "rope_parameters": rope}
    delta_net |= {"linear_num_key_heads": heads, "linear_num_value_heads": 2 * heads}
    delta_net |= {"linear_key_head_dim": head, "linear_value_head_dim": head}
    mrope = {"rope_parameters": rope | {"mrope_section": [head // 8, head // 16, head // 16]}}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": hidden // 2}
    granite = {"mamba_n_heads": 4 * heads, "mamba_d_head": head // 2, "mamba_d_state": head}
    granite |= {"layer_types": kinds("mamba"), "num_local_experts": 0, "shared_intermediate_size": 4 * hidden}
    nemotron = {"mamba_num_heads": 4 * heads, "mamba_head_dim": head // 2, "ssm_state_size": head}
    nemotron |= {"n_groups": 2, "hybrid_override_pattern": "M-M-M-*-" * (layers // 4)}
    return {
        "Qwen3.5": ("Qwen3_5Text", delta_net | mrope),
        "Qwen3-Next": ("Qwen3Next", delta_net | experts | {"shared_expert_intermediate_size": hidden}),
        "LFM2": ("Lfm2", {"layer_types": kinds("conv"), "block_auto_adjust_ff_dim": False}),
        "Granite-4": ("GraniteMoeHybrid", granite),
        "Nemotron-H": ("NemotronH", nemotron | {"num_hidden_layers": 2 * layers}),
    }


def save_model(folder: str, family: str, size: str) -> int:
    """Returns the number of parameters."""
    hidden, layers, head, vocab_size = SIZES[size]
    name, own = families(hidden, layers, head)[family]
    settings = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_hidden_layers": layers}
    settings |= {"num_attention_heads": hidden // head, "num_key_value_heads": 2, "head_dim": head}
    settings |= {"vocab_size": vocab_size, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{name}Config")(**settings | own)
    )
    model.bfloat16().save_pretrained(folder)
    # A real tokenizer would know the schema's words too.
    build_tokenizer([PROMPT, json.dumps(Customer.model_json_schema())], vocab_size).save_pretrained(folder)
    return int(model.num_parameters())


def throughput(client: Client, callers: int, settings: dict[str, Any], clock: Callable[[], float]) -> float:
    """Tokens a second, prompts included. Sampled, so that callers do not all pick the same experts."""

    def ask(number: int) -> int:
        result = client.chat(f"{PROMPT} {number}.", temperature=1, seed=number, **settings)
        return result.usage.completion_tokens

    started = clock()
    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(ask, range(max(callers, 2)))) / (clock() - started)


def measure(folder: str, arguments: argparse.Namespace) -> dict[str, tuple[float, float]]:
    """For each workload, the best rates of one caller and of many."""
    workloads: dict[str, dict[str, Any]] = {
        "text": {"max_tokens": 64, "logit_bias": {2: -100}},
        "schema": {"max_tokens": 400, "response_format": Customer},
    }
    clock, rates = time.process_time if arguments.cpu_time else time.perf_counter, {}
    with Client(folder, backend="local", local=LocalOptions(device=arguments.device)) as client:
        for name, settings in workloads.items():
            for prompt in "Warm up.", "And again.":  # the second leaves a snapshot of the shared prefix
                client.chat(prompt, **settings)
            rounds = [
                (throughput(client, 1, settings, clock), throughput(client, CALLERS, settings, clock))
                for _ in range(arguments.rounds)
            ]
            rates[name] = max(one for one, _ in rounds), max(many for _, many in rounds)
    return rates


def main() -> None:
    names = list(families(*SIZES["tiny"][:3]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=names, default=names)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one torch thread")
    parser.add_argument("--skip-sequential", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", ".*one request at a time")
    paths: dict[str, Any] = {"batched": contextlib.nullcontext()}
    if not arguments.skip_sequential:
        paths["sequential"] = mock.patch.object(mixers, "recurrent_layers", return_value=[])
    print(f"{'family':<11}{'weights':>8}  {'path':<11}{'work':<7}{'1 caller':>9}{CALLERS:>7}{'ratio':>7}")
    ratios = []
    for size in arguments.sizes:
        for family in arguments.families:
            with tempfile.TemporaryDirectory() as folder:
                label = f"{family:<11}{save_model(folder, family, size) / 1e6:>7.1f}M"
                for path, choice in paths.items():
                    with choice:
                        rates = measure(folder, arguments)
                    for work, (one, many) in rates.items():
                        print(
                            f"{label}  {path:<11}{work:<7}{one:>9.0f}{many:>7.0f}{many / one:>7.1f}",
                            flush=True,
                        )
                        if (path, work) == ("batched", "text"):
                            ratios.append(many / one)
    if min(ratios) < TARGET:
        sys.exit(f"The lowest ratio on free text is {min(ratios):.1f}, and the target is {TARGET:.0f}.")


if __name__ == "__main__":
    main()
