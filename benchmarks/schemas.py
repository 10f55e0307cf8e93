"""How many real schemas the local engine gets right: python benchmarks/schemas.py FILE

FILE is MaskBench's JSON Lines, plain or gzipped: {"name", "schema", "tests": [{"valid", "data"}]}. A schema
passes when it compiles, each valid instance gets through the token masks and then validation, and each
invalid one is stopped by one of the two. Objects are not closed, as they are by default, because the valid
instances use keys that their schemas merely allow.
"""

import argparse
import contextlib
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llguidance
import transformers
from maskbench import cases

from hfclient import HFClientError
from hfclient.structured.formats import ConstraintViolation, Format, resolve_format
from local_backend.constraints import native, sources
from local_backend.constraints.grammar import MatcherCache
from local_backend.tokenizer.vocabulary import Vocabulary

LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Scorer:
    """Times and scores the token masks of one schema compiler."""

    def __init__(self, name: str, build: Callable[[dict[str, Any]], Any], end: int) -> None:
        self.name = name
        self.passed = self.leaky = 0
        self.compile_times: list[float] = []
        self.mask_times: list[float] = []
        self._build = build
        self._end = end

    def admits(self, schema: dict[str, Any], instances: list[list[int]]) -> list[bool]:
        started = time.perf_counter()
        matcher = self._build(schema)
        self.compile_times.append(time.perf_counter() - started)
        return [self._walk(matcher.deep_copy(), tokens) for tokens in instances]

    def score(self, admitted: list[bool], labels: list[bool]) -> None:
        if admitted == labels:
            self.passed += 1
        if any(taken and not valid for taken, valid in zip(admitted, labels, strict=True)):
            self.leaky += 1

    def _walk(self, matcher: Any, tokens: list[int]) -> bool:
        for token in tokens:
            started = time.perf_counter()
            mask = matcher.compute_bitmask()
            self.mask_times.append(time.perf_counter() - started)
            if not mask[token // 8] >> token % 8 & 1 or not matcher.consume_token(token):
                return False
        return bool(matcher.compute_bitmask()[self._end // 8] >> self._end % 8 & 1) and not matcher.is_error()

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.passed} pass on the masks alone, {self.leaky} admit an invalid instance\n"
            f"  compile {summarise(self.compile_times)}\n  mask    {summarise(self.mask_times)}"
        )


def summarise(seconds: list[float]) -> str:
    ordered = sorted(1000 * one for one in seconds) or [0.0]
    return (
        f"median {statistics.median(ordered):.3f} ms, mean {statistics.mean(ordered):.3f}, "
        f"99th percentile {ordered[int(0.99 * len(ordered))]:.2f}, longest {ordered[-1]:.0f}"
    )


def validates(form: Format, text: str) -> bool:
    try:
        form.parse(text)
    except ConstraintViolation:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", action="store_true", help="also run llguidance's own compiler")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), {tokenizer.eos_token_id})
    table = MatcherCache(vocabulary).tokenizer
    assert table is not None
    unenforced: list[str] = []

    def build(schema: dict[str, Any]) -> Any:
        lark, _, unenforced[:] = sources.from_schema(json.dumps(schema), "The schema", close_objects=False)
        if (matcher := native.new_matcher(table, lark)).is_error():
            raise native.compile_error(matcher.get_error(), "The schema")
        return matcher

    def build_with_llguidance(schema: dict[str, Any]) -> Any:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=LAYOUT)
        if (matcher := llguidance.LLMatcher(table, grammar, log_level=0)).is_error():
            raise ValueError(matcher.get_error())
        return matcher

    ours = Scorer("hfclient", build, tokenizer.eos_token_id)
    peer = Scorer("llguidance alone", build_with_llguidance, tokenizer.eos_token_id)
    total = passed = accepted = unlisted = exact = 0
    keywords: Counter[str] = Counter()
    for case in cases(arguments.file):
        total += 1
        name, tests = case.get("name", f"schema {total}"), case.get("tests") or []
        schema = {} if case["schema"] is True else case["schema"]
        labels = [bool(test["valid"]) for test in tests]
        texts = [json.dumps(test["data"], ensure_ascii=False) for test in tests]
        instances = [vocabulary.encode_exact(text.encode(errors="backslashreplace")) for text in texts]
        if arguments.peer:
            with contextlib.suppress(ValueError):
                peer.score(peer.admits(schema, instances), labels)
        try:
            form = resolve_format({"type": "json_schema", "json_schema": {"name": "case", "schema": schema}})
            assert form is not None
            admitted = ours.admits(schema, instances)
        except HFClientError as error:
            print(f"{name}: refused: {str(error)[:200]}")
            continue
        ours.score(admitted, labels)
        keywords.update(unenforced)
        if not unenforced:
            exact += 1
        outcomes = [taken and validates(form, text) for taken, text in zip(admitted, texts, strict=True)]
        if outcomes == labels:
            passed += 1
        for number, (taken, is_accepted, valid) in enumerate(zip(admitted, outcomes, labels, strict=True)):
            if is_accepted and not valid:
                accepted += 1
            if taken and not is_accepted and not unenforced:
                unlisted += 1
            if is_accepted != valid:
                fault = (
                    "is accepted"
                    if is_accepted
                    else f"is stopped by {'validation' if taken else 'the masks'}"
                )
                print(f"{name}: {'valid' if valid else 'invalid'} instance {number} {fault}")

    print("Objects are left open.", ours, sep="\n")
    if arguments.peer:
        print(peer)
    print(f"{exact} schemas are enforced in full. Unenforced in the others: {dict(keywords.most_common())}")
    print(f"{unlisted} instances pass the masks and fail validation with nothing listed as unenforced")
    print(f"{passed}/{total} schemas pass, {accepted} invalid accepted")


if __name__ == "__main__":
    main()
