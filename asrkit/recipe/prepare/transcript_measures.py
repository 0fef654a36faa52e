"""What training has to know of every transcript before it starts. For a large set it is computed once."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from asrkit.core.fingerprint import fingerprint
from asrkit.core.progress import progress
from asrkit.core.scratch import DiskList
from asrkit.data.cut_index import IndexedUtterances
from asrkit.data.speed_copies import copy_id
from asrkit.data.utterances import Utterance
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.transcript_graphs import fewest_frames

_MEASURES_FORMAT = 1
"""Raise it when a measure changes, or the words that stored rules make of a text."""
_AT_ONCE = 1000
"""Utterances."""


class TranscriptMeasures(NamedTuple):
    frames: np.ndarray
    """[utterances], of the features."""
    needed: np.ndarray
    """[utterances]: the fewest output frames that hold the transcript."""
    transcribed: np.ndarray
    """[utterances]: False where the manifest has no text."""
    word_counts: np.ndarray
    """[words]: how often each is said."""
    version: str
    """A fingerprint of each utterance's id, frames and normalised words."""


def _measure(utterances: Sequence[Utterance], lang: Lang) -> TranscriptMeasures:
    """Return the measures. A speed copy that has no cut of its own takes those of its original's transcript."""
    if isinstance(utterances, IndexedUtterances):
        frames = utterances.frames
        speeds = utterances.speeds
        cut_numbers = utterances.cut_numbers
    else:
        frames = np.array([each.frames for each in utterances], np.int64)
        speeds = np.ones(len(utterances))
        cut_numbers = np.arange(len(utterances))
    originals = np.flatnonzero(speeds == 1)
    uses = np.bincount(cut_numbers)
    needed = np.empty(len(originals), np.int32)
    transcribed = np.empty(len(originals), bool)
    word_counts = np.zeros(len(lang.words), np.int64)

    def measure_originals() -> Iterator[tuple[str, str]]:
        """Fill the three arrays, and yield each original's id and normalised text."""
        for first in progress(range(0, len(originals), _AT_ONCE), "transcripts", unit="thousand"):
            part = slice(first, first + _AT_ONCE)
            chunk = [utterances[position] for position in originals[part].tolist()]
            texts = [lang.normalizer(each.text) for each in chunk]
            word_ids = [lang.encode_words(words) for words in texts]
            needed[part] = fewest_frames(lang.spellings.graphs(word_ids))
            transcribed[part] = [each.transcribed for each in chunk]
            lengths = [len(ids) for ids in word_ids]
            np.add.at(word_counts, np.concatenate(word_ids), np.repeat(uses[part], lengths))
            for each, words in zip(chunk, texts):
                yield each.id, " ".join(words)

    def describe(ids_and_texts: Sequence[tuple[str, ...]]) -> Iterator[tuple[str, int, list[str]]]:
        for number, speed, length in zip(cut_numbers, speeds, frames):
            cut_id, text = ids_and_texts[number]
            yield cut_id if speed == 1 else copy_id(cut_id, float(speed)), int(length), text.split()

    version = fingerprint(describe(DiskList(measure_originals(), lambda *fields: fields)))
    return TranscriptMeasures(frames, needed[cut_numbers], transcribed[cut_numbers], word_counts, version)


def measure_transcripts(utterances: Sequence[Utterance], lang: Lang) -> TranscriptMeasures:
    """Return the measures, from the data's cache if neither the manifests nor `lang` have changed."""
    if not isinstance(utterances, IndexedUtterances):
        return _measure(utterances, lang)

    def write(stream: IO[bytes]) -> None:
        arrays = io.BytesIO()
        np.savez(arrays, **_measure(utterances, lang)._asdict())
        stream.write(arrays.getbuffer())

    name = f"transcripts_{fingerprint(utterances.names, lang.tokens)}.index"
    version = fingerprint(
        _MEASURES_FORMAT, utterances.version, repr(lang.normalizer), lang.words, *lang.spellings
    )
    file = utterances.cache.open(name, version, write)
    stored = dict(np.load(io.BytesIO(file.read(0, file.size)), allow_pickle=False))
    return TranscriptMeasures(version=str(stored.pop("version")), **stored)
