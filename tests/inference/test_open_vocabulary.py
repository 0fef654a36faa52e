"""Words that neither the training transcripts nor the LM have, in validation and in recognition."""

import shutil
import sys

import numpy as np
import pytest
import soundfile
import yaml

from asrkit.cli import main
from asrkit.decoding.lattices import LatticeScales, nbest
from asrkit.decoding.ngram_rescoring import NgramScorer, store_lm
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.inference import Transcriber
from asrkit.lang.graphs.lm_graphs import build_lm_graph
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.lm.kneser_ney import estimate
from asrkit.recipe.export.size_limit import folder_bytes
from tests.programs import CONVNET, error_counts, run, speak
from tests.tiny_recipe import Recipe

NEW_WORD = "HION"
SENTENCE = f"LO {NEW_WORD} NO"
CHARACTERS = ["--tokens", "char"]
OPEN = [*CHARACTERS, "--open-vocabulary"]


def with_new_word(folder):
    """Return a recipe whose tuning and test sets each have one more utterance, with the new word."""
    recipe = Recipe(folder)
    for part, speaker in (("dev-clean", 2), ("dev-clean-2", 3)):
        chapter = folder / "my corpus" / "LibriSpeech" / part / str(speaker) / "7"
        soundfile.write(chapter / f"{speaker}-7-99.flac", speak(f" {SENTENCE} "), 16000)
        with (chapter / f"{speaker}-7.trans.txt").open("a") as stream:
            stream.write(f"{speaker}-7-99 {SENTENCE}\n")
    return recipe


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    recipe = with_new_word(tmp_path_factory.mktemp("open"))
    recipe.prepare(*OPEN)
    return recipe, recipe.train(recipe.folder / "exp", *CHARACTERS, "--ctc-warmup-steps", 3, base=CONVNET)


@pytest.mark.parametrize("tokens", ["char", "bpe_12", "phone"])
def test_the_validation_loss_is_the_same_whether_or_not_the_lexicon_has_its_words(tmp_path, tokens):
    recipe = with_new_word(tmp_path)
    (tmp_path / "words.txt").write_text(f"{NEW_WORD}\n")
    losses = []
    for flags in ([], ["--add-words", tmp_path / "words.txt"]):
        recipe.prepare("--tokens", tokens, "--g2p", *flags)
        assert (NEW_WORD in (recipe.data / f"lang_{tokens}" / "words.txt").read_text()) == bool(flags)
        exp = tmp_path / f"exp{len(flags)}"
        recipe.train(exp, "--tokens", tokens, "--num-epochs", 1, "--valid-wer", "false", base=CONVNET)
        losses.append(yaml.safe_load((exp / "epoch-1-info").read_text())["valid_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_validation_and_decoding_spell_a_new_word(opened, capsys):
    recipe, exp = opened
    assert yaml.safe_load((exp / "epoch-10-info").read_text())["valid_wer"] == 0
    recipe.decode(exp)
    assert error_counts(capsys.readouterr().out)[0] == 0
    assert SENTENCE in (exp / "decode" / "epoch-10-1best" / "hyp-dev-clean-2.txt").read_text()


@pytest.mark.parametrize("method", ["nbest", "nbest-rescoring", "whole-lattice-rescoring"])
def test_a_second_pass_spells_it_too(opened, method, capsys):
    recipe, exp = opened
    recipe.decode(exp, "--method", method)
    assert error_counts(capsys.readouterr().out)[0] == 0
    assert SENTENCE in (exp / "decode" / f"epoch-10-{method}" / "hyp-dev-clean-2.txt").read_text()


def test_rescoring_with_the_graphs_own_lm_changes_no_score_of_a_path_that_spells(opened, tmp_path):
    tokenizer = Tokenizer.load(opened[0].data / "lang_char", "char")
    lm = estimate([[0, 1], [1, 2, 0], [2, 2]], ["LO", "HI", "NO"], 2)
    graph = build_lm_graph(lm, tokenizer, "the LM")
    store_lm(tmp_path / "lm", lm)
    scorer = NgramScorer(tmp_path / "lm", graph.words, graph.first_piece)
    tokens = [tokenizer.ids[token] for word in f"{SENTENCE} HI ION".split() for token in tokenizer(word)[0]]
    log_probs = np.full((len(tokens), len(tokenizer.tokens)), -7, np.float32)
    log_probs[range(len(tokens)), tokens] = 0
    lattice = Pipeline(graph).decode(NetworkOutput(log_probs), with_lattice=True).lattice

    paths = nbest(lattice, LatticeScales(), 5)
    assert any(NEW_WORD in graph.spell(labels) for labels in paths.labels)
    assert scorer.score(paths, None) == pytest.approx(paths.lm, abs=1e-3)
    assert nbest(scorer.rescore(lattice, LatticeScales()), LatticeScales(), 5).lm == pytest.approx(
        paths.lm, abs=1e-3
    )


def test_an_export_that_rescores_spells_it_too(opened, tmp_path):
    flags = ["--method", "whole-lattice-rescoring", "--torchscript", "false", "--onnx", "false"]
    main(["export", str(opened[1]), str(tmp_path / "out"), *flags])
    assert Transcriber(tmp_path / "out").transcribe(speak(f" {SENTENCE} "), 16000).text == SENTENCE


def test_preparing_without_it_closes_the_vocabulary_again(opened, tmp_path):
    recipe, exp = opened
    data = shutil.copytree(recipe.data, tmp_path / "data")
    exp = shutil.copytree(exp, tmp_path / "exp")
    recipe.prepare(*CHARACTERS, "--stage", 5, "--data-dir", data, "--open-vocabulary", "false")
    recipe.decode(exp, "--data-dir", data)
    assert NEW_WORD not in (exp / "decode" / "epoch-10-1best" / "hyp-dev-clean-2.txt").read_text()


def test_an_export_spells_it_too_with_phrases_and_with_a_pruned_lm(opened, tmp_path, capsys):
    def export(name, *flags):
        flags = ("--torchscript", "false", "--onnx", "false", *flags)
        main([str(word) for word in ("export", opened[1], tmp_path / name, *flags)])
        return tmp_path / name

    samples = speak(f" {SENTENCE} ")
    model = Transcriber(export("whole"))
    assert model.transcribe(samples, 16000).text == SENTENCE
    assert model.transcribe(samples, 16000, phrases=["Oil"]).text == SENTENCE

    smaller = tmp_path / "whole"
    for _ in range(5):  # each time another part has to go, and at last some of the LM
        described = sum(
            (smaller / name).stat().st_size for name in ("export.json", "README.md", ".asrkit-files")
        )
        size = folder_bytes(smaller) - described + 4000  # the room that is set aside for those
        smaller = export("smaller", "--max-size", (size - 100) / 1e6)
        if "longer n-grams" in "".join(capsys.readouterr()):
            break
    else:
        pytest.fail("the LM was never pruned")
    assert Transcriber(smaller).transcribe(samples, 16000).text == SENTENCE


def test_sherpa_onnx_spells_it_too(opened, tmp_path):
    main(["export", str(opened[1]), str(tmp_path / "out"), "--sherpa-onnx", "--torchscript", "false"])
    soundfile.write(tmp_path / "said.wav", speak(f" {SENTENCE} "), 16000)
    script = tmp_path / "out" / "sherpa-onnx" / "transcribe.py"
    assert f"said {SENTENCE}" in run(sys.executable, "-I", script, tmp_path / "said.wav").splitlines()


def test_phones_are_told_that_it_does_not_apply(fresh, capsys):
    fresh.prepare("--open-vocabulary")
    assert "open_vocabulary has no effect" in capsys.readouterr().err
    assert not (fresh.data / "lang_phone" / "LG_open.npz").exists()
