"""The shortest text that a GBNF grammar admits."""

import re
from collections import deque

from hfclient.structured.grammar.gbnf import normalise
from hfclient.testing.fake.samples.strings import spellings

_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[^}]*\}|!?<[^>\s]+>|[\w-]+|\S', re.DOTALL)
_RULE = re.compile(r"(?m)^([\w-]+)[ \t]*::=")
_ESCAPE = re.compile(r"\\(?:x(\w{2})|u(\w{4})|U(\w{8})|(.))", re.DOTALL)
_LETTERS = {"t": "\t", "r": "\r", "n": "\n"}


def shortest(source: str) -> str | None:
    _, *parts = _RULE.split(normalise(source))
    rules = {name: _TOKEN.findall(body) for name, body in zip(parts[::2], parts[1::2], strict=True)}
    # A rule has a text once all of one alternative's rules have, so recursion is never followed.
    best: dict[str, str] = {}
    improved = True
    while improved:
        improved = False
        for name, tokens in reversed(rules.items()):
            text = _alternatives(deque(tokens), best)
            if text is not None and (name not in best or len(text) < len(best[name])):
                best[name], improved = text, True
    return best.get("root")


def _alternatives(tokens: deque[str], best: dict[str, str]) -> str | None:
    options: list[list[str | None]] = [[]]
    while tokens and (token := tokens.popleft()) != ")":
        parts = options[-1]
        if token == "|":
            options.append([])
        elif token[0] in "*+?{":
            times = int(re.findall("[0-9]+", token)[0]) if token[0] == "{" else int(token == "+")
            parts[-1] = (parts[-1] and parts[-1] * times) if times else ""
        else:
            parts.append(_alternatives(tokens, best) if token == "(" else _atom(token, best))
    texts = ["".join(filter(None, parts)) for parts in options if None not in parts]
    return min(texts, key=len, default=None)


def _atom(token: str, best: dict[str, str]) -> str | None:
    if token[0] == '"':
        return _ESCAPE.sub(_unescape, token[1:-1])
    if token[0] in "[.":
        return next(spellings(token), None)
    return best.get(token)


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1] or escape[2] or escape[3]
    return chr(int(code, 16)) if code else _LETTERS.get(escape[4], escape[4])
