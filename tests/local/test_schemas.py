"""Real schemas through real token masks, by way of the benchmark."""

import gzip
import json
import re
import runpy
import sys

import pytest

from tests.support.parts import ROOT

SAMPLE = ROOT.parent / "shared/workloads/maskbench-sample.jsonl.gz"


@pytest.fixture
def run_benchmark(monkeypatch, capsys):
    """The benchmark's last two lines."""

    def run(path):
        monkeypatch.setattr(sys, "argv", ["schemas.py", str(path)])
        monkeypatch.syspath_prepend(ROOT / "benchmarks")
        runpy.run_path(str(ROOT / "benchmarks/schemas.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()[-2:]

    return run


def test_the_benchmark_counts_each_kind_of_failure(tmp_path, run_benchmark):
    cases = [
        ({"type": "array", "uniqueItems": True}, [(True, [1, 2]), (False, [1, 1]), (False, {})]),
        ({"type": "integer"}, [(False, 1)]),
        ({"type": "integer"}, [(True, "1")]),
        ({"$ref": "#/nowhere"}, []),
    ]
    rows = [{"schema": s, "tests": [{"valid": ok, "data": data} for ok, data in tests]} for s, tests in cases]
    (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert run_benchmark(tmp_path / "cases.jsonl")[-1] == "1/4 schemas pass, 1 invalid accepted"


@pytest.mark.skipif(not SAMPLE.exists(), reason="MaskBench is outside data, and is not in this repository")
def test_a_part_of_maskbench(tmp_path, run_benchmark):
    (tmp_path / "part.jsonl").write_bytes(
        b"".join(gzip.decompress(SAMPLE.read_bytes()).splitlines(True)[::5])
    )
    unlisted, score = run_benchmark(tmp_path / "part.jsonl")
    passed, total, accepted = map(int, re.findall(r"\d+", score))
    assert passed >= 0.97 * total > 0
    assert accepted == 0
    assert unlisted.startswith("0 ")
