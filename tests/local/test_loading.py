"""Folders that hold code, and folders that are broken."""

import gc
import re
import shutil

import pytest
import torch
import transformers

import hfclient as hf
from hfclient import Client, LocalOptions
from local_backend.loading import loader
from tests.local.checkpoints import amend, hub, refusal, rewrite
from tests.support.parts import random_model

__all__ = ["hub"]

MODEL_CODE = """
from transformers import MistralConfig, MistralForCausalLM

class OwnConfig(MistralConfig):
    model_type = "own"

class OwnModel(MistralForCausalLM):
    config_class = OwnConfig
"""
TOKENIZER_CODE = """
from transformers import PreTrainedTokenizerFast

class OwnTokenizer(PreTrainedTokenizerFast):
    pass
"""


@pytest.fixture
def folder(small_folder, tmp_path, monkeypatch):
    modules = tmp_path / "modules"  # where transformers copies the code that it runs
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(modules))
    monkeypatch.syspath_prepend(modules)
    return shutil.copytree(small_folder, tmp_path / tmp_path.name)


def say(folder, **options):
    with Client(folder, backend="local", local=LocalOptions(**options)) as client:
        return client.chat("Hi", max_tokens=8).text


def pickle_weights(folder, extra=None):
    (folder / "model.safetensors").unlink()
    weights = random_model().state_dict()
    weights.extra = extra
    torch.save(weights, folder / "pytorch_model.bin")


def add_code(folder, code):
    (folder / "own.py").write_text(f"{code}\nopen({str(folder / 'ran')!r}, 'w').close()\n")


def with_model_code(folder):
    add_code(folder, MODEL_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    amend(folder / "config.json", model_type="own", auto_map=classes)


def with_tokenizer_code(folder):
    amend(
        folder / "config.json", model_type="llama", sliding_window=None
    )  # under Mistral, transformers ignores a tokenizer's class
    add_code(folder, TOKENIZER_CODE)
    classes = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
    amend(folder / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=classes)


def test_pickled_weights_never_run_code(folder):
    class Marker:
        def __reduce__(self):
            return shutil.copyfile, (str(folder / "config.json"), str(folder / "ran"))

    pickle_weights(folder, Marker())
    for trust in (False, True):
        with pytest.raises(hf.Unsupported, match="more than tensors.*safetensors"):
            say(folder, trust_remote_code=trust)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("add", [with_model_code, with_tokenizer_code])
def test_a_repositorys_code_runs_only_when_asked(folder, add):
    expected = say(folder)
    add(folder)
    with pytest.raises(hf.Unsupported, match=r"LocalOptions\(trust_remote_code=True\)"):
        say(folder)
    assert not (folder / "ran").exists()
    assert say(folder, trust_remote_code=True) == expected
    assert (folder / "ran").exists()


def test_what_needs_no_code_loads_without_it(folder):
    expected = say(folder)
    with_model_code(folder)
    amend(folder / "config.json", model_type="mistral", attn_implementation="flash_attention_2")
    pickle_weights(folder)
    (folder / "custom_generate").mkdir()
    shutil.copy(folder / "own.py", folder / "custom_generate/generate.py")
    assert say(folder) == expected
    assert not (folder / "ran").exists()


def test_only_true_is_consent():
    with pytest.raises(hf.UsageError, match="True or False"):
        LocalOptions(trust_remote_code="false")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config of .* could not be read"),
        (lambda folder: (folder / "model.safetensors").unlink(), "weights of .* could not be read"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "download them again"),
        (lambda folder: amend(folder / "config.json", vocab_size=310), "other shapes .* lm_head"),
        (lambda folder: amend(folder / "config.json", model_type="unheard"), "transformers can load"),
    ],
)
def test_a_broken_folder(folder, spoil, message):
    spoil(folder)
    with pytest.raises(hf.HFClientError, match=message):
        say(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unheard"}, r"model type 'unheard'.*version 5.*pip install --upgrade transformers"),
        ({"hidden_size": "wide"}, r"config of .* is not valid.*hidden_size"),
        ({"quantization_config": "fp8"}, r"config of .* is not valid"),
    ],
)
def test_a_config_is_refused_for_its_true_cause(folder, changes, message):
    amend(folder / "config.json", **changes)
    error = str(refusal(folder))
    assert re.search(message, error, re.DOTALL)
    assert "causal" not in error


def test_a_models_own_code_is_held_to_its_weights(folder):
    with_model_code(folder)
    amend(folder / "config.json", quantization_config={"quant_method": "own"})
    narrow = {"lm_head.weight": torch.ones(300, 32, dtype=torch.int8)}
    rewrite(folder, lambda tensors: tensors.update(narrow))
    assert "(int8), such as lm_head.weight" in str(refusal(folder, trust_remote_code=True))


def test_a_missing_package_is_named(folder):
    with_model_code(folder)
    add_code(folder, f"import absent_package\n{MODEL_CODE}")
    assert re.search("needs a package.*absent_package", str(refusal(folder, trust_remote_code=True)))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("one/a b.gguf", "-m 'one/a b.gguf'"),
        ("one", "-m 'one/a b.gguf'"),
        ("split", "-m split/Q4/w-00001-of-00002.gguf"),
        ("blobs/sha256-00", "-m blobs/sha256-00"),
        ("absent.gguf", "-m absent.gguf"),
        ("own/model-GGUF:Q4_K_M", "-hf own/model-GGUF:Q4_K_M"),
        ("hf.co/own/model:iq2_xs", "-hf own/model:iq2_xs"),
        ("own/model/w.Q8_0.gguf", "-hf own/model --hf-file w.Q8_0.gguf"),
    ],
)
def test_gguf_gets_a_pointer_to_llama_server(tmp_path, monkeypatch, name, arguments):
    monkeypatch.chdir(tmp_path)
    parts = ["split/Q4/w-00002-of-00002.gguf", "split/Q4/w-00001-of-00002.gguf", "split/F16-mmproj.gguf"]
    for file in ("one/a b.gguf", "blobs/sha256-00", *parts):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_bytes(b"GGUF\x03\0\0\0")
    (tmp_path / "split/config.json").write_text('{"model_type": "llama"}')
    error = refusal(name)
    assert error.code == "gguf_model"
    assert f"llama-server {arguments} " in error.hint
    assert "Client(base_url=" in error.hint


def test_a_gguf_file_beside_the_weights_is_ignored(folder):
    expected = say(folder)
    (folder / "model.gguf").write_bytes(b"GGUF")
    assert say(folder) == expected
    amend(folder / "config.json", vocab_size=310)
    assert "other shapes" in str(refusal(folder))


@pytest.mark.parametrize("config", [None, '{"model_type": "llama"}'])
def test_a_repository_of_gguf_files(tmp_path, hub, config):
    hub.repositories["own/model"] = repository = tmp_path / "repository"
    repository.mkdir()
    (repository / "model.Q4_K_M.gguf").write_bytes(b"GGUF")
    if config:
        (repository / "config.json").write_text(config)
    assert "llama-server -hf own/model " in refusal("own/model").hint
    assert not any(path.endswith(".gguf") for path in hub.paths)


def load_from_hub(hub, name="own/model"):
    hub.paths.clear()
    return loader.load(name, LocalOptions(), None)


def test_a_cached_model_that_is_up_to_date_takes_one_request(folder, hub):
    hub.repositories["own/model"] = folder
    (folder / "README.md").write_text("No load reads this.")
    load_from_hub(hub)
    load_from_hub(hub)
    assert hub.paths == ["/api/models/own/model"]
    assert gc.isenabled()


def test_a_newer_commit_replaces_the_cached_one(folder, hub, monkeypatch):
    hub.repositories["own/model"] = folder
    load_from_hub(hub)
    (folder / "chat_template.jinja").write_text("newer")
    monkeypatch.setattr("tests.support.hub.COMMIT", "1" * 40)
    assert load_from_hub(hub)[1].chat_template == "newer"


def test_a_cached_model_gets_the_files_that_it_lacks(folder, hub, tmp_path):
    hub.repositories["own/model"] = folder
    template = load_from_hub(hub)[1].chat_template
    next(tmp_path.glob("cache/*/snapshots/*/chat_template.jinja")).unlink()
    assert load_from_hub(hub)[1].chat_template == template


def test_a_tokenizer_that_transformers_knows_by_name_is_the_same_from_the_cache(folder, hub):
    hub.repositories[name := "deepseek-ai/deepseek-coder-small"] = folder
    amend(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert [type(load_from_hub(hub, name)[1]).__name__ for _ in range(2)] == ["TokenizersBackend"] * 2


def test_a_refused_quantisation_is_not_downloaded(folder, hub):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    hub.repositories["own/model"] = folder
    assert "NVFP4" in str(refusal("own/model"))
    assert not any("safetensors" in path for path in hub.paths)
