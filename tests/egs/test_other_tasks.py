"""The two recipes that are not speech."""

import runpy
import sys

import numpy as np
import pytest
import scipy.io
import torch

from asrkit.core import AsrkitError
from egs.svhn.mat_files import read_digits
from egs.tagging.taggers import BertTagger
from egs.tagging.treebanks import read_file, read_part
from tests.programs import ROOT, run
from tests.variants import every_way_of_saving, write

SENTENCES = [
    (["Zoë", "ca", "n't", "."], ["NNP", "MD", "RB", "."]),
    (["1/2", "#", "NA", "."], ["CD", "#", "NN", "."]),
]
FORMATS = {
    "a.conllu": "# text = Zoë can't.\n"
    + "".join(
        f"{number}\t{word}\t_\tX\t{tag}\t_\t_\t_\t_\t_\n" if word else "\n"
        for number, word, tag in zip(
            ["1", "2-3", "2", "3", "3.1", "4", "", "1", "2", "3", "4"],
            ["Zoë", "can't", "ca", "n't", "go", ".", "", "1/2", "#", "NA", "."],
            ["NNP", "_", "MD", "RB", "VB", ".", "", "CD", "#", "NN", "."],
        )
    ),
    "slashed.txt": "Zoë/NNP ca/MD n't/RB ./.\n1/2/CD #/# NA/NN ./.\n",
    "wsj_0001.pos": "======\n[ Zoë/NNP ]\nca/MD|VB n't/RB */-NONE- ./.\n\n[ 1\\/2/CD #/# ]\nNA/NN ./.\n======\n",
    "alternating.txt": "Zoë NNP ca MD n't RB . .\n1/2 CD # # NA NN . .\n",
}


@every_way_of_saving
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_sentences(tmp_path, name, saved):
    assert [each[1:] for each in read_file(write(tmp_path / name, saved(FORMATS[name])), "xpos")] == SENTENCES


def test_a_pair_a_line_gives_sentences_between_blank_lines(tmp_path):
    text = "\n".join("".join(f"{word}\t{tag}\n" for word, tag in zip(*sentence)) for sentence in SENTENCES)
    assert [each[1:] for each in read_file(write(tmp_path / "columns", text))] == SENTENCES


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train.conllu", "1\tA\ta\tDET\n", "train.conllu:1: a line of CoNLL-U has"),
        ("train.conllu", "# c\n1\tA" + 8 * "\t_", 'train.conllu:2: "A" has no upos tag'),
        ("train.txt", "A/DT cat/NN\nA/DT cat\n", 'train.txt:2: "cat" has no tag'),
        ("train.txt", "A DT cat NN\nA DT cat\n", "train.txt:2: the line has 3 items"),
        ("train.conllu", "# c\n", "train.conllu has no tagged sentences"),
        ("restrained.txt", "A/DT", 'no tagged sentences in a file or folder with "train"'),
    ],
)
def test_bad_treebanks_are_named_by_line(tmp_path, name, text, message):
    write(tmp_path / name, text)
    with pytest.raises(AsrkitError, match=message):
        read_part(tmp_path, "train", "upos")


def test_svhns_ten_is_zero_and_bad_files_are_named(tmp_path):
    pictures, path = (
        np.random.default_rng(0).integers(0, 255, (32, 32, 3, 2), np.uint8),
        tmp_path / "test_32x32.mat",
    )
    scipy.io.savemat(path, {"X": pictures, "y": [[10], [3]]})
    digits = read_digits(tmp_path, "test")
    assert digits.labels.tolist() == [0, 3] and digits.pictures[1, 2, 5, 7] == pictures[5, 7, 2, 1]
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(AsrkitError, match=r"test_32x32.mat is damaged"):
        read_digits(tmp_path, "test")
    scipy.io.savemat(path, {"X": pictures, "y": [[10], [11]]})
    with pytest.raises(AsrkitError, match="label 2 is 11"):
        read_digits(tmp_path, "test")


def test_a_pretrained_bert_keeps_its_weights_and_tags_a_sentence_longer_than_it(tmp_path):
    import transformers

    new = BertTagger(BertTagger.describe([["a", "a", "b"]], 8, 2), 3)
    new.bert.save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab=new.tokenizer.get_vocab()).save_pretrained(tmp_path)
    loaded = BertTagger.pretrained(str(tmp_path), 1, 3).eval()
    assert torch.equal(
        loaded.bert.encoder.layer[-1].output.dense.weight, new.bert.encoder.layer[0].output.dense.weight
    )
    scores = loaded([["a", "\N{ZERO WIDTH SPACE}"], ["ab"] * 400])
    assert scores.shape == (402, 3)
    torch.testing.assert_close(scores[:2], loaded([["a", "\N{ZERO WIDTH SPACE}"]]))


@pytest.fixture
def script(monkeypatch, capsys):
    """Run one of a recipe's scripts in this process, and return what it prints."""

    def call(path, *flags):
        monkeypatch.syspath_prepend((ROOT / "egs" / path).parent)
        monkeypatch.setattr(sys, "argv", [path, *map(str, flags)])
        runpy.run_path(str(ROOT / "egs" / path), run_name="__main__")
        return capsys.readouterr().out

    return call


@pytest.mark.slow
def test_svhn_on_real_digits(tmp_path, script):
    data = ("--data-dir", tmp_path / "data")
    script("svhn/stand_in.py", *data)
    flags = ("--world-size", 2, "--sync", "ASP", "--iterations", 100, "--num-epochs", 2, "--batch-size", 16)
    assert "after 100 steps" in run(
        sys.executable, ROOT / "egs/svhn/train.py", *data, "--exp-dir", tmp_path / "conv", *flags
    )
    script("svhn/train.py", *data, "--exp-dir", tmp_path / "deep", "--model-type", "deep", "--num-epochs", 4)
    for name in ("conv", "deep"):
        assert float(script("svhn/evaluate.py", *data, "--exp-dir", tmp_path / name).split()[1]) > 85


@pytest.mark.slow
@pytest.mark.parametrize("conf", ["lstm", "bert_small"])
def test_tagging_on_real_text(tmp_path, unpacked, script, conf):
    folders = ("--data-dir", unpacked("ud_ewt"), "--exp-dir", tmp_path)
    flags = ("--iterations", 100, "--num-epochs", 1, "--batch-size", 16, "--width", 64, "--warm-step", 5)
    script(
        "tagging/train.py",
        *folders,
        "--conf",
        ROOT / "egs/tagging/conf" / f"{conf}.yaml",
        *flags,
        "--learning-rate",
        0.01,
    )
    output = script("tagging/evaluate.py", *folders)
    assert float(output.split()[1]) > 65 and "/ 25094 ]" in output
