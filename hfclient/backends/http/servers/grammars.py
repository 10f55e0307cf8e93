"""What of a `Grammar` request cannot go to a server as it is."""

import dataclasses
import logging

from hfclient.errors import Unsupported
from hfclient.structured.grammar.gbnf.analysis import check_grammar
from hfclient.types.constraints import Grammar
from hfclient.types.request import Request


def check_gbnf(source: str, dialect: str) -> None:
    """llama.cpp answers with free text under a grammar that it cannot build, and vLLM changes its engine."""
    outline = check_grammar(source)
    for token in outline.tokens:
        if dialect != "llamacpp":
            raise Unsupported(
                f"This {dialect} server's GBNF cannot refer to a token, such as {token[:100]}.",
                code="unsupported_grammar",
                hint="Write its text in quotes, or use llama.cpp or the local backend.",
            )
        if token.startswith("<[") and not token[2:-2].isdecimal():
            raise Unsupported(
                f"llama.cpp takes one id to a token, and not {token[:100]}.",
                code="unsupported_grammar",
                hint="Write them as alternatives: <[7]> | <[8]>.",
            )
    if dialect == "llamacpp" and (name := outline.left_recursive_rule):
        raise Unsupported(
            f"llama.cpp takes no left recursion, and the rule {name} can begin with itself.",
            code="unsupported_grammar",
            hint='Write `sum ::= sum "+" term | term` as `sum ::= term ("+" term)*`.',
        )


def without_unsafe_stops(request: Request) -> Request:
    """Drop the stop strings if we could not tell whether one had cut the answer short of its grammar."""
    grammar = request.constraint
    if "stop" not in request.params or not isinstance(grammar, Grammar):
        return request
    if not (grammar.is_lark or check_grammar(grammar.source).tokens):
        return request
    logging.getLogger("hfclient").warning(
        "stop is not applied: a server's answer cannot be checked against a grammar that is Lark or names "
        "tokens, so a stop string could cut it unnoticed. Make the grammar end where the answer should."
    )
    params = {name: value for name, value in request.params.items() if name != "stop"}
    return dataclasses.replace(request, params=params)
