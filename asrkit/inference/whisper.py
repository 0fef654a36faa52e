"""OpenAI's Whisper. CTranslate2 transcribes with it, and asrkit trains its encoder.

Whisper invents text where there is no speech, and may loop or stop early. So it hears only what the voice detector
passes, and a window that goes wrong is decoded again in parts. Transcribing imports torch only to convert the weights,
once, or to choose a GPU.
"""

from __future__ import annotations

import itertools
import logging
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import rfft

from asrkit.core.cache import cached, user_cache_folder
from asrkit.core.errors import AsrkitError, some
from asrkit.core.machine import num_threads
from asrkit.data.audio.resampling import resample
from asrkit.data.audio.stream import AudioStream
from asrkit.decoding.timed.words import Transcription, Word, shift_time, shift_word
from asrkit.inference.downloads import fetch_files, fetch_weights, folder_with
from asrkit.inference.model_parts import Network
from asrkit.inference.packing import Piece, pack, speech_pieces, unpack
from asrkit.inference.vad import SpeechSegmenter
from asrkit.inference.windows import elapsed
from asrkit.lang.text.scripts import is_unspaced

if TYPE_CHECKING:
    from asrkit.inference.huggingface import PretrainedEncoder

_RATE = 16000
_HOP, _FFT = 160, 400
"""In samples."""
_WINDOW_SECONDS = 30
_FRAME_SECONDS = 0.02
_ENGLISH_VOCABULARY = 51864
"""The size of an English-only model's vocabulary. A multilingual one is larger."""
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_SLOW_TOKENIZER_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")
_MOST_WINDOWS = 8
_BATCH_BYTES = 2**30
"""A decoder's step costs little more for a batch of windows than for one, but each window takes memory."""

_MOST_TOKENS = 220
"""The decoder is stopped soon after this many tokens, so a longer text is unfinished."""
_MOST_COMPRESSION = 2.4
"""A text that zlib shrinks by more than this factor is a loop."""
_NO_SPEECH = 0.6
_UNSURE = -1.0
"""A window has no speech if the model gives that this probability, and its text this mean log probability."""
_CALIBRATION = 0.5
"""A word's confidence is its tokens' probability to this power, since other spellings of it are right too."""
_INVENTED_IN_DOUBT = 0.6
_INVENTED_IN_A_MOMENT = 0.25
"""The geometric mean of the confidences that words need in a doubtful piece, and in under a second of speech."""
_SWITCH_LANGUAGE = 0.8
"""The probability at which a window's detected language replaces that of the window before."""
_SHORTEST_SPLIT = 3.0
_MISSED_SECONDS = 1.0
"""This much speech without a word is decoded again by itself."""
_log = logging.getLogger(__name__)


def whisper_features(samples: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Return log mel features, [bins, 3000], of up to 30 s at 16 kHz. `filters` is [frequencies, bins]."""
    padded = np.zeros(_WINDOW_SECONDS * _RATE, np.float32)
    padded[: len(samples)] = samples[: len(padded)]
    frames = sliding_window_view(np.pad(padded, _FFT // 2, "reflect"), _FFT)[::_HOP][:-1]
    spectrum = rfft(frames * np.hanning(_FFT + 1)[:-1].astype(np.float32))
    mel = np.log10(np.maximum(filters.T @ (spectrum.real**2 + spectrum.imag**2).T, 1e-10))
    return np.maximum(mel, mel.max() - 8) / 4 + 1


class WhisperNetwork(Network):
    """The family of the model type whisper. The weights are read when they are first used, for either purpose."""

    token_set = "char"
    tokens: Sequence[str] = ()

    def __init__(self, name: str, config: Mapping[str, Any], language: str | None) -> None:
        super().__init__(name)
        self.language = language and language.replace("_", "-").partition("-")[0].lower()
        self.detected: set[str] = set()
        """The languages that have been detected and logged."""
        # Of one window's keys and values, in float32.
        cache_bytes = 2 * config.get("decoder_layers", 4) * 1500 * config.get("d_model", 384) * 4
        self._batch_size = min(_MOST_WINDOWS, max(1, _BATCH_BYTES // cache_bytes))
        vocabulary = config.get("vocab_size", _ENGLISH_VOCABULARY + 1)
        self.is_multilingual = vocabulary > _ENGLISH_VOCABULARY
        is_classifier = "WhisperForAudioClassification" in (config.get("architectures") or ())
        self.capabilities = frozenset() if language else frozenset({"training"})
        if vocabulary >= _ENGLISH_VOCABULARY and not is_classifier:
            self.capabilities |= {"transcription"}
        self.reasons = {
            "transcription": f"{name} lacks Whisper's decoder. Fine-tune it with train.py --init-from.",
            "training": f"{name} has one encoder for all languages. Leave out --init-language.",
            "streaming": f"{name} hears 30 s at a time, and cannot stream. Leave out --chunk-ms.",
        }

    def load_weights(self) -> None:
        if self.language and "transcription" in self.capabilities and self.language not in self.languages:
            raise AsrkitError(
                f'{self.name} has no language "{self.language}". Give its code: {some(self.languages, 12)}.'
            )

    @cached_property
    def _tokenizer_folder(self) -> Path:
        folder = fetch_files(self.name, _TOKENIZER_FILES)
        if not (folder / "tokenizer.json").is_file():
            fetch_files(self.name, _SLOW_TOKENIZER_FILES)
        found = folder_with(folder, "tokenizer.json", "vocab.json")
        if found is None:
            raise AsrkitError(f"{self.name} has no tokenizer.json. Save the model's processor there too.")
        return found

    @cached_property
    def tokenizer(self) -> Any:
        path = self._tokenizer_folder / "tokenizer.json"
        if not path.is_file():
            from asrkit.inference.huggingface import load_tokenizer

            return load_tokenizer(self.name, path.parent).backend_tokenizer
        _import_engine(self.name)
        from tokenizers import Tokenizer

        try:
            return Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises no narrower class
            raise AsrkitError(f"{path} cannot be read ({error}). Restore it.") from None

    def token_id(self, special: str) -> int:
        found = self.tokenizer.token_to_id(f"<|{special}|>")
        if found is None:
            raise AsrkitError(f"the tokenizer of {self.name} lacks <|{special}|>. Save Whisper's own there.")
        return found

    @cached_property
    def languages(self) -> list[str]:
        """The codes that --language takes."""
        if not self.is_multilingual:
            return ["en"]
        ids = range(self.token_id("startoftranscript") + 1, self.token_id("translate"))
        return [self.tokenizer.id_to_token(each).strip("<|>") for each in ids]

    def convert_weights(self, precision: str) -> Path:
        """Return a cached folder with the model in CTranslate2's format, in int8 or float16."""
        ctranslate2 = _import_engine(self.name)
        language_ids = [self.token_id(each) for each in self.languages] if self.is_multilingual else []
        # Converting holds the weights as they are stored, and then the result beside them.
        weights = fetch_weights(
            self.name, ["generation_config.json"], bytes_per_parameter=6, or_torch_files=True
        )
        folder = weights[0].parent

        def convert(path: Path) -> None:
            from asrkit.inference.huggingface import convert_whisper

            _log.info(
                f"converting {self.name} to {precision} in {user_cache_folder()}, for this run and later ones"
            )
            convert_whisper(self.name, folder, self._tokenizer_folder, language_ids, precision, path)

        files = sorted(
            {*weights, *folder.glob("*config.json"), *self._tokenizer_folder.glob("tokenizer.json")}
        )
        inputs = {
            "files": [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files],
            "precision": precision,
            "version": ctranslate2.__version__,
        }
        return cached(user_cache_folder() / "whisper", inputs, convert)

    @cached_property
    def engine(self) -> tuple[Any, np.ndarray]:
        """CTranslate2's model, and the mel filters."""
        ctranslate2 = _import_engine(self.name)
        device, index = "cpu", 0
        if ctranslate2.get_cuda_device_count():
            import torch

            from asrkit.core.devices import choose_device

            if choose_device(strict=False).type == "cuda":
                device, index = "cuda", torch.cuda.current_device()
        folder = self.convert_weights("int8" if device == "cpu" else "float16")
        ctranslate2.set_log_level(logging.ERROR)
        model = ctranslate2.models.Whisper(
            str(folder), device, device_index=index, intra_threads=num_threads()
        )
        return model, np.load(folder / "filters.npy")

    def transcribe(self, samples: np.ndarray, rate: int) -> list[Word]:
        stream = AudioStream.of_samples(samples, rate)
        return list(self.transcribe_recording(stream, None, lambda samples, _: samples).words)

    def transcribe_recording(
        self,
        stream: AudioStream,
        segmenter: SpeechSegmenter | None,
        condition: Callable[[np.ndarray, int], np.ndarray],
    ) -> Transcription:
        decoder = _RecordingDecoder(self, condition)
        words: list[Word] = []
        edges = [0.0]  # of the skipped spans
        windows = pack(speech_pieces(stream, segmenter, _WINDOW_SECONDS), _WINDOW_SECONDS)
        while batch := list(itertools.islice(windows, self._batch_size)):
            words += decoder.decode(batch)
            edges += [time for piece in itertools.chain(*batch) for time in (piece.start, piece.end)]
        duration = elapsed(stream)
        edges = [shift_time(time, 0, duration) for time in edges]
        skipped = tuple(
            (start, end) for start, end in zip(edges[::2], [*edges[1::2], duration]) if end - start > 0.002
        )
        return Transcription(tuple(shift_word(word, 0, duration) for word in words), duration, skipped)

    @cached_property
    def _encoder(self) -> PretrainedEncoder:
        from asrkit.inference.huggingface import load_whisper_encoder

        return load_whisper_encoder(self.name)

    config = property(lambda self: self._encoder.config)  # type: ignore[assignment]
    features = property(lambda self: self._encoder.features)  # type: ignore[assignment]
    weights = property(lambda self: self._encoder.weights)  # type: ignore[assignment]


def _storage(array: np.ndarray) -> Any:
    from ctranslate2 import StorageView

    return StorageView.from_array(np.ascontiguousarray(array))


def _import_engine(name: str) -> Any:
    # Without this cache, page faults take a third of the encoder's time.
    os.environ.setdefault("CT2_CPU_ALLOCATOR_CACHE_MB", "512")
    try:
        import ctranslate2
        import tokenizers  # noqa: F401
    except ImportError:
        raise AsrkitError(
            f"{name} is a Whisper model. To run it, install asrkit's extra huggingface."
        ) from None
    return ctranslate2


class _RecordingDecoder:
    """Decodes the windows of one recording in order, and carries the detected language from each to the next."""

    def __init__(self, network: WhisperNetwork, condition: Callable[[np.ndarray, int], np.ndarray]) -> None:
        self._network = network
        self._model, self._filters = network.engine
        self._condition = condition
        self._language = network.language or ""

    def decode(self, windows: Sequence[Sequence[Piece]], **search: Any) -> Iterator[Word]:
        """Yield the words of a batch of windows, on the recording's clock."""
        network = self._network
        encoded = np.concatenate([self._encode(pieces) for pieces in windows])  # [windows, 1500, width]
        prompts = [self._prompt(each) for each in encoded]
        # Without timestamp tokens it takes fewer steps, and less often stops before the last sentence.
        untimed = [[*prompt, network.token_id("notimestamps")] for prompt in prompts]
        results = self._model.generate(
            _storage(encoded), untimed, beam_size=1, return_scores=True, return_no_speech_prob=True, **search
        )
        end = network.token_id("endoftext")  # the first of the special tokens
        for pieces, output, prompt, result in zip(windows, encoded, prompts, results):
            tokens = [token for token in result.sequences_ids[0] if token < end]
            if not tokens or (result.no_speech_prob > _NO_SPEECH and result.scores[0] < _UNSURE):
                continue
            text = network.tokenizer.decode(tokens).encode()
            seconds = sum(piece.seconds for piece in pieces)
            is_loop = len(text) > _MOST_COMPRESSION * len(zlib.compress(text))
            if not is_loop and len(tokens) < _MOST_TOKENS:
                frames = max(int(seconds * _RATE) // _HOP, 2)
                (alignment,) = self._model.align(_storage(output[None]), prompt, [tokens], frames)
                yield from self._with_missed_words(
                    unpack(self._time_words(tokens, alignment), pieces), pieces
                )
            elif seconds >= _SHORTEST_SPLIT:
                yield from self.decode(_halves(pieces))
            elif not search:
                yield from self.decode([pieces], no_repeat_ngram_size=3)

    def _encode(self, pieces: Sequence[Piece]) -> np.ndarray:
        rate = pieces[0].rate
        samples = self._condition(np.concatenate([piece.samples for piece in pieces]), rate)
        features = whisper_features(resample(samples, rate, _RATE), self._filters)
        return np.array(self._model.encode(_storage(features[None]), to_cpu=True))

    def _prompt(self, encoded: np.ndarray) -> list[int]:
        network = self._network
        if not network.is_multilingual:
            return [network.token_id("startoftranscript")]
        if not network.language:
            token, probability = self._model.detect_language(_storage(encoded[None]))[0][0]
            if not self._language or probability >= _SWITCH_LANGUAGE:
                self._language = token.strip("<|>")
            if self._language not in network.detected:
                network.detected.add(self._language)
                _log.info(f"detected the language {self._language}; --language sets it")
        return [network.token_id(each) for each in ("startoftranscript", self._language, "transcribe")]

    def _with_missed_words(self, placed: Sequence[list[Word]], pieces: Sequence[Piece]) -> Iterator[Word]:
        """Yield each piece's words. Speech that Whisper passed over, or stopped before, is decoded again by itself."""
        missed: list[Piece] = []
        for words, piece in zip(placed, pieces):
            if _is_invented(words, piece):
                continue
            if words:
                yield from self._decode_again(missed)
                yield from words
                is_unfinished = piece.speech[1] - words[-1].end >= _MISSED_SECONDS
                gap = words[-1].end - piece.start
                missed = [piece.split(gap, gap + _MISSED_SECONDS / 2)[1]] if is_unfinished else []
            else:
                missed.append(piece)
        if any(placed):
            yield from self._decode_again(missed)

    def _decode_again(self, pieces: Sequence[Piece]) -> Iterator[Word]:
        if sum(piece.speech[1] - piece.speech[0] for piece in pieces) >= _MISSED_SECONDS:
            yield from self.decode([[piece._replace(is_doubtful=True) for piece in pieces]])

    def _characters(self, tokens: Sequence[int]) -> Iterator[tuple[str, range]]:
        """Yield the text of each token with its index. Tokens that are parts of one character come together."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=True)
        first = 0
        for stop, token in enumerate(tokens, 1):
            if text := stream.step(self._network.tokenizer, token):
                yield text, range(first, stop)
                first = stop

    def _time_words(self, tokens: Sequence[int], alignment: Any) -> list[Word]:
        """Return the words of `tokens`, timed by the path through the decoder's attention to the audio.

        In a script without spaces, each token counts as a word.
        """
        rows, frames = np.array(alignment.alignments).T
        starts = (
            frames[np.searchsorted(rows, range(len(tokens) + 1)).clip(max=len(rows) - 1)] * _FRAME_SECONDS
        )
        texts: list[str] = []
        spoken: list[list[int]] = []  # each word's tokens, without its punctuation
        for text, indices in self._characters(tokens):
            is_spoken = any(map(str.isalnum, text))
            begins = text[0].isspace() or (text[0].isalnum() and is_unspaced(text))
            if not texts or (begins and spoken[-1]):
                texts.append("")
                spoken.append([])
            texts[-1] += text
            spoken[-1] += indices if is_spoken else []
        probabilities = np.array(alignment.text_token_probs)
        words = []
        for text, following, own in zip(texts, [*texts[1:], ""], spoken):
            if own:
                # The path gives a pause to the word after it.
                end = starts[own[-1] + 1]
                start = max(starts[own[0]], end - _longest_duration(text))
                confidence = float(probabilities[own].prod() ** _CALIBRATION)
                after = "" if following[:1].strip() else None
                words.append(Word("".join(text.split()), start, end, confidence, after=after))
        return words


def _is_invented(words: Sequence[Word], piece: Piece) -> bool:
    """Return whether a piece is better left without words. Low confidence alone also marks a hard language."""
    confidence = math.prod(word.confidence ** (1 / len(words)) for word in words)
    if piece.is_doubtful:
        return not words or confidence < _INVENTED_IN_DOUBT
    return piece.speech[1] - piece.speech[0] < 1 and confidence < _INVENTED_IN_A_MOMENT


def _longest_duration(word: str) -> float:
    """Return the most seconds that a word takes to say. A digit, or a character of several bytes, stands for more."""
    return 0.2 + 0.1 * len(word.encode()) + 0.4 * sum(map(str.isdigit, word))


def _halves(pieces: Sequence[Piece]) -> tuple[Sequence[Piece], Sequence[Piece]]:
    if len(pieces) == 1:
        pieces = pieces[0].split(pieces[0].seconds / 3, 2 * pieces[0].seconds / 3)
    return pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
