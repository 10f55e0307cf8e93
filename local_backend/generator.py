"""A loaded model with everything round it, and the rows that a request becomes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from hfclient.errors import BadRequest, ContextOverflow, UsageError
from hfclient.types.constraints import Compiled, Constraint, JsonSchema
from hfclient.types.request import Request
from hfclient.types.settings import LocalOptions
from local_backend.engine.cache import PAGE_SIZE, PagePool
from local_backend.engine.engine import Engine, Pace
from local_backend.engine.row import Row
from local_backend.engine.sampler import Sampler, Sampling
from local_backend.guides.custom import GuideSteering
from local_backend.guides.grammar import Grammars
from local_backend.guides.staged import StagedSteering
from local_backend.guides.steering import Free, Steering
from local_backend.mailbox import Letter
from local_backend.model import fast, loading, memory
from local_backend.model.probe import choose_runner
from local_backend.text.decoding import TextDecoder
from local_backend.text.prompts import Prompter
from local_backend.text.splitting import Layout
from local_backend.text.tools import Offer
from local_backend.text.vocabulary import Vocabulary

_CONTEXT_IF_UNSTATED = 8192
_PACES = {"cuda": Pace(step_tokens=4096, step_cost=128)}
_PACE_ELSEWHERE = Pace(step_tokens=256, step_cost=8)


class Job(NamedTuple):
    rows: list[Row]
    prompt_tokens: int
    unenforced: list[str]
    last_step: Callable[[], float]
    """When the engine last finished a step, for any request."""


class Generator:
    """`engine` belongs to one thread. `prepare` may be called from any."""

    def __init__(
        self, name: str, options: LocalOptions, token: str | None, stage: Callable[[str], None]
    ) -> None:
        model, tokenizer = loading.load(name, options, token)
        config = model.config.get_text_config()
        self._defaults = model.generation_config

        stage("indexing the vocabulary")
        self._vocabulary = Vocabulary(tokenizer, config.vocab_size, loading.end_tokens(model, tokenizer))
        self._prompter = Prompter(tokenizer, self._vocabulary, options)
        self._grammars = Grammars(self._vocabulary)

        stage("checking the engine")
        positions: int = getattr(config, "max_position_embeddings", None) or getattr(
            config, "max_seq_len", _CONTEXT_IF_UNSTATED
        )
        device = model.device
        runner = choose_runner(
            model, options.cache_tokens, positions * options.max_batch, fast_paths=options.fast_paths
        )
        self.context_length = min(positions, runner.cache_tokens)
        self._cache_is_the_limit = runner.cache_tokens < positions
        pages = runner.cache_tokens // PAGE_SIZE
        # A GPU's cache is paid for at once, and so is one whose size the user chose.
        most_idle = pages // 8 if device.type == "cpu" and options.cache_tokens is None else None
        pool = PagePool(pages, share=runner.shares_pages, most_idle=most_idle)
        pace = _PACES.get(device.type, _PACE_ELSEWHERE)
        self.engine = Engine(
            runner,
            self._vocabulary,
            pool,
            options.max_batch,
            pace,
            drafts=options.fast_paths,
            picks_on_device=options.fast_paths and fast.picks_on(device),
        )
        memory.give_back()

    def prepare(self, request: Request, post: Callable[[Letter], None]) -> Job:
        params, vocabulary = request.params, self._vocabulary
        offer = Offer.of(params)
        prompt, layout = self._prompter.prompt(request, offer)
        room = self._room(len(prompt))
        sampling = Sampling.resolve(params, self._defaults)
        if max([*prompt, *map(int, sampling.logit_bias)]) >= len(vocabulary):
            raise BadRequest(
                f"The prompt or logit_bias has a token past this model's last, {len(vocabulary) - 1}.",
                status=400,
            )
        constraint = None if offer.must_call else request.constraint
        tools = offer.schemas()
        unenforced = self._unenforced(constraint, tools)
        # Or a penalty would punish the model for ever finishing a string or a list.
        spared = vocabulary.json_structure if tools or isinstance(constraint, JsonSchema) else []
        rows = []
        for index in range(request.n):
            seed = f"{params['seed']}/{index}" if "seed" in params else None
            row = Row(
                prompt,
                index=index,
                max_tokens=min(room, params.get("max_tokens") or self._defaults.max_new_tokens or room),
                ends_loops="max_tokens" not in params,
                steering=self._staged(layout, constraint, tools),
                sampler=Sampler(sampling, seed, prompt, [*spared, *vocabulary.end_tokens]),
                decoder=TextDecoder(layout, self._prompter.markup.symbols, params.get("stop", ())),
                vocabulary=vocabulary,
                trim_space=request.is_chat and not isinstance(constraint, Compiled),
                logprobs=sampling.logprobs,
                post=post,
            )
            rows.append(row)
        return Job(rows, len(prompt), unenforced, lambda: self.engine.last_step)

    def _unenforced(self, constraint: Constraint | None, tools: dict[str, JsonSchema]) -> list[str]:
        """Compiles every grammar, so that a bad one fails before anything is generated."""
        keywords = self._grammars.steering(constraint)[1] if isinstance(constraint, Compiled) else []
        for name, schema in tools.items():
            try:
                keywords += self._grammars.steering(schema)[1]
            except (BadRequest, UsageError) as error:
                reason = str(error).replace("The response_format", "Its schema")
                text = f"The tool {name} cannot be offered. {reason}"
                named = BadRequest(text, status=400) if isinstance(error, BadRequest) else type(error)(text)
                raise named from None
        return sorted(set(keywords))

    def _staged(
        self, layout: Layout, constraint: Constraint | None, tools: dict[str, JsonSchema]
    ) -> Steering:
        if not layout.tools and not (layout.strict and (layout.opened or layout.thoughts)):
            return self._steering(constraint)
        return StagedSteering(
            layout,
            self._prompter.markup,
            None if constraint is None else functools.partial(self._steering, constraint),
            {name: functools.partial(self._steering, schema) for name, schema in tools.items()},
        )

    def _steering(self, constraint: Constraint | None) -> Steering:
        if isinstance(constraint, Compiled):
            return self._grammars.steering(constraint)[0]
        return Free() if constraint is None else GuideSteering(constraint, self._vocabulary)

    def _room(self, prompt_tokens: int) -> int:
        if prompt_tokens < self.context_length:
            return self.context_length - prompt_tokens
        advice = ", or raise LocalOptions(cache_tokens=...)" if self._cache_is_the_limit else ""
        error = ContextOverflow(
            f"The prompt has {prompt_tokens} tokens, and the context holds {self.context_length} "
            "with the answer.",
            hint=f"Shorten the prompt{advice}.",
            status=400,
        )
        error.prompt_tokens, error.context_length = prompt_tokens, self.context_length
        raise error
