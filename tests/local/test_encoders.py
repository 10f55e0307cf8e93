"""Local `embed` and `rerank` give what sentence-transformers does, or refuse the model by name."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hfclient as hf
from local_backend.encoders import packed_bert, runners
from tests.local.checkpoints import amend, hub, refusal, rewrite
from tests.local.encoders import (
    CONTEXT,
    TEXTS,
    list_modules,
    local,
    save_embedder,
    save_reranker,
    scores_of,
    write_json,
)
from tests.support.parts import SENTENCE, save_small

__all__ = ["hub"]
pytestmark = pytest.mark.filterwarnings("error:The local model runs more slowly")

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Who ran?"


def their_embedder(name):
    import sentence_transformers

    return sentence_transformers.SentenceTransformer(str(name), device="cpu")


def their_reranker(name):
    import sentence_transformers

    return sentence_transformers.CrossEncoder(str(name), device="cpu", activation_fn=torch.nn.Sigmoid())


def assert_same_vectors(folder, texts=(*TEXTS, SENTENCE * 30), **options):
    with local(folder, **options) as client:
        vectors = client.embed(texts, truncate=True).vectors
    np.testing.assert_allclose(vectors, their_embedder(folder).encode(list(texts)), atol=2e-5)


def assert_same_scores(folder, texts=(*TEXTS, SENTENCE * 30), **options):
    with local(folder, **options) as client:
        scores = scores_of(client.rerank(QUERY, texts, truncate=True))
    np.testing.assert_allclose(
        scores, their_reranker(folder).predict([(QUERY, one) for one in texts]), atol=2e-5
    )


@pytest.fixture
def folder(tmp_path):
    return save_embedder(tmp_path / "model")


def test_the_published_embedder():
    assert_same_vectors(EMBEDDER)


def test_the_published_reranker():
    assert_same_scores(RERANKER)


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta", "MPNet", "DistilBert", "T5", "Llama"])
def test_families_of_embedders(tmp_path, family):
    assert_same_vectors(save_embedder(tmp_path, family))


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta", "Electra"])
def test_families_of_rerankers(tmp_path, family):
    assert_same_scores(save_reranker(tmp_path, family))


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize(
    "modes",
    [("cls_token",), ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "max_tokens", "cls_token")],
)
def test_pooling_modes(tmp_path, modes, fast_paths):
    assert_same_vectors(save_embedder(tmp_path, pooling=modes), fast_paths=fast_paths)


def test_the_first_layout_with_its_lower_casing(tmp_path):
    save_embedder(tmp_path, subfolder="0_Transformer")
    amend(tmp_path / "0_Transformer/sentence_bert_config.json", do_lower_case=True, max_seq_length=12)
    assert_same_vectors(tmp_path)


@pytest.mark.parametrize("pools_prompt", [True, False])
def test_the_present_layout_with_layers_and_a_prompt(folder, tmp_path, pools_prompt):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = [
        modules.Pooling(16, ("weightedmean", "cls"), include_prompt=pools_prompt),
        modules.Dense(32, 12, use_residual=True),
        modules.Dropout(),
        modules.Dense(12, 10, bias=False, activation_function=torch.nn.GELU()),
        modules.LayerNorm(10),
    ]
    prompts = {"prompts": {"query": "find: "}, "default_prompt_name": "query", "truncate_dim": 9}
    model = SentenceTransformer(
        modules=[modules.Transformer(str(folder), max_seq_length=20), *layers], **prompts
    )
    model.save(str(tmp_path / "saved"), create_model_card=False, safe_serialization=pools_prompt)
    assert_same_vectors(tmp_path / "saved")


def test_a_reranker_in_the_present_layout(tmp_path):
    model = their_reranker(save_reranker(tmp_path / "bare"))
    model.prompts, model.default_prompt_name = {"ask": "find: "}, "ask"
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert_same_scores(tmp_path / "saved")


@pytest.mark.parametrize("side", ["right", "left"])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(tmp_path, side):
    amend(save_reranker(tmp_path) / "tokenizer_config.json", truncation_side=side)
    rng, model = random.Random(0), their_reranker(tmp_path)
    sizes = 0, 5, 22, 23, 24, 46, 920, 921
    texts = [" ".join(rng.choices("abcdefg", k=size)) for size in sizes]
    with local(tmp_path) as client:
        for query in texts:
            expected = model.predict([(query, text) for text in texts])
            np.testing.assert_allclose(
                scores_of(client.rerank(query, texts, truncate=True)), expected, atol=2e-5
            )


def test_long_texts_with_few_tokens_are_read_to_their_end(folder):
    assert_same_vectors(folder, ["a" + " " * 50_000 + "dog", "x" * 50_000 + " cat " * 999])


def test_the_context_ends_with_the_table_of_positions(tmp_path):
    amend(save_embedder(tmp_path, "XLMRoberta") / "sentence_bert_config.json", max_seq_length=64)
    with local(tmp_path) as client:
        assert client.embed("a " * 99, truncate=True).usage.prompt_tokens == 62


def test_sixteen_bits(folder):
    with local(folder) as exact, local(folder, dtype="bfloat16") as rounded:
        error = np.abs(np.subtract(exact.embed(TEXTS).vectors, rounded.embed(TEXTS).vectors)).max()
    assert 0 < error < 0.05


class TestFastPaths:
    def test_a_wrong_one_gives_way(self, folder, monkeypatch):
        monkeypatch.setattr(packed_bert, "_add_and_norm", lambda states, *_: states)
        with pytest.warns(RuntimeWarning, match="without packed batches: its outputs differ"):
            assert_same_vectors(folder)

    def test_a_model_that_reads_its_padding_runs_each_text_alone(self, tmp_path):
        with local(save_embedder(tmp_path, "FNet")) as client:
            with pytest.warns(RuntimeWarning, match="without padded batches"):
                client.wait_until_ready()
            alone = [client.embed(text).vectors[0] for text in TEXTS]
            np.testing.assert_allclose(client.embed(TEXTS).vectors, alone, atol=1e-6)

    def test_they_can_be_left_out(self, folder, monkeypatch):
        sizes, forward = set(), runners.StockRunner._forward
        monkeypatch.setattr(packed_bert, "PackedBert", None)
        monkeypatch.setattr(
            runners.StockRunner, "_forward", lambda *args: sizes.add(len(args[1])) or forward(*args)
        )
        assert_same_vectors(folder, fast_paths=False)
        assert sizes == {1}


def _dense(folder, **settings):
    list_modules(folder, "Transformer", "Pooling", "Dense")
    write_json(folder / "2_Dense/config.json", {"in_features": 16, "out_features": 4} | settings)


def _transformer(**settings):
    return lambda folder: amend(folder / "sentence_bert_config.json", **settings)


def _module(path, kind):
    return lambda folder: write_json(folder / "modules.json", [{"path": path, "type": kind}])


def _without_vocabulary(folder):
    (folder / "tokenizer.json").unlink()


class TestRefusals:
    @pytest.mark.parametrize(
        ("spoil", "message"),
        [
            (lambda folder: list_modules(folder, "StaticEmbedding"), "StaticEmbedding"),
            (lambda folder: list_modules(folder, "Transformer"), "nothing in place of a Pooling"),
            (lambda folder: list_modules(folder, "Transformer", "Pooling", "LSTM"), "LSTM"),
            (lambda folder: shutil.rmtree(folder / "1_Pooling"), "does not say how its tokens are pooled"),
            (lambda folder: amend(folder / "1_Pooling/config.json", pooling_mode="median"), "'median'"),
            (_module("", "custom_st.Transformer"), "a module of its own, custom_st.Transformer"),
            (_module("../other", "sentence_transformers.models.Transformer"), "leaves the model's folder"),
            (lambda folder: write_json(folder / "modules.json", {}), "list of objects"),
            (lambda folder: _dense(folder, activation_function="os.abort"), "the activation os.abort"),
            (lambda folder: _dense(folder, module_input_name="token_embeddings"), "token_embeddings"),
            (_transformer(model_args={"add_pooling_layer": False}), "sets model_args"),
            (_transformer(modality_config={"message": {}}), "chat template"),
            (_transformer(max_seq_length="long"), "max_seq_length"),
            (_transformer(transformer_task="fill-mask"), "fill-mask"),
            (
                lambda folder: write_json(
                    folder / "config_sentence_transformers.json", {"model_type": "SparseEncoder"}
                ),
                "SparseEncoder",
            ),
            (
                lambda folder: amend(folder / "config.json", quantization_config={"quant_method": "fp8"}),
                "quantised",
            ),
            (lambda folder: amend(folder / "config.json", num_hidden_layers=1), "does not use"),
            (lambda folder: amend(folder / "config.json", num_hidden_layers=3), "lacks weights"),
            (_without_vocabulary, "tokenizer"),
        ],
    )
    def test_what_is_not_run_is_named(self, folder, spoil, message):
        spoil(folder)
        assert message in str(refusal(folder))

    def test_a_layer_without_weights(self, folder):
        _dense(folder)
        assert "Dense module has no weights" in str(refusal(folder, hf.NotFound))

    @pytest.mark.parametrize("key", ["classifier.weight", "bert.pooler.dense.bias"])
    def test_a_reranker_without_its_head(self, tmp_path, key):
        rewrite(save_reranker(tmp_path), lambda tensors: tensors.pop(key))
        assert f"lacks weights, such as {key}" in str(refusal(tmp_path))

    def test_an_embedder_needs_no_head_and_ignores_any(self, folder):
        rewrite(folder, lambda tensors: tensors.update({"lm_head.bias": tensors.pop("pooler.dense.bias")}))
        assert_same_vectors(folder)

    def test_a_models_own_code_needs_consent(self, folder):
        code = "import transformers\nclass C(transformers.BertConfig): model_type = 'own'\n"
        (folder / "own.py").write_text(f"{code}class M(transformers.BertModel): config_class = C\n")
        with local(folder) as client:
            expected = client.embed(TEXTS).vectors
        amend(
            folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.C", "AutoModel": "own.M"}
        )
        amend(folder / "sentence_bert_config.json", config_args={"trust_remote_code": True})
        assert refusal(folder).code == "remote_code_required"
        with local(folder, trust_remote_code=True) as client:
            np.testing.assert_allclose(client.embed(TEXTS).vectors, expected, atol=1e-5)

    @pytest.mark.parametrize("option", [{"quantize": "int8"}, {"cache_tokens": 99}, {"chat_template": "Hi"}])
    def test_options_for_generation(self, folder, option):
        assert f"{next(iter(option))} is for models that generate" in str(refusal(folder, **option))


def _bare(folder):
    (save_embedder(folder) / "modules.json").unlink()


CALLS = {
    "chat": lambda client: client.chat("Hi"),
    "complete": lambda client: client.text_generation("Hi"),
    "embed": lambda client: client.embed("Hi"),
    "rerank": lambda client: client.rerank("Hi", ["Ho"]),
}


@pytest.mark.parametrize(
    ("save", "calls", "message"),
    [
        (save_small, "embed rerank", r"generates text.*chat\(\)"),
        (save_embedder, "chat complete rerank", r"an embedding model.*embed\(\)"),
        (save_reranker, "chat embed", r"a reranker.*rerank\(\)"),
        (lambda folder: save_reranker(folder, num_labels=3), "chat embed rerank", "classifier with 3 labels"),
        (_bare, "embed rerank", "no pooling or score"),
    ],
)
def test_the_wrong_kind_of_model_is_not_downloaded(tmp_path, hub, save, calls, message):
    save(repository := tmp_path / "repository")
    hub.repositories["own/model"] = repository
    with local("own/model") as client:
        for call in calls.split():
            with pytest.raises(hf.Unsupported, match=f"(?s){message}") as caught:
                CALLS[call](client)
            assert caught.value.code == "wrong_task"
    assert not any("safetensors" in path for path in hub.paths)


@pytest.mark.parametrize("second", ["LogitScore", "Pooling"])
def test_a_causal_model_with_modules_still_generates(tmp_path, second):
    save_small(tmp_path)
    list_modules(tmp_path, "Transformer", second)
    if second == "Pooling":
        write_json(tmp_path / "1_Pooling/config.json", {"pooling_mode": "lasttoken"})
        with local(tmp_path) as client:
            assert client.embed("Hi").vectors[0]
            with pytest.raises(hf.Unsupported, match="first call"):
                client.chat("Hi")
    else:
        write_json(tmp_path / "config_sentence_transformers.json", {"model_type": "CrossEncoder"})
    with local(tmp_path) as client:
        assert client.chat("Hi", max_tokens=1).usage.completion_tokens == 1


@pytest.fixture
def pooled_generator(tmp_path):
    save_small(tmp_path)
    list_modules(tmp_path, "Transformer", "Pooling")
    write_json(tmp_path / "1_Pooling/config.json", {"pooling_mode": "lasttoken"})
    return tmp_path


@pytest.mark.parametrize("first", [hf.Client.wait_until_ready, lambda client: client.count_tokens("Hi")])
def test_a_wait_or_a_count_does_not_choose_how_a_pooled_generator_loads(pooled_generator, first):
    with local(pooled_generator) as client:
        expected = client.chat("Hi", max_tokens=3).message.content
    with local(pooled_generator) as client, ThreadPoolExecutor(4) as pool:
        first(client)
        answers = pool.map(lambda _: client.chat("Hi", max_tokens=3).message.content, range(4))
        assert list(answers) == [expected] * 4
        with pytest.raises(hf.Unsupported, match="first call"):
            client.embed("Hi")
    with local(pooled_generator) as client:
        first(client)
        assert client.embed("Hi").vectors[0]
        with pytest.raises(hf.Unsupported, match="first call"):
            client.chat("Hi")


def test_a_pooled_generator_chats_through_our_server(pooled_generator):
    with (
        local(pooled_generator) as client,
        hf.serve(client) as server,
        hf.Client(base_url=server.base_url, api_key=server.api_key) as remote,
    ):
        client.wait_until_ready()  # as `hfclient serve` does at its start
        assert remote.chat("Hi", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("subfolder", ["", "0_Transformer"])
def test_an_embedder_from_the_hub_and_then_from_the_cache(tmp_path, hub, subfolder):
    hub.repositories["own/model"] = save_embedder(tmp_path / "repository", subfolder=subfolder)

    def embed():
        hub.paths.clear()
        with local("own/model") as client:
            return client.embed("a " * 99, truncate=True)

    first = embed()
    assert first.usage.prompt_tokens == CONTEXT
    assert embed().vectors == first.vectors
    assert hub.paths == ["/api/models/own/model"]
    hub.status = 503
    assert embed().vectors == first.vectors
