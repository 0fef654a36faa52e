import numpy as np
import pytest

from asrkit.core import AsrkitError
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
