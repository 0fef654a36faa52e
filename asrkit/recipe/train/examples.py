"""Utterances with their transcripts as word ids, ready to train or validate on."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.data.cut_index import IndexedUtterances
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.utterances import Utterance
from asrkit.lang.directory import Lang
from asrkit.lang.lexicon.speller import Speller
from asrkit.recipe.prepare.transcript_measures import measure_transcripts

T = TypeVar("T")
_FrameRule = Callable[[np.ndarray], np.ndarray]
_MANY = 0.02
"""The share of a set that subsampling may cost without a warning."""
_log = logging.getLogger(__name__)


def with_words_of(texts: Iterable[str], lang: Lang, lang_dir: Path, token_set: str) -> Lang:
    """Return `lang` with those further words of `texts` that can be spelt. Its own words keep their ids.

    As <UNK>, which training hardly meets, they would make the validation loss rise as the model learns.
    """
    unlisted = {word for text in texts for word in lang.normalizer(text)} - lang.lexicon.keys()
    if not unlisted:
        return lang
    speller = Speller.load(lang_dir, token_set)
    spelt = {word: speller(word) for word in sorted(unlisted)}
    added = {word: spellings for word, spellings in spelt.items() if spellings}
    if not added:
        return lang
    return dataclasses.replace(lang, words=[*lang.words, *added], lexicon=lang.lexicon | added)


class View(Sequence[T]):
    """A sequence whose items are made when they are asked for."""

    def __init__(self, size: int, item: Callable[[int], T]) -> None:
        self._size = size
        self._item = item

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> T:  # type: ignore[override]
        return self._item(range(self._size)[index])


class Examples:
    """Those of `utterances` that have a transcript and are long enough for it. The others are counted and logged.

    Only a few numbers of each are held: `utterances` may lie on disk, and words are encoded when asked for.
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
        """`output_frames` is the encoder's rule, and `fewest_frames` the head's. By default they are CTC's."""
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
        if lost_to_subsampling > _MANY:
            _log.warning(
                f"subsampling by {subsampling} costs {lost_to_subsampling:.0%} of {title}. "
                "Subsample less, or use longer tokens such as BPE."
            )

        self.utterances = View(len(kept), lambda index: utterances[kept[index]])
        self.words: Sequence[np.ndarray] = View(
            len(kept), lambda index: lang.encode(self.utterances[index].text)
        )
        self.frames = measures.frames[kept]
        """[kept utterances], before subsampling."""
        self.set_numbers = np.zeros(len(kept), np.int16)
        """[kept utterances]: which of `set_names` each belongs to."""
        self.set_names = [title]
        if isinstance(utterances, IndexedUtterances):
            self.set_numbers = utterances.set_numbers[kept]
            self.set_names = utterances.names
        self.spoken = word_counts > 0
        """For each word, whether an utterance that is kept has it."""
        hours = measures.frames.sum() * FRAME_SHIFT / 3600
        self.description = f"{title}: {len(utterances):,} utterances, {hours:.2f} h ({measures.version})"
        """Checkpoints hold it, and a run continues only on data with the same."""
