"""What each option of train.py does to the first updates of a run.

Runs with one seed start from the same weights and see the same batches, so their figures can be compared.
"""

import contextlib
import functools
import math
import shlex

import pytest
import torch

from asrkit.recipe import train_main
from asrkit.training import Callback
from tests.releases.commands import as_a_program

PLAIN = (
    "--amp false --log-interval 1 --tensorboard false --valid-wer false --max-duration 4 --num-epochs 1 "
    "--optimizer sgd --momentum 0 --schedule constant --learning-rate 0.01 --warm-step 0 --weight-decay 0 "
    "--grad-clip 0 "
    "--time-stretch 0 --frequency-stretch 0 --spectral-drift 0 --frequency-masks 0 --time-masks-per-second 0"
)
TRANSFORMER = "--attention-dim 8 --nhead 2 --num-encoder-layers 1 --feedforward-dim 16 --frontend-channels 2"
ENCODERS = {
    "conformer": f"{TRANSFORMER} --kernel-size 3",
    "transformer": TRANSFORMER,
    "contextnet": "--width-factor 0.03 --stage-blocks 1,1,0,1,1 --block-layers 1",
    "convnet": "--width 8 --num-encoder-layers 2 --feedforward-dim 16 --kernel-size 3",
    "tdnn_lstm": "--width 8 --num-tdnn-layers 2 --num-lstm-layers 1",
    "deepspeech2": "--conv-channels 2 --num-conv-blocks 1 --width 8 --num-rnn-layers 1",
    "quartznet": "--num-blocks 5 --block-layers 1 --width 8 --kernel-scale 0.1",
    "wavenet": "--width 8 --num-stacks 1 --dilations 1,2 --kernel-size 3",
}
DECODER = "--att-rate 0.5 --num-decoder-layers 1 --decoder-feedforward-dim 16 --decoder-dropout 0"


def _all_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


class _Recorded(Exception):
    """Leaves a run at once, without the time that a last checkpoint and the plot of its curves take."""


class _Recorder(Callback):
    """Keeps the figures of the next `steps` updates."""

    def __init__(self, steps):
        self.steps = steps
        self.figures = {}

    def _record(self, **values):
        for name, value in values.items():
            self.figures.setdefault(name, []).append(float(value))

    def on_start(self, run):
        self.weights = _all_weights(run.task.model)

    def on_step(self, run):
        weights = _all_weights(run.task.model)
        self._record(
            step=run.progress.step,
            learning_rate=run.learning_rate,
            loss=run.recent["loss"],
            epoch_loss=run.epoch["loss"],
            gradient_norm=run.gradient_norm,
            update_norm=(weights - self.weights).norm(),
        )
        self.weights = weights
        if len(self.figures["step"]) == self.steps:
            raise _Recorded

    def on_epoch_end(self, run):
        self._record(valid_loss=run.valid["loss"])


@pytest.fixture(scope="module")
def train(recipe, tmp_path_factory):
    """Return a function that gives the figures of the first updates. Its flags win over the plain ones."""

    @functools.cache
    def figures(flags="", encoder="convnet", steps=1):
        model = f"--model-type {encoder} {ENCODERS[encoder]} --dropout 0"
        loss = "" if "--loss" in flags else "--loss mmi --ctc-weight 0 --ctc-warmup-steps 0"
        command = f"train.py --data-dir {shlex.quote(str(recipe.data))} {PLAIN} {model} {loss} {flags}"
        folder = tmp_path_factory.mktemp("options")
        recorder = _Recorder(steps)
        with as_a_program(shlex.split(command), folder), contextlib.suppress(_Recorded):
            train_main(folder, callbacks=[recorder])
        return recorder.figures

    return figures


@pytest.fixture(scope="module")
def first_loss(train):
    return lambda *args, **kwargs: train(*args, **kwargs)["loss"][0]


def close(expected):
    return pytest.approx(expected, rel=1e-4)


def test_a_seed_decides_the_run(first_loss):
    assert first_loss("--seed 42") == first_loss()
    assert first_loss("--seed 1") != close(first_loss())


def test_ctc_weight_adds_that_much_of_ctc(first_loss):
    assert first_loss("--loss ctc") != close(first_loss())
    assert first_loss("--ctc-weight 0.3") == close(first_loss() + 0.3 * first_loss("--loss ctc"))


def test_den_scale_is_a_factor_on_the_denominator(first_loss):
    numerator = first_loss("--den-scale 0")
    denominator = first_loss() - numerator
    assert denominator < -0.01  # the log of a probability
    assert first_loss("--den-scale 0.25") == close(numerator + 0.25 * denominator)


def test_ctc_warmup_steps_train_with_ctc_for_that_many_updates(train):
    warmed = train("--ctc-warmup-steps 2 --learning-rate 0", steps=3)["loss"]
    ctc = train("--loss ctc --learning-rate 0", steps=3)["loss"]
    mmi = train("--learning-rate 0", steps=3)["loss"]
    assert warmed == close([ctc[0], ctc[1], mmi[2]])


def test_att_rate_is_the_attention_decoders_share_of_the_loss(first_loss):
    attention = 2 * first_loss(DECODER) - first_loss()
    assert attention != close(first_loss())
    assert first_loss(f"{DECODER} --att-rate 0.2") == close(0.8 * first_loss() + 0.2 * attention)


def test_sgd_moves_by_the_rate_times_the_gradient(train):
    figures = train("--learning-rate 0.05", steps=2)
    assert figures["update_norm"] == close([0.05 * norm for norm in figures["gradient_norm"]])


def test_grad_clip_limits_the_gradients_norm(train):
    assert train()["gradient_norm"][0] > 0.1
    assert train("--grad-clip 0.1 --learning-rate 0.5")["update_norm"] == close([0.05])


def test_momentum_acts_from_the_second_update(train):
    plain = train(steps=2)["update_norm"]
    carried = train("--momentum 0.9", steps=2)["update_norm"]
    assert carried[0] == plain[0]
    assert carried[1] > 1.1 * plain[1]


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("--warm-step 2", [0.005, 0.01, 0.01]),
        ("--schedule noam --lr-factor 0.1 --warm-step 1", [0.1 / math.sqrt(8 * step) for step in (1, 2, 3)]),
        # The 40 usable utterances make 4 batches an epoch.
        ("--schedule linear", [0.01, 0.0075, 0.005]),
        ("--schedule linear --num-epochs 2", [0.01, 0.00875, 0.0075]),
        ("--schedule linear --accum-grad 2 --num-epochs 2", [0.01, 0.0075]),
        ("--schedule cosine", [0.01, 0.005 * (1 + math.sqrt(0.5)), 0.005]),
        ("--warm-share 0.5 --num-epochs 2", [0.0025, 0.005, 0.0075]),
        ("--schedule one_cycle --max-lr 0.02 --pct-start 0.5 --div-factor 10", [0.002, 0.011, 0.02]),
    ],
)
def test_a_schedule_gives_its_rates(train, flags, rates):
    flags += " --max-duration none --batch-size 10"
    assert train(flags, steps=len(rates))["learning_rate"] == close(rates)


@pytest.mark.parametrize(
    ("base", "option"),
    [
        ("", "--weight-decay 1"),
        ("", "--optimizer adam"),
        ("", "--output-lr-factor 5"),
        ("--optimizer adam", "--betas 0.5,0.5"),
        ("--optimizer adam", "--eps 0.01"),
        ("--optimizer adam --weight-decay 1", "--optimizer adamw"),
        ("--optimizer adamw", "--optimizer muon"),
    ],
)
def test_an_option_of_the_optimiser_changes_the_updates_and_not_the_first_loss(train, base, option):
    base += " --momentum 0.9"  # its default, since only SGD takes another
    without = train(base, steps=2)
    given = train(f"{base} {option}", steps=2)
    assert given["loss"][0] == without["loss"][0]
    assert given["update_norm"] != pytest.approx(without["update_norm"], rel=1e-3)


@pytest.mark.parametrize(
    ("base", "option"),
    [
        ("", "--time-stretch 0.2"),
        ("", "--frequency-stretch 0.2"),
        ("", "--spectral-drift 1"),
        ("", "--time-warp-frames 20"),
        ("", "--frequency-masks 2"),
        ("--frequency-masks 2", "--frequency-mask-bins 5"),
        ("", "--time-masks-per-second 3"),
        ("--time-masks-per-second 3", "--time-mask-frames 2"),
    ],
)
def test_an_augmentation_changes_the_loss_unless_augment_is_false(first_loss, base, option):
    assert first_loss(f"{base} {option}") != close(first_loss(base))
    assert first_loss(f"{base} {option} --augment false") == close(first_loss())


@pytest.mark.parametrize(
    ("base", "option"),
    [
        ("", "--tokens char"),
        ("--tokens char", "--tokens bpe_12"),
        ("", "--learn-p"),
        (DECODER, "--num-decoder-layers 2"),
        (DECODER, "--decoder-nhead 1"),
        (DECODER, "--decoder-feedforward-dim 8"),
        (DECODER, "--decoder-dropout 0.3"),
        (DECODER, "--label-smoothing 0.5"),
    ],
)
def test_an_option_of_the_loss_changes_it(first_loss, base, option):
    assert first_loss(f"{base} {option}") != close(first_loss(base))


ENCODER_OPTIONS = {
    "conformer": "attention-dim=12 nhead=4 num-encoder-layers=2 feedforward-dim=8 kernel-size=5 "
    "frontend-channels=3 vgg-frontend is-espnet-structure",
    "transformer": "attention-dim=12 nhead=4 num-encoder-layers=2 feedforward-dim=8 vgg-frontend",
    "contextnet": "width-factor=0.06 stage-blocks=1,1,1,1,1 block-layers=2 subsampling=2",
    "convnet": "width=12 num-encoder-layers=1 feedforward-dim=8 kernel-size=5 subsampling=2 "
    "spectral-channels=2 context-every=1",
    "tdnn_lstm": "width=12 num-tdnn-layers=3 num-lstm-layers=2 subsampling=2",
    "deepspeech2": "conv-channels=3 num-conv-blocks=2 rnn-type=lstm width=12 num-rnn-layers=2 subsampling=3",
    "quartznet": "num-blocks=10 block-layers=2 width=12 kernel-scale=0.2 subsampling=3",
    "wavenet": "width=12 num-stacks=2 dilations=1,4 kernel-size=5 subsampling=2",
}


@pytest.mark.parametrize("encoder", ENCODERS)
def test_every_option_of_an_encoder_changes_its_gradient(train, encoder):
    plain = train(encoder=encoder)["gradient_norm"]
    for option in [*ENCODER_OPTIONS[encoder].split(), "dropout=0.3"]:
        assert train(f"--{option}", encoder)["gradient_norm"] != close(plain), option
