import pytest
import torch

from asrkit.core import AsrkitError
from asrkit.training import Ranks, register_optimizer
from asrkit.training.optim.config import OPTIMIZERS
from tests.training import toy


def test_an_optimiser_of_ones_own_trains_and_resumes(tmp_path, request):
    request.addfinalizer(lambda: OPTIMIZERS.pop("rmsprop"))
    flags = ("--optimizer", "rmsprop", "--num-epochs", 1, "--examples", 24)
    with pytest.raises(AsrkitError, match=r'--optimizer: optimizer must be one of muon, .*not "rmsprop"'):
        toy.train(Ranks(), tmp_path / "whole", *flags)
    register_optimizer("rmsprop", lambda config, weights: [torch.optim.RMSprop(weights.groups(0))])
    toy.train(Ranks(), tmp_path / "whole", *flags)
    toy.train(Ranks(), tmp_path / "parts", *flags, "--max-steps", 3)
    toy.train(Ranks(), tmp_path / "parts", *flags)
    whole, parts = (torch.load(tmp_path / name / "last.pt") for name in ("whole", "parts"))
    torch.testing.assert_close(whole["model"], parts["model"], rtol=0, atol=0)
    assert "square_avg" in whole["sync"]["optimizer"]["moments"][0][0]
