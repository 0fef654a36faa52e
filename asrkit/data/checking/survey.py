"""What shows only across a whole corpus: odd ones out, gaps in the lexicon, and leaks into the test set."""

from __future__ import annotations

import functools
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from asrkit.core.errors import some
from asrkit.core.progress import progress
from asrkit.core.textfile import read_lines
from asrkit.data.checking.inventory import Inventory
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START, UNKNOWN

_PROSE = set(".,;:!?'\"-–—…()[]<>‘’‚“”„«»‹›¿¡।॥。，、！？：；「」『』（）《》·،؛؟\u200c\u200d ")
_ODD_PACE = 4
"""Times faster or slower than the median."""
_FEWEST_WORDS = 4
"""Shorter sentences turn up in any text by chance."""


def quantile(inventory: Inventory, column: str, share: float) -> float:
    query = f"SELECT {column} FROM utterances ORDER BY {column} LIMIT 1 OFFSET ?"
    return inventory.value(query, int(share * (inventory.count() - 1)))


def commonest(inventory: Inventory, column: str) -> int:
    return inventory.value(f"SELECT {column} FROM utterances GROUP BY 1 ORDER BY TOTAL(duration) DESC")


def note_formats(inventory: Inventory) -> None:
    for kind, column, unit, remedy in (
        ("mixed rates", "rate", "Hz", "It is resampled."),
        ("mixed channels", "channels", "channel(s)", "One channel is used."),
    ):
        usual = commonest(inventory, column)
        query = (
            f"SELECT place, path, {column}, MIN(rowid) FROM utterances WHERE {column} != ? GROUP BY recording"
        )
        for place, path, value, _ in inventory.database.execute(query, (usual,)):
            inventory.problems(kind, place, f"{path} has {value} {unit}, where most have {usual}. {remedy}")


@functools.cache
def _is_stray(letter: str) -> bool:
    return letter not in _PROSE and unicodedata.category(letter)[0] in "PSC"


def note_texts(inventory: Inventory) -> None:
    usual, normalizer = quantile(inventory, "pace", 0.5), inventory.normalizer
    for each in inventory.utterances():
        if each.pace > _ODD_PACE * usual or (each.pace < usual / _ODD_PACE**2 and each.duration > 5):
            cause = f"{each.pace:.1f} letters a second in {each.path}, where {usual:.1f} are usual. Is this its text?"
            inventory.problems("speaking rate", each.place, cause)
        if numbers := [
            word for word in each.words.split() if not word.isalpha() and any(map(str.isdigit, word))
        ]:
            inventory.problems("digits", each.place, f"{some(numbers)}. Write numbers as they are said.")
        if stray := sorted(filter(_is_stray, set(normalizer.substituted(each.text)))):
            fate = "dropped" if normalizer.punctuation == "strip" else "kept"
            cause = f"{' '.join(stray)} will be {fate}. If it is spoken, add a substitution to the rules."
            inventory.problems("stray symbols", each.place, cause)


def note_leaks(inventory: Inventory) -> None:
    for kind, column in (("shared speaker", "speaker"), ("shared sentence", "words")):
        query = f"""
            SELECT shared, place, there, MIN(utterances.rowid) FROM utterances JOIN (
                SELECT {column} AS shared, place AS there, MIN(rowid) FROM utterances
                WHERE split = 'train' AND {column} != '' GROUP BY 1
            ) ON shared = {column} WHERE split = 'test' GROUP BY 1"""
        for shared, place, there, _ in inventory.database.execute(query):
            inventory.problems(kind, place, f'"{shared}" is in the test set, and in training at {there}.')


def note_lexicon(inventory: Inventory, path: Path, lexicon: Collection[str]) -> None:
    counts: Counter[str] = Counter()
    places: dict[str, str] = {}
    for each in inventory.utterances():
        for word in (word for word in each.words.split() if word not in lexicon and word != UNKNOWN):
            counts[word] += 1
            places.setdefault(word, each.place)
    for word, count in counts.most_common():
        inventory.problems("not in the lexicon", places[word], f"{word} ({count:,} in all) is not in {path}.")


def note_lm(inventory: Inventory, path: Path, lexicon: Collection[str] | None) -> None:
    """`path` is an ARPA file or text. Of a text, running words count; of an ARPA file, the vocabulary."""
    from asrkit.lang.lm.arpa import is_arpa, read_arpa_words

    arpa, normalizer, known, total = is_arpa(path), inventory.normalizer, 0, 0
    tested = {each.words: each.place for each in inventory.utterances("split = 'test'")} if not arpa else {}
    marks = (SENTENCE_START, SENTENCE_END)
    lines = enumerate(w for w in read_arpa_words(path) if w not in marks) if arpa else read_lines(path)
    for number, line in progress(lines, path.name, unit="lines"):
        words = normalizer(line)
        known, total = known + sum(word in (lexicon or ()) for word in words), total + len(words)
        if len(words) >= _FEWEST_WORDS and (place := tested.pop(" ".join(words), None)):
            inventory.problems("test sentence in the LM text", place, f"it is also at {path}:{number}.")
    if lexicon is not None and 2 * known < total:
        cause = f"only {known:,} of its {total:,} words are in the lexicon. Are both in one language and spelling?"
        inventory.problems("LM and lexicon", str(path), cause)
