"""The lengths and word counts that training needs of all transcripts before it starts. Large sets cache them."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asrkit.core.cache import cached
from asrkit.core.fingerprint import fingerprint
from asrkit.core.progress import progress
from asrkit.core.scratch import DiskList
from asrkit.data.cut_index import IndexedUtterances
from asrkit.data.speed_copies import copy_id
from asrkit.data.utterances import Utterance
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.transcript_graphs import fewest_frames

_MEASURES_FORMAT = 1
"""Increase it when a measure changes, or when stored rules would normalise a text differently."""
_CHUNK_SIZE = 1000
"""Utterances."""


class TranscriptMeasures(NamedTuple):
    frames: np.ndarray
    """[utterances]: the number of feature frames."""
    needed: np.ndarray
    """[utterances]: the minimum number of output frames that the transcript needs."""
    transcribed: np.ndarray
    """[utterances]: False where the manifest has no text."""
    word_counts: np.ndarray
    """[words]: how often each word occurs."""
    version: str
    """A fingerprint of each utterance's id, frames and normalised words."""


def _measure(utterances: Sequence[Utterance], lang: Lang) -> TranscriptMeasures:
    """Return the measures. A derived speed copy shares those of its original's transcript."""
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
        for first in progress(range(0, len(originals), _CHUNK_SIZE), "transcripts", unit="thousand"):
            part = slice(first, first + _CHUNK_SIZE)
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
    if not isinstance(utterances, IndexedUtterances) or utterances.cache_folder is None:
        return _measure(utterances, lang)

    def build(path: Path) -> None:
        with path.open("wb") as stream:
            np.savez(stream, **_measure(utterances, lang)._asdict())

    inputs = {
        "measures_format": _MEASURES_FORMAT,
        "cuts": utterances.version,
        "rules": repr(lang.normalizer),
        "words": lang.words,
        "spellings": fingerprint(*lang.spellings),
    }
    path = utterances.cache_folder / f"transcripts_{fingerprint(utterances.names, lang.tokens)}.index"
    path = cached(path, inputs, build, keep_older=False, is_whole=zipfile.is_zipfile)
    with np.load(path, allow_pickle=False) as arrays:
        stored = dict(arrays)
    return TranscriptMeasures(version=str(stored.pop("version")), **stored)
