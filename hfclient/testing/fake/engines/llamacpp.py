"""llama.cpp's grammar parser and its converter of schemas, which Ollama uses too."""

import re

from hfclient.structured.schema.traversal import Schema, walk
from hfclient.testing.fake import engines
from hfclient.testing.fake.engines import BOUNDS, LENGTHS, GrammarRefused, drop

_FORMATS = ("date", "time", "date-time", "uuid")
_IGNORED = ("multipleOf", "minProperties", "maxProperties", "propertyNames", "patternProperties")
_MAX_COUNT = 2000
_TERMINAL_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|<[^>]*>|(#.*)')


class GrammarBroken(GrammarRefused):
    """A schema converts to a grammar that does not parse."""


def enforced_schema(schema: Schema) -> Schema:
    schema, wanted = engines.editable_copy(schema), engines.example_strings(schema)
    patterned = []
    for _, node in walk(schema):
        engines.drop_ignored(node)
        drop(node, *_IGNORED)
        if any(isinstance(one, bool) for one in (node.get("items"), *node.get("properties", {}).values())):
            raise GrammarRefused("Unrecognized schema: true")
        if node.get("type") != "integer":
            drop(node, *BOUNDS)
        if "pattern" in node:
            _check_pattern(node["pattern"])
            drop(node, "format", *LENGTHS)
            patterned.append(node)
        elif node.get("format") in _FORMATS:
            drop(node, *LENGTHS)
        else:
            drop(node, "format")
        if any(node.get(keyword, 0) > _MAX_COUNT for keyword in (*LENGTHS, "minItems", "maxItems")):
            raise GrammarBroken("number of repetitions exceeds sane defaults")
    for node in patterned:
        engines.replace_pattern(node, node["pattern"], wanted)
    return schema


def _check_pattern(pattern: str) -> None:
    if not (pattern.startswith("^") and pattern.endswith("$")):
        raise GrammarRefused("Pattern must start with '^' and end with '$'")
    escapes = re.findall(r"\\(.)", pattern)
    if "p" in escapes:
        raise GrammarRefused("Invalid number in curly brackets")
    if set(escapes) & set("dDwWsSb"):
        raise GrammarBroken("unknown escape")


def parses(gbnf: str) -> bool:
    """A name has no underscore, and a rule breaks its line only in parentheses or after `|` or `::=`."""
    bare = _TERMINAL_OR_COMMENT.sub(lambda found: "" if found[1] else ".", gbnf)
    if "_" in bare:
        return False
    while (outer := re.sub(r"\([^()]*\)", ".", bare)) != bare:
        bare = outer
    return all("::=" in line for line in re.sub(r"(\||::=)\s+", r"\1", bare).splitlines() if line.strip())
