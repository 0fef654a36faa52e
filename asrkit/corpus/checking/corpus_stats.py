"""What shows only across a whole corpus: odd ones out, overlaps, gaps in the lexicon, and leaks into the test set."""

from __future__ import annotations

import functools
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from asrkit.core.errors import some
from asrkit.core.progress import progress
from asrkit.core.textfile import read_lines
from asrkit.corpus.checking.inventory import Checked, Inventory
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START, UNKNOWN

_PROSE = set(".,;:!?'\"-–—…()[]<>‘’‚“”„«»‹›¿¡।॥。，、！？：；「」『』（）《》·،؛؟\u200c\u200d ")
_ODDLY_FAST = 4
_ODDLY_SLOW = 16
"""Times the median pace. Pauses slow an utterance down, so slowness counts only in a long one."""
_LONG_SECONDS = 5
_LEAST_OVERLAP = 0.25
"""Seconds. Segments that were padded overlap by less."""
_FEWEST_WORDS = 4
"""Shorter sentences turn up in any text by chance."""


def quantile(inventory: Inventory, column: str, share: float) -> float:
    """Return the value that a share of the utterances lie below."""
    query = f"SELECT {column} FROM utterances ORDER BY {column} LIMIT 1 OFFSET ?"
    return inventory.value(query, int(share * (inventory.count() - 1)))


def commonest(inventory: Inventory, column: str) -> int:
    """Return the value that the most speech has."""
    return inventory.value(f"SELECT {column} FROM utterances GROUP BY 1 ORDER BY TOTAL(duration) DESC")


def _note_unusual_recordings(inventory: Inventory, kind: str, column: str, unit: str, remedy: str) -> None:
    usual = commonest(inventory, column)
    # With MIN, SQLite takes the other values from each recording's first utterance.
    query = f"SELECT place, path, {column}, MIN(rowid) FROM utterances WHERE {column} != ? GROUP BY recording"
    for place, path, value, _ in inventory.database.execute(query, (usual,)):
        inventory.problems(kind, place, f"{path} has {value} {unit}, where most have {usual}. {remedy}")


def note_formats(inventory: Inventory) -> None:
    _note_unusual_recordings(inventory, "mixed rates", "rate", "Hz", "It is resampled.")
    _note_unusual_recordings(inventory, "mixed channels", "channels", "channel(s)", "One channel is used.")


@functools.cache
def _is_stray(letter: str) -> bool:
    return letter not in _PROSE and unicodedata.category(letter)[0] in "PSC"


def _has_odd_pace(utterance: Checked, usual: float) -> bool:
    if not (utterance.words and usual):
        return False
    is_slow = utterance.pace < usual / _ODDLY_SLOW and utterance.duration > _LONG_SECONDS
    return is_slow or utterance.pace > _ODDLY_FAST * usual


def _has_digit(word: str) -> bool:
    return not word.isalpha() and any(map(str.isdigit, word))


def note_texts(inventory: Inventory) -> None:
    report = inventory.problems
    usual_pace = quantile(inventory, "pace", 0.5)
    for utterance in inventory.utterances():
        if _has_odd_pace(utterance, usual_pace):
            pace = f"{utterance.pace:.1f} letters a second in {utterance.path}"
            report(
                "speaking rate",
                utterance.place,
                f"{pace}, where {usual_pace:.1f} are usual. Is this its text?",
            )

        numbers = list(filter(_has_digit, utterance.words.split()))
        if numbers:
            report("digits", utterance.place, f"{some(numbers)}. Write numbers as they are said.")

        letters = set(inventory.normalizer.substituted(utterance.text))
        stray = sorted(filter(_is_stray, letters))
        if stray and inventory.normalizer.punctuation == "strip":
            cause = f"{' '.join(stray)} will be dropped. If it is spoken, add a substitution to the rules."
            report("stray symbols", utterance.place, cause)


def _extent(utterance: Checked) -> str:
    return f"{utterance.id} ({utterance.start:g} to {_end(utterance):g} s)"


def _end(utterance: Checked) -> float:
    return utterance.start + utterance.duration


def note_overlaps(inventory: Inventory) -> None:
    """Note each utterance that begins within another on its channel: the audio holds words that its text lacks."""
    rows = inventory.database.execute("SELECT * FROM utterances ORDER BY recording, channel, start, rowid")
    latest = None  # of this channel's utterances so far, the one that ends last
    for utterance in map(Checked._make, rows):
        if latest is None or (latest.recording, latest.channel) != (utterance.recording, utterance.channel):
            latest = utterance
            continue
        overlap = min(_end(latest), _end(utterance)) - utterance.start
        if overlap > _LEAST_OVERLAP:
            cause = f"{_extent(utterance)} overlaps {_extent(latest)} of {latest.place} on the same channel."
            inventory.problems("overlap", utterance.place, cause)
        latest = max(latest, utterance, key=_end)


def note_leaks(inventory: Inventory) -> None:
    for kind, column in (("shared speaker", "speaker"), ("shared sentence", "words")):
        query = f"""
            SELECT shared, place, training_place, MIN(utterances.rowid) FROM utterances JOIN (
                SELECT {column} AS shared, place AS training_place, MIN(rowid) FROM utterances
                WHERE split = 'train' AND {column} != '' GROUP BY 1
            ) ON shared = {column} WHERE split = 'test' GROUP BY 1"""
        for shared, place, training_place, _ in inventory.database.execute(query):
            inventory.problems(
                kind, place, f'"{shared}" is in the test set, and in training at {training_place}.'
            )


def note_lexicon(inventory: Inventory, path: Path, lexicon: Collection[str]) -> None:
    counts: Counter[str] = Counter()
    first_places: dict[str, str] = {}
    for utterance in inventory.utterances():
        for word in utterance.words.split():
            if word not in lexicon and word != UNKNOWN:
                counts[word] += 1
                first_places.setdefault(word, utterance.place)
    for word, count in counts.most_common():
        inventory.problems(
            "not in the lexicon", first_places[word], f"{word} ({count:,} in all) is not in {path}."
        )


def _lm_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines of an LM's text; or for an ARPA file, each word of its vocabulary as a line."""
    from asrkit.lang.lm.arpa import is_arpa, read_arpa_words

    if not is_arpa(path):
        return read_lines(path)
    return enumerate(word for word in read_arpa_words(path) if word not in (SENTENCE_START, SENTENCE_END))


def note_lm(inventory: Inventory, path: Path, lexicon: Collection[str] | None) -> None:
    """Note the test sentences that an LM's text holds, and an LM whose words the lexicon mostly lacks."""
    test_places = {utterance.words: utterance.place for utterance in inventory.utterances("split = 'test'")}
    known_words = 0
    all_words = 0
    for number, line in progress(_lm_lines(path), path.name, unit="lines"):
        words = inventory.normalizer(line)
        all_words += len(words)
        if lexicon is not None:
            known_words += sum(word in lexicon for word in words)
        place = test_places.pop(" ".join(words), None) if len(words) >= _FEWEST_WORDS else None
        if place:
            inventory.problems("test sentence in the LM text", place, f"it is also at {path}:{number}.")

    if lexicon is not None and 2 * known_words < all_words:
        share = f"only {known_words:,} of its {all_words:,} words are in the lexicon"
        inventory.problems("LM and lexicon", str(path), f"{share}. Are both in one language and spelling?")
