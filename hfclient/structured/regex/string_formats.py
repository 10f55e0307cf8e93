"""The string formats of JSON Schema, as patterns."""

import re
from collections.abc import Container, Mapping
from typing import Any

_HEX = "[0-9A-Fa-f]"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_ZONE = f"([Zz]|[+-]{_MINUTE})"
_LOCAL_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?"
_ANY_TIME = rf"{_MINUTE}:([0-5][0-9]|60)(\.[0-9]+)?{_ZONE}"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_POINTER = "(/([^/~]|~[01])*)*"


def _hextets(low: int, high: int) -> str:
    if not high:
        return ""
    some = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(0, low - 1)},{high - 1}}}"
    return some if low else f"({some})?"


_IPV6_FORMS = [
    _hextets(8, 8),
    f"{_hextets(6, 6)}:{_IPV4}",
    *(f"{_hextets(n, n)}::{_hextets(0, 7 - n)}" for n in range(8)),
    *(f"{_hextets(n, n)}::({_HEX}{{1,4}}:){{0,{5 - n}}}{_IPV4}" for n in range(6)),
]
_IPV6 = f"({'|'.join(_IPV6_FORMS)})"


def _duration(count: str, seconds: str) -> str:
    """Each order of units is written out, because grammars have no look-ahead."""
    time = f"T({count}H({count}M)?({seconds}S)?|{count}M({seconds}S)?|{seconds}S)"
    return f"P({count}W|({count}Y({count}M)?({count}D)?|{count}M({count}D)?|{count}D)({time})?|{time})"


def _uri(letters: str, *, relative: bool) -> str:
    """RFC 3986 or, with further `letters`, RFC 3987."""

    def char(more: str) -> str:
        return f"([A-Za-z0-9._~!$&'()*+,;={letters}{more}-]|%{_HEX}{_HEX})"

    authority = rf"//({char(':')}*@)?(\[{_IPV6}\]|{char('')}*)(:[0-9]*)?(/{char(':@/')}*)?"
    path = f"{char(':@')}{char(':@/')}*"
    whole = f"[A-Za-z][A-Za-z0-9+.-]*:({authority}|/?({path})?)"
    partial = f"|{authority}|/({path})?|({char('@')}+(/{char(':@/')}*)?)?" if relative else ""
    return rf"({whole}{partial})(\?{char(':@/?')}*)?(#{char(':@/?')}*)?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_UCSCHAR = "\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U000efffd"
_VARIABLE = rf"([A-Za-z0-9_.]|%{_HEX}{_HEX})+(:[1-9][0-9]{{0,3}}|\*)?"
_EXPANSION = rf"\{{[+#./;?&=,!@|]?{_VARIABLE}(,{_VARIABLE})*\}}"
_SHARED = {
    "date": _DATE,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(_HEX, _HEX),
    "uri": _uri("", relative=False),
    "uri-reference": _uri("", relative=True),
    "iri": _uri(_UCSCHAR, relative=False),
    "iri-reference": _uri(_UCSCHAR, relative=True),
    "uri-template": rf"([^\x00-\x20\"'%<>\\^`{{|}}]|%{_HEX}{_HEX}|{_EXPANSION})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
}
_DOT_ATOM = rf"{_ATOM}(\.{_ATOM})*"

# Pydantic follows the WHATWG URL standard, where a host that ends in a number must be an IP address.
_NAME = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
_PORT = "([1-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2})"
_AUTHORITY = rf"(({_NAME}\.)*[A-Za-z]({_NAME}|(-{_NAME})?)|{_IPV4}|\[{_IPV6}\])(:{_PORT})?"
_PATH_CHAR = "[A-Za-z0-9._~!$&'()*+,;=:@/-]"
_PATH = rf"([/?#]({_PATH_CHAR}|[?#]|%{_HEX}{_HEX})*)?"
_SCHEME = "([a-eg-z]|f[a-hj-z])[a-z0-9+]*"  # not file, which takes no port

FORMAT_COMMENT = "form: "
"""Begins a `$comment` that names the pattern to generate, while `format` keeps a name that servers know."""

ACCEPTED = _SHARED | {
    "time": _ANY_TIME,
    "date-time": f"{_DATE}[Tt]{_ANY_TIME}",
    "duration": _duration("[0-9]+", r"[0-9]+(\.[0-9]+)?"),
    "hostname": rf"(?=.{{1,253}}$){_HOSTNAME}\.?",
    "email": rf'({_DOT_ATOM}|"([ !#-\[\]-~]|\\[ -~])*")@({_HOSTNAME}|\[({_IPV4}|IPv6:{_IPV6})\])',
}
"""What validation accepts."""

_NARROWED = {
    **{f"uuid{version}": _uuid(version, "[89ABab]") for version in "1345678"},
    "time": _LOCAL_TIME + _ZONE,
    "date-time": f"{_DATE}[Tt]{_LOCAL_TIME}{_ZONE}",
    "duration": _duration("[0-9]{1,5}", r"[0-9]{1,5}(\.[0-9]{1,6})?"),
    "email": f"{_DOT_ATOM}@{_HOSTNAME}",
    "time-local": _LOCAL_TIME,
    "date-time-local": f"{_DATE}[Tt]{_LOCAL_TIME}",
    "time-any": f"{_LOCAL_TIME}{_ZONE}?",
    "date-time-any": f"{_DATE}[Tt]{_LOCAL_TIME}{_ZONE}?",
    "http-url": f"https?://{_AUTHORITY}{_PATH}",
    "url": f"{_SCHEME}://{_AUTHORITY}{_PATH}|file:///{_PATH_CHAR}*|(mailto|urn|tel|data):{_PATH_CHAR}+",
}
GENERATED = {name: f"^({pattern})$" for name, pattern in (_SHARED | _NARROWED).items()}
"""What grammars admit: only what Python's types hold, so no leap seconds or durations past a `timedelta`."""
GENERATED["hostname"] = f"^(?!.{{254}}){_HOSTNAME}$"

_CLOCK = "[0-2][0-9]:[0-5][0-9]:[0-5][0-9]([.][0-9]+)?"
_BRIEF_LOCAL = {"time": f"^{_CLOCK}$", "date-time": f"^[0-9]{{4}}-[01][0-9]-[0-3][0-9]T{_CLOCK}$"}


def format_keywords(name: str) -> dict[str, str]:
    """The keywords that ask for one of `GENERATED`."""
    standard = "uri" if name in ("url", "http-url") else name.removesuffix("-any")
    return {"format": standard} | ({} if standard == name else {"$comment": FORMAT_COMMENT + name})


def brief_format(name: str, known: Container[str]) -> tuple[dict[str, Any], bool]:
    """Keywords for one of `GENERATED` that are short enough for a prompt, and whether they are exact.

    `known` are the formats that the engine has. Their rules are looser than ours, and they demand a zone.
    """
    standard = "uuid" if name.startswith("uuid") else format_keywords(name)["format"].removesuffix("-local")
    if name.endswith("-local"):
        return {"pattern": _BRIEF_LOCAL[standard]}, False
    if name.endswith("-any"):
        spellings = [{"format": standard}, {"pattern": _BRIEF_LOCAL[standard]}]
        return {"anyOf": [{"type": "string", **one} for one in spellings]}, False
    return {"format": standard} if standard in known else {}, name == "uuid"


def generated_format(node: Mapping[str, object]) -> str | None:
    """Which of `GENERATED` a schema asks for."""
    comment = str(node.get("$comment"))
    name = comment.removeprefix(FORMAT_COMMENT) if comment.startswith(FORMAT_COMMENT) else node.get("format")
    return name if "format" in node and isinstance(name, str) and name in GENERATED else None


def conforms(name: str, value: object) -> bool:
    """Whether a value has this format. These patterns need no time limit."""
    return not isinstance(value, str) or re.fullmatch(ACCEPTED[name], value) is not None
