"""Whisper's encoder."""

import shutil

import numpy as np
import pytest
import torch

from asrkit.cli import main
from asrkit.core import AsrkitError
from asrkit.core.checkpoint import load_checkpoint
from asrkit.data.batching import collate
from asrkit.inference import Transcriber
from asrkit.recipe.train.adapting import load_initial_model
from tests.inference.test_one_pipeline import decoded, transcribed
from tests.programs import ROOT, speak
from tests.recipe.train.test_adapting import info

SCALES = ["--lm-scale", 1, "--blank-penalty", 0, "--word-penalty", 0]


def whisper(folder, seconds=1):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
    sizes |= {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "vocab_size": 8}
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = hf.WhisperConfig(max_source_positions=50 * seconds, init_std=0.1, **sizes, **tokens)
    model = hf.WhisperForConditionalGeneration(config).eval()
    extractor = hf.WhisperFeatureExtractor(chunk_length=seconds)
    model.save_pretrained(folder)
    extractor.save_pretrained(folder)
    return model.model.encoder, extractor


def test_whispers_encoder_computes_what_the_library_does_whatever_the_padding(tmp_path):
    theirs, extractor = whisper(tmp_path)
    initial = load_initial_model(tmp_path)
    encoder = initial.network.config.encoder.build(160).eval()
    encoder.load_state_dict(
        {name: initial.network.weights[f"acoustic.encoder.{name}"] for name in encoder.state_dict()}
    )
    samples = np.pad(speak("LO HIN")[800:], (0, 2400))  # the library mirrors the end of a whole chunk
    longer = 3 * speak("HI NO LO ION")
    found, lengths = encoder(*collate([samples.reshape(-1, 160), longer.reshape(-1, 160)]))
    features = extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
    assert lengths.tolist() == [50, 90]
    torch.testing.assert_close(found[0, :50], theirs(features).last_hidden_state[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("loss", ["ctc", "mmi"])
def test_whispers_encoder_trains_and_then_needs_no_source(recipe, tmp_path, loss):
    """With random weights it learns the training set by heart, so its error rate says nothing."""
    whisper(tmp_path / "whisper")
    flags = ["--init-from", tmp_path / "whisper", "--loss", loss, "--num-epochs", 2, "--max-duration", 6]
    flags += ["--learning-rate", 0.003, "--ctc-warmup-steps", 0, "--amp", "false", "--valid-wer", "false"]
    exp = recipe.train(tmp_path / "exp", *flags, base=[])
    assert info(exp, 2)["train_loss"] < 0.8 * info(exp, 1)["train_loss"]
    shutil.rmtree(tmp_path / "whisper")
    scales = ["--lm-scale", 0.1, "--blank-penalty", 5, "--word-penalty", -3]
    recipe.decode(exp, *scales)
    main([str(word) for word in ("export", exp, tmp_path / "export", *scales)])
    hyps = decoded(exp, "epoch-2-1best")
    assert transcribed(recipe, tmp_path / "export", tmp_path) == hyps
    assert any(len(line.split()) > 1 for line in hyps)


def test_librispeechs_whisper_settings_leave_the_frozen_parts_alone(recipe, tmp_path):
    whisper(tmp_path / "whisper")
    flags = ("--init-from", tmp_path / "whisper", "--valid-wer", "false")
    exp = recipe.train(tmp_path / "exp", *flags, base=["--conf", ROOT / "egs/librispeech/conf/whisper.yaml"])
    before = load_initial_model(tmp_path / "whisper").network.weights
    after = load_checkpoint(exp / "epoch-1.pt")["model"]
    for part, is_frozen in {"conv1": True, "layers.1.fc1": True, "layer_norm": False}.items():
        name = f"acoustic.encoder.{part}.weight"
        assert torch.equal(before[name], after[name]) == is_frozen


def test_whisper_by_itself_is_no_recogniser(tmp_path):
    whisper(tmp_path)
    with pytest.raises(AsrkitError, match=r"Fine-tune it with train\.py --init-from"):
        Transcriber(tmp_path)
