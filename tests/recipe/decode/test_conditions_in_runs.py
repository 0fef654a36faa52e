import re
import shutil

import torch

from tests.programs import error_counts

EVERY_CONDITION = ["--room-prob", 0.5, "--music-prob", 0.3, "--babble-prob", 0.3, "--noise-prob", 0.3]
EVERY_CONDITION += ["--telephone-prob", 0.3, "--codec-prob", 0.2]
SCALES = ["--lm-scale", 1, "--blank-penalty", 0, "--word-penalty", 0]


def test_a_run_under_conditions_resumes_exactly(recipe, tmp_path, weights):
    flags = ["--valid-wer", "false", "--max-steps", 4]
    plain = weights(recipe.train(tmp_path / "plain", *flags) / "last.pt")
    whole = weights(recipe.train(tmp_path / "whole", *flags, *EVERY_CONDITION) / "last.pt")
    recipe.train(tmp_path / "parts", *flags, *EVERY_CONDITION, "--max-steps", 2)
    parts = weights(
        recipe.train(tmp_path / "parts", *flags, *EVERY_CONDITION, "--num-workers", 1) / "last.pt"
    )
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    assert not torch.equal(plain["acoustic.output.weight"], whole["acoustic.output.weight"])


def test_decode_reports_each_condition_beside_clean_speech(recipe, trained, tmp_path, capsys):
    exp = shutil.copytree(trained, tmp_path / "exp", ignore=lambda *_: ["decode"])
    recipe.decode(exp, *SCALES, "--conditions", "--condition-snr", -30)
    printed = capsys.readouterr().out
    folder = exp / "decode" / "epoch-8-1best"
    table = (folder / "conditions-dev-clean-2.md").read_text()
    rates = {name: float(rate) for name, rate in re.findall(r"^\| (.+?) +\| +([\d.]+) \|", table, re.M)}
    errors, words = error_counts(printed)
    assert table in printed
    assert len(rates) == 8
    assert rates["clean"] == round(100 * errors / words, 2)
    assert rates["white noise at -30 dB"] > rates["clean"] + 50
    assert (folder / "conditions-dev-clean-2.png").read_bytes().startswith(b"\x89PNG")
