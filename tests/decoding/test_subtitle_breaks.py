import pytest

from asrkit.decoding.timed.formats import srt_lines
from asrkit.decoding.timed.words import Token, Word


def lines(text, pause_after=""):
    words = [
        Word(word, index / 2, (index + (0.2 if word == pause_after else 0.9)) / 2, 1, after=" ")
        for index, word in enumerate(text.split())
    ]
    return [line for line in srt_lines(words) if any(map(str.isalpha, line))]


@pytest.mark.parametrize("title", ["Capt.", "Sr.", "Sra.", "Lieut.", "Mme.", "Проф.", "(Sgt.", "J.R.", "г."])
def test_a_title_stays_beside_its_name(title):
    for before in range(14):
        text = f"{'then ' * before}{title} Frere says that the scenery is delightful."
        assert any(f"{title} Frere" in line for line in lines(text))


def test_a_short_name_before_a_pause_ends_its_sentence():
    assert (
        lines("We all went to Rome. Then it began to rain on us all.", "Rome.")[0] == "We all went to Rome."
    )


def test_a_recognised_word_of_sixty_characters_is_divided():
    text = "今天早上我们坐火车去海边" * 5
    tokens = tuple(Token(character, index / 5, (index + 1) / 5) for index, character in enumerate(text))
    shown = [line for line in srt_lines([Word(text, 0, 12, 1, tokens)]) if line.isalpha()]
    assert "".join(shown) == text and max(map(len, shown)) <= 21
