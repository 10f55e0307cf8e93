"""A loaded model with its engine, and the translation of a call into the engine's requests."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from hfclient.errors import BadRequest, ContextOverflow, UsageError, summary
from hfclient.limits import Limit
from hfclient.structured.quotes.source import Source
from hfclient.types.constraints import Compiled, Grammar, JsonSchema
from hfclient.types.request import Request
from hfclient.types.settings import LocalOptions
from local_backend.answers.confidence import end_tokens
from local_backend.answers.editor import ReplyEditor
from local_backend.answers.plan import AnswerPlan
from local_backend.chat.parser import Detokenizer
from local_backend.chat.prompts import PromptBuilder
from local_backend.chat.tools import ToolOptions
from local_backend.constraints.grammar import MatcherCache
from local_backend.constraints.reply import compile_reply
from local_backend.engine.engine import Engine
from local_backend.engine.fairness import ChoiceGroup
from local_backend.engine.markup import HeldStart, first_tokens
from local_backend.engine.outputs import EngineOutput
from local_backend.engine.request import RequestState
from local_backend.engine.sampling import SamplerState, SamplingParams
from local_backend.kernels.cpu import threads
from local_backend.loading import loader, memory
from local_backend.loading.hub import ModelFiles
from local_backend.loading.kinds import COUNTED_TOKENS
from local_backend.loading.processor import ProcessorFiles, has_vision_tower
from local_backend.runners.selection import choose_runner
from local_backend.tokenizer.vocabulary import Vocabulary
from local_backend.vision.model import VisionModel
from local_backend.vision.parts import picture_parts
from local_backend.vision.prompts import BuiltPrompt, PicturePrompts

# Counting runs the processor, and so holds every picture's pixels.
COUNTED_PICTURE_TOKENS = Limit(32_768, "tokens in a count with pictures", "Count it in parts.")

_DEFAULT_CONTEXT_LENGTH = 8192


class RequestGroup(NamedTuple):
    """The engine's requests for one call, one for each of its `n` choices."""

    requests: list[RequestState]
    prompt_tokens: int
    unenforced: list[str]
    last_step_time: Callable[[], float]
    """When the engine last finished a step, for any request."""
    restart: Callable[[int], RequestState] | None = None
    """A new request for a choice that ended in a `RestartOutput`."""
    is_complete: Callable[[str], bool] | None = None
    """Under a `Grammar`, whether it allows the answer to end with this text."""
    editor: ReplyEditor | None = None
    """If set, the outputs must pass through it."""


class LoadedModel:
    """A model, its tokenizer and its engine. `engine` belongs to one thread; any may call the methods."""

    def __init__(self, source: ModelFiles, options: LocalOptions, set_stage: Callable[[str], None]) -> None:
        name, token = source.name, source.token
        threads.set_torch_threads(threads.num_threads())
        model, tokenizer = loader.load(name, options, token, source)
        config = model.config.get_text_config()
        self._defaults = model.generation_config

        set_stage("indexing the vocabulary")
        self._vocabulary = Vocabulary(tokenizer, config.vocab_size, loader.end_tokens(model, tokenizer))
        self._prompts = PromptBuilder(tokenizer, self._vocabulary, options)
        self._matchers = MatcherCache(self._vocabulary)

        set_stage("compiling and checking the kernels")
        fallback = getattr(config, "max_seq_len", _DEFAULT_CONTEXT_LENGTH)
        positions: int = getattr(config, "max_position_embeddings", None) or fallback
        device = model.device
        max_tokens = positions * options.max_batch
        self._processor_files = files = ProcessorFiles(name, model, options, token)
        vision = VisionModel(model) if has_vision_tower(model) else None
        runner = choose_runner(model, options.cache_tokens, max_tokens, fast_paths=options.fast_paths)
        self._picture_prompts: PicturePrompts | None = None
        if vision is not None:
            self._picture_prompts = PicturePrompts(
                vision, runner, files, tokenizer, self._vocabulary, options
            )
        self.context_length = min(positions, runner.cache_tokens)
        self._cache_is_the_limit = runner.cache_tokens < positions
        self.engine = Engine(runner, self._vocabulary, device, options, getattr(model, "weight_files", []))
        memory.trim_heap()

    def prepare(self, request: Request, emit: Callable[[EngineOutput], None]) -> RequestGroup:
        params, vocabulary = request.params, self._vocabulary
        tools = ToolOptions.from_params(params)
        try:
            prompts, prompt, layout, images = self._build_prompt(request, tools, self.context_length)
        except ContextOverflow as error:
            raise self._overflow(summary(error), None) from None
        room = self._room_after(len(prompt))
        sampling = SamplingParams.resolve(params, self._defaults)
        if max([*prompt, *map(int, sampling.logit_bias)]) >= len(vocabulary):
            raise BadRequest(
                f"The prompt or logit_bias has a token past this model's last, {len(vocabulary) - 1}.",
                status=400,
            )
        constraint = None if tools.must_call else request.constraint
        max_tokens = min(room, params.get("max_tokens") or self._defaults.max_new_tokens or room)
        source = Source(request.source, request.locale)
        plan = AnswerPlan(request, source, layout, prompts.markers, prompt, max_tokens, sampling.is_greedy)
        make_constraint, unenforced = compile_reply(
            plan, constraint, tools, self._matchers, vocabulary, prompts.markers
        )
        if request.closes:
            self._check_room(plan, room)
        # A penalty on these would keep the model from ever closing a string or a list.
        exempt = vocabulary.json_structure if tools.allowed or isinstance(constraint, JsonSchema) else []
        is_new_text = request.task == "chat" and not request.continues
        sampler = SamplerState(sampling, None, prompt, [*exempt, *vocabulary.end_tokens])
        group = ChoiceGroup(request.n)
        allowed_first = functools.cache(functools.partial(first_tokens, vocabulary, layout.markup))

        def new_request(index: int) -> RequestState:
            seed = f"{params['seed']}/{index}" if "seed" in params else None
            return RequestState(
                list(prompt),
                group=group,
                images=images,
                index=index,
                max_tokens=max_tokens,
                stop_on_repetition="max_tokens" not in params and not request.closes,
                constraint=make_constraint(),
                sampler=sampler.for_choice(seed),
                detokenizer=Detokenizer(plan.layout, prompts.markers.symbols, params.get("stop", ())),
                vocabulary=vocabulary,
                trim_space=is_new_text and not isinstance(constraint, Compiled),
                alike=end_tokens(vocabulary, "string") if plan.judges_nulls else None,
                emit=HeldStart(emit) if layout.markup else emit,
            )

        def restart(index: int) -> RequestState:
            state = new_request(index)
            state.first_tokens, state.emit = allowed_first(), emit
            return state

        is_complete = None
        if isinstance(constraint, Grammar):
            is_complete = functools.partial(self._matchers.is_complete, constraint)
        requests = [new_request(index) for index in range(request.n)]
        editor = ReplyEditor(plan, requests, new_request, emit, room) if plan.needs_editing else None
        return RequestGroup(
            requests,
            len(prompt),
            unenforced,
            lambda: self.engine.last_step_time,
            restart,
            is_complete,
            editor,
        )

    def count(self, request: Request) -> list[int]:
        """The prompt that `prepare` would build, even if the context cannot hold it."""
        limit = COUNTED_PICTURE_TOKENS if picture_parts(request.messages or []) else COUNTED_TOKENS
        most = max(limit.maximum, self.context_length)
        try:
            tokens = self._build_prompt(request, ToolOptions.from_params(request.params), most).tokens
        except ContextOverflow:
            raise limit.error("The prompt") from None
        if len(tokens) > most:
            raise limit.error("The prompt")
        return tokens

    def _build_prompt(self, request: Request, tools: ToolOptions, most_tokens: int) -> BuiltPrompt:
        if not picture_parts(request.messages or []):
            return BuiltPrompt(self._prompts, *self._prompts.build(request, tools, most_tokens))
        if self._picture_prompts is None:
            raise self._processor_files.without_tower()
        return self._picture_prompts.build(request, tools, most_tokens)

    def _check_room(self, plan: AnswerPlan, room: int) -> None:
        """Refuse now a call that could not be closed."""
        needed = len(plan.shortest.tokens)
        if needed > room:
            message = f"The prompt has {len(plan.prompt)} tokens and the shortest valid answer {needed}"
            raise self._overflow(f"{message}, and the context holds {self.context_length}.", len(plan.prompt))
        if needed > plan.max_tokens:
            raise UsageError(
                f"max_tokens is too small for any valid answer: the shortest takes {needed} tokens.",
                code="limit_too_small",
                hint="Raise max_tokens.",
            )

    def _room_after(self, prompt_tokens: int) -> int:
        if prompt_tokens < self.context_length:
            return self.context_length - prompt_tokens
        message = f"The prompt has {prompt_tokens} tokens, and the context holds {self.context_length}"
        raise self._overflow(f"{message} with the answer.", prompt_tokens)

    def _overflow(self, message: str, prompt_tokens: int | None) -> ContextOverflow:
        advice = ", or raise LocalOptions(cache_tokens=...)" if self._cache_is_the_limit else ""
        error = ContextOverflow(message, hint=f"Shorten the prompt{advice}.", status=400)
        error.prompt_tokens, error.context_length = prompt_tokens, self.context_length
        return error
