"""What users stored with a release still opens, resumes, decodes, transcribes and exports again.

A failure here means that a change breaks users' folders or runs. Mend the change, never the stored results.
"""

import shutil

import pytest

from tests.releases import commands, corpus
from tests.releases.stored import for_each, for_each_release, read

# Relative. With a CPU's vector instructions turned off, the losses move by up to 4e-7.
LOSS_TOLERANCE = 5e-5
# Muon iterates in bfloat16 on CPUs that are quicker with it, whatever --amp says. That moves them by up to 7e-4.
MUON_LOSS_TOLERANCE = 1e-2
# Seconds. The first release gave the times of the network's marks, and later ones move them to the sound's edges.
TIME_TOLERANCE = 0.021
FIRST_RELEASE_TIME_TOLERANCE = 0.1


@pytest.fixture
def copy(release, tmp_path):
    return shutil.copytree(release, tmp_path / "moved here")


def assert_resumes(name, stored, folder):
    uses_muon = "optimizer: muon" in (folder / name / "hparams.yml").read_text()
    expected = stored["figures"]
    found = commands.finish_epoch(stored["command"], folder, name, expected["step"])
    assert found["step"] == expected["step"]
    assert found["learning_rate"] == pytest.approx(expected["learning_rate"], rel=1e-9, abs=0)
    assert found == pytest.approx(expected, rel=MUON_LOSS_TOLERANCE if uses_muon else LOSS_TOLERANCE, abs=0)


def assert_transcribes(release, arguments, folder):
    found = [line.split() for line in commands.transcribe(arguments, folder)]
    expected = [line.split() for line in read(release)["transcriptions"][arguments]]
    assert [(file, word) for file, _, _, word in found] == [(file, word) for file, _, _, word in expected]
    tolerance = FIRST_RELEASE_TIME_TOLERANCE if release.name == "v1" else TIME_TOLERANCE
    times = [float(time) for fields in found for time in fields[1:3]]
    assert times == pytest.approx([float(time) for fields in expected for time in fields[1:3]], abs=tolerance)


@for_each("runs")
def test_the_command_that_began_a_run_ends_its_epoch_with_the_same_losses(copy, name, stored):
    assert_resumes(name, stored, copy)


@for_each_release
def test_a_run_resumes_after_its_data_is_prepared_again(release, copy):
    results = read(release)
    corpus.write_corpus(copy / "corpus")
    for command in results["prepare"]:
        commands.run(command, copy)
    assert_resumes("exp", results["runs"]["exp"], copy)


@for_each("decodings")
def test_decoding_gives_the_same_words(copy, name, stored):
    assert commands.decode(stored["command"], copy) == stored["lines"]


@for_each("transcriptions")
def test_transcribing_gives_the_same_words_and_times(release, copy, name, stored):
    if name.startswith("export"):
        shutil.rmtree(copy / "exp")
    assert_transcribes(release, name, copy)


@for_each("sherpa-onnx")
def test_sherpa_onnx_gives_the_same_words(copy, name, stored):
    assert commands.run(stored["command"], copy) == stored["printed"]


@for_each("exports")
def test_a_run_exports_again_over_its_old_export(release, copy, name, stored):
    old_file = (copy / name / "export.json").stat().st_ino
    commands.run(stored, copy)
    assert (copy / name / "export.json").stat().st_ino != old_file

    results = read(release)
    for arguments in results["transcriptions"]:
        if arguments.split()[0] == name:
            assert_transcribes(release, arguments, copy)
    if sherpa := results.get("sherpa-onnx", {}).get(name):
        assert commands.run(sherpa["command"], copy) == sherpa["printed"]
