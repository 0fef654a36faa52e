"""No word of a transcript vanishes or changes unnamed."""

import numpy as np
import pytest
import soundfile

from asrkit.corpus.checking.check import ImportConfig, check_corpus
from tests.variants import write


@pytest.fixture
def check(tmp_path):
    def run(*texts):
        for number, text in enumerate(texts):
            noise = np.random.default_rng(number).normal(0, 0.1, 48000)
            soundfile.write(tmp_path / f"a{number}.wav", noise, 16000)
            write(tmp_path / f"a{number}.txt", text)
        inventory = check_corpus(tmp_path, ImportConfig(), tmp_path / ".work")
        words = [each.words for each in sorted(inventory.utterances(), key=lambda each: each.id)]
        return words, "\n".join(inventory.problems.lines())

    return run


def test_buckwalters_letters_stay_as_they_are_written(check):
    texts = ["*hb Alwld <lY Almdrsp mE >xyh", "hrb mn AlHrb", "Al$ms fy AlsmA'", "sA}l fy Alm&tmr Al|n"]
    texts += ["{bn AlqA}d *hb mE *lk"]
    words, report = check(*texts)
    assert words == texts and "case: keep, punctuation: keep and marks: keep" in report


def test_what_is_taken_for_a_mark_is_named_once(check):
    words, report = check("if a <b and c> d", "go [noise] on", "<s> stop [noise] </s>")
    assert words == ["if a d", "go on", "stop"]
    assert "a0.txt:1: <b and c> is a mark" in report and report.count(" is a mark") == 2


def test_numbers_are_spelt_out_and_named(check):
    words, report = check("Take the bus to room 42.", "She paid 5% of it in 1984.")
    assert words == ["take the bus to room forty two", "she paid five percent of it in nineteen eighty four"]
    assert '42 as "forty two"' in report


def test_digits_stay_where_the_language_is_in_doubt(check):
    words, report = check("Nimm den Bus 42.", "Wir warten hier.")
    assert words[0] == "nimm den bus 42" and "42. Write numbers as they are said" in report


def test_one_of_sclites_alternatives_is_trained_on(check):
    words, report = check("we are { going to / gonna } paint")
    assert words == ["we are going to paint"] and 'of which "going to" is taken' in report


def test_an_stm_loses_only_what_is_no_word(tmp_path):
    soundfile.write(tmp_path / "talk.wav", np.random.default_rng(0).normal(0, 0.1, 96000), 16000)
    lines = ["0 3 <o,f0,male> it 's <sil> the(2) (uh) gate", "3 6 ignore_time_segment_in_scoring"]
    write(tmp_path / "talk.stm", "".join(f"talk 1 bo {line}\n" for line in lines))
    inventory = check_corpus(tmp_path / "talk.stm", ImportConfig(), tmp_path / ".work")
    assert [(each.text, each.speaker) for each in inventory.utterances()] == [("it's the uh gate", "bo")]
