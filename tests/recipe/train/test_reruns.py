"""A rerun of train.py changes what the user named and nothing else, and fine-tuning keeps every head."""

import re

import pytest
import torch
import yaml

from asrkit.core import AsrkitError
from asrkit.core.flags import parse_settings
from asrkit.recipe.new import suggestions
from asrkit.recipe.train.adapting import load_initial_model
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.training import Ranks
from tests.programs import RECIPE

TRANSDUCER = ["--loss", "transducer", "--predictor-dim", 8, "--joiner-dim", 8]
DECODER = ["--att-rate", 0.3, "--num-decoder-layers", 1, "--decoder-feedforward-dim", 8]
MODEL = ["--model-type", "convnet", "--width", 8, "--num-encoder-layers", 1, "--feedforward-dim", 8]
MODEL += ["--max-duration", 30, "--valid-wer", "false"]


def settings(*flags):
    return parse_settings(TrainConfig, [str(word) for word in flags], {"exp_dir": "/nowhere"})


@pytest.mark.parametrize(
    "flags",
    [
        "--momentum 0.5",
        "--lr-factor 1.0",
        "--loss ctc --den-scale 5",
        "--threshold 0.1",
        "--vgg-frontend --spectral-channels 32",
        "--schedule noam --learning-rate 0.1",
        "--max-lr 0.1",
        "--optimizer sgd --eps 0.1",
        "--loss ctc --learn-p",
        "--tau 9",
        "--left-context-ms 100",
    ],
)
def test_a_flag_that_would_do_nothing_is_refused_with_advice_that_works(flags):
    with pytest.raises(AsrkitError, match="does nothing with") as refusal:
        settings(*flags.split())
    (advice,) = re.findall(r"Add (.*), or leave it out", str(refusal.value))
    settings(*flags.split(), *advice.split())


def test_a_flag_may_replace_what_a_files_setting_needs(tmp_path):
    (tmp_path / "a.yaml").write_text("loss: mmi\nden_scale: 0.5\n")
    assert settings("--conf", tmp_path / "a.yaml", "--loss", "ctc").speech.objective.loss == "ctc"


def test_the_settings_show_which_front_end_is_used():
    config = settings("--conf", RECIPE / "conf" / "conformer_mmi.yaml", "--frontend-channels", 64)
    assert config.speech.model.encoder.spectral_channels == 0


def test_earlier_flags_hold_and_a_change_is_shown_and_recorded(recipe, tmp_path):
    recipe.train(tmp_path, "--max-steps", 1, "--time-stretch", 0.2, "--seed", 1, base=MODEL)
    recipe.train(tmp_path, "--max-steps", 2, "--seed", 2, base=[])
    now, before = (
        yaml.safe_load((tmp_path / f"hparams{end}.yml").read_text()) for end in ("", "-until-step-1")
    )
    assert {key for key in now if now[key] != before[key]} <= {"seed", "max_steps", "origin"}
    assert (before["seed"], now["seed"], now["time_stretch"]) == (1, 2, 0.2)
    assert "other settings: seed was 1, and is now 2\n" in (tmp_path / "log" / "log-train-0").read_text()


def test_a_restarted_command_goes_back_once(recipe, tmp_path):
    recipe.train(tmp_path, "--num-epochs", 2, base=MODEL)
    steps = torch.load(tmp_path / "epoch-1.pt")["progress"]["step"]
    for more in (1, 2):
        recipe.train(tmp_path, "--start-epoch", 2, "--max-steps", steps + more, base=MODEL)
    assert len(list((tmp_path / "superseded").iterdir())) == 1
    recipe.train(tmp_path, "--start-epoch", 2, "--max-steps", steps + 2, "--seed", 7, base=MODEL)
    assert len(list((tmp_path / "superseded").iterdir())) == 2


@pytest.mark.parametrize("head", [TRANSDUCER, [*DECODER, "--learn-p"]], ids=["transducer", "decoder and P"])
def test_other_tokens_keep_the_rows_of_the_old_ones_in_every_head(recipe, tmp_path, weights, head):
    old = recipe.train(tmp_path / "old", "--max-steps", 2, "--ctc-weight", 0.2, *head, base=MODEL) / "last.pt"
    initial = load_initial_model(old)
    kept = [f"--{key}={value}" for key, value in initial.network.head_settings.items()]

    def started(*flags):
        flags = recipe.train_flags(
            tmp_path / "new", "--init-from", old, "--tokens", "char", *flags, base=MODEL
        )
        return build_task(parse_settings(TrainConfig, flags, {}), Ranks())

    task = started(*kept)
    assert task.lang.tokens != initial.tokens
    new_rows, old_rows = (
        [tokens.index(token) for token in "HILNO"] for tokens in (task.lang.tokens, initial.tokens)
    )
    by_token = re.compile(r"(output|decoder\.embed|transducer\.embed|simple_\w+)\.(weight|bias)$")
    for name, weight in task.model.state_dict().items():
        stored = weights(old)[name]
        if name == "loss.p_logits":
            weight, stored = weight[new_rows][:, new_rows], stored[old_rows][:, old_rows]
        elif by_token.search(name):
            weight, stored = weight[new_rows], stored[old_rows]
        assert torch.equal(weight, stored), name


def test_a_head_that_is_dropped_is_named_and_a_new_recipe_keeps_it(recipe, tmp_path):
    old = recipe.train(tmp_path / "old", "--max-steps", 1, *TRANSDUCER, base=MODEL) / "last.pt"
    new = recipe.train(tmp_path / "new", "--max-steps", 1, "--init-from", old, base=MODEL)
    advice = "To keep them, give --loss transducer --predictor-dim 8 --joiner-dim 8."
    assert advice in (new / "log" / "log-train-0").read_text()

    facts = suggestions.Facts(hours=1, letters=30, pace=15, rate=16000, sharded=False, gpu=False)
    initial = load_initial_model(old)

    def chosen(initial):
        return {
            choice.key: choice.value
            for part in suggestions.choose_training(facts, "phone", initial)
            for choice in part
        }

    assert chosen(initial).items() >= {"loss": "transducer", "joiner_dim": 8}.items()
    initial.network.head_settings = {}
    assert chosen(initial)["loss"] == "mmi"
    initial.network.tokens = list(map(str, range(4000)))
    assert chosen(initial)["loss"] == "ctc"


@pytest.mark.parametrize("kind", ["wav2vec2-bert", "wav2vec2-conformer", "lasr_ctc"])
def test_a_model_that_cannot_be_an_encoder_is_refused_from_its_configuration(tmp_path, kind):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{kind}"}}')
    with pytest.raises(
        AsrkitError, match=f"a {kind} model cannot be an encoder. Give one of whisper, wav2vec2"
    ):
        load_initial_model(tmp_path)


def test_the_folder_alone_continues_a_run_whose_file_has_since_been_edited(recipe, tmp_path):
    conf = tmp_path / "mine.yaml"
    conf.write_text("time_stretch: 0.1\nnum_epochs: 3\n")
    exp = recipe.train(tmp_path / "exp", "--conf", conf, "--max-steps", 1, "--num-epochs", 2, base=MODEL)
    conf.write_text("time_stretch: 0.2\nnum_epochs: 3\n")
    other_default = RECIPE / "conf" / "conformer_mmi.yaml"
    config = parse_settings(TrainConfig, ["--exp-dir", str(exp)], {}, other_default)
    speech = config.speech
    assert (speech.model.model_type, speech.model.encoder.width, config.trainer.num_epochs) == (
        "convnet",
        8,
        2,
    )
    assert (speech.augmentation.time_stretch, speech.augmentation.time_warp_frames) == (0.2, 0)
