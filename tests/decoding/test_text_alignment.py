"""Aligning written text, on outputs that are made from known letters so that every time is known."""

import random
import string

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.core import AsrkitError
from asrkit.decoding import Transcription
from asrkit.decoding.alignment import forced as alignment
from asrkit.decoding.alignment.text_alignment import align_text, spell_text
from asrkit.decoding.timed.formats import FORMATS
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.text.normalization import Normalizer

ENGLISH = Tokenizer(["<blk>", "▁", *string.ascii_uppercase], Normalizer())
CHINESE = Tokenizer(["<blk>", *"今天下雨我不出门PC"], Normalizer(unspaced="split"))
FRAME = 0.05
"""Each letter or space takes two frames, so the letter at index i of what is spoken begins at i / 10 s."""


def outputs(spoken, tokenizer=ENGLISH, wrong_share=0.0):
    rng = np.random.default_rng(0)
    best = np.zeros(2 * len(spoken), int)
    best[::2] = [tokenizer.ids[letter] for letter in spoken.replace(" ", "▁")]
    wrong = 2 * np.flatnonzero(rng.random(len(spoken)) < wrong_share)
    x = rng.normal(-9, 1, (len(best), len(tokenizer.tokens))).astype(np.float32)
    x[np.arange(len(best)), best] = 0
    x[wrong, best[wrong]] = -2
    x[wrong, rng.integers(2, len(tokenizer.tokens), len(wrong))] = 0
    return x


def align(spoken, text, tokenizer=ENGLISH, **options):
    x = outputs(spoken, tokenizer, **options)
    found = align_text(x, spell_text(text, tokenizer, "a.wav"), tokenizer, FRAME, "a.wav")
    return Transcription(tuple(found.words), len(x) * FRAME, tuple(found.gaps))


def starts(aligned):
    return [(word.text, round(10 * word.start)) for word in aligned.words]


def subtitle(aligned):
    return list(FORMATS["srt"].lines("", aligned))[2]


@pytest.mark.parametrize("mark", ["[door slams]", "[cough]", "<laugh>", "{breath}", "—", "♪", "[a] <b c>"])
def test_a_mark_is_not_spelt_and_stays_in_the_text(messages, mark):
    aligned = align(" OCTOBER TWENTY", f"October {mark} twenty")
    assert starts(aligned) == [("October", 1), ("twenty", 9)] and not messages
    assert aligned.text == f"October {mark} twenty"


def test_a_mark_that_the_model_was_trained_with_is_a_word():
    tokenizer = Tokenizer(ENGLISH.tokens, Normalizer(), lexicon={"[NOISE]": [("▁", "Z")]})
    assert starts(align(" A Z B", "a [noise] b", tokenizer)) == [("a", 1), ("[noise]", 3), ("b", 5)]


def test_a_written_word_stays_one_word_however_it_is_normalised():
    aligned = align(" TWENTY FOUR CAFE", "“Twenty-four” café!")
    assert starts(aligned) == [("“Twenty-four”", 1), ("café!", 13)]
    assert "".join(token.text for token in aligned.words[0].tokens) == "TWENTYFOUR"


def test_a_word_with_dots_is_aligned_as_its_parts(messages):
    aligned = align(" W O O D NODE JS", "W.O.O.D. Node.js")
    assert starts(aligned) == [("W.O.O.D.", 1), ("Node.js", 9)] and not messages
    assert min(word.confidence for word in aligned.words) > 0.99


def test_markup_and_symbols_come_back_as_they_were_written():
    text = "MAIZE <script>x</script> =1+1 AND --> RICE"
    aligned = align(" MAIZE X ONE PLUS ONE AND RICE", text)
    assert aligned.text == text
    assert starts(aligned) == [("MAIZE", 1), ("x", 7), ("=1+1", 9), ("AND", 22), ("RICE", 26)]
    assert subtitle(aligned) == "MAIZE ‹script›x‹/script› =1+1 AND --› RICE"


@given(st.lists(st.sampled_from([*"ab今天7 \n\t-,。«»()[]<>{}'", "[a b]"]), max_size=20))
def test_no_character_of_a_text_is_lost(pieces):
    text = "".join(pieces) + "\nP"
    words = spell_text(text, CHINESE, "a.wav")
    assert "".join(word.before + word.text + word.after for word in words) == " ".join(text.split())
    assert all(len(word.text.split()) == 1 for word in words)


def test_chinese_is_timed_by_character_and_written_without_spaces():
    aligned = align("今天下雨我PC不出门", "今天下雨，我PC「不」出门。", CHINESE)
    assert starts(aligned)[3:7] == [("雨，", 3), ("我", 4), ("PC", 5), ("「不」", 7)]
    assert subtitle(aligned) == "今天下雨，我PC「不」出门。"


def test_a_number_is_timed_over_its_speech_and_named(messages):
    aligned = align(" FOUR NINETEEN SEVENTY THEN", "four 1970 then")
    assert starts(aligned) == [("four", 1), ("1970", 6), ("then", 23)]
    assert aligned.words[1].end == pytest.approx(2.2, abs=0.05)
    assert messages == ["a.wav: the model cannot spell 1970; aligned as unknown speech"]


def test_numbers_in_a_row_share_their_speech():
    eleven, twelve = align(" ELEVEN TWELVE", "11 12").words
    assert eleven.start == pytest.approx(0.1)
    assert 0.7 <= eleven.end == twelve.start <= 0.8  # where the space is


def test_a_text_in_another_script_is_refused():
    with pytest.raises(AsrkitError, match="no word of the text can be spelt"):
        align(" DA NET", "да нет")


def sentences(count, seed):
    draw = random.Random(seed)
    return ["".join(draw.choices("ETAOINSHRDL", k=draw.randint(2, 7))) for _ in range(count)]


@pytest.mark.parametrize(("first", "last"), [(300, 600), (0, 200), (700, 900)])
def test_words_stay_in_place_around_speech_that_the_text_lacks(messages, monkeypatch, first, last):
    monkeypatch.setattr(alignment, "_MOST_RECORDS", 2_000_000)  # as tight as it is for some hours
    spoken = sentences(900, seed=0)
    places = np.cumsum([1, *(len(word) + 1 for word in spoken)]) / 10
    kept = [*range(first), *range(last, 900)]
    aligned = align(" " + " ".join(spoken), " ".join(spoken[index] for index in kept), wrong_share=0.1)
    assert np.abs([word.start for word in aligned.words] - places[kept]).max() < 0.25
    assert aligned.skipped == (pytest.approx((places[first], places[last]), abs=0.3),)
    assert len(messages) == 1 and "the text has no words for the speech from" in messages[0]


@pytest.mark.parametrize("count", [12, 300])
def test_words_that_were_not_said_are_pointed_out(messages, count):
    spoken = sentences(900, seed=0)
    aligned = align(" " + " ".join(spoken), " ".join([*spoken[:450], *["ZUMZ"] * count, *spoken[450:]]))
    assert any("fits the audio poorly" in message for message in messages)
    assert aligned.words[-1].start == pytest.approx(aligned.duration - len(spoken[-1]) / 10)
