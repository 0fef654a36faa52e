"""Splicing, consistency and phonetic context."""

import re

import numpy as np
import pytest
import torch
import yaml

from asrkit.core.flags import parse_settings
from asrkit.data.augmentation.splicing import draw_splice
from asrkit.inference import Transcriber
from asrkit.recipe.train.main import TrainConfig, build_task
from asrkit.recipe.train.training_model import kl_between_views, make_two_views
from asrkit.training import Ranks
from tests.programs import TONES, printed_wer
from tests.tiny_recipe import export

SPLICING = ["--splice-prob", 1, "--splice-words", 1]


def test_a_splice_keeps_every_frame_and_moves_the_words_with_their_frames():
    word_of_frame = np.repeat(np.arange(7), [3, 10, 1, 6, 20, 4, 6])
    cuts = np.flatnonzero(np.diff(word_of_frame)) / 50 + 1 / 50
    orders = set()
    for seed in range(20):
        splice = draw_splice(cuts, 2, np.random.default_rng(seed))
        frames = splice.of_frames(word_of_frame)
        assert sorted(frames) == word_of_frame.tolist()
        assert list(dict.fromkeys(frames)) == splice.word_order.tolist()
        samples = splice.of_samples(np.repeat(word_of_frame, 160).astype(np.float32), 16000)
        assert np.array_equal(samples[80::160], frames)
        orders.add(tuple(splice.word_order))
    assert len(orders) > 15


def test_spliced_utterances_say_their_new_transcripts(recipe, trained, tmp_path):
    flags = recipe.train_flags(tmp_path, *SPLICING, "--init-from", trained, "--on-the-fly-feats")
    task = build_task(parse_settings(TrainConfig, flags, {}), Ranks())
    assert not any(each.splice for each in task.train_batches(1).utterances)
    model = Transcriber(trained, vad=False)
    changed = right = 0
    for utterance in task.train_batches(2).utterances:
        words = utterance.text.split()
        spliced = [words[index] for index in utterance.splice.word_order] if utterance.splice else words
        if spliced != words and set("".join(words)) <= set(TONES):
            changed += 1
            right += model.transcribe(*utterance.load_audio()).text.split() == spliced
    assert changed >= 15 and right > 0.85 * changed


def test_a_run_that_splices_resumes_exactly(recipe, tmp_path, weights):
    flags = (*SPLICING, "--num-epochs", 3)
    whole = recipe.train(tmp_path / "whole", *flags)
    steps = int(re.search(r"step: (\d+)", (whole / "epoch-2-info").read_text())[1])
    recipe.train(tmp_path / "parts", *flags, "--max-steps", steps - 3)
    parts = recipe.train(tmp_path / "parts", *flags)
    plain = recipe.train(tmp_path / "plain", "--num-epochs", 3)
    name = "acoustic.output.weight"
    assert torch.equal(weights(whole / "last.pt")[name], weights(parts / "last.pt")[name])
    assert not torch.equal(weights(whole / "last.pt")[name], weights(plain / "last.pt")[name])


def test_the_two_views_differ_only_in_their_masks_and_their_divergence_is_torchs():
    torch.manual_seed(0)
    features = torch.randn(2, 2000, 3)
    features[1, 1500:] = 0
    views, lengths = make_two_views(features, torch.tensor([2000, 1500]), 0.2)
    masked = (views != features.repeat(2, 1, 1)).any(2)
    assert 0.13 < masked[0::2].float().mean() < 0.25 and not masked[1::2, 1500:].any()
    assert (masked[0] != masked[2]).float().mean() > 0.2

    log_probs = views.log_softmax(2)
    expected = torch.nn.functional.kl_div(
        log_probs[1, :1500], log_probs[3, :1500], reduction="sum", log_target=True
    )
    assert kl_between_views(log_probs, lengths)[1].item() == pytest.approx(expected.item(), rel=1e-4)


def test_a_model_learns_under_consistency_regularisation(recipe, tmp_path, capsys):
    recipe.train(tmp_path, "--loss", "ctc", "--consistency-weight", 0.2, "--num-epochs", 8)
    assert "train_consistency" in (tmp_path / "epoch-8-info").read_text()
    recipe.decode(tmp_path)
    assert printed_wer(capsys.readouterr().out) < 10


def test_a_model_learns_its_tokens_contexts_and_is_used_without_those_layers(recipe, tmp_path, capsys):
    exp = recipe.train(tmp_path / "exp", "--context-weight", 0.1, "--num-epochs", 8)
    early, late = (yaml.safe_load((exp / f"epoch-{epoch}-info").read_text()) for epoch in (5, 8))
    assert late["train_context"] < early["train_context"]
    recipe.decode(exp)
    assert printed_wer(capsys.readouterr().out) < 10

    exported = torch.load(export(exp, tmp_path / "model") / "model.pt")["model"]
    assert not any(name.startswith("loss.") for name in exported)

    tuned = recipe.train(tmp_path / "tuned", "--init-from", exp / "last.pt", "--max-steps", 1)
    assert "does not take over" not in (tuned / "log" / "log-train-0").read_text()
    capsys.readouterr()
    recipe.decode(tuned, "--trained-share", 0.5)
    assert printed_wer(capsys.readouterr().out) < 10
