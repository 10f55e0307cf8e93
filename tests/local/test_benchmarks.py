"""The speed benchmarks take too long to run here, so only the names that they use are checked."""

import runpy
import sys

import pytest

from tests.support.parts import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks are for Linux")


def test_they_import_and_the_profiled_functions_exist(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for name in ("local_speed", "local_start", "int8_loss", "cpu_kernels"):
        runpy.run_path(str(ROOT / f"benchmarks/{name}.py"))
    parts = runpy.run_path(str(ROOT / "benchmarks/local_scaling.py"))["PARTS"]
    assert [name for owner, name in parts.values() if name not in vars(owner)] == []
