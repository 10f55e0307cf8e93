"""Write a GBNF grammar so that a server's engine reads the language that it has here."""

from collections.abc import Mapping

from hfclient.errors import Unsupported
from hfclient.structured.grammar.gbnf.analysis import parse
from hfclient.structured.grammar.gbnf.syntax import (
    Alternatives,
    Characters,
    Node,
    Reference,
    Repeat,
    Sequence,
    Text,
    Token,
    walk,
)
from hfclient.structured.regex.syntax import Ranges

_SHORT_COUNTS = {(0, None): "*", (1, None): "+", (0, 1): "?"}
_SHORT_ESCAPES = {"\t": r"\t", "\r": r"\r", "\n": r"\n", "\\": r"\\"}


def normalise(source: str) -> str:
    """The grammar for llama.cpp, which needs a rule to a line and no underscore in a name."""
    rules = parse(source)
    hyphen = "-"
    while len({name.replace("_", hyphen) for name in rules}) < len(rules):
        hyphen += "u-"
    writer = _Writer({name: name.replace("_", hyphen) for name in rules})
    return "\n".join(writer.rule(name, body) for name, body in rules.items())


def for_xgrammar(source: str) -> str:
    """The grammar in the EBNF of xgrammar, which vLLM and SGLang use."""
    rules = parse(source)
    if token := next((node for node in walk(*rules.values()) if isinstance(node, Token)), None):
        raise Unsupported(
            f"This server's grammars cannot refer to a token, such as {token.source}.",
            code="unsupported_grammar",
            hint='Write its text in quotes, or use llama.cpp or backend="local".',
        )
    names = {name: f"rule{number}" for number, name in enumerate(rules)} | {"root": "root"}
    writer = _Writer(names)
    return "\n".join(writer.rule(name, body) for name, body in rules.items())


class _Writer:
    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names

    def rule(self, name: str, body: Node) -> str:
        return f"{self._names[name]} ::= {self.write(body)}"

    def write(self, node: Node) -> str:
        match node:
            case Text(text):
                return '"' + "".join(self.escape(one, '"') for one in text) + '"'
            case Characters(listed, negated):
                return self.characters(listed, negated) if listed else "."
            case Token(source, negated):
                return f"!{source}" if negated else source
            case Reference(name):
                return self._names[name]
            case Alternatives(parts):
                return " | ".join(map(self.write, parts))
            case Sequence(parts):
                return " ".join(self.operand(part, Alternatives) for part in parts)
            case Repeat(part, low, high):
                count = f"{{{low}}}" if low == high else f"{{{low},{high or ''}}}"
                return self.operand(part, Alternatives, Sequence, Repeat) + _SHORT_COUNTS.get(
                    (low, high), count
                )

    def operand(self, node: Node, *grouped: type) -> str:
        return f"({self.write(node)})" if isinstance(node, grouped) else self.write(node)

    def characters(self, ranges: Ranges, negated: bool) -> str:
        listed = ["-".join(self.escape(chr(code), "[]^-") for code in dict.fromkeys(pair)) for pair in ranges]
        return f"[{'^' if negated else ''}{''.join(listed)}]"

    def escape(self, character: str, special: str) -> str:
        if character in _SHORT_ESCAPES:
            return _SHORT_ESCAPES[character]
        if character == special == '"':
            return r"\""
        if character.isprintable() and character not in special:
            return character
        code = ord(character)
        return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"
