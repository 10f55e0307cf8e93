"""Packing wheels for another host with pip, and importing from them, on an index of made-up packages."""

import importlib.metadata
import sys
import zipfile

import pytest

from benchmarks.gpu import wheels


def make_wheel(folder, name, version, *needs, tag="py3-none-any"):
    folder.mkdir(exist_ok=True)
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {need}" for need in needs]
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        archive.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(metadata) + "\n")
        archive.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\n")


@pytest.fixture
def require(tmp_path, monkeypatch):
    def write(*needs):
        text = f'[project]\ndependencies = {list(needs)}\noptional-dependencies.local = ["torch>=99"]'
        wheels.PYPROJECT.write_text(text)

    monkeypatch.setattr(wheels, "PYPROJECT", tmp_path / "pyproject.toml")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return write


def test_needs_are_packed_as_the_host_reads_them(tmp_path, monkeypatch, require):
    index = tmp_path / "index"
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    needs = [
        "torch",
        "Made.Core<2",
        'made_new; python_version >= "3.40"',
        'made_old; python_version < "3.40"',
    ]
    make_wheel(index, "made_app", "1", *needs, 'made_cli; extra == "cli"', 'made_docs; extra == "docs"')
    for version in "12":
        make_wheel(index, "made_core", version, tag="cp340-cp340-manylinux_2_31_aarch64")
    make_wheel(index, "made_new", "1", "made_app")
    make_wheel(index, "made_cli", "1")
    require("made-app[cli]", "made-core")
    packed = wheels.pack(tmp_path / "packed", "3.40", "manylinux_2_39_aarch64")
    names = ["made_app-1", "made_cli-1", "made_core-1", "made_new-1"]
    assert ["-".join(wheel.name.split("-")[:2]) for wheel in packed] == names
    assert sorted((tmp_path / "packed").iterdir()) == packed
    with pytest.raises(SystemExit, match="--platform"):
        wheels.pack(tmp_path / "packed", "3.40", "manylinux_2_28_aarch64")


def test_only_what_is_missing_or_too_old_is_unpacked(tmp_path, require):
    folder, before = (
        tmp_path / "wheels",
        {name: importlib.metadata.version(name) for name in ("numpy", "click")},
    )
    make_wheel(folder, "made_app", "1", "numpy>=999", "click", "tenacity>=999")
    make_wheel(folder, "made_app", "2", tag="cp340-cp340-manylinux_2_31_aarch64")
    for name in ("torch", "numpy", "click", "tenacity"):
        make_wheel(folder, name, "999")
    require("made-app", "tenacity")
    assert wheels.unpack(folder, tmp_path / "site") == [
        "made_app-1-py3-none-any.whl",
        "tenacity-999-py3-none-any.whl",
    ]
    assert importlib.metadata.version("tenacity") == "999"
    assert {name: importlib.metadata.version(name) for name in before} == before


def test_wheels_for_another_host_are_refused(tmp_path, require):
    make_wheel(tmp_path, "made_app", "2", tag="cp340-cp340-manylinux_2_31_aarch64")
    require("made-app")
    with pytest.raises(
        SystemExit, match=r"no wheel of made-app.*--python-version 3.* --platform manylinux_2_"
    ):
        wheels.unpack(tmp_path, tmp_path / "site")
