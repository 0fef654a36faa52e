"""decode.py --model: an open model, or any export, on the prepared sets. It writes its words as it likes, so they are
scored as `asrkit score --normalize` scores them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.data.audio.resampling import resample
from asrkit.data.audio.stream import AudioStream
from asrkit.data.utterances import Utterance
from asrkit.inference.model import Model
from asrkit.inference.transcriber import BiasingRequest, Transcriber
from asrkit.lang.text.numbers import check_language
from asrkit.scoring.lenient import lenient_normalizer
from asrkit.scoring.matching import match
from asrkit.scoring.report import Report
from asrkit.scoring.transcript_files import TranscriptFile, TranscriptLine

_UTTERANCES_AT_ONCE = 256
"""These many share their batches."""
_JOINED_RATE = 16000
_PAUSE_SECONDS = 1
_MOST_FRAMES = 90_000


def thin_out(utterances: Sequence[Utterance]) -> Sequence[Utterance]:
    """Return up to about 15 minutes of `utterances`, taken evenly: enough to compare large models in good time."""
    return utterances[:: max(1, math.ceil(sum(each.frames for each in utterances) / _MOST_FRAMES))]


def transcribe_utterances(
    transcriber: Transcriber, utterances: Sequence[Utterance], phrases: Path | None = None
) -> list[str]:
    submit = transcriber.start_batch(BiasingRequest.of(phrases, None, False, None))
    texts: list[str] = []
    pending = []
    for count, utterance in enumerate(progress(utterances, "transcribing", unit="utterances"), 1):
        samples, rate = utterance.load_audio()
        pending.append(submit(AudioStream.of_samples(samples, rate, utterance.id)))
        if len(pending) == _UTTERANCES_AT_ONCE or count == len(utterances):
            texts += [result().text for result in pending]
            pending = []
    return texts


def transcribe_quickly(model: Model, utterances: Sequence[Utterance]) -> list[str]:
    """Return each utterance's text. A model such as Whisper computes 30 s in each call, so it gets them joined."""
    if "frame scores" in model.capabilities:
        return transcribe_utterances(Transcriber(model, vad=False), utterances)
    transcriber = Transcriber(model)
    texts: list[list[str]] = [[] for _ in utterances]
    for first in range(0, len(utterances), _UTTERANCES_AT_ONCE):
        clips = [
            np.pad(resample(*each.load_audio(), _JOINED_RATE), _PAUSE_SECONDS * _JOINED_RATE // 2)
            for each in utterances[first : first + _UTTERANCES_AT_ONCE]
        ]
        boundaries = np.cumsum([len(clip) for clip in clips[:-1]]) / _JOINED_RATE
        for word in transcriber.transcribe(np.concatenate(clips), _JOINED_RATE).words:
            texts[first + np.searchsorted(boundaries, (word.start + word.end) / 2)].append(word.text)
    return [" ".join(words) for words in texts]


def score_normalized(
    name: str, utterances: Sequence[Utterance], texts: Sequence[str], language: str | None
) -> Report:
    """Return the errors of `texts`, whatever their case, their punctuation and how their numbers are written."""

    def as_file(lines: Sequence[str]) -> TranscriptFile:
        segments = [TranscriptLine(each.id, [*line.split()]) for each, line in zip(utterances, lines)]
        return TranscriptFile(Path(name), "text", segments)

    ref, hyp = as_file([each.text for each in utterances]), as_file(texts)
    try:
        check_language(language or "en")
    except AsrkitError:  # a model may know a language in which numbers cannot be read out
        language = None
    matched = match(ref, hyp, lenient_normalizer([ref, hyp], None, language))
    return Report(name, matched.refs, matched.hyps, {each.id: each.speaker for each in utterances})
