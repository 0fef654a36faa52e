"""From audio to features, one frame every 10 ms.

There are two implementations, which share `filters_for` and agree to within rounding. `batch_features` uses torch, on
any device, and `numpy_features` is for programs that do not load torch. fbank and MFCC are Kaldi's, with lhotse's
defaults. mel is the logarithm of torchaudio's `MelSpectrogram`, and nemo is NeMo's log mel spectrogram.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.audio.resampling import Resampler, resample

if TYPE_CHECKING:
    from torch import Tensor

FRAME_SHIFT = 0.01
_FRAME_LENGTH = 0.025
"""Seconds."""

PREEMPHASIS = 0.97
_KALDI_LOWEST_HZ = 20.0
_KALDI_HZ_BELOW_NYQUIST = 400.0
_KALDI_FLOOR = float(np.finfo(np.float32).eps)
_KALDI_LIFTER = 22
_CUFFT_FRAMES_MULTIPLE = 2048
"""cuFFT makes a plan for each new number of frames, so that number is rounded up."""


@dataclass(frozen=True)
class FeatureConfig:
    """Two configs are equal whatever their resamplers, which make no difference to audio at the right rate."""

    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {"--feature-type mfcc": ("num_ceps",)}

    feature_type: Literal["fbank", "mel", "mfcc", "nemo", "waveform"] = "fbank"
    """fbank: Kaldi's log mel filterbank. mel: torchaudio's mel spectrogram, as logarithms. mfcc: Kaldi's MFCCs.
    nemo: what Parakeet takes. waveform: the raw samples, for Hugging Face encoders only."""
    sampling_rate: int = bounded(16000, 4000, 96000)
    """Audio at any other rate is resampled to this one, in Hz."""
    num_mel_bins: int = bounded(80, 8, 256)
    """The number of mel filters."""
    num_ceps: int = bounded(20, 1)
    """The number of MFCCs."""
    resampler: Resampler = field(default="soxr", compare=False)
    """How audio at another rate is resampled. lhotse's filter is for models that were trained with it."""

    def __post_init__(self) -> None:
        if self.feature_type == "mfcc" and self.num_ceps > self.num_mel_bins:
            raise AsrkitError(
                f"num_ceps {self.num_ceps} is more than num_mel_bins {self.num_mel_bins}. Change either."
            )

    @property
    def size(self) -> int:
        """The feature dimension."""
        if self.feature_type == "waveform":
            return round(FRAME_SHIFT * self.sampling_rate)
        if self.feature_type == "mfcc":
            return self.num_ceps
        return self.num_mel_bins

    def resample(self, samples: np.ndarray, rate: int) -> np.ndarray:
        """Return [samples] at the features' sampling rate."""
        return resample(samples, rate, self.sampling_rate, self.resampler)


FeatureFunction = Callable[[np.ndarray, int, FeatureConfig], np.ndarray]
"""`compute_features` or `numpy_features`."""


def count_frames(samples: int, rate: int) -> int:
    """Return the number of frames in that many samples at the features' own `rate`. There is at least one."""
    shift = round(FRAME_SHIFT * rate)
    return max(1, (samples + shift // 2) // shift)


def frames_in(seconds: float) -> int:
    """Return the number of frames in a duration, for audio whose features are not stored. There is at least one."""
    return max(1, int(seconds / FRAME_SHIFT + 0.5))


class Filters(NamedTuple):
    """The constants of one kind of features. The arrays are float32."""

    is_kaldi: bool
    """Kaldi mirrors the audio at its ends, removes each frame's mean, and applies pre-emphasis."""
    shift: int
    left_margin: int
    """The samples by which the first frame begins before the audio."""
    fft_size: int
    window: np.ndarray
    """[frame length]"""
    centres: np.ndarray
    """[mel bins], in Hz."""
    mel: np.ndarray
    """[Fourier bins, mel bins]"""
    dct: np.ndarray | None = None
    """[mel bins, ceps], with the lifter. Only MFCCs have it."""
    emphasizes_audio: bool = False
    """NeMo applies pre-emphasis to the whole audio, before it is cut into frames."""
    offset: float = 0.0
    """Added to the energies before the logarithm. Kaldi has a floor in its place."""

    def power_response(self) -> np.ndarray:
        """Return each mel bin's weight on the audio's power spectrum, with the pre-emphasis: `mel`'s shape."""
        if not (self.is_kaldi or self.emphasizes_audio):
            return self.mel
        delay = np.exp(2j * np.pi * np.fft.rfftfreq(self.fft_size))
        return self.mel * np.abs(1 - PREEMPHASIS * delay)[:, None] ** 2


def hz_to_mel(hertz: np.ndarray | float) -> np.ndarray:
    return 1127 * np.log1p(np.divide(hertz, 700))


def _mel_to_hz(mels: np.ndarray) -> np.ndarray:
    return 700 * np.expm1(mels / 1127)


def _triangles(positions: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return each triangular filter's weight at each position, [positions, filters], for [filters + 2] corners."""
    rising = (positions[:, None] - corners[:-2]) / np.diff(corners)[:-1]
    falling = (corners[2:] - positions[:, None]) / np.diff(corners)[1:]
    return np.maximum(np.minimum(rising, falling), 0).astype(np.float32)


def _kaldi_filters(config: FeatureConfig) -> Filters:
    rate = config.sampling_rate
    length = math.floor(_FRAME_LENGTH * rate)
    shift = math.floor(FRAME_SHIFT * rate)
    fft_size = 1 << (length - 1).bit_length()
    povey_window = (np.hanning(length) ** 0.85).astype(np.float32)
    highest = rate / 2 - _KALDI_HZ_BELOW_NYQUIST
    corners = np.linspace(hz_to_mel(_KALDI_LOWEST_HZ), hz_to_mel(highest), config.num_mel_bins + 2)
    mel = _triangles(hz_to_mel(np.fft.rfftfreq(fft_size, 1 / rate)), corners)
    dct = None
    if config.feature_type == "mfcc":
        orders = np.arange(config.num_ceps)
        cosines = np.cos(np.pi / config.num_mel_bins * np.outer(np.arange(config.num_mel_bins) + 0.5, orders))
        lifter = 1 + _KALDI_LIFTER / 2 * np.sin(np.pi * orders / _KALDI_LIFTER)
        dct = (cosines / np.linalg.norm(cosines, axis=0) * lifter).astype(np.float32)
    return Filters(
        True, shift, (length - shift) // 2, fft_size, povey_window, _mel_to_hz(corners[1:-1]), mel, dct
    )


def _torchaudio_filters(config: FeatureConfig) -> Filters:
    rate = config.sampling_rate
    length = round(_FRAME_LENGTH * rate)
    fft_size = 2 << length.bit_length()  # twice the usual size, so that none of 128 mel bins is empty
    left_margin = fft_size // 2 - (fft_size - length) // 2
    hann_window = np.hanning(length + 1)[:-1].astype(np.float32)
    corners = _mel_to_hz(np.linspace(0, hz_to_mel(rate // 2), config.num_mel_bins + 2))
    mel = _triangles(np.linspace(0, rate // 2, fft_size // 2 + 1), corners)
    shift = round(FRAME_SHIFT * rate)
    return Filters(False, shift, left_margin, fft_size, hann_window, corners[1:-1], mel, offset=1e-7)


def _nemo_filters(config: FeatureConfig) -> Filters:
    """Slaney's triangles have equal areas, and are spaced linearly up to 1 kHz and then logarithmically."""
    rate = config.sampling_rate
    length = round(_FRAME_LENGTH * rate)
    fft_size = 1 << (length - 1).bit_length()
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(rate / 2000) / step, config.num_mel_bins + 2)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    heights = (2 / (corners[2:] - corners[:-2])).astype(np.float32)
    mel = _triangles(np.fft.rfftfreq(fft_size, 1 / rate), corners) * heights
    window = np.hanning(length).astype(np.float32)
    shift = round(FRAME_SHIFT * rate)
    return Filters(
        False, shift, length // 2, fft_size, window, corners[1:-1], mel, emphasizes_audio=True, offset=2**-24
    )


@functools.cache
def filters_for(config: FeatureConfig) -> Filters:
    make = {"mel": _torchaudio_filters, "nemo": _nemo_filters}.get(config.feature_type, _kaldi_filters)
    return make(config)


def pad_for_framing(samples: np.ndarray, config: FeatureConfig) -> np.ndarray:
    """Return [samples] at the features' rate, padded at both ends so that they hold exactly their frames."""
    filters = filters_for(config)
    length = len(filters.window)
    frames = count_frames(len(samples), config.sampling_rate)
    shortest = 3 * round(FRAME_SHIFT * config.sampling_rate)  # there must be enough to mirror
    if len(samples) < shortest:
        samples = np.pad(samples, (0, shortest - len(samples)))
    if filters.emphasizes_audio:
        samples = np.append(samples[:1], samples[1:] - PREEMPHASIS * samples[:-1])
    margins = (filters.left_margin, length)
    padded = np.pad(samples, margins, "symmetric") if filters.is_kaldi else np.pad(samples, margins)
    return padded[: (frames - 1) * filters.shift + length]


@functools.cache
def _filter_tensors(config: FeatureConfig, device: Any) -> list[Any]:
    import torch

    filters = filters_for(config)
    with torch.inference_mode(False):
        arrays = (filters.window, filters.mel, filters.dct)
        return [None if array is None else torch.from_numpy(array).to(device) for array in arrays]


def batch_features(waveforms: Tensor, config: FeatureConfig) -> Tensor:
    """Return [batch, frames, size] for [batch, samples]. Each row is from `pad_for_framing`, and then zeros."""
    import torch

    filters = filters_for(config)
    window, mel, dct = _filter_tensors(config, waveforms.device)
    length = len(window)
    frames = waveforms.unfold(1, length, filters.shift)
    batch, count = frames.shape[:2]
    rows = batch * count
    buffer = waveforms.new_zeros(
        rows + (-rows % _CUFFT_FRAMES_MULTIPLE if waveforms.is_cuda else 0), filters.fft_size
    )
    windowed = buffer[:rows].view(batch, count, -1)[:, :, :length]
    if filters.is_kaldi:
        # The window is 0 at a frame's first sample, so pre-emphasis can skip that one.
        torch.sub(frames[:, :, 1:], frames[:, :, :-1], alpha=PREEMPHASIS, out=windowed[:, :, 1:])
        windowed.sub_(frames.mean(2, keepdim=True), alpha=1 - PREEMPHASIS).mul_(window)
    else:
        torch.mul(frames, window, out=windowed)

    real, imaginary = torch.view_as_real(torch.fft.rfft(buffer)[:rows]).square_().unbind(2)
    energies = (real + imaginary) @ mel
    features = (
        energies.clamp_(min=_KALDI_FLOOR) if filters.is_kaldi else energies.add_(filters.offset)
    ).log_()
    return (features if dct is None else features @ dct).view(batch, count, -1)


def compute_features(samples: np.ndarray, rate: int, config: FeatureConfig) -> np.ndarray:
    """Return [frames, size] for one channel of float32 samples at `rate`."""
    if config.feature_type == "waveform":
        return numpy_features(samples, rate, config)
    import torch

    padded = pad_for_framing(config.resample(samples, rate), config)
    return batch_features(torch.from_numpy(padded)[None], config)[0].numpy()


def numpy_features(samples: np.ndarray, rate: int, config: FeatureConfig) -> np.ndarray:
    """Return what `compute_features` does, without torch."""
    samples = config.resample(samples, rate)
    if config.feature_type == "waveform":
        count = count_frames(len(samples), config.sampling_rate)
        return np.pad(samples, (0, config.size))[: count * config.size].reshape(count, config.size)
    filters = filters_for(config)
    padded = pad_for_framing(samples, config)
    frames = sliding_window_view(padded, len(filters.window))[:: filters.shift]
    if filters.is_kaldi:
        frames = frames - frames.mean(1, keepdims=True)
        frames[:, 1:] -= PREEMPHASIS * frames[:, :-1]
    energies = np.abs(np.fft.rfft(frames * filters.window, filters.fft_size)) ** 2 @ filters.mel
    features = np.log(np.maximum(energies, _KALDI_FLOOR) if filters.is_kaldi else energies + filters.offset)
    return (features if filters.dct is None else features @ filters.dct).astype(np.float32)


class LiveChunk(NamedTuple):
    features: np.ndarray
    """[frames, size]"""
    amplified: Callable[[float], np.ndarray]
    """Returns the features of the same samples times a gain."""


class LiveFeatures:
    """Computes features chunk by chunk as audio arrives. They equal those of the whole recording.

    Each chunk is computed from a fixed range of samples, so the sizes of the arriving pieces change nothing.
    """

    def __init__(
        self, config: FeatureConfig, rate: int, chunk_frames: int, compute: FeatureFunction = compute_features
    ) -> None:
        self._compute = compute
        self._config = config
        self._rate = rate
        self._chunk_frames = chunk_frames
        self._shift = round(FRAME_SHIFT * config.sampling_rate)
        self._period = config.sampling_rate // math.gcd(config.sampling_rate, self._shift * rate)
        """Every this many frames, a frame begins exactly on an input sample."""
        self._context_frames = 2
        """A frame's window and the resampler's filter reach no further than this beyond its own 10 ms."""
        self._next_frame = 0
        self._first_frame = 0
        self._buffer = np.empty(0, np.float32)
        """The samples from `_first_frame` on."""

    def accept(self, samples: np.ndarray) -> Iterator[LiveChunk]:
        """Yield each chunk that these samples complete."""
        self._buffer = np.concatenate([self._buffer, samples])
        while True:
            skipped = self._next_frame - self._first_frame
            needed = self._count_samples(skipped + self._chunk_frames + self._context_frames)
            if len(self._buffer) < needed:
                return
            span = self._buffer[:needed]
            self._next_frame += self._chunk_frames
            first_frame = max(0, self._next_frame - self._context_frames) // self._period * self._period
            self._buffer = self._buffer[self._count_samples(first_frame - self._first_frame) :]
            self._first_frame = first_frame
            yield self._make_chunk(span, self._compute(span, self._rate, self._config), skipped)

    def finish(self) -> Iterator[LiveChunk]:
        """Yield the remaining chunks, of which the last may be short."""
        if not len(self._buffer):
            return
        features = self._compute(self._buffer, self._rate, self._config)
        for start in range(self._next_frame - self._first_frame, len(features), self._chunk_frames):
            yield self._make_chunk(self._buffer, features, start)

    def _count_samples(self, frames: int) -> int:
        return -(-frames * self._shift * self._rate // self._config.sampling_rate)

    def _make_chunk(self, samples: np.ndarray, features: np.ndarray, first: int) -> LiveChunk:
        rows = slice(first, first + self._chunk_frames)
        return LiveChunk(
            features[rows], lambda gain: self._compute(samples * gain, self._rate, self._config)[rows]
        )
