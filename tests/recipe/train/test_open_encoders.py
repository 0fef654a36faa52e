"""An open encoder under asrkit's heads: a raised frame rate, kept frames, adapters and partial checkpoints."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch

from asrkit.cli import main
from asrkit.core import AsrkitError
from asrkit.core.checkpoint import load_checkpoint
from asrkit.core.flags import parse_settings
from asrkit.data.batching import collate
from asrkit.data.features import FeatureConfig, compute_features, numpy_features
from asrkit.inference.torch_network import TorchNetwork
from asrkit.recipe.train.adapting import load_initial_model
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training.dry_run import DryRunRanks
from asrkit.training.ranks import Ranks
from tests.inference.test_one_pipeline import decoded, transcribed
from tests.inference.test_parakeet import sound
from tests.pretend_gpu import pretend_gpu
from tests.programs import error_counts
from tests.recipe.train.test_adapting import hugging_face_model
from tests.recipe.train.test_whisper_encoder import whisper

transformers = pytest.importorskip("transformers")
QUICK = ["--model-type", "huggingface", "--max-duration", 6, "--valid-wer", "false", "--amp", "false"]


def parakeet(folder, seed=0, stride=16):
    encoder = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
    encoder |= {"subsampling_conv_channels": 16, "num_mel_bins": 64, "subsampling_factor": stride}
    torch.manual_seed(seed)
    config = transformers.ParakeetCTCConfig(encoder_config=encoder, vocab_size=3, pad_token_id=2)
    model = transformers.ParakeetForCTC(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.normal_(std=weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    tokenizer = {"model": {"vocab": {"<unk>": 0, "a": 1}}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return model


SOURCES = {
    "parakeet": parakeet,
    "whisper": whisper,
    "wav2vec2": hugging_face_model,
    "wavlm": lambda folder: hugging_face_model(folder, "WavLM", head=False),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    parakeet(folder := tmp_path_factory.mktemp("parakeet"))
    return folder


def make_task(recipe, *flags, ranks=None):
    config = parse_settings(TrainConfig, recipe.train_flags("exp", *flags, base=[]), {})
    return build_task(config, ranks or Ranks())


def trained_parts(task):
    names = [name for name, weight in task.acoustic.encoder.named_parameters() if weight.requires_grad]
    return {
        ".".join(name.removeprefix("encoder.").split(".")[:2]) for name in names if "upsampler" not in name
    }


def test_parakeets_encoder_computes_what_the_library_does_whatever_the_padding(tmp_path):
    theirs = parakeet(tmp_path).encoder
    network = load_initial_model(tmp_path).network
    encoder = network.config.encoder.build(64).eval()
    encoder.load_state_dict(
        {name: network.weights[f"acoustic.encoder.{name}"] for name in encoder.state_dict()}
    )
    audio = [sound(1.21), sound(2.5, seed=1)]
    found, lengths = encoder(*collate([compute_features(each, 16000, network.features) for each in audio]))
    inputs = transformers.ParakeetFeatureExtractor(64)(audio[0], sampling_rate=16000, return_tensors="pt")
    assert lengths.tolist() == [8, 16]
    torch.testing.assert_close(found[0, :8], theirs(**inputs).last_hidden_state[0], atol=2e-3, rtol=0)


def test_nemos_features_are_the_same_in_torch_and_in_numpy():
    arguments = (sound(0.7), 16000, FeatureConfig("nemo", num_mel_bins=128))
    np.testing.assert_allclose(compute_features(*arguments), numpy_features(*arguments), atol=1e-3)


def test_letters_on_parakeets_second_layer_are_learnt_and_the_export_needs_no_source(
    recipe, tmp_path, capsys
):
    parakeet(tmp_path / "source", stride=8)
    flags = ["--init-from", tmp_path / "source", "--tokens", "char", "--num-encoder-layers", 2]
    flags += ["--upsampling", 2, "--dropout", 0, "--mask-share", 0]
    flags += ["--frozen-layers", 1, "--lora-rank", 4, "--kept-copies", 3, "--time-stretch", 0.1]
    flags += [
        "--frequency-masks",
        0,
        "--time-masks-per-second",
        0,
        "--upsampler-width",
        48,
        "--upsampler-layers",
        2,
    ]
    flags += [
        "--optimizer",
        "muon",
        "--learning-rate",
        0.02,
        "--output-lr-factor",
        1,
        "--ctc-warmup-steps",
        10,
    ]
    exp = recipe.train(tmp_path / "exp", *flags, "--num-epochs", 20, "--amp", "true", base=QUICK[:4])
    stored = load_checkpoint(exp / "last.pt")["model"]
    assert all("lora_" in name for name in stored if name.startswith("acoustic.encoder.encoder."))

    scales = ["--lm-scale", 0.5, "--blank-penalty", 0, "--word-penalty", 0]
    recipe.decode(exp, *scales)
    errors, words = error_counts(capsys.readouterr().out)[:2]
    assert errors < 0.2 * words
    main([str(word) for word in ("export", exp, tmp_path / "export", *scales)])

    parakeet(tmp_path / "source", seed=1, stride=8)
    with pytest.raises(SystemExit, match="source, which has changed"):
        recipe.decode(exp, *scales)
    shutil.rmtree(tmp_path / "source")
    with pytest.raises(SystemExit, match="source, which is gone"):
        recipe.decode(exp, *scales)
    assert transcribed(recipe, tmp_path / "export", tmp_path) == decoded(exp, "epoch-20-1best")

    flags = ["--init-from", tmp_path / "export", "--tokens", "char", "--frozen-layers", 2, "--max-steps", 1]
    recipe.train(tmp_path / "again", *flags, base=QUICK).rename(tmp_path / "moved")
    exported = load_checkpoint(tmp_path / "export" / "model.pt")["model"]
    shutil.rmtree(tmp_path / "export")
    again = TorchNetwork.load(tmp_path / "moved" / "last.pt").weights
    for name, weight in exported.items():
        torch.testing.assert_close(again[name], weight, atol=0.01, rtol=0)


@pytest.mark.parametrize("family", SOURCES)
def test_kept_frames_and_adapters_give_what_the_whole_stored_model_does(
    recipe, tmp_path, family, monkeypatch
):
    monkeypatch.setenv("ASRKIT_PRECISION", "float32")
    SOURCES[family](tmp_path)
    task = make_task(recipe, *QUICK, "--init-from", tmp_path, "--frozen-layers", 1, "--lora-rank", 2)
    task.setup()
    batch = task.valid_batches()[0]
    assert batch.features.shape[2] == task.acoustic.encoder.width
    with torch.no_grad():
        before, _ = task.acoustic.eval()(batch.features, batch.lengths)
        for name, weight in task.model.named_parameters():
            if "lora_B" in name:
                weight.normal_()
        found, lengths = task.acoustic(batch.features, batch.lengths)

    trained = {name: each for name, each in task.model.state_dict().items() if name not in task.unsaved}
    network = TorchNetwork({**task.metadata, "model": trained}, "the checkpoint")
    expected = network.compute_output(*task.valid.utterances[batch.indices[0]].load_audio()).log_probs
    error, change = (np.abs(each[0, : lengths[0]].numpy() - expected).mean() for each in (found, before))
    assert error < 0.01 and change > 10 * error


def test_a_run_of_the_top_layer_stores_only_that_and_resumes_exactly(recipe, source, tmp_path, weights):
    flags = [
        "--init-from",
        source,
        "--frozen-layers",
        2,
        "--kept-copies",
        2,
        "--loss",
        "ctc",
        "--num-epochs",
        1,
    ]
    recipe.train(tmp_path / "stopped", *flags, "--max-steps", 4, base=QUICK)
    shards = {path: path.stat().st_mtime_ns for path in recipe.data.glob("cache/frozen-*/*")}
    whole, resumed = (
        weights(recipe.train(tmp_path / name, *flags, base=QUICK) / "last.pt")
        for name in ("whole", "stopped")
    )
    assert shards and shards == {
        path: path.stat().st_mtime_ns for path in recipe.data.glob("cache/frozen-*/*")
    }
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    initial = load_initial_model(source).network.weights
    initial = {name: weight for name, weight in initial.items() if name.startswith("acoustic.encoder.")}
    assert all(
        ".layers.2." in name and not torch.equal(whole[name], initial[name])
        for name in whole.keys() & initial
    )
    assert TorchNetwork.load(tmp_path / "whole" / "last.pt").weights.keys() >= initial.keys()
    with pytest.raises(AsrkitError, match="frozen_layers: was 2, now 1"):
        recipe.train(tmp_path / "whole", *flags, "--frozen-layers", 1, "--num-epochs", 2, base=QUICK)


def test_kept_frames_follow_the_audio_and_the_layers_and_replace_the_old_ones(fresh, source):
    def first_frames(layers=1):
        task = make_task(fresh, *QUICK, "--init-from", source, "--frozen-layers", layers, "--loss", "ctc")
        task.setup()
        return task.valid_batches()[0].features

    fresh.prepare("--feature-storage", "none")
    before = first_frames()
    for path in fresh.folder.glob("my corpus/*/dev-clean/*/*/*.flac"):
        soundfile.write(path, soundfile.read(path)[0][::-1], 16000)
    reversed_audio = first_frames()
    assert not torch.allclose(reversed_audio, before, atol=0.1)
    assert not torch.allclose(first_frames(layers=2), reversed_audio, atol=0.1)
    assert len(list(fresh.data.glob("cache/frozen-*/**/*.npz"))) == 2  # a shard of each set


def test_the_frame_rate_is_raised_only_where_the_tokens_need_it(recipe, source, tmp_path):
    """A letter lasts about 150 ms."""
    parakeet(tmp_path, stride=8)
    for folder, loss, factor in ((source, "ctc", 2), (source, "transducer", 1), (tmp_path, "ctc", 1)):
        task = make_task(recipe, *QUICK, "--init-from", folder, "--tokens", "char", "--loss", loss)
        assert task.metadata["model_settings"]["upsampling"] == factor


def test_a_gpu_trains_everything_unless_a_flag_freezes_layers(recipe, source, tmp_path):
    conf = tmp_path / "train.yaml"
    conf.write_text("frozen_layers: 2\nbatch_shapes: 0\n")
    flags = (*QUICK, "--init-from", source, "--conf", conf)
    gpu = DryRunRanks(gpu_bytes=10**10)
    assert trained_parts(make_task(recipe, *flags)) == {"layers.2"}
    assert trained_parts(make_task(recipe, *flags, ranks=gpu)) >= {
        "subsampling.linear",
        "layers.0",
        "layers.2",
    }
    assert trained_parts(make_task(recipe, *flags, "--frozen-layers", 1, ranks=gpu)) == {
        "layers.1",
        "layers.2",
    }


@pytest.mark.parametrize("flags", [[], ["--frozen-layers", 1, "--lora-rank", 2, "--kept-copies", 1]])
def test_parakeet_trains_on_a_gpu(recipe, source, tmp_path, flags, capsys):
    base = ["--init-from", source, "--max-duration", 8, "--valid-wer", "false", "--compile", "false"]
    with pretend_gpu():
        recipe.train(
            tmp_path, *flags, "--max-steps", 2, "--batch-shapes", 0 if flags else 1, base=base, device="cuda"
        )
    assert ("captured the encoder" in capsys.readouterr().out) == (not flags)
    name = "acoustic.encoder.encoder.layers.1.self_attn.q_proj.weight"
    trained = TorchNetwork.load(tmp_path / "last.pt").weights[name]
    assert 0 < (trained - load_initial_model(source).network.weights[name]).abs().max() < 0.01


def test_a_gpu_continues_a_run_that_a_cpu_began_in_part(recipe, source, tmp_path):
    (tmp_path / "train.yaml").write_text("frozen_layers: 2\n")
    flags = [
        "--conf",
        tmp_path / "train.yaml",
        "--init-from",
        source,
        "--batch-shapes",
        0,
        "--compile",
        "false",
    ]
    recipe.train(tmp_path / "exp", *flags, "--max-steps", 1, base=QUICK)
    with pretend_gpu():
        recipe.train(tmp_path / "exp", *flags, "--max-steps", 2, base=QUICK, device="cuda")
    assert load_checkpoint(tmp_path / "exp" / "last.pt")["progress"]["step"] == 2


def test_blocks_are_checkpointed_only_where_memory_is_short(recipe, source):
    flags = ("--init-from", source, "--valid-wer", "false", "--cuda-graphs", "false")
    for gigabytes, expected in ((10, False), (1.4, True)):
        task = make_task(recipe, *flags, ranks=DryRunRanks(gpu_bytes=int(gigabytes * 1e9)))
        assert {block.checkpointing for block in task.acceleration.blocks} == {expected}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--frozen-layers", 4], "the encoder has only 3 layer"),
        (["--upsampling", 3], "upsampling must divide the encoder's subsampling, 16"),
        (["--frozen-layers", 1, "--splice-prob", 0.5], "splice_prob needs the features"),
    ],
)
def test_bad_settings_get_one_error(recipe, source, flags, message):
    with pytest.raises(AsrkitError, match=message):
        make_task(recipe, *QUICK, "--init-from", source, *flags)
