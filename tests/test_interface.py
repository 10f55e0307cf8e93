"""Arguments, types, and the directions in which the packages import."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from collections import Counter

import httpx
import pytest

from hfclient import AsyncClient, Client, LocalOptions, Unsupported, UsageError
from tests.support.parts import ROOT


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)


@pytest.mark.parametrize("folder", ["local_backend", "hfclient/types", "hfclient/structured"])
def test_the_lower_layers_know_nothing_of_the_upper(folder):
    names = [name for _, name in imports(folder) if name.startswith("hfclient")]
    if folder == "local_backend":
        seam = ("hfclient.backends.base.", "hfclient.backends.runtimes.")
        names = [name for name in names if not name.startswith(seam)]
    ours = {name.split(".")[1] for name in names}
    assert "errors" in ours
    assert ours <= {"types", "structured", "errors", "limits", "forks", "isolation"}


PUBLIC = {
    "hfclient": """
        APIError AsyncChatStream AsyncClient AsyncTextStream AuthError BadRequest BatchItem ChatCompletion
        ChatCompletionChunk ChatStream Choice Client ColdStartTimeout ConnectionFailed ContextOverflow
        EndpointFailed EndpointPaused Evidence ChatChoice Embeddings Message Meta Ranking ToolCall Usage
        Generate Grammar Guide HFClientError Image LocalOptions ModelLoading NotFound
        OutputError OutputInvalid OutputTruncated PaymentRequired ProtocolError Quoted RateLimited Regex
        RequestTimeout SchemaReport ServerError ServerInfo Status StreamInterrupted TextGeneration
        TextStream Token Unsupported UsageError Write check_schema map_dataset serve
    """,
    "hfclient.testing": "CheckResult ContractReport Failure FakeEndpoint RecordedRequest Reply run_contract",
}
METHODS = """
    batch chat chat_stream from_env text_generation text_generation_stream wait_until_ready with_options
    count_tokens embed rerank
"""


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    """A name that is here stays for good."""
    module = importlib.import_module(name)
    found = {key for key, value in vars(module).items() if key[0] != "_" and not inspect.ismodule(value)}
    assert found == set(module.__all__) == set(PUBLIC[name].split())
    assert found <= set(re.findall(r"`(\w+)", (ROOT / "docs/reference.md").read_text(encoding="utf-8")))


@pytest.mark.parametrize(("kind", "closer"), [(Client, "close"), (AsyncClient, "aclose")])
def test_the_clients_public_methods(kind, closer):
    assert {name for name in dir(kind("org/m")) if name[0] != "_"} == {*METHODS.split(), closer}


def classes():
    for folder in ("hfclient", "local_backend"):
        for path in (ROOT / folder).rglob("*.py"):
            tree = ast.parse(path.read_text(encoding="utf-8"))
            yield from (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))


def test_each_class_says_what_it_is_under_a_name_of_its_own():
    assert [node.name for node in classes() if not ast.get_docstring(node)] == []
    counts = Counter(node.name.lstrip("_") for node in classes())
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("folder", ["batch", "server", "testing", "cli"])
def test_the_upper_layers_use_only_a_clients_handle(folder):
    private = {
        name for kind in (Client, AsyncClient) for name in dir(kind("org/m")) if re.match("_[a-z]", name)
    }
    for path in (ROOT / "hfclient" / folder).rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        assert not private & set(re.findall(r"client\.(_\w+)", text)), path
        assert not re.search(r"isinstance\(.*Backend\b", text), path


def test_the_local_backend_is_imported_in_one_place():
    heavy = ("local_backend", "torch", "transformers")
    assert [path.name for path, name in imports("hfclient") if name.startswith(heavy)] == ["target.py"]


def test_importing_and_constructing_load_nothing_heavy():
    code = """
import sys, threading, hfclient
assert "click" not in sys.modules  # httpx imports it, once a remote client is made
assert not hfclient.ChatCompletion.__pydantic_complete__  # building validators adds a quarter to the import
hfclient.Client("org/m")
assert "asyncio" not in sys.modules
hfclient.AsyncClient("org/m"), hfclient.Client("org/m", backend="local")
heavy = {"torch", "transformers", "jsonschema", "starlette", "ray", "opentelemetry", "PIL", "pandas"}
assert not heavy & set(sys.modules)
assert threading.active_count() == 1
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(Unsupported, match=r"llguidance.*clone.*\.\[local\]"):
        Client("org/m", backend="local")


def test_no_install_command_names_the_bare_package():
    """That name on PyPI is not ours."""
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
    paths += [*ROOT.glob("hfclient/**/*.py"), *ROOT.glob("local_backend/**/*.py")]
    bare = re.compile(r"""install( -\S+)* \\?["']?hfclient(?!(\[[\w,]+\])? @ git)""")
    assert bare.search('pip install -U "hfclient[local]"')
    assert [path.name for path in paths if bare.search(path.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--config-file", "tests/typing/mypy.ini"], ["pyright", "--pythonpath", sys.executable]],
)
def test_parsed_is_typed(checker):
    done = subprocess.run(
        [sys.executable, "-m", *checker, "tests/typing/usage.py"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("kind", [Client, AsyncClient])
class TestArguments:
    """Creating a stream only checks arguments, so nothing here is sent."""

    def test_an_unknown_keyword_suggests_the_nearest(self, kind):
        with pytest.raises(TypeError, match="'temperature'"):
            kind("org/m").chat_stream("Hi", temprature=1)
        with pytest.raises(TypeError, match="'timeout'"):
            kind("org/m").with_options(time_out=1)
        with pytest.raises(TypeError, match="'base_url'"):
            kind(baseurl="x")

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"max_tokens": 1, "max_new_tokens": 1}, "one setting"),
            ({"grammar": int, "response_format": int}, "one setting"),
            ({"max_tokens": 0}, "at least 1"),
            ({"max_tokens": True}, "whole number"),
            ({"temperature": float("nan")}, "temperature"),
            ({"temperature": "0.5"}, "temperature"),
            ({"top_p": 0}, "above 0"),
            ({"stop": [""]}, "stop"),
            ({"logit_bias": {"word": 1}}, "token ids"),
            ({"logprobs": False, "top_logprobs": 2}, "logprobs=True"),
            ({"validation_retries": 1}, r"chat\(\)"),
            ({"extra_body": {"x": object()}}, "JSON"),
            ({"messages": []}, "non-empty"),
            ({"messages": ["Hi"]}, r"messages\[0\]"),
            ({"messages": [{"role": "user"}]}, "content"),
            ({"messages": "\ud800"}, "surrogate"),
        ],
    )
    def test_a_bad_call(self, kind, options, message):
        with pytest.raises(UsageError, match=message):
            kind("org/m").chat_stream(**{"messages": "Hi"} | options)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"model": None}, "Name a model"),
            ({"base_url": "localhost:8080"}, "http://"),
            ({"api_key": "a", "token": "a"}, "one setting"),
            ({"backend": "cloud"}, "remote"),
            ({"dialect": "klingon"}, "tgi"),
            ({"timeout": 0}, "timeout"),
            ({"max_retries": -1}, "max_retries"),
            ({"local": LocalOptions(max_batch=2)}, "backend="),
            ({"backend": "local", "base_url": "http://127.0.0.1"}, "no URL"),
        ],
    )
    def test_a_bad_client(self, kind, options, message):
        with pytest.raises(UsageError, match=message):
            kind(**{"model": "org/m"} | options)

    def test_the_wrong_kind_of_http_client(self, kind):
        with pytest.raises(UsageError, match="http_client"):
            kind("org/m", http_client=httpx.AsyncClient() if kind is Client else httpx.Client())
