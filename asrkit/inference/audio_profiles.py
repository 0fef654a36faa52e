"""Learning what a model's own audio is like, so that `transcribe` can give it more of the same."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FRAME_SHIFT, load_audio
from asrkit.data.utterances import Utterance
from asrkit.inference.vad.segmenter import AudioProfile, measure_profile

_MOST_UTTERANCES = 100
_MOST_SECONDS = 300.0
_log = logging.getLogger(__name__)


def profile_of_data(data: DataDir) -> AudioProfile | None:
    """Return the profile of the tuning set, or None if its audio cannot be read from here."""
    try:
        return measure_profile(_some_audio(data.utterances(data.sets().tuning, with_audio=True)))
    except AsrkitError as error:
        _log.warning(
            f"the margins of the model's own audio cannot be measured, so usual ones are taken: {error}"
        )
        return None


def _some_audio(utterances: Sequence[Utterance]) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the samples and the rates of a few minutes of utterances, the same ones each time."""
    from lhotse import MonoCut

    seconds = 0.0
    for index in np.random.default_rng(0).permutation(len(utterances))[:_MOST_UTTERANCES].tolist():
        utterance = utterances[index]
        cut = MonoCut.from_dict(json.loads(utterance.audio))
        yield load_audio(cut), cut.sampling_rate
        seconds += utterance.frames * FRAME_SHIFT
        if seconds > _MOST_SECONDS:
            return
