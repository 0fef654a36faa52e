import numpy as np
import pytest
import torch

from asrkit.core import AsrkitError
from asrkit.decoding import CtcDecoder
from asrkit.lang.lm.arpa import write_arpa
from asrkit.lang.lm.lm_files import word_lm
from asrkit.lang.text.normalization import Normalizer
from tests.variants import every_way_of_saving, write

TEXT = "The cat sat.\nA cat sat on the café mat.\n" * 20
LETTERS = list("acéefhkmnost")


def outputs(tokens, frames):
    """Each frame names its likeliest token, and after a slash one that is nearly as likely."""
    x = torch.full((len(frames), len(tokens)), -40.0)
    for row, names in zip(x, frames):
        for rank, name in enumerate(names.split("/")):
            row[tokens.index(name)] = -0.3 * rank
    return x.log_softmax(1)


@pytest.mark.parametrize("blank", [0, 5, -1])
@pytest.mark.parametrize("separator", ["|", " "])
def test_the_lm_corrects_what_is_close_and_spares_what_is_clear(tmp_path, blank, separator):
    tokens = [separator, "<s>", *LETTERS]
    tokens.insert(blank % (len(tokens) + 1), "<pad>")
    said = "t h e _ k/c a t <pad> _ _ m o c h a _ s a a t"
    frames = [separator if name == "_" else name for name in said.split()]
    x = [outputs(tokens, frames), np.zeros((0, len(tokens)))]
    assert CtcDecoder(tokens, blank, separator).decode(x) == ["the kat mocha sat", ""]
    assert CtcDecoder(tokens, "<pad>", separator, write(tmp_path / "text", TEXT)).decode(x) == [
        "the cat mocha sat",
        "",
    ]


@every_way_of_saving
def test_text_and_its_arpa_file_give_the_same(tmp_path, saved):
    tokens = ["▁c", "▁k", "▁sat", "▁", "af", *LETTERS, "<blk>"]
    write_arpa(tmp_path / "lm", word_lm(TEXT.splitlines(), Normalizer(), 3))
    x = outputs(tokens, ["▁k/▁c", "af", "e/é", "▁sat"])
    for content in (TEXT, (tmp_path / "lm").read_text(encoding="utf-8")):
        assert CtcDecoder(tokens, -1, lm=write(tmp_path / "saved", saved(content))).decode([x]) == [
            "café sat"
        ]


def test_tokens_without_any_separator_are_words(tmp_path):
    tokens, text = ["_", "你", "好", "号", "吗"], write(tmp_path / "text", "你好\n" * 9)
    x = [outputs(tokens, ["你", "号/好", "吗"])]
    assert (CtcDecoder(tokens).decode(x), CtcDecoder(tokens, lm=text).decode(x)) == (
        ["你 号 吗"],
        ["你好 吗"],
    )


def test_a_graph_is_compiled_once_and_again_when_its_text_changes(tmp_path, messages):
    for text in ("a mast\n", "a mast\n", "a mesh\n"):
        CtcDecoder(["_", "|", *LETTERS], 0, "|", write(tmp_path / "text", text))
    assert sum("compiling" in message for message in messages) == 2


def test_bad_arguments_are_named(tmp_path):
    tokens = ["_", "|", *LETTERS]
    for arguments, message in (
        ((99,), "blank is 99"),
        (("<pad>",), "blank is"),
        ((0, "#"), "separator is '#'"),
    ):
        with pytest.raises(ValueError, match=message):
            CtcDecoder(tokens, *arguments)
    with pytest.raises(ValueError, match=r"log_probs must have shape \[frames, 14\]"):
        CtcDecoder(tokens).decode([np.zeros((3, 5))])
    for text in ("", "привет"):
        with pytest.raises(AsrkitError, match="no word that the model can spell"):
            CtcDecoder(tokens, 0, "|", write(tmp_path / "text", text))


@pytest.mark.parametrize("separator", [None, "|"])
def test_without_an_lm_the_best_tokens_give_the_text_of_the_beam_search(separator):
    """A word penalty too small to change a path makes the decoder search."""
    tokens = ["<s>", "|", "<pad>", *LETTERS, *([] if separator else ["▁a", "▁the"])]
    x = list(torch.randn(20, 30, len(tokens), generator=torch.Generator().manual_seed(0)).log_softmax(2))
    greedy, searched = (
        CtcDecoder(tokens, "<pad>", separator, blank_penalty=-1, word_penalty=penalty).decode(x)
        for penalty in (0, 1e-9)
    )
    assert greedy == searched and all(greedy) and "<s>" not in "".join(greedy)
