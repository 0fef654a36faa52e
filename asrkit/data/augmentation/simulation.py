"""Signal processing for audio augmentation that needs no recordings: RIRs, noise, music, telephone lines and codecs."""

from __future__ import annotations

import functools
import io

import numpy as np
import scipy  # it loads a submodule on first use
import soundfile
import soxr

_SOUND_SPEED = 343.0
"""In m/s."""
_VOLUME_RANGE = (20.0, 300.0)
"""In m³: from a small bedroom to a classroom."""
_ABSORPTION_RANGE = (0.1, 0.45)
"""The share of the energy that a room's surfaces absorb at 1 kHz: from bare walls to carpets and soft furniture."""
_NEAREST_METRES = 0.5
_ROOM_BANDS = np.geomspace(125, 8000, 5)
"""In Hz. Decay rates and gains are drawn for these frequencies, and interpolated between them."""
_FILTER_TAPS = 128

LONGEST_SECONDS = 6
"""No more noise, music or babble than this is made. It is repeated behind longer speech."""
_NOISE_SLOPES = (-0.5, 2.0)
"""The power of noise falls as 1 / frequency ** slope: 0 is white, 1 is pink and 2 is brown."""
_LOWEST_SLOPE_HZ = 100
"""Below this the spectrum is flat. Otherwise brown noise would be mostly rumble, below the lowest mel filter."""
_NOISE_BUMPS = 8
_BUMP_DECIBELS = 4.0
_MAJOR_SCALE = np.array([0, 2, 4, 5, 7, 9, 11])
"""Semitones."""
_WAVETABLE_SIZE = 2048

_TELEPHONE_RATE = 8000
_TELEPHONE_BAND = (300, 3400)
"""In Hz."""
_TELEPHONE_CODECS = ("ULAW", "ALAW", "GSM610", "IMA_ADPCM")
"""libsndfile's names for G.711's two laws, GSM's full rate and 4-bit ADPCM."""
_CODEC_RATE = 16000
_CODECS = (("MP3", "MPEG_LAYER_III"), ("OGG", "VORBIS"))
_COMPRESSION = (0.8, 0.99)
"""The range of compression levels, on libsndfile's scale from 0 to 1."""
_PEAK = 0.7
"""Speech is encoded at this peak level, so that it neither clips nor drowns in quantisation noise."""


def _draw_log_uniform(lowest: float, highest: float, rng: np.random.Generator) -> float:
    return lowest * (highest / lowest) ** rng.random()


def _between_bands(values: np.ndarray, size: int, rate: int) -> np.ndarray:
    """Return `values`, one for each of `_ROOM_BANDS`, at each frequency of a real FFT of this `size`."""
    return np.interp(scipy.fft.rfftfreq(size, 1 / rate), _ROOM_BANDS, values).astype(np.float32)


def _minimum_phase_filter(decibels: np.ndarray, rate: int) -> np.ndarray:
    """Return the filter that has these gains at `_ROOM_BANDS` and the least delay, by folding its cepstrum."""
    cepstrum = scipy.fft.irfft(_between_bands(decibels * np.log(10) / 20, _FILTER_TAPS, rate))
    cepstrum[1 : _FILTER_TAPS // 2] *= 2
    cepstrum[_FILTER_TAPS // 2 + 1 :] = 0
    return scipy.fft.irfft(np.exp(scipy.fft.rfft(cepstrum)))


def _draw_rt60s(volume: float, rng: np.random.Generator) -> np.ndarray:
    """Return the seconds in which sound falls by 60 dB in each band, by Sabine's formula and the air's absorption."""
    surface = 6.5 * volume ** (2 / 3)
    octaves = np.log2(_ROOM_BANDS / 1000)
    # Most materials absorb more at higher frequencies, but panels and windows absorb the bass.
    colour = 2 ** (rng.uniform(-0.05, 0.2) * octaves + rng.normal(0, 0.15, len(octaves)))
    absorption = _draw_log_uniform(*_ABSORPTION_RANGE, rng) * colour
    air_decibels_per_second = 0.5 * (_ROOM_BANDS / 1000) ** 2
    return 1 / (absorption * surface / (0.161 * volume) + air_decibels_per_second / 60)


def _draw_reflections(volume: float, distance: float, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return a room's reflections, [samples] from the direct sound's arrival, which has the amplitude 1 / distance.

    Image sources have the density 1 / volume. So those at r metres arrive 4π r² c / volume times a second, each with
    the amplitude 1 / r before absorption: first singly, and then as noise.
    """
    rt60s = _draw_rt60s(volume, rng)
    size = scipy.fft.next_fast_len(int(0.75 * rt60s.max() * rate), real=True)  # to 45 dB down
    time = (np.arange(size, dtype=np.float32) / rate) + np.float32(distance / _SOUND_SPEED)
    power = 4 * np.pi * _SOUND_SPEED / volume / rate
    density = np.minimum(power * (_SOUND_SPEED * time) ** 2, 1)
    arrives = rng.random(size, np.float32) < density
    spectrum = scipy.fft.rfft(rng.standard_normal(size, np.float32) * arrives * np.sqrt(power / density))
    bands = np.stack([_between_bands(one_band, size, rate) for one_band in np.eye(len(rt60s))])
    decays = np.exp(np.outer((-np.log(1000) / rt60s).astype(np.float32), time))
    return (scipy.fft.irfft(spectrum * bands, size) * decays).sum(0)


def simulate_rir(rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return the impulse response (RIR) of a random room, talker and microphone, [samples], from the direct sound.

    The room's volume, its absorption and the talker's distance decide the decay, the density of the early
    reflections and the direct-to-reverberant ratio together, as they do in a real room.
    """
    volume = _draw_log_uniform(*_VOLUME_RANGE, rng)
    distance = _draw_log_uniform(_NEAREST_METRES, 1.2 * volume ** (1 / 3), rng)
    rir = _draw_reflections(volume, distance, rate, rng)

    # A mouth beams its treble forwards, so the direct sound is dull where the talker has turned away.
    treble_decibels = rng.triangular(-12, 7, 7)
    direct = _minimum_phase_filter(np.linspace(0, treble_decibels, len(_ROOM_BANDS)), rate)
    rir[:_FILTER_TAPS] += direct / distance
    for _ in range(rng.integers(3)):  # a table, the floor or a wall close by, each of which is a comb filter
        detour = rng.uniform(0.1, 2)
        delay = round(detour / _SOUND_SPEED * rate)
        rir[delay : delay + _FILTER_TAPS] += direct * (rng.uniform(0.4, 0.9) / (distance + detour))
    return np.convolve(rir, _minimum_phase_filter(rng.normal(0, 3, len(_ROOM_BANDS)), rate))  # the microphone


def reverberate(samples: np.ndarray, rir: np.ndarray) -> np.ndarray:
    """Return `samples` convolved with `rir`, with their length and their power unchanged.

    This is the overlap-save method. torch transforms a batch of blocks three times as fast as scipy does one signal.
    """
    import torch

    rir = rir[: len(samples)]
    size = 2 << len(rir).bit_length()
    hop = size - len(rir)
    blocks = torch.from_numpy(np.pad(samples, (len(rir), -len(samples) % hop))).unfold(0, size, hop)
    spectra = torch.fft.rfft(blocks).mul_(torch.fft.rfft(torch.from_numpy(rir), size))
    reverberated = torch.fft.irfft(spectra)[:, len(rir) :].flatten()[: len(samples)].numpy()
    norm = np.linalg.norm(reverberated)
    return reverberated * (np.linalg.norm(samples) / norm) if norm else samples


def synthesize_noise(length: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return up to `length` samples of noise with a random spectral slope and bumps. Half the time its level varies."""
    size = scipy.fft.next_fast_len(min(length, LONGEST_SECONDS * rate) + 1, real=True)
    octaves = np.log2(np.maximum(scipy.fft.rfftfreq(size, 1 / rate), _LOWEST_SLOPE_HZ) / _LOWEST_SLOPE_HZ)
    bumps = rng.normal(0, _BUMP_DECIBELS * rng.random(), _NOISE_BUMPS)
    decibels = np.interp(octaves, np.linspace(0, octaves[-1], _NOISE_BUMPS), bumps)
    decibels -= 3 * rng.uniform(*_NOISE_SLOPES) * octaves
    spectrum = rng.standard_normal(2 * len(octaves), np.float32).view(np.complex64)
    spectrum *= np.exp(decibels.astype(np.float32) * (np.log(10) / 20))
    spectrum[0] = 0
    noise = scipy.fft.irfft(spectrum, size)[:length]
    if rng.random() < 0.5:
        return noise
    levels = rng.uniform(0.3, 1, 2 + 2 * len(noise) // rate)
    envelope = np.interp(np.linspace(0, 1, len(noise)), np.linspace(0, 1, len(levels)), levels)
    return noise * envelope.astype(np.float32)


def _add_instrument(music: np.ndarray, rate: int, beat: int, key: int, rng: np.random.Generator) -> None:
    """Add a melody in the major scale on the MIDI note `key`, whose notes last 1/2, 1 or 2 times `beat` samples."""
    lowest = key + 12 * int(rng.integers(-2, 3))
    highest_hertz = 440 * 2 ** ((lowest + 12 - 69) / 12)
    harmonics = np.arange(1, max(2, min(30, int(rate / 2 / highest_hertz))))
    strengths = rng.random(len(harmonics)) / harmonics ** rng.uniform(0.5, 2)
    spectrum = np.append(0, strengths / np.linalg.norm(strengths))
    wavetable = scipy.fft.irfft(spectrum, _WAVETABLE_SIZE).astype(np.float32)

    # Plucked or struck notes begin at once and fade. Bowed or blown ones swell and hold.
    time = np.arange(2 * beat, dtype=np.float32) / rate
    attack, fading = (0.005, rng.uniform(2, 10)) if rng.random() < 0.5 else (0.06, 0.3)
    envelope = np.minimum(time / attack, 1) * np.exp(-fading * time) * rng.uniform(0.3, 1)
    vibrato = rng.uniform(0, 0.0002) * np.sin(2 * np.pi * 5.5 * time)
    start = 0
    while start < len(music):
        size = min(beat * int(rng.choice([1, 2, 4])) // 2, len(music) - start)
        hertz = 440 * 2 ** ((lowest + int(rng.choice(_MAJOR_SCALE)) - 69) / 12)
        phase = ((time[:size] + vibrato[:size]) * (hertz * _WAVETABLE_SIZE)).astype(np.int32)
        release = np.minimum(time[:size][::-1] / 0.02, 1)
        music[start : start + size] += wavetable[phase % _WAVETABLE_SIZE] * envelope[:size] * release
        start += size


def _add_drums(music: np.ndarray, rate: int, beat: int, rng: np.random.Generator) -> None:
    level = music.std() * rng.uniform(0.5, 3)
    time = np.arange(beat // 2, dtype=np.float32) / rate
    drums = [synthesize_noise(len(time), rate, rng) * np.exp(-rng.uniform(15, 60) * time) for _ in range(3)]
    drums = [drum * (level / drum.std()) for drum in drums]
    for start in range(0, len(music) - len(time), len(time)):
        if rng.random() < 0.7:
            music[start : start + len(time)] += drums[rng.integers(len(drums))]


def synthesize_music(length: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return up to `length` samples of a few instruments that play in one key, half of the time with drums."""
    music = np.zeros(min(length, LONGEST_SECONDS * rate), np.float32)
    beat = round(rate * 60 / rng.uniform(60, 170))
    key = int(rng.integers(54, 66))
    for _ in range(rng.integers(2, 6)):
        _add_instrument(music, rate, beat, key, rng)
    if rng.random() < 0.5:
        _add_drums(music, rate, beat, rng)
    return music


def _encode_and_decode(
    samples: np.ndarray, rate: int, container: str, codec: str, compression: float | None = None
) -> np.ndarray:
    """Return `samples` after a round trip through a libsndfile codec, which may add some at the end."""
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


def _restore_rate_and_length(samples: np.ndarray, rate: int, original_rate: int, length: int) -> np.ndarray:
    resampled = soxr.resample(samples, rate, original_rate)[:length]
    return np.pad(resampled, (0, length - len(resampled)))


@functools.cache
def _telephone_filter() -> np.ndarray:
    return scipy.signal.butter(4, _TELEPHONE_BAND, "bandpass", fs=_TELEPHONE_RATE, output="sos")


def apply_telephone(samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return `samples` after a line of 300 to 3,400 Hz with one of the telephone's codecs."""
    narrow = soxr.resample(np.pad(samples, (0, rate // 100)), rate, _TELEPHONE_RATE)
    filtered = scipy.signal.sosfilt(_telephone_filter(), narrow).astype(np.float32)
    codec = _TELEPHONE_CODECS[rng.integers(len(_TELEPHONE_CODECS))]
    return _restore_rate_and_length(
        _encode_and_decode(filtered, _TELEPHONE_RATE, "WAV", codec), _TELEPHONE_RATE, rate, len(samples)
    )


def apply_codec(samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Return `samples` after MP3 or Vorbis, near the lowest quality that each has at 16 kHz."""
    wide = soxr.resample(np.pad(samples, (0, rate // 10)), rate, _CODEC_RATE)
    container, codec = _CODECS[rng.integers(len(_CODECS))]
    coded = _encode_and_decode(wide, _CODEC_RATE, container, codec, rng.uniform(*_COMPRESSION))
    return _restore_rate_and_length(coded, _CODEC_RATE, rate, len(samples))
