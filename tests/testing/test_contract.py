"""Each check passes on a correct endpoint, and fails on one with the fault that it looks for."""

import gzip
import itertools
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import httpx
import pytest

import hfclient as hf
from hfclient.testing import Failure, FakeEndpoint, Reply, run_contract
from hfclient.testing.contract.run import CHECKS
from hfclient.testing.fake.generation import parse_schema
from hfclient.testing.fake.servers.openai import FakeOpenAI
from tests.support.fake import CUT, Answer


class FlawlessServer(FakeOpenAI):
    """OpenAI's format to the letter, with vLLM's field for constraints. No real server is both."""

    name = owner = "vllm"

    def get_routes(self):
        return {**super().get_routes(), "/version": {"version": "0.33.0"}}

    def envelope(self, output):
        return {**super().envelope(output), "system_fingerprint": "flawless"}

    def constraint(self, body, *, chat):
        given = body.get("structured_outputs", {})
        if "regex" in given:
            return hf.Regex(given["regex"])
        return parse_schema(given["json"]) if given else super().constraint(body, chat=chat)


class Flawless(FakeEndpoint):
    def __init__(self, model=None):
        super().__init__()
        self._server = FlawlessServer(model, None, None)


def contract(client, **options):
    if isinstance(client, hf.Client):
        return run_contract(client, **options)
    return client.portal.call(lambda: run_contract(client.target, **options))


def having(report, status):
    return {check.name for check in report.checks if check.status == status}


def faulty(*, request=None, response=None, answer=None, **options):
    """A client of a flawless server, behind a proxy that rewrites requests or responses, or answers."""
    fake = Flawless()

    def proxy(sent):
        if sent.method == "GET":
            return fake.transport.handle_request(sent)
        body = json.loads(sent.content)
        if answer and (scripted := answer(body)) is not None:
            own = Flawless().script(scripted)
            return own.transport.handle_request(sent)
        got = fake.transport.handle_request(httpx.Request("POST", sent.url, json=(request or dict)(body)))
        return httpx.Response(
            got.status_code, headers=got.headers, content=(response or str)(got.read().decode())
        )

    return fake.client(http_client=httpx.Client(transport=httpx.MockTransport(proxy)), **options)


def ignores(*names):
    return {"request": lambda body: {key: value for key, value in body.items() if key not in names}}


def rewrites(pattern, replacement):
    return {"response": lambda text: re.sub(pattern, replacement, text)}


def answers(key, reply):
    return {"answer": lambda body: reply if key in body else None}


@pytest.mark.all_modes
def test_a_correct_endpoint_passes_every_check(reach):
    fake = Flawless().cold_start(20)
    report = contract(reach(fake))
    assert having(report, "passed") == set(CHECKS), str(report)
    assert (report.ok, report.dialect, report.model, report.uncounted) == (True, "vllm", "fake-model", 0)


def test_it_reports_its_cost():
    spent = []

    def count(text):
        spent.append(
            [sum(map(int, re.findall(f'"{kind}_tokens": (\\d+)', text))) for kind in ("prompt", "completion")]
        )
        return text

    report = run_contract(faulty(response=count))
    assert [report.requests, report.prompt_tokens, report.completion_tokens] == [
        len(spent),
        *map(sum, zip(*spent, strict=True)),
    ]
    assert f"{report.prompt_tokens + report.completion_tokens} tokens" in str(report)
    assert "gave no count" in str(run_contract(faulty(**rewrites('"usage"', '"other"'))))


serial = itertools.count()
FAULTS = [
    ("reply_shape", rewrites('"chat.completion"', '"text_completion"'), "'text_completion'"),
    ("reply_shape", rewrites(r'"created": (\d+)', r'"created": "\1"'), "created is '"),
    ("reply_shape", rewrites('"id": ', '"other": '), "id is missing"),
    ("reply_shape", answers("temperature", httpx.Response(200, text="<html>")), "<html>"),
    ("chunk_shape", rewrites('"delta": {"content"', '"delta": {"role": null, "content"'), "role is None"),
    ("chunk_shape", rewrites(', "finish_reason": null', ""), "finish_reason is missing"),
    ("chunk_shape", rewrites(r"data: \[DONE\]", ""), "[DONE]"),
    ("chunk_shape", rewrites(r"chatcmpl-\d+", lambda _: str(next(serial))), "different ids"),
    ("chunk_shape", ignores("stream"), "application/json"),
    ("chunk_shape", answers("stream_options", Reply("One two", cut_after=1)), "[DONE]"),
    ("finish_reasons", rewrites('"stop"', '"eos_token"'), "'eos_token'"),
    ("finish_reasons", rewrites('"stop"', '"length"'), "'length' after"),
    ("finish_reasons", rewrites('"stop"', "null"), "no finish reasons"),
    ("finish_reasons", rewrites('"finish_reason": null', '"finish_reason": ""'), "finish_reason ''"),
    ("usage", ignores("stream_options"), "the stream has no usage"),
    ("usage", rewrites(r'"total_tokens": \d+', '"total_tokens": 1'), "add up"),
    ("usage", rewrites(r'_tokens": \d+', '_tokens": 0'), "add up"),
    ("errors", rewrites(r'\{"error": \{.*', '{"error": "bad"}'), "error.message"),
    ("errors", {"request": lambda body: body | {"messages": [{"role": "user"}]}}, "gets 200"),
    ("token_limit", ignores("max_tokens"), "has 10 tokens"),
    ("token_limit", rewrites('"length"', '"stop"'), "'length'"),
    ("token_limit", rewrites('"length"', '"max_tokens"'), "'max_tokens'"),
    ("stop_strings", ignores("stop"), "runs past"),
    ("stop_strings", {"request": lambda body: body | {"stop": ["his"] * ("stop" in body)}}, "not 'Thi'"),
    ("seeds", ignores("seed"), "all give"),
    ("seeds", {"request": lambda body: body | {"seed": next(serial)}}, "and then"),
    ("schema", ignores("response_format"), "not enforced"),
    ("schema", answers("response_format", {"colour": "red"}), "red"),
    ("schema", answers("response_format", '```json\n{"colour": "teal"}\n```'), "```"),
    ("schema", answers("response_format", Failure(500, "grammar failed")), "grammar failed"),
    ("regex", ignores("structured_outputs"), "sent as structured_outputs"),
    ("regex", answers("structured_outputs", "zq-1234"), "zq-1234"),
    ("tools", ignores("tool_choice"), "not enforced"),
    ("tools", rewrites('"finish_reason": "tool_calls"', '"finish_reason": "stop"'), "'tool_calls'"),
    ("tools", rewrites(r'\[\{"index": 0, "function"', '[{"function"'), "index is missing"),
    ("tools", answers("tools", Reply(tool_calls=[("weather", {"town": 1})])), "town"),
    ("concurrency", answers("response_format", {"colour": "jade"}), "only mauve"),
    (
        "concurrency",
        {"answer": lambda body: {"colour": "jade"} if body["max_tokens"] == 8 else None},
        "neighbour",
    ),
    (
        "text_generation",
        {
            "answer": lambda body: (
                httpx.Response(200, json={"choices": [{"text": body["prompt"]}]})
                if "prompt" in body
                else None
            )
        },
        "repeats",
    ),
    ("text_generation", rewrites('"length"', '"eos_token"'), "'eos_token'"),
    ("text_schema", ignores("structured_outputs"), "not enforced"),
]


def test_every_check_has_a_fault():
    assert {name for name, _, _ in FAULTS} == set(CHECKS)


@pytest.mark.parametrize(("name", "fault", "evidence"), FAULTS)
def test_a_fault_fails_its_check(name, fault, evidence):
    report = run_contract(faulty(**fault))
    assert (report[name].status, report.ok, bool(report)) == ("failed", False, False)
    assert evidence in report[name].evidence


def refuses_streams(body):
    return Failure(400, "Streaming is off") if body.get("stream") else None


NULL_DETAILS = rewrites('"total_tokens"', '"prompt_tokens_details": null, "total_tokens"')
LONE_FAULTS = [
    ("reply_shape", NULL_DETAILS),
    ("reply_shape", rewrites(r'"system_fingerprint": "[^"]*"', '"system_fingerprint": null')),
    ("reply_shape", rewrites(r'"created": (\d+)', r'"created": "\1"')),  # which the client cannot read
    ("reply_shape", rewrites(r'"id": "chatcmpl[^"]*", ', "")),
    ("reply_shape", rewrites(r'"object": "chat[^"]*"', '"object": "answer"')),
    ("reply_shape", rewrites('"assistant"', '"model"')),
    ("reply_shape", rewrites(r'"content": ("(\\.|[^"\\])*")', r'"content": [{"type": "text", "text": \1}]')),
    ("chunk_shape", rewrites(r'"delta": \{"', '"delta": {"role": null, "')),
    ("chunk_shape", rewrites(r'"delta": \{"', '"delta": {"refusal": 7, "')),
    ("chunk_shape", rewrites(r"data: \[DONE\]", "")),
    ("chunk_shape", rewrites(', "finish_reason": null', "")),
    ("chunk_shape", rewrites("^data: ", "data: working\n\ndata: ")),
    ("chunk_shape", ignores("stream", "stream_options")),
    ("chunk_shape", {"answer": refuses_streams}),
    ("chunk_shape", {"answer": lambda body: Reply(cut_after=1) if body.get("stream") else None}),
    ("finish_reasons", rewrites('"stop"', '"eos_token"')),
    ("finish_reasons", rewrites('"finish_reason": null', '"finish_reason": ""')),
    *[
        ("finish_reasons", rewrites(r'"finish_reason": "\w+"', f'"finish_reason": {reason}'))
        for reason in ("null", '"length"', '"done"', "1")
    ],
    ("usage", rewrites(r'"total_tokens": (\d+)', r'"total_tokens": "\1"')),
    ("usage", rewrites('"total_tokens"', '"all_tokens"')),
    ("usage", rewrites('"usage": ', '"usage": null, "other": ')),
    ("schema", ignores("response_format")),
    ("schema", answers("response_format", Failure(500))),
    ("tools", rewrites(r'\[\{"index": 0, "function"', '[{"index": 0, "id": null, "function"')),
]


@pytest.mark.parametrize(("name", "fault"), LONE_FAULTS)
def test_one_fault_fails_one_check_and_the_others_are_still_judged(name, fault):
    report = run_contract(faulty(**fault))
    assert having(report, "passed") == set(CHECKS) - {name}, str(report)
    assert report[name].status == "failed"


@pytest.mark.parametrize("usual", [NULL_DETAILS, rewrites(r'"created": (\d+)', r'"created": "\1"')])
@pytest.mark.parametrize(
    ("name", "ignored"), [("tools", "tool_choice"), ("schema", "response_format"), ("seeds", "seed")]
)
def test_a_fault_in_every_reply_hides_no_other(usual, name, ignored):
    assert having(run_contract(faulty(**usual, **ignores(ignored))), "failed") == {"reply_shape", name}
    assert run_contract(faulty(**usual), only=name).ok


def test_a_stream_that_is_checked_alone_fails_for_what_a_reply_has_too():
    assert "see reply_shape" in run_contract(faulty(**NULL_DETAILS))["chunk_shape"].evidence
    assert not run_contract(faulty(**NULL_DETAILS), only="chunk_shape").ok


def test_the_evidence_says_when_no_stream_was_judged():
    report = run_contract(faulty(answer=refuses_streams))
    assert "only unstreamed" in report["tools"].evidence
    assert "stream" not in report["seeds"].evidence


def test_a_reply_that_is_unreadable_only_under_a_schema_fails_that_check():
    def response(text):
        return text.replace('"created": ', '"created": [], "other": ') if "teal" in text else text

    assert having(run_contract(faulty(response=response)), "failed") == {"schema", "text_schema"}


@pytest.mark.all_modes
def test_a_stream_is_read_to_its_end_after_the_client_gives_up(reach):
    class Fake(Flawless):
        def _answer(self, request):
            answer = super()._answer(request)
            answer.parts = [re.sub(rb'"created": (\d+)', rb'"created": "\1"', part) for part in answer.parts]
            return answer

    assert having(contract(reach(Fake())), "failed") == {"reply_shape"}


@pytest.mark.parametrize("status", [500, 502])
def test_a_grammar_that_fails_only_in_a_batch_is_not_hidden_by_a_retry(status):
    together, broke = threading.Barrier(6, timeout=120), []

    def answer(body):
        if body["max_tokens"] > 1 and not broke:
            together.wait()  # so that all six are in flight together
            if "mauve" in str(body):
                together.abort()
                broke.append(True)
                return Failure(status, "Request failed in a batch")
        return None

    def waited(body):
        try:
            return answer(body)
        except threading.BrokenBarrierError:
            return None

    (check,) = run_contract(faulty(answer=waited), only="concurrency").checks
    assert check.status == "failed"
    assert "failed in a batch" in check.evidence


@pytest.mark.parametrize(
    ("dialect", "version", "failed", "unsupported"),
    [
        ("openai", None, "", "regex text_schema"),
        ("router", None, "", "regex text_schema"),
        ("vllm", None, "reply_shape", ""),
        ("sglang", None, "reply_shape errors seeds tools", ""),
        ("transformers", None, "chunk_shape errors stop_strings schema tools text_schema", "regex"),
        ("llamacpp", None, "", ""),
        ("ollama", None, "", "regex tools"),
        ("tgi", None, "errors stop_strings tools", ""),
        (
            "tgi",
            "2.0.4",
            "reply_shape chunk_shape finish_reasons usage errors stop_strings tools",
            "schema regex",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*ignores seed")
def test_quirks_that_the_client_repairs_are_seen(dialect, version, failed, unsupported):
    report = run_contract(FakeEndpoint(dialect, version=version).client())
    assert (having(report, "failed"), having(report, "unsupported")) == (
        {*failed.split()},
        {*unsupported.split()},
    )
    if dialect == "sglang":
        assert "comes as text" in report["tools"].evidence
    if dialect == "tgi":
        assert "keeps the stop string (finish_reason 'stop_sequence')" in report["stop_strings"].evidence


@pytest.mark.parametrize(
    ("name", "fault", "evidence"),
    [
        ("schema", answers("response_format", Failure(400, "no grammars here")), "no grammars here"),
        ("tools", answers("tools", Failure(400, "no tool parser")), "no tool parser"),
        ("text_generation", answers("prompt", Failure(404)), "404"),
        ("schema", answers("response_format", Reply("{}", reasoning="Hm " * 99)), "64 tokens"),
        ("finish_reasons", answers("temperature", "on " * 99), "64 tokens"),
        ("token_limit", answers("temperature", "No"), "before the limit"),
    ],
)
def test_a_refusal_or_an_inconclusive_answer_is_unsupported(name, fault, evidence):
    report = run_contract(faulty(**fault), only=[name])
    assert (report[name].status, report.ok) == ("unsupported", True)
    assert evidence in report[name].evidence


def test_the_clients_own_settings_hide_nothing():
    spare = Flawless()
    fault = answers("response_format", Failure(500))
    report = run_contract(faulty(**fault, fallbacks=[spare.client()], repair=False, resume=True))
    assert (having(report, "failed"), spare.requests) == ({"schema"}, [])


def test_rate_limits_are_waited_out_and_compression_is_undone():
    fake = Flawless().script("Hi", Failure(429, retry_after=30), Failure(503, "The queue is full"))

    def zipped(request):
        got = fake.transport.handle_request(request)
        headers = {**got.headers, "content-encoding": "gzip"}
        return httpx.Response(
            got.status_code, headers=headers, stream=httpx.ByteStream(gzip.compress(got.read()))
        )

    report = run_contract(fake.client(http_client=httpx.Client(transport=httpx.MockTransport(zipped))))
    assert having(report, "passed") == set(CHECKS), str(report)


def test_an_endpoint_that_cannot_be_used_raises(reach):
    with pytest.raises(hf.AuthError):
        contract(reach(FakeEndpoint(api_key="right"), api_key="wrong"))


def test_an_endpoint_that_always_fails_passes_nothing_but_errors():
    report = run_contract(Flawless().script(Failure(500), repeat=True).client())
    assert having(report, "failed") == set(CHECKS) - {"errors"}


def test_no_mangled_reply_crashes_it():
    chance = random.Random(0)
    values = ["null", "[]", "{}", "7", '"x"', "[1]", "true", '{"a": []}', "-1.5"]

    def mangle(text):
        keys = list(re.finditer(r'"\w+": ', text))
        key = chance.choice(keys)
        end = json.JSONDecoder().raw_decode(text, key.end())[1]
        return text[: key.end()] + chance.choice(values) + text[end:]

    for _ in range(15):
        assert having(run_contract(faulty(response=mangle)), "failed")


def test_a_servers_text_is_escaped_and_the_key_redacted():
    said = '\x1b[2J\x00 ]]><a b="\u202e\n my-secret-key'
    client = Flawless(model="m\x1b[0m\x00").script(said, repeat=True).client(api_key="my-secret-key")
    report = run_contract(client)
    table, xml = str(report), report.to_junit()
    assert len(table.split("\n")) == len(CHECKS) + 4
    assert all(line.isprintable() for line in table.split("\n"))
    assert len(ElementTree.fromstring(xml).findall(".//failure")) == len(having(report, "failed")) > 0
    assert "my-secret" not in table + xml + json.dumps(report.to_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"only": ["seed"]}, "seeds"), ({"skip": CHECKS}, "no check"), ({"max_tokens": 2}, "at least 16")],
)
def test_mistakes(options, message):
    fake = FakeEndpoint()
    with pytest.raises(hf.UsageError, match=message):
        run_contract(fake.async_client(), **options)
    with pytest.raises(hf.UsageError, match="Client"):
        run_contract(fake)


def test_a_constraint_that_is_refused_only_in_a_batch_fails():
    left = [3]

    def answer(body):
        if "response_format" in body and left[0]:
            left[0] -= 1
            return Failure(400, "A grammar cannot be batched")
        return None

    (check,) = run_contract(faulty(answer=answer), only="concurrency").checks
    assert (check.status, "batched" in check.evidence) == ("failed", True)


class ClosesIdleConnections(Flawless):
    """Closes every kept-alive connection at the worst moment: as the next request arrives on it."""

    def __init__(self):
        super().__init__()
        self.closed_on = []
        self._connection = threading.local()  # each has a thread of its own

    def _answer(self, request):
        if request.method == "POST" and vars(self._connection):
            self.closed_on.append(request.body)
            return Answer([CUT], None)
        self._connection.used = True
        return super()._answer(request)


@pytest.mark.all_modes
def test_a_stale_connection_fails_no_check(connect):
    with ClosesIdleConnections() as fake:
        report = contract(connect(fake.url, max_retries=0))
    assert having(report, "passed") == set(CHECKS), str(report)
    assert fake.closed_on
    assert report.requests == len(fake.requests) - len(fake.closed_on)


def test_a_pool_full_of_stale_connections_fails_no_check():
    together = threading.Barrier(3, timeout=120)

    def answer_together(request):
        together.wait()
        return "Hi"

    with ClosesIdleConnections() as fake, hf.Client("m", base_url=fake.url, max_retries=0) as client:
        fake.script(*[answer_together] * 3)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(client.chat, "abc"))
        assert run_contract(client, only="errors").ok
    assert fake.closed_on.count(fake.closed_on[0]) >= 3


@pytest.mark.all_modes
def test_a_server_that_drops_a_request_fails_its_check(connect):
    def drop_schemas(request):
        return Reply(cut_after=0) if "response_format" in request.body else Reply()

    with Flawless().script(drop_schemas, repeat=True) as fake:
        (check,) = contract(connect(fake.url), only="schema").checks
    assert (check.status, "No answer from" in check.evidence) == ("failed", True)


def test_a_request_that_is_dropped_only_once_is_not_sent_again():
    fake = Flawless().script("Hi", Reply(), Reply(), Reply(cut_after=0))
    with fake, hf.Client(fake.url) as client:
        report = run_contract(client, only=["usage", "schema"])
    assert (having(report, "failed"), len(fake.requests)) == ({"schema"}, 4)
