"""What each option of train.py does to the first updates of a run.

Runs with one seed start from the same weights and see the same batches, so their figures can be compared.
"""

import contextlib
import functools
import math
import shlex

import pytest
import torch

from asrkit.core.flags import parse_settings
from asrkit.models import AcousticModel
from asrkit.recipe import TrainConfig, train_main
from asrkit.recipe.train.main import build_task
from asrkit.training import Callback, Ranks
from tests.releases.commands import as_a_program

PLAIN = (
    "--amp false --log-interval 1 --tensorboard false --valid-wer false --max-duration 4 --num-epochs 1 "
    "--weight-decay 0 --grad-clip 0 "
    "--time-stretch 0 --frequency-stretch 0 --spectral-drift 0 --frequency-masks 0 --time-masks-per-second 0"
)
TRANSFORMER = "--attention-dim 8 --nhead 2 --num-encoder-layers 1 --feedforward-dim 16 --frontend-channels 2"
ENCODERS = {
    "conformer": f"{TRANSFORMER} --kernel-size 3",
    "transformer": TRANSFORMER,
    "contextnet": "--width-factor 0.03 --stage-blocks 1,1,0,1,1 --block-layers 1 --spectral-channels 0",
    "convnet": "--width 8 --num-encoder-layers 2 --feedforward-dim 16 --kernel-size 3 "
    "--spectral-channels 0 --context-every 0",
    "tdnn_lstm": "--width 8 --num-tdnn-layers 2 --num-lstm-layers 1",
    "deepspeech2": "--conv-channels 2 --num-conv-blocks 1 --width 8 --num-rnn-layers 1",
    "quartznet": "--num-blocks 5 --block-layers 1 --width 8 --kernel-scale 0.1",
    "wavenet": "--width 8 --num-stacks 1 --dilations 1,2 --kernel-size 3",
}
DECODER = "--att-rate 0.5 --num-decoder-layers 1 --decoder-feedforward-dim 16 --decoder-dropout 0"


def command_line(flags):
    """Return the plain flags and then `flags`. Those of a part that `flags` replaces are left out."""
    parts = {
        "--loss": "--loss mmi --ctc-weight 0 --ctc-warmup-steps 0",
        "--optimizer": "--optimizer sgd --momentum 0",
        "--schedule": "--schedule constant",
    }
    plain = [part for flag, part in parts.items() if flag not in flags]
    if "--warm-share" not in flags and "one_cycle" not in flags:
        plain.append("--warm-step 0")
    if "noam" not in flags and "one_cycle" not in flags:
        plain.append("--learning-rate 0.01")
    return shlex.split(
        f"{PLAIN} --model-type convnet {ENCODERS['convnet']} --dropout 0 {' '.join(plain)} {flags}"
    )


def _weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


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
        self.weights = self.figures["initial"] = _weights(run.task.model)

    def on_step(self, run):
        weights = _weights(run.task.model)
        update = {name: weights[name] - self.weights[name] for name in weights}
        self.figures.setdefault("updates", []).append(update)
        self._record(
            step=run.progress.step,
            learning_rate=run.learning_rate,
            loss=run.recent["loss"],
            gradient_norm=run.gradient_norm,
            update_norm=torch.cat([each.flatten() for each in update.values()]).norm(),
        )
        self.weights = weights
        if len(self.figures["step"]) == self.steps:
            raise _Recorded


@pytest.fixture(scope="module")
def train(recipe, tmp_path_factory):
    """Return a function that gives the figures of the first updates. Its flags win over the plain ones."""

    @functools.cache
    def figures(flags="", steps=1):
        argv = ["train.py", "--data-dir", str(recipe.data), *command_line(flags)]
        folder = tmp_path_factory.mktemp("options")
        recorder = _Recorder(steps)
        with as_a_program(argv, folder), contextlib.suppress(_Recorded):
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


@pytest.fixture(scope="module")
def gradient(train):
    """Return the first step's gradient by name, which plain SGD at rate 1 subtracts from the weights."""
    return {name: -change for name, change in train("--learning-rate 1")["updates"][0].items()}


def adam(gradient):
    """Return Adam's first update at rate 1, with eps 0.01."""
    return gradient / (gradient.abs() + 0.01)


@pytest.mark.parametrize(
    ("flags", "formula"),
    [
        ("--weight-decay 0.5", lambda g, matrix, name: g + 0.5 * matrix),
        ("--output-lr-factor 5", lambda g, matrix, name: 5 * g if name.startswith("acoustic.output.") else g),
        ("--optimizer adam --eps 0.01", lambda g, matrix, name: adam(g)),
        ("--optimizer adam --eps 0.01 --weight-decay 0.5", lambda g, matrix, name: adam(g + 0.5 * matrix)),
        ("--optimizer adamw --eps 0.01 --weight-decay 0.5", lambda g, matrix, name: adam(g) + 0.5 * matrix),
    ],
    ids=["sgd's decay", "output-lr-factor", "adam", "adam's decay", "adamw's decay"],
)
def test_the_first_update_follows_the_optimisers_formula(train, gradient, flags, formula):
    """Only matrices decay."""
    figures = train(f"--learning-rate 1 {flags}")
    for name, weight in figures["initial"].items():
        expected = -formula(gradient[name], weight * (weight.dim() > 1), name)
        torch.testing.assert_close(figures["updates"][0][name], expected, rtol=1e-4, atol=1e-4, msg=name)


def test_adam_without_memory_moves_every_weight_by_the_rate_in_its_second_update_too(train):
    def sizes(flags):
        update = train(f"--optimizer adam {flags}", steps=2)["updates"][1]
        return update["acoustic.output.weight"].abs()

    assert sizes("--betas 0,0").flatten().tolist() == pytest.approx([0.01] * 8 * 8, rel=1e-3)
    assert sizes("").mean() < 0.009


def test_muon_orthogonalises_the_hidden_matrices_gradients_and_leaves_the_rest_to_adam(train, gradient):
    update = train("--learning-rate 1 --optimizer muon --eps 0.01")["updates"][0]
    hidden = [name for name, each in gradient.items() if each.dim() == 2 and ".blocks." in name]
    assert hidden
    for name in hidden:
        # The update has the gradient's singular vectors, with singular values of about one size.
        left, _, right = torch.linalg.svd(gradient[name], full_matrices=False)
        in_that_basis = -(left.T @ update[name] @ right.T)[:4, :4]
        sizes = in_that_basis.diagonal()
        assert sizes.min() > 0.5 * sizes.max(), name
        assert (in_that_basis - sizes.diag()).abs().max() < 0.1 * sizes.max(), name
    for name in gradient.keys() - hidden:
        torch.testing.assert_close(update[name], -adam(gradient[name]), rtol=1e-4, atol=1e-4, msg=name)


@pytest.fixture(scope="module")
def task_of(recipe, tmp_path_factory):
    """Return a function that builds the task of some flags, which win over the plain ones."""
    exp = tmp_path_factory.mktemp("unused")

    @functools.cache
    def build(flags=""):
        argv = ["--data-dir", str(recipe.data), "--exp-dir", str(exp), *command_line(flags)]
        return build_task(parse_settings(TrainConfig, argv, {}), Ranks())

    return build


@pytest.fixture(scope="module")
def augmented(task_of):
    """Return a function that gives each utterance's features, [frames, bins], without and with the flags."""

    def pairs(flags):
        task = task_of(flags)
        batches = task.train_batches(1)
        for batch in (each.on(torch.device("cpu")) for each in batches):
            for index, features, length in zip(batch.indices.tolist(), batch.features, batch.lengths):
                yield torch.tensor(task.loader(task.train.utterances[index])), features[:length]

    return lambda flags: list(pairs(flags))


def test_augment_false_turns_every_augmentation_off(augmented):
    flags = "--time-stretch 0.2 --frequency-stretch 0.2 --spectral-drift 1 --time-warp-frames 20 "
    flags += "--frequency-masks 2 --time-masks-per-second 3 --augment false"
    assert all(torch.equal(plain, changed) for plain, changed in augmented(flags))


def test_time_stretch_changes_the_tempo_both_ways_within_its_limit(augmented):
    tempos = [len(plain) / len(changed) for plain, changed in augmented("--time-stretch 0.2 --batch-size 1")]
    assert 0.79 < min(tempos) < 0.95 and 1.05 < max(tempos) < 1.21


def test_frequency_stretch_moves_the_loudest_bin_within_its_limit(augmented):
    ratios = []
    for plain, changed in augmented("--frequency-stretch 0.2"):
        frame, loudest = divmod(int(plain[:, 30:].argmax()), 50)
        ratios.append((30 + loudest) / (30 + int(changed[frame, 30:].argmax())))
    assert 0.77 < min(ratios) < 0.95 and 1.05 < max(ratios) < 1.23


def test_time_warping_moves_the_middle_and_keeps_both_ends(augmented):
    pairs = augmented("--time-warp-frames 20")
    for plain, changed in pairs:
        assert plain.shape == changed.shape
        torch.testing.assert_close(changed[[0, -1]], plain[[0, -1]], rtol=0, atol=1e-2)
    assert sum((plain - changed).abs().max() > 1 for plain, changed in pairs) > len(pairs) / 2


def test_spectral_drift_adds_a_smooth_colouring_in_proportion_to_its_setting(augmented):
    drifts = []
    for (plain, once), (_, twice) in zip(augmented("--spectral-drift 1"), augmented("--spectral-drift 2")):
        drift = once - plain
        torch.testing.assert_close(twice - plain, 2 * drift, rtol=0, atol=1e-3)
        assert drift.diff(dim=0).abs().max() < 0.1
        drifts.append(drift)
    # Linear interpolation between independent knots keeps 2/3 of their variance, on each of the two axes.
    assert torch.cat(drifts).square().mean().sqrt() == pytest.approx(2 / 3, abs=0.07)


@pytest.mark.parametrize(
    ("flags", "masked_axis", "most"),
    [
        ("--frequency-masks 2 --frequency-mask-bins 5", 1, lambda frames: 2 * 5),
        ("--time-masks-per-second 3 --time-mask-frames 2", 0, lambda frames: 2 * math.ceil(3 * frames / 100)),
    ],
    ids=["frequency", "time"],
)
def test_masks_cover_whole_bins_or_frames_up_to_their_number_and_width(augmented, flags, masked_axis, most):
    shares = []
    for plain, changed in augmented(flags):
        masked = ((plain - changed).abs() > 1e-3).float().mean(1 - masked_axis)
        assert ((masked == 0) | (masked > 0.9)).all()
        shares.append(int((masked > 0).sum()) / most(len(plain)))
    assert max(shares) <= 1 and 0.25 < sum(shares) / len(shares) < 0.7  # a width is uniform from 0


@pytest.mark.parametrize("tokens", ["phone", "char", "bpe_12"])
def test_tokens_chooses_the_output_layers_classes(recipe, task_of, tokens):
    lines = (recipe.data / f"lang_{tokens}" / "tokens.txt").read_text(encoding="utf-8").splitlines()
    names = [line.split()[0] for line in lines if not line.startswith("#")]
    task = task_of(f"--tokens {tokens}")
    assert task.metadata["tokens"] == names and len(task.acoustic.output.weight) == len(names)


def test_a_learnt_p_starts_as_the_uniform_distribution(task_of, first_loss, tmp_path):
    outcomes = [*task_of().lang.tokens[1:], "</s>"]
    unigrams = ["-99 <s>", *(f"{-math.log10(len(outcomes))} {token}" for token in outcomes)]
    lines = ["\\data\\", f"ngram 1={len(unigrams)}", "", "\\1-grams:", *unigrams, "", "\\end\\", ""]
    (tmp_path / "uniform.arpa").write_text("\n".join(lines))
    assert first_loss("--learn-p") == close(first_loss(f"--p-file {shlex.quote(str(tmp_path))}/uniform.arpa"))
    assert first_loss("--learn-p") != close(first_loss())


def count_parameters(module):
    return sum(weight.numel() for weight in module.parameters())


def test_the_attention_decoder_has_the_layers_heads_and_dropout_that_its_flags_state(task_of):
    def count(flags):
        return count_parameters(task_of(f"{DECODER} {flags}").model.decoder)

    width = 8
    assert count("--decoder-feedforward-dim 17") - count("") == 2 * width + 1
    assert count("--num-decoder-layers 3") - count("") == 2 * count_parameters(
        task_of(f"{DECODER} ").model.decoder.blocks[0]
    )
    (block,) = task_of(f"{DECODER} --decoder-nhead 2 --decoder-dropout 0.3").model.decoder.blocks
    assert block.self_attention.heads == block.source_attention.heads == 2
    assert (block.dropout(torch.ones(100, 100, width)) == 0).float().mean() == pytest.approx(0.3, abs=0.02)


def test_label_smoothing_spreads_that_share_of_each_target_over_all_tokens(task_of):
    decoder = task_of(f"{DECODER} --label-smoothing 0.4").model.decoder
    encoded, lengths = torch.randn(1, 5, 8), torch.tensor([5])
    log_probs = decoder(encoded, lengths, torch.tensor([[0, 3, 1]]))[0].log_softmax(1)
    expected = -0.6 * log_probs[[0, 1, 2], [3, 1, 0]].sum() - 0.4 * log_probs.mean(1).sum()
    assert decoder.loss(encoded, lengths, [[3, 1]]).item() == close(expected.item())


def acoustic_model(flags):
    config = parse_settings(TrainConfig, flags.split(), {"exp_dir": "/nowhere"})
    return AcousticModel(config.speech.model, 16, 5)


LARGER = {
    "conformer": "attention-dim=12 num-encoder-layers=2 feedforward-dim=17 kernel-size=5 frontend-channels=3 "
    "vgg-frontend is-espnet-structure",
    "transformer": "attention-dim=12 num-encoder-layers=2 feedforward-dim=17 frontend-channels=3 vgg-frontend",
    "contextnet": "width-factor=0.06 stage-blocks=1,1,1,1,1 block-layers=2",
    "convnet": "width=12 num-encoder-layers=3 feedforward-dim=17 kernel-size=5 spectral-channels=8 context-every=1",
    "tdnn_lstm": "width=12 num-tdnn-layers=3 num-lstm-layers=2",
    "deepspeech2": "conv-channels=3 num-conv-blocks=2 rnn-type=lstm width=12 num-rnn-layers=2",
    "quartznet": "num-blocks=10 block-layers=2 width=12 kernel-scale=0.2",
    "wavenet": "width=12 num-stacks=2 dilations=1,2,4 kernel-size=5",
}
"""Each of these flags makes the encoder of `ENCODERS` larger."""


@pytest.mark.parametrize("encoder", ENCODERS)
def test_an_encoders_size_flags_add_parameters_that_are_trained(encoder):
    base = f"--model-type {encoder} {ENCODERS[encoder]}"
    plain = count_parameters(acoustic_model(base))
    for option in LARGER[encoder].split():
        model = acoustic_model(f"{base} --{option}")
        assert count_parameters(model) > plain, option
        model(torch.randn(1, 32, 16), torch.tensor([32]))[0][:, :, 0].sum().backward()
        assert all(weight.grad is not None for weight in model.parameters()), option


@pytest.mark.parametrize("encoder", sorted(ENCODERS.keys() - {"conformer", "transformer"}))
def test_subsampling_divides_the_frames(encoder):
    model = acoustic_model(f"--model-type {encoder} {ENCODERS[encoder]} --subsampling 2")
    log_probs, lengths = model(torch.randn(1, 31, 16), torch.tensor([31]))
    assert log_probs.shape[1] == lengths.item() == 16


@pytest.mark.parametrize("encoder", ["conformer", "transformer"])
def test_nhead_is_the_number_of_attention_heads(encoder):
    model = acoustic_model(f"--model-type {encoder} {ENCODERS[encoder]} --nhead 4")
    assert model.encoder.blocks[0].attention.heads == 4


@pytest.mark.parametrize("encoder", ENCODERS)
def test_more_dropout_makes_two_training_passes_differ_more(encoder):
    features, lengths = torch.randn(4, 100, 16), torch.full([4], 100)
    distances = []
    for dropout in (0, 0.05, 0.5):
        torch.manual_seed(0)
        model = acoustic_model(f"--model-type {encoder} {ENCODERS[encoder]} --dropout {dropout}")
        distances.append((model(features, lengths)[0] - model(features, lengths)[0]).abs().mean())
    assert 0 == distances[0] < distances[1] < distances[2]
