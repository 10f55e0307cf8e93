"""hfclient and its peers, each behind the same function. All use every core."""

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx

from speed.workloads import Workload

THREADS = len(os.sched_getaffinity(0))


class Answer(NamedTuple):
    """A reply and its length."""

    text: str
    tokens: int


class Contender(NamedTuple):
    """An engine under test."""

    answer: Callable[[list[str], int, int], list[Answer]]
    """Takes the texts, how many callers ask at once, and the most tokens for each."""
    process: int
    """The process whose memory is measured."""
    started: float | None = None
    """The `perf_counter` at which its client was made or its process started."""
    load: Callable[[], object] = lambda: None
    """Returns once the model has loaded."""


def by_callers(ask: Callable[[str, int], Answer], process: int) -> Contender:
    def answer(texts: list[str], callers: int, most: int) -> list[Answer]:
        with ThreadPoolExecutor(callers) as pool:
            return list(pool.map(ask, texts, [most] * len(texts)))

    return Contender(answer, process)


@contextlib.contextmanager
def ours(model: str, work: Workload, **options: Any) -> Iterator[Contender]:
    from hfclient import Client, LocalOptions, OutputError

    def ask(text: str, most: int) -> Answer:
        try:
            result = client.chat(
                work.messages(text),
                response_format=work.schema,
                max_tokens=most,
                temperature=work.temperature,
            )
        except OutputError as error:
            result = error.result
        return Answer(result.text, result.usage.completion_tokens)

    started = time.perf_counter()
    with Client(model, backend="local", local=LocalOptions(**options)) as client:
        yield by_callers(ask, os.getpid())._replace(started=started, load=client.wait_until_ready)


@contextlib.contextmanager
def llama_server(
    model: str, work: Workload, *, program: str, weights: str, slots: int
) -> Iterator[Contender]:
    def ask(text: str, most: int) -> Answer:
        body = {"messages": work.messages(text), "max_tokens": most, "temperature": work.temperature}
        if work.schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": work.schema}}
        reply = http.post("/v1/chat/completions", json=body).raise_for_status().json()
        return Answer(reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"])

    def is_up() -> bool:
        with contextlib.suppress(httpx.TransportError):
            return http.get("/health").is_success
        return False

    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
    options = {
        "-m": weights,
        "--host": "127.0.0.1",
        "--port": port,
        "-t": THREADS,
        "-np": slots,
        "-c": 768 * slots,
    }
    command = [program, *(str(part) for pair in options.items() for part in pair)]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as http:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                while not is_up():
                    if server.poll() is not None:
                        raise RuntimeError(f"This ended at once: {' '.join(command)}")
                    time.sleep(0.02)
                yield by_callers(ask, server.pid)._replace(started=started)
            finally:
                server.kill()


def _settings(work: Workload, most: int) -> dict[str, Any]:
    sampling = {"temperature": work.temperature, "top_k": 0} if work.temperature else {}
    return {"max_new_tokens": most, "do_sample": bool(sampling), **sampling}


def _load(name: str | tuple[Any, Any], work: Workload) -> tuple[Any, Any, Callable[[list[str]], list[str]]]:
    """`name` may be a model and its tokenizer."""
    import torch
    import transformers

    if isinstance(name, str):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        name = model, transformers.AutoTokenizer.from_pretrained(name)
    model, tokenizer = name
    tokenizer.padding_side = "left"

    def prompts(texts: list[str]) -> list[str]:
        chats = [work.messages(text) for text in texts]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)

    return model, tokenizer, prompts


def mask_processor(table: Any, schema: dict[str, Any], rows: int) -> Callable[[Any, Any], Any]:
    """llguidance's masks for one call of `generate`, with the same separators as ours."""
    import llguidance
    import torch

    layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=layout)
    matchers, begun = [llguidance.LLMatcher(table, grammar, log_level=0) for _ in range(rows)], False

    def process(ids: Any, scores: Any) -> Any:
        nonlocal begun
        for matcher, token in zip(matchers, ids[:, -1].tolist(), strict=True):
            if begun and not matcher.is_stopped():
                matcher.consume_token(token)
        begun = True
        masks = bytearray().join(matcher.compute_logit_bias() for matcher in matchers)
        allowed = torch.frombuffer(masks, dtype=torch.uint8).view(rows, -1)[:, : scores.shape[1]]
        return scores.masked_fill(allowed.to(scores.device) == 0, -torch.inf)

    return process


@contextlib.contextmanager
def generate(name: str | tuple[Any, Any], work: Workload) -> Iterator[Contender]:
    import llguidance.hf

    model, tokenizer, prompts = _load(name, work)
    table = llguidance.hf.from_tokenizer(tokenizer)

    def answer(texts: list[str], callers: int, most: int) -> list[Answer]:
        answers = []
        for start in range(0, len(texts), callers):
            inputs = tokenizer(prompts(texts[start : start + callers]), return_tensors="pt", padding=True)
            rows, width = inputs["input_ids"].shape
            masks = [mask_processor(table, work.schema, rows)] if work.schema else []
            output = model.generate(
                **inputs.to(model.device), **_settings(work, most), logits_processor=masks
            )
            for ids in output[:, width:]:
                count = int((ids != tokenizer.pad_token_id).sum())
                answers.append(Answer(tokenizer.decode(ids, skip_special_tokens=True), count))
        return answers

    yield Contender(answer, os.getpid())


@contextlib.contextmanager
def continuous(name: str | tuple[Any, Any], work: Workload) -> Iterator[Contender]:
    """transformers' own continuous batching, which has no grammars."""
    import transformers

    model, tokenizer, prompts = _load(name, work)
    # By default it takes most of the memory, which is right only for a GPU.
    pool = (
        transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512)
        if model.device.type == "cpu"
        else None
    )

    def answer(texts: list[str], callers: int, most: int) -> list[Answer]:
        config = transformers.GenerationConfig(**_settings(work, most), eos_token_id=tokenizer.eos_token_id)
        answers = []
        for start in range(0, len(texts), callers):
            inputs = tokenizer(prompts(texts[start : start + callers]))["input_ids"]
            for output in model.generate_batch(inputs, config, pool).values():
                if output.error:
                    raise RuntimeError(output.error)
                ids = output.generated_tokens
                answers.append(Answer(tokenizer.decode(ids, skip_special_tokens=True), len(ids)))
        return answers

    yield Contender(answer, os.getpid())
