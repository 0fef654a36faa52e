"""What lets a rank start quickly on a large corpus. Here every corpus counts as large."""

import gzip
import os
import shutil

import numpy as np
import pytest

from asrkit.core import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.data.data_dir import DataDir
from asrkit.lang.directory import Lang
from asrkit.recipe.prepare.transcript_measures import measure_transcripts
from asrkit.recipe.train.examples import Examples

TRAIN = ["train-clean-5"]


@pytest.fixture
def data(fresh, monkeypatch, tmp_path):
    monkeypatch.setattr("asrkit.data.data_dir._SMALLEST_CACHED_MANIFESTS", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user's cache"))
    fresh.prepare("--speed-perturb", "--stop-stage", 3)
    return DataDir(fresh.data)


def examples_of(data, subsampling=4):
    return Examples("train", data.utterances(TRAIN), Lang.load(data.lang_folder("phone")), subsampling)


def forbid_indexing(monkeypatch):
    def fail(*_):
        pytest.fail("it was computed again")

    monkeypatch.setattr("asrkit.data.cut_index._write_index", fail)
    monkeypatch.setattr("asrkit.recipe.prepare.transcript_measures._measure", fail)


@pytest.mark.parametrize("subsampling", [4, 22])
def test_a_start_computes_nothing_anew_even_after_a_move(data, monkeypatch, subsampling):
    lang = Lang.load(data.lang_folder("phone"))
    utterances = list(data.utterances(TRAIN))
    plain = Examples("train", utterances, lang, subsampling)
    forbid_indexing(monkeypatch)
    examples = examples_of(DataDir(data.folder.rename(data.folder.with_name("moved"))), subsampling)
    version = fingerprint([(each.id, each.frames, lang.normalizer(each.text)) for each in utterances])
    assert examples.description == plain.description == f"train: 123 utterances, 0.05 h ({version})"
    assert [each.id for each in examples.utterances] == [each.id for each in plain.utterances]
    assert [len(each.load_features()) for each in examples.utterances] == examples.frames.tolist()
    assert set(np.flatnonzero(examples.spoken)) == set(np.concatenate(list(examples.words)))


def test_each_of_several_sets_has_its_own_copies(data):
    lang = Lang.load(data.lang_folder("phone"))
    utterances = data.utterances(["dev-clean", *TRAIN, "dev-clean-2", *TRAIN])
    folders = [each.storage_path.split("/")[-3] for each in utterances]
    assert [utterances.names[number] for number in utterances.set_numbers] == folders
    np.testing.assert_equal(
        *(tuple(measure_transcripts(each, lang)) for each in (utterances, list(utterances)))
    )


def test_a_word_of_only_an_utterance_that_is_too_short_is_not_spoken(data):
    lang = Lang.load(data.lang_folder("phone"))
    long = data.utterances(TRAIN)[5]._replace(text="HI LO")
    examples = Examples("train", [long, long._replace(text="LO ION ION", frames=4)], lang, 4)
    assert [lang.words[word] for word in np.flatnonzero(examples.spoken)] == ["HI", "LO"]


def test_changed_rules_lexicons_and_cuts_are_noticed(data):
    first = examples_of(data)
    folder = data.lang_folder("phone")
    lexicon = (folder / "lexicon.txt").read_text()
    (folder / "lexicon.txt").write_text(lexicon.replace("HI H I", "HI" + " H I" * 30))
    assert len(examples_of(data).frames) < len(first.frames)
    (folder / "normalization.yaml").write_text('substitutions: ["hi -> lo"]')
    assert examples_of(data).description != first.description
    lines = gzip.decompress(data.cuts_path(TRAIN[0]).read_bytes()).splitlines(keepends=True)
    data.cuts_path(TRAIN[0]).write_bytes(gzip.compress(b"".join(lines[:10])))
    assert examples_of(data).description.startswith("train: 30 utterances")


@pytest.mark.parametrize("size", [0, 9, 2000])
def test_a_truncated_index_is_made_again(data, size):
    expected = examples_of(data).description
    for path in data.cache_folder.glob("*.index"):
        os.truncate(path, size)
    assert examples_of(data).description == expected


def test_a_folder_that_takes_no_file_is_indexed_in_the_users_cache_or_else_in_a_temporary_one(
    data, monkeypatch
):
    expected = examples_of(data).description
    shutil.rmtree(data.cache_folder)
    data.cache_folder.touch()  # unlike a permission, this stops root too
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(data.cache_folder))
        assert examples_of(data).description == expected
    assert examples_of(data).description == expected
    forbid_indexing(monkeypatch)
    assert examples_of(data).description == expected


def test_a_line_that_is_no_cut_is_named(data):
    data.cuts_path(TRAIN[0]).write_bytes(gzip.compress(b'{"id": "a"}\n'))
    with pytest.raises(AsrkitError, match="entry 1 is not a cut with one supervision"):
        data.utterances(TRAIN)
