"""The command line never gives advice about Python keywords."""

import ast
import re

import pytest

from hfclient import errors
from hfclient.cli.errors import HINTS
from tests.cli.support import only_line
from tests.support.fake import document
from tests.support.parts import ROOT
from tests.support.servers import reserved_port

PYTHON = re.compile(r"\b[a-z_]+=|\w\(\)|(?<= )\.[a-z_]+\b|\b(max_tokens|base_url|repetition_penalty)\b")
# These settings have no flag, so Python is the only way to follow the advice.
LOCAL_OPTIONS = re.compile(r"LocalOptions\(.*?\)")
# Only Python callers can meet these files' errors, or these codes.
PYTHON_ONLY_FILES = (
    *(f"hfclient/batch/{name}.py" for name in ("datasets", "source", "tables")),
    "hfclient/testing/",
    "hfclient/backends/http/transport/",
)
PYTHON_ONLY_CODES = {
    *("already_serving", "batch_cancelled", "cannot_count", "invalid_row", "invalid_tool", "needs_fallback"),
    *("needs_format", "needs_repair", "tool_called"),
}
# These have no code of their own. The second is about the script that trained an adapter.
KEPT = (
    "Send a result's .message back as it is.",
    "Save it with save_pretrained(..., save_embedding_layers=True).",
)


def strings(node, module):
    """The literals in an expression, and in whatever is assigned to the names that it uses."""
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and "hint" in part.id.lower()}
    values = [
        statement.value
        for statement in ast.walk(module)
        if isinstance(statement, ast.Assign) and names & set(map(ast.unparse, statement.targets))
    ]
    parts = (part for value in (node, *values) for part in ast.walk(value))
    return [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]


def library_hints():
    """The file, code and text of each hint. A code that is computed is `None`."""
    for path in [*ROOT.glob("hfclient/**/*.py"), *ROOT.glob("local_backend/**/*.py")]:
        source, name = path.read_text("utf-8"), path.relative_to(ROOT).as_posix()
        if "hint=" not in source or name.startswith(PYTHON_ONLY_FILES):
            continue
        module = ast.parse(source)
        for node in ast.walk(module):
            if isinstance(node, ast.Call) and "hint" in (given := {k.arg: k.value for k in node.keywords}):
                code = getattr(given["code"], "value", None) if "code" in given else default_code(node.func)
                yield from ((name, code, text) for text in strings(given["hint"], module))
            elif isinstance(node, ast.Dict):  # a table from error classes to hints
                for key, value in zip(node.keys, node.values, strict=True):
                    if key and default_code(key) and isinstance(getattr(value, "value", None), str):
                        yield name, default_code(key), value.value


def default_code(node):
    return getattr(getattr(errors, ast.unparse(node).rpartition(".")[2], None), "code", None)


def test_each_hint_that_speaks_python_has_a_replacement():
    found = [hint for hint in library_hints() if PYTHON.search(LOCAL_OPTIONS.sub("", hint[2]))]
    assert len(found) > 20
    known = {*HINTS, *PYTHON_ONLY_CODES, "gguf_model", None}  # whose hint holds the command to run
    assert [(name, code, text) for name, code, text in found if code not in known and text not in KEPT] == []


def test_each_replacement_is_for_a_code_that_exists_and_speaks_no_python():
    paths = [*ROOT.glob("hfclient/**/*.py"), *ROOT.glob("local_backend/**/*.py")]
    source = "".join(path.read_text("utf-8") for path in paths if path.parent.name != "cli")
    assert [code for code, hint in HINTS.items() if f'"{code}"' not in source or PYTHON.search(hint)] == []


@pytest.mark.parametrize(
    ("status", "options", "hint"),
    [
        (404, [], "Check the model's name and --base-url."),
        (429, ["--max-retries", 0], "or raise --max-retries."),
        (402, [], "Add credit to the account, or use another endpoint."),
        (500, ["--max-retries", 0, "--regex", "a"], "another server, or --local."),
    ],
)
def test_a_servers_words_are_kept_and_the_hint_names_flags(hfclient, at, server, status, options, hint):
    server.script(document({"error": "Raise timeout=, or use chat()"}, status))
    line = hfclient("chat", *at, *options, "Hi").stderr
    assert "Raise timeout=, or use chat()." in line
    assert line.endswith(f"{hint}\n")


def test_an_unreachable_server(hfclient):
    with reserved_port() as port:
        result = hfclient("chat", "--base-url", f"http://127.0.0.1:{port}", "--max-retries", 0, "Hi")
    assert "Check --base-url" in only_line(result, 3)


def test_serve_names_its_own_flag_for_the_upstreams_key(hfclient, at):
    assert "--upstream-key" in only_line(hfclient("serve", *at, "--upstream-key", "é"), 2)


def test_a_local_model_gets_no_advice_about_servers(hfclient, tmp_path):
    (tmp_path / "weights").touch()
    result = hfclient("wait", "--local", "-m", tmp_path / "weights", "--device", "cpu")
    assert result.stderr.endswith("Pass the folder that holds config.json.\n")
