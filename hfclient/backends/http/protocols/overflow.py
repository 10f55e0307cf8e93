"""Recognise a context overflow in each server's words, read its counts, and find a token limit that fits."""

import json
import re

from hfclient.errors import BadRequest, ContextOverflow
from hfclient.types.json import Json

_CONTEXT = r"(context[ _](length|window|size|limit)|model[ _]len(gth)?|sequence length)"
_SIGNS = (
    r"exceed_context_size|context[_ ]?(length|window|size)[_ ]?(has been |is )?exceed",
    r"max(imum)? (context|prompt|input) length|context length (is|of) only",
    rf"(exceed\w*|(longer|greater|larger) than) .{{0,40}}{_CONTEXT}",
    r"(exceeds?|longer than) the .{0,30}(context|maximum allowed length)",
    r"(prompt|input) (is |was )?too long|prompt exceeds max|too many (input )?tokens[:.]",
    r"(prompt|input) (token count|length|tokens)\b.{0,30} exceeds?\b|exceeded model token limit",
    r"`inputs` (tokens \+|must have less than)",  # TGI
    r"is too large to process",  # llama.cpp, of an embedding's text, with a 500
    r"the model takes at most \d",  # transformers serve
    r"supports at most \d+ completion tokens\.",  # SGLang. OpenAI goes on after a comma, and means the output
    r"reduce the length of the messages",  # Groq, Cerebras
    r"range of input length should be",  # Alibaba
)
# In these patterns, # stands for a number. The first that matches counts.
_CONTEXT_LENGTHS = (
    r"must be <= #\. Given",
    r"less than # tokens\. Given",
    r"context limit: \d+ \+ \d+ > #",
    r"max_model_len=(?:max_total_tokens=)?#",
    r"# maximum context length",
    r"(?:context (?:length|window|size|limit)|model length|token limit)(?: is| of|:)?(?: only)? \(?#",
    r"max(?:imum)? (?:allowed )?(?:input |prompt )?length(?: is| of|:)? \(?#",
    r"tokens > # maximum",
    r"current batch size: #",
    r"(?:takes|supports) at most #",
    r"(?:tokens allowed \(|limit (?:of|is) |input length should be \[1, )#",
)
# A lower bound is not a count: vLLM stops tokenising at the limit, and then says "at least".
_PROMPT_TOKENS = (
    r"Given: #",
    r"context limit: # \+",
    r"# (?:tokens )?(?:in|from) (?:the |your )?(?:input )?(?:messages|prompt)",
    r"(?:prompt|request) (?:has|contains) # (?:input )?tokens",
    r"(?:input|request) \(# tokens\)",
    r"(?:input|prompt) (?:\(length|length|token count)(?: of)? \(?#",
    r"(?:messages resulted in|too long:) #",
)
# Tools are counted apart from the messages here, so the prompt is the total less the answer.
_TOTAL_AND_ANSWER = re.compile(
    r"requested (?:about |a total of )?(\d{1,12}) tokens.{0,200}?\b(\d{1,12}) (?:tokens )?"
    r"(?:in|for) the (?:completion|output)"
)
_PROMPT_ALONE = re.compile(r"without any output|characters \(more than|(prompt|input) (is )?too long", re.I)
_LIMIT_REFUSED = re.compile(
    r"max_(new_|completion_)?tokens\b.{0,60}(too large|less than|<=|at most|exceed|greater than|range)", re.I
)
_SMALLER_LIMITS = (512, 256, 64, 16, 1)
_PROMPT_FIELDS = ("messages", "prompt", "inputs")
_SCHEMA_FIELDS = ("response_format", "structured_outputs", "json_schema", "format", "grammar", "parameters")
_MIN_BLAMED = 1000  # characters; anything smaller fills no context


def is_overflow(text: str) -> bool:
    return any(re.search(sign, text, re.IGNORECASE) for sign in _SIGNS)


def blame_definitions(body: Json) -> str | None:
    """The hint for a request that is too large, if its tools or its schema are most of it."""
    prompt, tools, schema = (
        sum(len(json.dumps(body[name], ensure_ascii=False)) for name in names if name in body)
        for names in (_PROMPT_FIELDS, ("tools",), _SCHEMA_FIELDS)
    )
    if max(tools, schema) <= max(prompt, _MIN_BLAMED):
        return None
    sizes = f"{max(tools, schema):,} characters, against {prompt:,} of prompt"
    if tools >= schema:
        return f"The tools take {sizes}. Offer fewer, or cut their enums and descriptions."
    return f"The schema or grammar takes {sizes}. Cut its enums, options and descriptions."


def read_counts(message: str) -> tuple[int | None, int | None]:
    """The prompt's tokens and the context length, each where the message states it."""
    prompt_tokens = _first_number(_PROMPT_TOKENS, message)
    if parts := _TOTAL_AND_ANSWER.search(message):
        prompt_tokens = int(parts[1]) - int(parts[2])
    return prompt_tokens, _first_number(_CONTEXT_LENGTHS, message)


def smaller_limit(limit: int, error: BadRequest) -> int | None:
    """The token limit to try after `limit` was refused, or `None` if a lower one cannot help."""
    if isinstance(error, ContextOverflow):
        if error.context_length and error.prompt_tokens:
            room = error.context_length - error.prompt_tokens
            if room < limit:
                return room if room > 0 else None
        elif _PROMPT_ALONE.search(error.message):
            return None
        elif error.context_length and 1 < error.context_length <= limit:
            return error.context_length - 1  # the server now either lowers it, or tells the prompt's length
    elif not _LIMIT_REFUSED.search(error.message):
        return None
    return next((smaller for smaller in _SMALLER_LIMITS if smaller < limit), None)


def _first_number(patterns: tuple[str, ...], message: str) -> int | None:
    number = r"(?<![\d,])(\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?![\dk]|,\d)"
    for pattern in patterns:
        if found := re.search(pattern.replace("#", number), message, re.IGNORECASE):
            return int(found[1].replace(",", ""))
    return None
