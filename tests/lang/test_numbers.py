import pytest

from asrkit.inference.labelling.loose_text import TextWord, matching_runs
from asrkit.lang.text.normalization import Normalizer
from asrkit.lang.text.numbers import readings


def spoken(written, language="en"):
    return tuple(tuple(Normalizer()(reading)) for reading in readings(written, language))


@pytest.mark.parametrize(
    ("written", "language", "reading"),
    [
        ("1905,", "en", "nineteen oh five"),
        ("101", "en", "a hundred and one"),
        ("101", "en", "one oh one"),
        ("12,000", "en", "twelve thousand"),
        ("$3.5", "en", "three point five dollars"),
        ("(40%)", "en", "forty percent"),
        ("22nd", "en", "twenty second"),
        ("10:30", "en", "ten thirty"),
        ("10:05", "en", "ten oh five"),
        ("$1.50,", "en", "one dollar and fifty cents"),
        ("2.50", "en", "two point five zero"),
        ("1980s", "en", "nineteen eighties"),
        ("-4", "en", "minus four"),
        ("XIV", "en", "fourteenth"),
        ("21", "de", "einundzwanzig"),
        ("1.000", "de", "eintausend"),
        ("1er", "fr", "premier"),
        ("9" * 5000, "en", "nine " * 5000),
    ],
    ids=lambda value: value[:20],
)
def test_a_number_has_its_readings(written, language, reading):
    assert tuple(reading.upper().split()) in spoken(written, language)


@pytest.mark.parametrize("year", ["NINETEEN EIGHTY FOUR", "ONE THOUSAND NINE HUNDRED EIGHTY FOUR"])
def test_the_reading_that_was_heard_matches(year):
    text = [TextWord(word, spoken(word)) for word in ["Back", "in", "1984", "it", "rained"]]
    hyp = f"WELL BACK IN {year} IT SNOWED".split()
    (run,) = matching_runs(text, hyp)
    assert (run.first_written, run.bounds) == (0, [1, 2, 3, len(hyp) - 2, len(hyp) - 1])
