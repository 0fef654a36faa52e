"""Settings, figures and inputs that must not be ignored or mistaken for each other."""

import re

import pytest
import torch
import yaml

from asrkit.cli import main
from asrkit.core.checkpoint import load_checkpoint
from asrkit.core.flags import parse_settings
from asrkit.data.data_dir import DataDir
from asrkit.recipe.decode.main import DecodeConfig
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training import Callback, Metric
from asrkit.training.loop import Trainer
from asrkit.training.ranks import Ranks
from tests.inference.test_transcribe import recorded


def trainer_of(recipe, exp, *flags, callbacks=()):
    config = parse_settings(TrainConfig, recipe.train_flags(exp, "--valid-wer", "false", *flags), {})
    exp.mkdir(exist_ok=True)
    return Trainer(build_task(config, Ranks()), config.trainer, Ranks(), {}, callbacks)


def test_init_from_takes_the_dropout_and_records_the_width_that_it_keeps(recipe, trained, tmp_path, capsys):
    flags = ["--init-from", trained, "--dropout", 0.3, "--width", 8, "--max-steps", 1]
    exp = recipe.train(tmp_path, *flags, base=["--model-type", "convnet", "--max-duration", 6])
    for settings in (
        load_checkpoint(exp / "last.pt")["model_settings"],
        yaml.safe_load((exp / "hparams.yml").read_text()),
    ):
        assert (settings["dropout"], settings["width"]) == (0.3, 48)
    assert "width 8 is not used" in "".join(capsys.readouterr())


def test_one_file_as_added_words_and_as_added_text_gives_two_lms(fresh, tmp_path):
    added = tmp_path / "added.txt"
    added.write_text("HILO\nHILO\n")
    versions = set()
    for flag, other in (("--add-words", "--add-text"), ("--add-text", "--add-words")):
        fresh.prepare("--tokens", "char", flag, added, other, "none")
        versions.add(DataDir(fresh.data).version("lang_char/G"))
    assert len(versions) == 2


@pytest.mark.parametrize(("higher_is_better", "best_epoch"), [(True, 2), (False, 1)])
def test_best_by_follows_the_metrics_own_direction(recipe, tmp_path, higher_is_better, best_epoch):
    trainer = trainer_of(recipe, tmp_path, "--num-epochs", 2, "--best-by", "f1")
    loss_of = trainer.task.loss

    def loss_with_f1(model, batch, step):
        loss = loss_of(model, batch, step)
        loss.metrics["f1"] = Metric(trainer.progress.epoch, 1, higher_is_better)
        return loss

    trainer.task.loss = loss_with_f1
    trainer.run()
    assert trainer.progress.best_epoch == best_epoch


def test_validation_says_how_many_utterances_gave_nan(recipe, tmp_path, messages):
    def spoil_first(module, inputs, output):
        return output if module.training else torch.cat([output[:1] * torch.nan, output[1:]])

    class Spoil(Callback):
        def on_start(self, run):
            run.task.acoustic.output.register_forward_hook(spoil_first)

    trainer = trainer_of(recipe, tmp_path, "--num-epochs", 1, callbacks=[Spoil()])
    trainer.run()
    batches = len(trainer.task.valid_batches())
    assert any(f"{batches} utterances with NaN outputs left out" in message for message in messages)


def test_an_id_too_long_for_a_files_name_costs_no_transcript(trained, tmp_path):
    for folder in ("a", "b"):
        recorded(tmp_path / (folder * 200) / f"{'и' * 100}.wav", " HI NO ")
    scales = ["--lm-scale", "1", "--output-dir", str(tmp_path / "out")]
    main(["transcribe", str(trained), str(tmp_path / ("a" * 200)), str(tmp_path / ("b" * 200)), *scales])
    texts = [path.read_text() for path in (tmp_path / "out").glob("*.txt")]
    assert len(texts) == 2 and all(re.search(r"\bHI NO$", text.strip()) for text in texts)


def test_a_switch_that_stands_alone_counts_for_the_settings_that_need_it():
    config = parse_settings(DecodeConfig, ["--conditions", "--condition-utterances", "5"], {})
    assert (config.robustness.conditions, config.robustness.condition_utterances) == (True, 5)
