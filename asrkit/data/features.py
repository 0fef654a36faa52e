"""From audio to features, one frame every 10 ms. torch and lhotse are imported when they first compute."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.audio.cuts import read_cut

FRAME_SHIFT = 0.01
"""Seconds."""
WINDOW = 0.025
"""Seconds."""
_LARGEST_FILTER_BANK = 10**6
"""lhotse's resampler holds a weight for each pair of phases, which at a rate such as 44,101 Hz is gigabytes."""


@dataclass(frozen=True)
class FeatureConfig:
    feature_type: Literal["fbank", "mel", "mfcc", "waveform"] = "fbank"
    """Kaldi's log filterbank, the logarithm of torchaudio's mel spectrogram, Kaldi's MFCCs, or the samples
    themselves, which only Hugging Face encoders are meant for."""
    sampling_rate: int = bounded(16000, 4000, 96000)
    """Audio at any other rate is resampled to this one, in Hz."""
    num_mel_bins: int = bounded(80, 8, 256)
    """The number of filters."""
    num_ceps: int = bounded(20, 1)
    """The number of MFCCs."""

    def __post_init__(self) -> None:
        if self.feature_type == "mfcc" and self.num_ceps > self.num_mel_bins:
            raise AsrkitError(
                f"num_ceps {self.num_ceps} is more than num_mel_bins {self.num_mel_bins}. Change either."
            )

    @property
    def size(self) -> int:
        """The numbers in a frame."""
        if self.feature_type == "waveform":
            return round(FRAME_SHIFT * self.sampling_rate)
        if self.feature_type == "mfcc":
            return self.num_ceps
        return self.num_mel_bins


FeatureFunction = Callable[[np.ndarray, int, FeatureConfig], np.ndarray]
"""From samples and their rate to [frames, size]."""


def raise_machine_failure(path: str | Path, error: Exception) -> None:
    """Raise MemoryError or OSError if that is why a decoder gave `error` for the audio in `path`.

    Decoders report a denied permission, a failing disk and a lack of memory as they report bad audio, and
    lhotse keeps only the text of what they raise.
    """
    if isinstance(error, MemoryError) or "MemoryError" in str(error):
        raise MemoryError(f"while reading {path}") from None
    try:
        with open(path, "rb") as stream:
            while stream.read(2**20):
                pass
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return
    except OSError as failure:
        raise OSError(failure.errno, failure.strerror, str(path)) from None


def load_audio(cut: Any) -> np.ndarray:
    return read_cut(cut.to_dict())[0]


@functools.cache
def _resampler(rate: int, wanted: int) -> Any:
    # lhotse's own, always: its `Resample` transform changes method if torchaudio is installed.
    from lhotse.augmentation.resample import Resample

    return Resample(rate, wanted)


def is_odd_ratio(rate: int, wanted: int) -> bool:
    """Return whether resampling would need too many filters for lhotse's method."""
    return math.lcm(rate, wanted) // math.gcd(rate, wanted) > _LARGEST_FILTER_BANK


def resample(samples: np.ndarray, rate: int, wanted: int) -> np.ndarray:
    """Return float32 `samples`, [samples], brought from `rate` to `wanted` Hz."""
    if rate == wanted or not len(samples):
        return samples
    if is_odd_ratio(rate, wanted):
        from scipy.signal import resample_poly

        return resample_poly(samples, wanted, rate).astype(np.float32)
    import torch

    return _resampler(rate, wanted)(torch.from_numpy(samples)[None])[0].numpy()


def mel_fft_size(rate: int) -> int:
    """Return the size of the Fourier transform for `feature_type` mel.

    It is twice the usual one, so that even the narrowest of 128 filters holds a frequency.
    """
    return 2 << round(WINDOW * rate).bit_length()


def _mel_spectrogram(config: FeatureConfig) -> Callable[[np.ndarray], np.ndarray]:
    import torch

    try:
        from torchaudio.transforms import MelSpectrogram
    except (ImportError, OSError) as error:
        raise AsrkitError(
            f"feature_type mel needs torchaudio, which cannot be imported ({error}). "
            "Install the build that matches torch, or use --feature-type fbank."
        ) from None
    rate = config.sampling_rate
    transform = MelSpectrogram(
        rate,
        n_fft=mel_fft_size(rate),
        win_length=round(WINDOW * rate),
        hop_length=round(FRAME_SHIFT * rate),
        n_mels=config.num_mel_bins,
        pad_mode="constant",
    )

    def log_mel(samples: np.ndarray) -> np.ndarray:
        power = transform(torch.from_numpy(samples)).T
        return power.add(1e-7).log().contiguous().numpy()

    return log_mel


@functools.cache
def _extractor(config: FeatureConfig) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from [samples] to [frames, size]."""
    if config.feature_type == "mel":
        return _mel_spectrogram(config)
    from lhotse import Fbank, FbankConfig, Mfcc, MfccConfig

    rate = config.sampling_rate
    bins = config.num_mel_bins
    if config.feature_type == "mfcc":
        extractor = Mfcc(MfccConfig(sampling_rate=rate, num_mel_bins=bins, num_ceps=config.num_ceps))
    else:
        extractor = Fbank(FbankConfig(sampling_rate=rate, num_mel_bins=bins))
    return functools.partial(extractor.extract, sampling_rate=rate)


def count_frames(samples: int, rate: int) -> int:
    """Return the frames of that many samples at the features' own `rate`. There is at least one."""
    shift = round(FRAME_SHIFT * rate)
    return max(1, (samples + shift // 2) // shift)


def frames_in(seconds: float) -> int:
    """Return the frames of audio whose features are not stored. There is at least one."""
    return max(1, int(seconds / FRAME_SHIFT + 0.5))


def compute_features(samples: np.ndarray, rate: int, config: FeatureConfig) -> np.ndarray:
    """Return [frames, size] for one channel of float32 samples at `rate`."""
    samples = resample(samples, rate, config.sampling_rate)
    shift = round(FRAME_SHIFT * config.sampling_rate)
    frames = count_frames(len(samples), config.sampling_rate)
    if config.feature_type == "waveform":
        return np.pad(samples, (0, shift))[: frames * shift].reshape(frames, shift)
    at_least_a_window = np.pad(samples, (0, max(0, 3 * shift - len(samples))))
    return _extractor(config)(at_least_a_window)[:frames]
