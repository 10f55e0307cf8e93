"""How many real schemas vLLM can use: python benchmarks/server_schemas.py FILE

FILE is MaskBench's JSON Lines, as for schemas.py. Each schema goes through vLLM's own feature gate and
xgrammar's matcher twice: as hfclient sends it, and unchanged, as other clients do. Objects are not closed.
It needs the vLLM that scripts/test-servers installs.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import time
from collections import Counter
from pathlib import Path
from typing import Any

from maskbench import cases

from hfclient import HFClientError
from hfclient.backends.http.servers import vllm
from hfclient.backends.http.servers.base import DetectedServer
from hfclient.structured.formats import resolve_format
from hfclient.types.request import Request

HERE = Path(__file__).resolve().parent
OPEN = dataclasses.replace(
    vllm.DIALECT, schemas=dataclasses.replace(vllm.DIALECT.schemas, closes_objects=False)
)


def as_sent(schema: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    form = resolve_format({"type": "json_schema", "json_schema": {"name": "case", "schema": schema}})
    assert form is not None
    request = Request("chat", [{"role": "user", "content": ""}], constraint=form.constraint)
    prepared = DetectedServer(OPEN, "").encode(request)
    return prepared.body["response_format"]["json_schema"]["schema"], prepared.unenforced


class Matcher:
    """xgrammar in vLLM's interpreter. It is started again if a schema kills it."""

    def __init__(self, python: Path) -> None:
        self._command = [python, HERE / "xgrammar_matcher.py"]
        self._process: subprocess.Popen[str] | None = None

    def close(self) -> None:
        if self._process is not None:
            self._process.communicate()

    def judge(self, schema: dict[str, Any], texts: list[str]) -> dict[str, Any]:
        if self._process is None:
            env = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
            env |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
            pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
            self._process = subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, stderr=nowhere, text=True, env=env
            )
        print(json.dumps({"schema": schema, "texts": texts}), file=self._process.stdin, flush=True)
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return dict(json.loads(line))
        self._process = None
        return {"refused": "xgrammar crashed, or took over a minute"}


def score(outcome: dict[str, Any], labels: list[bool]) -> Counter[str]:
    if "refused" in outcome:
        return Counter()
    pairs = list(zip(outcome["admits"], labels, strict=True))
    return Counter(
        accepted=1,
        usable=all(admitted for admitted, valid in pairs if valid),
        stopped=sum(not admitted for admitted, valid in pairs if not valid),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--python", type=Path, default=HERE.parent / ".cache/real/vllm/bin/python")
    arguments = parser.parse_args()
    matcher = Matcher(arguments.python)
    ours, unchanged, ours_on_common, totals = Counter[str](), Counter[str](), Counter[str](), Counter[str]()
    slowest = 0.0
    for number, case in enumerate(cases(arguments.file), 1):
        name, tests = case.get("name", f"schema {number}"), case.get("tests") or []
        schema = {} if case["schema"] is True else case["schema"]
        labels = [bool(test["valid"]) for test in tests]
        texts = [json.dumps(test["data"], ensure_ascii=False) for test in tests]
        totals.update(schemas=1, invalid=labels.count(False))
        theirs = score(matcher.judge(schema, texts), labels)
        unchanged.update(theirs)
        try:
            started = time.perf_counter()
            sent, unenforced = as_sent(schema)
            slowest = max(slowest, time.perf_counter() - started)
            outcome = matcher.judge(sent, texts)
        except HFClientError as error:
            outcome, unenforced = {"refused": str(error)}, []
        ours.update(score(outcome, labels))
        if theirs:
            ours_on_common.update(score(outcome, labels))
        if "refused" in outcome:
            print(f"{name}: refused: {outcome['refused'][:200]}")
            continue
        totals.update(exact=not unenforced)
        for index, (admitted, valid) in enumerate(zip(outcome["admits"], labels, strict=True)):
            if valid and not admitted:
                print(f"{name}: valid instance {index} is stopped")
            elif admitted and not valid and not unenforced:
                print(f"{name}: invalid instance {index} is admitted, and nothing is listed")
                totals.update(unlisted=1)

    matcher.close()
    print(f"{totals['schemas']} schemas, with {totals['invalid']} invalid instances")
    for label, found in ("hfclient", ours), ("unchanged", unchanged):
        share = found["usable"] / totals["schemas"]
        print(
            f"{label}: {found['accepted']} accepted, {found['usable']} ({share:.1%}) admit all their "
            f"valid instances, {found['stopped']} invalid instances stopped"
        )
    print(f"On the schemas that are accepted unchanged, hfclient stops {ours_on_common['stopped']}")
    print(
        f"{totals['exact']} schemas are enforced in full. The slowest took {slowest:.2f} s to check and fit"
    )
    print(f"{totals['unlisted']} invalid instances are admitted with nothing listed as unenforced")


if __name__ == "__main__":
    main()
