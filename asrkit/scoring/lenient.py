"""`asrkit score --normalize`: comparing words whatever their case, their punctuation and how numbers are written.

A number matches any of num2words' readings of it. Whisper's normaliser is not used, because it knows only English
numbers, strips the vowels of Indic scripts, and drops fillers and all text in round brackets.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
from collections.abc import Iterable

from asrkit.lang.text.nist import Network, first_reading
from asrkit.lang.text.normalization import Normalizer
from asrkit.lang.text.numbers import ENGLISH_SIGNS, check_language, spoken_readings
from asrkit.scoring.matching import Normalize
from asrkit.scoring.report import Report
from asrkit.scoring.transcript_files import TranscriptFile

_HAS_READINGS = re.compile(r"[\d¼-¾&+@°]|^[IVXLC]{2,}\W*$")
"""A field with a digit, a sign or a Roman numeral. A single V or X is more often a letter, so it does not match."""
_SIGN_APART = re.compile(r"(?<=\d) (?=[%€])")
_LARGE_AMOUNT = re.compile(r"([$€£])(\d[\d.,]*) (thousand|[mb]illion|trillion)\b", re.IGNORECASE)
_SAMPLE_LINES = 5000
_log = logging.getLogger(__name__)


def lenient_normalizer(
    files: Iterable[TranscriptFile], rules: Normalizer | None, language: str | None
) -> Normalize:
    """Return a function from a text to its words, with each word's readings as alternatives.

    If `rules` or `language` is None, it is chosen to suit the files.
    """
    if rules is None:
        segments = (segment for file in files for segment in file.segments[:_SAMPLE_LINES])
        rules = Normalizer.suited_to(" ".join(first_reading(segment.words)) for segment in segments)
    language = language or rules.language
    check_language(language)
    whole_text = dataclasses.replace(rules, case="upper", punctuation="strip", digits="keep")
    plain = dataclasses.replace(whole_text, characters=(), substitutions=())
    splitting = dataclasses.replace(plain, word_boundaries="punctuation")

    @functools.cache
    def network_of(field: str) -> Network:
        if _HAS_READINGS.search(field):
            options = [plain(reading) for reading in spoken_readings(field, language)]
        else:  # e-mail is also email, and U.S.A. is USA and U S A
            options = [plain(field), splitting(field), plain("".join(splitting(field)))]
        distinct: list[Network] = [[*words] for words in dict.fromkeys(map(tuple, options))]
        return distinct[0] if len(distinct) == 1 else [distinct]

    def normalize(text: str) -> Network:
        text = _SIGN_APART.sub("", whole_text.substitute(text))
        text = _LARGE_AMOUNT.sub(lambda match: f"{match[2]} {match[3]} {ENGLISH_SIGNS[match[1]]}", text)
        return [item for field in text.split() for item in network_of(field)]

    return normalize


def warn_of_case_and_punctuation(report: Report) -> None:
    """Suggest `--normalize` if some errors differ only in case or punctuation."""
    plain = Normalizer()
    errors = [(ref, hyp) for pairs in report.pairs.values() for ref, hyp in pairs if ref != hyp]
    count = sum(plain(ref) == plain(hyp) for ref, hyp in errors)
    if count:
        _log.warning(
            f"{report.name}: in {count:,} of {len(errors):,} errors the words differ only in case or punctuation. "
            "--normalize ignores those."
        )
