import json
import shutil

import numpy as np
import pytest

from asrkit.cli import main
from asrkit.data.batching import BatchConfig
from asrkit.data.data_dir import DataDir
from asrkit.decoding.result import NetworkOutput
from asrkit.inference import Model
from asrkit.inference.methods import MethodConfig
from asrkit.inference.torch_network import TorchNetwork
from tests.programs import error_counts


@pytest.mark.parametrize("tokens", ["phone", "char", "bpe_12"])
@pytest.mark.parametrize("loss", ["ctc", "mmi"])
def test_every_token_set_learns_with_every_loss_and_decodes_with_every_method(
    recipe, tmp_path, capsys, tokens, loss
):
    unmasked = ("--frequency-masks", 0, "--time-masks-per-second", 0)  # a mask can hide a whole tone
    recipe.train(tmp_path, "--num-epochs", 20, "--tokens", tokens, "--loss", loss, *unmasked)
    spelling = [] if tokens == "phone" else [["ctc-decoding", "--prefix-beam", 4], ["token-lm"]]
    for method in (["1best"], ["ctc-decoding"], *spelling):
        recipe.decode(tmp_path, "--method", *method)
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
    exp = recipe.train(tmp_path, "--max-steps", 1, "--tokens", "char", "--loss", "ctc")
    model = Model.load(exp, decoding=MethodConfig("ctc-decoding"))
    x = np.random.default_rng(0).normal(size=(50, len(model.tokens)))
    best = x.argmax(1)
    found = model.build_pipeline().decode(NetworkOutput(x))
    spelt = "".join(model.tokens[token] for token in best[(best > 0) & (np.diff(best, prepend=0) != 0)])
    assert found.words == spelt.replace("<unk>", "<UNK>").replace("▁", " ").split()


def test_batches_of_1_and_16_give_the_same_outputs_and_transcripts(recipe, trained):
    network = Model.load(trained / "epoch-2.pt").network
    utterances = DataDir(recipe.data).utterances(["dev-clean-2"])
    outputs = [network.run_utterances(utterances, BatchConfig(batch_size=size)) for size in (1, 16)]
    for alone, together in zip(*outputs):
        np.testing.assert_allclose(alone.log_probs, together.log_probs, atol=1e-4)
    transcripts = []
    for size in (1, 16):
        recipe.decode(trained, "--epoch", 4, "--batch-size", size)
        transcripts.append((trained / "decode" / "epoch-4-1best" / "hyp-dev-clean-2.txt").read_text())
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
        (["--method", "attention-decoder"], "has no attention decoder"),
        (["--method", "token-lm"], "need a model of characters or BPE"),
        (["--method", "nbest-rescoring", "--lm", "/nowhere"], "/nowhere: there is no such file"),
        (["--lm", "text.txt"], "1best takes no --lm"),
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


def test_every_second_pass_decodes_and_none_beats_the_oracle(recipe, tmp_path, capsys):
    attention = ["--att-rate", 0.3, "--num-decoder-layers", 1, "--decoder-feedforward-dim", 32]
    recipe.train(tmp_path, "--num-epochs", 6, *attention)
    first_pass, errors = ["--lm-scale", 1, "--blank-penalty", 0, "--word-penalty", 0], {}
    for method in (
        "nbest-oracle",
        "1best",
        "nbest",
        "nbest-rescoring",
        "whole-lattice-rescoring",
        "attention-decoder",
    ):
        recipe.decode(tmp_path, "--method", method, *first_pass, "--write-lattices")
        printed = capsys.readouterr().out
        errors[method], words = error_counts(printed)
        assert ("--attention-scale" in printed) == (method == "attention-decoder")
        assert ("rescoring with a 4-gram" in printed) == (method.endswith(("rescoring", "decoder")))
        assert len(list(tmp_path.glob(f"decode/*-6-{method}/lattices-dev-clean-2/*.fst.txt"))) == 18
    assert errors["nbest-oracle"] == min(errors.values()) and max(errors.values()) <= words / 8


def test_the_larger_lm_decides(recipe, trained, tmp_path):
    (tmp_path / "text").write_text("no no no no\n" * 50 + "lo hi ion\n")
    for method in ("nbest-rescoring", "whole-lattice-rescoring"):
        flags = ["--lm", tmp_path / "text", "--rescoring-scale", 1000, "--rescoring-penalty", 0]
        recipe.decode(trained, "--epoch", 1, "--method", method, "--lattice-beam", 30, "--beam", 30, *flags)
        said, heard = (
            (trained / "decode" / f"epoch-1-{method}" / f"{kind}-dev-clean-2.txt").read_text()
            for kind in ("ref", "hyp")
        )
        assert heard.count(" NO") > 1.5 * said.count(" NO")


def test_tuning_reads_no_test_set_runs_the_network_once_and_is_kept(
    recipe, trained, tmp_path, monkeypatch, capsys
):
    exp, sets, run = (
        shutil.copytree(trained, tmp_path / "exp", ignore=lambda *_: ["decode"]),
        [],
        TorchNetwork.run_utterances,
    )

    def noting(self, utterances, *more, **options):
        sets.append({utterance.speaker for utterance in utterances})
        return run(self, utterances, *more, **options)

    monkeypatch.setattr(TorchNetwork, "run_utterances", noting)
    for flags in ([], [], ["--beam", 9]):
        recipe.decode(exp, "--epoch", "best", *flags)
    assert sets == [{"2"}, {"3"}]
    assert capsys.readouterr().out.count("chose --lm-scale") == 3


def test_a_kenlm_binary_is_recognised_wherever_an_lm_is_taken(fresh, recipe, trained, tmp_path):
    binary = tmp_path / "lm.bin"
    binary.write_bytes(b"mmap lm http://kheafield.com/code format version 5\n\0\0\xff")
    for attempt in (
        lambda: recipe.decode(trained, "--method", "nbest-rescoring", "--lm", binary),
        lambda: fresh.prepare("--lm-text", binary),
        lambda: main(["transcribe", str(trained), str(binary), "--lm", str(binary)]),
    ):
        with pytest.raises(SystemExit, match=r"this is a KenLM binary\. Give the ARPA file"):
            attempt()
