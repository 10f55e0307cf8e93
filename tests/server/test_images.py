"""Pictures through the server: data URLs within the limits, and nothing that names a place."""

import base64
import json
import random

import pytest

from hfclient import BadRequest, Client, Image
from hfclient.server.body import PictureBytes
from hfclient.server.config import MIB
from tests.server.helpers import CHAT, KEY, error_message, post
from tests.support.fake import says
from tests.support.served import served
from tests.support.vision import asking, bomb, noise, save_vision_model, saved


def inline(data):
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"},
    }


def test_a_picture_of_the_largest_size_passes_the_gateway(url, upstream):
    upstream.script(says("A cat."))
    data = saved(noise(0)).ljust(20 * MIB, b"\0")
    with Client("org/m", base_url=url) as client:
        assert client.chat(asking(Image(data))).text == "A cat."
    assert upstream.seen[-1].body["messages"] == asking(inline(data))


def test_the_limits(url, upstream):
    small = inline(saved(noise(0, (2, 2))))
    for content, status, words in [
        ([inline(bomb(9000))], 400, "Picture 1 is over the limit of 80,000,000 pixels"),
        ([small, inline(bytes(20 * MIB + 1))], 400, "Picture 2 is over the limit of 20,971,520 bytes"),
        ([small] * 201, 400, "200 pictures"),
        ([small, {"type": "text", "text": "a" * 4 * MIB}], 413, "4,194,304 bytes"),
    ]:
        assert words in error_message(post(url, CHAT, messages=asking(*content)), status)
    assert not upstream.seen


def test_pictures_have_only_their_own_room(gateway):
    url = gateway(config={"max_body": 1000, "picture_room": 5000})
    assert "5,000 more for pictures" in error_message(
        post(url, CHAT, messages=asking(inline(bytes(4600)))), 413
    )


def test_pictures_are_counted_wherever_a_body_is_cut():
    rng, parts = random.Random(0), [inline(bytes(size)) for size in (0, 30, 300)]
    text = {"type": "text", "text": json.dumps(parts)}
    for indent in (None, 2):
        body = json.dumps(asking(text, *parts, text), indent=indent).encode()
        for _ in range(50):
            pictures, ends = PictureBytes(), [*sorted(rng.sample(range(len(body)), rng.randrange(200))), None]
            counts = [pictures.count(bytearray(body[:end])) for end in ends]
            assert counts[-1] == 440 + 3 * len("/png;base64,")


def test_a_local_model_sees_data_urls_and_opens_nothing(tmp_path, server):
    save_vision_model(tmp_path, "Llava")
    noise(0).save(path := tmp_path / "a.png")
    params = {"max_tokens": 4, "temperature": 0, "logprobs": True}
    with served(tmp_path, backend="local") as url, Client("m", base_url=url) as client:
        scores = [
            client.chat(asking(Image(source)), **params).choices[0].logprobs.content[0].logprob
            for source in (path, noise(0), noise(1))
        ]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3) != scores[2]
        for place in (f"{server.url}/a.png", path.as_uri(), str(path)):
            for part in (
                {"type": "image_url", "image_url": {"url": place}},
                *({"type": "image", key: place} for key in ("url", "path", "image")),
            ):
                error_message(post(url, CHAT, messages=asking(part)), 400)
        assert "not a PNG" in error_message(post(url, CHAT, messages=asking(inline(bytes(path)))), 400)
    assert not server.seen


def test_a_text_model_says_so(local_url):
    with (
        Client("m", base_url=local_url, api_key=KEY) as client,
        pytest.raises(BadRequest, match="only text"),
    ):
        client.chat(asking(Image(noise(0))))
