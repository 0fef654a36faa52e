"""A Hugging Face model in the layout of MMS, with a vocabulary and an adapter for each language."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from asrkit.inference import Model


@pytest.fixture
def adapters(case):
    case("nested-vocabulary", "a.wav")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"conv_dim": [8] * 7, "do_stable_layer_norm": True, "adapter_attn_dim": 4}
    vocabularies = json.loads(Path("vocab.json").read_text())
    weights = {}
    for language in ("spa", "eng"):
        model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=len(vocabularies[language]), **sizes))
        model.save_pretrained("model")
        weights[language] = model._get_adapters()
        save_file(weights[language], f"model/adapter.{language}.safetensors")
    hf.Wav2Vec2CTCTokenizer("vocab.json", target_lang="eng").save_pretrained("model")
    hf.Wav2Vec2FeatureExtractor().save_pretrained("model")
    return weights


def test_the_flag_loads_a_languages_vocabulary_and_adapter(adapters, asrkit):
    printed = asrkit("align", "model", "a.wav", "niño", "--format", "phone-ctm", "--language", "spa")
    assert [line.split()[4] for line in printed.splitlines() if line.startswith("a 1 ")] == list("niño")
    loaded = Model.load("model", language="spa").network.model._get_adapters()
    assert all(torch.equal(loaded[name], weight) for name, weight in adapters["spa"].items())


def test_without_the_flag_the_language_in_use_is_named(adapters, asrkit):
    assert 'used for "eng". --language chooses among eng, spa' in asrkit("transcribe", "model", "a.wav")
    assert 'no language "fra", only eng, spa' in asrkit("transcribe", "model", "a.wav", "--language", "fra")


def test_check_gives_the_language_only_to_a_model_that_has_a_choice(adapters, asrkit, trained):
    Path("corpus").mkdir()
    Path("a.wav").rename("corpus/a.wav")
    Path("corpus/a.txt").write_text("hi")
    check = ("check", "corpus", "--language", "es", "--model")
    assert 'no language "es", only eng, spa' in asrkit(*check, "model")
    assert "fit worst" in asrkit(*check, "model", "--model-language", "spa")
    assert "fit worst" in asrkit(*check, trained)
    assert "Leave it out" in asrkit(*check, trained, "--model-language", "spa")
