"""Programs written for a release keep working, and what they stored still opens.

tests/data/releases holds what record.py saw at each release. If a test here fails, mend the code, and never
the recording.
"""

import base64
import contextlib
import json
import pickle
import shutil
import sqlite3

import pytest

import hfclient
from hfclient.testing import FakeEndpoint
from tests.release import stored, surface
from tests.support.parts import ROOT

RELEASES = sorted((ROOT / "tests/data/releases").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def recorded(release, name):
    return list(map(json.loads, (release / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()))


def losses(then, now, path=""):
    """Where `now` lacks or changes something of `then`. It may add keys."""
    if not (isinstance(then, dict) and isinstance(now, dict)):
        return [] if then == now else [f"{path}: was {then!r}, is {now!r}"]
    return [loss for key in then for loss in losses(then[key], now.get(key, "gone"), f"{path}/{key}")]


def test_losses_allow_additions_only():
    assert losses({"a": {"b": 1}}, {"a": {"b": 1, "c": 2}, "d": 3}) == []
    assert losses({"a": {"b": 1, "c": None}}, {"a": {"b": 2}}) == [
        "/a/b: was 1, is 2",
        "/a/c: was None, is 'gone'",
    ]


@pytest.mark.parametrize("part", [surface.names, surface.commands, surface.routes])
def test_the_surface_only_grows(release, part):
    assert losses(dict(recorded(release, part.__name__)), json.loads(json.dumps(part()))) == []


def test_pickles_open_whole_and_pickle_again(release):
    classes = set()
    for data, then in recorded(release, "pickles"):
        value = pickle.loads(base64.b64decode(data))
        assert losses(then, stored.view(value)) == []
        assert losses(then, stored.view(pickle.loads(pickle.dumps(value)))) == []
        classes |= {kind.__name__ for kind in type(value).__mro__}
    names = dict(recorded(release, "names"))
    errors = {name.split(".")[-1] for name in names if "HFClientError" in names[name].get("bases", ())}
    assert len(errors) >= 20
    assert errors | {hfclient.HFClientError.__name__} <= classes


def test_pickled_local_options_get_the_defaults_of_later_fields(release, small_folder):
    values = [pickle.loads(base64.b64decode(data)) for data, _ in recorded(release, "pickles")]
    listed = [one for value in values if isinstance(value, list) for one in value]
    (options,) = [one for one in listed if isinstance(one, hfclient.LocalOptions)]
    assert options == hfclient.LocalOptions(max_batch=2, quantize=None)
    with hfclient.Client(small_folder, backend="local", local=options) as client:
        assert client.chat("Hi", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("name", stored.BATCHES)
def test_checkpoints_resume_without_a_request(release, name, tmp_path):
    shutil.copy(release / "checkpoints" / f"{name}.jsonl", tmp_path)
    endpoint = FakeEndpoint("vllm", model="org/m")
    items = stored.run_batch(name, endpoint, tmp_path / f"{name}.jsonl")
    assert [item.resumed for item in items] == [True, True]
    assert endpoint.requests == []
    assert (
        losses(dict(recorded(release, "answers"))[name], stored.view([item.result for item in items])) == []
    )


def test_the_commands_checkpoint_resumes_without_a_request(release, tmp_path):
    shutil.copy(release / "checkpoints/command.jsonl", tmp_path)
    with FakeEndpoint("vllm", model="org/m") as endpoint:
        assert stored.run_command(endpoint, tmp_path) == dict(recorded(release, "answers"))["command"]
    assert endpoint.requests == []


@pytest.mark.parametrize(
    "release",
    [one for one in RELEASES if (one / "checkpoints/embed.sqlite").exists()],
    ids=lambda path: path.name,
)
def test_the_embed_checkpoint_gives_its_vectors_and_gains_none(release, tmp_path):
    shutil.copy(release / "checkpoints/embed.sqlite", tmp_path)
    vectors = dict(recorded(release, "answers"))["embed"]
    assert stored.run_embed_command(tmp_path) == vectors
    with contextlib.closing(sqlite3.connect(tmp_path / "embed.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM vectors").fetchone() == (len(vectors),)
