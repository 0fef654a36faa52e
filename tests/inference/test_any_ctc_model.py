"""Tiny random CTC models of several architectures, against transformers."""

import itertools
import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf

from asrkit.core import AsrkitError
from asrkit.inference import Model, Transcriber
from tests.programs import speak
from tests.recipe.train.test_adapting import hugging_face_model
from tests.variants import write

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
WAVEFORM = SIZES | {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16}
SEW = SIZES | {"conv_dim": [16] * 13, "num_conv_pos_embeddings": 16}
LASR = SIZES | {"subsampling_conv_channels": 8}
ARCHITECTURES = {  # the settings, the feature extractor, and the seconds of a frame
    "wav2vec2-bert": (SIZES, "SeamlessM4T", 0.02),
    "wav2vec2-bert with an adapter": (SIZES | {"add_adapter": True}, "SeamlessM4T", 0.04),
    "wav2vec2-conformer": (WAVEFORM, "Wav2Vec2", 0.02),
    "sew": (SEW, "Wav2Vec2", 0.02),
    "lasr_ctc": ({"encoder_config": LASR}, "Lasr", 0.04),
    "omniasr_ctc": ({"audio_config": WAVEFORM, "pad_token_id": 1, "blank_token_id": 0}, "OmniASR", 0.02),
}


def tiny(folder, architecture, tokenizer):
    settings, extractor_name, _ = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(architecture.split()[0], vocab_size=7, **{"pad_token_id": 0} | settings)
    model = hf.AutoModelForCTC.from_config(config).eval()
    extractor = getattr(hf, f"{extractor_name}FeatureExtractor")()

    def log_probs(samples):
        with torch.no_grad():
            return (
                model(**extractor(samples, sampling_rate=16000, return_tensors="pt")).logits[0].log_softmax(1)
            )

    head = model.lm_head if hasattr(model, "lm_head") else model.ctc_head
    head.bias.data -= log_probs(noisy_speech()).mean(0)  # so that no token wins every frame
    for part in (model, extractor, tokenizer):
        part.save_pretrained(folder)
    return log_probs


def noisy_speech():
    samples = speak("HI NO LO")
    return samples + np.random.default_rng(0).normal(0, 0.02, len(samples)).astype(np.float32)


def greedy(log_probs):
    return [token for token, _ in itertools.groupby(log_probs.argmax(1).tolist()) if token]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_scores_and_the_text_are_those_of_transformers(tmp_path, architecture):
    tokens = ["<pad>", *"|lohin"]
    vocabulary = write(tmp_path / "vocab.json", json.dumps({token: i for i, token in enumerate(tokens)}))
    samples = noisy_speech()
    theirs = tiny(tmp_path, architecture, hf.Wav2Vec2CTCTokenizer(vocabulary))(samples)
    transcriber = Transcriber(tmp_path, vad=False)
    network = transcriber.model.network
    np.testing.assert_allclose(network.compute_output(samples, 16000).log_probs, theirs, atol=1e-5)
    assert network.frame_seconds == pytest.approx(ARCHITECTURES[architecture][2])
    words = "".join(tokens[token] for token in greedy(theirs)).replace("|", " ").split()
    assert words and transcriber.transcribe(samples, 16000).text.split() == words
    assert transcriber.transcribe(samples[:10], 16000).duration == 0


def test_byte_level_tokens_are_read_as_text(tmp_path):
    tokens = ["<pad>", "Ġa", "Ã¼", "ĠÃ¶", "b", "Ġc", "d"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    samples = noisy_speech()
    theirs = tiny(tmp_path, "omniasr_ctc", hf.PreTrainedTokenizerFast(tokenizer_object=backend))(samples)
    words = backend.decode(greedy(theirs)).split()
    assert len(words) > 1 and not "".join(words).isascii()
    assert Transcriber(tmp_path, vad=False).transcribe(samples, 16000).text.split() == words


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "speech_to_text"}, "a speech_to_text model, for which transformers has no CTC class"),
        ({"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForPreTraining"]}, "no trained output layer"),
        ({"model_type": "new", "auto_map": {"AutoConfig": "own.Config"}}, "needs code of its own"),
        (
            {
                "model_type": "wav2vec2",
                "architectures": ["OwnForCTC"],
                "auto_map": {"AutoModel": "own.OwnForCTC"},
            },
            "needs code of its own",
        ),
    ],
)
def test_a_model_is_refused_from_its_configuration_alone(tmp_path, config, message):
    write(tmp_path / "config.json", json.dumps(config))
    with pytest.raises(AsrkitError, match=message):
        Transcriber(tmp_path)


def test_a_models_own_code_is_not_run_where_transformers_has_its_classes(tmp_path):
    hugging_face_model(tmp_path)
    write(tmp_path / "own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(["AutoConfig", "AutoModelForCTC", "AutoFeatureExtractor"], "own.Own")
    for path in tmp_path.glob("*config.json"):
        auto_map = classes | {"AutoTokenizer": ["own.Own", None]}
        write(path, json.dumps(json.loads(path.read_text()) | {"auto_map": auto_map}))
    assert "transcription" in Model.load(tmp_path).capabilities
    assert not (tmp_path / "ran").exists()


def test_a_torch_file_gives_its_tensors_and_no_other_object(tmp_path):
    weights = hugging_face_model(tmp_path).state_dict()
    (tmp_path / "model.safetensors").unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert torch.equal(
        Model.load(tmp_path).network.weights["acoustic.output.weight"], weights["lm_head.weight"]
    )
    torch.save(weights | {"object": tmp_path}, tmp_path / "pytorch_model.bin")
    with pytest.raises(AsrkitError, match="cannot load it: Weights only load failed"):
        Model.load(tmp_path)


def test_damaged_or_missing_weights_are_one_error(tmp_path):
    model = hugging_face_model(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(AsrkitError, match="cannot load it"):
        Model.load(tmp_path)
    kept = {name: weight for name, weight in model.state_dict().items() if ".layers.1." not in name}
    model.save_pretrained(tmp_path, state_dict=kept)
    with pytest.raises(AsrkitError, match=r"lacks the weights wav2vec2\.encoder\.layers\.1\."):
        Model.load(tmp_path)
