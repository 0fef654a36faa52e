import html
import json

from praatio import textgrid

from asrkit.decoding import Token, Transcription, Word
from asrkit.decoding.timed.formats import FORMATS

ODD = ['"żółw"', "<i>&amp;", "-->", "{\\an8}"]
WORDS = [
    Word(text, 3599 + i / 2, 3599.4 + i / 2, 0.5, (Token('"', 3599 + i / 2, 3599.4 + i / 2),))
    for i, text in enumerate(ODD)
]
SAID = Transcription((Word("first", 0.0, 0.25, 1.0), *WORDS), 3602.0)


def written(format, said=SAID):
    return list(FORMATS[format].lines("id", said))


def test_subtitles_break_at_pauses_and_hold_no_markup():
    assert written("srt") == [
        *("1", "00:00:00,000 --> 00:00:00,250", "first", ""),
        *("2", "00:59:59,000 --> 01:00:00,900", '"żółw" ‹i›&amp; --› ｛＼an8｝', ""),
    ]
    *_, times, text, _ = written("vtt")
    assert times == "00:59:59.000 --> 01:00:00.900" and html.unescape(text).split() == ODD
    assert "<" not in text and "-->" not in text


def test_a_subtitle_has_at_most_two_short_lines():
    lines = written(
        "vtt", Transcription(tuple(Word("abcdefghi", i / 10, i / 10 + 0.1, 1) for i in range(50)), 5)
    )
    cues = [cue.splitlines()[2:] for cue in "\n".join(lines[2:]).split("\n\n")]
    assert all(len(cue) <= 2 and max(map(len, cue)) <= 42 for cue in cues)
    assert sum(len(line.split()) for cue in cues for line in cue) == 50


def test_praatio_reads_the_textgrid(tmp_path):
    (tmp_path / "a.TextGrid").write_text("\n".join(written("textgrid")) + "\n", encoding="utf-8")
    grid = textgrid.openTextgrid(tmp_path / "a.TextGrid", includeEmptyIntervals=False, reportingMode="error")
    assert [tuple(entry) for entry in grid.getTier("words").entries] == [
        (w.start, w.end, w.text) for w in SAID.words
    ]
    assert [entry.label for entry in grid.getTier("phones").entries] == ['"'] * 4


def test_json_and_ctm_keep_every_word():
    assert [word["text"] for word in json.loads(written("json")[0])["words"]] == ["first", *ODD]
    assert written("ctm")[:2] == ["id 1 0.000 0.250 first 1.000", 'id 1 3599.000 0.400 "żółw" 0.500']


def test_recognised_chinese_has_no_spaces_and_half_as_many_characters_a_line():
    words = [Word(text, i / 10, i / 10 + 0.1, 1) for i, text in enumerate([*"今天下雨" * 6, "OK", "GO"])]
    assert written("srt", Transcription(tuple(words), 3))[2:4] == [
        "今天下雨" * 3 + "今",
        "天下雨" + "今天下雨" * 2 + " OK GO",
    ]


def test_an_empty_recording_gives_a_textgrid_and_subtitles_without_words():
    nothing = Transcription((), 0.0)
    assert written("srt", nothing) == [] and written("vtt", nothing) == ["WEBVTT", ""]
    assert written("textgrid", nothing)[0] == 'File type = "ooTextFile"'


def test_subtitles_and_their_lines_break_at_sentences_and_clauses():
    text = "Dr. Hill came to see us last night. It rained so hard, that nobody in the town went out at all."
    words = [Word(word, i / 4, (i + 1) / 4, 1, after=" ") for i, word in enumerate(text.split())]
    lines = written("srt", Transcription(tuple(words), 6))
    assert lines[2:4] == ["Dr. Hill came to see us last night.", ""]
    assert lines[6:8] == ["It rained so hard,", "that nobody in the town went out at all."]
