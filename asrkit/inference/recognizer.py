"""A model at work on whole recordings: the voice detector, the network, a search, and the words' times."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from asrkit.data.audio.silence import normalize_level, without_digital_silence
from asrkit.data.audio.stream import AudioStream
from asrkit.data.features import FeatureConfig
from asrkit.data.numpy_features import numpy_features
from asrkit.decoding.alignment.boundaries import CUE_SECONDS, CUES, boundary_cues, refine_boundaries
from asrkit.decoding.alignment.text_alignment import align_text
from asrkit.decoding.alignment.written_text import spell_text
from asrkit.decoding.biasing.grammar_decoder import GrammarDecoder, GrammarResult, accepted, report_rejections
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.timed.confidences import timed_words
from asrkit.decoding.timed.words import Match, Transcription, Word, shift_match, shift_time, shift_word
from asrkit.inference.loading.source import Source
from asrkit.inference.vad.segmenter import AudioProfile, SpeechSegmenter
from asrkit.inference.windows import elapsed, outputs_by_window, recognize_by_window

_CUE_FEATURES = FeatureConfig(num_mel_bins=24)
_log = logging.getLogger(__name__)


def _cues(samples: np.ndarray, rate: int) -> np.ndarray:
    return boundary_cues(numpy_features(normalize_level(samples, rate), rate, _CUE_FEATURES))


@dataclasses.dataclass(frozen=True, eq=False)
class Recognizer:
    source: Source
    vad: bool = True

    @cached_property
    def own_pipeline(self) -> Pipeline:
        return self.source.pipeline()

    @cached_property
    def _profile(self) -> AudioProfile:
        return self.source.profile()

    @property
    def _lead_seconds(self) -> float:
        """The length of the frames that the token table puts before the network's output."""
        return self.source.table.lead * self.source.frame_seconds

    def _output(self, samples: np.ndarray, rate: int) -> NetworkOutput:
        samples = normalize_level(samples, rate)
        if self.vad and not self._profile.is_padded:
            samples = without_digital_silence(samples, rate)
        output = self.source.network(samples, rate)
        return output._replace(log_probs=self.source.table.arrange(output.log_probs))

    def _speech_finder(self, stream: AudioStream) -> SpeechSegmenter | None:
        return SpeechSegmenter(stream.rate, self._profile) if self.vad else None

    def _refined(self, words: list[Word], cues: np.ndarray) -> list[Word]:
        moved = [shift_word(word, -self._lead_seconds, math.inf) for word in words]
        return refine_boundaries(moved, cues, self.source.speller.by_pieces)

    def words(
        self,
        stream: AudioStream,
        pipeline: Pipeline,
        verify: Callable[[list[Word], NetworkOutput], list[Word]] | None = None,
    ) -> Transcription:
        """Return what `pipeline` finds.

        `verify` revises the words of each window. They then have no tokens, and their acoustic fit as their confidence.
        """
        source = self.source
        unfinished_windows: list[float] = []

        def recognize(samples: np.ndarray) -> list[Word]:
            output = self._output(samples, stream.rate)
            result = pipeline.decode(output, with_lattice=not verify)
            if not result.complete:
                unfinished_windows.append(stream.time)
            words = timed_words(result, output.log_probs, pipeline, source.speller, source.frame_seconds)
            words = self._refined(verify(words, output) if verify else words, _cues(samples, stream.rate))
            return [dataclasses.replace(word, tokens=()) for word in words] if verify else words

        words, skipped = recognize_by_window(stream, recognize, shift_word, self._speech_finder(stream))
        if unfinished_windows:
            _log.warning(
                f"{stream.name}: the search from {unfinished_windows[0]:.0f} s on reached no final state; kept the "
                "best partial path. Try a wider beam."
            )
        return Transcription(words, elapsed(stream), skipped)

    def sentences(self, stream: AudioStream, judge: GrammarDecoder) -> Transcription:
        all_verdicts: list[GrammarResult] = []

        def recognize(samples: np.ndarray) -> list[Match]:
            verdicts = judge.judge(self._output(samples, stream.rate))
            all_verdicts.extend(each._replace(start=stream.time + each.start) for each in verdicts)
            cues = _cues(samples, stream.rate)
            return [
                dataclasses.replace(match, words=tuple(self._refined(list(match.words), cues)))
                for match in accepted(verdicts)
            ]

        matches, skipped = recognize_by_window(stream, recognize, shift_match, self._speech_finder(stream))
        report_rejections(all_verdicts, stream.name)
        words = tuple(word for match in matches for word in match.words)
        return Transcription(words, elapsed(stream), skipped, matches)

    def aligned(self, stream: AudioStream, text: str) -> Transcription:
        source = self.source
        written = spell_text(text, source.speller, stream.name)
        cues_a_frame = round(source.frame_seconds / CUE_SECONDS) * len(CUES)

        def outputs_and_cues(samples: np.ndarray) -> np.ndarray:
            """Return [frames, tokens + `cues_a_frame`]."""
            audible = without_digital_silence(normalize_level(samples, stream.rate), stream.rate)
            log_probs = source.network(audible, stream.rate).log_probs
            cues = _cues(samples, stream.rate)
            filled = cues.take(range(len(log_probs) * cues_a_frame // len(CUES)), axis=0, mode="clip")
            return np.hstack([log_probs, filled.reshape(len(log_probs), cues_a_frame)])

        outputs = outputs_by_window(stream, outputs_and_cues, source.frame_seconds)
        log_probs = source.table.arrange(outputs[:, :-cues_a_frame])
        alignment = align_text(log_probs, written, source.speller, source.frame_seconds, stream.name)
        duration = elapsed(stream)
        cues = outputs[:, -cues_a_frame:].reshape(-1, len(CUES))
        words = [shift_word(word, 0, duration) for word in self._refined(alignment.words, cues)]
        offset = -self._lead_seconds
        gaps = [
            (shift_time(start, offset, duration), shift_time(end, offset, duration))
            for start, end in alignment.gaps
        ]
        return Transcription(tuple(words), duration, tuple(gaps))
