"""Giving transcripts the capitals and punctuation that a pretrained model writes, so that fine-tuning keeps them.

The words are always the transcript's. A written text, the model's or the transcript itself, is aligned with them. Where
the two agree, a word takes its case from that text. Elsewhere it takes the case that it usually has in the corpus.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import regex
from rapidfuzz.distance import Levenshtein

from asrkit.lang.text.normalization import MARK, Normalizer

_WORD = r"[\p{L}\p{M}\p{N}]+"
_WORD_AND_GAP = regex.compile(rf"({_WORD}(?:'{_WORD})*)([^\p{{L}}\p{{M}}\p{{N}}]*)")
_PUNCTUATION = regex.compile(r"\p{Terminal_Punctuation}+")
_SPACE_BEFORE_MARK = regex.compile(r" +(?=[.,])")
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}")


class _Written(NamedTuple):
    """What a written text has in the place of one of the transcript's words."""

    form: str = ""
    """Empty if the text has no word there."""
    after: str = ""
    """The punctuation that follows, or a hyphen that joins it to the next word."""
    agrees: bool = False


def _has_case(text: str) -> bool:
    text = MARK.sub("", text)
    return text.lower() != text != text.upper() or text.lower() == text.upper()


def has_case_and_punctuation(text: str) -> bool:
    """A script without cases needs only the punctuation."""
    return _has_case(text) and bool(_PUNCTUATION.search(text))


def is_styled(text: str, rules: Normalizer) -> bool:
    """Return whether a transcript is learnt as it stands. It is, too, if the rules let case or punctuation count."""
    return "keep" in (rules.case, rules.punctuation) or has_case_and_punctuation(text)


def spoken_words(text: str, rules: Normalizer) -> list[str]:
    """Return the normalised words, without marks such as <UNK> and [noise], which a pretrained model cannot write."""
    return [word for word in rules(text) if not MARK.fullmatch(word)]


def _align(words: Sequence[str], text: str, rules: Normalizer) -> list[_Written]:
    """Return what `text` has for each word. Its numbers are spelt out first, if the rules spell them."""
    found = _WORD_AND_GAP.findall(MARK.sub(" ", rules.substitute(text)).replace("’", "'"))
    marks = ["".join(_PUNCTUATION.findall(gap)) for _, gap in found]
    last_mark = marks.pop() if marks else ""
    marks.append("")
    aligned = [_Written()] * len(words)
    for step in Levenshtein.opcodes(words, [rules.recase(form) for form, _ in found]):
        agrees = step.tag == "equal"
        for own, theirs in zip(range(step.src_start, step.src_end), range(step.dest_start, step.dest_end)):
            form, gap = found[theirs]
            is_joined = agrees and gap == "-" and own + 1 < step.src_end
            aligned[own] = _Written(form, gap if is_joined else marks[theirs], agrees)
    return [*aligned[:-1], *(each._replace(after=last_mark) for each in aligned[-1:])]


def _starts_sentence(aligned: Sequence[_Written]) -> list[bool]:
    return [True, *(bool(_SENTENCE_END.search(each.after)) for each in aligned)][:-1]


def style_transcripts(heard: Mapping[str, str], rules: Normalizer) -> dict[str, str]:
    """Return each transcript with capitals and punctuation.

    `heard` maps each transcript to the model's text for its audio. A transcript keeps whichever of the two it has, and
    the model's text of one that `is_styled` is not read.

    >>> heard = {"I SAW TWO CATS": "I saw 2 bats.", "WELL I SAW": "Well, I saw", "SO I SAY": "Sew eye, say?"}
    >>> list(style_transcripts(heard, Normalizer(digits="spell")).values())
    ['I saw two cats.', 'Well, I saw', 'So I, say?']
    """
    lower = dataclasses.replace(rules, case="lower").recase
    capital = dataclasses.replace(rules, case="upper").recase
    usual: defaultdict[str, Counter[str]] = defaultdict(Counter)
    alignments = {}
    for text, theirs in heard.items():
        words = spoken_words(text, rules)
        forms = _align(words, text if _has_case(text) else theirs, rules)
        marks = _align(words, text if _PUNCTUATION.search(text) else theirs, rules)
        for word, each, starts in zip(words, forms, _starts_sentence(forms)):
            if each.agrees and not starts:
                usual[word][each.form] += 1
        alignments[text] = words, forms, marks

    def choose_form(word: str, written: _Written, started: bool, starts: bool) -> str:
        """`started` says whether the written form began a sentence, and `starts` whether the word does."""
        if written.agrees and (starts or not started):
            form = written.form
        elif word in usual:
            form = usual[word].most_common(1)[0][0]
        else:
            form = lower(word)
            starts |= written.form[:1] == capital(word[:1]) and not started  # a misheard name is still a name
        return capital(form[:1]) + form[1:] if starts else form

    styled = {}
    keeping_numbers = dataclasses.replace(rules, digits="keep")
    for text, (words, forms, marks) in alignments.items():
        if is_styled(text, rules):
            plain = MARK.sub(" ", keeping_numbers.substitute(text)).replace("’", "'")
            styled[text] = " ".join(_SPACE_BEFORE_MARK.sub("", plain).split())
            continue
        places = zip(words, forms, _starts_sentence(forms), _starts_sentence(marks))
        chosen = itertools.starmap(choose_form, places)
        joined = "".join(f"{form}{each.after} " for form, each in zip(chosen, marks))
        styled[text] = joined.replace("- ", "-").strip()
    return styled
