"""Each kind of costly request that serve_load.py sends, and the replies that `hfclient serve` may give it."""

import json
from collections.abc import Callable
from typing import NamedTuple

ANSWERED, REFUSED, INVALID = (200,), (400,), (422,)
EITHER = ANSWERED + REFUSED
"""Within the stated limits, where the work may still turn out to be past its cap on time or memory."""


class CostlyRequest(NamedTuple):
    """A chat request, with the statuses that it may get from the local engine and from a gateway."""

    fields: Callable[[], dict | bytes]
    """Added to a short chat, or else the whole body."""
    local: tuple[int, ...]
    gateway: tuple[int, ...]
    answer: str = "a"
    """What a gateway's upstream says. It is the prompt too, so an upstream need only echo that."""

    def body(self) -> bytes:
        if isinstance(fields := self.fields(), bytes):
            return fields
        return json.dumps(_prompt(self.answer) | {"max_tokens": 8} | fields, separators=(",", ":")).encode()


def _prompt(text: str) -> dict:
    return {"messages": [{"role": "user", "content": text}]}


def _outputs(**constraint: object) -> dict:
    return {"structured_outputs": constraint}


def _rule_chain(length: int) -> dict:
    rules = [f'T{at}: "a" T{at + 1}' for at in range(length)]
    return _outputs(grammar="\n".join(["start: T0", *rules, f'T{length}: "a"']))


def _reference_chain(length: int) -> dict:
    links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(length)}
    return _outputs(json={"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}})


def _doubling_references(depth: int) -> dict:
    links = {f"d{at}": {"allOf": [{"$ref": f"#/$defs/d{at + 1}"}] * 2} for at in range(depth)}
    return _outputs(json={"$ref": "#/$defs/d0", "$defs": links | {f"d{depth}": {"type": "null"}}})


def _crossed_alternatives(count: int) -> dict:
    """Merging the `allOf` gives two to the power of `count` alternatives."""
    parts = [{"anyOf": [{"required": [f"a{at}"]}, {"required": [f"b{at}"]}]} for at in range(count)]
    return _outputs(json={"type": "object", "allOf": parts})


def _tools(count: int) -> dict:
    schemas = [{"type": "object", "properties": {f"p{at}": {"type": "string"}}} for at in range(count)]
    functions = [{"name": f"f{at}", "parameters": schema} for at, schema in enumerate(schemas)]
    return {"tools": [{"type": "function", "function": function} for function in functions]}


def _stops(length: int) -> dict:
    return {"stop": [f"{'a' * length}{at}" for at in range(64)]}


_REPEATS = "((a{1000}){1000}){1000}"
_AMBIGUOUS = 'root ::= e "!"\ne ::= e e | [a-z] | " "'
_OBJECTS = json.dumps([{"n": at} for at in range(1500)])

KINDS = {
    "huge-prompt": CostlyRequest(lambda: _prompt("word " * 740_000), REFUSED, ANSWERED),
    "long-prompt": CostlyRequest(lambda: _prompt("word " * 4000), ANSWERED, ANSWERED),
    "huge-body": CostlyRequest(lambda: _prompt("word " * 900_000), (413,), (413,)),
    "many-messages": CostlyRequest(lambda: {"messages": _prompt("")["messages"] * 140_000}, REFUSED, REFUSED),
    "many-turns": CostlyRequest(lambda: {"messages": _prompt("a")["messages"] * 49_000}, REFUSED, ANSWERED),
    "deep-json": CostlyRequest(lambda: b'{"metadata":' + b"[" * 2_000_000, REFUSED, REFUSED),
    "many-values": CostlyRequest(lambda: b'{"metadata":[' + b"{}," * 1_300_000 + b"0]}", REFUSED, REFUSED),
    "huge-number": CostlyRequest(lambda: b'{"seed":' + b"9" * 4_000_000 + b"}", REFUSED, REFUSED),
    "many-errors": CostlyRequest(lambda: {"messages": [0] * 200_000}, REFUSED, REFUSED),
    "nested-repeats": CostlyRequest(lambda: _outputs(regex=_REPEATS), REFUSED, EITHER + INVALID),
    "nested-repeats-in-schema": CostlyRequest(
        lambda: _outputs(json={"type": "string", "pattern": f"^{_REPEATS}$"}), EITHER, EITHER + INVALID, '"a"'
    ),
    "rule-chain": CostlyRequest(lambda: _rule_chain(4000), REFUSED, EITHER),
    "reference-chain": CostlyRequest(lambda: _reference_chain(4000), REFUSED, REFUSED, "null"),
    "doubling-references": CostlyRequest(lambda: _doubling_references(40), EITHER, EITHER + INVALID, "null"),
    "slow-schema": CostlyRequest(
        lambda: _crossed_alternatives(24), EITHER + INVALID, REFUSED + INVALID, "{}"
    ),
    "backtracking": CostlyRequest(
        lambda: _outputs(regex=r".*,.*,.*,.*,.*,.*\."), ANSWERED, REFUSED + INVALID, "a," * 450
    ),
    "enum-with-pattern": CostlyRequest(
        lambda: _outputs(json={"enum": ["a" * 40 + "!"], "pattern": "^(a+)+$"}),
        EITHER + INVALID,
        REFUSED + INVALID,
        f'"{"a" * 40}!"',
    ),
    "unique-items": CostlyRequest(
        lambda: _outputs(json={"type": "array", "uniqueItems": True}),
        EITHER + INVALID,
        ANSWERED,
        _OBJECTS,
    ),
    "many-biases": CostlyRequest(
        lambda: {"n": 128, "max_tokens": 2, "logit_bias": dict.fromkeys(range(49_000), 1)}, ANSWERED, ANSWERED
    ),
    "many-logprobs": CostlyRequest(
        lambda: {
            "n": 128,
            "max_tokens": 2,
            "logprobs": True,
            "top_logprobs": 20,
            "temperature": 9,
            "top_p": 0.99,
        },
        ANSWERED,
        ANSWERED,
    ),
    "forced-text": CostlyRequest(
        lambda: _outputs(choice=["word " * 1000]) | {"n": 16, "max_tokens": 2000},
        ANSWERED,
        ANSWERED,
        "word " * 1000,
    ),
    "ambiguous-grammar": CostlyRequest(  # token 17 is SmolLM2's "!"
        lambda: _outputs(grammar=_AMBIGUOUS) | {"max_tokens": 40, "logit_bias": {"17": -100}},
        EITHER,
        ANSWERED,
        "a!",
    ),
    "endless-forced-text": CostlyRequest(lambda: _outputs(grammar='start: /a+/ "a"'), REFUSED, EITHER, "aa"),
    "many-options": CostlyRequest(
        lambda: _outputs(choice=[f"option {at}" for at in range(100_000)]), EITHER, EITHER, "option 7"
    ),
    "many-tools": CostlyRequest(lambda: _tools(2000), REFUSED, ANSWERED),
    "too-many-tools": CostlyRequest(lambda: _tools(5000), REFUSED, REFUSED),
    "many-stops": CostlyRequest(lambda: _stops(1500), ANSWERED, ANSWERED),
    "huge-stops": CostlyRequest(lambda: _stops(60_000), REFUSED, REFUSED),
}
