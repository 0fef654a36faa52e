import collections

import numpy as np
import pytest
import soundfile
from scipy.signal import butter, fftconvolve, sosfilt, welch

from asrkit.core import AsrkitError
from asrkit.data.augmentation.conditions import (
    BACKGROUNDS,
    CONDITIONS,
    AudioAugmenter,
    ConditionConfig,
    NoiseConfig,
    NoiseRecordings,
    RecordedSources,
    find_noise,
    make_augmenter,
    mix,
    read_rir,
)
from asrkit.data.augmentation.simulation import apply_codec, apply_telephone, reverberate, simulate_rir

RATE = 16000
HISS = np.random.default_rng(0).normal(0, 0.1, 2 * RATE).astype(np.float32)


class Voice:
    def __init__(self, hertz):
        self.id = str(hertz)
        self.hertz = hertz

    def load_audio(self):
        return np.sin(2 * np.pi * self.hertz / 8000 * np.arange(8000)).astype(np.float32), 8000


def met(name, samples, seed, rate=RATE, **folders):
    voices = [Voice(hertz) for hertz in (500, 1000, 2000)]
    augmenter = AudioAugmenter(RecordedSources(**folders), voices, (7, 7))
    return augmenter.apply(samples, rate, "1000", [name], np.random.default_rng(seed))


def snr_of(mixed):
    return 10 * np.log10(np.square(HISS).sum() / np.square(mixed - HISS).sum())


def with_musan(paths, snr_range, seed):
    augmenter = make_augmenter(ConditionConfig(), NoiseConfig(True, 1, snr_range), paths, [])
    return augmenter.apply(HISS, RATE, "a", *augmenter.draw("a", np.random.default_rng(seed)))


def decibels(samples, low=0, high=RATE):
    hertz, power = welch(samples, RATE, nperseg=1024)
    return 10 * np.log10(power[(low <= hertz) & (hertz <= high)].mean())


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_condition_is_a_function_of_the_generator(name):
    assert np.array_equal(met(name, HISS, 1), met(name, HISS, 1))
    assert not np.array_equal(met(name, HISS, 1), HISS)
    assert len({met(name, HISS, seed).tobytes() for seed in range(6)}) > 1


@pytest.mark.parametrize("name", CONDITIONS)
@pytest.mark.parametrize(("length", "rate"), [(1, 16000), (161, 8000), (7 * 8000 + 1, 8000), (4000, 44100)])
def test_any_audio_keeps_its_length_and_stays_finite(name, length, rate):
    for seed, level in enumerate([0, 1e-6, 1, 30]):
        heard = met(name, level * np.resize(HISS, length), seed, rate)
        assert (heard.shape, heard.dtype) == ((length,), np.float32)
        assert np.isfinite(heard).all()


@pytest.mark.parametrize("name", BACKGROUNDS)
def test_a_background_is_as_loud_as_asked(name):
    assert snr_of(met(name, HISS, 0)) == pytest.approx(7, abs=0.01)


def test_a_noise_file_is_drawn_in_proportion_to_its_duration(tmp_path):
    soundfile.write(tmp_path / "short.wav", np.full(8000, -0.5), 8000)
    soundfile.write(tmp_path / "long.wav", np.full(36000, 0.5), 4000)
    recordings = NoiseRecordings(find_noise(tmp_path))
    rng = np.random.default_rng(0)
    assert np.mean([recordings.draw(400, 8000, rng).mean() > 0 for _ in range(500)]) == pytest.approx(
        0.9, abs=0.04
    )


def test_real_noise_is_mixed_within_the_range(unpacked):
    paths = list(find_noise(unpacked("musan")))
    ratios = [snr_of(with_musan(paths, (3, 9), seed)) for seed in range(30)]
    assert len(paths) == 5 and 2.99 < min(ratios) < 5 < 7 < max(ratios) < 9.01


def test_short_stereo_noise_is_repeated(tmp_path):
    soundfile.write(tmp_path / "n.wav", np.random.default_rng(0).normal(0, 0.1, (500, 2)), 44100)
    mixed = with_musan([tmp_path / "n.wav"], (5, 5), 0)
    assert snr_of(mixed) == pytest.approx(5, abs=0.01) and (mixed != HISS)[-100:].any()


def test_a_noise_file_that_is_no_audio_is_named(tmp_path):
    (tmp_path / "n.wav").write_text("text")
    with pytest.raises(AsrkitError, match=r"n\.wav: the file is not audio"):
        find_noise(tmp_path)


@pytest.mark.parametrize(("speech", "noise"), [(HISS, 0 * HISS), (0 * HISS, HISS), (0 * HISS, 0 * HISS)])
def test_silence_on_either_side_leaves_the_speech_unchanged(speech, noise):
    assert np.array_equal(mix(speech, noise, 10), speech)


def test_babble_is_of_the_other_utterances():
    added = sum(met("babble", HISS, seed) - HISS for seed in range(5))
    assert decibels(added, 980, 1020) < min(decibels(added, 480, 520), decibels(added, 1980, 2020)) - 40


ROOMS = [simulate_rir(RATE, np.random.default_rng(seed)) for seed in range(60)]
DIRECT = RATE // 400
"""The direct sound is the first 2.5 ms, as in the ACE challenge."""


def reverberation_time(rir):
    """As in ISO 3382, from 5 to 25 dB down Schroeder's integral."""
    remaining = np.square(rir[DIRECT:], dtype=np.float64)[::-1].cumsum()[::-1]
    fallen = -10 * np.log10(remaining / remaining[0])
    return 3 * (np.searchsorted(fallen, 25) - np.searchsorted(fallen, 5)) / RATE


def test_simulated_rooms_decay_as_offices_and_halls_do():
    times = [reverberation_time(rir) for rir in ROOMS]
    assert 0.05 < min(times) < 0.2 and 0.7 < max(times) < 1.5


def test_the_treble_of_simulated_rooms_decays_faster_than_the_bass():
    bass, treble = (butter(4, band, "bandpass", fs=RATE, output="sos") for band in ([180, 360], [5000, 7500]))
    ratios = [
        reverberation_time(sosfilt(treble, rir)) / reverberation_time(sosfilt(bass, rir)) for rir in ROOMS
    ]
    assert 0.4 < np.median(ratios) < 0.8


def test_talkers_are_near_and_far_and_a_livelier_room_has_less_direct_sound():
    ratios = [10 * np.log10(np.square(rir[:DIRECT]).sum() / np.square(rir[DIRECT:]).sum()) for rir in ROOMS]
    assert -20 < min(ratios) < -8 and 5 < max(ratios) < 20
    assert np.corrcoef(ratios, [reverberation_time(rir) for rir in ROOMS])[0, 1] < 0


@pytest.mark.parametrize(("length", "taps"), [(1, 9), (700, 1), (1536, 512), (32000, 4095), (300, 4000)])
def test_reverberation_is_a_convolution(length, taps):
    rir = HISS[::-1][:taps].copy()
    expected = fftconvolve(HISS[:length], rir)[:length]
    expected *= np.linalg.norm(HISS[:length]) / np.linalg.norm(expected)
    np.testing.assert_allclose(reverberate(HISS[:length], rir), expected, atol=1e-5)


def test_a_recorded_room_delays_nothing(tmp_path):
    response = np.zeros((8000, 2), np.float32)
    response[[3000, 3800], 0] = [-0.8, 0.4]
    response[100, 1] = 1
    soundfile.write(tmp_path / "hall.flac", response, RATE, "PCM_24")
    expected = -0.8 * HISS + 0.4 * np.pad(HISS, (800, 0))[: len(HISS)]
    expected *= np.linalg.norm(HISS) / np.linalg.norm(expected)
    np.testing.assert_allclose(met("room", HISS, 0, rooms_dir=tmp_path), expected, atol=1e-5)


def test_real_rooms_and_music_are_read(unpacked):
    folder = unpacked("scenes")
    click = np.pad(np.ones(1, np.float32), (0, RATE))
    for path in (folder / "rooms").glob("*.[wfo][alg]*"):
        heard = np.square(reverberate(click, read_rir(path, RATE)))
        assert heard[: RATE // 10].sum() > heard[RATE // 2 :].sum() > 0
    assert (met("room", HISS, 0, rooms_dir=folder / "rooms") != met("room", HISS, 0)).any()
    assert (met("music", HISS, 0, music_dir=folder / "music") != met("music", HISS, 0)).any()


def test_a_folder_without_a_usable_room_is_named(tmp_path):
    with pytest.raises(AsrkitError, match="Correct --rooms-dir"):
        met("room", HISS, 0, rooms_dir=tmp_path)
    soundfile.write(tmp_path / "nothing.wav", np.zeros(100), RATE)
    with pytest.raises(AsrkitError, match=r"nothing\.wav: the room response is silent"):
        met("room", HISS, 0, rooms_dir=tmp_path)


@pytest.mark.parametrize("seed", range(6))
def test_the_telephone_passes_its_band_alone(seed):
    heard = apply_telephone(HISS, RATE, np.random.default_rng(seed))
    assert decibels(heard, 600, 2800) == pytest.approx(decibels(HISS), abs=3)
    assert decibels(heard, 4200) < decibels(HISS) - 50
    assert decibels(heard, 30, 100) < decibels(HISS) - 6


@pytest.mark.parametrize("channel", [apply_telephone, apply_codec])
def test_a_channel_keeps_the_timing(channel):
    burst = HISS * (np.arange(len(HISS)) // 4000 == 3)
    for seed in range(6):
        power = np.square(channel(burst, RATE, np.random.default_rng(seed)))
        assert power[12000 - 160 : 16000 + 160].sum() > 0.95 * power.sum()


def test_conditions_are_drawn_with_their_probabilities_and_the_channel_comes_last(tmp_path):
    soundfile.write(tmp_path / "n.wav", HISS, RATE)
    config = ConditionConfig(room_prob=0.5, music_prob=0.2, noise_prob=0.8, codec_prob=0.1)
    rng = np.random.default_rng(0)
    augmenter = make_augmenter(config, NoiseConfig(musan_prob=0.3), [tmp_path / "n.wav"], [])
    drawn = [augmenter.draw("a", rng)[0] for _ in range(3000)]
    counts = collections.Counter(name for names in drawn for name in names)
    shares = {name: count / 3000 for name, count in counts.items()}
    assert shares == pytest.approx(
        {"room": 0.5, "music": 0.2, "noise": 0.8, "musan": 0.3, "codec": 0.1}, abs=0.03
    )
    assert not any("codec" in names[:-1] for names in drawn)
    assert all(("music" in names) != ("noise" in names) for names in drawn)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"music_prob": 0.6, "noise_prob": 0.6}, "add up to more than 1"),
        ({"background_snr": (20, 5)}, "the lower first"),
        ({"rooms_dir": "rooms"}, "no effect while room_prob is 0"),
    ],
)
def test_settings_that_cannot_hold_are_refused(settings, message):
    with pytest.raises(AsrkitError, match=message):
        ConditionConfig(**settings)
