"""STM with CTM, and sclite's alternatives."""

import itertools
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from asrkit.cli import main
from asrkit.scoring.matching import closest_reading
from tests.variants import every_way_of_saving, write

CASES = Path(__file__).parents[1] / "faults" / "cases"


@pytest.fixture
def score(tmp_path, capsys):
    def run(files, *flags):
        main(["score", *(str(write(tmp_path / name, text)) for name, text in files.items()), *flags])
        return capsys.readouterr()

    return run


def case(name):
    paths = sorted((path for path in (CASES / name).iterdir() if path.is_file()), reverse=True)
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


@every_way_of_saving
def test_a_ctm_is_scored_against_an_stm(score, saved):
    out, err = score({name: saved(text) for name, text in case("score-stm-ctm").items()}, "--details")
    assert out.startswith("%WER 16.67 [ 1 / 6, 0 ins, 0 del, 1 sub ]") and not err
    assert "%WER 33.33 [ 1 / 3, 0 ins, 0 del, 1 sub ] ann" in out


STM = """\
;; LABEL "O" "Overall" ""
call A ann 1.0 2.0 <o,f0,female> open the { gate / door }
call A ann 3.0 4.0 <o,f0,female> shut it
call A ann 4.0 6.0 IGNORE_TIME_SEGMENT_IN_SCORING
call A ann 6.0 7.0 <o,f0,female> now
call B bo 1.0 3.0 <o,f0,male> yes do
"""
CTM = """\
call A 1.0 0.2 open
call A 1.3 0.2 the
call A 1.6 0.2 door
call A 2.4 0.2 shut
call A 3.2 0.2 it
call A 5.0 0.2 music
call A 6.2 0.2 now
call A 8.0 0.2 then
call B 1.2 0.2 yes
"""


@pytest.mark.parametrize("names", [("ref.stm", "hyp.ctm"), ("ref", "hyp")])
@pytest.mark.parametrize("channels", ["AB", "12"])
def test_words_go_to_the_segments_that_sclite_gives_them(score, names, channels):
    lines = CTM.replace(" A ", f" {channels[0]} ").replace(" B ", f" {channels[1]} ").splitlines()
    out, err = score(dict(zip(names, [STM, "\n".join(reversed(lines))])))
    assert out.startswith("%WER 25.00 [ 2 / 8, 1 ins, 1 del, 0 sub ]") and not err  # as sclite 2.4.10


@pytest.mark.parametrize(
    "files",
    [
        {"ref.stm": "a 1 x 2 3 three\na 1 x 0 2 one two", "hyp.txt": "a one too three"},
        {"ref.txt": "a one two three", "hyp.ctm": "a 1 2 1 three\na 1 0 1 one\na 1 1 1 too"},
    ],
)
def test_a_recording_is_one_utterance_if_the_other_file_has_no_times(score, files):
    assert score(files).out.startswith("%WER 33.33 [ 1 / 3, 0 ins, 0 del, 1 sub ]")


def test_a_missing_channel_and_an_overlap_are_named(score):
    stm = "a 1 x 0 2 one\na 1 y 1 3 two\na 2 z 0 1 three"
    out, err = score({"ref.stm": stm, "hyp.ctm": "a 1 0 1 one\na 1 2 1 two"})
    assert out.startswith("%WER 33.33 [ 1 / 3, 0 ins, 1 del")
    assert "no line for a-2" in err and "overlap on one channel: a at 1 s" in err


def test_the_alternatives_that_were_heard_are_right(score):
    assert score(case("trn-alternatives")).out.startswith("%WER 0.00 [ 0 / 11,")


@pytest.mark.parametrize(
    ("ref", "hyp", "counts"),
    [
        ("a {b c/d} e", "a d e", "0 / 3"),
        ("a {b / {c / d} e} f", "a d e f", "0 / 4"),
        ("a (uh) b (um)", "a b um", "0 / 3"),
        ("and/or {NOISE} { b / @ }", "and/or {NOISE} c", "1 / 3"),
        ("a gray cat", "a { grey / gray } cat", "0 / 3"),
    ],
)
def test_each_way_to_write_alternatives(score, ref, hyp, counts):
    assert f"[ {counts}," in score({"ref.trn": f"{ref} (u)", "hyp.trn": f"{hyp} (u)"}).out


words = st.sampled_from("abc")
networks = st.recursive(
    st.lists(words, max_size=3),
    lambda inner: st.lists(words | st.lists(inner, min_size=1, max_size=3), max_size=4),
    max_leaves=8,
)


def every_reading(network):
    slots = [
        [(item,)] if isinstance(item, str) else [each for option in item for each in every_reading(option)]
        for item in network
    ]
    return {sum(parts, ()) for parts in itertools.product(*slots)}


@given(networks, st.lists(words, max_size=6))
def test_no_other_reading_has_fewer_errors(network, hyp):
    errors = {reading: Levenshtein.distance(reading, hyp) for reading in every_reading(network)}
    assert errors[tuple(closest_reading(network, hyp))] == min(errors.values())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("ref.trn", "a { b / c (u)", "ref.trn:1: the braces do not pair up"),
        ("ref.stm", "u 1 x 0 two a", 'ref.stm:1: "two" is not a time'),
        ("ref.stm", "\nu 1 x 5 2 a", "ref.stm:2: the segment ends before it starts"),
        ("ref.ctm", "u 1 0 1 new york", "ref.ctm:1: write each line as: RECORDING CHANNEL START"),
    ],
)
def test_a_bad_line_is_named(score, name, text, message):
    with pytest.raises(SystemExit, match=message):
        score({name: text, "hyp": "u a"})


def test_ids_match_in_any_case_unless_case_tells_them_apart(score):
    out, err = score({"ref": "AB one\nx two\nX three", "hyp": "ab one\nX three"})
    assert out.startswith("%WER 33.33 [ 1 / 3, 0 ins, 1 del") and "no line for x;" in err


@pytest.mark.parametrize(("page", "message"), [("hyp.ctm", "is an input"), (".", "is a folder")])
def test_the_page_replaces_no_input(tmp_path, monkeypatch, page, message):
    monkeypatch.chdir(shutil.copytree(CASES / "score-stm-ctm", tmp_path / "case"))
    with pytest.raises(SystemExit, match=f"^error: --html .* {message}"):
        main(["score", "ref.stm", "hyp.ctm", "--html", page])
    assert Path("hyp.ctm").read_text() == case("score-stm-ctm")["hyp.ctm"]
