import functools
import logging
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import yaml

from asrkit.core import AsrkitError
from asrkit.core.flags import parse_settings
from asrkit.data.batches.batching import plan_batches
from asrkit.models.acoustic import AcousticModel
from asrkit.recipe import train_main
from asrkit.recipe.train.main import TrainConfig
from asrkit.recipe.train.planning.batch_size import choose_batches
from asrkit.training.optim.schedules import learning_rate
from asrkit.training.plan import make_plan
from tests.programs import RECIPE, ROOT

CONFS = sorted(
    path
    for path in ROOT.glob("egs/*/conf/*.yaml")
    if path.stem not in ("prepare", "decode") and (path.parents[1] / "decode.py").exists()
)
SMALL = ["--conf", RECIPE / "conf" / "small.yaml", "--width", 16, "--num-encoder-layers", 1]


def settings(*flags):
    return parse_settings(TrainConfig, [str(word) for word in flags], {"exp_dir": "/nowhere"})


@functools.cache
def corpus(hours):
    """Frames of utterances as long as LibriSpeech's, each at three speeds."""
    rng = np.random.default_rng(0)
    seconds = np.where(rng.random(hours * 290) < 0.8, 14.0, 6.0) + rng.uniform(-3, 3, hours * 290)
    return np.concatenate([(100 * seconds / speed).astype(int) for speed in (0.9, 1.0, 1.1)])


@functools.cache
def batches_of(hours, max_duration, ranks):
    config = settings("--max-duration", max_duration).speech.batching
    return len(plan_batches(corpus(hours), config, ranks))


def plan_of(config, hours, ranks, parameters):
    """On GPUs that hold 600 s."""
    seconds = corpus(hours).sum() / 100
    batching = choose_batches(config.speech.batching, seconds, config.trainer.num_epochs, ranks, lambda: 600)
    return make_plan(config.trainer, batches_of(hours, batching.max_duration, ranks), parameters)


@pytest.mark.parametrize("conf", CONFS, ids=lambda path: f"{path.parts[-3]}/{path.stem}")
def test_every_configuration_has_a_sound_plan_for_any_corpus_and_cluster(conf):
    config = settings("--conf", conf)
    pretrained = config.speech.model.model_type == "huggingface"
    parameters = 40_000_000
    if not pretrained:
        with torch.device("meta"):
            parameters = sum(p.numel() for p in AcousticModel(config.speech.model, 80, 42).parameters())
        assert config.trainer.optimization.optimizer == "muon"
    if config.speech.objective.loss == "mmi":
        assert config.speech.objective.head.ctc_warmup_steps is None
    for hours in (5, 100, 960):
        for ranks in (1, 8, 64):
            plan = plan_of(config, hours, ranks, parameters)
            rank_seconds = corpus(hours).sum() / 100 / plan.updates_per_epoch / ranks
            step_floor = rank_seconds * ranks <= config.speech.batching.min_step_duration
            one_utterance = rank_seconds < 17
            assert plan.updates >= 15_000 or step_floor or one_utterance, (hours, ranks)
            assert 0 < plan.warmup_updates <= plan.updates / 10
            peak = learning_rate(plan.optimization, 256, plan.warmup_updates, 0)
            assert 1e-4 < peak <= 0.008
            assert learning_rate(plan.optimization, 256, plan.updates, 1) == 0


def dry_run(monkeypatch, capsys, recipe, exp, *flags):
    argv = ["train.py", "--dry-run", "--data-dir", recipe.data, "--exp-dir", exp, *flags]
    monkeypatch.setattr("sys.argv", [str(word) for word in argv])
    capsys.readouterr()
    monkeypatch.setattr(logging.getLogger("asrkit"), "handlers", [])
    train_main(RECIPE, "conf/conformer_mmi.yaml")
    return yaml.safe_load(capsys.readouterr().out)


def test_a_dry_run_prints_the_plan_that_training_follows(monkeypatch, capsys, recipe, tmp_path):
    flags = [*SMALL, "--num-epochs", 2, "--min-step-duration", 3, "--valid-wer", "false"]
    plan = dry_run(monkeypatch, capsys, recipe, tmp_path / "exp", *flags)
    assert not (tmp_path / "exp").exists()
    exp = recipe.train(tmp_path / "exp", "--log-interval", 1, base=flags)
    steps = [line for line in (exp / "log" / "log-train-0").read_text().splitlines() if ", rate " in line]
    rates = [float(line.split(", rate ")[1].split(",")[0]) for line in steps]
    assert len(steps) == pytest.approx(plan["updates"], abs=1)
    assert np.argmax(rates) + 1 == plan["warmup_updates"] > 1
    assert sum(" mmi " not in line for line in steps) == plan["ctc_warmup_updates"]


def test_a_dry_run_plans_for_ranks_that_the_machine_lacks(monkeypatch, capsys, recipe, tmp_path):
    plan = dry_run(
        monkeypatch, capsys, recipe, tmp_path, *SMALL, "--world-size", 4096, "--valid-wer", "false"
    )
    assert (plan["ranks"], plan["device"], plan["updates_per_epoch"]) == (4096, "GPUs of 80 GB", 1)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"optimizer": "muon", "course": "linear", "warm_step": 410, "learning_rate": 0.0026}),
        (["--warm-step", 77, "--learning-rate", 0.1], {"warm_step": 77, "learning_rate": 0.1}),
        (["--lr-factor", 1, "--momentum", 0.9], {"optimizer": "muon", "course": "linear"}),
        (
            ["--lr-factor", 5, "--schedule", "noam"],
            {"optimizer": "noam", "course": "noam", "warm_step": 5000},
        ),
        (["--optimizer", "noam"], {"course": "noam", "warm_step": 5000, "weight_decay": 1e-6}),
        (["--optimizer", "adam"], {"learning_rate": 1e-3, "weight_decay": 1e-6}),
        (["--max-lr", 0.002, "--schedule", "one_cycle"], {"course": "one_cycle"}),
        (["--init-from", "model"], {"optimizer": "adamw", "learning_rate": 1e-4}),
    ],
)
def test_explicit_flags_keep_their_meaning(flags, expected):
    optimization = plan_of(settings(*flags), 100, 8, 33_000_000).optimization
    assert {key: getattr(optimization, key) for key in expected} == expected


def test_a_given_batch_is_not_shrunk():
    batching = settings("--max-duration", 500).speech.batching
    assert choose_batches(batching, 3600, 1, 64, lambda: 10).max_duration == 500


def test_the_papers_flags_win_over_the_recipes_form():
    flags = ["--conf", RECIPE / "conf" / "conformer_mmi.yaml", "--vgg-frontend", "--is-espnet-structure"]
    with torch.device("meta"):
        ours, papers = (AcousticModel(settings(*each).speech.model, 80, 42) for each in (flags, flags[2:]))
    assert ours.state_dict().keys() == papers.state_dict().keys()


def test_another_encoder_sheds_the_keys_of_the_one_that_it_replaces(tmp_path):
    conf = RECIPE / "conf" / "small.yaml"
    assert settings("--conf", conf, "--model-type", "wavenet").speech.model.encoder.width == 160
    (tmp_path / "mine.yaml").write_text(f"base: {conf}\nmodel_type: wavenet\n")
    assert settings("--conf", tmp_path / "mine.yaml").speech.model.model_type == "wavenet"
    with pytest.raises(AsrkitError, match="context_every applies to model_type convnet"):
        settings("--conf", tmp_path / "mine.yaml", "--context-every", 2)


def test_a_run_of_the_first_revision_keeps_its_settings_unless_the_user_changes_them(tmp_path):
    (tmp_path / "last.pt").touch()
    stored = "model_type: conformer\noptimizer: noam\nwarm_step: 5000\nattention_dim: 96\nmax_steps: 3\n"
    (tmp_path / "hparams.yml").write_text(stored)
    (tmp_path / "mine.yaml").write_text(f"base: {RECIPE}/conf/conformer_mmi_small.yaml\nlr_factor: 2\n")
    config = settings("--conf", tmp_path / "mine.yaml", "--exp-dir", tmp_path, "--grad-clip", 1)
    encoder, optimization = config.speech.model.encoder, config.trainer.optimization
    assert (encoder.attention_dim, encoder.spectral_channels) == (96, 0)
    assert (optimization.course, optimization.warm_step) == ("noam", 5000)
    assert (optimization.lr_factor, optimization.grad_clip) == (2, 1)
    assert (config.speech.batching.target_updates, config.trainer.max_steps) == (None, None)


def planned(monkeypatch, capsys, tmp_path, *flags):
    no_data = SimpleNamespace(data=tmp_path / "data")
    plan = dry_run(monkeypatch, capsys, no_data, tmp_path / "exp", "--world-size", 8, *flags)
    assert not list(tmp_path.iterdir())
    return plan


def test_the_model_and_the_updates_follow_the_hours_without_any_data(monkeypatch, capsys, tmp_path):
    small, large = (planned(monkeypatch, capsys, tmp_path, "--hours", hours) for hours in (100, 960))
    assert small["hours_per_epoch"] == pytest.approx(100 * (1 + 1 / 0.9 + 1 / 1.1), abs=0.5)
    assert small["parameters"] < 32e6 < 70e6 < large["parameters"]
    assert 20_000 < small["updates"] < 24_000 and large["updates"] >= 78_000


def test_a_plan_for_given_hours_owes_nothing_to_the_run_in_the_folder(trained):
    flags = (
        "--conf",
        RECIPE / "conf" / "conformer_mmi.yaml",
        "--exp-dir",
        trained,
        "--dry-run",
        "--hours",
        960,
    )
    config = settings(*flags)
    assert (config.speech.model.encoder.attention_dim, config.trainer.num_epochs) == (512, 20)


def test_the_plan_counts_the_graphs_memory_and_what_checkpointing_saves(monkeypatch, capsys, tmp_path):
    flags = ("--hours", 10_000, "--gpu-memory", 3, "--attention-dim", 128, "--feedforward-dim", 256)
    with_graphs, plain, checkpointed = (
        planned(monkeypatch, capsys, tmp_path, *flags, *more)["max_duration"]
        for more in ((), ("--cuda-graphs", "false"), ("--gradient-checkpointing",))
    )
    assert 1.9 * with_graphs < plain < 0.5 * checkpointed


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (("--gpu-memory", 0.05), "give each rank 2 GB"),
        (("--gpu-memory", 0.145), "add --gradient-checkpointing"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_advice_that_works(
    monkeypatch, capsys, tmp_path, flags, advice
):
    flags = ("--hours", 100, "--feedforward-dim", 128, *flags)
    with pytest.raises(SystemExit, match=f"does not fit.*{advice}"):
        planned(monkeypatch, capsys, tmp_path, *flags)
    cure = ("--gpu-memory", 2) if "GB" in advice else ("--gradient-checkpointing",)
    assert planned(monkeypatch, capsys, tmp_path, *flags, *cure)["updates"]


def test_noise_is_on_where_it_was_prepared_unless_the_run_began_without(fresh, tmp_path):
    fresh.prepare()
    begun = fresh.train(tmp_path / "begun", "--max-steps", 1)
    (tmp_path / "noise").mkdir()
    soundfile.write(tmp_path / "noise" / "a.wav", np.random.default_rng(0).normal(0, 0.1, 8000), 16000)
    fresh.prepare("--musan-dir", tmp_path / "noise")
    for exp, flags, is_on in (
        (tmp_path, (), True),
        (tmp_path, ("--enable-musan", "false"), False),
        (begun, (), False),
    ):
        assert settings(*fresh.train_flags(exp, *flags)).speech.noise.enable_musan == is_on
