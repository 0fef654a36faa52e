"""Transcribing and aligning recordings with a trained model."""

from __future__ import annotations

import dataclasses
import math
import os
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from asrkit.core.chunk_sizes import DEFAULT_CHUNK_MS
from asrkit.core.errors import AsrkitError
from asrkit.data.audio.source import AudioSource
from asrkit.data.audio.stream import AudioStream
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.timed.words import Transcription
from asrkit.inference.biasing import Biasing, BiasingRequest, own_words
from asrkit.inference.loading.opening import open_source
from asrkit.inference.recognizer import Recognizer
from asrkit.inference.speakers import transcribe_speakers
from asrkit.inference.streams import Stream
from asrkit.lang.grammars.listing import Listed

_AnyPath = str | os.PathLike[str]
_KEPT_REQUESTS = 16
"""So many lists of phrases or grammars stay compiled."""


def _open_audio(audio: Any, sampling_rate: int | None, track: int | None) -> AudioSource:
    if isinstance(audio, str | os.PathLike):
        return AudioSource.of_file(Path(audio), track)
    if sampling_rate is None:
        raise ValueError("sampling_rate is needed when audio is samples, not a path")
    return AudioSource.of_samples(audio, sampling_rate)


def _optional_path(path: _AnyPath | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


class Transcriber:
    """A model, ready for recordings of any length, rate and number of channels.

    Args:
        model: an export's folder, an `exp/` folder, or the name or folder of a Hugging Face CTC model.
        lm: an ARPA file or plain text, in place of the model's own LM. Its graph is compiled once, and cached.
        epoch, avg, data_dir: for an `exp/` folder, as in decode.py.
        runtime: "torch", or for an export "onnx" or "onnx-int8". One that holds only the last uses that.
        lm_scale, word_penalty, blank_penalty, beam, phrase_scale: in place of the model's own.
        vad: whether `transcribe` skips what a voice detector does not take for speech. If not, the model hears
            every sample as it is.
        language: for a Hugging Face model with a vocabulary and an adapter for each, such as "spa".

    Bad files and models raise `asrkit.core.AsrkitError`.
    """

    def __init__(
        self,
        model: _AnyPath,
        lm: _AnyPath | None = None,
        *,
        epoch: int | str | None = None,
        avg: int = 1,
        data_dir: _AnyPath | None = None,
        runtime: str = "torch",
        lm_scale: float | None = None,
        word_penalty: float | None = None,
        blank_penalty: float | None = None,
        beam: float | None = None,
        vad: bool = True,
        language: str | None = None,
        phrase_scale: float | None = None,
    ) -> None:
        scales = {
            "lm_scale": lm_scale,
            "word_penalty": word_penalty,
            "blank_penalty": blank_penalty,
            "phrase_scale": phrase_scale,
        }
        self._scales = {name: value for name, value in scales.items() if value is not None}
        if not all(map(math.isfinite, self._scales.values())) or not (beam is None or beam > 0) or avg < 1:
            raise ValueError("the scales must be finite, and beam and avg positive")
        self._beam = beam
        epoch_name = None if epoch is None else str(epoch)
        self._source = open_source(
            os.fspath(model),
            _optional_path(lm),
            epoch_name,
            avg,
            _optional_path(data_dir),
            runtime,
            language,
            self._scales,
        )
        self._own_words = lru_cache(_KEPT_REQUESTS)(self._compile)
        self._recognizer = Recognizer(self._source, vad)

    def transcribe(
        self,
        audio: Any,
        sampling_rate: int | None = None,
        *,
        phrases: Listed | None = None,
        grammar: Listed | None = None,
        spot: bool = False,
        min_confidence: float | None = None,
        audio_track: int | None = None,
    ) -> Transcription:
        """Return the words of a file, or of an array of samples, with their times and confidences.

        Channels that carry different speech are transcribed one by one, and each word then has its `channel`.

        Args:
            phrases: a file or a list of words and phrases to favour, which the lexicon need not have.
            grammar: a file or a list of all that may be said, or JSGF. Anything else gives no words.
            spot: return only the phrases, or the grammar's sentences, wherever they stand in running speech.
            min_confidence: from 0 to 1. A sentence or a spotted phrase with less is left out.
            audio_track: counted from 1, in place of the file's default one.
        """
        own = self._own_words(BiasingRequest.of(phrases, grammar, spot, min_confidence))

        def recognize(stream: AudioStream) -> Transcription:
            if own.judge:
                return self._recognizer.sentences(stream, own.judge)
            heard = self._recognizer.words(stream, own.pipeline)
            if own.finder is None:
                return heard
            found, _ = own.finder.find(heard.words)
            return dataclasses.replace(heard, words=found.words, matches=found.matches if spot else None)

        if isinstance(audio, AudioStream):
            return recognize(audio)
        return transcribe_speakers(_open_audio(audio, sampling_rate, audio_track), recognize)

    def stream(
        self,
        sampling_rate: int,
        chunk_ms: int = DEFAULT_CHUNK_MS,
        *,
        phrases: Listed | None = None,
        grammar: Listed | None = None,
        spot: bool = False,
        min_confidence: float | None = None,
    ) -> Stream:
        """Return a recogniser of live audio, for a model that was trained with `--streaming`.

        It works on the longest chunks that the model can take within `chunk_ms`. Streams share the model and
        nothing else. They do without an export's second pass. The other arguments
        are those of `transcribe`.
        """
        source = self._source
        if source.chunks is None:
            raise AsrkitError("a Hugging Face model cannot stream. Leave out --chunk-ms.")
        network = source.chunks(chunk_ms)
        own = self._own_words(BiasingRequest.of(phrases, grammar, spot, min_confidence))
        vad = self._recognizer.vad and source.profile().is_speech
        decoder = own.live(source.speller, source.frame_seconds)
        return Stream(network, decoder, sampling_rate, own.finds_matches, vad)

    def align(
        self, audio: Any, text: str, sampling_rate: int | None = None, *, audio_track: int | None = None
    ) -> Transcription:
        """Return the words of `text`, as they are written there, with their times in the audio."""
        if not isinstance(audio, AudioStream):
            audio = AudioStream(_open_audio(audio, sampling_rate, audio_track))
        return self._recognizer.aligned(audio, text)

    def _compile(self, request: BiasingRequest) -> Biasing:
        source = self._source
        pipeline = self._pipeline
        if request.boosts and "phrase_scale" not in self._scales:
            pipeline = pipeline.with_scales({"phrase_scale": source.phrase_scale()})
        return own_words(request, pipeline, source.speller, source.frame_seconds)

    @cached_property
    def _pipeline(self) -> Pipeline:
        """The model's own, with the scales and the beam that were given in place of its own, in both passes."""
        pipeline = self._source.pipeline()
        scales = dict(self._scales)
        if "lm_scale" in scales:
            scales["rescoring_scale"] = scales["lm_scale"]
        if "word_penalty" in scales:
            scales["rescoring_penalty"] = scales["word_penalty"]
        config = dataclasses.replace(pipeline.config, beam=self._beam or pipeline.config.beam)
        return dataclasses.replace(pipeline.with_scales(scales), config=config)
