"""What an export may replace, what it gives away, and which of its forms are too poor to ship."""

import json
import re
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch

from asrkit.core.outputs import RECORD
from tests.failing_writes import files_in
from tests.inference.test_one_pipeline import ONLY_TORCH, SCALES, asrkit
from tests.programs import ROOT

RESCORING = ("--method", "whole-lattice-rescoring", "--rescoring-scale", 1, "--rescoring-penalty", 0, *SCALES)


def transcripts(recipe):
    lines = next(recipe.inputs[1].rglob("1-7.trans.txt")).read_text().splitlines()
    return [line.split(" ", 1)[1] for line in lines]


@pytest.fixture(scope="module")
def of_transcripts(recipe, trained, tmp_path_factory):
    """An export that rescores, with LMs that were made from the transcripts."""
    folder = tmp_path_factory.mktemp("of_transcripts")
    data = shutil.copytree(recipe.data, folder / "data")
    source = data / "lang_phone" / "lm_source.json"
    text = source.with_name("lm_transcripts.txt")  # as prepare.sh keeps them without the held-out sentences
    text.write_text("\n".join(transcripts(recipe)))
    source.write_text(json.dumps(json.loads(source.read_text()) | {"text": str(text)}))
    asrkit("export", trained, folder / "model", "--data-dir", data, "--onnx", "false", *RESCORING)
    return folder / "model"


@pytest.mark.parametrize(
    ("name", "has_record"),
    [("rescoring/notes.txt", True), ("lexicon.txt", True), ("rescoring/notes.txt", False)],
)
def test_an_export_that_the_user_has_touched_is_not_replaced(
    trained, of_transcripts, tmp_path, name, has_record
):
    folder = shutil.copytree(of_transcripts, tmp_path / "model")
    if not has_record:
        (folder / RECORD).unlink()
    with (folder / name).open("a") as stream:
        stream.write("OIL O I L\n")
    before = files_in(folder)
    with pytest.raises(SystemExit, match=f"{name} .* would be lost. Give"):
        asrkit("export", trained, folder, *SCALES, *ONLY_TORCH)
    assert files_in(folder) == before


def test_the_rescoring_lm_has_no_long_ngram_that_one_transcript_alone_has(recipe, of_transcripts):
    described = json.loads((of_transcripts / "rescoring" / "lm.json").read_text())
    words = described["vocabulary"]
    ngrams = [""]
    for key in np.load(of_transcripts / "rescoring" / "key.npy")[1:]:
        ngrams.append(f"{ngrams[key // len(words)]} {words[key % len(words)]}")
    text = "".join(f" <s> {line} </s> " for line in transcripts(recipe))
    counts = [len(re.findall(f"(?={ngram} )", text)) for ngram in ngrams if len(ngram.split()) > 2]
    assert min(counts) == 2
    assert "rescoring LM is made from the training transcripts" in (of_transcripts / "README.md").read_text()


def test_an_export_holds_no_path_of_this_machine(recipe, of_transcripts):
    contents = files_in(of_transcripts)
    with zipfile.ZipFile(of_transcripts / "model.script.pt") as archive:
        contents |= {name: archive.read(name) for name in archive.namelist()}
    folders = [str(folder).encode() for folder in (ROOT / "asrkit", sys.prefix, recipe.folder)]
    assert not [name for name, content in contents.items() if any(folder in content for folder in folders)]


def with_weights(exp, folder, change):
    folder.mkdir()
    checkpoint = torch.load(exp / "last.pt", weights_only=True)
    for name, weight in checkpoint["model"].items():
        change(name, weight)
    torch.save(checkpoint, folder / "last.pt")
    return folder


def test_an_8_bit_model_that_errs_much_more_is_refused_unless_that_is_accepted(trained, tmp_path):
    def with_outlier(name, weight):
        """One unit is huge and unused, so 8 bits leave nothing for the others."""
        if name == "acoustic.encoder.norm.bias":
            weight[0] = 1e6
        if name == "acoustic.output.weight":
            weight[:, 0] = 0

    exp = with_weights(trained, tmp_path / "exp", with_outlier)
    command = ["export", exp, tmp_path / "model", "--torchscript", "false", *SCALES]
    with pytest.raises(SystemExit, match=r"model\.int8\.onnx has a WER of .* on dev-clean") as refusal:
        asrkit(*command)
    assert not (tmp_path / "model").exists()
    asrkit(*command, *re.search(r"(--max-wer-loss) (\S+)\.$", str(refusal.value)).groups())
    assert (tmp_path / "model" / "model.int8.onnx").exists()


def test_a_transducer_that_is_poor_without_its_lm_is_refused_for_sherpa_onnx(exports, tmp_path):
    def with_much_blank(name, weight):
        if name.startswith("loss.") and name.endswith("output.bias"):
            weight[0] += 20

    exp = with_weights(exports("transducer of characters")[0], tmp_path / "exp", with_much_blank)
    with pytest.raises(SystemExit, match=r"without its LM.* has a WER of 100\.00"):
        asrkit("export", exp, tmp_path / "model", "--sherpa-onnx", "--blank-penalty", 20, *ONLY_TORCH)
