"""The values of `format`, as patterns."""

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


def _groups(low: int, high: int) -> str:
    some = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(0, low - 1)},{high - 1}}}"
    return "" if not high else some if low else f"({some})?"


_IPV6 = "({})".format(
    "|".join(
        [
            _groups(8, 8),
            f"{_groups(6, 6)}:{_IPV4}",
            *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8)),
            *(f"{_groups(n, n)}::({_HEX}{{1,4}}:){{0,{5 - n}}}{_IPV4}" for n in range(6)),
        ]
    )
)


def _duration(count: str, seconds: str) -> str:
    """`(?=.)` would be shorter, and no grammar has it."""
    time = f"T({count}H({count}M)?({seconds}S)?|{count}M({seconds}S)?|{seconds}S)"
    return f"P({count}W|({count}Y({count}M)?({count}D)?|{count}M({count}D)?|{count}D)({time})?|{time})"


def _address(letters: str, *, relative: bool) -> str:
    """RFC 3986 or, with further `letters`, RFC 3987."""

    def one(more: str) -> str:
        return f"([A-Za-z0-9._~!$&'()*+,;={letters}{more}-]|%{_HEX}{_HEX})"

    authority = rf"//({one(':')}*@)?(\[{_IPV6}\]|{one('')}*)(:[0-9]*)?(/{one(':@/')}*)?"
    path = f"{one(':@')}{one(':@/')}*"
    whole = f"[A-Za-z][A-Za-z0-9+.-]*:({authority}|/?({path})?)"
    partial = f"|{authority}|/({path})?|({one('@')}+(/{one(':@/')}*)?)?" if relative else ""
    return rf"({whole}{partial})(\?{one(':@/?')}*)?(#{one(':@/?')}*)?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_FOREIGN = "\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U000efffd"
_VARIABLE = rf"([A-Za-z0-9_.]|%{_HEX}{_HEX})+(:[1-9][0-9]{{0,3}}|\*)?"
_EXPANSION = rf"\{{[+#./;?&=,!@|]?{_VARIABLE}(,{_VARIABLE})*\}}"
_SHARED = {
    "date": _DATE,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(_HEX, _HEX),
    "uri": _address("", relative=False),
    "uri-reference": _address("", relative=True),
    "iri": _address(_FOREIGN, relative=False),
    "iri-reference": _address(_FOREIGN, relative=True),
    "uri-template": rf"([^\x00-\x20\"'%<>\\^`{{|}}]|%{_HEX}{_HEX}|{_EXPANSION})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
}
_MAILBOX = rf"{_ATOM}(\.{_ATOM})*"

# Pydantic follows the rules of browsers, by which a host that ends in a number must be an address.
_NAME = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
_PORT = "([1-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2})"
_SITE = rf"(({_NAME}\.)*[A-Za-z]({_NAME}|(-{_NAME})?)|{_IPV4}|\[{_IPV6}\])(:{_PORT})?"
_STEP = "[A-Za-z0-9._~!$&'()*+,;=:@/-]"
_PAGE = rf"([/?#]({_STEP}|[?#]|%{_HEX}{_HEX})*)?"
_SCHEME = "([a-eg-z]|f[a-hj-z])[a-z0-9+]*"  # not file, which takes no port

FORM = "form: "
"""Begins a `$comment` that names the form to generate, while `format` keeps a name that servers know."""


def _whole(pattern: str) -> str:
    return f"^({pattern})$"


ACCEPTED = _SHARED | {
    "time": _ANY_TIME,
    "date-time": f"{_DATE}[Tt]{_ANY_TIME}",
    "duration": _duration("[0-9]+", r"[0-9]+(\.[0-9]+)?"),
    "hostname": rf"(?=.{{1,253}}$){_HOSTNAME}\.?",
    "email": rf'({_MAILBOX}|"([ !#-\[\]-~]|\\[ -~])*")@({_HOSTNAME}|\[({_IPV4}|IPv6:{_IPV6})\])',
}
"""What validation takes, in full."""

GENERATED = {
    name: _whole(pattern)
    for name, pattern in (
        _SHARED
        | {f"uuid{version}": _uuid(version, "[89ABab]") for version in "1345678"}
        | {
            "time": _LOCAL_TIME + _ZONE,
            "date-time": f"{_DATE}[Tt]{_LOCAL_TIME}{_ZONE}",
            "duration": _duration("[0-9]{1,5}", r"[0-9]{1,5}(\.[0-9]{1,6})?"),
            "email": f"{_MAILBOX}@{_HOSTNAME}",
            "time-local": _LOCAL_TIME,
            "date-time-local": f"{_DATE}[Tt]{_LOCAL_TIME}",
            "time-any": f"{_LOCAL_TIME}{_ZONE}?",
            "date-time-any": f"{_DATE}[Tt]{_LOCAL_TIME}{_ZONE}?",
            "http-url": f"https?://{_SITE}{_PAGE}",
            "url": f"{_SCHEME}://{_SITE}{_PAGE}|file:///{_STEP}*|(mailto|urn|tel|data):{_STEP}+",
        }
    ).items()
} | {"hostname": f"^(?!.{{254}}){_HOSTNAME}$"}
"""Narrower where Python's own types are: no leap seconds, and no durations past a `timedelta`."""
