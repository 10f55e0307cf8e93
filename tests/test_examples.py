"""Every example runs, and prints what it promises."""

import re
import runpy
import subprocess
import sys

import pytest

from hfclient.testing import FakeEndpoint, Reply
from tests.support.fake import chunk, events, native_stream
from tests.support.parts import ROOT, SENTENCE

PRINTS = {
    "resumable_batch.py": r"^What .*\? (red|green|blue) \(stored\)\n(What .*\n){2}$",
    "extract.py": r"(?s)late.\n {8}\^{8} person.*\(person='Ana Ruiz', city='Oslo', product='kettle'\)",
    "grammar_in_a_batch.py": r"Animals\(location='park'.*\n\d{4}\n.+",
    "cold_start.py": r"ModelLoading \(503\)\n(\[cold\]\n)+ there was\n",
    "tekken.py": r"Person\(name=.*, age=\d+\)",
    "finish_reason.py": r"stop \(the server said eos_token\)\n.*finish_reason",
    "forced_text.py": f"^{re.escape(SENTENCE)}\n$",
    "train_of_thought.py": r"^First, a whale is .+\nSecond, a fish is .+\nSo, .* The answer is (yes|no)\n$",
    "mcp_tools.py": r'^count_stock\(\{"product": "kettle"\}\) -> kettle: 12\n.*12 kettles.*\n$',
    "concurrent_tasks.py": r"(What .*\? (red|green|blue)\n){3}",
}
ARGUMENTS = {"extract.py": ["This is Ana Ruiz from Oslo. My kettle is late."], "mcp_tools.py": []}
# mcp_tools.py starts the server.
EXAMPLES = sorted(path for path in (ROOT / "examples").glob("*.py") if path.name != "mcp_server.py")


@pytest.mark.usefixtures("reuse_smol")
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example(path, server, monkeypatch, capfd):
    chat = events(chunk("Hello", "eos_token"))
    server.play_tgi("2.0.4").scale_to_zero(3)
    server.script(lambda seen: chat if "chat" in seen.path else native_stream(" there", " was"))
    monkeypatch.setattr(sys, "argv", [str(path), *ARGUMENTS.get(path.name, [server.url])])
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(PRINTS[path.name], capfd.readouterr().out)


def test_the_mcp_loop_feeds_errors_back_and_ends():
    calls = [Reply(tool_calls=[("count_stock", {"product": name})]) for name in ("lamp", "blender", "kettle")]
    with FakeEndpoint() as fake:
        fake.script(*calls)  # a model that never answers
        command = [sys.executable, "examples/mcp_tools.py", "--base-url", fake.url, "--max-turns", "3"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("\n"), done.stderr.partition(":")[0]) == (
        1,
        2,
        "OutputInvalid",
    )
    last = fake.requests[-1].body
    failure, result = [turn["content"] for turn in last["messages"] if turn["role"] == "tool"][-2:]
    assert re.match("Error: .*no product 'lamp'", failure)
    assert (result, last["tool_choice"]) == ("blender: 7", "none")
    assert last["tools"][0]["function"]["parameters"]["required"] == ["product"]
