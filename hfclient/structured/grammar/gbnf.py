"""Check a GBNF grammar, because llama.cpp answers with free text when one fails to parse."""

import re

from hfclient.errors import UsageError

ESCAPE = r"""\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[trn"\\\[\]])"""
_TOKEN = re.compile(
    rf"""(?P<blank>[ \t\r\n]+|\#[^\n]*) | (?P<rule>[\w-]+[ \t]*::=) | (?P<name>[\w-]+)
    | (?P<atom>"(?:{ESCAPE}|[^"\\])*" | \[(?:{ESCAPE}|[^\]\\])*\] | !?<[^>\s]+> | \.)
    | (?P<count>[*+?] | \{{\s*\d+\s*(?:,\s*\d*\s*)?\}}) | (?P<open>\() | (?P<close>\)) | (?P<bar>\|)
    | (?P<invalid>.)""",
    re.VERBOSE | re.ASCII,
)


def normalise(source: str) -> str:
    """The grammar with a rule to a line and hyphens in its names, which is all that llama.cpp reads."""
    separators = {"rule": "\n", "count": ""}
    return "".join(separators.get(kind, " ") + text for kind, text in tokenize(source)).lstrip()


def tokenize(source: str) -> list[tuple[str, str]]:
    """The kind and the text of each token. Raises `UsageError` unless the grammar is well formed."""
    tokens: list[tuple[str, str]] = []
    names = set(re.findall(r"[\w-]+", source))
    hyphen = "-" if len({name.replace("_", "-") for name in names}) == len(names) else "-u-"
    depth = 0
    for token in _TOKEN.finditer(source):
        if (kind := str(token.lastgroup)) == "blank":
            continue
        depth += {"open": 1, "close": -1}.get(kind, 0)
        if (
            kind == "invalid"
            or depth < 0
            or (depth if kind == "rule" else not tokens)
            or (kind == "count" and tokens[-1][0] in ("rule", "open", "bar"))
        ):
            at = token.start()
            raise _invalid(f"on line {source.count(chr(10), 0, at) + 1}, at {source[at : at + 20]!r}")
        tokens.append((kind, token[0].replace("_", hyphen) if kind in ("rule", "name") else token[0]))
    if depth:
        raise _invalid("a parenthesis is never closed")
    defined = {text.removesuffix("::=").strip() for kind, text in tokens if kind == "rule"}
    if missing := {"root", *(text for kind, text in tokens if kind == "name")} - defined:
        raise _invalid(f"it does not define {', '.join(sorted(missing))}")
    return tokens


def _invalid(reason: str) -> UsageError:
    return UsageError(
        f"The grammar is not valid GBNF: {reason}.", hint="A Lark grammar needs a `start:` rule."
    )
