"""The manual's shell examples run, and print what a comment on the next line shows (`...` is any text).

Those of `serve` and `check` have tests of their own.
"""

import json
import re
import shlex
import shutil

import pytest

from hfclient.testing import FakeEndpoint
from tests.cli.support import PERSON
from tests.support.parts import ROOT

EXAMPLE = re.compile(r"(?m)^(hfclient (?:chat|generate|wait|batch|embed) .*)(?:\n# (.*))?")
EXAMPLES = [
    (line, shown)
    for page in ("README.md", "docs/command-line.md")
    for line, shown in EXAMPLE.findall((ROOT / page).read_text("utf-8"))
    if "--local" in line or "$URL" in line
]


@pytest.mark.usefixtures("reuse_smol")
def test_the_tutorials_command(hfclient, tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text("utf-8").replace("\\\n", "")
    ((line, shown),) = re.findall(r"(?m)^(hfclient .*)\n((?:# .*\n)+)", page)
    shutil.copytree(ROOT / "examples/emails", tmp_path / "examples/emails")
    result = hfclient(*shlex.split(line)[1:])
    pattern = ".+".join(map(re.escape, re.sub("(?m)^# ", "", shown).split("...")))
    assert result.exit_code == 1
    assert re.fullmatch(pattern, result.stderr), result.stderr
    schema = (ROOT / "examples/emails/ticket.py").read_text("utf-8")
    assert schema[schema.index("class Ticket") :] in page


def test_some_examples_show_their_output():
    assert sum(bool(shown) for _, shown in EXAMPLES) >= 3


@pytest.mark.parametrize(("line", "shown"), EXAMPLES, ids=[line.split()[1] for line, _ in EXAMPLES])
def test_a_shell_example(hfclient, tmp_path, line, shown):
    (tmp_path / "reviews.csv").write_text("review\nThe kettle is fine.\nToo loud.\n")
    for name in ("person.json", "rating.json"):
        (tmp_path / name).write_text(json.dumps(PERSON))
    with FakeEndpoint() as endpoint:
        command = re.split(r" [|&]+ ", line.replace("$URL", endpoint.url))[0]
        greedy = ["--temperature", 0] if "--local" in line else []
        result = hfclient(*shlex.split(command, comments=True)[1:], *greedy)
    assert result.exit_code == 0, result.output
    printed = (result.stdout or result.stderr).strip()
    if key := re.search(r"\| jq \.(\w+)", line):
        printed = json.dumps(json.loads(printed)[key[1]])
    assert re.fullmatch(".+".join(map(re.escape, (shown or "...").split("..."))), printed, re.DOTALL)
