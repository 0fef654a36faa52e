import shutil

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from asrkit.core import AsrkitError
from asrkit.core.flags import parse_settings
from asrkit.core.settings import flatten
from asrkit.inference import Model
from asrkit.recipe.train.adapting import load_initial_model
from asrkit.recipe.train.main import TrainConfig
from tests.programs import ROOT

PLAIN_SGD = ("--optimizer", "sgd", "--augment", "false", "--grad-clip", 0, "--max-steps", 1)


def test_a_run_leaves_its_documented_files(trained):
    names = {path.name for path in trained.iterdir()}
    assert names >= {
        "epoch-1.pt",
        "epoch-8.pt",
        "epoch-8-info",
        "best_model.pt",
        "best-epoch-info",
        "hparams.yml",
        "last.pt",
    }
    losses = [yaml.safe_load((trained / f"epoch-{n}-info").read_text())["valid_loss"] for n in range(1, 9)]
    assert (
        yaml.safe_load((trained / "best-epoch-info").read_text())["valid_loss"] == min(losses) < losses[0] / 2
    )
    board = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("valid/loss")] == pytest.approx(losses)
    assert set(board.Tags()["scalars"]) >= {
        "train/learning_rate",
        "train/gradient_norm",
        "train/throughput",
        "valid/cer",
    }
    assert board.Scalars("valid/wer")[-1].value < 20 and board.Images("train/features")[0].height == 80
    assert (
        b"    predicted: " in board.Tensors("valid/transcripts/text_summary")[-1].tensor_proto.string_val[0]
    )
    assert (trained / "curves.png").read_bytes().startswith(b"\x89PNG")
    log = (trained / "log" / "log-train-0").read_text()
    assert (
        "left out 1 utterance(s) of train-clean-5, too short for their transcripts: 1-7-0" in log
        and "audio-s/s" in log
    )


def test_stopping_and_continuing_changes_no_bit(recipe, tmp_path, weights):
    flags = ("--num-epochs", 2, "--dropout", 0.1, "--accum-grad", 2, "--learn-p")
    whole = recipe.train(tmp_path / "whole", *flags)
    parts = recipe.train(tmp_path / "parts", *flags, "--max-steps", 3)
    assert [path.name for path in parts.glob("*.pt")] == ["last.pt"]
    recipe.train(parts, *flags, "--num-workers", 1)
    torch.testing.assert_close(weights(parts / "epoch-2.pt"), weights(whole / "epoch-2.pt"), rtol=0, atol=0)
    assert weights(parts / "epoch-2.pt")["loss.p_logits"].any()


def test_start_epoch_goes_back_and_keeps_what_it_supersedes(recipe, trained, tmp_path, weights):
    exp = shutil.copytree(trained, tmp_path / "exp", ignore=shutil.ignore_patterns("decode"))
    recipe.train(exp, "--num-epochs", 8, "--start-epoch", 7)
    torch.testing.assert_close(weights(exp / "epoch-8.pt"), weights(trained / "epoch-8.pt"), rtol=0, atol=0)
    assert {path.name for path in exp.glob("superseded/*/epoch-*.pt")} == {"epoch-7.pt", "epoch-8.pt"}
    with pytest.raises(AsrkitError, match="has no epoch 11, only 1 to 8"):
        recipe.train(exp, "--start-epoch", 12)


def test_accumulating_gives_the_gradient_of_the_whole_batch(recipe, tmp_path, weights):
    whole = recipe.train(tmp_path / "whole", *PLAIN_SGD, "--max-duration", 1000)
    parts = recipe.train(tmp_path / "parts", *PLAIN_SGD, "--accum-grad", 1000)
    torch.testing.assert_close(
        weights(parts / "epoch-1.pt"), weights(whole / "epoch-1.pt"), rtol=0, atol=1e-6
    )


def test_utterances_that_stretching_makes_too_short_are_counted_and_harmless(recipe, tmp_path, weights):
    exp = recipe.train(
        tmp_path, "--num-epochs", 1, "--subsampling", 18, "--time-stretch", 0.5, "--tokens", "char"
    )
    log = (exp / "log" / "log-train-0").read_text()
    assert "utterances without a path left out" in log and "subsampling by 18 costs" in log
    assert all(value.isfinite().all() for value in weights(exp / "epoch-1.pt").values())


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (["--width", 32], "width: was 48, now 32"),
        (["--loss", "ctc"], "loss: was mmi, now ctc"),
        (["--tokens", "char"], "tokens: was"),
    ],
)
def test_another_model_or_loss_is_refused_with_the_difference(recipe, trained, flags, difference):
    with pytest.raises(AsrkitError, match=f"(?s)belongs to a different run.*{difference}.*another --exp-dir"):
        recipe.train(trained, *flags)


def test_a_convnet_stored_without_the_later_settings_is_the_plain_one(recipe, tmp_path):
    plain = ("--spectral-channels", 0, "--context-every", 0)
    exp = recipe.train(tmp_path / "exp", *plain, "--num-epochs", 1)
    for path in exp.glob("*.pt"):
        stored = torch.load(path)
        for entry in ("identity", "model_settings", "settings"):
            del stored[entry]["spectral_channels"], stored[entry]["context_every"]
        torch.save(stored, path)
    assert stored["model"]["acoustic.encoder.embed.weight"].shape == (48, 4 * 80)
    assert Model.load(exp, epoch=1).network.acoustic.encoder.spectral is None
    with pytest.raises(AsrkitError, match=r"spectral_channels: was 0, now 8"):
        recipe.train(exp, "--spectral-channels", 8, "--num-epochs", 2)
    recipe.train(exp, *plain, "--num-epochs", 2)
    assert Model.load(exp, epoch=2, avg=2).language.label == "epoch-2-avg-2"


def test_other_data_is_refused_but_moved_data_is_not(fresh):
    fresh.prepare("--stop-stage", 3)
    exp = fresh.train(fresh.folder / "exp", "--max-steps", 1).rename(fresh.folder / "moved exp")
    fresh.data = fresh.data.rename(fresh.folder / "moved data")
    fresh.train(exp, "--max-steps", 2)
    assert "continuing at epoch 1, step 1" in (exp / "log" / "log-train-0").read_text()
    fresh.prepare("--stop-stage", 2, "--speed-perturb")
    with pytest.raises(
        AsrkitError, match=r"training data: was train-clean-5: 41 utterances.*now train-clean-5: 123"
    ):
        fresh.train(exp)


def test_training_before_preparing_says_so(fresh):
    with pytest.raises(AsrkitError, match=r"stage 1 of prepare.sh"):
        fresh.train(fresh.folder / "exp")


def test_the_recorded_settings_work_as_a_configuration(trained, tmp_path):
    def parse(*flags):
        return parse_settings(TrainConfig, ["--conf", str(trained / "hparams.yml"), *flags], {})

    unset = {"ali_model_dir": None}  # train.py gives it an absolute default, and these tests do not
    stored = torch.load(trained / "last.pt")["settings"]
    del stored["origin"]  # a record of where the settings came from
    assert flatten(parse()) | unset == stored | unset
    assert parse("--from-checkpoint").trainer.from_checkpoint is True
    assert parse("--from-checkpoint", str(tmp_path)).trainer.from_checkpoint == tmp_path


def test_an_export_is_refused_as_a_checkpoint_to_continue_from(tmp_path):
    export = ROOT / "tests" / "releases" / "v2" / "export" / "model.pt"
    with pytest.raises(AsrkitError, match=r"model.pt holds no training state.*--init-from"):
        parse_settings(TrainConfig, ["--exp-dir", str(tmp_path), "--from-checkpoint", str(export)], {})


def test_continuing_a_run_without_its_plugin_asks_for_the_plugin(tmp_path):
    (tmp_path / "last.pt").touch()
    (tmp_path / "hparams.yml").write_text("loss: mine\norigin: {flags: [loss]}\n")
    with pytest.raises(AsrkitError, match=r'not "mine". If a plugin adds it, give --plugin'):
        parse_settings(TrainConfig, ["--exp-dir", str(tmp_path)], {})


def test_a_run_that_stopped_before_its_first_validation_can_be_fine_tuned():
    exp = ROOT / "tests" / "releases" / "v2" / "exp-streaming"
    assert not (exp / "best_model.pt").exists()
    assert load_initial_model(exp).name == str(exp / "last.pt")
