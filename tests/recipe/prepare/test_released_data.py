"""Data that a release prepared is stamped again, and not built again."""

import shlex
import shutil

import pytest

from asrkit.recipe import prepare_main
from local import librispeech
from tests.programs import RECIPE
from tests.recipe.prepare.test_prepare import rebuilt
from tests.releases import corpus
from tests.releases.stored import for_each_release, read


@pytest.fixture
def prepare(release, tmp_path, monkeypatch):
    """Return a function that repeats the release's first command on a copy of its data."""
    shutil.copytree(release / "data", tmp_path / "data")
    corpus.write_corpus(tmp_path / "corpus")
    monkeypatch.chdir(tmp_path)
    flags = shlex.split(read(release)["prepare"][0])[1:]
    return lambda *more: prepare_main(RECIPE, librispeech, librispeech.Config, [*flags, *more])


@for_each_release
def test_the_same_settings_extract_no_features_and_build_no_graph(prepare, tmp_path, capsys):
    shards = sorted(tmp_path.glob("data/features/*/*"))
    prepare("--stage", "2")
    assert all(step.startswith("features/") for step in rebuilt(capsys))  # the cuts of a moved folder
    assert sorted(tmp_path.glob("data/features/*/*")) == shards


@for_each_release
def test_a_setting_that_changes_with_the_upgrade_is_noticed(prepare, capsys):
    prepare("--stage", "3", "--tokens", "phone", "--p-order", "3")
    assert rebuilt(capsys) == ["lang_phone/P"]
