"""Choosing the stretches of a recording that a model hears, with margins like those that it was trained on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from asrkit.core.settings import bounded
from asrkit.data.audio.silence import Span, changing_sound, loud_span, sharpen_edges, signal_range, stands_out
from asrkit.inference.vad.silero import SpeechSegment, VoiceDetector
from asrkit.lang.lexicon.speller import Speller

_LONG_PAUSE = 2.0
"""Seconds. A shorter pause stays within a stretch, so that a corpus's utterances are heard whole."""
_SURE_SECONDS = 0.09
"""A stretch is speech if the detector was sure for this long."""
_CONVINCING_SHARE = 0.4
_CONVINCING_SECONDS = 1.0
"""Sure for a smaller share of the bursts and for less time, it may be an instrument, which goes on around them.
Speech in white noise at 0 dB has a share above a half."""
_SHORT_CLIP = 2.5
"""Seconds. A recording this short may be one word that the detector misses, so its level counts too."""
_UNDECIDED_SECONDS = 6.0
"""So much of a window's end is looked at again with the next, since speech may be beginning there."""
_HARMLESS_SHARE = 0.2
"""A margin of up to this share of the speech changes the normalised features little."""

_SPEECH_SHARE = 0.6
"""A corpus is speech if the detector finds some in this share of its utterances."""
_PADDED_SHARE = 0.5
_WORDS_OF_A_LANGUAGE = 1000
_MARGIN_TOLERANCE = 0.2
"""Seconds."""


@dataclass(frozen=True)
class AudioProfile:
    """What a model's own audio is like. The defaults suit a model of read sentences. Times are in seconds."""

    is_speech: bool = True
    """If not, or if it is not known, all sound whose level changes is heard as well as speech."""
    usual_lead: float = bounded(0.3, 0, _LONG_PAUSE / 2)
    usual_trail: float = bounded(0.3, 0, _LONG_PAUSE / 2)
    """The quiet before and after the speech, to which a margin is cut."""
    longest_lead: float = bounded(_LONG_PAUSE, 0, _LONG_PAUSE)
    longest_trail: float = bounded(_LONG_PAUSE, 0, _LONG_PAUSE)
    """A margin up to this long is left as it is."""
    is_padded: bool = False
    """Its utterances begin or end with digital silence, which is therefore left as it is."""


class SpeechSamples(NamedTuple):
    """The next samples of a window that the model should hear. Those before `start` are skipped."""

    start: int
    stop: int | None
    """None if the speech goes on past the window. If there is nothing to hear, it equals `start`."""
    pauses: Sequence[Span] = ()
    """The gaps within it, in seconds from the window's start."""


def group_segments(bursts: Iterable[SpeechSegment], pause: float = _LONG_PAUSE) -> list[list[SpeechSegment]]:
    """Return the groups of bursts that pauses of `pause` separate, without the groups that are not surely speech."""
    groups: list[list[SpeechSegment]] = []
    for burst in sorted(bursts):
        if not groups or burst.start - groups[-1][-1].end >= pause:
            groups.append([burst])
        elif burst.start > groups[-1][-1].end:
            groups[-1].append(burst)
        else:
            last = groups[-1][-1]
            groups[-1][-1] = SpeechSegment(
                last.start, max(last.end, burst.end), last.sure_seconds + burst.sure_seconds
            )
    return [group for group in groups if sum(burst.sure_seconds for burst in group) >= _SURE_SECONDS]


class SpeechSegmenter:
    """Finds the stretches of one recording in turn."""

    def __init__(self, rate: int, profile: AudioProfile) -> None:
        self._rate = rate
        self._profile = profile
        self._detector = VoiceDetector(rate)
        self._done_until = 0.0
        """Seconds into the recording. Bursts that end by then belong to stretches that are over."""

    def next_stretch(self, window: np.ndarray, position: int, is_last: bool) -> SpeechSamples:
        """Return the first stretch of a window that begins `position` samples into the recording.

        In any window but the last, a stretch that does not begin at 0 is only announced: skip to it, and ask again.
        """
        rate = self._rate
        duration = len(window) / rate
        groups = self._groups(window, position, is_last)
        if not groups:
            skipped = len(window) if is_last else len(window) - round(_UNDECIDED_SECONDS * rate)
            return SpeechSamples(skipped, skipped)

        bursts = groups[0]
        speech = (bursts[0].start, bursts[-1].end)
        first = 0
        last = len(window)
        if self._profile.is_speech:
            speech = sharpen_edges(window, rate, speech)
            if not self._profile.is_padded:
                first, last = signal_range(window, rate)
        start, stop = self._with_margins(speech, (first / rate, last / rate))
        if start and not is_last:
            return SpeechSamples(start, start)
        if not is_last and duration - bursts[-1].end < _LONG_PAUSE:
            return SpeechSamples(0, None, [(one.end, other.start) for one, other in zip(bursts, bursts[1:])])
        self._done_until = position / rate + bursts[-1].end
        return SpeechSamples(start, max(stop, start + 1))

    def _groups(self, window: np.ndarray, position: int, is_last: bool) -> list[list[SpeechSegment]]:
        """Return the groups of bursts that are still to be heard."""
        bursts = self._detector.bursts(window, position, is_last)
        if not self._profile.is_speech:
            bursts += [SpeechSegment(*span, _SURE_SECONDS) for span in changing_sound(window, self._rate)]
        done = self._done_until - position / self._rate
        groups = group_segments(burst for burst in bursts if burst.end > done + 1e-6)
        if self._profile.is_speech:
            groups = [group for group in groups if self._is_convincing(group, window)]
            if not groups and position == 0 and is_last:
                return self._short_sound(window)
        ahead = [[burst for burst in group if burst.end > 0] for group in groups]
        return [group for group in ahead if group]

    def _is_convincing(self, bursts: Sequence[SpeechSegment], window: np.ndarray) -> bool:
        sure_seconds = sum(burst.sure_seconds for burst in bursts)
        seconds = sum(burst.end - burst.start for burst in bursts)
        if sure_seconds >= min(_CONVINCING_SECONDS, _CONVINCING_SHARE * seconds):
            return True
        return stands_out(window, self._rate, (bursts[0].start, bursts[-1].end))

    def _short_sound(self, recording: np.ndarray) -> list[list[SpeechSegment]]:
        """Return the loud part of a short clip as one group, unless the clip is steady."""
        first, last = signal_range(recording, self._rate)
        signal = recording[first:last]
        if len(signal) > _SHORT_CLIP * self._rate or not changing_sound(signal, self._rate):
            return []
        start, end = loud_span(signal, self._rate)
        offset = first / self._rate
        return [[SpeechSegment(offset + start, offset + end, _SURE_SECONDS)]]

    def _with_margins(self, speech: Span, available: Span) -> tuple[int, int]:
        """Return the first sample of the speech with its margins, and the one after the last."""
        profile = self._profile
        harmless = min(_HARMLESS_SHARE * (speech[1] - speech[0]), _LONG_PAUSE)
        start, end = available
        if speech[0] - start > max(profile.longest_lead, profile.usual_lead, harmless):
            start = speech[0] - profile.usual_lead
        if end - speech[1] > max(profile.longest_trail, profile.usual_trail, harmless):
            end = speech[1] + profile.usual_trail
        return round(start * self._rate), round(end * self._rate)


def measure_profile(utterances: Iterable[tuple[np.ndarray, int]]) -> AudioProfile:
    """Return the profile of a corpus, given the samples and the rates of some of its utterances."""
    leads = []
    trails = []
    count = 0
    padded = 0
    for samples, rate in utterances:
        count += 1
        padded += signal_range(samples, rate) != (0, len(samples))
        groups = group_segments(VoiceDetector(rate).bursts(samples, 0, is_last=True))
        if groups:
            start, end = sharpen_edges(samples, rate, (groups[0][0].start, groups[-1][-1].end))
            leads.append(start)
            trails.append(len(samples) / rate - end)
    if not leads or len(leads) < _SPEECH_SHARE * count:
        return AudioProfile(is_speech=False)
    usual_lead, longest_lead = _usual_and_longest(leads)
    usual_trail, longest_trail = _usual_and_longest(trails)
    is_padded = padded > _PADDED_SHARE * count
    return AudioProfile(True, usual_lead, usual_trail, longest_lead, longest_trail, is_padded)


def _usual_and_longest(margins: Sequence[float]) -> tuple[float, float]:
    """Return the median margin, and one that few exceed. The two margins around a long pause never overlap."""
    median, high = np.percentile(margins, [50, 90]).tolist()
    usual = min(max(median, 0.0), _LONG_PAUSE / 4)
    longest = min(high + _MARGIN_TOLERANCE, _LONG_PAUSE)
    return round(usual, 3), round(longest, 3)


def profile_by_vocabulary(speller: Speller) -> AudioProfile:
    """Return the profile of a model with no audio to go by. Only a language's worth of words shows it to be speech."""
    return AudioProfile(is_speech=len(speller.lexicon) >= _WORDS_OF_A_LANGUAGE)
