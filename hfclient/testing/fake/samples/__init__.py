"""Make up a text that fits a constraint, with no model and no grammar engine."""

import json
import re
from collections import deque

from hfclient.errors import UsageError
from hfclient.structured.grammar.gbnf import ESCAPE, tokenize
from hfclient.structured.regex.examples import examples
from hfclient.structured.regex.matching import matches_in_time
from hfclient.types.constraints import Choice, Compiled, Grammar, JsonSchema

FAMILIAR_STRINGS = [
    *("text", "2024-01-15", "2024-01-15T12:30:00Z", "2024-01-15T12:30:00", "12:30:00Z", "12:30:00", "P1D"),
    *("https://example.com/", "user@example.com", "192.0.2.1", "2001:db8::1"),
    "123e4567-e89b-42d3-a456-426614174000",
]


def sample(constraint: Compiled) -> str:
    """The same constraint always gives the same text."""
    if isinstance(constraint, Choice):
        return constraint.options[0]
    if isinstance(constraint, JsonSchema):
        from hfclient.testing.fake.samples.json_values import sample_json  # jsonschema is slow to load

        text = sample_json(json.dumps(constraint.schema))
    elif isinstance(constraint, Grammar):
        text = None if constraint.is_lark else _shortest_sentence(constraint.source)
    else:
        pattern = constraint.pattern
        text = next((one for one in examples(pattern) if matches_in_time(pattern, one, whole=True)), None)
    if text is None:
        raise UsageError(
            f"FakeEndpoint could not make up a reply that fits this {type(constraint).__name__}.",
            hint="Give it one with script().",
        )
    return text


def _shortest_sentence(gbnf: str) -> str | None:
    rules: dict[str, list[str]] = {}
    for kind, token in tokenize(gbnf):
        if kind == "rule":
            rules[token.removesuffix("::=").strip()] = body = []
        else:
            body.append(token)
    # A rule has a text once all the rules in one of its alternatives have, so recursion is never followed.
    best: dict[str, str] = {}
    improved = True
    while improved:
        improved = False
        for name, body in reversed(rules.items()):
            text = _shortest_alternative(deque(body), best)
            if text is not None and (name not in best or len(text) < len(best[name])):
                best[name], improved = text, True
    return best.get("root")


def _shortest_alternative(tokens: deque[str], best: dict[str, str]) -> str | None:
    """Consumes `tokens` up to the parenthesis that closes the group."""
    alternatives: list[list[str | None]] = [[]]
    while tokens and (token := tokens.popleft()) != ")":
        parts = alternatives[-1]
        match token[0]:
            case "|":
                alternatives.append([])
            case "*" | "+" | "?" | "{":
                times = int(re.findall("[0-9]+", token)[0]) if token[0] == "{" else int(token == "+")
                parts[-1] = (parts[-1] and parts[-1] * times) if times else ""
            case "(":
                parts.append(_shortest_alternative(tokens, best))
            case '"':  # each of GBNF's escapes is also a pattern for its character
                parts.append(re.sub(ESCAPE, lambda escape: next(examples(escape[0]), ""), token[1:-1]))
            case "[" | ".":
                parts.append(next(examples(token), None))
            case _:
                parts.append(best.get(token))
    texts = ["".join(filter(None, parts)) for parts in alternatives if None not in parts]
    return min(texts, key=len, default=None)
