"""Batches on the local engine, and on a real server."""

import itertools
import json
import shutil
from concurrent.futures import Future

import pytest

from hfclient import Choice, Client, ContextOverflow, HFClientError, LocalOptions, Unsupported, UsageError
from tests.batch.parts import prompts, run
from tests.support.parts import Person


@pytest.mark.all_modes
def test_more_rows_are_in_flight_than_the_engines_batch_holds(connect, small_folder, monkeypatch):
    """So that a request is ready for each freed place. The default for servers is fewer than these 20."""
    from local_backend.backend import LocalBackend

    numbers, enough, unpatched = itertools.count(1), Future(), LocalBackend.run

    async def run_when_enough_have_come(backend, request, context):
        if next(numbers) == 21:
            enough.set_result(None)
        assert await context.runtime.wait(enough, 60)
        return await unpatched(backend, request, context)

    monkeypatch.setattr(LocalBackend, "run", run_when_enough_have_come)
    client = connect(small_folder, backend="local", local=LocalOptions(max_batch=20))
    items = run(client, prompts(60), max_tokens=5, temperature=0)
    assert [item.error for item in items] == [None] * 60
    assert items[7].result.text == client.chat("row 7", max_tokens=5, temperature=0).text


def test_locally_a_bad_row_fails_alone_and_a_bad_setting_or_model_stops_the_run(small_folder, tmp_path):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    with Client(small_folder, backend="local") as client:
        items = run(client, ["a", "long " * 20_000, picture, "z"], response_format=Choice(["yes", "no"]))
        assert [type(item.error) for item in items] == [type(None), ContextOverflow, Unsupported, type(None)]
        with pytest.raises(Unsupported, match="extra_body"):
            run(client, prompts(3), extra_body={"a": 1})
    with Client(tmp_path, backend="local") as client, pytest.raises(HFClientError):
        run(client, prompts(3))


def test_a_folder_is_known_by_its_weights(small_folder, tmp_path):
    def attempt(folder):
        with Client(folder, backend="local") as client:
            return run(client, ["a"], max_tokens=2, checkpoint=tmp_path / "c")[0].resumed

    assert not attempt(small_folder)
    moved = shutil.copytree(small_folder, tmp_path / "moved")
    assert attempt(moved)
    retemplated = shutil.copytree(small_folder, tmp_path / "retemplated")
    (retemplated / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(UsageError, match="another model"):
        attempt(retemplated)
    weights = (moved / "model.safetensors").read_bytes()
    (moved / "model.safetensors").write_bytes(weights[: len(weights) // 2].ljust(len(weights), b"\0"))
    with pytest.raises(UsageError, match="another model"):
        attempt(moved)


@pytest.mark.parametrize(("first", "other"), [(None, "int8"), ("int8", None)])
def test_quantized_and_lossless_answers_never_share_a_checkpoint(small_folder, tmp_path, first, other):
    def attempt(quantize):
        options = LocalOptions(device="cpu", quantize=quantize)
        with Client(small_folder, backend="local", local=options) as client:
            return run(client, ["a"], max_tokens=2, checkpoint=tmp_path / "c")[0].resumed

    assert [attempt(first), attempt(first)] == [False, True]
    header = json.loads((tmp_path / "c").read_text().splitlines()[0])
    assert ("quantize" in header["settings"]) == (first is not None)
    with pytest.raises(UsageError, match=r"other settings \('quantize'\)") as caught:
        attempt(other)
    assert caught.value.code == "checkpoint_mismatch"


def test_a_real_server_resumes(llama_url, tmp_path):
    rows = ["Ana is 31 years old.", "Bo is 7 years old.", "Cy is 58 years old."]
    settings = {"response_format": Person, "temperature": 0, "max_tokens": 60, "checkpoint": tmp_path / "c"}
    with Client(llama_url) as client:
        first, second = run(client, rows[:2], **settings), run(client, rows, **settings)
    assert [item.resumed for item in second] == [True, True, False]
    assert [item.result.parsed for item in second[:2]] == [item.result.parsed for item in first]
    assert isinstance(second[2].result.parsed, Person)
