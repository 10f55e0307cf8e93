"""`Image`: what it takes, what it refuses, and what a server is sent."""

import base64
import contextlib
import hashlib
import io
import json
import pickle
import random
import struct
import subprocess
import sys
import zlib

import PIL.Image
import pytest
from pydantic import BaseModel

from hfclient import BadRequest, Choice, Client, Image, OutputInvalid, Quoted, Unsupported, UsageError
from hfclient.testing import Failure, FakeEndpoint
from hfclient.types import images
from hfclient.types.images import headers, pixels
from tests.support.fake import document, says
from tests.support.parts import Person
from tests.support.telemetry import Collector
from tests.support.vision import asking, bomb, noise, saved

FORMATS = [
    ("PNG", {}),
    ("JPEG", {}),
    ("JPEG", {"progressive": True, "comment": b"\xff\xc0\xff\xd9" * 9}),
    ("GIF", {}),
    ("WEBP", {}),
    ("WEBP", {"lossless": True}),
    ("WEBP", {"xmp": b"<x/>"}),
]


@pytest.fixture(params=["with Pillow", "without Pillow"])
def install(request, monkeypatch):
    if request.param == "without Pillow":
        monkeypatch.setattr(images, "find_spec", lambda name: None)


def sent(messages, dialect="openai", **params):
    endpoint = FakeEndpoint(dialect, model="m")
    endpoint.client("m").chat(messages, **params)
    return endpoint.requests[-1].body["messages"]


def part(data, kind="png"):
    url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def seen_by_a_plain_server(image):
    """One that ignores EXIF and alpha, as llama.cpp's decoder does."""
    [picture] = sent(asking(image))[0]["content"]
    data = base64.b64decode(picture["image_url"]["url"].partition(",")[2])
    return PIL.Image.open(io.BytesIO(data)).convert("RGB")


@pytest.mark.usefixtures("install")
@pytest.mark.parametrize(("kind", "options"), FORMATS)
def test_a_file_goes_as_it_is_under_its_true_type(tmp_path, kind, options):
    data = saved(noise(0), kind, **options)
    (path := tmp_path / "wrong.bmp").write_bytes(data)
    for source in (path, str(path), data, bytearray(data), memoryview(data)):
        [message] = sent(asking("What is this?", Image(source)))
        assert message["content"] == [{"type": "text", "text": "What is this?"}, part(data, kind.lower())]
    assert repr(Image(path)) == f"<Image: image/{kind.lower()}, 48x32, {len(data):,} bytes>"


@pytest.mark.parametrize("dialect", ["openai", "tgi", "vllm", "sglang", "llamacpp", "ollama", "transformers"])
def test_every_server_gets_a_data_url(dialect):
    data = saved(noise(0, (300, 300)))  # as text, it would overflow the context
    assert sent(asking(Image(data)), dialect) == asking(part(data))


def test_pillow_is_neither_needed_nor_imported(tmp_path):
    (tmp_path / "a.png").write_bytes(saved(noise(0)))
    code = """
import sys, hfclient
assert "PIL" not in sys.modules
sys.modules["PIL"] = None
from hfclient.testing import FakeEndpoint
endpoint = FakeEndpoint()
endpoint.client("m").chat([{"role": "user", "content": [hfclient.Image(sys.argv[1])]}])
assert "data:image/png;base64,iVBOR" in str(endpoint.requests[-1].body)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.png"], check=True)


def variants():
    """Files as they are really saved, each with the picture that a viewer shows."""
    colour, grey = noise(0), noise(0).convert("L")
    for orientation, undo in {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 6: "ROTATE_90", 8: "ROTATE_270"}.items():
        (exif := PIL.Image.Exif())[0x0112] = orientation
        stored = colour.transpose(PIL.Image.Transpose[undo])
        yield f"PNG turned {orientation}", saved(stored, exif=exif), colour
    photo = saved(stored, "JPEG", exif=exif)
    yield "JPEG turned", photo, PIL.Image.open(io.BytesIO(photo)).transpose(PIL.Image.Transpose.ROTATE_90)
    yield "TIFF turned", saved(stored, "TIFF", exif=exif), colour
    ink = grey.point(lambda value: 255 * (value > 127))
    page = ink.point(lambda value: 255 - value)
    for mode in ("RGBA", "LA"):
        (drawing := PIL.Image.new(mode, ink.size)).putalpha(ink)
        yield f"black on transparent {mode}", saved(drawing), page
    indexed = PIL.Image.frombytes("P", ink.size, ink.point(lambda value: value // 255).tobytes())
    indexed.putpalette([1, 1, 1, 0, 0, 0])
    for kind in ("PNG", "GIF"):
        yield f"transparent palette {kind}", saved(indexed, kind, transparency=0), page
    yield "opaque alpha", saved(colour.convert("RGBA")), colour
    yield "palette", saved(colour.quantize()), colour.quantize()
    yield "1 bit", saved(ink.convert("1")), ink
    yield "CMYK", saved(colour.convert("CMYK"), "TIFF"), colour
    yield (
        "CMYK JPEG",
        saved(PIL.Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"),
        PIL.Image.new("RGB", (8, 8), "red"),
    )
    deep = b"".join(struct.pack("<H", 257 * value) for value in grey.tobytes())
    yield "16 bits", saved(PIL.Image.frombytes("I;16", grey.size, deep)), grey
    yield "16 bits, big-endian", saved(PIL.Image.frombytes("I;16B", grey.size, deep), "TIFF"), grey
    for kind in ("GIF", "PNG", "WEBP"):
        yield f"animated {kind}", saved(grey, kind, save_all=True, append_images=[ink], lossless=True), grey
    yield "BMP", saved(colour, "BMP"), colour
    yield "data after the end", saved(colour) + b"a video", colour


@pytest.mark.parametrize(("data", "shown"), [pytest.param(*rest, id=name) for name, *rest in variants()])
def test_a_picture_is_what_a_viewer_shows(data, shown):
    expected = shown.convert("RGB")
    for found in (
        seen_by_a_plain_server(Image(data)),
        seen_by_a_plain_server(Image(PIL.Image.open(io.BytesIO(data)))),
        pixels.decode(data, "It"),
    ):
        assert (found.size, found.tobytes()) == (expected.size, expected.tobytes())


def test_unreadable_exif_is_no_damage():
    data = saved(noise(0), exif=b"Exif\0\0junk")
    assert seen_by_a_plain_server(Image(data)).size == pixels.decode(data, "It").size == noise(0).size


def test_a_white_drawing_on_nothing_is_shown_on_black():
    drawing = PIL.Image.new("RGBA", (2, 1), (255, 255, 255, 0))
    drawing.putpixel((1, 0), (255, 255, 255, 255))
    assert seen_by_a_plain_server(Image(drawing)).tobytes() == bytes([0, 0, 0, 255, 255, 255])


def test_pixels_that_are_too_many_for_a_png_go_as_a_jpeg():
    photo = PIL.Image.frombytes("RGB", (3000, 2400), random.Random(0).randbytes(3000 * 2400 * 3))
    assert repr(Image(photo)).startswith("<Image: image/jpeg, 3000x2400")


def test_a_large_photograph_that_is_turned_stays_a_jpeg():
    (exif := PIL.Image.Exif())[0x0112] = 6
    photo = saved(PIL.Image.new("RGB", (2000, 1200), "red"), "JPEG", exif=exif)
    assert repr(Image(photo)).startswith("<Image: image/jpeg, 1200x2000")


@pytest.mark.usefixtures("install")
@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        (b"", "invalid_image", "is empty"),
        (b"<!DOCTYPE html>", "invalid_image", "not a PNG.*DOCTYPE"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "invalid_image", "not a PNG"),
        ("missing.png", "invalid_image", "'missing.png' cannot be read: No such file"),
        (".", "invalid_image", "directory"),
        ("a\0.png", "invalid_image", "null"),
        ("iVBOR" * 9999, "invalid_image", "too long"),
        (None, "invalid_image", "not NoneType"),
        (io.BytesIO(), "invalid_image", "open file"),
        ("https://example.invalid/a.png", "image_is_url", "fetches none"),
        ("file:///a.png", "image_is_url", "fetches none"),
        ("data:image/png;base64," + "A" * 9999, "image_is_url", "Pass its bytes"),
        (bomb(9000), "limit_exceeded", "80,000,000 pixels"),
        (bomb(2**31 - 1), "limit_exceeded", "80,000,000 pixels"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_what_is_no_picture(source, code, words):
    with pytest.raises(UsageError, match=words) as caught:
        Image(source)
    assert (caught.value.code, bool(caught.value.hint)) == (code, True)
    assert len(str(caught.value)) < 400


def test_what_only_pillow_can_refuse():
    closed = PIL.Image.open(io.BytesIO(saved(noise(0))))
    closed.close()
    wide = bytearray(saved(noise(0), "BMP"))
    wide[18:26] = struct.pack("<II", 20_000, 20_000)
    whole = saved(noise(0))
    for source, words in [
        (saved(noise(0), "TIFF", save_all=True, append_images=[noise(1)]), "several pages"),
        (whole[:60] + zlib.compress(b"other") + whole[-12:], "damaged"),
        (bytes(wide), "80,000,000 pixels"),
        (PIL.Image.new("1", (9000, 9000)), "80,000,000 pixels"),
        (PIL.Image.new("F", (8, 8)), "32-bit"),
        (PIL.Image.new("RGB", (0, 8)), "empty"),
        (closed, "still open"),
    ]:
        with pytest.raises(UsageError, match=words):
            Image(source)


@pytest.mark.usefixtures("install")
def test_the_limits_on_bytes_and_count(tmp_path):
    with (path := tmp_path / "huge.png").open("wb") as file:
        file.write(saved(noise(0)))
        file.truncate(2**36)  # sparse, and too large to read
    for source in (path, bytes(21 << 20)):
        with pytest.raises(UsageError, match="20,971,520 bytes"):
            Image(source)
    picture = Image(saved(noise(0, (2, 2))))
    assert len(sent(asking(*[picture] * 200))[0]["content"]) == 200
    with pytest.raises(UsageError, match="200 pictures"):
        sent(asking(*[picture] * 100) + asking(*[picture] * 101))
    with pytest.raises(UsageError, match="in base64, is over the limit of 256,000,000 characters"):
        sent(asking(*[Image(saved(noise(0)).ljust(20 << 20))] * 200))


@pytest.mark.usefixtures("install")
@pytest.mark.parametrize(("kind", "options"), FORMATS)
def test_a_cut_file_is_refused_and_a_changed_one_raises_nothing_else(kind, options):
    rng = random.Random(0)
    data = saved(noise(0, (9, 7)), kind, **options)
    for length in range(1, len(data), 3):
        with pytest.raises(UsageError, match="cut short|not a PNG"):
            Image(data[:length])
    for _ in range(100):
        changed = bytearray(data)
        changed[rng.randrange(min(len(data), 200))] = rng.randrange(256)
        with contextlib.suppress(UsageError):
            repr(Image(changed))
    for _ in range(10):
        size = rng.randint(1, 700), rng.randint(1, 20)
        assert headers.read_header(saved(noise(0, size), kind, **options))[1:] == (*size, True)


def test_it_is_a_value(tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := saved(noise(0)))
    image = Image(path)
    path.unlink()
    copy = pickle.loads(pickle.dumps(image))
    assert {image, copy, Image(data), Image(noise(1))} == {image, Image(noise(1))} != {image}
    assert sent(asking(copy)) == asking(part(data))


def test_where_it_may_stand():
    image = Image(data := saved(noise(0)))
    for content in (image, (image,)):
        assert sent([{"role": "user", "content": content}]) == asking(part(data))
    result = {"role": "tool", "tool_call_id": "1"}
    assert sent([result | {"content": ["Taken.", image]}])[0]["content"] == [
        {"type": "text", "text": "Taken."},
        part(data),
    ]
    assert sent([result | {"content": ["a", "b"]}])[0]["content"] == '["a", "b"]'
    for messages, words in [
        (["What is this?", image], '"content": .text, Image'),
        (asking(noise(0)), "pass it as hfclient.Image"),
        (asking(data), "pass it as hfclient.Image"),
        (asking({"type": "image", "image": image}), "directly in a message"),
    ]:
        with pytest.raises(UsageError, match=words):
            sent(messages)


def test_ollama_is_asked_whether_its_model_sees(client, server):
    server.play("library", {"/api/version": {"version": "0.24.0"}})
    server.script(*(document({"capabilities": [name]}) for name in ("completion", "vision")), says("A cat."))
    with pytest.raises(Unsupported, match="m reads only text"):
        client.chat(messages := asking(Image(noise(0))))
    assert [client.chat(messages).text for _ in range(2)] == ["A cat."] * 2
    assert [seen.path for seen in server.posts] == ["/api/show"] * 2 + ["/v1/chat/completions"] * 2


@pytest.mark.servers
def test_llama_server_refuses_a_picture_for_a_text_model_once(llama_url, caplog):
    with Client(llama_url) as client, pytest.raises(BadRequest, match="image input"):
        client.chat(asking(Image(noise(0))))
    assert "Trying again" not in caplog.text


def test_streams_retries_and_fallbacks_keep_the_picture(connect):
    messages = asking(Image(data := saved(noise(0))))
    with FakeEndpoint().script(Failure(500), repeat=True) as down, FakeEndpoint() as spare:
        spare.script("No JSON", '{"name": "Ana", "age": 31}', "A cat.")
        client = connect("m", base_url=down.url, max_retries=0, fallbacks=[connect("m", base_url=spare.url)])
        assert client.chat(messages, response_format=Person, validation_retries=1).parsed.age == 31
        assert client.chat_stream(messages).final().text == "A cat."
    bodies = [request.body for request in spare.requests if request.body]
    assert [body["messages"][0] for body in bodies] == asking(part(data)) * 3


def test_a_picture_is_not_text(monkeypatch):
    class Note(BaseModel):
        word: Quoted[str]

    collector, endpoint = Collector(monkeypatch), FakeEndpoint()
    client = endpoint.script('{"word": "Oslo"}', '{"word": "image/png"}').client(
        "m", instrument=True, tokens_per_minute=5000
    )
    messages = asking(Image(noise(0, (300, 300))), "In Oslo")
    assert client.chat(messages, response_format=Note).evidence["/word"].span == (3, 7)
    with pytest.raises(OutputInvalid):
        client.chat(messages, response_format=Note)
    assert endpoint.requests[-1].at < 30  # as text, the picture would use up many minutes' tokens
    assert len(collector.calls) == 2
    assert "iVBOR" not in collector.everything()


def test_examples_may_have_pictures():
    cat, dog = saved(noise(0)), saved(noise(1))
    examples = [(Image(cat), "cat"), ([Image(dog), "It barks."], "dog"), ("It purrs.", "cat")]
    params = {"examples": examples, "response_format": Choice(["cat", "dog"])}
    barks = [part(dog), {"type": "text", "text": "It barks."}]
    turns = sent(asking(Image(cat)), **params)
    assert [turn["content"] for turn in turns] == [
        [part(cat)],
        "cat",
        barks,
        "dog",
        "It purrs.",
        "cat",
        [part(cat)],
    ]
    assert sent(asking(Image(cat), "Who barks?"), **params, max_examples=1)[0]["content"] == barks
    examples[0] = Image(dog), "cat"  # sets of examples are cached
    assert sent("Hi", **params)[0]["content"] == [part(dog)]


def test_a_checkpoint_follows_a_pictures_content(tmp_path):
    path, checkpoint, client = tmp_path / "a.png", tmp_path / "run.jsonl", FakeEndpoint().client("m")

    def resumed(**params):
        rows = [asking("Hi", Image(path)), asking("Hi", Image(noise(5))), asking("Hi", "there")]
        return [item.resumed for item in client.batch(rows, checkpoint=checkpoint, progress=False, **params)]

    shown = {"examples": [(Image(noise(3)), "A cat.")]}
    path.write_bytes(saved(noise(0)))
    assert resumed(**shown) == [False] * 3
    assert resumed(**shown) == [True] * 3
    path.write_bytes(saved(noise(1)))
    assert resumed(**shown) == [False, True, True]
    with pytest.raises(UsageError, match="other settings"):
        resumed(examples=[(Image(noise(4)), "A cat.")])
    # Version 1 took strings in a list as they were.
    written = json.dumps(asking("Hi", "there"), sort_keys=True, separators=(",", ":"))
    assert hashlib.sha256(written.encode()).hexdigest()[:32] in checkpoint.read_text()
