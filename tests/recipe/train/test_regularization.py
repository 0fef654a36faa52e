import shutil
from contextlib import suppress
from unittest import mock

import pytest

from asrkit.core import AsrkitError
from asrkit.core.flags import parse_settings
from asrkit.core.settings import flatten
from asrkit.data.data_dir import DataDir
from asrkit.recipe.train.main import TrainConfig
from asrkit.recipe.train.regularization import describe_memorizing
from tests.programs import RECIPE

REGULARIZERS = ("consistency_weight", "splice_prob", "room_prob", "noise_prob")


def planned(*flags):
    return flatten(parse_settings(TrainConfig, [str(word) for word in flags], {"exp_dir": "/nowhere"}))


def for_hours(hours, conf, *flags):
    conf = RECIPE / "conf" / f"{conf}.yaml"
    return planned("--conf", conf, "--dry-run", "--hours", hours, "--hours-get-copies", *flags)


@pytest.mark.parametrize(
    ("hours", "conf", "epochs"),
    [(5, "small", 2), (5, "small", 12), (5, "conformer_mmi", 3), (960, "conformer_mmi", 20)],
)
def test_a_run_that_cannot_memorise_pays_for_no_regulariser(hours, conf, epochs):
    settings = for_hours(hours, conf, "--num-epochs", epochs)
    assert not any(settings[key] for key in REGULARIZERS)
    assert settings["weight_decay"] == 0.05


def test_the_default_conformer_gets_every_regulariser_on_five_hours():
    settings = for_hours(5, "conformer_mmi")
    assert all(settings[key] for key in REGULARIZERS)
    assert (settings["weight_decay"], settings["frequency_masks"], settings["splice_start_epoch"]) == (
        0.2,
        3,
        4,
    )


def test_what_the_user_sets_wins_over_the_plan():
    settings = for_hours(
        5, "conformer_mmi", "--consistency-weight", 0, "--weight-decay", 0.01, "--babble-prob", 0.9
    )
    assert (settings["consistency_weight"], settings["weight_decay"], settings["noise_prob"]) == (0, 0.01, 0)
    assert settings["splice_prob"] == 0.6
    assert not any(for_hours(5, "conformer_mmi", "--regularization", 0)[key] for key in REGULARIZERS)


def test_a_head_with_a_language_model_of_its_own_gets_no_shuffled_phrases():
    settings = for_hours(5, "zipformer_transducer")
    assert settings["room_prob"] and not settings["splice_prob"]


def test_rooms_are_planned_only_while_the_audio_is_there(fresh):
    fresh.prepare()
    flags = ("--data-dir", fresh.data, "--num-epochs", 100)
    assert planned(*flags)["room_prob"]
    shutil.rmtree(fresh.folder / "my corpus")
    settings = planned(*flags)
    assert settings["consistency_weight"] and not settings["room_prob"]


def test_a_regularised_run_trains_and_keeps_its_strength(recipe, tmp_path):
    recipe.train(tmp_path, "--regularization", 1, "--num-epochs", 2, "--splice-start-epoch", 2)
    assert (tmp_path / "word_cuts.npz").is_file()
    assert "train_consistency" in (tmp_path / "epoch-2-info").read_text()
    with pytest.raises(AsrkitError, match="regularization"):
        recipe.train(tmp_path, "--regularization", 0.5, "--num-epochs", 3)


def test_the_plan_reads_the_data_only_if_a_value_depends_on_it(recipe, tmp_path):
    def reads_cuts(*flags):
        with mock.patch.object(DataDir, "utterances", autospec=True, side_effect=DataDir.utterances) as spy:
            with suppress(SystemExit):
                planned("--data-dir", recipe.data, *flags)
            return spy.called

    recipe.train(tmp_path, "--regularization", 1, "--max-steps", 1)
    assert reads_cuts("--max-duration", 6)
    assert not reads_cuts("--max-duration", 6, "--regularization", 0)
    assert not reads_cuts("--help") and not reads_cuts("--exp-dir", tmp_path)


def warnings(train, valid, strength=0.0):
    epochs = [{"train_loss": one, "valid_loss": other} for one, other in zip(train, valid)]
    return [
        text for count in range(len(epochs)) if (text := describe_memorizing(epochs[: count + 1], strength))
    ]


def test_a_run_is_told_once_that_it_memorises():
    train = [0.9**epoch for epoch in range(30)]
    (warning,) = warnings(train, [max(0.4, loss) for loss in train])
    assert "0.400" in warning and "--regularization 1" in warning
    (warning,) = warnings(train, [max(0.4, loss) for loss in train], strength=1.0)
    assert "--regularization" not in warning


def test_a_run_that_improves_or_has_converged_is_not_warned():
    falling = [0.9**epoch for epoch in range(30)]
    converged = [max(0.4, loss) for loss in falling]
    assert not warnings(falling, falling) and not warnings(converged, converged)
