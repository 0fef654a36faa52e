"""Resuming with other batches, and validating within an epoch, in a speech recipe."""

import re

import torch
import yaml

from tests.pretend_gpu import pretend_gpu
from tests.recipe.train.test_acceleration import CONFORMER, ON_GPU
from tests.training.toy import log


def test_smaller_batches_do_not_switch_lf_mmi_off_again(recipe, tmp_path):
    flags = ["--num-epochs", 10, "--ctc-warmup-steps", "none", "--log-interval", 1, "--valid-wer", "false"]
    recipe.train(tmp_path, *flags, "--max-duration", 12, "--max-steps", 24)
    recipe.train(tmp_path, *flags, "--max-duration", 2, "--max-steps", 26)
    with_mmi = [" mmi " in line for line in re.findall(r"epoch \d+, step \d+: .*", log(tmp_path))]
    assert not with_mmi[0] and with_mmi[-3:] == [True] * 3


def test_a_best_model_from_within_the_first_epoch_decodes(recipe, tmp_path):
    recipe.train(tmp_path, "--max-duration", 3, "--valid-every-steps", 2, "--max-steps", 4)
    best = yaml.safe_load((tmp_path / "best-epoch-info").read_text())
    assert best["step"] in (2, 4) and best["epochs_done"] < 1 and "valid_wer" in best
    recipe.decode(tmp_path, "--epoch", "best", "--lm-scale", 1, "--blank-penalty", 0, "--word-penalty", 0)
    assert any((tmp_path / "decode" / "best_model-1best").iterdir())


def test_validating_between_replayed_steps_changes_no_weight(recipe, tmp_path, weights):
    flags = (*ON_GPU, "--max-steps", 3, "--batch-shapes", 2, "--dropout", 0.2, "--valid-every-steps")
    with pretend_gpu() as gpu:
        for every in (0, 2):
            recipe.train(tmp_path / str(every), *flags, every, base=CONFORMER, device="cuda")
    assert gpu.launches["graph"] and (tmp_path / "2" / "step-2-info").exists()
    torch.testing.assert_close(*(weights(tmp_path / each / "last.pt") for each in "02"), rtol=0, atol=0)
