"""The manual's code runs and prints what the manual shows, and its links lead somewhere.

In a Python example, a comment after a `print(...)` is exactly what that call prints. Output of several
lines continues in comment lines directly below. Any other comment must end a line that defines or assigns
something, so that nothing which looks like output goes unchecked.
"""

import ast
import asyncio
import collections
import io
import json
import re
import sys
import textwrap
import tokenize

import pytest
from click.testing import CliRunner

import hfclient
from hfclient.cli import main
from hfclient.cli.marks import mark_source
from hfclient.testing import FakeEndpoint, Reply
from tests.support.fake import says
from tests.support.parts import ROOT, Person

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ENDPOINT = "https://abc.endpoints.huggingface.cloud"
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}


def blocks(page):
    """The language and the text of each fenced block."""
    found = re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```$", page.read_text(encoding="utf-8"))
    return [(language, textwrap.dedent(text)) for language, text in found]


def only_block(name, language, start=""):
    found = blocks(ROOT / "docs" / name)
    (text,) = [text for kind, text in found if kind == language and text.startswith(start)]
    return text


def shown_output(code):
    """The lines that the comments show, by the first line of the `print` that they follow."""
    comments = {
        token.start[0]: token
        for token in tokenize.generate_tokens(io.StringIO(code).readline)
        if token.type == tokenize.COMMENT
    }
    own_line = {line for line, token in comments.items() if token.line.lstrip().startswith("#")}
    expressions = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Expr)]
    shown = {}
    for node in expressions:
        if ast.unparse(node).startswith("print("):
            last = node.end_lineno
            while last + 1 in own_line:
                last += 1
            found = [comments.pop(line) for line in range(node.end_lineno, last + 1) if line in comments]
            if found:
                shown[node.lineno] = [token.string[2:] for token in found]
    for line, token in comments.items():
        on_expression = any(node.lineno <= line <= node.end_lineno for node in expressions)
        if line in own_line or on_expression:
            raise AssertionError(f"This looks like output, but follows no print(): {token.string}")
    return shown


def check_example(code, names):
    shown, printed = shown_output(code), collections.defaultdict(io.StringIO)

    def record(*values, **options):
        print(*values, **options | {"file": printed[sys._getframe(1).f_lineno]})

    exec(code, {**vars(hfclient), "__name__": "manual", "asyncio": asyncio, "print": record, **names})
    assert {line: printed[line].getvalue().splitlines() for line in shown} == shown
    if "print(" in code:
        assert any(output.getvalue().strip() for output in printed.values())


def examples():
    for page in PAGES:
        for index, code in enumerate(text for language, text in blocks(page) if language == "python"):
            name = f"{page.name}-{index}"
            # The 135M model calls no tool unless it is coached, so that page gets a scripted server.
            yield pytest.param(code, "scripted_url" if page.name == "tools.md" else "fake_url", id=name)
            if page.name != "tools.md" and re.search(rf"\bserver\.|\bURL\b|{ENDPOINT}", code):
                yield pytest.param(code, "llama_url", id=f"{name}-llamacpp", marks=pytest.mark.servers)


@pytest.fixture
def fake_url():
    with FakeEndpoint("llamacpp") as fake:
        yield fake.url


@pytest.fixture
def scripted_url(server):
    return server.script(says(None, tool_calls=[CALL]), says("Sunny.")).url


@pytest.mark.usefixtures("reuse_smol")
@pytest.mark.parametrize(("code", "url_fixture"), list(examples()))
def test_an_example_prints_what_it_shows(code, url_fixture, smol, request):
    url = request.getfixturevalue(url_fixture)
    with hfclient.Client(url) as remote:
        names = {"client": smol, "server": remote, "URL": url, "Person": Person}
        check_example(code.replace(ENDPOINT, url), names)


@pytest.mark.parametrize(
    "code",
    [
        "print(1)  # 2",
        "print(1)  # 1, as expected",
        "print(1)\n# 2",
        "print(\n    1\n)  # 2",
        "for n in (1, 2):\n    print(n)  # 1",
        "print(1)  # 2\nprint(2)  # 1",
        "print(1)\nif False:\n    print(2)  # 2",
        "print(1)\n\n# 1",
        "1 + 1  # 2",
        "print('')",
    ],
)
def test_wrong_or_unchecked_output_fails(code):
    with pytest.raises(AssertionError):
        check_example(code, {})


def test_no_other_block_shows_output():
    """A new block of text or JSON needs a test like those below, unless it is a diagram."""
    found = {(page.name, language) for page in PAGES for language, _ in blocks(page)}
    diagrams = {("architecture.md", "text"), ("errors.md", "text")}
    compared = {("checking.md", "text"), ("command-line.md", "json")}
    compared |= {("README.md", "text"), ("command-line.md", "text")}
    assert {block for block in found if block[1] not in ("python", "py", "sh", "yaml")} <= diagrams | compared


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_that_is_not_run_shows_no_output(page):
    for language, code in blocks(page):
        if language == "py":  # Python that needs what a test does not have, such as four GPUs
            assert not shown_output(code)


def test_the_marked_sources(monkeypatch):
    """tests/test_examples.py checks that the demo finds these passages."""
    monkeypatch.setenv("COLUMNS", "100")
    demo = {"person": (8, 16), "city": (22, 26), "product": (31, 37)}
    bill = {"vendor": (0, 8), "total = 1542.24": (19, 27), "issued = 2025-03-04": (31, 43)}
    for shown, spans in (
        (only_block("../README.md", "text"), demo),
        (only_block("command-line.md", "text", "Acme"), bill),
    ):
        assert mark_source(shown.splitlines()[0], spans).strip() == shown.strip()


def test_the_accuracy_table(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    right = {"vendor": "Acme", "total": 5}
    labels = [right] * 34 + [right | {"vendor": "Bo"}] + [right | {"total": 6}] * 4 + [None] * 2
    rows = [{"prompt": json.dumps(right), "label": label} for label in labels]
    rows.append({"prompt": "No JSON", "label": right})
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "bill.json").write_text('{"type": "object", "properties": {"vendor": {}, "total": {}}}')
    server.script(lambda seen: says(seen.body["messages"][-1]["content"]))
    options = ["--model", "m", "--base-url", server.url, "--schema", "bill.json", "--labels", "label"]
    result = CliRunner().invoke(main, ["batch", "in.jsonl", "-o", "out.jsonl", *options])
    assert only_block("command-line.md", "text", "Accuracy") in result.stderr


def test_the_report_of_hfclient_check():
    shown = only_block("checking.md", "text")
    only = [f"--only={check}" for check in re.findall(r"(?m)^(\w+) +(?:passed|failed)  ", shown)]
    with FakeEndpoint("tgi", version="2.4.1") as fake:
        result = CliRunner().invoke(main, ["check", "--base-url", fake.url, *only])
        assert result.stdout == shown.replace("http://127.0.0.1:8080", fake.url)


def test_the_rows_of_hfclient_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reviews.csv").write_text("id,review\n007,Too loud.\n008,Fine.\n")
    (tmp_path / "rating.json").write_text(json.dumps({"properties": {"stars": {"type": "integer"}}}))
    with FakeEndpoint().script('{"stars": 2}', Reply('{"stars"', finish_reason="length")) as fake:
        options = ["--template", "{review}", "--schema", "rating.json", "--concurrency", "1"]
        result = CliRunner().invoke(
            main, ["batch", "reviews.csv", "-o", "-", "--base-url", fake.url, *options]
        )
    (shown,) = [text for _, text in blocks(ROOT / "docs/command-line.md") if text.startswith('{"id": "007"')]
    assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), result.stdout), result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / path if path else page).read_text(encoding="utf-8")
        titles = re.findall(r"(?m)^#+ (.*)", text)
        headings = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]  # as GitHub
        assert not anchor or anchor in headings, (path, anchor)


def test_the_architecture_names_only_files_and_classes_that_exist():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    sources = [path for folder in ("hfclient", "local_backend") for path in (ROOT / folder).rglob("*.py")]
    others = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]
    paths = "\n".join(path.as_posix() for path in sources + others)
    code = "\n".join(path.read_text(encoding="utf-8") for path in sources)
    files, classes = re.findall(r"[\w/]+\.py\b", page), re.findall(r"`((?:[A-Z][a-z]+){2,})`", page)
    assert files
    assert classes
    assert [name for name in files if f"/{name.lstrip('/')}" not in paths] == []
    assert [name for name in classes if not re.search(rf"(?m)^(class {name}\b|{name} =)", code)] == []
