"""`chat`, `generate` and `wait`, with their output piped."""

import json
import re
import sys
from pathlib import Path

import pytest

from hfclient.cli import chat
from tests.cli.support import PERSON, only_line
from tests.support.fake import ASLEEP, CUT, HOLD, chunk, document, events, native_stream, says, streams
from tests.support.parts import Person
from tests.support.servers import reserved_port

MODELS = """
import datetime, pydantic
print("importing")
class Visit(pydantic.BaseModel):
    day: datetime.date = pydantic.Field(alias="Day")
    guests: int = 1
Numbers = list[int]
"""


def test_chat_sends_its_settings(hfclient, at, server, monkeypatch):
    server.script(streams("Hel", "lo"))
    monkeypatch.setenv("HFCLIENT_API_KEY", "secret-key")
    settings = ["--max-tokens", 9, "--temperature", 0, "--seed", 0, "--stop", "a", "--stop", "b"]
    result = hfclient("chat", *at, "--system", "Be brief.", *settings, "Say", "hello")
    assert (result.exit_code, result.stdout, result.stderr) == (0, "Hello\n", "")
    (sent,) = server.posts
    assert [message["content"] for message in sent.body["messages"]] == ["Be brief.", "Say hello"]
    assert sent.body.items() >= {"max_tokens": 9, "temperature": 0, "seed": 0, "stop": ["a", "b"]}.items()
    assert sent.headers["Authorization"] == "Bearer secret-key"


@pytest.mark.parametrize(
    ("words", "stdin", "prompt"),
    [
        ([], "café\n".encode(), "café"),
        (["-"], "café\r\n".encode("utf-16"), "café"),
        (["Translate:"], "café\n".encode("utf-8-sig"), "Translate:\n\ncafé"),
        (["Hi "], b"", "Hi "),
        ([], b"caf\xe9", "café"),
    ],
)
def test_generate_reads_standard_input(hfclient, server, words, stdin, prompt):
    server.play_tgi().script(native_stream("a", "b"))
    assert hfclient("generate", "--base-url", server.url, *words, stdin=stdin).stdout == "ab\n"
    assert server.posts[0].body["inputs"] == prompt


def test_endless_input_is_refused(hfclient, at, monkeypatch):
    monkeypatch.setattr(chat, "_MAX_PROMPT_SIZE", 10)
    assert "too long" in only_line(hfclient("chat", *at, stdin="x" * 11), 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_gives_bare_json(hfclient, at, server, encoding):
    Path("person.json").write_text(json.dumps(PERSON), encoding)
    server.script(streams("```json\n", '{"name": "Zoë",\n "age": 3}', "\n```"))
    result = hfclient("chat", *at, "--schema", "person.json", "Hi")
    assert (result.stdout, result.stderr) == ('{"name": "Zoë", "age": 3}\n', "")


@pytest.mark.parametrize(
    ("schema", "answer", "printed"),
    [
        ("visits_here:Visit", '{"Day": "2024-02-29"}', {"Day": "2024-02-29", "guests": 1}),
        ("visits_here.py:Visit", '{"Day": "2024-02-29"}', {"Day": "2024-02-29", "guests": 1}),
        ("visits_here.py:Numbers", "[1, 2]", [1, 2]),
        ('{"type": "boolean"}', "true", True),
    ],
)
def test_other_ways_to_name_a_schema(hfclient, at, server, schema, answer, printed):
    Path("visits_here.py").write_text(MODELS)
    server.script(streams(answer))
    assert json.loads(hfclient("chat", *at, "--schema", schema, "Hi").stdout) == printed


@pytest.mark.parametrize(
    ("schema", "content", "cause"),
    [
        ("missing.json", None, "No such file"),
        ("s.json", '{\n"type": "object",\n}', "line [23]: not valid JSON"),
        ("s.json", "{“type”: 1}", "double quotes at column 2"),
        ("s.json", '{"type": "object", "type": "array"}', "twice"),
        ("s.json", '{"name": "Ana"}', "no JSON Schema keyword"),
        ("s.json", "[]", "not a JSON Schema"),
        ("s.py", "", "s.py:Person"),
        ("json:Nobody", None, "has no class Nobody"),
        ("json:dumps", None, "not an instance of function"),
        ("no_such_module:A", None, "cannot be imported"),
    ],
)
def test_a_bad_schema_sends_nothing(hfclient, at, server, schema, content, cause):
    if content is not None:
        Path(schema).write_text(content, "utf-8")
    assert re.search(cause, only_line(hfclient("chat", *at, "--schema", schema, "Hi"), 2))
    assert not server.seen


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (streams('{"name": "Ana"}'), "OutputInvalid.*age"),
        (streams('{"name": "An', reason="length"), "OutputTruncated.*Raise --max-tokens"),
    ],
)
def test_a_program_never_gets_an_invalid_answer(hfclient, at, server, answer, cause):
    server.script(answer)
    result = hfclient("chat", *at, "--schema", json.dumps(PERSON), "Hi")
    assert re.search(cause, only_line(result, 5))
    assert (result.stdout, ".result" in result.stderr) == ("", False)


@pytest.mark.parametrize(
    ("answer", "options", "code", "cause"),
    [
        (document({"error": "bad\nkey secret-key"}, 401), ["--api-key", "secret-key"], 4, "valid --api-key."),
        (document({"error": "\x1b[2Jdown"}, 500), [], 3, "\\u001b[2Jdown"),
        (ASLEEP, ["--cold-start-timeout", 0.05], 3, "Raise --cold-start-timeout,"),
        (events(HOLD), ["--timeout", 0.05], 3, "Raise --timeout,"),
        (events(chunk("Hel"), CUT), [], 3, "StreamInterrupted"),
        (says(None, refusal="No."), [], 5, "refused: No."),
        (None, ["--temperature", -1], 2, "--temperature must be"),
        (None, ["--timeout", 0], 2, "--timeout must be a number, above 0, not 0.0."),
        (None, ["--regex", "("], 2, "pattern"),
        (None, ["--regex", "a", "--schema", "b"], 2, "not both"),
        (None, ["--modle", "m"], 2, "--model"),
        (None, ["--local"], 2, "takes no URL"),
        (None, ["--device", "cpu"], 2, "Add --local"),
        (None, ["--quantize", "int8"], 2, "--quantize has no effect on a server. Add --local"),
        (None, ["--quantize", "int4"], 2, "'int4' is not 'int8'"),
    ],
)
def test_an_error_is_one_line_and_a_code(hfclient, at, server, answer, options, code, cause):
    server.script(answer)
    line = only_line(hfclient("chat", *at, *options, "Hi"), code)
    assert cause in line
    assert "secret-key" not in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["chat", "Hi"], "Name a model"),
        (["wait", "--local"], "needs --model"),
        (["generate", "--base-url", "http://127.0.0.1"], "no prompt"),
        (["chta"], "No such command"),
        (["--nope"], "No such option"),
    ],
)
def test_a_bad_command(hfclient, arguments, cause):
    assert cause in only_line(hfclient(*arguments), 2)


def test_a_fault_in_other_code_is_one_line_unless_asked(hfclient, at, server, monkeypatch):
    Path("faulty.py").write_text(
        "import pydantic, typing\nN = typing.Annotated[int, pydantic.AfterValidator(lambda n: n / 0)]"
    )
    server.script(streams("1"))
    assert "ZeroDivisionError" in only_line(hfclient("chat", *at, "--schema", "faulty.py:N", "Hi"), 1)
    monkeypatch.setenv("HFCLIENT_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        hfclient("chat", *at, "--schema", "faulty.py:N", "Hi")


def test_a_time_limit_may_be_infinite(hfclient, at, server):
    server.script(streams("Hello"))
    assert hfclient("chat", *at, "--timeout", "inf", "Hi").stdout == "Hello\n"


def test_a_cut_answer_says_so(hfclient, at, server):
    server.script(streams("Once", reason="length"))
    result = hfclient("chat", *at, "Hi")
    assert (result.exit_code, result.stdout, "--max-tokens" in result.stderr) == (0, "Once\n", True)


def test_wait_wakes_an_endpoint(hfclient, server):
    server.play_tgi().scale_to_zero(3).script(says("Hi"))
    result = hfclient("wait", "--base-url", server.url)
    assert re.fullmatch(r"Ready after [\d.]+ s: org/m \(tgi 3.3.6\)\n", result.stdout)
    assert "not ready" in only_line(result, 0)


def test_wait_gives_up_at_its_timeout(hfclient, server):
    with reserved_port() as port:
        result = hfclient("wait", "--base-url", f"http://127.0.0.1:{port}", "--timeout", 0.1)
    assert (result.exit_code, result.stdout) == (3, "")


def test_wait_outlasts_errors_and_is_not_content_with_a_wrong_model_or_path(hfclient, server):
    server.script(*[document({}, 500)] * 6, says("Hi"))
    assert hfclient("wait", "--base-url", server.url, "-m", "m").exit_code == 0
    server.script(document({"error": "No such thing"}, 404))
    for name in ([], ["-m", "typo"]):
        assert "NotFound" in only_line(hfclient("wait", "--base-url", server.url, *name), 4)


def test_an_endpoints_key_does_not_go_to_the_hub(hfclient, monkeypatch):
    keys = []
    monkeypatch.setenv("HFCLIENT_API_KEY", "mine")
    monkeypatch.setattr(
        "hfclient.cli.connection.Client", lambda **given: sys.exit(keys.append(given.get("api_key")))
    )
    for options in (["--local"], ["--local", "--api-key", "hub"], []):
        hfclient("wait", "-m", "org/m", *options)
    assert keys == [None, "hub", "mine"]


def test_on_llama_server(hfclient, llama_url):
    at = ["--base-url", llama_url]
    assert "(llamacpp" in hfclient("wait", *at).stdout
    at += ["--temperature", 0]
    assert "Paris" in hfclient("generate", *at, "--max-tokens", 4, "The capital of France is").stdout
    result = hfclient("chat", *at, "--schema", "tests.support.parts:Person", stdin="Ana is 31 years old.")
    assert Person.model_validate_json(result.stdout).age == 31


def test_in_this_process(hfclient, small_folder):
    result = hfclient(
        "generate", "--local", "-m", small_folder, "--device", "cpu", "--regex", "[0-9]{3}", "Hi"
    )
    assert re.fullmatch(r"[0-9]{3}\n", result.stdout), result.output
    assert f"Loading {small_folder}" not in result.stderr  # the bar is for terminals


@pytest.mark.parametrize("command", ["chat", "generate", "batch", "wait", "serve", "check"])
def test_every_command_has_quantize(hfclient, command):
    assert "--quantize [int8]" in hfclient(command, "--help").stdout


def test_quantize_reaches_the_model_and_its_checkpoint(hfclient, small_folder, tmp_path):
    (tmp_path / "in.csv").write_text("prompt\nHi\n")
    command = ["batch", "--local", "-m", small_folder, "--device", "cpu", "--max-tokens", 2]
    command += [tmp_path / "in.csv", "-o", tmp_path / "out.jsonl"]
    assert hfclient(*command, "--quantize", "int8").exit_code == 0
    assert "was made with other settings ('quantize')" in only_line(hfclient(*command), 2)
