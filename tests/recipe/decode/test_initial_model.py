"""A fine-tuned run is compared and mixed with its initial model, and is never exported worse than that."""

import re

import pytest
import torch

from asrkit.inference import Transcriber
from asrkit.scoring.error_rates import ErrorCounts, first_among_best
from tests.programs import printed_wer
from tests.recipe.new import test_own_corpus as own
from tests.recipe.new.test_auto import corpus_known_in
from tests.recipe.train.test_own_head import write_parakeet
from tests.tiny_recipe import export


def rates(output, row):
    return [float(each) for each in re.search(rf"^  {row} +(\S+) +(\S+)$", output, re.M).groups()]


def test_a_run_that_gains_is_mixed_and_set_beside_its_start(recipe, tmp_path, capsys, weights):
    start = recipe.train(tmp_path / "start", "--max-steps", 1) / "last.pt"
    recipe.decode(start.parent)
    wer_at_start = printed_wer(capsys.readouterr().out)
    exp = recipe.train(tmp_path / "exp", "--init-from", start, "--num-epochs", 3)
    recipe.decode(exp)
    output = capsys.readouterr().out
    assert rates(output, "before training")[1] == wer_at_start
    assert rates(output, "after")[1] == printed_wer(output) < wer_at_start / 2
    assert rates(output, "after")[0] < rates(output, "before training")[0]

    mixed = weights(export(exp, tmp_path / "export", "--trained-share", 0.25) / "model.pt")
    first, last = weights(start), weights(exp / "epoch-3.pt")
    for name in (name for name, each in mixed.items() if each.is_floating_point()):
        torch.testing.assert_close(mixed[name], 0.75 * first[name] + 0.25 * last[name])


def test_a_run_that_does_harm_exports_the_initial_weights(recipe, trained, tmp_path, capsys, weights):
    start = trained / "epoch-8.pt"
    exp = recipe.train(tmp_path / "exp", "--init-from", start, "--num-epochs", 1, "--learning-rate", 1)
    exported = weights(export(exp, tmp_path / "export") / "model.pt")
    assert "training gained nothing" in capsys.readouterr().out
    torch.testing.assert_close(exported, weights(start), rtol=0, atol=0)
    with pytest.raises(SystemExit, match="has no initial model to be mixed with"):
        recipe.decode(trained, "--trained-share", 0.5)


@pytest.mark.parametrize(("head", "tokens"), [("tdt", "pretrained"), ("ctc", "char")])
def test_an_open_model_that_cannot_be_bettered_is_exported_as_it_was(tmp_path, capsys, head, tokens):
    write_parakeet(parakeet := tmp_path / "parakeet", head)
    corpus = corpus_known_in(tmp_path / "corpus", parakeet, ["dev", "test"])
    own.prepare(folder := own.new(tmp_path / "recipe", corpus, "--init-from", parakeet, "--tokens", tokens))
    own.errors_after_training(folder, capsys, "--num-epochs", 1, "--tensorboard", "false")
    out = export(folder / "exp", tmp_path / "export")
    output = capsys.readouterr().out
    assert "training gained nothing" in output and ("0.25: " in output) == (tokens == "pretrained")
    assert "LM does not help" in output  # it is made of other words than the tuning set has
    audio = corpus.with_name("15.wav")
    exported, initial = (Transcriber(each).transcribe(audio).text for each in (out, parakeet))
    assert initial and exported == initial
    if tokens == "pretrained":
        with_lm = export(folder / "exp", tmp_path / "with LM", "--method", "1best")
        assert Transcriber(with_lm).prepare_pipeline().has_lm


def test_a_small_lead_on_few_utterances_does_not_count():
    first, second = (
        [ErrorCounts(3, 0, each, 0) for each in errors] for errors in ([2, 0, 1, 1], [0, 1, 1, 1])
    )
    assert first_among_best([first, second], 1) == 0
    assert first_among_best([first, [second[0]._replace(deletions=1), *first[1:]]], 1) == 0  # one error fewer
    assert first_among_best([first * 20, second * 20], 1) == 1
