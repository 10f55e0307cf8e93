import json
import re
import shlex
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from hfclient.cli import main
from hfclient.testing import FakeEndpoint
from hfclient.testing.contract.run import CHECKS
from tests.support.parts import ROOT

MANUAL = (ROOT / "docs" / "checking.md").read_text(encoding="utf-8")


@pytest.fixture
def old_tgi():
    with FakeEndpoint("tgi", version="2.0.4") as fake:
        yield fake


def check(fake, *arguments):
    return CliRunner().invoke(main, ["check", "--base-url", fake.url, *arguments])


def test_a_table(old_tgi):
    result = check(old_tgi)
    assert result.exit_code == 1
    assert re.search(r"(?m)^finish_reasons +failed +.*'eos_token'", result.stdout)
    assert re.search(r"\d+ requests spent \d+ tokens", result.stdout)


def test_json_and_a_choice_of_checks(old_tgi):
    result = check(
        old_tgi,
        "--format",
        "json",
        "--only",
        "seeds",
        "--only",
        "regex",
        "--only",
        "usage",
        "--skip",
        "usage",
    )
    report = json.loads(result.stdout)
    assert [(one["name"], one["status"]) for one in report["checks"]] == [
        ("seeds", "passed"),
        ("regex", "unsupported"),
    ]
    assert (result.exit_code, report["ok"], report["requests"]) == (0, True, len(old_tgi.requests))


def test_the_manuals_workflow_command():
    (line,) = re.findall(r"run: hfclient (.*) > contract.xml", MANUAL)
    with FakeEndpoint("vllm", api_key="the-right-key") as fake:
        arguments = shlex.split(line.replace("$URL", fake.url))
        result = CliRunner().invoke(main, arguments, env={"HFCLIENT_API_KEY": "the-right-key"})
    (suite,) = ElementTree.fromstring(result.stdout_bytes)
    assert (result.exit_code, suite.get("tests"), suite.get("failures")) == (1, str(len(CHECKS)), "1")
    assert [case.get("name") for case in suite.iterfind("testcase[failure]")] == ["reply_shape"]


def test_an_endpoint_that_cannot_be_used_is_one_line():
    with FakeEndpoint(api_key="the-right-key") as fake:
        result = check(fake, "--format", "json")
    assert (result.exit_code > 1, result.stdout, result.stderr.count("\n")) == (True, "", 1)


def test_the_manual_lists_every_check():
    assert [name for name in CHECKS if not re.search(rf"(?m)^\|[^|]*`{name}`", MANUAL)] == []
