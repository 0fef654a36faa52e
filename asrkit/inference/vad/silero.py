"""Finding speech with Silero's voice activity detector, whose ONNX file comes with the `silero-vad` package."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from asrkit.core.errors import AsrkitError
from asrkit.data.audio.silence import true_runs

_MODEL_FILE = "data/silero_vad_16k_sequence.onnx"
_RATE = 16000
_FRAME_SAMPLES = 512
_CONTEXT_SAMPLES = 64
"""The network takes each frame with this much of the one before."""
_FRAME_SECONDS = _FRAME_SAMPLES / _RATE
_FRAMES_A_CALL = 256
_HISTORY_SECONDS = 10.0

_USUAL_PEAK = 0.3
_MOST_GAIN = 100.0
"""The network misses faint speech in noise, so a faint recording is amplified for it."""

_POSSIBLE = 0.15
_LIKELY = 0.5
_SURE = 0.85
"""Probabilities of speech. A burst is a run of possible frames of which at least one is likely."""


class SpeechSegment(NamedTuple):
    """Speech without a pause, in seconds."""

    start: float
    end: float
    sure_seconds: float
    """For how long the detector was sure of it. Music and noise make it waver, but seldom sure."""


@functools.cache
def _network() -> Any:
    import onnxruntime

    # Importing the package would set torch to one thread.
    package = importlib.util.find_spec("silero_vad")
    path = Path(package.origin).parent / _MODEL_FILE if package and package.origin else None
    if path is None or not path.is_file():
        raise AsrkitError(
            "the voice detector is missing. Install silero-vad 6.3 or later, or give --vad false."
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


class VoiceDetector:
    """Follows one recording through windows that may overlap. Each sample passes through the network once."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._resampler = None if rate == _RATE else soxr.ResampleStream(rate, _RATE, 1)
        self._samples_fed = 0
        self._finished = False
        self._peak = 0.0
        self._waiting = np.zeros(_CONTEXT_SAMPLES, np.float32)
        self._state = {name: np.zeros((1, 1, 128), np.float32) for name in ("h", "c")}
        self._probabilities = np.empty(0, np.float32)
        self._first_frame = 0
        """The frame of the recording with which `_probabilities` begins."""

    def bursts(self, window: np.ndarray, position: int, is_last: bool) -> list[SpeechSegment]:
        """Return the bursts in a window and shortly before it, timed from the window's start.

        The window begins `position` samples into the recording, within the window before it or at its end.
        """
        if not self._finished:
            self._feed(window[self._samples_fed - position :], is_last)
        window_start = position / self._rate
        forgotten = max(0, int((window_start - _HISTORY_SECONDS) / _FRAME_SECONDS) - self._first_frame)
        self._probabilities = self._probabilities[forgotten:]
        self._first_frame += forgotten

        offset = self._first_frame * _FRAME_SECONDS - window_start
        bursts = []
        for first, last in true_runs(self._probabilities >= _POSSIBLE):
            probabilities = self._probabilities[first:last]
            if probabilities.max() >= _LIKELY:
                start = offset + first * _FRAME_SECONDS
                end = offset + last * _FRAME_SECONDS
                bursts.append(SpeechSegment(start, end, int((probabilities >= _SURE).sum()) * _FRAME_SECONDS))
        return bursts

    def _feed(self, samples: np.ndarray, is_last: bool) -> None:
        self._samples_fed += len(samples)
        self._finished = is_last
        self._peak = max(self._peak, float(np.abs(samples).max(initial=0)))
        # Samples past full scale are someone's 16-bit integers, held as floats.
        gain = _USUAL_PEAK / max(self._peak, _USUAL_PEAK / _MOST_GAIN)
        if _USUAL_PEAK < self._peak <= 1:
            gain = 1.0
        samples = np.multiply(samples, gain, dtype=np.float32)
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, last=is_last)
        waiting = np.concatenate([self._waiting, samples])
        if is_last:
            waiting = np.pad(waiting, (0, (_CONTEXT_SAMPLES - len(waiting)) % _FRAME_SAMPLES))
        count = (len(waiting) - _CONTEXT_SAMPLES) // _FRAME_SAMPLES
        self._waiting = waiting[count * _FRAME_SAMPLES :].copy()
        if not count:
            return
        frames = sliding_window_view(waiting, _CONTEXT_SAMPLES + _FRAME_SAMPLES)[::_FRAME_SAMPLES]
        parts = [
            self._run(frames[first : first + _FRAMES_A_CALL]) for first in range(0, count, _FRAMES_A_CALL)
        ]
        self._probabilities = np.concatenate([self._probabilities, *parts])

    def _run(self, frames: np.ndarray) -> np.ndarray:
        """Return the probability of speech, [frames], in the next frames, [frames, context + samples]."""
        inputs = {"input": np.ascontiguousarray(frames), **self._state}
        probabilities, hidden, cell = _network().run(["speech_probs", "hn", "cn"], inputs)
        self._state = {"h": hidden, "c": cell}
        return probabilities.ravel()
