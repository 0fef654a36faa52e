"""Utterances with their transcripts as word ids, ready to train or validate on."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.utterances import Utterance
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.transcript_graphs import fewest_frames

T = TypeVar("T")
_MANY, _AT_ONCE = 0.02, 1000
_log = logging.getLogger(__name__)


class _View(Sequence[T]):
    def __init__(self, size: int, item: Callable[[int], T]) -> None:
        self._size, self._item = size, item

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> T:  # type: ignore[override]
        return self._item(range(self._size)[index])


class Examples:
    """Those of `utterances` that are long enough for their transcripts. The others are counted and logged.

    Only a few numbers of each are held: `utterances` may lie on disk, and words are encoded when asked for.
    """

    def __init__(self, title: str, utterances: Sequence[Utterance], lang: Lang, subsampling: int) -> None:
        frames, needed = np.empty((2, len(utterances)), np.int64)
        self.spoken = np.zeros(len(lang.words), bool)
        """For each word, whether an utterance that is kept has it."""

        def measured() -> Iterator[tuple[str, int, list[str]]]:
            for first in range(0, len(utterances), _AT_ONCE):
                part, chunk = slice(first, first + _AT_ONCE), utterances[first : first + _AT_ONCE]
                words = [lang.encode(each.text) for each in chunk]
                frames[part], needed[part] = (
                    [each.frames for each in chunk],
                    fewest_frames(lang.spellings.graphs(words)),
                )
                for ids in itertools.compress(words, needed[part] <= -(-frames[part] // subsampling)):
                    self.spoken[ids] = True
                yield from ((each.id, each.frames, lang.normalizer(each.text)) for each in chunk)

        version = fingerprint(measured())
        available = -(-frames // subsampling)
        fits = needed <= available
        if not fits.any():
            raise AsrkitError(
                f"every utterance of {title} is too short for its transcript after subsampling by {subsampling}. "
                "Check the text and the audio, or subsample less."
            )
        if short := np.flatnonzero(~fits).tolist():
            ids = (utterances[i].id for i in short)
            _log.warning(
                f"left out {len(short)} utterance(s) of {title}, too short for their transcripts: {some(ids)}"
            )
        for i in short:
            _log.debug(
                f"{utterances[i].id} has {available[i]} output frames, and its transcript needs {needed[i]}"
            )
        if (lost := (~fits & (needed <= frames)).mean()) > _MANY:
            _log.warning(
                f"subsampling by {subsampling} costs {lost:.0%} of {title}. "
                "Subsample less, or use longer tokens such as BPE."
            )
        kept, self.frames = np.flatnonzero(fits), frames[fits]
        self.utterances = _View(len(kept), lambda index: utterances[kept[index]])
        self.words: Sequence[np.ndarray] = _View(
            len(kept), lambda index: lang.encode(utterances[kept[index]].text)
        )
        hours = frames.sum() * FRAME_SHIFT / 3600
        self.description = f"{title}: {len(utterances):,} utterances, {hours:.2f} h ({version})"
