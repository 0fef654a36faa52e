import os

import numpy as np
import pytest

from asrkit.core import AsrkitError
from asrkit.data.feature_files import KaldiArchive
from asrkit.data.utterances import Utterance

VALUES = np.random.default_rng(0).normal(size=(7, 5)).astype(np.float32)


def stored_in(folder):
    return Utterance("one", "", "", 7, "numpy_files", str(folder), "a.npy")


@pytest.mark.parametrize("values", [VALUES, VALUES[:1], VALUES.T, VALUES.astype(">f4"), VALUES.astype(float)])
def test_features_come_back_as_numpy_saved_them(tmp_path, values):
    np.save(tmp_path / "a.npy", values)
    found = stored_in(tmp_path).load_features()
    assert np.array_equal(found, values) and found.flags.writeable


@pytest.mark.parametrize("size", [0, 40, 128, 131, 128 + 6 * 20])
def test_truncated_features_are_named(tmp_path, size):
    np.save(path := tmp_path / "a.npy", VALUES)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(AsrkitError, match="the features of one are missing or damaged"):
        stored_in(tmp_path).load_features()


@pytest.fixture
def archived(tmp_path):
    """Return pairs of an utterance in a Kaldi archive, and its features."""
    folder = tmp_path / "my: shard"
    folder.mkdir()
    archive = KaldiArchive(folder)
    pairs = []
    for values in (VALUES, VALUES[:1], VALUES.T):
        storage_type, path, key = archive.add("one é", values)
        pairs.append((Utterance("one", "", "", len(values), storage_type, f"{folder}/{path}", key), values))
    archive.close()
    return pairs


def test_an_archive_gives_us_and_lhotse_what_was_written(archived):
    from lhotse.features.io import get_reader

    for utterance, values in archived:
        found = utterance.load_features()
        assert np.array_equal(found, values) and found.flags.writeable
        reader = get_reader(utterance.storage_type)(utterance.storage_path)
        assert np.array_equal(reader.read(utterance.storage_key), values)


@pytest.mark.parametrize("left", [-100, 0, 10, 15 + 4 * 34])
def test_a_truncated_archive_is_named(archived, left):
    utterance, _ = archived[-1]
    path, offset = utterance.storage_path.rsplit(":", 1)
    os.truncate(path, int(offset) + left)
    with pytest.raises(AsrkitError, match=r"features\.ark:\d+: the features of one are missing or damaged"):
        utterance.load_features()


def test_a_pickle_is_not_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(AsrkitError, match="missing or damaged"):
        stored_in(tmp_path).load_features()
