"""Giving transcripts the capitals and punctuation that a pretrained model writes, so that fine-tuning keeps them.

The words are always the transcript's, and the model's text is aligned with them. Where the two agree, a word takes the
model's case. Elsewhere it takes the case that it usually has in the corpus.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import regex
from rapidfuzz.distance import Levenshtein

from asrkit.lang.text.normalization import MARK, Normalizer

_WORD = regex.compile(
    r"""
    ([¿¡]*)
    (\p{Sc}? \w+ (?: (?:'|(?<=\d)[.,:](?=\d)) \w+ )* (?: (?<=\d) \ ? [%°\p{Sc}] (?!\d) )?)
    ((?: (?!\p{Sc}\w) [^\w¿¡] )*)
    """,
    regex.VERBOSE,
)
"""Opening marks, a word or an amount such as 3,5 €, and what follows it."""
_PUNCTUATION = regex.compile(r"(?![.,:]\w)\p{Terminal_Punctuation}")
_SPACE_BEFORE_MARK = regex.compile(r" +(?=[.,])")
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}")
_APOSTROPHES = str.maketrans("’ʼ", "''")


class _Word(NamedTuple):
    before: str = ""
    form: str = ""
    after: str = ""
    """The punctuation that follows."""
    joiner: str = ""
    """What ties it to the next word in place of a space, such as a hyphen."""
    starts_sentence: bool = False
    agrees: bool = False
    """For a word of the model's: whether the transcript has the same in its place."""


def _has_case(text: str) -> bool:
    text = MARK.sub("", text)
    return text.lower() != text != text.upper() or text.lower() == text.upper()


def has_case_and_punctuation(text: str) -> bool:
    """A script without cases needs only the punctuation."""
    return _has_case(text) and bool(_PUNCTUATION.search(text))


def is_styled(text: str, rules: Normalizer) -> bool:
    """Return whether a transcript is learnt as it stands. It is, too, if the rules let case or punctuation count."""
    return "keep" in (rules.case, rules.punctuation) or has_case_and_punctuation(text)


def _tidy(text: str, rules: Normalizer) -> str:
    """Return the text after the rules' substitutions, and without marks such as [noise], which no model can write."""
    text = MARK.sub(" ", rules.substitute(text)).translate(_APOSTROPHES)
    return " ".join(_SPACE_BEFORE_MARK.sub("", text).split())


def _split(text: str) -> list[_Word]:
    words: list[_Word] = []
    for match in _WORD.finditer(text):
        before, form, gap = match.groups()
        is_joined = " " not in gap and match.end() < len(text)
        after = "" if is_joined else "".join(_PUNCTUATION.findall(gap))
        starts = not words or bool(_SENTENCE_END.search(words[-1].after))
        words.append(_Word(before, form, after, gap if is_joined else "", starts))
    return words


def _align(own: Sequence[_Word], heard: Sequence[_Word]) -> list[_Word]:
    """Return the model's word in the place of each of the transcript's. The marks of its other words are kept."""
    aligned = [_Word()] * len(own)
    if not (own and heard):
        return aligned
    # However the words at either end differ, the first mark and the last belong there.
    opening, closing = heard[0].before, heard[-1].after
    heard = list(heard)
    heard[0] = heard[0]._replace(before="")
    heard[-1] = heard[-1]._replace(after="")
    for step in Levenshtein.opcodes(*([word.form.casefold() for word in side] for side in (own, heard))):
        agrees = step.tag == "equal"
        for place, word in zip(range(step.src_start, step.src_end), heard[step.dest_start : step.dest_end]):
            keeps_hyphen = agrees and word.joiner == "-" and place + 1 < step.src_end
            aligned[place] = word._replace(joiner="-" * keeps_hyphen, agrees=agrees)
        if step.tag == "insert" and step.src_start:
            earlier = aligned[step.src_start - 1]
            aligned[step.src_start - 1] = earlier._replace(
                after=earlier.after or heard[step.dest_end - 1].after
            )
    aligned[0] = aligned[0]._replace(before=opening or aligned[0].before)
    aligned[-1] = aligned[-1]._replace(after=closing)
    return aligned


def style_transcripts(heard: Mapping[str, str], rules: Normalizer) -> dict[str, str]:
    """Return each transcript with capitals and punctuation.

    `heard` maps each transcript to the model's text for its audio. A transcript keeps whichever of the two it has, and
    the model's text of one that `is_styled` is not read.

    >>> heard = {"I SAW TWO CATS": "I saw 2 bats.", "WELL I SAW": "Well, I saw", "SO I SAY": "Sew eye, say?"}
    >>> list(style_transcripts(heard, Normalizer(digits="spell")).values())
    ['I saw two cats.', 'Well, I saw', 'So I, say?']
    """
    lower, upper = (dataclasses.replace(rules, case=case).recase for case in ("lower", "upper"))
    keeping_digits = dataclasses.replace(rules, digits="keep")
    styled = {text: _tidy(text, keeping_digits) for text in heard}
    usual: defaultdict[str, Counter[str]] = defaultdict(Counter)
    alignments = {}
    for text, tidy in styled.items():
        own = cased = _split(tidy)
        if not is_styled(text, rules):
            has_digits = any(map(str.isdigit, tidy))  # if not, the model's numbers are compared in words
            aligned = _align(own, _split(_tidy(heard[text], keeping_digits if has_digits else rules)))
            alignments[text] = own, aligned
            cased = own if _has_case(tidy) else [word for word in aligned if word.agrees]
        for word in cased:
            if not word.starts_sentence:
                usual[word.form.casefold()][word.form] += 1

    def choose_form(word: str, theirs: _Word, starts_sentence: bool) -> str:
        if theirs.agrees and (starts_sentence or not theirs.starts_sentence):
            return theirs.form
        if word.casefold() in usual:
            return usual[word.casefold()].most_common(1)[0][0]
        is_misheard_name = theirs.form[:1] == upper(word[0]) and not theirs.starts_sentence
        return (upper if is_misheard_name else lower)(word[0]) + lower(word[1:])

    for text, (own, aligned) in alignments.items():
        has_case, has_punctuation = _has_case(styled[text]), _PUNCTUATION.search(styled[text])
        parts = []
        starts_sentence = True
        for word, theirs in zip(own, aligned):
            form = word.form if has_case else choose_form(word.form, theirs, starts_sentence)
            marks = word if has_punctuation else theirs
            gap = word.joiner or marks.joiner or f"{marks.after} "
            parts += [marks.before, upper(form[0]) if starts_sentence else form[0], form[1:], gap]
            starts_sentence = gap[-1] == " " and bool(_SENTENCE_END.search(gap))
        styled[text] = "".join(parts).strip()
    return styled
