import functools
import logging
import re
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import yaml

from asrkit.core import AsrkitError
from asrkit.core.flags import parse_settings
from asrkit.core.settings import flatten
from asrkit.data.batching import plan_batches
from asrkit.models.acoustic import AcousticModel
from asrkit.models.encoders.registry import ENCODERS
from asrkit.recipe import train_main
from asrkit.recipe.train.batch_size import choose_batches
from asrkit.recipe.train.main import TrainConfig
from asrkit.training.optim.config import OptimizerConfig, learning_rate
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

    longer = dry_run(monkeypatch, capsys, recipe, exp, *flags, "--num-epochs", 200)
    assert longer["continues"].startswith(str(exp)) and "continues" not in plan
    assert longer["updates"] == 200 * longer["updates_per_epoch"]
    assert all(longer[key] == plan[key] for key in ("warmup_updates", "peak_rate", "ctc_warmup_updates"))


def test_a_dry_run_plans_for_ranks_that_the_machine_lacks(monkeypatch, capsys, recipe, tmp_path):
    plan = dry_run(
        monkeypatch, capsys, recipe, tmp_path, *SMALL, "--world-size", 4096, "--valid-wer", "false"
    )
    assert (plan["ranks"], plan["device"], plan["updates_per_epoch"]) == (4096, "GPUs of 80 GB", 1)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"optimizer": "muon", "schedule": "linear", "warm_step": 410, "learning_rate": 0.0026}),
        (["--warm-step", 77, "--learning-rate", 0.1], {"warm_step": 77, "learning_rate": 0.1}),
        (["--optimizer", "noam"], {"schedule": "noam", "warm_step": 5000, "weight_decay": 1e-6}),
        (["--optimizer", "adam"], {"learning_rate": 1e-3, "weight_decay": 1e-6}),
        (["--init-from", "model"], {"optimizer": "adamw", "learning_rate": 1e-4}),
        (["--init-from", "model", "--base-rate", 0.008], {"optimizer": "muon", "learning_rate": 0.0026}),
    ],
)
def test_the_plan_chooses_what_the_manual_says(flags, expected):
    optimization = plan_of(settings(*flags), 100, 8, 33_000_000).optimization
    assert {key: getattr(optimization, key) for key in expected} == expected


def test_a_given_batch_is_not_shrunk():
    batching = settings("--max-duration", 500).speech.batching
    assert choose_batches(batching, 3600, 1, 64, lambda: 10).max_duration == 500


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--optimizer", "noam"],
        ["--optimizer", "sgd", "--vgg-frontend", "--is-espnet-structure"],
        ["--init-from", "model", "--streaming"],
        ["--size-by-hours", "--dry-run", "--hours", 960],
    ],
    ids=str,
)
def test_giving_the_value_that_help_shows_changes_nothing(flags, capsys):
    with pytest.raises(SystemExit):
        settings(*flags, "--help")
    shown = re.findall(r"^  (--[\w-]+).*  \[(.*)\]$", capsys.readouterr().out, re.M)
    assert len(shown) > 80
    expected = flatten(settings(*flags, "--data-dir", "/data")) | {"init_overrides": None}
    for flag, value in shown:
        found = flatten(settings(*flags, f"{flag}={value}", "--data-dir", "/data")) | {"init_overrides": None}
        assert found == expected, flag


@pytest.mark.parametrize("model_type", ["conformer", "transformer", "contextnet"])
def test_a_file_that_only_names_an_encoder_gets_the_form_that_learns_well(tmp_path, model_type):
    (tmp_path / "mine.yaml").write_text(f"model_type: {model_type}\n")
    config = settings("--conf", tmp_path / "mine.yaml")
    assert config.speech.model.encoder == ENCODERS[model_type]()
    assert config.trainer.optimization == OptimizerConfig()
    with torch.device("meta"):
        assert AcousticModel(config.speech.model, 80, 42).encoder.spectral is not None


def test_help_begins_with_a_dozen_flags_and_leaves_out_those_of_other_variants(capsys):
    def help_of(*flags):
        with pytest.raises(SystemExit):
            settings(*flags, "--help")
        return capsys.readouterr().out

    first_group = help_of().split("Most runs need only these:")[1].split("\n\n")[0]
    assert len(re.findall("^  --", first_group, re.M)) == 13
    assert "--threshold" not in help_of() and "--threshold" in help_of("--sync", "asp")
    assert "--den-scale" in help_of() and "--den-scale" not in help_of("--loss", "ctc")


def test_another_encoder_sheds_the_keys_of_the_one_that_it_replaces(tmp_path):
    conf = RECIPE / "conf" / "small.yaml"
    assert settings("--conf", conf, "--model-type", "wavenet").speech.model.encoder.width == 160
    (tmp_path / "mine.yaml").write_text(f"base: {conf}\nmodel_type: wavenet\n")
    assert settings("--conf", tmp_path / "mine.yaml").speech.model.model_type == "wavenet"
    with pytest.raises(AsrkitError, match="context_every does nothing with model_type wavenet"):
        settings("--conf", tmp_path / "mine.yaml", "--context-every", 2)


def test_a_run_of_the_first_release_keeps_its_settings_unless_a_flag_changes_them():
    exp = ROOT / "tests" / "releases" / "v1" / "exp-defaults"
    config = settings(
        "--conf", RECIPE / "conf" / "conformer_mmi_small.yaml", "--exp-dir", exp, "--grad-clip", 1
    )
    encoder, optimization = config.speech.model.encoder, config.trainer.optimization
    assert (encoder.attention_dim, encoder.frontend_channels, encoder.subsampling) == (8, 2, 4)
    assert (optimization.schedule, optimization.warm_step, optimization.grad_clip) == ("noam", 5000, 1)
    assert (config.speech.batching.target_updates, config.trainer.max_steps) == (None, None)


@pytest.mark.parametrize("run", ["v1/exp-defaults", "v1/exp-wavenet", "v2/exp"])
def test_an_old_runs_hparams_as_the_conf_give_a_new_run_its_settings(run):
    exp = ROOT / "tests" / "releases" / run
    resumed = settings("--exp-dir", exp)
    new = settings("--conf", exp / "hparams.yml", "--exp-dir", "/nowhere")
    assert (new.speech.model, new.speech.objective) == (resumed.speech.model, resumed.speech.objective)
    assert new.trainer.optimization == resumed.trainer.optimization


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


@pytest.mark.parametrize("size", ["--max-duration", "--batch-size"])
@pytest.mark.parametrize("flag", ["--target-updates", "--min-step-duration"])
def test_a_flag_that_chooses_the_batch_size_is_refused_beside_a_given_size(flag, size):
    with pytest.raises(AsrkitError, match=f"{flag}: .* does nothing with .* Add {size} none"):
        settings(flag, 50, size, 8)


def test_the_noam_optimizer_as_a_flag_overrides_a_files_rate_but_not_a_flags():
    paper = ["--conf", RECIPE / "conf" / "conformer_paper.yaml", "--optimizer", "noam"]
    assert settings(*paper).trainer.optimization.schedule == "noam"
    with pytest.raises(AsrkitError, match="--base-rate: base_rate does nothing with schedule noam"):
        settings(*paper, "--base-rate", 0.002)
