"""Record a release for test_release.py.

At the release's commit: python -m tests.release.record tests/data/releases/COMMIT
"""

import base64
import errno
import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import httpx

import hfclient
from hfclient.batch.lines import DiskError
from hfclient.testing import Failure, FakeEndpoint, Reply, run_contract
from tests.release import stored, surface


def raised(*script, client=None, **params):
    with FakeEndpoint().script(*script, repeat=True).client("m", **(client or {})) as connected:
        try:
            connected.chat("Hi", **params)
        except hfclient.HFClientError as error:
            return error
    raise AssertionError("The call succeeded.")


def errors():
    def hang_up(request):
        raise httpx.ConnectError("refused")

    unreachable = {"base_url": "http://127.0.0.1", "max_retries": 0}
    unreachable["http_client"] = httpx.Client(transport=httpx.MockTransport(hang_up))
    overflow = "This model's maximum context length is 10 tokens. The prompt has 20 input tokens."
    fallback = FakeEndpoint().script(Failure(500, "Down"), repeat=True).client("other")
    return [
        *(raised(Failure(status, "No")) for status in (400, 401, 402, 404, 500)),
        raised(httpx.Response(302, headers={"location": "/there", "x-request-id": "r1"})),
        raised(Failure(400, overflow)),
        raised(Failure(400, "The endpoint is paused")),
        raised(Failure(429, "Slow down", retry_after=2)),
        raised(Failure(503, "Loading model")),
        raised(Failure(503, "Loading model"), client={"wait_for_model": False}),
        raised(Failure(503, "Loading model"), client={"deadline": 5}),
        raised(Failure(500, "Down"), client={"fallbacks": [fallback]}),
        raised("Hi", client=unreachable),
        raised(httpx.Response(200, json={"choices": 1})),
        raised(Reply("Half an ans", finish_reason="abort")),
        raised({"city": 1}, response_format=stored.Ticket),
        raised({"city": "Oslo"}, response_format=stored.Ticket, max_tokens=2),
        raised("Hi", temperature=-1),
        raised("Hi", response_format=hfclient.Regex("a")),
        hfclient.EndpointFailed("The endpoint failed to start.", status=400),
        hfclient.HFClientError("The root."),
        DiskError(errno.ENOSPC, "The checkpoint cannot be written."),
    ]


def results():
    statuses = []
    client = FakeEndpoint("vllm").cold_start(2).client("m", on_status=statuses.append)
    called = client.chat("Hi", tools=[stored.weather], tool_choice="required")
    return [
        called,
        called.message,
        client.chat("Hi", response_format=stored.Ticket, n=2, logprobs=True),
        FakeEndpoint("vllm").script(Reply("Yes", reasoning="Hm")).client("m").chat("Hi"),
        client.text_generation("Hi", response_format=list[int], logprobs=True),
        list(client.chat_stream("Hi", tools=[stored.weather], tool_choice="required")),
        list(FakeEndpoint("tgi").client().text_generation_stream("Hi", max_tokens=2).tokens()),
        list(client.batch(["Hi", 1], progress=False)),
        client.wait_until_ready(),
        statuses[0],
        hfclient.check_schema({"type": "array", "uniqueItems": True}, dialect="openai"),
        run_contract(client),
        [hfclient.Regex("a"), hfclient.Choice(["a"]), hfclient.Grammar('root ::= "a"')],
        [hfclient.Write("a"), hfclient.Generate([1]), hfclient.LocalOptions(max_batch=2)],
        client.embed(["Hi", "Tromsø"]),
        client.rerank("kettle", ["A cat", "A kettle"]),
        FakeEndpoint("vllm")
        .script({"city": "Oslo"})
        .client("m")
        .chat("In Oslo", response_format=stored.Place),
    ]


def record(folder):
    def save(name, lines):
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        (folder / name).write_text(text, encoding="utf-8")

    (folder / "checkpoints").mkdir(parents=True)
    for part in (surface.names, surface.commands, surface.routes):
        save(f"{part.__name__}.jsonl", part().items())
    values = [*results(), *errors()]
    save(
        "pickles.jsonl", [[base64.b64encode(pickle.dumps(one)).decode(), stored.view(one)] for one in values]
    )
    answers = {}
    with FakeEndpoint("vllm", model="org/m") as endpoint, tempfile.TemporaryDirectory() as scratch:
        for name in stored.BATCHES:
            items = stored.run_batch(name, endpoint, Path(scratch, f"{name}.jsonl"))
            for item in items:
                item.result.meta.headers = {}  # which a checkpoint leaves out
            answers[name] = stored.view([item.result for item in items])
        answers["command"] = stored.run_command(endpoint, Path(scratch))
        for name in answers:
            shutil.copy(Path(scratch, f"{name}.jsonl"), folder / "checkpoints")
        answers["embed"] = stored.run_embed_command(Path(scratch))
        shutil.copy(Path(scratch, "embed.sqlite"), folder / "checkpoints")
    save("answers.jsonl", answers.items())


if __name__ == "__main__":
    record(Path(sys.argv[1]))
