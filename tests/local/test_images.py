"""Pictures on the local backend, held to transformers' own processor and forward pass."""

import base64
import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import huggingface_hub
import PIL.Image
import pytest
import safetensors.torch
import torch
import transformers
from pydantic import BaseModel, Field

import hfclient as hf
from benchmarks.gpu.rehearsal import rehearsal
from hfclient import Choice, Client, Image, LocalOptions, Quoted
from local_backend.engine.scheduler import Scheduler
from local_backend.kernels.cuda.graphs import CUDAGraphRunner
from local_backend.runners import selection
from local_backend.vision import pictures
from local_backend.vision.model import VisionModel
from tests.support.parts import Person, Say, weather
from tests.support.vision import asking, bomb, noise, save_vision_model, saved

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = {"temperature": 0, "logprobs": True, "max_tokens": 6}
PAGED = {
    "Idefics3": True,
    "Llava": True,
    "Gemma3": False,
    "Qwen2VL": False,
    "Qwen3VL": False,
    "Recurrent": False,
}

pytestmark = pytest.mark.filterwarnings("ignore:.*one request at a time")


class Vision(NamedTuple):
    """A client, and transformers' model and processor of the same weights."""

    client: Client
    model: object
    processor: object
    folder: object = None

    def chat(self, *content, **params):
        parts = [part if isinstance(part, str) else Image(part) for part in content]
        return self.client.chat(asking(*parts), **GREEDY | params)

    def inputs(self, content, reply=""):
        parts = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in content
        ]
        text = self.processor.apply_chat_template(asking(*parts), add_generation_prompt=True) + reply
        shown = [part for part in content if not isinstance(part, str)]
        return self.processor(
            text=[text], images=[shown] if shown else None, add_special_tokens=False, return_tensors="pt"
        )

    def assert_as_generate(self, result, *content):
        inputs, count = self.inputs(content), result.usage.completion_tokens
        output = self.model.generate(
            **inputs, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        expected = [float(logits.log_softmax(-1).max()) for logits in output.logits]
        found = [token.logprob for token in result.choices[0].logprobs.content]
        assert result.usage.prompt_tokens == inputs["input_ids"].shape[1]
        assert found
        assert found == pytest.approx(expected[: len(found)], abs=1e-3)

    @torch.inference_mode()
    def next_logprobs(self, *content, reply=""):
        return self.model(**self.inputs(content, reply)).logits[0, -1].log_softmax(-1)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    loaded = {}
    with contextlib.ExitStack() as stack:

        def get(family, **options):
            if (key := (family, *options.items())) not in loaded:
                model, processor = save_vision_model(folder := tmp_path_factory.mktemp(family), family)
                client = stack.enter_context(Client(folder, backend="local", local=LocalOptions(**options)))
                client.chat(asking(Image(noise("first"))), max_tokens=1)  # the self-check
                loaded[key] = Vision(client, model, processor, folder)
            return loaded[key]

        yield get


@pytest.fixture(params=["Idefics3", "Qwen3VL"])
def vision(request, load):
    """One whose pictures are in the paged cache, and one that transformers runs."""
    return load(request.param)


@pytest.fixture
def tower_runs(monkeypatch):
    runs, call = [], VisionModel.call

    def counting(self, tokens, inputs, *rest):
        if "pixel_values" in inputs:
            runs.append(len(tokens))
        return call(self, tokens, inputs, *rest)

    monkeypatch.setattr(VisionModel, "call", counting)
    return runs


def cached(result):
    return result.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("family", PAGED)
def test_each_family_matches_transformers_alone_and_in_a_mixed_batch(load, family):
    vision = load(family)
    rows = [
        (noise(1), "Say Pedro\n", noise(2, (32, 64))),
        ("Say Pedro! " * 2,),
        ("Look\n", noise(3, (64, 64)), "\nI saw a cat. I saw a cat. I saw"),
        (noise(2, (32, 64)), noise(1)),
    ]
    with ThreadPoolExecutor(len(rows)) as pool:
        results = list(pool.map(lambda row: vision.chat(*row), rows))
    for row, result in zip(rows, results, strict=True):
        vision.assert_as_generate(result, *row)
    again = vision.chat(*rows[0], max_tokens=24)
    vision.assert_as_generate(again, *rows[0])
    assert bool(cached(again)) == PAGED[family]


@pytest.mark.parametrize("family", ["Idefics3", "Gemma3", "Qwen3VL"])
def test_chunked_prefill_and_preemption(load, family, monkeypatch, tower_runs):
    vision, preempted, preempt = load(family, cache_tokens=192), [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self, one: (preempted.append(one), preempt(self, one)))
    monkeypatch.setattr(
        Scheduler, "_share_tokens", lambda self, all: [(one, min(7, one.num_pending)) for one in all]
    )
    rows = [(noise(seed, (64, 32)), "Why?") for seed in range(10, 15)]
    tower_runs.clear()
    params = GREEDY | {"max_tokens": 40, "progress": False}
    items = list(vision.client.batch([asking(Image(picture), text) for picture, text in rows], **params))
    assert preempted
    assert len(tower_runs) == len(rows)
    for row, item in zip(rows, items, strict=True):
        vision.assert_as_generate(item.result, *row)


@pytest.mark.parametrize("length", [1, 5, 20])
def test_only_the_same_picture_shares_cached_pages(load, length, tower_runs, monkeypatch):
    """The picture begins at several places in a block, and a cached block is shared in part too."""
    vision, text = load("Llava"), str(length)[0] * length
    monkeypatch.setattr(pictures, "_RECENT_PICTURES", 0)
    first, second = noise(length + 20), noise(length + 20)
    second.putpixel((24, 16), (0, 0, 0))
    start = vision.inputs((text, first))["input_ids"][0].tolist().index(vision.processor.image_token_id)
    question = "And then provide a recipe on muffins, and then another."
    vision.chat(text, first, question)
    other = vision.chat(text, second, question)
    assert cached(other) == start
    vision.assert_as_generate(other, text, second, question)
    tower_runs.clear()
    same = vision.chat(text, saved(first, "WEBP", lossless=True), "Why?")
    assert cached(same) == start + 36
    assert tower_runs == []
    vision.assert_as_generate(same, text, first, "Why?")


def test_text_never_reads_the_blocks_of_a_prompt_that_transformers_ran(load):
    vision, text = load("Gemma3"), "In the park I saw a raccoon during my bike ride. " * 3
    vision.chat(text, noise(30))
    vision.assert_as_generate(vision.chat(text), text)


def test_a_calls_choices_scores_and_drafts_all_see_its_picture(vision, tower_runs):
    content, options = (noise(31), "Which?"), ["a", "e", "i"]
    tower_runs.clear()
    result = vision.chat(*content, response_format=Choice(options), confidence=True, n=3)
    assert len(tower_runs) == 1
    tokenizer, first = vision.processor.tokenizer, vision.next_logprobs(*content)
    for choice in result.choices:
        expected = float(first[tokenizer.convert_tokens_to_ids(choice.message.content)].exp())
        assert choice.evidence[""].confidence <= expected * 1.001
    other = vision.chat(noise(32), "Which?", response_format=Choice(options), confidence=True)
    assert other.evidence[""].options != pytest.approx(result.evidence[""].options, abs=1e-3)
    ends = [vision.next_logprobs(*content, reply=option)[tokenizer.eos_token_id] for option in options]
    expected = (first[tokenizer.convert_tokens_to_ids(options)] + torch.stack(ends)).softmax(0)
    assert list(result.evidence[""].options.values()) == pytest.approx(expected.tolist(), abs=1e-3)


def test_drafts_after_a_picture(vision):
    """The bias makes the reply repeat itself, so that prompt lookup proposes it."""
    token = vision.processor.tokenizer.convert_tokens_to_ids("z")
    content = noise(33), "z" * 30
    result = vision.chat(*content, logit_bias={token: 100}, max_tokens=20)
    expected = [float(vision.next_logprobs(*content, reply="z" * count)[token]) for count in range(20)]
    assert [one.logprob for one in result.choices[0].logprobs.content] == pytest.approx(expected, abs=1e-3)


class Found(BaseModel):
    city: Quoted[str] = Field(max_length=20)
    other: Quoted[str] | None


class Endless(BaseModel):
    words: list[str] = Field(min_length=2)


@pytest.mark.parametrize(
    "params",
    [
        {"response_format": Person, "show_schema": False},
        {"response_format": hf.Regex("[a-z]{3}-[0-9]{2}")},
        {"response_format": hf.Grammar('root ::= [ab] "," [a-z]{2}')},
        {"response_format": Found, "show_schema": False},
        {"response_format": Endless, "show_schema": False, "on_limit": "close", "max_tokens": 30},
    ],
    ids=["schema", "regex", "grammar", "quotes", "close"],
)
def test_constraints(vision, params, monkeypatch):
    added, add = [], Scheduler.add
    monkeypatch.setattr(
        Scheduler, "add", lambda self, one, **rest: (added.append(one), add(self, one, **rest))
    )
    content, params = (noise(34), "Ana is in Oslo."), {"max_tokens": 200} | params
    result = vision.chat(*content, **params)
    assert result.parsed
    assert bool(result.meta.closed) == ("on_limit" in params)
    assert all(request.images for request in added)
    stream = vision.client.chat_stream(asking(Image(content[0]), content[1]), **GREEDY | params)
    assert "".join(stream.iter_text()) == result.text
    scores = [
        [token.logprob for token in one.choices[0].logprobs.content]
        for one in (result, vision.chat(noise(35), content[1], **params))
    ]
    assert scores[0] != pytest.approx(scores[1], abs=1e-3)


def test_guides_and_tools(load):
    vision = load("Llava")
    tokens = vision.processor.tokenizer.encode("Pedro")
    assert vision.chat(noise(36), response_format=Say(tokens), max_tokens=20).text == "Pedro"
    params = {"tools": [weather], "tool_choice": "required", "on_limit": "close", "max_tokens": 90}
    assert vision.chat(noise(36), **params).tool_calls[0].function.name == "weather"


def test_results_out_of_order_keep_their_pictures(load):
    client = load("Llava").client
    calls = [{"id": key, "type": "function", "function": {"name": "look", "arguments": "{}"}} for key in "ab"]

    def logprobs(*results):
        turns = [{"role": "tool", "tool_call_id": key, "content": [Image(noise(n))]} for key, n in results]
        result = client.chat([*asking("Hi"), {"role": "assistant", "tool_calls": calls}, *turns], **GREEDY)
        return [token.logprob for token in result.choices[0].logprobs.content]

    expected = pytest.approx(logprobs(("a", 51), ("b", 52)), abs=1e-4)
    assert logprobs(("b", 52), ("a", 51)) == expected
    assert logprobs(("a", 52), ("b", 51)) != expected


def test_a_users_placeholder_stays_text(vision):
    placeholder = vision.processor.image_token
    plain, named = (vision.chat(text, noise(37)).usage.prompt_tokens for text in ("a", f"a{placeholder}"))
    assert 3 < named - plain <= len(placeholder)


def test_openais_parts_work_and_name_no_place(load, server, tmp_path):
    vision = load("Llava")
    url = f"data:image/jpeg;base64,{base64.b64encode(saved(noise(38))).decode()}"
    result = vision.client.chat(
        asking({"type": "image_url", "image_url": {"url": url, "detail": "low"}}), **GREEDY
    )
    vision.assert_as_generate(result, noise(38))
    noise(0).save(path := tmp_path / "a.png")
    for place in (f"{server.url}/a.png", path.as_uri(), str(path)):
        for part in (
            {"type": "image_url", "image_url": {"url": place}},
            {"type": "image_url", "image_url": place},
            *({"type": "image", key: place} for key in ("url", "path", "image")),
        ):
            with pytest.raises(hf.Unsupported, match="fetches no URL and opens no path"):
                vision.client.chat(asking(part))
    assert not server.seen
    for data, words in [
        (bomb(9000), "80,000,000 pixels"),
        (saved(noise(0))[:99], "cut short"),
        (b"", "empty"),
    ]:
        url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
        with pytest.raises(hf.UsageError, match=f"Picture 2 is.*{words}"):
            vision.client.chat(asking(Image(noise(0)), {"type": "image_url", "image_url": {"url": url}}))


def test_pictures_count_towards_the_context(load):
    vision = load("Idefics3", cache_tokens=192)
    with pytest.raises(hf.ContextOverflow) as caught:
        vision.chat(*[noise(0)] * 3)
    assert caught.value.prompt_tokens == vision.inputs([noise(0)] * 3)["input_ids"].shape[1]
    with pytest.raises(hf.ContextOverflow, match="first 3 of 9 pictures"):
        vision.chat(*[noise(0)] * 9)


def test_a_shape_that_the_processor_refuses(load):
    with pytest.raises(hf.BadRequest, match="900x2 pixels.*aspect ratio"):
        load("Qwen3VL").chat(noise(0, (900, 2)))


def test_a_template_that_drops_a_picture_is_an_error(load):
    template = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    options = LocalOptions(chat_template=template)
    with (
        Client(load("Llava").folder, backend="local", local=options) as client,
        pytest.raises(hf.BadRequest, match="wrote <image> 0 times"),
    ):
        client.chat(asking(Image(noise(0)), "Hi"))


def test_a_model_whose_cache_is_wrong_after_a_picture_is_refused(load, monkeypatch):
    folder = load("Qwen3VL").folder
    body = transformers.Qwen3VLModel
    monkeypatch.setattr(
        body,
        "rope_deltas",
        property(lambda _: torch.zeros(1, 1, dtype=torch.long), lambda *_: None),
        raising=False,
    )
    with Client(folder, backend="local") as client:
        for _ in range(2):
            with pytest.raises(hf.Unsupported, match="cannot give this model pictures.*other logits"):
                client.chat(asking(Image(noise(0))))
        assert client.text_generation("Hi", max_tokens=2).usage.completion_tokens


def test_models_that_take_no_pictures_say_why(load, small_folder, tmp_path):
    save_vision_model(tmp_path / "qwen", "Qwen3_5")
    weights = safetensors.torch.load_file(path := tmp_path / "qwen/model.safetensors")
    safetensors.torch.save_file({name: one for name, one in weights.items() if "visual." not in name}, path)
    shutil.copytree(load("Llava").folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    for folder, words in [
        (small_folder, "reads only text"),
        (tmp_path / "qwen", "has a vision tower.*as Qwen3_5ForCausalLM"),
        (tmp_path / "bare", "processor of .* cannot be loaded"),
    ]:
        with Client(folder, backend="local") as client, pytest.raises(hf.Unsupported, match=words) as caught:
            client.chat(asking(Image(noise(0)), "Hi"))
        assert caught.value.code == "no_vision"


def test_qwen_3_5_takes_pictures_beside_batched_text(tmp_path):
    model, processor = save_vision_model(tmp_path, "Qwen3_5")
    with Client(tmp_path, backend="local") as client:
        vision = Vision(client, model, processor)
        for content in [(noise(1), "Hi", noise(2, (32, 64))), ("Hi",)]:
            vision.assert_as_generate(vision.chat(*content), *content)


@pytest.mark.parametrize("family", ["Llava", "Qwen2VL"])
def test_the_sequential_runner(load, family, monkeypatch):
    """Text that follows a picture must not be given that picture's positions."""
    loaded = load(family)
    monkeypatch.setattr(selection, "_checked_ragged_runner", lambda *_: 1 / 0)
    with Client(loaded.folder, backend="local") as client:
        with pytest.warns(RuntimeWarning, match="one request at a time"):
            client.wait_until_ready()
        vision = loaded._replace(client=client)
        for content in [(noise(1), "Hi", noise(2, (32, 64))), ("Hi",)]:
            vision.assert_as_generate(vision.chat(*content), *content)


def test_the_sequential_runner_samples_from_float32(load, monkeypatch):
    folder = load("Llava").folder
    monkeypatch.setattr(selection, "_checked_ragged_runner", lambda *_: 1 / 0)
    with Client(folder, backend="local", local=LocalOptions(dtype="bfloat16")) as client:
        result = client.chat(asking(Image(noise(1))), repetition_penalty=1.2, **GREEDY)
    logprobs = torch.tensor([token.logprob for token in result.choices[0].logprobs.content])
    assert not torch.equal(logprobs, logprobs.bfloat16().float())


@pytest.mark.parametrize("family", ["Llava", "Gemma3", "Qwen2VL"])
def test_rounding_hides_nothing_from_the_self_check(load, family):
    vision = load(family, dtype="bfloat16")
    vision.chat(noise(0))
    assert (cached(vision.chat(noise(0))) > 16) == PAGED[family]


def test_no_graph_is_replayed_on_a_picture(load, monkeypatch):
    """On the CUDA path, in Triton's interpreter, beside a text that runs ahead."""
    loaded, replayed, write = load("Llava"), [], CUDAGraphRunner._write_inputs
    monkeypatch.setattr(
        CUDAGraphRunner,
        "_write_inputs",
        lambda self, spans, *rest: (
            replayed.extend(one for span in spans for one in span.tokens) or write(self, spans, *rest)
        ),
    )
    monkeypatch.setattr(
        Scheduler, "_share_tokens", lambda self, all: [(one, min(14, one.num_pending)) for one in all]
    )
    with rehearsal(), Client(loaded.folder, backend="local", local=LocalOptions(cache_tokens=128)) as client:
        vision, rows = loaded._replace(client=client), [(noise(1), "Hi"), ("Hi",)]
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda row: vision.chat(*row, max_tokens=3), rows))
    assert replayed
    assert vision.processor.image_token_id not in replayed
    for row, result in zip(rows, results, strict=True):
        vision.assert_as_generate(result, *row)


def test_smolvlm(tmp_path):
    """Without splitting, since each tile of 512 pixels takes seconds."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM, do_image_splitting=False)
    processor.save_pretrained(tmp_path)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(huggingface_hub.hf_hub_download(SMOL_VLM, name))
    with Client(tmp_path, backend="local", local=LocalOptions(fast_paths=False)) as client:
        vision, question = Vision(client, model, processor), "What colour is this?"
        for colour in ("red", "blue"):
            picture, pattern = PIL.Image.new("RGB", (300, 200), colour), " The colour is (red|green|blue)"
            assert vision.chat(picture, question, response_format=hf.Regex(pattern)).text.endswith(colour)
        vision.assert_as_generate(vision.chat(picture, question), picture, question)
