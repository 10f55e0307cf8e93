"""Every example runs, and prints what it promises."""

import re
import runpy
import sys

import pytest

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
    "concurrent_tasks.py": r"(What .*\? (red|green|blue)\n){3}",
}


@pytest.mark.usefixtures("reuse_smol")
@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example(path, server, monkeypatch, capsys):
    chat = events(chunk("Hello", "eos_token"))
    server.play_tgi("2.0.4").scale_to_zero(3)
    server.script(lambda seen: chat if "chat" in seen.path else native_stream(" there", " was"))
    argument = "This is Ana Ruiz from Oslo. My kettle is late." if path.name == "extract.py" else server.url
    monkeypatch.setattr(sys, "argv", [str(path), argument])
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(PRINTS[path.name], capsys.readouterr().out)
