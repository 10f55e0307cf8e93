"""Build the prompt of a request that has pictures."""

import contextlib
import copy
import dataclasses
import math
import threading
from typing import Any, NamedTuple

import torch

from hfclient.errors import BadRequest, ContextOverflow, Unsupported
from hfclient.isolation import check_stop
from hfclient.types.images import read_data_url
from hfclient.types.request import Request
from hfclient.types.settings import LocalOptions
from local_backend.chat.layout import ReplyLayout
from local_backend.chat.messages import with_results_in_order
from local_backend.chat.prompts import PromptBuilder
from local_backend.chat.tools import ToolOptions
from local_backend.engine.block_pool import PromptImage
from local_backend.loading import memory
from local_backend.loading.processor import ProcessorFiles, no_vision
from local_backend.runners.runner import ModelRunner
from local_backend.tokenizer.vocabulary import Vocabulary
from local_backend.vision import parts
from local_backend.vision.check import PictureCheck
from local_backend.vision.model import VisionModel
from local_backend.vision.pictures import Picture, PictureProcessor
from local_backend.vision.runner import PictureRunner, prompt_images


class _Checked(NamedTuple):
    """The parts that the self-check has passed."""

    processor: PictureProcessor
    builder: PromptBuilder
    paged: bool


class BuiltPrompt(NamedTuple):
    """A prompt's tokens and pictures, the layout of its reply, and the builder whose template made it."""

    builder: PromptBuilder
    tokens: list[int]
    layout: ReplyLayout
    images: tuple[PromptImage, ...] = ()


class PicturePrompts:
    """The processor is loaded and checked at the first picture, so that calls with only text never pay."""

    def __init__(
        self,
        model: VisionModel,
        runner: ModelRunner,
        files: ProcessorFiles,
        tokenizer: Any,
        vocabulary: Vocabulary,
        options: LocalOptions,
    ) -> None:
        self._model, self._runner = model, PictureRunner(model, runner)
        self._has_long_rope = runner.long_rope_threshold < math.inf
        self._files, self._tokenizer, self._vocabulary, self._options = files, tokenizer, vocabulary, options
        self._lock = threading.Lock()
        self._outcome: _Checked | Unsupported | None = None

    def build(self, request: Request, tools: ToolOptions, context_length: int) -> BuiltPrompt:
        assert request.messages is not None
        # Pictures are matched to their marks by order, so the messages must be in their final one.
        messages = with_results_in_order(request.messages)
        urls = parts.data_urls(parts.picture_parts(messages))
        processor, builder, paged = self._checked()
        marked = dataclasses.replace(request, messages=parts.with_marks(messages))
        prompt, layout = builder.build(marked, tools, context_length)
        if (shown := prompt.count(processor.placeholder)) != len(urls):
            raise BadRequest(
                f"The model's chat template wrote {processor.placeholder_text} {shown} times, "
                f"for {len(urls)} in the messages.",
                code="template_refused",
                hint="Put pictures in user messages, or pass LocalOptions(chat_template=...).",
                status=400,
            )
        pictures: list[Picture] = []
        for number, url in enumerate(urls, 1):
            check_stop()
            if (length := sum(len(picture.tokens) for picture in pictures)) >= context_length:
                raise ContextOverflow(
                    f"The first {len(pictures)} of {len(urls)} pictures take {length} tokens, "
                    f"and the context holds {context_length}.",
                    status=400,
                )
            subject = f"Picture {number}"
            pictures.append(processor.read(read_data_url(url, subject), subject))
        tokens, placed = processor.expand(prompt, pictures)
        return BuiltPrompt(builder, tokens, layout, prompt_images(processor, tokens, placed, paged=paged))

    def _checked(self) -> _Checked:
        with self._lock:
            if self._outcome is None:
                processor = self._files.load()  # if this fails, the next call tries again
                try:
                    self._outcome = self._check(processor)
                except Exception as error:  # a model may fail in any way on inputs that it was not made for
                    reason = str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
                    refusal = no_vision(f"The local backend cannot give this model pictures: {reason}.")
                    if memory.is_out_of_memory(error):
                        raise refusal from error
                    self._outcome = refusal
        if isinstance(self._outcome, Unsupported):
            raise copy.copy(self._outcome)
        return self._outcome

    @torch.inference_mode()
    def _check(self, loaded: Any) -> _Checked:
        processor = PictureProcessor(loaded, self._vocabulary)
        # SmolVLM would scale even the test's small picture up to 13 tiles.
        settings = (
            {"do_image_splitting": False} if hasattr(loaded.image_processor, "do_image_splitting") else {}
        )
        with self._runner.lock:
            check = PictureCheck(self._model, processor, self._vocabulary, **settings)
            paged = self._runner.is_paged and check.embeddings_suffice()
            if not paged:
                if self._has_long_rope:
                    raise NotImplementedError("its own cache goes stale where LongRoPE changes its factors")
                check.verify_own_cache(self._runner)
        options = self._options
        # Many repositories keep the template that knows pictures with the processor alone.
        if not (options.chat_template or self._tokenizer_shows(processor.placeholder_text)):
            template = loaded.chat_template
            options = dataclasses.replace(
                options, chat_template=template.get("default") if isinstance(template, dict) else template
            )
        return _Checked(processor, PromptBuilder(self._tokenizer, self._vocabulary, options), paged)

    def _tokenizer_shows(self, placeholder: str) -> bool:
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}
        with contextlib.suppress(Exception):  # a template is a program, and may raise anything
            return placeholder in self._tokenizer.apply_chat_template([turn], tokenize=False)
        return False
