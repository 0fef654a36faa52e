"""What lies between the microphone and the recogniser: a telephone line, or a lossy codec."""

from __future__ import annotations

import functools
import io

import numpy as np
import soundfile
import soxr

_TELEPHONE_RATE = 8000
_TELEPHONE_BAND = (300, 3400)
"""In Hz."""
_TELEPHONE_CODECS = ("ULAW", "ALAW", "GSM610", "IMA_ADPCM")
"""libsndfile's names for G.711's two laws, GSM's full rate and 4-bit ADPCM."""
_CODEC_RATE = 16000
_CODECS = (("MP3", "MPEG_LAYER_III"), ("OGG", "VORBIS"))
_COMPRESSION = (0.8, 0.99)
"""Of libsndfile's scale from 0 to 1."""
_PEAK = 0.7
"""Speech is coded at this level, so that it neither clips nor drowns in the codec's own noise."""


def _coded(
    samples: np.ndarray, rate: int, container: str, codec: str, compression: float | None = None
) -> np.ndarray:
    """Return `samples` after encoding and decoding, perhaps with some more at the end."""
    peak = float(np.abs(samples).max(initial=0))
    if not peak:
        return samples
    file = io.BytesIO()
    soundfile.write(
        file, samples * (_PEAK / peak), rate, codec, format=container, compression_level=compression
    )
    file.seek(0)
    decoded, _ = soundfile.read(file, dtype="float32")
    return decoded * (peak / _PEAK)


def _restored(samples: np.ndarray, rate: int, original_rate: int, length: int) -> np.ndarray:
    resampled = soxr.resample(samples, rate, original_rate)[:length]
    return np.pad(resampled, (0, length - len(resampled)))


@functools.cache
def _telephone_filter() -> np.ndarray:
    from scipy.signal import butter

    return butter(4, _TELEPHONE_BAND, "bandpass", fs=_TELEPHONE_RATE, output="sos")


def through_telephone(samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return `samples` after a line of 300 to 3,400 Hz with one of the telephone's codecs."""
    from scipy.signal import sosfilt

    narrow = soxr.resample(np.pad(samples, (0, rate // 100)), rate, _TELEPHONE_RATE)
    filtered = sosfilt(_telephone_filter(), narrow).astype(np.float32)
    codec = _TELEPHONE_CODECS[rng.integers(len(_TELEPHONE_CODECS))]
    return _restored(_coded(filtered, _TELEPHONE_RATE, "WAV", codec), _TELEPHONE_RATE, rate, len(samples))


def through_codec(samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return `samples` after MP3 or Vorbis, near the lowest quality that each has at 16 kHz."""
    wide = soxr.resample(np.pad(samples, (0, rate // 10)), rate, _CODEC_RATE)
    container, codec = _CODECS[rng.integers(len(_CODECS))]
    coded = _coded(wide, _CODEC_RATE, container, codec, rng.uniform(*_COMPRESSION))
    return _restored(coded, _CODEC_RATE, rate, len(samples))
