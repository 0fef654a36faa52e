"""Transcribing, streaming and aligning recordings. It adds voice activity, long audio and biasing to a `Model`."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.chunk_sizes import DEFAULT_CHUNK_MS
from asrkit.core.errors import AsrkitError
from asrkit.data.audio.levels import fill_digital_silence, normalize_level
from asrkit.data.audio.stream import AudioSource, AudioStream
from asrkit.decoding.alignment.boundaries import CUE_SECONDS, CUES
from asrkit.decoding.alignment.text_alignment import align_text, spell_text
from asrkit.decoding.biasing.grammar_decoder import (
    DEFAULT_MIN_CONFIDENCE,
    GrammarDecoder,
    GrammarResult,
    LiveGrammarDecoder,
    accepted_matches,
    report_rejections,
)
from asrkit.decoding.biasing.phrases import LivePhraseSpotter, PhraseSpotter, with_phrases
from asrkit.decoding.biasing.written import build_grammar_decoder, build_spotter
from asrkit.decoding.ctc_decoder import with_lm
from asrkit.decoding.live import Live, LiveDecoder
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.search.graph_search import Scales
from asrkit.decoding.timed.words import Match, Transcription, Word, shift_match, shift_time, shift_word
from asrkit.inference.exported import fastest_runtime
from asrkit.inference.letters import alignment_model
from asrkit.inference.model import Model
from asrkit.inference.model_parts import Capability, audio_cues
from asrkit.inference.streams import Stream
from asrkit.inference.vad import AudioProfile, SpeechSegmenter
from asrkit.inference.windows import (
    Pending,
    Window,
    WindowQueue,
    elapsed,
    outputs_by_window,
    recognize_by_window,
    submit_speakers,
)
from asrkit.lang.grammars.grammar import Grammar, ListInput, ListSource, read_list_source
from asrkit.lang.grammars.jsgf import jsgf_grammar
from asrkit.lang.grammars.jsgf_syntax import is_jsgf
from asrkit.lang.grammars.phrase_lists import phrase_grammar, read_phrases
from asrkit.lang.lexicon.tokenizer import Tokenizer

_AnyPath = str | os.PathLike[str]
_Verify = Callable[[list[Word], NetworkOutput], list[Word]]
_CACHED_REQUESTS = 16
"""How many compiled lists of phrases or grammars are kept."""
_log = logging.getLogger(__name__)


class BiasingRequest(NamedTuple):
    """The `phrases`, `grammar`, `spot` and `min_confidence` of a call, checked and with their files read."""

    phrases: ListSource | None
    grammar: ListSource | None
    spot: bool
    min_confidence: float | None

    @classmethod
    def of(
        cls, phrases: ListInput | None, grammar: ListInput | None, spot: bool, min_confidence: float | None
    ) -> BiasingRequest:
        if phrases is not None and grammar is not None:
            raise AsrkitError(
                "phrases extend the model's vocabulary, and a grammar replaces it. Give one of the two."
            )
        if spot and phrases is None and grammar is None:
            raise AsrkitError("spot needs something to find. Give phrases or a grammar.")
        if min_confidence is not None and not (spot or grammar is not None):
            raise AsrkitError("min_confidence applies to a grammar, or to spotting. Leave it out.")
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise AsrkitError(f"min_confidence must be from 0 to 1, not {min_confidence}.")
        return cls(
            None if phrases is None else read_list_source(phrases, "phrases"),
            None if grammar is None else read_list_source(grammar, "grammar"),
            spot,
            min_confidence,
        )

    @property
    def boosts(self) -> bool:
        return self.phrases is not None or self.spot


PLAIN_REQUEST = BiasingRequest(None, None, False, None)


class _Biasing(NamedTuple):
    """A compiled `BiasingRequest`."""

    pipeline: Pipeline
    spotter: PhraseSpotter | None = None
    grammar_decoder: GrammarDecoder | None = None


def read_grammar(listing: ListSource, tokenizer: Tokenizer, as_odds: bool = False) -> Grammar | None:
    """Return the acceptor of JSGF or of a list of phrases; None for a list that is empty."""
    if is_jsgf(listing):
        return jsgf_grammar(listing, tokenizer)
    phrases = read_phrases(listing, tokenizer, as_odds)
    return phrase_grammar(phrases, as_odds) if phrases else None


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
        model: a `Model`, or what `Model.load` takes: an export, an `exp/` folder, a checkpoint, or the name or
            folder of a Hugging Face model.
        lm: an ARPA file or plain text, in place of the model's own LM. Its graph is compiled once, and cached.
        epoch, avg, data_dir, language, needs: as for `Model.load`.
        runtime: likewise, but by default it is "onnx" for a small export on a CPU, since that starts sooner.
        lm_scale, word_penalty, blank_penalty, beam, phrase_scale: in place of the model's own.
        vad: whether `transcribe` skips what the voice activity detector does not take for speech. If not, the
            network gets every sample unchanged.

    Bad files and models raise `asrkit.core.AsrkitError`.
    """

    def __init__(
        self,
        model: Model | _AnyPath,
        lm: _AnyPath | None = None,
        *,
        epoch: int | str | None = None,
        avg: int = 1,
        data_dir: _AnyPath | None = None,
        runtime: str | None = None,
        lm_scale: float | None = None,
        word_penalty: float | None = None,
        blank_penalty: float | None = None,
        beam: float | None = None,
        vad: bool = True,
        language: str | None = None,
        phrase_scale: float | None = None,
        needs: Sequence[Capability] = (),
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
        self._lm = _optional_path(lm)
        if self._lm and not self._lm.is_file():
            raise AsrkitError(f"{lm}: there is no such file. Give the LM as an ARPA file or as plain text.")
        needs = ["transcription", *needs]
        if lm or beam or self._scales:
            needs.append("frame scores")
        if not isinstance(model, Model):
            model = Model.load(
                os.fspath(model),
                epoch=epoch,
                avg=avg,
                data_dir=_optional_path(data_dir),
                runtime=runtime or fastest_runtime(os.fspath(model)),
                language=language,
                needs=needs,
            )
        elif (epoch, avg, data_dir, language) != (None, 1, None, None) or runtime not in (None, "torch"):
            raise ValueError(
                "epoch, avg, data_dir, runtime and language choose what is loaded. Give them to Model.load"
            )
        model.require(*needs)
        if "frame scores" in model.capabilities:
            _ = model.tokenizer  # a missing lexicon is one error now, not one for each recording
        self.model = model
        self._vad = vad
        self._pipeline: Pipeline | None = None
        self._tuned: Pipeline | None = None
        """The model's own pipeline after tuning, from which the phrase scale is tuned."""
        self._compile = lru_cache(_CACHED_REQUESTS)(self._compile_request)

    def transcribe(
        self,
        audio: Any,
        sampling_rate: int | None = None,
        *,
        phrases: ListInput | None = None,
        grammar: ListInput | None = None,
        spot: bool = False,
        min_confidence: float | None = None,
        audio_track: int | None = None,
    ) -> Transcription:
        """Return the words of a file, or of an array of samples, with their times and confidences.

        Channels that carry different speech are transcribed one by one, and each word then has its `channel`.

        Args:
            phrases: a file or a list of words and phrases to favour, which the lexicon need not have.
            grammar: a file or a list of all sentences that may be said, or JSGF. Anything else gives no words.
            spot: return only the phrases, or the grammar's sentences, wherever they occur in running speech.
            min_confidence: from 0 to 1. A sentence or a spotted phrase with a lower confidence is left out.
            audio_track: counted from 1, in place of the file's default one.
        """
        submit = self.start_batch(BiasingRequest.of(phrases, grammar, spot, min_confidence))
        if isinstance(audio, AudioStream):
            return submit(audio)()
        return submit_speakers(_open_audio(audio, sampling_rate, audio_track), submit)()

    def start_batch(self, request: BiasingRequest = PLAIN_REQUEST) -> Callable[[AudioStream], Pending]:
        """Return a function that reads one channel of a recording, and queues it for the network.

        Recordings that are all submitted before any result is asked for share their batches.
        """
        if not ("frame scores" in self.model.capabilities or request.phrases or request.grammar):
            return self._submit_without_search
        pipeline, spotter, grammar_decoder = self._compile(request)
        if grammar_decoder:
            return partial(self._submit_to_grammar, grammar_decoder)
        queue = self._search_queue(pipeline)
        if spotter is None:
            return partial(self._submit, queue)

        def find_phrases(pending: Pending) -> Transcription:
            transcription = pending()
            found, _ = spotter.find(transcription.words)
            matches = found.matches if request.spot else None
            return dataclasses.replace(transcription, words=found.words, matches=matches)

        return lambda stream: partial(find_phrases, self._submit(queue, stream))

    @cached_property
    def aligner(self) -> Transcriber:
        """The transcriber whose CTC scores align a text: this one, unless the model aligns by letters."""
        model = alignment_model(self.model)
        return self if model is self.model else Transcriber(model, vad=self._vad)

    def stream(
        self,
        sampling_rate: int,
        chunk_ms: int = DEFAULT_CHUNK_MS,
        *,
        phrases: ListInput | None = None,
        grammar: ListInput | None = None,
        spot: bool = False,
        min_confidence: float | None = None,
    ) -> Stream:
        """Return a recogniser of live audio, for a model that was trained with `--streaming`.

        It uses the longest chunks of at most `chunk_ms` that the model takes. Streams are independent of each other,
        and run no second pass. The other arguments are those of `transcribe`.
        """
        self.model.require("streaming")
        network = self.model.network
        chunk_frames = network.chunk_frames(chunk_ms)
        biasing = self._compile(BiasingRequest.of(phrases, grammar, spot, min_confidence))
        decoder = LiveDecoder(biasing.pipeline, self.model.tokenizer, network.frame_seconds)
        live: Live = decoder
        if biasing.grammar_decoder:
            live = LiveGrammarDecoder(decoder, biasing.grammar_decoder, network.frame_seconds)
        elif biasing.spotter:
            live = LivePhraseSpotter(decoder, biasing.spotter)
        finds_matches = spot or biasing.grammar_decoder is not None
        return Stream(
            network, chunk_frames, live, sampling_rate, finds_matches, self._vad and self._profile.is_speech
        )

    def align(
        self, audio: Any, text: str, sampling_rate: int | None = None, *, audio_track: int | None = None
    ) -> Transcription:
        """Return the words of `text`, as they are written there, with their times in the audio."""
        if self.aligner is not self:
            return self.aligner.align(audio, text, sampling_rate, audio_track=audio_track)
        is_open = isinstance(audio, AudioStream)
        stream = audio if is_open else AudioStream(_open_audio(audio, sampling_rate, audio_track))
        network = self.model.network
        tokenizer = self.model.tokenizer
        written = spell_text(text, tokenizer, stream.name)
        cues_per_frame = round(network.frame_seconds / CUE_SECONDS) * len(CUES)

        def outputs_and_cues(samples: np.ndarray) -> np.ndarray:
            """Return [frames, tokens + `cues_per_frame`], so that both are cut at the same windows."""
            audible = fill_digital_silence(normalize_level(samples, stream.rate), stream.rate)
            log_probs = network.compute_output(audible, stream.rate).log_probs
            cues = audio_cues(samples, stream.rate)
            filled = cues.take(range(len(log_probs) * cues_per_frame // len(CUES)), axis=0, mode="clip")
            return np.hstack([log_probs, filled.reshape(len(log_probs), cues_per_frame)])

        outputs = outputs_by_window(stream, outputs_and_cues, network.frame_seconds)
        log_probs = network.table.arrange(outputs[:, :-cues_per_frame])
        alignment = align_text(log_probs, written, tokenizer, network.frame_seconds, stream.name)
        duration = elapsed(stream)
        cues = outputs[:, -cues_per_frame:].reshape(-1, len(CUES))
        words = [shift_word(word, 0, duration) for word in self._refine_times(alignment.words, cues)]
        offset = -self._lead_seconds
        gaps = [
            (shift_time(start, offset, duration), shift_time(end, offset, duration))
            for start, end in alignment.gaps
        ]
        return Transcription(tuple(words), duration, tuple(gaps))

    def prepare_pipeline(self) -> Pipeline:
        """Return the model's pipeline with this transcriber's LM, scales and beam.

        The first call loads the graph. For an `exp/` folder it also tunes the scales, unless all were given.
        """
        if self._pipeline is None:
            pipeline = self.model.build_pipeline()
            if not self._scales.keys() >= set(Scales._fields):
                pipeline = self._tuned = self.model.tune(pipeline)
            self._pipeline = self._override(pipeline)
        return self._pipeline

    def _override(self, pipeline: Pipeline) -> Pipeline:
        if self._lm:
            pipeline = with_lm(pipeline, self._lm, self.model.tokenizer)
        scales = dict(self._scales)
        if "lm_scale" in scales:
            scales["rescoring_scale"] = scales["lm_scale"]
        if "word_penalty" in scales:
            scales["rescoring_penalty"] = scales["word_penalty"]
        config = dataclasses.replace(pipeline.config, beam=self._beam or pipeline.config.beam)
        return dataclasses.replace(pipeline.with_scales(scales), config=config)

    def _compile_request(self, request: BiasingRequest) -> _Biasing:
        pipeline = self.prepare_pipeline()
        listing = request.phrases or request.grammar
        if listing is None:
            return _Biasing(pipeline)
        tokenizer = self.model.tokenizer
        grammar = read_grammar(listing, tokenizer, as_odds=not request.boosts)
        if grammar is None and (request.spot or request.grammar):
            raise AsrkitError(
                f"{listing.name} has no phrase, so nothing could be found. Write one on each line."
            )
        if grammar is None:
            return _Biasing(pipeline)
        if not request.boosts:
            self.model.require("alignment")  # the rejection test aligns each sentence
            threshold = DEFAULT_MIN_CONFIDENCE if request.min_confidence is None else request.min_confidence
            network = self.model.network
            decoder = build_grammar_decoder(
                grammar, pipeline, tokenizer, network.frame_seconds, threshold, network.time_words
            )
            return _Biasing(pipeline, grammar_decoder=decoder)
        if "phrase_scale" not in pipeline.given_scales and self._tuned:
            scale = self.model.tune_phrase_scale(self._tuned).scales["phrase_scale"]
            pipeline = pipeline.with_scales({"phrase_scale": scale})
        spotter = build_spotter(grammar, tokenizer, request.spot, request.min_confidence or 0.0)
        return _Biasing(with_phrases(pipeline, grammar, tokenizer), spotter)

    def decode(
        self,
        stream: AudioStream,
        pipeline: Pipeline,
        verify: _Verify | None = None,
    ) -> Transcription:
        """Return the words that `pipeline` finds in one channel of audio.

        `verify` may revise the words of each window. They then have no tokens, and their confidence is their
        acoustic fit.
        """
        return self._submit(self._search_queue(pipeline, verify), stream)()

    def _submit(self, queue: WindowQueue[Word], stream: AudioStream) -> Pending:
        words, skipped = recognize_by_window(stream, queue, shift_word, self._new_segmenter(stream))
        duration = elapsed(stream)
        return lambda: Transcription(words(), duration, skipped)

    def _search_queue(self, pipeline: Pipeline, verify: _Verify | None = None) -> WindowQueue[Word]:
        network = self.model.network
        unfinished_recordings = set()

        def finish(window: Window, output: NetworkOutput, result: DecodeResult) -> list[Word]:
            if not result.complete and window.recording not in unfinished_recordings:
                unfinished_recordings.add(window.recording)
                _log.warning(
                    f"{window.recording}: the search from {window.start:.0f} s on reached no final state; kept the "
                    "best partial path. Try a wider beam."
                )
            words = network.time_words(result, output, pipeline, self.model.tokenizer)
            words = verify(words, output) if verify else words
            words = self._refine_times(words, audio_cues(window.samples, window.rate))
            return [dataclasses.replace(word, tokens=()) for word in words] if verify else words

        def recognize(windows: Sequence[Window]) -> list[list[Word]]:
            outputs = self._compute_outputs(windows)
            return list(map(finish, windows, outputs, pipeline.decode_all(outputs, with_lattice=not verify)))

        return WindowQueue(recognize, network.batch_seconds)

    def _submit_to_grammar(self, decoder: GrammarDecoder, stream: AudioStream) -> Pending:
        all_results: list[GrammarResult] = []

        def match_sentences(window: Window, output: NetworkOutput) -> list[Match]:
            results = decoder.decode(output)
            all_results.extend(each._replace(start=window.start + each.start) for each in results)
            cues = audio_cues(window.samples, window.rate)
            return [
                dataclasses.replace(match, words=tuple(self._refine_times(list(match.words), cues)))
                for match in accepted_matches(results)
            ]

        def recognize(windows: Sequence[Window]) -> list[list[Match]]:
            return list(map(match_sentences, windows, self._compute_outputs(windows)))

        queue = WindowQueue(recognize, self.model.network.batch_seconds)
        finish, skipped = recognize_by_window(stream, queue, shift_match, self._new_segmenter(stream))
        matches = finish()
        report_rejections(all_results, stream.name)
        words = tuple(word for match in matches for word in match.words)
        return partial(Transcription, words, elapsed(stream), skipped, matches)

    def _submit_without_search(self, stream: AudioStream) -> Pending:
        transcription = self.model.network.transcribe_recording(
            stream, self._new_segmenter(stream), self._condition
        )
        return lambda: transcription

    @cached_property
    def _profile(self) -> AudioProfile:
        return self.model.language.audio_profile()

    def _new_segmenter(self, stream: AudioStream) -> SpeechSegmenter | None:
        return SpeechSegmenter(stream.rate, self._profile) if self._vad else None

    def _condition(self, samples: np.ndarray, rate: int) -> np.ndarray:
        """Return the samples at a usual level, and without digital silence unless the model was trained on that."""
        samples = normalize_level(samples, rate)
        return fill_digital_silence(samples, rate) if self._vad and not self._profile.is_padded else samples

    def _compute_outputs(self, windows: Sequence[Window]) -> list[NetworkOutput]:
        network = self.model.network
        outputs = network.compute_outputs(
            [(self._condition(each.samples, each.rate), each.rate) for each in windows]
        )
        if "alignment" not in network.capabilities or network.aligns_by_letters:  # only its search reads them
            return outputs
        return [output._replace(log_probs=network.table.arrange(output.log_probs)) for output in outputs]

    @property
    def _lead_seconds(self) -> float:
        """The length of the frames that `TokenTable.arrange` puts before the network's output."""
        return self.model.network.table.lead * self.model.network.frame_seconds

    def _refine_times(self, words: list[Word], cues: np.ndarray) -> list[Word]:
        moved = [shift_word(word, -self._lead_seconds, math.inf) for word in words]
        return self.model.network.refine_times(moved, cues, self.model.tokenizer)
