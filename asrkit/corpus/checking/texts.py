"""Checking that a corpus's texts are speech, and removing what is not: labels, missing values, marks in brackets."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from asrkit.core.errors import AsrkitError, some
from asrkit.corpus.importers.clips import Clip, Report
from asrkit.corpus.importers.context import AmbiguousError, ImportSummary, SourceSummary
from asrkit.corpus.importers.files import stem_of
from asrkit.corpus.importers.subtitles import (
    find_labels,
    is_like_a_name,
    qualify_speaker,
    regular_labels,
    remove_labels,
)
from asrkit.data.audio.files import AUDIO_ENDINGS
from asrkit.lang.text.nist import first_reading, parse_alternatives
from asrkit.lang.text.normalization import MARK, Normalizer
from asrkit.lang.text.numbers import WRITTEN_NUMBER
from asrkit.lang.text.scripts import is_unspaced

_FILE_ENDINGS = (
    *AUDIO_ENDINGS,
    ".txt",
    ".lab",
    ".json",
    ".csv",
    ".tsv",
    ".srt",
    ".vtt",
    ".textgrid",
    ".xml",
    ".npy",
)
_NUMBER = re.compile(r"[-+]?[\d.,:]*\d(e[-+]?\d+)?", re.I)
_MISSING = re.compile(
    r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|NULL!|NUM!|SPILL!|NV|ERROR!)|N/A|n/a|NaN|nan|NaT|<NA>|\\N|undefined"
)
_PERHAPS_MISSING = ("NA", "NULL", "null", "None")
"""These mark a missing value, but are also words."""
_LONGEST_WORD = 2.5
"""Seconds that a recording of one word usually stays under."""
_BRACKETED = re.compile(
    r"\(+(?P<round>[^()]+)\)+|（(?P<wide>[^（）]+)）|(?<![\w*])\*(?P<starred>\w[^*]*)\*(?!\*)"
    r"|[{｛【〔［＜〈⟨⟦]+(?P<other>[^{}｛｝【】〔〕［］＜＞〈〉⟨⟩⟦⟧/]+)[}｝】〕］＞〉⟩⟧]+"
)
"""The first three kinds of bracket also occur in prose. [ ] and < > are left to the text rules."""
_ALTERNATIVES = re.compile(r"\{ [^{}]* / [^{}]* \}")
"""In the notation of sclite."""
_SPECIAL_WORDS = ("<s>", "</s>", "<unk>")
_MOST_MARK_WORDS = 5
_RECURRING_SHARE = 0.002
"""Words in brackets that recur in this share of the texts are a convention of the transcribers."""
_MOST_COUNTED = 5000
"""A counter keeps at most this many distinct values, so that memory does not grow with the corpus."""
_NEARLY_ALL = 0.9


def _count(counter: Counter[str], value: str) -> None:
    if value in counter or len(counter) < _MOST_COUNTED:
        counter[value] += 1


def _inside(match: re.Match[str]) -> str:
    return " ".join(match[match.lastindex or 0].split())


def _is_own_name(word: str, clip: Clip) -> bool:
    """Return whether a word is the clip's id or its file's name, and is not an ordinary word."""
    name = os.path.basename(clip.audio.member or clip.audio.path)
    return not word.isalpha() and word.rstrip(":") in (clip.id, name, stem_of(name))


def _is_file_name(text: str, clip: Clip) -> bool:
    is_path = " " not in text or "/" in text or "\\" in text
    return (is_path and text.lower().endswith(_FILE_ENDINGS)) or (
        " " not in text and ("://" in text or (_is_own_name(text, clip) and not text.isdecimal()))
    )


@dataclass
class _TextCounts:
    """Statistics of the texts of one `SourceSummary`."""

    total: int = 0
    first_place: str = ""
    file_names: int = 0
    numbers: int = 0
    single_words: int = 0
    sentences: int = 0
    """Texts that are too long for a name or a class."""
    begin_with_own_name: int = 0
    begin_with_number: int = 0
    values: Counter[str] = field(default_factory=Counter)
    first_words: Counter[str] = field(default_factory=Counter)
    labels: Counter[str] = field(default_factory=Counter)

    def add(self, clip: Clip) -> None:
        text = clip.text.strip()
        words = text.split()
        if not words or _MISSING.fullmatch(text):
            return
        self.total += 1
        self.first_place = self.first_place or clip.place
        self.file_names += _is_file_name(text, clip)
        self.numbers += _NUMBER.fullmatch(text) is not None
        is_unspaced_sentence = len(text) > 4 and is_unspaced(text[0])
        self.single_words += len(words) == 1 and not is_unspaced_sentence
        self.sentences += len(words) > 3 or is_unspaced_sentence
        _count(self.values, text)
        if len(words) > 1:
            self.begin_with_own_name += _is_own_name(words[0], clip)
            self.begin_with_number += any(map(str.isdigit, words[0])) and words[0][0] not in "[<"
            _count(self.first_words, words[0])
        for label in find_labels(text):
            _count(self.labels, label)

    def nearly_all(self, count: int) -> bool:
        return count > 0 and count >= _NEARLY_ALL * self.total

    def examples(self) -> str:
        return some((f'"{text[:40]}"' for text, _ in self.values.most_common(3)), limit=3)


class TextChecker:
    """Use it in three steps: `collect` all clips, `check_sources`, and then `clean` each clip."""

    def __init__(self, summary: ImportSummary, report: Report) -> None:
        self._summary = summary
        self._report = report
        self._counts: dict[int, _TextCounts] = defaultdict(_TextCounts)
        self._bracketed: Counter[str] = Counter()
        self._whole_texts: Counter[str] = Counter()
        """Bracketed words that make up a whole text."""
        self._speaker_labels: dict[int, set[str]] = {}
        self._num_texts = 0
        self._sample: list[str] = []
        self._rules = Normalizer()
        """The text rules that `asrkit new` would choose for the sample."""
        self._named_marks: Counter[str] = Counter()

    def collect(self, clips: Iterable[Clip]) -> Iterator[Clip]:
        for clip in clips:
            self._counts[clip.source].add(clip)
            self._num_texts += 1
            if len(self._sample) < _MOST_COUNTED:
                self._sample.append(clip.text)
            for match in _BRACKETED.finditer(clip.text):
                _count(self._bracketed, _inside(match).casefold())
                if not any(map(str.isalnum, _BRACKETED.sub("", clip.text))):
                    _count(self._whole_texts, _inside(match).casefold())
            yield clip

    def check_sources(self) -> None:
        """Raise if a source's texts are not speech, or if that is in doubt and a flag can settle it."""
        for number, counts in self._counts.items():
            self._speaker_labels[number] = regular_labels(counts.labels, counts.total)
            self._check_whole_texts(self._summary.sources[number], counts)
            self._check_prefixes(self._summary.sources[number], counts)
        self._rules = Normalizer.suited_to(self._sample)
        if self._rules.punctuation == "keep":
            cause = (
                "words have capitals inside them, as in a transliteration. To keep capitals and signs as letters, the "
                "text rules must be case: keep, punctuation: keep and marks: keep. asrkit new sets those."
            )
            self._report("doubtful texts", next(iter(self._counts.values())).first_place, cause)

    def _report_doubt(
        self, source: SourceSummary, counts: _TextCounts, finding: str, stop: bool = True
    ) -> None:
        """Raise if nothing named the text's column or tier, and otherwise add a note."""
        cause = f"the texts {finding}, such as {counts.examples()}."
        if stop and source.text_flag:
            raise AmbiguousError(
                f"{source.files}: {cause} If they are what is said, confirm it with {source.text_flag}; "
                "if not, correct that flag."
            )
        self._report("doubtful texts", counts.first_place, f"{cause} Are they what is said?")

    def _check_whole_texts(self, source: SourceSummary, counts: _TextCounts) -> None:
        if 2 * counts.file_names > counts.total:
            raise AsrkitError(
                f"{source.files}: the texts are file names, such as {counts.examples()}. Give the words that "
                "are said; in a table, --columns text=NAME says where they are."
            )
        num_values = len(counts.values)
        is_repetitive = counts.total >= 4 and 2 * num_values <= counts.total and num_values < _MOST_COUNTED
        if counts.nearly_all(counts.numbers):
            self._report_doubt(source, counts, "are numbers")
        elif is_repetitive and not counts.sentences:
            finding = f"have only {num_values:,} different values in {counts.total:,} utterances"
            self._report_doubt(source, counts, finding)

    def _check_prefixes(self, source: SourceSummary, counts: _TextCounts) -> None:
        if (
            counts.total < 3
            or self._speaker_labels[source.index]
            or counts.nearly_all(counts.begin_with_own_name)
        ):
            return
        if counts.nearly_all(counts.begin_with_number):
            self._report_doubt(source, counts, "begin with a number or an id")
            return
        for word, count in counts.first_words.most_common(1):
            if counts.nearly_all(count) and len(counts.values) > 1 and word[0] not in "[<":
                self._report_doubt(source, counts, f'begin with "{word}"', stop=False)

    def clean(self, clip: Clip) -> Clip:
        """Return the clip without a label or its id before the text, and with its marks in [ ]."""
        counts = self._counts[clip.source]
        words = clip.text.split(maxsplit=1)
        if len(words) == 2 and counts.nearly_all(counts.begin_with_own_name) and _is_own_name(words[0], clip):
            self._report(
                "label before the text", clip.place, f"{words[0]} is the utterance's id, not speech."
            )
            clip = clip._replace(text=words[1])
        clip = self._remove_label(clip)
        if self._rules.punctuation == "keep":  # brackets are letters
            return clip
        self._note_changed_words(clip)
        text = _ALTERNATIVES.sub(lambda match: self._first_alternative(match, clip), clip.text)
        return clip._replace(text=_BRACKETED.sub(lambda match: self._as_mark(match, clip), text))

    def _note_changed_words(self, clip: Clip) -> None:
        """Report the first use of each mark, and each number that the text rules spell out."""
        for mark in MARK.findall(clip.text):
            _count(self._named_marks, mark)
            is_new = self._named_marks[mark] <= 1 and mark.lower() not in _SPECIAL_WORDS
            if is_new and not _MISSING.fullmatch(mark):
                cause = f"{mark} is a mark, which the rule marks: remove drops. If it is said, remove its brackets."
                self._report("brackets", clip.place, cause)
        numbers = re.findall(WRITTEN_NUMBER, MARK.sub("", clip.text))
        if numbers and self._rules.digits == "spell":
            spelt = some(f'{number} as "{" ".join(self._rules(number))}"' for number in numbers)
            self._report(
                "digits",
                clip.place,
                f"the rule digits: spell reads {spelt}. If that is wrong, write the words.",
            )

    def _first_alternative(self, match: re.Match[str], clip: Clip) -> str:
        words = " ".join(first_reading(parse_alternatives(match[0])))
        self._report("brackets", clip.place, f'{match[0]} holds alternatives, of which "{words}" is taken.')
        return words

    def _remove_label(self, clip: Clip) -> Clip:
        labels = self._speaker_labels[clip.source]
        text, label = remove_labels(clip.text, labels)
        if not label:
            label_counts = self._counts[clip.source].labels
            for other in find_labels(clip.text):
                if is_like_a_name(other) and label_counts[other] >= 3:
                    cause = f'"{other}:" begins {label_counts[other]:,} texts, and is kept. Remove it if unspoken.'
                    self._report("doubtful texts", clip.place, cause)
            return clip
        self._report("label before the text", clip.place, f'"{label}:" is read as a label, not as speech.')
        if clip.speaker or len(labels) == 1:
            return clip._replace(text=text)
        recording = stem_of(os.path.basename(clip.audio.member or clip.audio.path))
        return clip._replace(text=text, speaker=qualify_speaker(recording, label))

    def _as_mark(self, match: re.Match[str], clip: Clip) -> str:
        inside = _inside(match)
        key = inside.casefold()
        is_short = 0 < len(inside.split()) <= _MOST_MARK_WORDS
        recurs = self._bracketed[key] >= max(2, _RECURRING_SHARE * self._num_texts)
        in_captions = self._summary.sources[clip.source].format == "subtitles"
        if in_captions or (is_short and (match["other"] or recurs or key in self._whole_texts)):
            cause = f"{match[0]} is read as the mark [{inside}]. If it is said, remove its brackets."
            self._report("mark in other brackets", clip.place, cause)
            return f" [{inside}] "
        self._report(
            "brackets", clip.place, f"{match[0]} is read as speech. If it is not said, write it in [ ]."
        )
        return match[0]

    def is_missing_value(self, clip: Clip, duration: float) -> bool:
        """Return whether the text marks a missing value, as NaN does. `duration` is in seconds."""
        text = clip.text.strip()
        if text not in _PERHAPS_MISSING:
            return _MISSING.fullmatch(text) is not None
        counts = self._counts[clip.source]
        others = counts.single_words - sum(counts.values[word] for word in _PERHAPS_MISSING)
        if 2 * others >= counts.total:  # a corpus of single words
            return False
        if duration > _LONGEST_WORD:
            return True
        self._report(
            "doubtful texts", clip.place, f'"{text}" is kept as a word. If it means no text, remove it.'
        )
        return False
