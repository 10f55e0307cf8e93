"""Compiling for other processors, and the cache of machine code."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from local_backend import disk_cache
from local_backend.kernels.cpu import attention, compiler, pool, products
from local_backend.kernels.cpu.language import Processor
from local_backend.kernels.cpu.matrix import Linear, Matrix


@pytest.mark.parametrize(
    "module",
    [(pool.build,), (products.build, "bfloat16"), (products.build, "int8"), (attention.build, 64, 64)],
)
@pytest.mark.parametrize(
    ("target", "elf_machine"),
    [
        (Processor("aarch64-unknown-linux-gnu", "generic", "+neon"), 183),
        (Processor("x86_64-unknown-linux-gnu", "icelake-server", "+avx512bw"), 62),
    ],
)
def test_the_kernels_compile_for_other_processors(target, elf_machine, module):
    code = compiler.machine_code(target, *module)
    assert (code[:4], code[18]) == (b"\x7fELF", elf_machine)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs a kernel as a new process would, and gives how many modules had to be compiled."""
    host, compiled, machine_code = compiler.host(), [], compiler.machine_code
    linear, loaded = Linear(host, [Matrix.of(torch.ones(64, 32))], [None]), {}
    monkeypatch.setenv("HFCLIENT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "load", compiler.load.__wrapped__)

    def compile_once(*given):
        compiled.append(given)
        return loaded.get(given) or loaded.setdefault(given, machine_code(*given))

    def start():
        compiled.clear()
        assert (linear(pool.ThreadPool(2), torch.ones(1, 32)) == 32).all()
        return len(compiled)

    monkeypatch.setattr(compiler, "machine_code", compile_once)
    return start


def test_code_is_compiled_once_for_each_version_and_processor(start, monkeypatch):
    assert [start(), start()] == [1, 0]
    host = compiler.host()
    for owner, name, value in [
        (compiler, "version", lambda: "9.9"),
        (disk_cache, "source_digest", lambda package: "edited"),
        (compiler, "host", lambda: host._replace(features=f"{host.features},{host.features}")),
    ]:
        monkeypatch.setattr(owner, name, value)
        assert [start(), start()] == [1, 0]


@pytest.mark.filterwarnings("error")
def test_a_damaged_cache_only_costs_time(start, tmp_path):
    start()
    [entry] = (tmp_path / "cache/kernels").iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-1], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:], bytes(len(whole))):
        entry.write_bytes(damaged)
        assert [start(), start()] == [1, 0]
    entry.unlink()
    entry.mkdir()
    assert [start(), start()] == [1, 1]
    assert list(entry.parent.iterdir()) == [entry]


@pytest.mark.filterwarnings("error")
def test_a_cache_that_cannot_be_written_only_costs_time(start, tmp_path):
    (tmp_path / "cache").write_text("a file, which stops even root")
    assert [start(), start()] == [1, 1]


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="files have no owner here")
def test_another_users_code_is_not_run(start, tmp_path, monkeypatch):
    start()
    if os.geteuid() == 0:
        os.chown(*(tmp_path / "cache/kernels").iterdir(), 1234, 1234)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert start() == 1


def test_the_engine_imports_without_llvmlite():
    """A GPU's host need not have it."""
    program = "import sys; sys.modules['llvmlite'] = None; import local_backend.engine.loaded_model"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_cache_is_never_in_the_working_directory(monkeypatch):
    monkeypatch.setenv("HFCLIENT_CACHE", "~/c")
    assert disk_cache.folder() == Path.home() / "c"
    monkeypatch.delenv("HFCLIENT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert disk_cache.folder() == Path.home() / ".cache/hfclient"
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # as for a user without a home
    assert disk_cache.folder().parent == Path(os.devnull)
