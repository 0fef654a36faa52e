import shutil

import numpy as np
import pytest
import torch

from asrkit.inference import Model
from asrkit.recipe.decode.speaker_adaptation import SpeakerAdaptationConfig, SpeakerAdapter
from tests.programs import error_counts
from tests.recipe.train.test_option_effects import ENCODERS


def adapter_of(model, **settings):
    config = SpeakerAdaptationConfig(adapt_to_speakers=True, **settings)
    return SpeakerAdapter(config, model.prepared_sets, model.build_pipeline())


def outputs_of(model, utterances):
    return model.prepared_sets.compute_outputs(utterances, model.build_pipeline())


def words_of(model, outputs):
    pipeline = model.build_pipeline().with_scales({"lm_scale": 1.0})
    return [result.words for result in pipeline.decode_all(outputs)]


@pytest.fixture(scope="module")
def model(trained):
    return Model.load(trained)


@pytest.fixture(scope="module")
def utterances(model):
    four = list(model.prepared_sets.utterances(["dev-clean-2"]))[:4]
    return [utterance._replace(speaker=speaker) for utterance, speaker in zip(four, "abab")]


def test_a_speakers_model_learns_the_words_that_it_is_given_and_the_others_do_not(model, utterances):
    before = outputs_of(model, utterances)
    hyps = words_of(model, before)
    swapped = {"HI": "LO", "LO": "HI"}
    taught = [[swapped.get(word, word) for word in hyps[0]], [], [], []]
    assert taught[0] != hyps[0]

    after = adapter_of(model, adaptation_epochs=60, adaptation_rate=0.01).compute_outputs(utterances, taught)
    assert words_of(model, after)[0] == taught[0]
    assert not np.allclose(after[2].log_probs, before[2].log_probs, atol=0.1)
    for index in (1, 3):
        np.testing.assert_allclose(after[index].log_probs, before[index].log_probs, atol=1e-4)
    np.testing.assert_array_equal(outputs_of(model, utterances)[0].log_probs, before[0].log_probs)


def test_the_references_have_no_say(model, utterances):
    hyps = words_of(model, outputs_of(model, utterances))
    mislabelled = [utterance._replace(text="LO LO LO") for utterance in utterances]
    adapter = adapter_of(model)
    for one, other in zip(
        adapter.compute_outputs(utterances, hyps), adapter.compute_outputs(mislabelled, hyps)
    ):
        np.testing.assert_array_equal(one.log_probs, other.log_probs)


def test_utterances_without_a_speaker_are_named(model, utterances, messages):
    nameless = [utterance._replace(speaker="") for utterance in utterances]
    adapter_of(model).compute_outputs(nameless, [["HI"]] * 4)
    assert any(f"name no speaker, and share one model: {utterances[0].id}" in line for line in messages)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_every_encoder_moves_towards_the_words(recipe, tmp_path, encoder, utterances):
    flags = ["--model-type", encoder, *ENCODERS[encoder].split(), "--loss", "ctc", "--tokens", "char"]
    exp = recipe.train(tmp_path, "--max-steps", 1, "--max-duration", 4, "--valid-wer", "false", base=flags)
    model = Model.load(exp)
    words = model.tokenizer.normalizer(utterances[0].text)
    tokens = [model.tokenizer.ids[token] for word in words for token in model.tokenizer(word)[0]]

    def ctc_loss(outputs):
        log_probs = torch.from_numpy(outputs[0].log_probs)
        return torch.nn.functional.ctc_loss(log_probs, torch.tensor(tokens), [len(log_probs)], [len(tokens)])

    before = ctc_loss(outputs_of(model, utterances[:1]))
    adapter = adapter_of(model, adaptation_epochs=8, adaptation_rate=0.01)
    assert ctc_loss(adapter.compute_outputs(utterances[:1], [words])) < 0.98 * before


def test_decode_keeps_adapted_results_beside_the_others(recipe, trained, tmp_path, capsys):
    exp = shutil.copytree(trained, tmp_path / "exp", ignore=lambda *_: ["decode"])
    recipe.decode(exp)
    errors, _ = error_counts(capsys.readouterr().out)
    recipe.decode(exp, "--adapt-to-speakers")
    assert error_counts(capsys.readouterr().out)[0] <= errors
    recipe.decode(exp, "--adapt-to-speakers", "--adaptation-rate", 10)
    assert error_counts(capsys.readouterr().out)[0] > errors
    folders = sorted(path.parent.name for path in exp.glob("decode/*/hyp-*.txt"))
    assert folders[:2] == ["epoch-8-1best", "epoch-8-1best-adapted"]
    assert len(folders) == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--adaptation-epochs", 3], "Add --adapt-to-speakers"),
        (["--adapt-to-speakers", "--method", "nbest-oracle"], "reads the references"),
        (["--adapt-to-speakers", "--conditions"], "cannot be combined"),
    ],
)
def test_what_cannot_adapt_is_refused(recipe, trained, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        recipe.decode(trained, *flags)


def test_a_transducer_learns_the_words_that_it_is_given(exports, utterances):
    exp, _ = exports("transducer of phones")
    model = Model.load(exp)
    (heard,) = words_of(model, outputs_of(model, utterances[:1]))
    taught = [{"HI": "LO", "LO": "HI"}.get(word, word) for word in heard]
    assert taught != heard
    adapter = adapter_of(model, adaptation_epochs=60, adaptation_rate=0.01)
    assert words_of(model, adapter.compute_outputs(utterances[:1], [taught])) == [taught]
