"""Take a chat template through the real prompt builder, constraint and parser, with a script for a model."""

import copy
import functools
import json
import random
import re
from typing import NamedTuple

import numpy as np

from hfclient import LocalOptions
from hfclient.structured.quotes.source import Source
from hfclient.types.request import Request
from local_backend.answers.plan import AnswerPlan
from local_backend.chat.messages import normalise_messages
from local_backend.chat.parser import Detokenizer
from local_backend.chat.prompts import PromptBuilder
from local_backend.chat.tools import ToolOptions
from local_backend.constraints.base import ForcedTokens, StepDeferred
from local_backend.constraints.grammar import MatcherCache
from local_backend.constraints.reply import compile_reply
from local_backend.tokenizer.vocabulary import Vocabulary
from tests.support.parts import ROOT, small_tokenizer

QUESTION = [{"role": "user", "content": "Hello?"}]


def tool(name, properties, required=None, **more):
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": required, **more}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


def calling(calls, **more):
    """The model's turn, for pairs of a tool's name and its arguments."""
    made = [
        {
            "id": f"random{number:03d}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(values)},
        }
        for number, (name, values) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made, **more}


class Reply(NamedTuple):
    written: str
    """With special tokens by name."""
    reasoning: str
    text: str
    calls: list
    unenforced: list


class ScriptedModel:
    def __init__(self, template, ends=(), special=(), added=()):
        tokenizer = copy.deepcopy(small_tokenizer())
        tokenizer.add_tokens([*ends, *special], special_tokens=True)
        tokenizer.add_tokens(list(added))
        end_tokens = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(ends))]
        self.vocabulary = Vocabulary(tokenizer, len(tokenizer), end_tokens)
        self.prompts = PromptBuilder(tokenizer, self.vocabulary, LocalOptions(chat_template=template))
        self.matchers = MatcherCache(self.vocabulary)
        names = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        self.names = [
            piece or name.encode() for piece, name in zip(self.vocabulary.token_bytes, names, strict=True)
        ]
        self.ids = {name: token for token, name in enumerate(self.names)}

    def prompt(self, messages=QUESTION, constraint=None, **params):
        return self._text(self._plan(messages, constraint, params).prompt)

    def says(self, script, messages=QUESTION, constraint=None, otherwise="\"']}", **params):
        """It takes the script's longest allowed token. Off the script, it wants an end, or `otherwise`."""
        wanted = script.encode(errors="surrogateescape")

        def choose(said, allowed):
            rest = wanted[len(said) :] if wanted.startswith(said) else b""
            pieces = (self.ids.get(rest[:length]) for length in range(min(len(rest), 40), 0, -1))
            ends = (self.ids.get(text.encode()) for text in otherwise)
            options = [*pieces, *self.vocabulary.end_tokens, *ends, *np.flatnonzero(allowed)[::-1].tolist()]
            return next(token for token in options if token is not None and allowed[token])

        return self._generate(choose, messages, constraint, params)

    def babbles(self, seed, constraint=None, **params):
        """Any allowed token, with a liking for those of markup so that the reply ends."""
        rng = random.Random(seed)
        weights = np.array([1 + 30 * bool(re.search(rb"""[][<>{}(),"'\n/|]""", name)) for name in self.names])

        def choose(said, allowed):
            return rng.choices(range(len(weights)), weights * allowed)[0]

        return self._generate(choose, QUESTION, constraint, params)

    def _text(self, tokens):
        return b"".join(self.names[token] for token in tokens).decode(errors="replace")

    def _plan(self, messages, constraint, params):
        request = Request("chat", messages, constraint=constraint, params=params)
        prompt, layout = self.prompts.build(request, ToolOptions.from_params(params), 100_000)
        source = Source(messages[-1]["content"], None)
        return AnswerPlan(request, source, layout, self.prompts.markers, prompt, 2_000, True)

    def _generate(self, choose, messages, form, params):
        plan, markers, tools = (
            self._plan(messages, form, params),
            self.prompts.markers,
            ToolOptions.from_params(params),
        )
        make, unenforced = compile_reply(plan, form, tools, self.matchers, self.vocabulary, markers)
        constraint, reader = make(), Detokenizer(plan.layout, markers.symbols)
        said, deltas = b"", []
        while len(deltas) < plan.max_tokens:
            try:
                step = constraint.next_step()
                if step is None:
                    break
                if not isinstance(step, ForcedTokens):
                    token = choose(
                        said, np.ones(len(self.names), bool) if step.allowed is None else step.allowed
                    )
                    step = (
                        step.instead_of_eos if token in self.vocabulary.end_tokens else ForcedTokens([token])
                    )
            except StepDeferred as deferred:
                deferred.compute()
                continue
            if step is None:
                break
            for token in step.tokens:
                constraint.accept_token(token)
                said += self.names[token]
                deltas.append(reader.feed(token, self.vocabulary.token_bytes[token]))
        else:
            return None
        deltas.append(reader.flush())
        calls = {}
        for number, name, arguments in (call for delta in deltas for call in delta.calls):
            name, earlier = calls.get(number, (name, ""))
            calls[number] = name, earlier + arguments
        return Reply(
            said.decode(errors="replace"),
            "".join(delta.reasoning for delta in deltas),
            "".join(delta.content for delta in deltas),
            [(name, json.loads(arguments)) for name, arguments in calls.values()],
            unenforced,
        )


FAMILIES = {path.stem: path.read_text() for path in sorted((ROOT / "tests/data/templates").glob("*.jinja"))}
# Python calls whose strings the template does not escape.
RAW_QUOTES = FAMILIES["python"].replace("'%r' | format(v)", """"'" + v + "'" if v is string else v""")
END_TOKENS = ["<|im_end|>", "<|return|>", "<|call|>"]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def markers_of(*templates):
    found = re.findall(
        r"""｜ML｜|<\|[\w"]+\|?>|<\w+\|>|</?(?:[\w:]*think|tool_call|arg_\w+)>""", "".join(templates)
    )
    return sorted(set(found) - set(END_TOKENS))


@functools.cache
def scripted(family, markers="special"):
    """`markers` are "special" tokens, "added" ones that are text, or "plain" text."""
    tokens = {} if markers == "plain" else {markers: markers_of(FAMILIES[family])}
    return ScriptedModel(FAMILIES[family], END_TOKENS, **tokens)


def written(family, turn, thinking=False):
    """What the template itself has for a turn of the model, beyond the prompt."""

    def render(turns, **options):
        thought = dict.fromkeys(("reasoning_content", "thinking"), turn.get("reasoning"))
        turns = [one | thought for one in normalise_messages(turns)]
        return small_tokenizer().apply_chat_template(
            turns, chat_template=FAMILIES[family], tokenize=False, **options
        )

    turn = copy.deepcopy(turn)
    for number, call in enumerate(turn.get("tool_calls", ())):
        call["id"] = f"functions.{call['function']['name']}:{number}"
    prompt = render(QUESTION, add_generation_prompt=True, enable_thinking=thinking)
    whole = render([*QUESTION, turn])
    assert whole.startswith(prompt)
    return re.split("|".join(map(re.escape, END_TOKENS)), whole.removeprefix(prompt))[0]
