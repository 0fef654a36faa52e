"""Aligning a written text of any length, which may lack some of the speech or have words that were not spoken.

The text is first split into spoken words and the markup and punctuation between them, so that the result can be
written as the text was. A long recording is then cut at anchors, and each piece is aligned by itself.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from asrkit.core.errors import AsrkitError, some
from asrkit.decoding.alignment.forced import Alignment, TokenizedWord, align_with_gaps, nonspeech_tokens
from asrkit.decoding.timed.words import Token, Word, shift_time, shift_word
from asrkit.lang import symbols
from asrkit.lang.graphs.transcript_graphs import Spellings, fewest_frames
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.text.scripts import is_unspaced

_MARK = re.compile(r"<[^<>\s](?:[^<>\n]*[^<>\s])?>|\[[^\[\]\n]+\]|\{[^{}\n]+\}|【[^【】\n]+】|［[^［］\n]+］")
"""Markup such as [door slams] or <i>. Text in round brackets is often spoken, so it is not markup."""
_PIECE = re.compile(rf"{_MARK.pattern}|\s+|(?:(?!{_MARK.pattern})\S)+")
_JOINING_SIGN = re.compile(r"(?<=[^\W\d_])[._](?=[^\W\d_])")
"""If a model cannot spell this sign, it separates words as a hyphen does: W.O.O.D. is read as four letters."""
_OPENING = ("Ps", "Pi")
"""Unicode's categories of opening brackets and quotes."""

_PIECE_SECONDS = 30.0
"""A long recording is cut at anchors that are at least this far apart."""
_ANCHOR_TOKENS = 6
"""An anchor is a word boundary where the text's tokens equal the greedy hypothesis for this many on each side."""

_SHORTEST_GAP = 1.0
"""A gap, which is speech that the text lacks, is reported if it lasts this many seconds."""
_POOR_FIT = 0.06
_FIT_WINDOW = 9
"""The text fits poorly where the median confidence of this many consecutive words is below `_POOR_FIT`."""

_log = logging.getLogger(__name__)


@dataclass
class WrittenWord:
    """A word as it is written, with the unspoken text on either side."""

    text: str
    parts: list[TokenizedWord]
    """The normalised words that it is read as: two for "twenty-four"."""
    before: str = ""
    after: str = ""


def spell_text(text: str, tokenizer: Tokenizer, place: str) -> list[WrittenWord]:
    """Return the `written_words` of a text, which must have some. Warn of those that cannot be spelt."""
    is_split = tokenizer.normalizer.unspaced == "split"
    if not is_split and any(map(is_unspaced, text)) and not tokenizer.lexicon:
        words = _written_characters(text, tokenizer)
    else:
        words = written_words(text, tokenizer)
    if not words:
        raise AsrkitError(f"{place}: the text has no words to align.")
    _report_unspellable(words, tokenizer, place)
    return words


def _written_characters(text: str, tokenizer: Tokenizer) -> list[WrittenWord]:
    """Return a word for each character of an unspaced script. A model without a lexicon may omit ▁ before these."""
    words = written_words(
        text, replace(tokenizer, normalizer=replace(tokenizer.normalizer, unspaced="split"))
    )
    for word in words:
        word.parts = [_make_word_start_optional(part, tokenizer) for part in word.parts]
    return words


def _make_word_start_optional(part: TokenizedWord, tokenizer: Tokenizer) -> TokenizedWord:
    spellings = list(part.spellings)
    for first, *rest in part.spellings:
        unmarked = tuple(filter(None, [first.removeprefix(symbols.WORD_START), *rest]))
        if unmarked[0] in tokenizer.ids and unmarked not in spellings:
            spellings.append(unmarked)
    return TokenizedWord(part.text, spellings)


def written_words(
    text: str, tokenizer: Tokenizer, is_spoken: Callable[[str], bool] = bool
) -> list[WrittenWord]:
    """Return the spoken words of `text`. With their `before` and `after`, they add up to the text on one line."""
    parts_of = functools.cache(lambda piece: _spell_piece(piece, tokenizer) if is_spoken(piece) else [])
    words: list[WrittenWord] = []
    between = ""
    for piece in _pieces(unicodedata.normalize("NFC", text), tokenizer):
        parts = parts_of(piece)
        if not parts:
            between += piece
            continue
        word = WrittenWord(piece, parts)
        if words:
            words[-1].after, word.before = _divide_between_words(between)
        else:
            word.before = _one_line(between).lstrip()
        words.append(word)
        between = ""
    if words:
        words[-1].after = _one_line(between).rstrip()
    return words


def _pieces(text: str, tokenizer: Tokenizer) -> Iterator[str]:
    """Split the whole text into markup, runs of white space, and the fields between them."""
    for piece in _PIECE.findall(text):
        if tokenizer.normalizer.unspaced == "split" and not _MARK.fullmatch(piece):
            yield from _split_characters(piece)
        else:
            yield piece


def _split_characters(field: str) -> list[str]:
    """Return a field cut around each character of an unspaced script. Punctuation stays with its word.

    >>> _split_characters("我用PC，「好」。")
    ['我', '用', 'PC，', '「好」。']
    """
    pieces = [""]
    last_letter = ""
    for character in field:
        category = unicodedata.category(character)
        is_letter = category[0] in "LN"
        begins_word = is_letter or category in _OPENING
        is_wide = is_unspaced(character) if is_letter else unicodedata.east_asian_width(character) in "WF"
        if last_letter and begins_word and (is_unspaced(last_letter) or is_wide):
            pieces.append("")
            last_letter = ""
        pieces[-1] += character
        if is_letter:
            last_letter = character
    return pieces


def _spell_piece(piece: str, tokenizer: Tokenizer) -> list[TokenizedWord]:
    """Return the normalised words of a piece of text with their spellings; none if the piece is not spoken."""
    if _MARK.fullmatch(piece):
        if piece.upper() == symbols.UNKNOWN:
            return [TokenizedWord(symbols.UNKNOWN, [])]
        # Markup such as [noise] is aligned only if the model was trained with it as a word.
        mark = tokenizer.normalizer.recase(piece)
        is_trained = tokenizer.normalizer.marks == "keep" and mark in tokenizer.lexicon and " " not in mark
        return [TokenizedWord(mark, tokenizer(mark))] if is_trained else []
    words: list[str] = []
    for word in tokenizer.normalizer(piece):
        words += [word] if tokenizer(word) else _JOINING_SIGN.split(word)
    parts = [TokenizedWord(word, tokenizer.tokenize_leniently(word)) for word in words]
    return [part for part in parts if part.spellings or any(map(str.isalnum, part.text))]


def _one_line(text: str) -> str:
    return re.sub(r"\s+", " ", text)


def _divide_between_words(between: str) -> tuple[str, str]:
    """Divide the unspoken text between two words into the first word's `after` and the second's `before`.

    The second gets the start of its line, anything attached to it, and an opening quote or bracket.

    >>> _divide_between_words(" [laughs]\\n- "), _divide_between_words(" — <i>"), _divide_between_words(" « ")
    ((' [laughs] ', '- '), (' — ', '<i>'), (' ', '« '))
    """
    split = len(between)
    if "\n" in between:
        split = between.rindex("\n") + 1
    elif " " in between:
        split = between.rindex(" ") + 1
    for index, character in enumerate(between[:split]):
        if (
            character not in "[{【［"
            and unicodedata.category(character) in _OPENING
            and not _MARK.search(between)
        ):
            split = index
            break
    return _one_line(between[:split]), _one_line(between[split:]).lstrip()


def _report_unspellable(words: list[WrittenWord], tokenizer: Tokenizer, place: str) -> None:
    unspelt = [word.text for word in words if not all(part.spellings for part in word.parts)]
    if not unspelt:
        return
    named = some(dict.fromkeys(unspelt))
    parts = [part for word in words for part in word.parts]
    has_letters = any(letter.isalpha() for text in unspelt for letter in text)
    if has_letters and not any(part.spellings for part in parts):
        how = "can be spelt in the model's letters" if tokenizer.by_pieces else "is in the model's lexicon"
        raise AsrkitError(f"{place}: no word of the text {how}: {named}. Check its language.")
    _log.warning(f"{place}: the model cannot spell {named}; aligned as unknown speech")


class _Anchor(NamedTuple):
    """The words before `word` are spoken before `frame`, and the rest from there on."""

    word: int
    frame: int


def align_text(
    x: np.ndarray, words: Sequence[WrittenWord], tokenizer: Tokenizer, frame_seconds: float, place: str
) -> Alignment:
    """Return the written words with their times in `x`, [frames, tokens], and warn where they fit poorly."""
    parts = [part for word in words for part in word.parts]
    # Consecutive words without spellings cannot be told apart, so they are aligned as one wildcard.
    runs: list[list[TokenizedWord]] = []
    for part in parts:
        if runs and not part.spellings and not runs[-1][0].spellings:
            runs[-1].append(part)
        else:
            runs.append([part])
    units = [run[0] for run in runs]

    alignment = None
    needed_frames = _fewest_frames(units, tokenizer)
    if needed_frames <= len(x):
        alignment = _align_in_pieces(x, units, tokenizer, frame_seconds)
    if alignment is None:
        raise AsrkitError(
            f"{place}: {len(words):,} words need at least {needed_frames * frame_seconds:.2f} s, and the audio has "
            f"{len(x) * frame_seconds:.2f} s. Check that the text belongs to it."
        )

    timed_parts = (part for run, timed in zip(runs, alignment.words) for part in _divide_run(timed, run))
    timed = [_join_parts(word, list(itertools.islice(timed_parts, len(word.parts)))) for word in words]
    gaps = [(start, end) for start, end in alignment.gaps if end - start >= _SHORTEST_GAP]
    if gaps:
        spans = some(f"{start:.1f} to {end:.1f} s" for start, end in gaps)
        _log.warning(f"{place}: the text has no words for the speech from {spans}")
    spelt = [each for each, word in zip(timed, words) if all(part.spellings for part in word.parts)]
    _report_poor_fit(spelt, place)
    return Alignment(timed, gaps)


def _fewest_frames(words: Sequence[TokenizedWord], tokenizer: Tokenizer) -> int:
    wildcard = [[len(tokenizer.tokens)]]
    spellings = Spellings.build([tokenizer.encode(word.spellings) or wildcard for word in words], 0)
    return int(fewest_frames(spellings.graphs([np.arange(len(words))]))[0])


def _align_in_pieces(
    x: np.ndarray, words: Sequence[TokenizedWord], tokenizer: Tokenizer, frame_seconds: float
) -> Alignment | None:
    """Align each piece between two anchors, and join the results.

    A single search of a long recording would need pruning, and would not recover where the text lacks some minutes.
    """
    anchors = [_Anchor(0, 0), *_find_anchors(x, words, tokenizer, frame_seconds), _Anchor(len(words), len(x))]
    pieces: list[Alignment] = []
    while len(pieces) + 1 < len(anchors):
        first, last = anchors[len(pieces) : len(pieces) + 2]
        part_words = words[first.word : last.word]
        piece = None
        if _fewest_frames(part_words, tokenizer) <= last.frame - first.frame:
            piece = align_with_gaps(x[first.frame : last.frame], part_words, tokenizer, frame_seconds)
        if piece is not None:
            pieces.append(_shift_alignment(piece, first.frame * frame_seconds))
        elif len(anchors) == 2:
            return None
        # A piece with too few frames for its text is merged with a neighbour.
        elif last != anchors[-1]:
            anchors.remove(last)
        else:
            anchors.remove(first)
            pieces.pop()
    timed = [word for piece in pieces for word in piece.words]
    return Alignment(timed, [gap for piece in pieces for gap in piece.gaps])


def _shift_alignment(piece: Alignment, offset: float) -> Alignment:
    words = [shift_word(word, offset, math.inf) for word in piece.words]
    gaps = [
        (shift_time(start, offset, math.inf), shift_time(end, offset, math.inf)) for start, end in piece.gaps
    ]
    return Alignment(words, gaps)


def _find_anchors(
    x: np.ndarray, words: Sequence[TokenizedWord], tokenizer: Tokenizer, frame_seconds: float
) -> list[_Anchor]:
    """Return the anchors, found by a Levenshtein alignment of the text's tokens with the greedy hypothesis."""
    spacing = round(_PIECE_SECONDS / frame_seconds)
    if len(x) < 2 * spacing:
        return []
    quiet = nonspeech_tokens(tokenizer)
    best = x.argmax(1)
    hyp_frames = np.flatnonzero((np.diff(best, prepend=0) != 0) & ~np.isin(best, quiet))
    hyp = best[hyp_frames].tolist()

    ref: list[int] = []
    word_at = {}
    for index, word in enumerate(words):
        word_at[len(ref)] = index
        spellings = tokenizer.encode(word.spellings) or [[len(tokenizer.tokens)]]
        ref += [token for token in spellings[0] if token not in quiet]

    anchors: list[_Anchor] = []
    last_frame = 0
    for match in Levenshtein.editops(ref, hyp).as_matching_blocks():
        for step in range(_ANCHOR_TOKENS, match.size - _ANCHOR_TOKENS + 1):
            previous, following = hyp_frames[match.b + step - 1 : match.b + step + 1].tolist()
            if match.a + step in word_at and last_frame + spacing <= following <= len(x) - spacing:
                # A word's ▁, if the model has that token, must be in the same piece as the word.
                marks = np.flatnonzero(np.isin(best[previous:following], quiet[1:]))
                last_frame = previous + int(marks[0]) if len(marks) else following
                anchors.append(_Anchor(word_at[match.a + step], last_frame))
    return anchors


def _divide_run(timed: Word, run: Sequence[TokenizedWord]) -> list[Word]:
    """Return a timed word for each word of a run. They share the run's time in proportion to their lengths."""
    if len(run) == 1:
        return [timed]
    lengths = np.cumsum([0, *(len(word.text) for word in run)])
    times = (timed.start + (timed.end - timed.start) * lengths / lengths[-1]).tolist()
    return [
        Word(word.text, start, end, 0.0, (Token(symbols.SPOKEN_NOISE, start, end),))
        for word, start, end in zip(run, times, times[1:])
    ]


def _join_parts(word: WrittenWord, parts: Sequence[Word]) -> Word:
    """Return a written word with the times of its parts."""
    tokens = tuple(token for part in parts for token in part.tokens)
    confidence = min(part.confidence for part in parts)
    return Word(word.text, parts[0].start, parts[-1].end, confidence, tokens, word.before, word.after)


def _report_poor_fit(words: Sequence[Word], place: str) -> None:
    confidences = np.array([word.confidence for word in words])
    if not len(words):
        return
    if np.median(confidences) < _POOR_FIT:
        _log.warning(
            f"{place}: the text fits the audio poorly, so the times may be wrong. Check that it belongs to it."
        )
        return
    is_poor = np.zeros(len(words), bool)
    for first in range(len(words) - _FIT_WINDOW + 1):
        window = slice(first, first + _FIT_WINDOW)
        is_poor[window] |= np.median(confidences[window]) < _POOR_FIT
    places = []
    for poor, indices in itertools.groupby(range(len(words)), is_poor.__getitem__):
        if poor:
            worst = [words[index] for index in indices if confidences[index] < _POOR_FIT]
            places.append(
                f'{worst[0].start:.1f} to {worst[-1].end:.1f} s ("{worst[0].text} … {worst[-1].text}")'
            )
    if places:
        _log.warning(
            f"{place}: the text fits the audio poorly from {some(places)}, so those times may be wrong"
        )
