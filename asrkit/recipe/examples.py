"""Utterances with their transcripts as word ids, ready to train or validate on."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import fingerprint
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.utterances import Utterance
from asrkit.lang.directory import Lang
from asrkit.lang.transcript_graphs import fewest_frames

_MANY = 0.02
_log = logging.getLogger(__name__)


class Examples:
    """Those of `utterances` that are long enough for their transcripts. The others are counted and logged."""

    def __init__(self, title: str, utterances: Sequence[Utterance], lang: Lang, subsampling: int) -> None:
        words = [lang.encode(utterance.text) for utterance in utterances]
        chunks = (lang.spellings.graphs(words[i : i + 1000]) for i in range(0, len(words), 1000))
        needed = np.concatenate([np.empty(0, np.int64), *map(fewest_frames, chunks)])
        frames = np.array([utterance.frames for utterance in utterances], np.int64)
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
        self.utterances = [utterance for utterance, kept in zip(utterances, fits) if kept]
        self.words = [each for each, kept in zip(words, fits) if kept]
        self.frames = frames[fits]
        version = fingerprint([(u.id, u.frames, lang.normalizer(u.text)) for u in utterances])
        hours = frames.sum() * FRAME_SHIFT / 3600
        self.description = f"{title}: {len(utterances):,} utterances, {hours:.2f} h ({version})"
