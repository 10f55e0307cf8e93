"""Pack the wheels that a host without a network may lack, and import from them there.

The requirements are those of hfclient[local] in pyproject.toml. The host has torch and transformers.
"""

import importlib
import importlib.metadata
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections import defaultdict
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
# Never packed or replaced: they suit the host's driver, or each other.
_HOSTS_OWN = {"torch", "triton", "numpy", "transformers", "huggingface-hub", "safetensors", "packaging"}


def requirements() -> list[Requirement]:
    project = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]
    needs = map(Requirement, project["dependencies"] + project["optional-dependencies"]["local"])
    return [need for need in needs if need.name != "llvmlite"]  # it is large, and only for the CPU


def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_met(need: Requirement) -> bool:
    version = installed_version(need.name)
    return version is not None and need.specifier.contains(version, prereleases=True)


def _packable(needs: list[Requirement], extras: set[str], environment: dict[str, str]) -> list[Requirement]:
    def applies(need: Requirement) -> bool:
        return not need.marker or any(
            need.marker.evaluate(environment | {"extra": one}) for one in {"", *extras}
        )

    for need in needs:
        need.name = canonicalize_name(need.name)
    return [need for need in needs if need.name not in _HOSTS_OWN and applies(need)]


def _needs_of(wheel: Path) -> list[Requirement]:
    [distribution] = importlib.metadata.distributions(path=[str(wheel)])
    return [Requirement(line) for line in distribution.requires or ()]


def _target(python: str | None, tag: str | None) -> tuple[list[str], dict[str, str]]:
    """pip's options for the host, and the values of its environment markers."""
    python = python or platform.python_version()
    if not (version := re.fullmatch(r"(3\.\d+)(\.\d+)?", python)):
        sys.exit(f"--python-version takes a version such as 3.12, not {python!r}.")
    options = [f"--python-version={python}"]
    environment = {"python_version": version[1], "python_full_version": version[1] + (version[2] or ".0")}
    if tag:
        if not (parts := re.fullmatch(r"manylinux_2_(\d\d)_(\w+)", tag)):
            sys.exit(f"--platform takes a tag such as manylinux_2_35_x86_64, not {tag!r}.")
        # pip takes a tag literally, though wheels for any older glibc run too.
        older = [f"manylinux_2_{minor}" for minor in range(int(parts[1]), 4, -1)]
        options += [f"--platform={name}_{parts[2]}" for name in (*older, "manylinux2014")]
        environment |= {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
        environment["platform_machine"] = parts[2]
    return options, environment


def pack(folder: Path, python: str | None, tag: str | None) -> list[Path]:
    """Needs are followed here, because pip would fetch torch, and would read markers as for this machine."""
    options, environment = _target(python, tag)
    allowed, packed = defaultdict[str, SpecifierSet](SpecifierSet), dict[str, Path]()
    pending, followed = set(_packable(requirements(), set(), environment)), set[Requirement]()
    with tempfile.TemporaryDirectory() as downloads:
        while pending:
            for need in pending:
                allowed[need.name] &= need.specifier
            wanted = [
                f"{name}{versions}"
                for name, versions in allowed.items()
                if name not in packed or parse_wheel_filename(packed[name].name)[1] not in versions
            ]
            if wanted:
                packed |= _download([*options, *wanted], Path(tempfile.mkdtemp(dir=downloads)))
            followed |= pending
            found = (_packable(_needs_of(packed[need.name]), need.extras, environment) for need in followed)
            pending = set().union(*found) - followed
        folder.mkdir(parents=True, exist_ok=True)
        return sorted(Path(shutil.copy(wheel, folder)) for wheel in packed.values())


def _download(arguments: list[str], folder: Path) -> dict[str, Path]:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    if subprocess.run([*command, "--dest", folder, *arguments]).returncode:
        sys.exit("pip could not fetch the wheels. Check the network, --python-version and --platform.")
    return {parse_wheel_filename(wheel.name)[0]: wheel for wheel in folder.iterdir()}


def unpack(folder: Path, site: Path) -> list[str]:
    """Put in `site`, and first on the path, the wheels of what is missing or too old. Returns their names."""
    tags, usable = set(sys_tags()), defaultdict[str, dict](dict)
    for wheel in folder.glob("*.whl"):
        name, version, _, its_tags = parse_wheel_filename(wheel.name)
        if its_tags & tags:
            usable[name][version] = wheel
    allowed, chosen = defaultdict[str, SpecifierSet](SpecifierSet), dict[str, Path]()
    pending, followed = _packable(requirements(), set(), {}), set[Requirement]()
    while pending:
        need = pending.pop()
        allowed[need.name] &= need.specifier
        if need in followed or (need.name not in chosen and is_met(need)):
            continue
        if (version := max(allowed[need.name].filter(usable[need.name]), default=None)) is None:
            sys.exit(
                f"{folder} has no wheel of {need.name}{allowed[need.name]} for this host. Pack one with "
                f"--python-version {platform.python_version()} --platform {_own_platform()}."
            )
        chosen[need.name] = usable[need.name][version]
        followed.add(need)
        pending += _packable(_needs_of(chosen[need.name]), need.extras, {})
    for wheel in chosen.values():
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    sys.path.insert(0, str(site))  # worker processes are given this path too
    importlib.invalidate_caches()
    return sorted(wheel.name for wheel in chosen.values())


def _own_platform() -> str:
    return f"manylinux_{platform.libc_ver()[1].replace('.', '_')}_{platform.machine()}"
