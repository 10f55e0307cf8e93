"""Other people's clients, and our own, against the server."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import openai
import pytest
from huggingface_hub import errors as hub_errors

import hfclient
from hfclient import Choice, Client, Regex
from tests.server.helpers import HI, KEY, PET, Pet, schema_format
from tests.support.fake import CUT, chunk, events
from tests.support.parts import ROOT, Person
from tests.support.served import served

HERE = Path(__file__).parent
ASK = {"model": "any", "messages": HI, "temperature": 0}


@pytest.fixture
def theirs(local_url):
    with openai.OpenAI(base_url=f"{local_url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def hub(local_url):
    with huggingface_hub.InferenceClient(base_url=local_url, api_key=KEY) as client:
        yield client


def test_openai_parses(theirs):
    pet = theirs.chat.completions.parse(**ASK, response_format=Pet).choices[0].message.parsed
    assert isinstance(pet, Pet)
    with theirs.chat.completions.stream(**ASK, response_format=Pet) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == pet
    with pytest.raises(openai.LengthFinishReasonError):
        theirs.chat.completions.parse(**ASK, response_format=Pet, max_completion_tokens=3)


def test_openai_calls_a_tool_and_sends_the_result(theirs):
    tools = [openai.pydantic_function_tool(Pet)]
    named = {"type": "function", "function": {"name": "Pet"}}
    with theirs.chat.completions.stream(**ASK, tools=tools, tool_choice=named) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, Pet)
    history = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Noted"}]
    after = theirs.chat.completions.create(model="any", messages=history, max_tokens=2)
    assert after.usage.completion_tokens == 2


@pytest.mark.filterwarnings("ignore:deprecated")  # the route, in the openai package
def test_openai_completes_and_lists(theirs, folder):
    asked = {"model": "any", "prompt": "Hi", "max_tokens": 5, "temperature": 0}
    pieces = [piece.choices[0].text for piece in theirs.completions.create(**asked, stream=True)]
    assert "".join(pieces) == theirs.completions.create(**asked).choices[0].text
    assert [model.id for model in theirs.models.list()] == [str(folder)]


def test_huggingface_hub_chats(hub):
    asked = {"messages": HI, "temperature": 0, "response_format": schema_format(PET)}
    text = hub.chat_completion(**asked).choices[0].message.content
    assert Pet.model_validate_json(text)
    assert (
        "".join(c.choices[0].delta.content or "" for c in hub.chat_completion(**asked, stream=True)) == text
    )


def test_huggingface_hub_generates_with_a_grammar(hub):
    grammar = {"type": "json", "value": PET}
    text = hub.text_generation("Hi", grammar=grammar, repetition_penalty=1.3, seed=42)
    assert Pet.model_validate_json(text)
    assert "".join(hub.text_generation("Hi", grammar=grammar, repetition_penalty=1.3, stream=True)) == text
    detailed = hub.text_generation("Hi", grammar={"type": "regex", "value": r"[0-9]{3}"}, details=True)
    assert re.fullmatch("[0-9]{3}", detailed.generated_text)
    assert detailed.details.finish_reason == "eos_token"
    with pytest.raises(hub_errors.ValidationError, match="not valid"):
        hub.text_generation("Hi", grammar={"type": "json", "value": {"type": "nothing"}})
    with pytest.raises(hub_errors.IncompleteGenerationError):
        hub.text_generation("Hi", grammar=grammar, max_new_tokens=2)


def test_each_client_raises_on_a_stream_that_breaks(url, upstream):
    upstream.script(events(chunk("Half"), CUT))
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as theirs, pytest.raises(openai.APIError):
        list(theirs.chat.completions.create(**ASK, stream=True))
    hub = huggingface_hub.InferenceClient(base_url=url, api_key="none")
    with hub, pytest.raises(hub_errors.TextGenerationError):
        list(hub.chat_completion(HI, stream=True))
    with Client(url) as ours, pytest.raises(hfclient.ServerError) as caught:
        ours.chat_stream("Hi").final()
    assert caught.value.partial_text == "Half"


def test_our_own_client(connect, local_url, folder):
    client = connect(local_url, api_key=KEY)
    assert client.wait_until_ready().model == str(folder)
    for method in ("chat", "text_generation"):
        for form, fits in (
            (Pet, lambda value: isinstance(value, Pet)),
            (tuple[bool, bool], lambda value: len(value) == 2),
            (Regex(r"\d{3}"), str.isdecimal),
            (Choice(["a.b", "é (c)"]), ["a.b", "é (c)"].__contains__),
        ):
            whole = getattr(client, method)("Hi", response_format=form, temperature=0)
            assert fits(whole.parsed)
            assert whole.usage.prompt_tokens > 0
            with getattr(client, f"{method}_stream")("Hi", response_format=form, temperature=0) as stream:
                assert stream.final().parsed == whole.parsed
    assert isinstance(client.chat("Hi", tools=[Pet], tool_choice=Pet).tool_calls[0].parsed, Pet)


@pytest.mark.parametrize("method", ["chat", "text_generation"])
def test_our_own_client_gets_its_own_errors(local_url, method):
    with Client(local_url, api_key=KEY, repair=False) as client:
        with pytest.raises(hfclient.OutputTruncated):
            getattr(client, method)("Hi", response_format=Pet, max_tokens=3)
        with pytest.raises(hfclient.ContextOverflow) as caught:
            getattr(client, method)("x" * 1100)
        assert (caught.value.context_length, caught.value.prompt_tokens >= 1100) == (1024, True)
        with pytest.raises(hfclient.AuthError):
            getattr(client.with_options(api_key="wrong"), method)("Hi")


def test_a_gateway_to_a_real_llama_server(llama_url):
    with (
        served(llama_url) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none") as theirs,
        huggingface_hub.InferenceClient(base_url=url, api_key="none") as hub,
    ):
        asked = ASK | {"messages": [{"role": "user", "content": "Ana is 31 years old."}]}
        with theirs.chat.completions.stream(**asked, response_format=Person) as stream:
            assert stream.get_final_completion().choices[0].message.parsed.age == 31
        pieces = hub.text_generation("Call me on", grammar={"type": "regex", "value": r"\d{4}"}, stream=True)
        assert re.fullmatch(r"\d{4}", "".join(pieces))


@pytest.fixture
def node_folder():
    """A folder in which the npm clients are installed."""
    if shutil.which("node") is None or shutil.which("npm") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("node and npm are not on PATH")
    folder, wanted = ROOT / ".cache" / "npm-clients", (HERE / "package.json").read_text()
    installed = folder / "installed.json"
    if not installed.exists() or installed.read_text() != wanted:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "package.json").write_text(wanted)
        quiet = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(["npm", "install", *quiet], cwd=folder, check=True)
        installed.write_text(wanted)
    shutil.copy(HERE / "clients.mjs", folder)
    return folder


@pytest.mark.servers
def test_the_npm_clients(node_folder, local_url):
    command = ["node", "clients.mjs", local_url, KEY, json.dumps(PET)]
    done = subprocess.run(command, cwd=node_folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout).values()
    assert first["whole"] == first["streamed"] == second["whole"] == second["streamed"] != ""
    assert Pet.model_validate(first["parsed"])
    assert first["call"]["name"] == "note"
    assert Pet.model_validate(first["call"]["parsed_arguments"])
    assert (first["completion"]["completion_tokens"], first["models"]) == (3, 1)
    assert (first["cut"], first["refused"]) == ("LengthFinishReasonError", 401)
    assert second["generated"] == second["pieces"]
    assert Pet.model_validate_json(second["generated"])
    assert "pattern" in second["refused"]


def test_our_own_client_may_use_what_tgi_lacks(local_url):
    with Client(local_url, api_key=KEY) as client:
        assert client.wait_until_ready().dialect == "hfclient"
        form = hfclient.Grammar('root ::= "x" | "y"')
        for method in (client.chat, client.text_generation):
            answer = method("Hi", response_format=form, n=2, top_k=5, repetition_penalty=1.3)
            assert (len(answer.choices), answer.text in ("x", "y")) == (2, True)
