"""A loaded embedding model or reranker with its engine, and the translation of a call into its request."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hfclient.errors import BadRequest, UsageError
from hfclient.types.request import Request
from hfclient.types.settings import LocalOptions
from local_backend.encoders.engine import EncoderEngine, EncoderRequest
from local_backend.encoders.inputs import EncoderInput, InputBuilder
from local_backend.encoders.pooling import Normalize, Pooling
from local_backend.encoders.runners import Runner, StockRunner, choose_runner
from local_backend.kernels.cpu import threads
from local_backend.loading import encoder_loader, memory
from local_backend.loading.failures import reading
from local_backend.loading.hub import ModelFiles
from local_backend.loading.kinds import ModelKind
from local_backend.loading.mapped_files import Mappings
from local_backend.loading.sentence_modules import Pipeline, refusal

_DEFAULT_CONTEXT_LENGTH = 8192
_NO_LIMIT = 10**9  # a tokenizer without one has a huge `model_max_length`
# On the CPU, products gain nothing from more, and a step is what a small call waits for.
_STEP_TOKENS_PER_THREAD, _STEP_TOKENS_CPU, _STEP_TOKENS_GPU = 512, 4096, 16384
_SAMPLE = "A boat left the harbour at 6, with 40 crates of lemons on board, and came back empty."


class LoadedEncoder:
    """`engine` belongs to the thread that loaded the model. Any may call `prepare` and `count`."""

    def __init__(
        self, files: ModelFiles, kind: ModelKind, options: LocalOptions, set_stage: Callable[[str], None]
    ) -> None:
        threads.set_torch_threads(num_threads := threads.num_threads())
        model, tokenizer, pipeline = encoder_loader.load(files, kind, options)
        self._kind, self._is_reranker = kind, kind.purpose == "rerank"

        set_stage("reading the modules")
        self.context_length = _context_length(model, tokenizer, pipeline)
        self._vocabulary_size: int = model.config.get_text_config().vocab_size
        self._layers = torch.nn.Sequential(*pipeline.layers)
        self._normalizes = bool(pipeline.layers) and isinstance(pipeline.layers[-1], Normalize)
        with reading(files, "config"):
            self._inputs = InputBuilder(
                tokenizer,
                self.context_length,
                pipeline.prompt,
                lowers_case=pipeline.lowers_case,
                takes_pairs=self._is_reranker,
            )
        self._pooled_from = 0 if pipeline.pools_prompt else self._inputs.prompt_length()
        plain = StockRunner(model, Pooling(pipeline.pooling, self._pooled_from) if pipeline.pooling else None)

        set_stage("checking the model")
        runner: Runner = plain
        with torch.inference_mode(), reading(files, "config"):
            samples = self._samples()
            self._size = len(self._layers(plain(samples[-1:]).cpu())[0, : pipeline.dimensions])
            if self._is_reranker and self._size != 1:
                raise refusal(files, f"gives {self._size} scores for a pair")
            if options.fast_paths:
                pad_ids = getattr(model.config, "pad_token_id", None), tokenizer.pad_token_id, 0
                runner = choose_runner(plain, next(one for one in pad_ids if one is not None), samples)
        if model.device.type == "cpu":
            step_tokens = min(_STEP_TOKENS_PER_THREAD * num_threads, _STEP_TOKENS_CPU)
            mapped = list(filter(Mappings().may_include, model.weight_files))
        else:
            step_tokens, mapped = _STEP_TOKENS_GPU, []
        self.engine = EncoderEngine(runner, step_tokens, options.max_batch, mapped)
        memory.trim_heap()

    def prepare(self, request: Request) -> EncoderRequest:
        if (request.dimensions or 0) > self._size:
            raise UsageError(
                f"dimensions is {request.dimensions}, and this model's vectors have {self._size}.",
                code="out_of_range",
                hint=f"Ask for {self._size} or fewer.",
            )
        inputs = self._build(request.prompt, request.texts, request.truncate)
        for index, one in enumerate(inputs):
            if len(one.ids) <= self._pooled_from:
                message = f"The input at index {index} has no tokens, and this model adds none of its own."
                raise BadRequest(message, hint="Leave empty texts out.", status=400)
            if one.ids.max() >= self._vocabulary_size:
                message = f"The input at index {index} has a token that the model has no embedding for."
                raise BadRequest(message, hint="Check that the tokenizer is the model's own.", status=400)
        if self._is_reranker:
            return EncoderRequest(inputs, self._scores)
        return EncoderRequest(inputs, functools.partial(self._vectors, request.dimensions))

    def count(self, request: Request) -> list[int]:
        """Of a prompt, or of a chat that is one text, as `count_tokens("...")` sends it."""
        match request.messages:
            case None:
                text = request.prompt
            case [{"role": "user", "content": str(text)}] if not (
                request.constraint or "tools" in request.params
            ):
                pass
            case _:
                raise self._kind.refusal("conversation")
        return self._inputs.count(text)

    def _build(self, query: str, texts: tuple[str, ...], truncate: bool) -> list[EncoderInput]:
        if self._is_reranker:
            return self._inputs.pairs(query, texts, truncate=truncate)
        return self._inputs.texts(texts, truncate=truncate)

    def _samples(self) -> list[EncoderInput]:
        """Some of one length and some a little shorter, so that the self-check sees batches and padding."""
        texts = _SAMPLE, _SAMPLE.replace("6", "7"), "Lemons are sour."
        samples = self._build("What was on board?", texts, True)
        ids, types = samples[0]
        if len(ids) > 1:  # by its tokens, since a small context cuts every long text to the same length
            samples.append(EncoderInput(np.delete(ids, -2), None if types is None else np.delete(types, -2)))
        return sorted(samples, key=lambda one: -len(one.ids))

    def _scores(self, rows: torch.Tensor) -> list[Any]:
        # In float32, logits above 17 would all tie at 1.
        return list(self._layers(rows)[:, 0].double().sigmoid().tolist())

    def _vectors(self, dimensions: int | None, rows: torch.Tensor) -> list[Any]:
        vectors = self._layers(rows)[:, : dimensions or self._size]
        if self._normalizes and dimensions is not None and dimensions < self._size:
            vectors = Normalize()(vectors)
        return list(vectors.tolist())


def _context_length(model: Any, tokenizer: Any, pipeline: Pipeline) -> int:
    """As sentence-transformers sets it, but never past a table of positions."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
    limits = [pipeline.max_length] if pipeline.max_length else [tokenizer.model_max_length, positions]
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, torch.nn.Embedding):  # RoBERTa's and MPNet's positions begin after that of padding
        limits.append(table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1))
    return int(min((limit for limit in limits if 0 < limit < _NO_LIMIT), default=_DEFAULT_CONTEXT_LENGTH))
