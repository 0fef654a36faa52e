import numpy as np
import pytest
import torch

from asrkit.models.feature_norm import FEATURE_NORMS, GlobalNorm, RunningNorm

UTTERANCES = [np.random.default_rng(n).normal([5, -3, 0], 2, (n, 3)).astype(np.float32) for n in (300, 500)]


def fitted(kind):
    norm = kind(3)
    if hasattr(norm, "fit"):
        norm.fit(UTTERANCES)
    return norm


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", FEATURE_NORMS)
def test_padding_becomes_zero_and_changes_nothing_also_when_scripted(name):
    norm, features = fitted(FEATURE_NORMS[name]), torch.from_numpy(UTTERANCES[0])[None]
    alone = norm(features[:, :200], torch.tensor([200]))
    padded = torch.jit.script(norm)(
        features.index_fill(1, torch.arange(200, 300), np.nan), torch.tensor([200])
    )
    torch.testing.assert_close(padded, torch.nn.functional.pad(alone, [0, 0, 0, 100]))


def test_the_global_norm_standardises_its_training_set():
    frames = torch.from_numpy(np.concatenate(UTTERANCES))[None]
    normed = fitted(GlobalNorm)(frames, torch.tensor([800]))[0]
    assert normed.mean(0).abs().max() < 1e-5
    assert normed.var() == pytest.approx(1, abs=0.01)


def test_the_running_norm_sees_no_later_frame_and_removes_a_channel():
    norm, features = fitted(RunningNorm), torch.from_numpy(np.tile(UTTERANCES[1], (10, 1)))[None] + 6
    whole = norm(features, torch.tensor([5000]))
    torch.testing.assert_close(whole[:, :70], norm(features[:, :70], torch.tensor([70])))
    assert whole[0, :10].mean() > 2 and whole[0, -500:].mean().abs() < 0.1
