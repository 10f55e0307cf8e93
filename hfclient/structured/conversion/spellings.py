"""The spellings that a small English model writes on its own, as finite patterns for grammars.

They are in the common subset of Python's and Rust's syntax, and admit only days that exist.
"""

from hfclient.structured.regex.string_formats import ACCEPTED

_MONTHS = "Jan(uary)? Feb(ruary)? Mar(ch)? Apr(il)? May June? July? Aug(ust)? Sep(t|tember)? Oct(ober)?"
_NAMES = dict(enumerate([*_MONTHS.split(" "), "Nov(ember)?", "Dec(ember)?"], 1))
_WEEKDAY = "(Mon(day)?|Tue(sday)?|Wed(nesday)?|Thu(rsday)?|Fri(day)?|Sat(urday)?|Sun(day)?),? "


def _dates(templates: list[str], centuries: str, leap_centuries: str, *, named: bool) -> str:
    year = f"({centuries})[0-9]{{2}}"
    leap_year = f"(({centuries})(0[48]|[2468][048]|[13579][26])|({leap_centuries})00)"
    forms = []
    for days, months, years in (
        ("0?[1-9]|1[0-9]|2[0-8]", range(1, 13), year),
        ("29|30", (1, *range(3, 13)), year),
        ("31", (1, 3, 5, 7, 8, 10, 12), year),
        ("29", (2,), leap_year),
    ):
        month = "|".join(_NAMES[one] if named else f"0?{one}" if one < 10 else str(one) for one in months)
        forms += [template.format(d=f"({days})", m=f"({month})", y=years) for template in templates]
    return "|".join(forms)


_NAMED = _dates(
    [r"{m}\.? {d}(st|nd|rd|th)?,? {y}", r"{d}(st|nd|rd|th)?( of)? {m}\.?,? {y}", "{d}-{m}-{y}"],
    "1[0-9]|2[0-3]",
    "12|16|20",
    named=True,
)
_ORDERS = (("{d}", "{m}", "{y}"), ("{m}", "{d}", "{y}"), ("{y}", "{m}", "{d}"))
_NUMERIC = _dates(
    [separator.join(order) for separator in (r"\.", r"\/", "-") for order in _ORDERS],
    "1[5-9]|2[0-3]",
    "16|20",
    named=False,
)

DATE = f"(({_WEEKDAY})?({_NAMED}|{_NUMERIC}))"
TIME = (
    r"(([01]?[0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9])?"
    r"|(0?[1-9]|1[0-2])(:[0-5][0-9](:[0-5][0-9])?)? ?([AP]M|[ap]m|[ap]\.m\.))"
)
DATETIME = f"(({ACCEPTED['date']}T|({DATE}|{ACCEPTED['date']})( |, | at )){TIME})"
ZONE = "(Z|[+-](0[0-9]|1[0-2]):?(00|30|45)|[+]1[34]:?(00|45))"
"""May follow a time or a datetime. It has no space, or a model that began " EST" could not go on rightly."""
