"""Transcribing and aligning recordings with a trained model."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
import unicodedata
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from asrkit.data.audio.silence import without_digital_silence
from asrkit.data.audio.stream import AudioStream
from asrkit.decoding.alignment.forced import align_text, spell_text
from asrkit.decoding.timed.words import Transcription, Word, placed
from asrkit.decoding.word_finder import WordFinder
from asrkit.inference.loading.sources import open_source
from asrkit.inference.windows import outputs_by_window, words_by_window

_AnyPath = str | os.PathLike[str]
_log = logging.getLogger(__name__)


def _stream(audio: Any, sampling_rate: int | None) -> AudioStream:
    if isinstance(audio, AudioStream):
        return audio
    if isinstance(audio, str | os.PathLike):
        return AudioStream.open(Path(audio))
    if sampling_rate is None:
        raise ValueError("sampling_rate is needed when audio is samples, not a path")
    return AudioStream.of_samples(audio, sampling_rate)


def _duration(stream: AudioStream) -> float:
    return math.floor(1000 * stream.time) / 1000


class Transcriber:
    """A model, ready for recordings of any length, rate and number of channels.

    Args:
        model: an export's folder, an `exp/` folder, or the name or folder of a Hugging Face CTC model.
        lm: an ARPA file or plain text, in place of the model's own LM. Its graph is compiled once, and cached.
        epoch, avg, data_dir: for an `exp/` folder, as in decode.py.
        runtime: "torch", or for an export "onnx" or "onnx-int8".
        lm_scale, word_penalty, blank_penalty, beam: in place of the model's own.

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
    ) -> None:
        scales = {"lm_scale": lm_scale, "word_penalty": word_penalty, "blank_penalty": blank_penalty}
        self._scales, self._beam = {name: value for name, value in scales.items() if value is not None}, beam
        if not all(map(math.isfinite, self._scales.values())) or not (beam is None or beam > 0) or avg < 1:
            raise ValueError("the scales must be finite, and beam and avg positive")
        lm_path, data_path = (None if path is None else Path(path).expanduser() for path in (lm, data_dir))
        chosen = None if epoch is None else str(epoch)
        self._source = open_source(os.fspath(model), lm_path, chosen, avg, data_path, runtime)
        self._lead_seconds = self._source.table.lead * self._source.frame_seconds

    @cached_property
    def _finder(self) -> WordFinder:
        finder = self._source.finder()
        config = dataclasses.replace(finder.config, beam=self._beam or finder.config.beam)
        if finder.rescoring:
            rescorer, weights = finder.rescoring
            weights = weights._replace(
                rescoring_scale=self._scales.get("lm_scale", weights.rescoring_scale),
                rescoring_penalty=self._scales.get("word_penalty", weights.rescoring_penalty),
            )
            finder = dataclasses.replace(finder, rescoring=(rescorer, weights))
        return dataclasses.replace(finder, config=config, scales=finder.scales._replace(**self._scales))

    def _outputs(self, samples: np.ndarray, rate: int) -> np.ndarray:
        return self._source.network(without_digital_silence(samples, rate), rate)

    def transcribe(self, audio: Any, sampling_rate: int | None = None) -> Transcription:
        """Return the words of a file, or of an array of samples, with their times and confidences."""
        finder, source, stream, partial = self._finder, self._source, _stream(audio, sampling_rate), []

        def recognize(samples: np.ndarray) -> list[Word]:
            words, complete = finder(
                source.table.arrange(self._outputs(samples, stream.rate)), source.frame_seconds
            )
            partial.extend([] if complete else [stream.time])
            return [placed(word, -self._lead_seconds, math.inf) for word in words]

        words = tuple(words_by_window(stream, recognize))
        if partial:
            _log.warning(
                f"{stream.name}: the search from {partial[0]:.0f} s on reached no final state; kept the best partial "
                "path. Try a wider beam."
            )
        return Transcription(words, _duration(stream))

    def align(self, audio: Any, text: str, sampling_rate: int | None = None) -> Transcription:
        """Return the words of `text`, as they are written there, with their times in the audio."""
        source, stream = self._source, _stream(audio, sampling_rate)
        words = spell_text(unicodedata.normalize("NFC", text), source.speller, stream.name)
        x = outputs_by_window(
            stream, lambda samples: self._outputs(samples, stream.rate), source.frame_seconds
        )
        timed = align_text(source.table.arrange(x), words, source.speller, source.frame_seconds, stream.name)
        end = _duration(stream)
        return Transcription(tuple(placed(word, -self._lead_seconds, end) for word in timed), end)
