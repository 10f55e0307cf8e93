import types

import pytest
from click.testing import CliRunner

from hfclient.cli import main, terminal


@pytest.fixture
def hfclient(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that what --schema adds to the path is undone
    # On a slow machine, progress lines would otherwise join the output.
    monkeypatch.setattr(terminal, "time", types.SimpleNamespace(monotonic=lambda: 0.0))

    def run(*arguments, stdin=None):
        return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)

    return run


@pytest.fixture
def at(server):
    """The options that name the scripted server."""
    return ["--base-url", server.url, "--model", "m", "--dialect", "vllm"]
