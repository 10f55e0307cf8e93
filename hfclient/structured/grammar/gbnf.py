"""Check a GBNF grammar, because llama.cpp answers with free text when one fails to parse."""

import re

from hfclient.errors import UsageError

_ESCAPE = r"""\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[trn"\\\[\]])"""
_TOKEN = re.compile(
    rf"""(?P<blank>[ \t\r]+|\#[^\n]*) | (?P<newline>\n) | (?P<rule>[\w-]+[ \t]*::=) | (?P<name>[\w-]+)
    | (?P<atom>"(?:{_ESCAPE}|[^"\\])*" | \[(?:{_ESCAPE}|[^\]\\])*\] | !?<[^>\s]+> | \.)
    | (?P<count>[*+?] | \{{\s*\d+\s*(?:,\s*\d*\s*)?\}}) | (?P<open>\() | (?P<close>\)) | (?P<bar>\|)""",
    re.VERBOSE | re.ASCII,
)


def normalise(source: str) -> str:
    """The grammar with a rule to a line and hyphens in its names, which is all that llama.cpp reads."""
    parts: list[str] = []
    names = set(re.findall(r"[\w-]+", source))
    hyphen = "-" if len({name.replace("_", "-") for name in names}) == len(names) else "-u-"
    defined, used, depth, previous, at = set(), {"root"}, 0, None, 0
    while at < len(source):
        token = _TOKEN.match(source, at)
        kind = token.lastgroup if token else None
        if token and kind in ("blank", "newline"):
            at = token.end()
            continue
        depth += (kind == "open") - (kind == "close")
        if (
            token is None
            or depth < 0
            or (depth if kind == "rule" else not parts)
            or (kind == "count" and previous in ("rule", "open", "bar"))
        ):
            raise _invalid(f"on line {source.count(chr(10), 0, at) + 1}, at {source[at : at + 20]!r}")
        text = token[0].replace("_", hyphen) if kind in ("rule", "name") else token[0]
        if kind == "rule":
            defined.add(text.removesuffix("::=").strip())
        elif kind == "name":
            used.add(text)
        parts.append({"rule": "\n", "count": ""}.get(str(kind), " ") + text)
        previous, at = kind, token.end()
    if depth:
        raise _invalid("a parenthesis is never closed")
    if missing := used - defined:
        raise _invalid(f"it does not define {', '.join(sorted(missing))}")
    return "".join(parts).lstrip()


def _invalid(reason: str) -> UsageError:
    return UsageError(f"The grammar is not valid GBNF: {reason}. A Lark grammar needs a `start:` rule.")
