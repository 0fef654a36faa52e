"""From audio to features, one frame every 10 ms."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded

FRAME_SHIFT = 0.01
"""Seconds."""
_WINDOW = 0.025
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
        if self.feature_type == "waveform":
            return round(FRAME_SHIFT * self.sampling_rate)
        return self.num_ceps if self.feature_type == "mfcc" else self.num_mel_bins


def _from_shard(cut: Any) -> Any:
    """lhotse reads `shard.tar/member` too, but searches the shard for it each time."""
    (source,), (offset, size) = cut.recording.sources, cut.custom["bytes"]
    with open(source.source.rpartition(".tar/")[0] + ".tar", "rb") as shard:
        held = dataclasses.replace(source, type="memory", source=os.pread(shard.fileno(), size, offset))
    return dataclasses.replace(cut, recording=dataclasses.replace(cut.recording, sources=[held]))


def load_audio(cut: Any) -> np.ndarray:
    """Return the samples of a lhotse cut. A manifest may name files only: commands in it are never run."""
    for source in cut.recording.sources:
        if source.type != "file":
            raise AsrkitError(
                f"the recording {cut.recording.id} comes from a {source.type}, not a file. Write it to a file."
            )
    try:
        return (_from_shard(cut) if "bytes" in (cut.custom or ()) else cut).load_audio()[0]
    except Exception:  # lhotse passes on whatever its decoders raise
        raise AsrkitError(
            f"{cut.recording.sources[0].source}: the audio is missing, truncated or undecodable. "
            "Replace the file, or remove its transcript."
        ) from None


@functools.cache
def _resampler(rate: int, wanted: int) -> Any:
    # lhotse's own, always: its `Resample` transform changes method if torchaudio is installed.
    from lhotse.augmentation.resample import Resample

    return Resample(rate, wanted)


def resample(samples: np.ndarray, rate: int, wanted: int) -> np.ndarray:
    if rate == wanted or not len(samples):
        return samples
    if math.lcm(rate, wanted) // math.gcd(rate, wanted) > _LARGEST_FILTER_BANK:
        from scipy.signal import resample_poly

        return resample_poly(samples, wanted, rate).astype(np.float32)
    return _resampler(rate, wanted)(torch.from_numpy(samples)[None])[0].numpy()


def _mel_spectrogram(config: FeatureConfig) -> Callable[[np.ndarray], np.ndarray]:
    try:
        from torchaudio.transforms import MelSpectrogram
    except (ImportError, OSError) as error:
        raise AsrkitError(
            f"feature_type mel needs torchaudio, which cannot be imported ({error}). "
            "Install the build that matches torch, or use --feature-type fbank."
        ) from None
    window, shift = (round(seconds * config.sampling_rate) for seconds in (_WINDOW, FRAME_SHIFT))
    # Twice the usual transform, so that even the narrowest of 128 filters holds a frequency.
    size = 2 << window.bit_length()
    transform = MelSpectrogram(
        config.sampling_rate, size, window, shift, n_mels=config.num_mel_bins, pad_mode="constant"
    )
    return lambda samples: transform(torch.from_numpy(samples)).T.add(1e-7).log().contiguous().numpy()


@functools.cache
def _extractor(config: FeatureConfig) -> Callable[[np.ndarray], np.ndarray]:
    from lhotse import Fbank, FbankConfig, Mfcc, MfccConfig

    rate, bins = config.sampling_rate, config.num_mel_bins
    if config.feature_type == "mel":
        return _mel_spectrogram(config)
    if config.feature_type == "mfcc":
        extractor = Mfcc(MfccConfig(sampling_rate=rate, num_mel_bins=bins, num_ceps=config.num_ceps))
    else:
        extractor = Fbank(FbankConfig(sampling_rate=rate, num_mel_bins=bins))
    return lambda samples: extractor.extract(samples, rate)


def compute_features(samples: np.ndarray, rate: int, config: FeatureConfig) -> np.ndarray:
    """Return [frames, size] for one channel of float32 samples at `rate`. There is at least one frame."""
    samples = resample(samples, rate, config.sampling_rate)
    shift = round(FRAME_SHIFT * config.sampling_rate)
    frames = max(1, (len(samples) + shift // 2) // shift)
    if config.feature_type == "waveform":
        return np.pad(samples, (0, shift))[: frames * shift].reshape(frames, shift)
    return _extractor(config)(np.pad(samples, (0, max(0, 3 * shift - len(samples)))))[:frames]
