import sys

import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.cli import main
from asrkit.lang.text.normalization import RULES, Normalizer
from asrkit.scoring.error_rates import count_pairs, read_transcripts
from asrkit.scoring.report import Report
from tests.programs import run
from tests.variants import every_way_of_saving, write

words = st.sampled_from(["a", "b", "*", "<eps>"])


@given(st.lists(st.tuples(st.lists(words, min_size=1), st.lists(words)), min_size=1))
def test_counts_agree_with_jiwer(pairs):
    ours = count_pairs(*zip(*pairs))
    theirs = jiwer.process_words(*([" ".join(pair[side]) for pair in pairs] for side in (0, 1)))
    assert ours.errors / ours.words == pytest.approx(theirs.wer)
    assert ours[1:] == (theirs.insertions, theirs.deletions, theirs.substitutions)
    report = Report("", *({str(i): pair[side] for i, pair in enumerate(pairs)} for side in (0, 1)), {})
    assert report.total("CER").rate == pytest.approx(
        100 * jiwer.cer(*([" ".join(pair[side]) for pair in pairs] for side in (0, 1)))
    )


def test_each_utterances_errors_are_written():
    report = Report("test", {"u": ["A", "B", "C"], "v": ["D"]}, {"u": ["A", "X", "C", "Y"]}, {})
    assert "\n".join(report.error_lines()).splitlines() == [
        "%WER 75.00 [ 3 / 4, 1 ins, 1 del, 1 sub ] test",
        "",
        "%WER 66.67 [ 2 / 3, 1 ins, 0 del, 1 sub ] u",
        "A (B->X) C (*->Y)",
        "",
        "%WER 100.00 [ 1 / 1, 0 ins, 1 del, 0 sub ] v",
        "(D->*)",
    ]


@every_way_of_saving
def test_the_command_matches_by_id_and_says_what_it_did(tmp_path, capsys, saved):
    reference = write(tmp_path / "ref.txt", saved("u café au lait\nv two words\nw\nx gone\n"))
    main(
        [
            "score",
            str(reference),
            str(write(tmp_path / "hyp-dev.txt", "w oh\nv two birds\nu café au lait\ny extra\n")),
        ]
    )
    out, err = capsys.readouterr()
    assert out == "%WER 50.00 [ 3 / 6, 1 ins, 1 del, 1 sub ] dev\n"
    assert (
        "no line for x; their words count as deleted" in err and "no line for y; they are not scored" in err
    )
    assert "no words for w; those recognised there count as inserted" in err


def test_the_command_can_normalise_as_the_recipe_does(tmp_path, capsys):
    Normalizer().save(tmp_path / RULES)
    files = [
        str(write(tmp_path / name, text))
        for name, text in (("ref", "u Hello, world!"), ("hyp", "u HELLO WORLD"))
    ]
    main(["score", *files, "--lang-dir", str(tmp_path)])
    assert capsys.readouterr().out.startswith("%WER 0.00 [ 0 / 2")


@pytest.mark.parametrize(
    ("text", "message"),
    [("u a\nu b", "ref:2: the id u is also on line 1"), ("", "no transcripts"), ("v a", "no id in common")],
)
def test_bad_files_are_explained(tmp_path, text, message):
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        main(["score", str(write(tmp_path / "ref", text)), str(write(tmp_path / "hyp", "u a"))])


def test_a_terminal_without_a_letter_still_gets_the_result(tmp_path):
    files = [write(tmp_path / name, "u a") for name in ("ref", "żółw")]
    output = run(
        sys.executable,
        "-c",
        "from asrkit.cli import main; main()",
        "score",
        *files,
        env={"PYTHONIOENCODING": "ascii"},
    )
    assert output.startswith("%WER 0.00")


def test_both_spellings_of_the_unknown_word_are_one(tmp_path):
    assert read_transcripts(write(tmp_path / "ref", "a <unk> <UNK> null")) == {
        "a": ["<UNK>", "<UNK>", "null"]
    }
