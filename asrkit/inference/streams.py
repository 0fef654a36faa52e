"""Recognising audio while it arrives."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from asrkit.data.audio.stream import AudioStream
from asrkit.data.features import FRAME_SHIFT, LiveChunk, LiveFeatures
from asrkit.decoding.live import Live, Settled
from asrkit.decoding.timed.words import Match, Transcription, Word, shift_match, shift_word
from asrkit.inference.model_parts import Network
from asrkit.inference.vad import Chunk, SpeechGate


class Stream:
    """A recogniser of live audio, from `Transcriber.stream`. The words do not depend on the size of the blocks.

    Its memory grows only by the settled words. For a stream of hours, take those out with `take_settled`.
    """

    def __init__(
        self,
        network: Network,
        chunk_frames: int,
        decoder: Live,
        sampling_rate: int,
        finds_matches: bool = False,
        vad: bool = False,
    ) -> None:
        """With `vad`, only the chunks that the voice activity detector takes for speech go to the network."""
        AudioStream.of_samples([0.0], sampling_rate)  # checks the rate
        self._network = network
        self._chunk_frames = chunk_frames
        self._decoder = decoder
        self._rate = int(sampling_rate)
        self._features = LiveFeatures(network.features, self._rate, chunk_frames, network.compute_features)
        self._state: Any = None
        self._gate = SpeechGate(self._rate) if vad else None
        self._num_samples = 0
        self._num_frames = 0
        self._decoded_until = 0.0
        self._skipped = 0.0
        """Seconds of non-speech that were not decoded. The decoder's times are early by this much."""
        self._settled: list[Settled] = []
        self._settled_words: list[Word] = []
        self._matches: list[Match] = []
        self._finds_matches = finds_matches
        self._is_finished = False

    def accept(self, samples: Any) -> Transcription:
        """Take [samples] or [samples, channels], and return all words so far. The last words may still change."""
        if self._is_finished:
            raise ValueError("the stream has finished. Begin another with Transcriber.stream")
        for block in AudioStream.of_samples(samples, self._rate, channels_last=True).blocks():
            self._num_samples += len(block)
            if self._gate:
                self._gate.accept(block)
            self._recognize(self._features.accept(block))
        return self._transcription()

    def finish(self) -> Transcription:
        """Return the words after the last sample, all of them settled."""
        if not self._is_finished:
            self._is_finished = True
            self._recognize(self._features.finish())
            self._keep(self._decoder.end_utterance())
        return self._transcription()

    def take_settled(self) -> list[Settled]:
        """Remove and return the words that have settled since the last call, with the ends of utterances."""
        taken = self._settled
        self._settled = []
        self._settled_words = []
        self._matches = []
        return taken

    @property
    def _duration(self) -> float:
        return math.floor(1000 * self._num_samples / self._rate) / 1000

    def _recognize(self, chunks: Iterable[LiveChunk]) -> None:
        for live in chunks:
            start = self._num_frames * FRAME_SHIFT
            self._num_frames += len(live.features)
            end = self._num_frames * FRAME_SHIFT
            admitted = (
                self._gate.admit(live, start, end) if self._gate else [Chunk(live.features, start, end)]
            )
            for chunk in admitted:
                if chunk is None:  # a long pause
                    self._keep(self._decoder.end_utterance())
                    self._state = None  # in training too, each utterance starts from an empty state
                else:
                    self._decode(chunk)

    def _decode(self, chunk: Chunk) -> None:
        self._skipped += chunk.start - self._decoded_until
        self._decoded_until = chunk.end
        output, self._state = self._network.run_chunk(chunk.features, self._chunk_frames, self._state)
        self._keep(self._decoder.advance(output))

    def _keep(self, settled: Settled) -> None:
        if settled.words or settled.ends_utterance:
            words = tuple(shift_word(word, self._skipped, self._duration) for word in settled.words)
            matches = tuple(shift_match(match, self._skipped, self._duration) for match in settled.matches)
            self._settled.append(Settled(words, settled.ends_utterance, matches))
            self._matches += matches
            self._settled_words += words

    def _transcription(self) -> Transcription:
        unsettled = (shift_word(word, self._skipped, self._duration) for word in self._decoder.unsettled)
        words = (*self._settled_words, *unsettled)
        return Transcription(
            words, self._duration, matches=tuple(self._matches) if self._finds_matches else None
        )
