import json
import shutil

import numpy as np
import pytest

from asrkit.cli import main
from asrkit.core.checkpoint import load_checkpoint
from asrkit.data.batching import BatchConfig
from asrkit.decoding.search import Scales, SearchConfig
from asrkit.recipe.data_dir import DataDir
from asrkit.recipe.methods import Decoder
from asrkit.recipe.trained_model import TrainedModel
from tests.programs import error_counts


@pytest.mark.parametrize("tokens", ["phone", "char", "bpe_12"])
@pytest.mark.parametrize("loss", ["ctc", "mmi"])
def test_every_token_set_learns_with_every_loss_and_decodes_with_every_method(
    recipe, tmp_path, capsys, tokens, loss
):
    recipe.train(tmp_path, "--num-epochs", 12, "--tokens", tokens, "--loss", loss, "--augment", "false")
    for method in ("1best", "ctc-decoding"):
        recipe.decode(tmp_path, "--epoch", 12, "--method", method)
        errors, words = error_counts(capsys.readouterr().out)
        assert errors <= words / 10


@pytest.mark.parametrize("flags", [["--learn-p"], ["--use-pruned-intersect"], ["--den-scale", 0.9]])
def test_pure_mmi_decodes_through_the_p_in_its_checkpoint(fresh, capsys, flags):
    fresh.prepare("--tokens", "char", "--p-order", 3)
    exp = fresh.train(
        fresh.folder / "exp",
        "--num-epochs",
        12,
        "--tokens",
        "char",
        "--ctc-weight",
        0,
        "--augment",
        "false",
        *flags,
    )
    (fresh.data / "lang_char" / "P.fst.txt").unlink()
    fresh.decode(exp, "--method", "ctc-decoding")
    errors, words = error_counts(capsys.readouterr().out)
    assert errors <= words / 10


def test_ctc_decoding_of_a_ctc_model_is_greedy(recipe, tmp_path):
    model = TrainedModel(
        load_checkpoint(
            recipe.train(tmp_path, "--max-steps", 1, "--tokens", "char", "--loss", "ctc") / "last.pt"
        ),
        "",
    )
    x = np.random.default_rng(0).normal(size=(50, len(model.tokens)))
    best = x.argmax(1)
    (found,) = Decoder(model, recipe.data / "lang_char", "ctc-decoding", SearchConfig()).search([x], Scales())
    assert found.tokens == best[(best > 0) & (np.diff(best, prepend=0) != 0)].tolist()


def test_batches_of_1_and_16_give_the_same_outputs_and_transcripts(recipe, trained):
    model, utterances = (
        TrainedModel(load_checkpoint(trained / "epoch-2.pt"), ""),
        DataDir(recipe.data).utterances(["dev-clean-2"]),
    )
    for alone, together in zip(
        *(model.outputs(utterances, BatchConfig(batch_size=size)) for size in (1, 16))
    ):
        np.testing.assert_allclose(alone, together, atol=1e-4)
    transcripts = []
    for size in (1, 16):
        recipe.decode(trained, "--epoch", 2, "--batch-size", size)
        transcripts.append((trained / "decode" / "epoch-2-1best" / "hyp-dev-clean-2.txt").read_text())
    assert transcripts[0] == transcripts[1] and len(transcripts[0].split()) > 30


def test_the_files_that_it_writes_score_as_it_printed(recipe, trained, capsys):
    recipe.decode(trained, "--epoch", 8, "--avg", 3, "--lm-scale", 0.45)
    printed, folder = capsys.readouterr().out.splitlines()[-1], trained / "decode" / "epoch-8-avg-3-1best"
    main(["score", str(folder / "ref-dev-clean-2.txt"), str(folder / "hyp-dev-clean-2.txt")])
    assert (
        capsys.readouterr().out.strip()
        == printed
        == (folder / "errors-dev-clean-2.txt").read_text().splitlines()[0]
    )
    assert json.loads((folder / "settings.json").read_text())["lm_scale"] == 0.45


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--epoch", 20], "has no epoch 20, only 1 to 8"),
        (["--epoch", "newest"], "must be a number, best or last"),
        (["--epoch", 2, "--avg", 3], "reaches back before epoch 1"),
        (["--exp-dir", "/nowhere"], "has no trained epoch"),
        (["--epoch", "best", "--test-sets", "dev-clean2"], "Did you mean dev-clean-2"),
    ],
)
def test_bad_input_gets_one_error(recipe, trained, flags, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        recipe.decode(trained, *flags)


def test_parts_that_do_not_belong_together_are_refused_by_name(recipe, trained, fresh):
    fresh.prepare("--optional-silence", "false")
    with pytest.raises(SystemExit, match=r"epoch-8\.pt and .*LG\.npz do not belong together: token 6 is SIL"):
        fresh.decode(trained)
    fresh.prepare("--num-mel-bins", 40)
    with pytest.raises(
        SystemExit, match=r"epoch-8\.pt was trained on features with .*80.*settings\.json has .*40"
    ):
        fresh.decode(trained)
    exp = shutil.copytree(trained, fresh.folder / "exp")
    (exp / "epoch-8.pt").write_bytes((trained / "epoch-8.pt").read_bytes()[:50_000])
    with pytest.raises(SystemExit, match=r"epoch-8\.pt: the checkpoint is truncated"):
        recipe.decode(exp)
