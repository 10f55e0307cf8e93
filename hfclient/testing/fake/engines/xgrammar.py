"""xgrammar 0.2, and the feature gates that vLLM and SGLang put before it."""

import re
from typing import Any

from hfclient.errors import UsageError, summary
from hfclient.structured.grammar.gbnf.syntax import read_rules
from hfclient.structured.schema.traversal import Schema, walk
from hfclient.testing.fake import engines
from hfclient.testing.fake.engines import BOUNDS, LENGTHS, GrammarRefused, drop
from hfclient.types.constraints import Compiled, Grammar, JsonSchema, Regex

_FORMATS = (
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
)
_ARRAY_CONDITIONS = {"uniqueItems", "contains", "minContains", "maxContains"}
_SGLANG_REFUSES = _ARRAY_CONDITIONS | {"multipleOf", "not", "if", "then", "else"}
_SGLANG_REFUSES |= {"dependentRequired", "dependentSchemas"}

_REGEX_TOKEN = re.compile(
    r"""(?P<Backreference>\\[1-9k]) | (?P<boundary>\\[bB]) | (?P<category>\\[pP])
    | (?P<escape>\\u\{\w+\}|\\.) | (?P<empty>\[\]) | (?P<set>\[(?:\\.|[^\]\\])*\])
    | (?P<Lookahead>\(\?[=!]) | (?P<Lookbehind>\(\?<[=!]) | (?P<open>\((?:\?:|\?<\w+>|(?!\?)))
    | (?P<modifier>\(\?P<\w+>|\(\?i\)|\(\?) | (?P<close>\)) | (?P<anchor>[$^])
    | (?P<count>(?:[*+?]|\{[0-9]+(?:,[0-9]*)?\})\??) | (?P<brace>\{) | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_REGEX_ERRORS = {
    **{kind: f"{kind} is not supported yet." for kind in ("Backreference", "Lookahead", "Lookbehind")},
    "boundary": "Word boundary is not supported yet.",
    "category": "Unicode character class escape sequence is not supported yet.",
    "modifier": "Group modifier flag is not supported yet.",
    "empty": "Empty character class is not allowed in regex.",
    "brace": "Invalid repetition count.",
    "second count": "Two consecutive repetition modifiers are not allowed.",
}


def enforced(constraint: Compiled) -> Compiled:
    if isinstance(constraint, Regex):
        return Regex(_read_regex(constraint.pattern) or "(?:)")
    if isinstance(constraint, JsonSchema):
        return JsonSchema(enforced_schema(constraint.schema), constraint.name)
    if isinstance(constraint, Grammar) and not constraint.is_lark:
        try:
            read_rules(constraint.source)
        except UsageError as error:
            raise GrammarRefused(f"EBNF parser error: {summary(error)}") from None
    return constraint


def enforced_schema(schema: Schema) -> Schema:
    schema, wanted = engines.editable_copy(schema), engines.example_strings(schema)
    patterned = []
    for _, node in walk(schema):
        engines.drop_ignored(node)
        if "allOf" in node:  # one branch takes the place of its siblings, and several admit anything
            branches = node["allOf"]
            drop(node, *(node.keys() - {"$defs", "definitions"}))
            node |= {"allOf": branches} if len(branches) == 1 else {}
        _check_node(node)
        if node.get("format") in _FORMATS:
            drop(node, "pattern", *LENGTHS)
        elif "pattern" in node:
            drop(node, "format", *LENGTHS)
            patterned.append(node)
        elif node.keys() & LENGTHS and isinstance(node.get("examples"), list):
            # Under a length no escape can be written, so a string ends where it would need one.
            node["examples"] = [
                re.split(r'["\\\n\r]', one)[0] for one in node["examples"] if type(one) is str
            ]
    for node in patterned:
        engines.replace_pattern(node, _read_regex(node["pattern"], lenient=node["pattern"].isascii()), wanted)
    return schema


def _check_node(node: Schema) -> None:
    if node.get("enum") == []:
        raise GrammarRefused("enum array must not be empty")
    if any(one is False for one in node.get("properties", {}).values()):
        raise GrammarRefused("Schema 'false' cannot accept any value")
    for bound in (node[keyword] for keyword in BOUNDS if keyword in node and "integer" in _types(node)):
        if bound != int(bound):
            raise GrammarRefused("Integer constraint must be a whole number")
        if not -(2**63) <= bound <= 2**63:
            raise GrammarRefused("Integer exceeds maximum limit")


def _read_regex(pattern: str, *, lenient: bool = False) -> str:
    """What it takes `pattern` to mean, in Python's syntax.

    A schema's ASCII pattern has a more `lenient` parser, which skips a look-ahead.
    """
    parts: list[str] = []
    closers: list[str] = []
    previous = None
    for token in _REGEX_TOKEN.finditer(pattern):
        kind, text = token.lastgroup, token[0]
        if lenient and text == "(?i)":
            continue
        is_skipped = lenient and kind == "Lookahead"
        if is_skipped or (lenient and text.startswith("(?P<")):
            kind = "open"
        if error := _REGEX_ERRORS.get("second count" if kind == previous == "count" else str(kind)):
            raise GrammarRefused(f"Regex parsing error at position {token.start() + 1}: {error}")
        if kind == "open":
            closers.append("){0}" if is_skipped else ")")
            text = "(?:"
        elif kind == "close" and closers:
            text = closers.pop()
        elif kind == "escape":
            text = _read_escape(text)
        elif kind == "set":  # it knows no POSIX classes
            text = "[" + re.sub(r"\\u\{\w+\}|\\.|\[", lambda found: _read_escape(found[0]), text[1:])
        if kind != "anchor":
            parts.append(text)
        previous = kind
    return "".join(parts)


def _read_escape(escape: str) -> str:
    if escape.startswith("\\u{"):
        return re.escape(chr(int(escape[3:-1], 16)))
    character = escape[-1]
    if character in "dDwWsSabfnrtvxuU0":
        return escape
    return re.escape(character)  # so `\A` is a plain A


def _types(node: Schema) -> list[Any]:
    return node["type"] if isinstance(node.get("type"), list) else [node.get("type")]


def _has_lengths_and_more(node: Any) -> bool:
    return isinstance(node, dict) and bool(node.keys() & LENGTHS and node.keys() & {"pattern", "format"})


def passes_vllm_gate(value: Any) -> bool:
    """The gate looks at every object, be it a schema or data."""
    if isinstance(value, list):
        return all(passes_vllm_gate(item) for item in value if isinstance(item, dict))
    if not isinstance(value, dict):
        return True
    types, has = _types(value), value.keys()
    faults = [isinstance(value.get("allOf"), list) and len(value["allOf"]) > 1]
    if "integer" in types or "number" in types:
        faults.append("multipleOf" in has)
    if "array" in types:
        faults.append(bool(has & _ARRAY_CONDITIONS))
    if "string" in types:
        faults += [value.get("format", "date") not in _FORMATS, _has_lengths_and_more(value)]
    if "object" in types and "propertyNames" in has:
        faults += [_has_lengths_and_more(value["propertyNames"]), "patternProperties" in has]
        faults += ["properties" in has, value.get("unevaluatedProperties", True) is not True]
    if "object" in types and isinstance(value.get("patternProperties"), dict):
        faults += ["properties" in has, len(value["patternProperties"]) > 1]
    return not any(faults) and all(map(passes_vllm_gate, value.values()))


def check_sglang_gate(schema: Schema) -> None:
    for pointer, node in walk(schema):
        may_be_string = "type" not in node or "string" in _types(node)
        kinds: list[str] = [keyword for keyword in ("format", "pattern") if keyword in node]
        if node.keys() & LENGTHS:
            kinds.append("minLength/maxLength")
        if refused := node.keys() & _SGLANG_REFUSES:
            reason = f"keyword(s) {', '.join(sorted(refused))} would be ignored"
        elif may_be_string and node.get("format", "date") not in _FORMATS:
            reason = f"string format {node['format']!r} is not implemented"
        elif may_be_string and len(kinds) > 1:
            reason = f"constraints {', '.join(kinds)} cannot be enforced together"
        else:
            continue
        raise GrammarRefused(f"JSON Schema at {pointer} is not supported by xgrammar: {reason}")
