"""Voice activity detection (VAD): choosing the parts of a recording or a live stream that are decoded.

`VoiceDetector` runs Silero's network and returns speech segments. Segments with only short pauses between them form an
utterance. For a recording, `SpeechSegmenter` cuts out each utterance, with margins like those of the model's training
data. For a live stream, `SpeechGate` passes on the chunks that hold speech.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.audio.levels import (
    ORDINARY_LEVELS,
    USUAL_LEVEL,
    Span,
    find_changing_spans,
    find_loud_span,
    find_signal_range,
    find_true_runs,
    sharpen_edges,
    stands_out,
)
from asrkit.data.features import LiveChunk
from asrkit.lang.lexicon.tokenizer import Tokenizer

# Silero's network, whose ONNX file comes with the silero-vad package.
_SILERO_FILE = "data/silero_vad_16k_sequence.onnx"
_SILERO_RATE = 16000
_FRAME_SAMPLES = 512
_FRAME_SECONDS = _FRAME_SAMPLES / _SILERO_RATE
_CONTEXT_SAMPLES = 64
"""The network takes each frame together with this many samples of the frame before."""
_FRAMES_PER_CALL = 256
_HISTORY_SECONDS = 10.0
_TARGET_PEAK = 0.3
_MAX_GAIN = 100.0
"""The network misses quiet speech in noise, so its input is amplified to the target peak, by at most this factor."""

# Thresholds on the network's probability of speech.
_CONTINUE_THRESHOLD = 0.15
_TRIGGER_THRESHOLD = 0.5
"""A segment is a run of frames above the first threshold, of which at least one is above the second."""
_CONFIDENT_THRESHOLD = 0.85
"""Speech usually has frames above this. Music and noise can trigger a segment, but seldom reach it."""
_MIN_CONFIDENT_SECONDS = 0.09
"""An utterance with fewer confident frames than this is dropped."""

# Recordings. Times are in seconds.
_UTTERANCE_PAUSE = 2.0
"""A pause of this length ends an utterance. Shorter ones are kept, so that a corpus's utterances are decoded whole."""
_MUSIC_CONFIDENT_SHARE = 0.4
_MUSIC_CONFIDENT_SECONDS = 1.0
"""An utterance whose confident frames fall short of both this share and this time may be music. It is kept only if it
is louder than the audio around it. For comparison, speech in white noise at 0 dB has a share above 0.5."""
_SHORT_CLIP = 2.5
"""The network can miss a single word. So if it finds nothing in a recording this short, the loud part is decoded."""
_WINDOW_OVERLAP = 6.0
"""If a window has no speech, this much of its end is examined again with the next: speech may be starting there."""
_KEPT_MARGIN_SHARE = 0.2
"""A margin of up to this share of the speech's length is never trimmed: it hardly changes feature normalisation."""

# Measuring an `AudioProfile`.
_MIN_SHARE_WITH_SPEECH = 0.6
"""A corpus counts as speech if the network finds speech in at least this share of its utterances."""
_MIN_SHARE_PADDED = 0.5
_MARGIN_TOLERANCE = 0.2
_MIN_SPEECH_VOCABULARY = 1000
"""Without audio to measure, a model counts as one of speech if its lexicon has at least this many words."""

# Live streams. Times are in seconds.
_STREAM_MARGIN = 0.2
"""A chunk is decoded if it is within this time of speech."""
_STREAM_PAUSE = 1.0
"""A pause of this length ends an utterance. A shorter pause is decoded whole, once the speech resumes."""
_STREAM_BUFFER = 3.0
"""A chunk is kept this long, in case later frames show that it was the start of speech."""
_GAIN_HEADROOM = 3.0
"""Amplified speech may reach this many times the usual level before the gain is lowered."""


class SpeechSegment(NamedTuple):
    """Speech without a pause. Times are in seconds."""

    start: float
    end: float
    confident_seconds: float
    """The total length of its frames that are above `_CONFIDENT_THRESHOLD`."""


@functools.cache
def _load_silero() -> Any:
    import onnxruntime

    # Importing the package would set torch to one thread.
    package = importlib.util.find_spec("silero_vad")
    path = Path(package.origin).parent / _SILERO_FILE if package and package.origin else None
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
        self._resampler = None if rate == _SILERO_RATE else soxr.ResampleStream(rate, _SILERO_RATE, 1)
        self._samples_fed = 0
        self._finished = False
        self._peak = 0.0
        self._buffer = np.zeros(_CONTEXT_SAMPLES, np.float32)
        self._state = {name: np.zeros((1, 1, 128), np.float32) for name in ("h", "c")}
        self._probabilities = np.empty(0, np.float32)
        self._first_frame = 0
        """The frame of the recording with which `_probabilities` begins."""

    def find_segments(self, window: np.ndarray, position: int, is_last: bool) -> list[SpeechSegment]:
        """Return the segments in a window and shortly before it, timed from the window's start.

        The window begins `position` samples into the recording. It must overlap or directly follow the previous one.
        """
        if not self._finished:
            self._feed(window[self._samples_fed - position :], is_last)
        window_start = position / self._rate
        expired = max(0, int((window_start - _HISTORY_SECONDS) / _FRAME_SECONDS) - self._first_frame)
        self._probabilities = self._probabilities[expired:]
        self._first_frame += expired

        offset = self._first_frame * _FRAME_SECONDS - window_start
        segments = []
        for first, last in find_true_runs(self._probabilities >= _CONTINUE_THRESHOLD):
            probabilities = self._probabilities[first:last]
            if probabilities.max() >= _TRIGGER_THRESHOLD:
                start = offset + first * _FRAME_SECONDS
                end = offset + last * _FRAME_SECONDS
                confident_frames = int((probabilities >= _CONFIDENT_THRESHOLD).sum())
                segments.append(SpeechSegment(start, end, confident_frames * _FRAME_SECONDS))
        return segments

    def _feed(self, samples: np.ndarray, is_last: bool) -> None:
        self._samples_fed += len(samples)
        self._finished = is_last
        self._peak = max(self._peak, float(np.abs(samples).max(initial=0)))
        # Quiet audio is amplified. Samples beyond full scale, such as 16-bit values held as floats, are scaled down.
        gain = _TARGET_PEAK / max(self._peak, _TARGET_PEAK / _MAX_GAIN)
        if _TARGET_PEAK < self._peak <= 1:
            gain = 1.0
        samples = np.multiply(samples, gain, dtype=np.float32)
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, last=is_last)
        buffer = np.concatenate([self._buffer, samples])
        if is_last:
            buffer = np.pad(buffer, (0, (_CONTEXT_SAMPLES - len(buffer)) % _FRAME_SAMPLES))
        count = (len(buffer) - _CONTEXT_SAMPLES) // _FRAME_SAMPLES
        self._buffer = buffer[count * _FRAME_SAMPLES :].copy()
        if not count:
            return
        frames = sliding_window_view(buffer, _CONTEXT_SAMPLES + _FRAME_SAMPLES)[::_FRAME_SAMPLES]
        parts = [
            self._run(frames[first : first + _FRAMES_PER_CALL]) for first in range(0, count, _FRAMES_PER_CALL)
        ]
        self._probabilities = np.concatenate([self._probabilities, *parts])

    def _run(self, frames: np.ndarray) -> np.ndarray:
        """Return the probability of speech, [frames], in the next frames, [frames, context + samples]."""
        inputs = {"input": np.ascontiguousarray(frames), **self._state}
        probabilities, hidden, cell = _load_silero().run(["speech_probs", "hn", "cn"], inputs)
        self._state = {"h": hidden, "c": cell}
        return probabilities.ravel()


def _group_utterances(segments: Iterable[SpeechSegment], pause: float) -> list[list[SpeechSegment]]:
    """Return the utterances that pauses of `pause` seconds separate, without those that have too little confidence.

    Segments that overlap are merged.
    """
    utterances: list[list[SpeechSegment]] = []
    for segment in sorted(segments):
        if not utterances or segment.start - utterances[-1][-1].end >= pause:
            utterances.append([segment])
        elif segment.start > utterances[-1][-1].end:
            utterances[-1].append(segment)
        else:
            last = utterances[-1][-1]
            confident_seconds = last.confident_seconds + segment.confident_seconds
            utterances[-1][-1] = SpeechSegment(last.start, max(last.end, segment.end), confident_seconds)
    return [each for each in utterances if _confident_seconds(each) >= _MIN_CONFIDENT_SECONDS]


def _confident_seconds(segments: Iterable[SpeechSegment]) -> float:
    return sum(segment.confident_seconds for segment in segments)


def may_be_music(segments: Sequence[SpeechSegment]) -> bool:
    """Return whether the segments have fewer confident frames than speech usually has."""
    seconds = sum(segment.end - segment.start for segment in segments)
    return _confident_seconds(segments) < min(_MUSIC_CONFIDENT_SECONDS, _MUSIC_CONFIDENT_SHARE * seconds)


@dataclass(frozen=True)
class AudioProfile:
    """What the audio that a model was trained on is like. The defaults suit read sentences. Times are in seconds."""

    is_speech: bool = True
    """False for a model of other sounds, or if unknown. Then any sound whose level changes is decoded too."""
    usual_lead: float = bounded(0.3, 0, _UTTERANCE_PAUSE / 2)
    usual_trail: float = bounded(0.3, 0, _UTTERANCE_PAUSE / 2)
    """The usual margin of silence before and after the speech. A margin that is too long is trimmed to this."""
    longest_lead: float = bounded(_UTTERANCE_PAUSE, 0, _UTTERANCE_PAUSE)
    longest_trail: float = bounded(_UTTERANCE_PAUSE, 0, _UTTERANCE_PAUSE)
    """A margin up to this long is not trimmed."""
    is_padded: bool = False
    """The training utterances begin or end with digital silence, so such silence is not trimmed either."""


def measure_profile(utterances: Iterable[tuple[np.ndarray, int]]) -> AudioProfile:
    """Return the profile of a corpus, given the samples and the rates of some of its utterances."""
    leads = []
    trails = []
    count = 0
    padded = 0
    for samples, rate in utterances:
        count += 1
        padded += find_signal_range(samples, rate) != (0, len(samples))
        found = _group_utterances(
            VoiceDetector(rate).find_segments(samples, 0, is_last=True), _UTTERANCE_PAUSE
        )
        if found:
            start, end = sharpen_edges(samples, rate, (found[0][0].start, found[-1][-1].end))
            leads.append(start)
            trails.append(len(samples) / rate - end)
    if not leads or len(leads) < _MIN_SHARE_WITH_SPEECH * count:
        return AudioProfile(is_speech=False)
    usual_lead, longest_lead = _summarize_margins(leads)
    usual_trail, longest_trail = _summarize_margins(trails)
    is_padded = padded > _MIN_SHARE_PADDED * count
    return AudioProfile(True, usual_lead, usual_trail, longest_lead, longest_trail, is_padded)


def _summarize_margins(margins: Sequence[float]) -> tuple[float, float]:
    """Return the usual and the longest margin: the median, and a little over the 90th percentile.

    The usual margin is capped, so that the margins of two neighbouring utterances never overlap.
    """
    median, high = np.percentile(margins, [50, 90]).tolist()
    usual = min(max(median, 0.0), _UTTERANCE_PAUSE / 4)
    longest = min(high + _MARGIN_TOLERANCE, _UTTERANCE_PAUSE)
    return round(usual, 3), round(longest, 3)


def profile_by_vocabulary(tokenizer: Tokenizer) -> AudioProfile:
    """Return the profile of a model whose audio is not at hand. A large lexicon is taken to mean speech."""
    return AudioProfile(is_speech=len(tokenizer.lexicon) >= _MIN_SPEECH_VOCABULARY)


class SpeechSamples(NamedTuple):
    """The range of a window's samples to decode next. The samples before `start` are skipped."""

    start: int
    stop: int | None
    """None if the speech goes on past the window. If there is nothing to decode, it equals `start`."""
    speech: Sequence[SpeechSegment] = ()
    """The speech segments in the range, in seconds from the window's start."""

    @property
    def pauses(self) -> list[Span]:
        """The gaps between the speech segments, at which the range can be cut."""
        return [(one.end, other.start) for one, other in itertools.pairwise(self.speech)]


class SpeechSegmenter:
    """Finds the utterances of one recording, one after the other."""

    def __init__(self, rate: int, profile: AudioProfile) -> None:
        self._rate = rate
        self._profile = profile
        self._detector = VoiceDetector(rate)
        self._done_until = 0.0
        """Where the speech of the last finished utterance ends, in seconds into the recording."""

    def next_utterance(self, window: np.ndarray, position: int, is_last: bool) -> SpeechSamples:
        """Return the first utterance in a window that begins `position` samples into the recording.

        Unless the window is the last, an utterance that begins after its first sample is returned as an empty range.
        The caller then skips to that start and calls again, so that the utterance gets a whole window.
        """
        rate = self._rate
        duration = len(window) / rate
        utterances = self._find_utterances(window, position, is_last)
        if not utterances:
            skipped = len(window) if is_last else len(window) - round(_WINDOW_OVERLAP * rate)
            return SpeechSamples(skipped, skipped)

        segments = utterances[0]
        speech = (segments[0].start, segments[-1].end)
        first = 0
        last = len(window)
        if self._profile.is_speech:
            speech = sharpen_edges(window, rate, speech)
            if not self._profile.is_padded:
                first, last = find_signal_range(window, rate)
        start, stop = self._add_margins(speech, (first / rate, last / rate))
        if start and not is_last:
            return SpeechSamples(start, start)
        if not is_last and duration - segments[-1].end < _UTTERANCE_PAUSE:
            return SpeechSamples(0, None, segments)
        self._done_until = position / rate + segments[-1].end
        return SpeechSamples(start, max(stop, start + 1), segments)

    def _find_utterances(self, window: np.ndarray, position: int, is_last: bool) -> list[list[SpeechSegment]]:
        """Return the utterances in the window that have not been returned before."""
        segments = self._detector.find_segments(window, position, is_last)
        if not self._profile.is_speech:
            spans = find_changing_spans(window, self._rate)
            segments += [SpeechSegment(*span, _MIN_CONFIDENT_SECONDS) for span in spans]
        done = self._done_until - position / self._rate
        utterances = _group_utterances(
            (each for each in segments if each.end > done + 1e-6), _UTTERANCE_PAUSE
        )
        if self._profile.is_speech:
            utterances = [each for each in utterances if not self._is_music(each, window)]
            if not utterances and position == 0 and is_last:
                return self._find_word_in_short_clip(window)
        in_window = [[segment for segment in each if segment.end > 0] for each in utterances]
        return [each for each in in_window if each]

    def _is_music(self, segments: Sequence[SpeechSegment], window: np.ndarray) -> bool:
        return may_be_music(segments) and not stands_out(
            window, self._rate, (segments[0].start, segments[-1].end)
        )

    def _find_word_in_short_clip(self, recording: np.ndarray) -> list[list[SpeechSegment]]:
        """Return the loud part of a short recording as one utterance, unless its level is steady."""
        first, last = find_signal_range(recording, self._rate)
        signal = recording[first:last]
        if len(signal) > _SHORT_CLIP * self._rate or not find_changing_spans(signal, self._rate):
            return []
        start, end = find_loud_span(signal, self._rate)
        offset = first / self._rate
        return [[SpeechSegment(offset + start, offset + end, _MIN_CONFIDENT_SECONDS)]]

    def _add_margins(self, speech: Span, available: Span) -> tuple[int, int]:
        """Return the range of samples to decode: all that is `available`, unless a margin would be too long."""
        profile = self._profile
        always_kept = min(_KEPT_MARGIN_SHARE * (speech[1] - speech[0]), _UTTERANCE_PAUSE)
        start, end = available
        if speech[0] - start > max(profile.longest_lead, profile.usual_lead, always_kept):
            start = speech[0] - profile.usual_lead
        if end - speech[1] > max(profile.longest_trail, profile.usual_trail, always_kept):
            end = speech[1] + profile.usual_trail
        return round(start * self._rate), round(end * self._rate)


class Chunk(NamedTuple):
    """A chunk of a live stream that is to be decoded."""

    features: np.ndarray
    """[frames, size]"""
    start: float
    end: float
    """Seconds into the stream."""


class _BufferedChunk(NamedTuple):
    live: LiveChunk
    start: float
    end: float
    level: float
    """The root mean square of its samples."""


class SpeechGate:
    """Passes on the chunks of a live stream that hold speech, with a short margin.

    A live microphone is mostly quiet. Decoding all of it would find words in the hiss, and the running mean of the
    features would drift to that of silence.
    """

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._detector = VoiceDetector(rate)
        self._position = 0
        self._unread = np.empty(0, np.float32)
        """The samples from `_position` on."""
        self._buffer: deque[_BufferedChunk] = deque()
        self._gain: float | None = None
        """The gain of the current utterance. None between utterances."""

    def accept(self, samples: np.ndarray) -> None:
        self._unread = np.concatenate([self._unread, samples])

    def admit(self, live: LiveChunk, start: float, end: float) -> Iterator[Chunk | None]:
        """Take the next chunk. Yield the chunks to decode now, perhaps earlier ones, and None after an utterance."""
        # The detector gets exactly the samples up to `end`, so the sizes of the arriving pieces change nothing.
        window, self._unread = np.split(self._unread, [round(end * self._rate) - self._position])
        window = _clip_clicks(window)
        speech_start, speech_end = self._find_latest_speech(window)
        self._buffer.append(_BufferedChunk(live, start, end, float(window.std()) if len(window) else 0.0))
        while self._buffer[0].end < end - _STREAM_BUFFER:
            self._buffer.popleft()

        speech = []
        while self._buffer and self._buffer[0].start < speech_end + _STREAM_MARGIN:
            chunk = self._buffer.popleft()
            if self._gain is not None or chunk.end > speech_start - _STREAM_MARGIN:
                speech.append(chunk)
        if speech:
            self._gain = gain = _update_gain(max(chunk.level for chunk in speech), self._gain)
            for chunk in speech:
                features = chunk.live.features if gain == 1 else chunk.live.amplified(gain)
                yield Chunk(features, chunk.start, chunk.end)
        if self._gain is not None and self._buffer and end - speech_end >= _STREAM_PAUSE:
            self._gain = None
            yield None

    def _find_latest_speech(self, window: np.ndarray) -> Span:
        """Return the span of the latest utterance up to the end of these samples, or (−inf, −inf) if there is none."""
        segments = self._detector.find_segments(window, self._position, is_last=False)
        utterances = _group_utterances(segments, _STREAM_PAUSE)
        offset = self._position / self._rate
        self._position += len(window)
        if not utterances:
            return -np.inf, -np.inf
        return offset + utterances[-1][0].start, offset + utterances[-1][-1].end


def _clip_clicks(samples: np.ndarray) -> np.ndarray:
    """Return the samples clipped at four times their 99th percentile, so that a click cannot set the level."""
    limit = np.float32(4 * np.percentile(np.abs(samples), 99)) if len(samples) else 0
    return samples.clip(-limit, limit)


def _update_gain(level: float, gain: float | None) -> float:
    """Return an utterance's gain: 1, unless it began very quietly. The gain falls if the speech then grows louder."""
    to_usual = USUAL_LEVEL / max(level, 1e-9)
    if gain is None:
        return to_usual if level < ORDINARY_LEVELS[0] else 1.0
    return min(gain, max(1.0, _GAIN_HEADROOM * to_usual))
