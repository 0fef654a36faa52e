"""The prepared data as training reads it: the language, and the utterances that fit their transcripts."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.data.cut_index import IndexedUtterances
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.utterances import Utterance
from asrkit.lang.directory import Lang
from asrkit.lang.lexicon.pretrained import PRETRAINED, load_written_lang
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.recipe.prepare.transcript_measures import measure_transcripts

T = TypeVar("T")
_FrameRule = Callable[[np.ndarray], np.ndarray]
_TOLERATED_LOSS = 0.02
"""Warn if subsampling makes more than this share of a set too short."""
_log = logging.getLogger(__name__)


def open_data(path: Path) -> DataDir:
    """Return the folder that prepare.sh made. If its manifests or features are missing, name the first such stage."""
    data = DataDir(path)
    data.sets()
    data.feature_config()
    return data


class TrainingLanguage(NamedTuple):
    lang: Lang
    valid_lang: Lang
    """`lang` with the validation set's other words appended, as far as they can be spelt. As <UNK>, which training
    hardly sees, those words would make the validation loss rise as the model learns."""
    folder: Path


def load_language(data: DataDir, token_set: str) -> TrainingLanguage:
    folder = data.lang_folder(token_set)
    if token_set == PRETRAINED:
        lang = load_written_lang(folder)
        return TrainingLanguage(lang, lang, folder)
    lang = Lang.load(folder)
    valid = data.utterances(data.sets().tuning)
    unlisted = {word for utterance in valid for word in lang.normalizer(utterance.text)} - lang.lexicon.keys()
    added = {}
    if unlisted:
        tokenizer = Tokenizer.load(folder, token_set)
        added = {word: spellings for word in sorted(unlisted) if (spellings := tokenizer(word))}
    if not added:
        return TrainingLanguage(lang, lang, folder)
    valid_lang = dataclasses.replace(lang, words=[*lang.words, *added], lexicon=lang.lexicon | added)
    return TrainingLanguage(lang, valid_lang, folder)


class LazySequence(Sequence[T]):
    """A sequence that computes each item when it is read."""

    def __init__(self, size: int, item: Callable[[int], T]) -> None:
        self._size = size
        self._item = item

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> T:  # type: ignore[override]
        return self._item(range(self._size)[index])


class Examples:
    """The utterances that have a transcript and enough frames for it. The others are left out, with a warning.

    Memory holds only a few numbers for each utterance: `utterances` may be on disk, and text is encoded when needed.
    """

    def __init__(
        self,
        title: str,
        utterances: Sequence[Utterance],
        lang: Lang,
        subsampling: int,
        output_frames: _FrameRule | None = None,
        fewest_frames: _FrameRule | None = None,
    ) -> None:
        """`output_frames` maps input to output lengths, and `fewest_frames` is the head's method of that name."""
        measures = measure_transcripts(utterances, lang)
        transcribed = measures.transcribed
        if not transcribed.any():
            raise AsrkitError(f"no utterance of {title} has a transcript. Give it text, or use another set.")
        if not transcribed.all():
            ids = [utterances[index].id for index in np.flatnonzero(~transcribed).tolist()]
            _log.warning(f"left out {len(ids)} utterance(s) of {title}, which have no text: {some(ids)}")

        available = output_frames(measures.frames) if output_frames else -(-measures.frames // subsampling)
        needed = fewest_frames(measures.needed) if fewest_frames else measures.needed
        too_short = transcribed & (available < needed)
        kept = np.flatnonzero(transcribed & ~too_short)
        if not len(kept):
            raise AsrkitError(
                f"every utterance of {title} is too short for its transcript after subsampling by {subsampling}. "
                "Check the text and the audio, or subsample less."
            )
        word_counts = measures.word_counts.copy()
        short_ids = []
        for index in np.flatnonzero(too_short).tolist():
            short = utterances[index]
            short_ids.append(short.id)
            np.subtract.at(word_counts, lang.encode(short.text), 1)
            _log.debug(
                f"{short.id} has {available[index]} output frames, and its transcript needs {needed[index]}"
            )
        if short_ids:
            _log.warning(
                f"left out {len(short_ids)} utterance(s) of {title}, too short for their transcripts: "
                f"{some(short_ids)}"
            )
        lost_to_subsampling = (too_short & (needed <= measures.frames)).mean()
        if lost_to_subsampling > _TOLERATED_LOSS:
            _log.warning(
                f"subsampling by {subsampling} costs {lost_to_subsampling:.0%} of {title}. "
                "Subsample less, or use longer tokens such as BPE."
            )

        self.utterances = LazySequence(len(kept), lambda index: utterances[kept[index]])
        self.lang = lang
        self.words = LazySequence(len(kept), lambda index: self.word_ids(self.utterances[index]))
        self.frames = measures.frames[kept]
        """[kept utterances]: each one's input frames."""
        self.set_numbers = np.zeros(len(kept), np.int16)
        """[kept utterances]: which of `set_names` each belongs to."""
        self.set_names = [title]
        if isinstance(utterances, IndexedUtterances):
            self.set_numbers = utterances.set_numbers[kept]
            self.set_names = utterances.names
        self.spoken = word_counts > 0
        """[words]: whether the word occurs in a kept utterance."""
        hours = measures.frames.sum() * FRAME_SHIFT / 3600
        self.description = f"{title}: {len(utterances):,} utterances, {hours:.2f} h ({measures.version})"
        """Checkpoints store this, and a run resumes only on data with the same description."""

    def word_ids(self, utterance: Utterance) -> np.ndarray:
        """Return the word ids of one of the utterances, reordered if it has been spliced."""
        words = self.lang.encode(utterance.text)
        return words if utterance.splice is None else words[utterance.splice.word_order]
