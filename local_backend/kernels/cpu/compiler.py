"""Compile kernels for this processor with the LLVM that llvmlite bundles, and keep the machine code."""

import functools
import importlib
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

from local_backend import disk_cache
from local_backend.kernels.cpu.language import Module, Processor
from local_backend.loading import mapped_files, memory

Build = Callable[..., None]
"""Takes a `Module` and the constants that it is specialised for, and writes its functions."""

_X86_NEEDS = {"+avx2", "+fma", "+f16c"}
_ENGINES: list[Any] = []  # each owns the memory of its machine code


def _llvm() -> Any:
    """A large library, which a GPU does not need and a system may refuse to load."""
    return importlib.import_module("llvmlite.binding")


def version() -> str:
    return str(importlib.import_module("llvmlite").__version__)


@functools.cache
def host() -> Processor:
    binding = _llvm()
    triple = binding.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return Processor(triple, "generic", "+neon")  # the kernels use no later extension
    features = binding.get_host_cpu_features().flatten() if triple.startswith("x86_64") else ""
    if not set(features.split(",")) >= _X86_NEEDS:
        raise NotImplementedError(f"this processor ({platform.machine()}) has neither AVX2 nor 64-bit NEON")
    return Processor(triple, binding.get_host_cpu_name(), features)


def _machine(target: Processor) -> Any:
    binding = _llvm()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # Intel's tuning would split 512-bit vectors in two.
    features = f"{target.features},-prefer-256-bit" if target.is_x86 else target.features
    processor = binding.Target.from_triple(target.triple)
    return processor.create_target_machine(target.cpu, features, opt=2, jit=True)


def machine_code(target: Processor, build: Build, *constants: Any) -> bytes:
    """An object file."""
    build(module := Module(target), *constants)
    binding, machine = _llvm(), _machine(target)
    parsed = binding.parse_assembly(str(module.ir), binding.create_context())
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    tuning = binding.create_pipeline_tuning_options(2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False  # done by hand
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


@functools.cache
def load(target: Processor, build: Build, *constants: Any) -> Callable[[str], int]:
    """Gives the address of each of the module's functions. They stay loaded for good."""
    source = disk_cache.source_digest(Path(__file__).parent)
    key = source, version(), target, build.__module__, build.__name__, constants
    if (code := disk_cache.read("kernels", key)) is None:
        code = machine_code(target, build, *constants)
        disk_cache.write("kernels", key, code)
    binding = _llvm()
    empty = binding.parse_assembly("", binding.create_context())
    engine = binding.create_mcjit_compiler(empty, _machine(target))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _ENGINES.append(engine)
    # Or up to 100 MB of LLVM would stay resident beside the weights.
    mapped_files.release_library("libllvmlite")
    memory.trim_heap()
    return functools.cache(engine.get_function_address)
