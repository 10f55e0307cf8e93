"""Runs under vLLM's interpreter: what do the servers' gates and xgrammar make of a constraint?

Each line of input is {"schema" or "regex", "texts"}. Each line of output is {"refused": the reason} or
{"admits": a boolean for each text}. With --sglang, SGLang's gate takes the place of vLLM's.
"""

import functools
import importlib.util
import json
import resource
import runpy
import signal
import sys
from pathlib import Path
from typing import Any

import xgrammar

MAX_MEMORY = 8 * 2**30  # a grammar can explode
MAX_SECONDS = 60


@functools.cache
def sglang_gate() -> Any:
    """Loaded from its file, since the package imports much that it does not need."""
    folder = Path(importlib.util.find_spec("sglang").origin).parent
    return runpy.run_path(folder / "srt/constrained/json_schema_validation.py")[
        "validate_xgrammar_json_schema"
    ]


def check_gate(case: dict[str, Any]) -> None:
    if "--sglang" in sys.argv:
        sglang_gate()(case.get("schema", {}))
    else:
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams
        from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar

        given = {"json": json.dumps(case["schema"])} if "schema" in case else {"regex": case["regex"]}
        validate_xgrammar_grammar(SamplingParams(structured_outputs=StructuredOutputsParams(**given)))


def judge(case: dict[str, Any], compiler: Any) -> dict[str, Any]:
    try:
        check_gate(case)
        if "schema" in case:
            grammar = compiler.compile_json_schema(json.dumps(case["schema"]))
        else:
            grammar = compiler.compile_regex(case["regex"])
    except Exception as error:
        return {"refused": str(error)[:300]}
    admits = []
    for text in case["texts"]:
        matcher = xgrammar.GrammarMatcher(grammar, terminate_without_stop_token=True)
        admits.append(
            matcher.accept_string(text.encode(errors="backslashreplace")) and matcher.is_terminated()
        )
    return {"admits": admits}


def main() -> None:
    check_gate({"regex": "a"})  # its imports reserve much address space
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1, cache_enabled=False)
    for line in sys.stdin:
        signal.alarm(MAX_SECONDS)  # ends the process, since native code cannot be interrupted
        print(json.dumps(judge(json.loads(line), compiler)), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    main()
