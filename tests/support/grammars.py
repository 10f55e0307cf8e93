"""GBNF grammars, and references for their languages that share no code with the product.

A random grammar is made as a tree of tuples and then spelled as GBNF, so the reference never parses anything.
"""

import itertools
import json
import random
import re
from collections.abc import Callable
from typing import NamedTuple

LONGEST = 4
_AWKWARD = '"\\[]-^ \n\t#/.<|*0fé\xe8\xffя👍'
_SHORT_ESCAPES = {"\n": r"\n", "\t": r"\t", '"': r"\"", "\\": r"\\", "[": r"\[", "]": r"\]"}
_NAMES = ["start", "a-b", "A-B", "x1", "7", "Token", "true"]
_COUNTS = [
    (0, None),
    (0, None),
    (1, None),
    (1, None),
    (0, 1),
    (0, 1),
    (2, 2),
    (0, 2),
    (1, 3),
    (2, None),
    (0, 0),
]


class RandomGrammar:
    """`source` is the GBNF. `language` holds its texts over `alphabet`, up to `LONGEST` characters."""

    def __init__(self, seed, *, left_recursion=True):
        self._random = draw = random.Random(seed)
        self.alphabet = ["a", "b", draw.choice(_AWKWARD)] if seed % 4 else draw.sample(_AWKWARD, 3)
        self._names = ["root", *draw.sample(_NAMES, draw.randint(0, 3))]
        self._left_recursion = left_recursion
        self._rules = {name: self._alternatives(2) for name in self._names}
        ends = ["\n", "\r\n", "\n\n", ' # a "comment" [ ::=\n']
        order = draw.sample(self._names, len(self._names))
        self.source = "".join(
            f"{name} ::= {self._spell(self._rules[name])}{draw.choice(ends)}" for name in order
        )
        self.language = self._least_fixed_point()

    def texts(self):
        for length in range(LONGEST + 1):
            yield from map("".join, itertools.product(self.alphabet, repeat=length))

    def _alternatives(self, depth):
        draw = self._random
        return "or", [self._sequence(depth) for _ in range(draw.choice([1, 2, 2, 3]))]

    def _sequence(self, depth):
        parts = [self._part(depth) for _ in range(self._random.choice([0, 1, 1, 1, 2, 2, 2, 3]))]
        if not self._left_recursion and any(part[0] not in ("text", "class") for part in parts[:1]):
            parts.insert(0, ("text", self._random.choice(self.alphabet)))
        return "then", parts

    def _part(self, depth):
        draw = self._random
        kind = draw.choice(
            ["text", "text", "class", "rule", "rule"] + ["count", "count", "group"] * bool(depth)
        )
        if kind == "text":
            return kind, "".join(draw.choices(self.alphabet, k=draw.choice([1, 1, 2])))
        if kind == "class":
            ranges = [
                sorted(draw.choices(self.alphabet, k=draw.randint(1, 2))) for _ in range(draw.randint(0, 2))
            ]
            return kind, ranges, not ranges or draw.random() < 0.3
        if kind == "rule":
            return kind, draw.choice(self._names)
        if kind == "count":
            return kind, self._part(depth - 1), *draw.choice(_COUNTS)
        return kind, self._alternatives(depth - 1)

    def _spell(self, node):
        match node:
            case "text", text:
                return '"' + "".join(self._character(one, '"\\') for one in text) + '"'
            case "class", [], _:
                return "."
            case "class", ranges, negated:
                listed = ["-".join(self._character(one, "]\\-^") for one in ends) for ends in ranges]
                return ("[^" if negated else "[") + "".join(listed) + "]"
            case "rule", name:
                return name
            case "count", part, low, high:
                spellings = [f"{{{low},{'' if high is None else high}}}"]
                spellings += {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((low, high), "")
                spellings += [f"{{ {low} }}"] if low == high else []
                return self._spell(part) + self._random.choice(spellings)
            case "group", inside:
                return f"({self._spell(inside)})"
            case "then", parts:
                return " ".join(map(self._spell, parts))
            case "or", parts:
                return " | ".join(map(self._spell, parts))

    def _character(self, character, special):
        code = ord(character)
        spellings = [f"\\U{code:08X}"]
        spellings += [f"\\u{code:04x}"] if code < 0x10000 else []
        spellings += [f"\\x{code:02X}"] if code < 0x100 else []
        spellings += [_SHORT_ESCAPES[character]] * 3 if character in _SHORT_ESCAPES else []
        spellings += [] if character in special else [character] * 4
        return self._random.choice(spellings)

    def _least_fixed_point(self):
        known = {name: set() for name in self._rules}
        while (grown := {name: self._texts(body, known) for name, body in self._rules.items()}) != known:
            known = grown
        return known["root"]

    def _texts(self, node, known):
        match node:
            case "text", text:
                return {text}
            case "class", ranges, negated:
                return {
                    c for c in self.alphabet if any(ends[0] <= c <= ends[-1] for ends in ranges) != negated
                }
            case "rule", name:
                return known[name]
            case "count", part, low, high:
                once, texts, repeated = self._texts(part, known), set(), {""}
                for times in range(1 + (low + LONGEST if high is None else high)):
                    texts |= repeated if times >= low else set()
                    repeated = _joined(repeated, once)
                return texts
            case "group", inside:
                return self._texts(inside, known)
            case "then", parts:
                texts = {""}
                for part in parts:
                    texts = _joined(texts, self._texts(part, known))
                return texts
            case "or", parts:
                return set().union(*(self._texts(part, known) for part in parts))


def _joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds if len(first) + len(second) <= LONGEST}


def random_grammars(seeds, **options):
    """Those that have a text short enough to try."""
    return [grammar for seed in seeds if (grammar := RandomGrammar(seed, **options)).language]


class Example(NamedTuple):
    source: str
    is_valid: Callable[[str], object]
    valid: list[str]
    invalid: list[str]


def _regular(source, pattern, valid, invalid):
    return Example(source, re.compile(pattern, re.DOTALL).fullmatch, valid, invalid)


def _is_json_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def _is_equation(text):
    operand = "(?:[a-z][a-z0-9_]*|[0-9]+|@) ?"
    terms = f"{operand}(?:[-+*/] ?{operand})*"
    while (smaller := re.sub(rf"\({terms}\)", "@", text)) != text:
        text = smaller
    return re.fullmatch(f"{terms}= ?{operand}\n", text)


_MOVE = "(?:(?:[KQRBN][a-h]?[1-8]?x?|[a-h]x)?[a-h][1-8]|O-O(?:-O)?)[+#]?"
_NAME, _VALUE = "[a-z_][a-z0-9_]*", "(?:[a-z_][a-z0-9_]*|[0-9]+)"

# The kinds of language that llama.cpp's documentation has examples of, and then its escapes and its lack of a
# lexer.
EXAMPLES = {
    "json": Example(
        r"""
        root ::= map
        map ::= "{" gap (entry ("," gap entry)*)? "}"
        entry ::= quoted gap ":" gap item
        item ::= (map | list | quoted | numeral | "true" | "false" | "null") gap
        list ::= "[" gap (item ("," gap item)*)? "]"
        quoted ::= "\"" ([^\x00-\x1F"\\] | "\\" (["/\\bfnrt] | "u" [0-9A-Fa-f]{4}))* "\""
        numeral ::= "-"? ("0" | [1-9] [0-9]{0,11}) ("." [0-9]+)? ([Ee] [+-]? [0-9]{1,2})?
        gap ::= | " " | "\n" " "{0,8}
        """,
        _is_json_object,
        ["{}", '{"a": [1, -0.5e3, {"é\\n\\u00e9": null}],\n  "b" : "x y"}'],
        ["[]", '{"a": 01}', '{"a": "\n"}', '{"a": 1,}', '{"a": [1}'],
    ),
    "arithmetic": Example(
        r"""
        root ::= terms "=" " "? operand "\n"
        terms ::= operand ([-+*/] " "? operand)*
        operand ::= ([a-z] [a-z0-9_]* | [0-9]+ | "(" terms ")") " "?
        """,
        _is_equation,
        ["1+1=2\n", "(x_1 - 20) * (y/(3)) = z\n"],
        ["1+=2\n", "(1=2\n", "1=2", "2x=4\n"],
    ),
    "chess": _regular(
        r"""
        root ::= "1. " pair ("\n" [2-9] ". " pair){1,2}
        pair ::= ply " " ply
        ply ::= (([KQRBN] [a-h]? [1-8]? "x"? | [a-h] "x")? square | "O-O" "-O"?) [+#]?
        square ::= [a-h] [1-8]
        """,
        rf"1\. {_MOVE} {_MOVE}(?:\n[2-9]\. {_MOVE} {_MOVE}){{1,2}}",
        ["1. e4 d5\n2. exd5 Qxd5\n3. Nbc3 O-O-O+", "1. Na3 Na6a5\n2. R1a2 O-O#"],
        ["1. e4 d5", "1. e9 d5\n2. e4 e5", "1. Na Nb\n2. e4 e5"],
    ),
    "list": _regular(
        r"""
        root ::= bullet{1,3}
        bullet ::= "* " [^\n\r\x85\u2028]{1,30} "\n"  # no kind of line break
        """,
        "(?:\\* [^\n\r\x85\u2028]{1,30}\n){1,3}",
        ["* tea\n", "* * é\n* 高\n"],
        ["", "* \n", "* a\u2028b\n", "* a\n" * 4],
    ),
    "japanese": _regular(
        r"""
        root ::= run (" " run)? "。"
        run ::= (kana | kanji){1,6}
        kana ::= [ぁ-ゖ\u30A1-\u30FC]
        kanji ::= [一-鿋]
        """,
        "[ぁ-ゖァ-ー一-鿋]{1,6}(?: [ぁ-ゖァ-ー一-鿋]{1,6})?。",
        ["猫です。", "東京 タワー。"],
        ["cat。", "猫", "猫 。"],
    ),
    "c": _regular(
        r"""
        root ::= kind " " name "(){" step{0,2} "return " value ";}"
        step ::= (kind " ")? name "=" value ";"
        kind ::= "int" | "char"
        value ::= name | [0-9]+
        name ::= [a-z_] [a-z0-9_]*
        """,
        rf"(?:int|char) {_NAME}\(\)\{{(?:(?:int |char )?{_NAME}={_VALUE};){{0,2}}return {_VALUE};\}}",
        ["int main(){return 0;}", "char f(){integer=1;int returns=x;return returns;}"],
        ["int 1(){return 0;}", "int f(){x=1;}"],
    ),
    "escapes": _regular(
        r'root ::= "d\u00e9cade" "\xe9a" [\u0430-\u044f]{1,3} "\U0001F44D" [\[\]\x2d] "\t\\\"" . "!"',
        'décadeéa[а-я]{1,3}👍[-\\[\\]]\t\\\\".!',
        ['décadeéaда👍]\t\\"\n!', 'décadeéaя👍-\t\\"高!'],
        ['d\ue9cadeéaда👍]\t\\"a!', 'décadeéaё👍]\t\\"a!', 'décadeéaда👍]\t\\"!'],
    ),
    "no-lexer": _regular(
        """
        root ::= thing "t " start "s"
        thing ::= "car" | "carton"
        start ::= [a-z]{1,5}
        """,
        "(?:cart|cartont) [a-z]{1,5}s",
        ["cart cats", "cartont ss", "cart basss"],
        ["carton cats", "cart s", "cart cat"],
    ),
}
