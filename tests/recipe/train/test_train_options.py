import re
import sys

import numpy as np
import pytest
import soundfile
import torch
import yaml

from asrkit.core import AsrkitError
from asrkit.core.flags import parse_settings
from asrkit.inference import Model
from asrkit.models import ModelOutput
from asrkit.models.encoders.registry import ENCODERS
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training.ranks import Ranks
from tests.programs import RECIPE, ROOT, error_counts, run

TRAINING_CONFS = sorted(
    path
    for path in ROOT.glob("egs/*/conf/*.yaml")
    if path.stem not in ("prepare", "decode")
    and "init_from" not in yaml.safe_load(path.read_text())
    and (path.parents[1] / "decode.py").exists()
)
DECODER = (
    "--att-rate",
    0.4,
    "--num-decoder-layers",
    1,
    "--decoder-feedforward-dim",
    64,
    "--decoder-dropout",
    0,
)


def task_of(recipe, *flags):
    task = build_task(parse_settings(TrainConfig, recipe.train_flags("exp", *flags), {}), Ranks())
    task.setup()
    return task


def info(exp, epoch):
    return yaml.safe_load((exp / f"epoch-{epoch}-info").read_text())


def stated_settings(conf):
    """Return what a configuration and its bases say, read without asrkit."""
    own = yaml.safe_load(conf.read_text(encoding="utf-8"))
    bases = own.pop("base", [])
    settings = {}
    for base in [bases] if isinstance(bases, str) else bases:
        settings |= stated_settings(conf.parent / base)
    return settings | own


@pytest.mark.parametrize("conf", TRAINING_CONFS, ids=lambda path: f"{path.parts[-3]}/{path.stem}")
def test_every_configuration_trains_the_model_and_the_loss_that_it_states(recipe, tmp_path, conf):
    """The published sizes too, on the tiny corpus, whose characters stand in for their tokens."""
    flags = recipe.train_flags(tmp_path, "--tokens", "char", "--max-duration", 2, base=["--conf", conf])
    config = parse_settings(TrainConfig, flags, {})
    stated = {"model_type": "conformer", "loss": "mmi", "ctc_weight": 0.2} | stated_settings(
        conf
    )  # the defaults
    task = build_task(config, Ranks())
    assert task.metadata["model_settings"]["model_type"] == stated["model_type"]
    if stated["model_type"] != "quartznet":  # whose last layers are wider than its blocks
        assert task.width == stated.get("attention_dim", stated.get("width", task.width))

    # One utterance of 0.24 s without words, after any warm-up.
    views = task.model.views
    targets = task.model.targets([task.train.words[0][:0]] * views, [{}] * views, task.ranks.device)
    batch = task.train_batches(1)[0]._replace(
        indices=torch.tensor([0]),
        features=torch.randn(1, 24, 80),
        lengths=torch.tensor([24]),
        targets=targets,
    )
    loss = task.loss(task.model, batch, 10**6)
    assert loss.count == 24 / stated.get("subsampling", 24 / loss.count)

    att_rate = stated.get("att_rate", 0)
    shares = {stated["loss"]: 1 - att_rate}
    if stated["loss"] == "mmi" and stated.get("ctc_weight"):
        shares["ctc"] = (1 - att_rate) * stated["ctc_weight"]
    if stated["loss"] == "transducer":
        shares = {"simple": 0.5, "pruned": 1, "ctc": stated_settings(conf).get("ctc_weight", 0)}
    if att_rate:
        shares["attention"] = att_rate
    shares |= {
        name: stated[f"{name}_weight"] for name in ("consistency", "context") if f"{name}_weight" in stated
    }
    parts = {name: metric.total.item() for name, metric in loss.metrics.items() if name != "padding"}
    if len(shares) > 1:
        assert parts.keys() == shares.keys()
        assert loss.total.item() == pytest.approx(
            sum(shares[name] * parts[name] for name in shares), rel=1e-4
        )
    else:
        assert not parts

    loss.total.backward()
    for name, weight in task.model.named_parameters():
        assert weight.grad.isfinite().all(), name
        # Without words the decoder has one position, so its self-attention has nothing to choose from.
        has_no_choice = re.search(r"self_attention\.(query|key)", name)
        # So has a Zipformer's slowest stack, in so few frames.
        has_no_choice = has_no_choice or re.search(r"weights\.(query|key)", name)
        assert weight.dim() < 2 or has_no_choice or weight.grad.any(), name

    # An utterance of 40 ms can be trained on and recognised too.
    shortest = batch._replace(features=batch.features[:, :4], lengths=torch.tensor([4]))
    assert task.loss(task.model, shortest, 10**6).count > 0
    shortest = shortest._replace(
        targets=task.model.targets([task.train.words[0][:0]], [{}], task.ranks.device)
    )
    ref_words = task.loss(task.model.eval(), shortest, None).metrics["wer"].divisor
    assert ref_words == len(task.valid.utterances[0].text.split())


def test_a_40_ms_utterance_stops_neither_training_nor_decoding(fresh, capsys):
    for part, speaker in (("train-clean-5", 1), ("dev-clean", 2), ("dev-clean-2", 3)):
        chapter = fresh.folder / "my corpus" / "LibriSpeech" / part / str(speaker) / "7"
        soundfile.write(chapter / f"{speaker}-7-99.flac", np.zeros(640), 16000)
        (chapter / "more.trans.txt").write_text(f"{speaker}-7-99\n")
    fresh.prepare()
    exp = fresh.train(fresh.folder / "exp", "--num-epochs", 1, "--batch-size", 1, "--time-warp-frames", 5)
    fresh.decode(exp, "--batch-size", 1)
    assert (
        info(exp, 1)["step"] == 41
        and "3-7-99" in (exp / "decode" / "epoch-1-1best" / "hyp-dev-clean-2.txt").read_text()
    )


@pytest.mark.parametrize("loss", ["ctc", "mmi"])
def test_the_attention_decoder_learns_beside_either_loss(recipe, trained, tmp_path, weights, capsys, loss):
    alone = ("--ctc-weight", 0) if loss == "mmi" else ()
    exp = recipe.train(tmp_path, "--num-epochs", 8, "--loss", loss, *alone, *DECODER)
    last = info(exp, 8)
    assert last["valid_loss"] == pytest.approx(
        0.6 * last[f"valid_{loss}"] + 0.4 * last["valid_attention"], rel=1e-4
    )
    assert last["valid_attention"] < info(exp, 1)["valid_attention"]
    assert "decoder.output.weight" in weights(exp / "last.pt") and not any(
        "decoder" in key for key in weights(trained / "last.pt")
    )
    recipe.decode(exp)
    errors, words = error_counts(capsys.readouterr().out)
    assert errors <= words / 5


def test_the_alignment_model_is_added_early_in_training_only(recipe, tmp_path):
    tdnn = ["--conf", RECIPE / "conf" / "tdnn_lstm_small.yaml", "--width", 16, "--num-epochs", 1]
    aligning = (
        "--use-ali-model",
        "--ali-model-dir",
        recipe.train(tmp_path / "ali", base=tdnn),
        "--ali-model-epoch",
        1,
    )
    helped, plain = task_of(recipe, *aligning), task_of(recipe)
    assert helped.model.state_dict().keys() == plain.model.state_dict().keys()
    batch = helped.train_batches(1)[0]
    inputs = (batch.features, batch.lengths, batch.targets)
    guide, frames = Model.load(tmp_path / "ali" / "epoch-1.pt").network.acoustic(*inputs[:2])
    for step, weight in ((0, 1), (1500, 0.25), (4000, 0), (None, 0)):
        output = ModelOutput(None, plain.acoustic(*inputs[:2])[0] + weight * guide, frames)
        expected, _ = plain.model.loss.losses(output, batch.targets.head, step)
        torch.testing.assert_close(helped.model(*inputs, step).total, expected)
    with pytest.raises(AsrkitError, match="another frame rate: its subsampling is 4, not 2"):
        task_of(recipe, *aligning, "--subsampling", 2)
    with pytest.raises(AsrkitError, match=r"epoch-1\.pt and the model in training do not belong together"):
        task_of(recipe, *aligning, "--tokens", "char")


def test_features_on_the_fly_are_the_stored_ones(fresh, capsys):
    fresh.prepare("--speed-perturb", "--speed-copies", "stored")
    stored = task_of(fresh).train_batches(1)
    expected = [stored[position].features for position in range(5)]
    computed = [task_of(fresh, "--on-the-fly-feats").train_batches(1)]
    fresh.prepare("--speed-perturb", "--feature-storage", "none")
    assert not list(fresh.data.rglob("*.ark"))
    for batches in (*computed, task_of(fresh).train_batches(1)):
        torch.testing.assert_close(
            [batches[position].features for position in range(5)], expected, atol=1e-3, rtol=0
        )
    fresh.decode(fresh.train(fresh.folder / "exp", "--max-steps", 1))
    assert "%WER" in capsys.readouterr().out


def test_noise_reaches_training_batches_and_never_validation(fresh, unpacked):
    fresh.prepare("--stop-stage", 3)
    with pytest.raises(AsrkitError, match=r"Run prepare\.sh with --musan-dir"):
        task_of(fresh, "--enable-musan")
    fresh.prepare("--stop-stage", 3, "--musan-dir", unpacked("musan"))
    noisy, clean, bare = (
        task_of(fresh, "--enable-musan", "--musan-prob", 1),
        task_of(fresh, "--enable-musan", "false"),
        task_of(fresh, "--augment", "false"),
    )
    assert torch.equal(noisy.train_batches(1)[0].features, noisy.train_batches(1)[0].features)
    assert noisy.train_batches(1)[0].features.mean() > clean.train_batches(1)[0].features.mean() + 0.2
    assert torch.equal(noisy.valid_batches()[0].features, bare.valid_batches()[0].features)


def test_features_of_the_wrong_size_are_refused_before_training(fresh):
    fresh.prepare("--stop-stage", 3)
    (fresh.data / "features" / "settings.json").write_text('{"num_mel_bins": 40}')
    with pytest.raises(AsrkitError, match=r"features of size 80, but features/settings\.json says 40"):
        task_of(fresh)
    with pytest.raises(SystemExit, match="num_ceps 30 is more than num_mel_bins 23"):
        fresh.prepare("--feature-type", "mfcc", "--num-mel-bins", 23, "--num-ceps", 30)
    with pytest.raises(SystemExit, match="num_ceps does nothing with feature_type fbank"):
        fresh.prepare("--num-ceps", 13)


def test_the_best_model_can_be_chosen_by_wer(recipe, tmp_path):
    exp = recipe.train(tmp_path, "--num-epochs", 5, "--best-by", "wer")
    rates = [info(exp, epoch)["valid_wer"] for epoch in range(1, 6)]
    assert yaml.safe_load((exp / "best-epoch-info").read_text())["epoch"] == 1 + np.argmin(rates)
    with pytest.raises(AsrkitError, match="best_by wer needs valid_wer"):
        recipe.train(tmp_path, "--best-by", "wer", "--valid-wer", "false")


def test_output_that_stays_all_blank_gets_a_warning(recipe, tmp_path, messages):
    task = task_of(recipe, "--loss", "ctc")
    task.acoustic.output.bias.data[0] = 50
    with torch.no_grad():
        metrics = task.loss(task.model, task.valid_batches()[0], None).metrics
    task.end_epoch(
        tmp_path, 2, {name: float(total / divisor) for name, (total, divisor, _) in metrics.items()}
    )
    assert "still all blank after 2 epochs" in messages[-1]


@pytest.mark.slow
@pytest.mark.parametrize("amp", ["false", "true"])
def test_a_scripted_model_trains_and_opens_without_asrkit(recipe, tmp_path, amp):
    exp = recipe.train(
        tmp_path, "--num-epochs", 3, "--torchscript", "--torchscript-epoch", 2, "--amp", amp, *DECODER
    )
    assert sorted(path.name for path in exp.glob("*script*")) == ["epoch-2-script.pt", "epoch-3-script.pt"]
    assert info(exp, 3)["valid_loss"] < info(exp, 1)["valid_loss"]
    inputs = torch.randn(2, 70, 80), torch.tensor([70, 31])
    torch.save((inputs, Model.load(exp / "epoch-3.pt").network.acoustic(*inputs)), exp / "io.pt")
    code = "import sys, torch; sys.modules['asrkit'] = None; inputs, outputs = torch.load('io.pt'); "
    run(
        sys.executable,
        "-c",
        code + "torch.testing.assert_close(torch.jit.load('epoch-3-script.pt')(*inputs), outputs)",
        cwd=exp,
    )


@pytest.mark.slow
def test_a_compiled_model_takes_the_same_steps(recipe, tmp_path, weights):
    flags = ("--optimizer", "sgd", "--max-steps", 3, "--num-encoder-layers", 1)
    compiled, plain = recipe.train(tmp_path / "a", *flags, "--compile"), recipe.train(tmp_path / "b", *flags)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    torch.testing.assert_close(weights(compiled / "last.pt"), weights(plain / "last.pt"), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_second_run_compiles_no_kernel(recipe, tmp_path):
    code = """if True:
        import pathlib, numba.core.event, asrkit.recipe
        with numba.core.event.install_recorder("numba:compile") as compiled:
            asrkit.recipe.train_main(pathlib.Path())
            own = len(compiled.buffer)
            numba.njit(lambda: 0)()
        print(f"compilations: {own}, then {len(compiled.buffer) > own}")"""
    for name in ("first", "second"):
        output = run(sys.executable, "-c", code, *recipe.train_flags(tmp_path / name, "--num-epochs", 1))
    assert "compilations: 0, then True" in output


def test_the_padding_is_reported(recipe):
    task = task_of(recipe)
    batch = task.train_batches(1)[0]
    padded, frames, _ = task.loss(task.model, batch, 0).metrics["padding"]
    assert padded / frames == pytest.approx((batch.features == 0).all(2).float().mean()) and padded > 0


def test_the_manuals_own_encoder_plugs_in_and_a_checkpoint_cannot_load_it(recipe, tmp_path, capsys):
    (code,) = re.findall(
        r"```python\n(# my_encoder\.py.*?)```",
        (ROOT / "docs" / "models.md").read_text(encoding="utf-8"),
        re.S,
    )
    plugin = tmp_path / "my_encoder.py"
    plugin.write_text(code)
    flags = [
        "--plugin",
        plugin,
        "--model-type",
        "mine",
        "--hidden",
        64,
        "--max-duration",
        6,
        "--num-epochs",
        8,
    ]
    exp = recipe.train(
        tmp_path / "exp",
        "--ctc-warmup-steps",
        3,
        "--warm-step",
        5,
        base=["--conf", RECIPE / "conf" / "two_cores.yaml", *flags],
    )
    del ENCODERS["mine"], sys.modules["asrkit_plugin_my_encoder"]
    with pytest.raises(
        SystemExit, match=r'has the encoder "mine", which is not built in\. Give its Python file as --plugin'
    ):
        recipe.decode(exp)
    recipe.decode(exp, "--plugin", plugin)
    errors, words = error_counts(capsys.readouterr().out)
    assert errors <= words / 4
    plugin.with_name("wrong.py").write_text(
        code.replace('"mine"', '"wrong"').replace("self.subsampling = 4", "self.subsampling = 3")
    )
    with pytest.raises(AsrkitError, match='the encoder "wrong" maps lengths'):
        recipe.train(
            tmp_path / "wrong", base=["--plugin", plugin.with_name("wrong.py"), "--model-type", "wrong"]
        )
    del ENCODERS["mine"], ENCODERS["wrong"]
