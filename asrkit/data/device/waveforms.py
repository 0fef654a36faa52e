"""From a batch of samples and noise to features."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.data.batches.noise import SILENT_POWER, Noise
from asrkit.data.features import FRAME_SHIFT, FeatureConfig

_FEWEST_SHIFTS = 3
"""Shorter audio is extended with zeros to this many frames' worth, as `compute_features` does."""
_FRAMES_MULTIPLE = 2048
"""cuFFT makes a plan for each number of frames that it meets, so it is given few."""


def _shift(config: FeatureConfig) -> int:
    return round(FRAME_SHIFT * config.sampling_rate)


def can_compute(config: FeatureConfig) -> bool:
    """Return whether such features can be made here: Kaldi's, with a whole number of samples a frame."""
    whole = math.floor(FRAME_SHIFT * config.sampling_rate) == _shift(config)
    return config.feature_type in ("fbank", "mfcc") and whole


class Waveform(NamedTuple):
    """An utterance whose features have yet to be computed."""

    samples: np.ndarray
    """At the features' sampling rate."""
    noise: Noise | None

    def frames(self, config: FeatureConfig) -> int:
        shift = _shift(config)
        return max(1, (len(self.samples) + shift // 2) // shift)


class WaveformBatch(NamedTuple):
    """The large arrays are tensors, which a worker hands over in shared memory and which get pinned."""

    config: FeatureConfig
    samples: Tensor
    """[sounds, samples], padded with zeros."""
    sample_counts: np.ndarray
    frames: np.ndarray
    noise: Tensor
    """[noisy sounds, samples], each as long as its sound."""
    noisy_rows: np.ndarray
    snrs: np.ndarray


def pack_sounds(sounds: Sequence[Waveform], config: FeatureConfig) -> WaveformBatch:
    counts = np.array([len(sound.samples) for sound in sounds])
    longest = max(counts.max(), _FEWEST_SHIFTS * _shift(config))
    samples = np.zeros((len(sounds), longest), np.float32)
    for padded, sound in zip(samples, sounds):
        padded[: len(sound.samples)] = sound.samples

    noises = {row: sound.noise for row, sound in enumerate(sounds) if sound.noise is not None}
    noise_samples = np.zeros((len(noises), longest), np.float32)
    for padded, (row, noise) in zip(noise_samples, noises.items()):
        padded[: counts[row]] = np.resize(noise.samples, counts[row])

    return WaveformBatch(
        config,
        torch.from_numpy(samples),
        counts,
        np.array([sound.frames(config) for sound in sounds]),
        torch.from_numpy(noise_samples),
        np.array(list(noises), np.int64),
        np.array([noise.snr for noise in noises.values()]),
    )


def send(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def _mixed(sounds: WaveformBatch, device: torch.device) -> Tensor:
    """Return the samples with their noise, [sounds, samples]."""
    samples = sounds.samples.to(device, non_blocking=True)
    if not len(sounds.noisy_rows):
        return samples
    noise = sounds.noise.to(device, non_blocking=True)
    rows = send(sounds.noisy_rows, device)
    speech_energy = samples[rows].square().sum(1).double()
    noise_energy = noise.square().sum(1).double()
    gain = (speech_energy / noise_energy / send(10 ** (sounds.snrs / 10), device)).sqrt()
    audible = noise_energy > send(SILENT_POWER * sounds.sample_counts[sounds.noisy_rows], device)
    return samples.index_add(0, rows, torch.where(audible, gain, 0).float()[:, None] * noise)


def _mirrored(samples: Tensor, counts: Tensor, first: int, stop: int) -> Tensor:
    """Return samples `first` to `stop` of each row, mirrored where they lie outside its `counts`."""
    at = torch.arange(first, stop, device=samples.device)
    at = torch.where(at < 0, -1 - at, at)
    at = torch.minimum(at, 2 * counts[:, None] - 1 - at)
    return samples.gather(1, at.clamp_(min=0))


@functools.cache
def _extractor(config: FeatureConfig, device: torch.device) -> nn.Module:
    """Return the module that lhotse's extractor runs on the host, on `device`."""
    from lhotse import Fbank, FbankConfig, Mfcc, MfccConfig

    shared = {"sampling_rate": config.sampling_rate, "num_mel_bins": config.num_mel_bins}
    if config.feature_type == "mfcc":
        return Mfcc(MfccConfig(num_ceps=config.num_ceps, **shared)).extractor.to(device)
    return Fbank(FbankConfig(**shared)).extractor.to(device)


def features_of(sounds: WaveformBatch, device: torch.device) -> Tensor:
    """Return [sounds, frames, bins]. What lies past a sound's own frames is finite, and means nothing.

    Kaldi mirrors an utterance at both ends. So each gets a mirrored margin of one frame, which is more than a
    window reaches, and all are then laid end to end and treated as one.
    """
    shift = _shift(sounds.config)
    frames = int(sounds.frames.max())
    counts = send(np.maximum(sounds.sample_counts, _FEWEST_SHIFTS * shift), device)
    strip = _mirrored(_mixed(sounds, device), counts, -shift, (frames + 1) * shift).flatten()
    strip = nn.functional.pad(strip, [0, -len(strip) % (_FRAMES_MULTIPLE * shift)])
    features = _extractor(sounds.config, device)(strip[None])[0]
    by_sound = features[: len(counts) * (frames + 2)].unflatten(0, (len(counts), frames + 2))
    return by_sound[:, 1:-1]
