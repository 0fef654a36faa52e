"""What users stored with a release still opens, and gives the losses and the words that it gave.

A failure here means that a change breaks users' folders or runs. Mend the change, never the stored results.
"""

import shutil

import pytest

from tests.releases import commands, corpus
from tests.releases.stored import for_each, for_each_release, read

# Relative. With a CPU's vector instructions turned off, the losses move by up to 4e-7, the gradient's norm by
# 7e-6 and the update's by 1e-4.
TOLERANCES = {
    "step": 0,
    "learning_rate": 1e-9,
    "loss": 5e-5,
    "epoch_loss": 5e-5,
    "valid_loss": 5e-5,
    "gradient_norm": 5e-4,
    "update_norm": 2e-3,
}
# Muon iterates in bfloat16 on CPUs that are quicker with it, whatever --amp says. That moves what follows
# the first update by up to 1e-3.
MUON_TOLERANCES = dict.fromkeys(TOLERANCES, 1e-2) | {"step": 0, "learning_rate": 1e-9}


@pytest.fixture
def copy(release, tmp_path):
    return shutil.copytree(release, tmp_path / "moved here")


def assert_same_training(stored, folder, tolerances=TOLERANCES):
    expected = stored["figures"]
    found = commands.train(stored["command"], folder, steps=len(expected["step"]))
    assert found.keys() == expected.keys()
    assert found["loss"][0] == pytest.approx(expected["loss"][0], rel=TOLERANCES["loss"])
    for name, values in expected.items():
        assert found[name] == pytest.approx(values, rel=tolerances[name], abs=0), name


@for_each("results.json", "runs")
def test_the_command_that_began_a_run_resumes_it_with_the_same_losses(copy, name, stored):
    uses_muon = "optimizer: muon" in (copy / name / "hparams.yml").read_text()
    assert_same_training(stored, copy, MUON_TOLERANCES if uses_muon else TOLERANCES)


@for_each("results.json", "curves")
def test_a_new_run_has_the_same_loss_curve(copy, name, stored):
    assert_same_training(stored, copy)


@for_each_release
def test_a_run_resumes_after_its_data_is_prepared_again(release, copy):
    results = read(release, "results.json")
    corpus.write_corpus(copy / "corpus")
    for command in results["prepare"]:
        commands.run(command, copy)
    assert_same_training(results["runs"]["exp-defaults"], copy)


@for_each("results.json", "decodings")
def test_decoding_gives_the_same_words(copy, name, stored):
    assert commands.decode(stored["command"], copy) == stored["lines"]


@pytest.fixture
def times_of_the_marks(monkeypatch):
    """The stored times are those of the network's marks."""
    monkeypatch.setattr("asrkit.inference.recognizer.refined", lambda words, cues, by_pieces: words)


@for_each("results.json", "transcribers")
def test_transcribing_gives_the_same_words_and_times(copy, name, stored, times_of_the_marks):
    if stored["options"]["model"] == "export":
        shutil.rmtree(copy / "exp")
    assert commands.transcribe(stored["options"], copy) == stored["lines"]


@for_each_release
def test_a_stored_run_exports_again_over_its_old_export(release, copy, times_of_the_marks):
    results = read(release, "results.json")
    commands.run(f"{results['export']} --onnx false --torchscript false", copy)
    assert not (copy / "export" / "model.onnx").exists()
    expected = results["transcribers"]["export"]["lines"]
    assert commands.transcribe({"model": "export"}, copy) == expected
    printed = commands.run("asrkit transcribe export inputs/16000.flac", copy)
    words = [line.split()[-1] for line in expected if line.startswith("16000.flac")]
    assert " ".join(words) in printed
