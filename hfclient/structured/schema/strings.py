"""Fit a string to an engine that reads only one of a format, a pattern and lengths."""

import math
from collections.abc import Callable, Container

from hfclient.structured.regex.string_formats import GENERATED, brief_format, generated_format
from hfclient.structured.regex.syntax import UnsupportedPattern
from hfclient.structured.schema.traversal import Schema

PatternWriter = Callable[[str, int, float], tuple[Schema, list[str]]]
"""From a pattern and lengths, the keywords that the engine gets, and the keywords that they loosen."""


def fit_string(node: Schema, write: PatternWriter, formats: Container[str], *, brief: bool) -> list[str]:
    """Make one pattern of a node that has a format or a pattern, in place. Returns what that loosens.

    With `brief`, a format stays one, if it is among the engine's `formats`.
    """
    lengths: Schema = {key: node.pop(key) for key in ("minLength", "maxLength") if key in node}
    name, loosened = generated_format(node), []
    node.pop("format", None)
    if name and "pattern" in node:
        name, loosened = None, ["format"]
    if name and brief:
        keywords, exact = brief_format(name, formats)
        node |= keywords
        return [*lengths, *([] if exact else ["format"])]
    pattern = GENERATED[name] if name else node.pop("pattern")
    try:
        keywords, unmet = write(pattern, lengths.get("minLength", 0), lengths.get("maxLength", math.inf))
    except UnsupportedPattern:
        keywords, unmet = {}, [*lengths, "pattern"]
    node |= keywords
    return loosened + ["format" if name and keyword == "pattern" else keyword for keyword in unmet]
