"""The audio reader, on real encoded files: whole, cut, joined, damaged and hostile."""

import re
import socket
import struct

import av
import numpy as np
import pytest
import soundfile
import soxr
from scipy.signal import correlate

from asrkit.core import AsrkitError
from asrkit.corpus.checking.probing import probe
from asrkit.corpus.importers.clips import Audio
from asrkit.data.audio.files import AudioFile, UnreadableAudio, read_span
from asrkit.data.audio.stream import AudioSource, AudioStream
from tests.encoded import KINDS, add_track, encode
from tests.programs import speak

SOUND = speak("LO HI NO ION " * 2)
SECONDS = len(SOUND) / 16000
PADDING = 0.15
"""What a lossy codec may add to a file, in seconds."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoded")
    return {kind: encode(folder / kind, SOUND).read_bytes() for kind in KINDS}


def read(source):
    """Return [samples, channels] and the rate."""
    with AudioFile(source) as file:
        samples = np.concatenate(list(file.blocks()))
    assert not file.doubt
    return samples, file.rate


def seconds_in(source):
    samples, rate = read(source)
    return len(samples) / rate


def imported_samples(folder, name, found):
    """Return the audio that training reads of a file that was probed."""
    path = folder / "copies" / found.copy if found.copy else folder / name
    return read_span(path, 0, 60, found.rate)[:, 0]


def probed(folder, name, data):
    (folder / name).write_bytes(data)
    return probe(Audio(str(folder / name)), folder / "copies", allow_commands=False)


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_file_gives_its_sound_and_is_imported_as_training_will_read_it(files, tmp_path, kind):
    samples, rate = read(files[kind])
    assert len(samples) / rate == pytest.approx(SECONDS, abs=PADDING)
    likeness = correlate(soxr.resample(samples[:, 0], rate, 16000), SOUND).max() / np.square(SOUND).sum()
    assert likeness == pytest.approx(1, abs=0.1)

    found = probed(tmp_path, kind, files[kind])
    stored = imported_samples(tmp_path, kind, found)
    assert found.samples == len(stored)
    assert stored.std() == pytest.approx(SOUND.std(), rel=0.1)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "ULAW", "ALAW"])
@pytest.mark.parametrize("channels", [1, 3, 10])
def test_samples_are_exactly_those_of_libsndfile(tmp_path, subtype, channels):
    path = tmp_path / "a.wav"
    soundfile.write(path, np.random.default_rng(0).uniform(-1, 1, (70_000, channels)), 22050, subtype)
    assert np.array_equal(read(path)[0], soundfile.read(path, dtype="float32", always_2d=True)[0])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "no-length.mp3"])
@pytest.mark.parametrize("share", [0.51, 0.67, 0.9])
def test_a_file_that_breaks_off_is_left_out(files, tmp_path, kind, share):
    found = probed(tmp_path, kind, files[kind][: int(share * len(files[kind]))])
    assert (found.kind, found.samples) == ("truncated audio", 0), found.cause


def test_a_stream_says_where_its_file_breaks_off(files, tmp_path):
    (tmp_path / "a.wav").write_bytes(files["a.wav"][: 44 + 2 * 32768])
    with pytest.raises(AsrkitError, match=r"a\.wav: the file breaks off after 2\.05 s"):
        AudioStream.open(tmp_path / "a.wav").peek(60)


@pytest.mark.parametrize("kind", ["a.wav", "a.aiff", "a.au", "a.w64", "a.rf64", "a.sph"])
def test_a_header_that_overstates_by_some_milliseconds_is_no_fault(files, tmp_path, kind):
    short = files[kind][: -2 * 363]
    assert np.array_equal(read(short)[0], read(files[kind])[0][:-363])
    assert probed(tmp_path, kind, short).samples == len(SOUND) - 363


def test_a_wav_that_holds_mp3_is_whole(tmp_path):
    with av.open(str(tmp_path / "a.wav"), "w") as container:
        add_track(container, SOUND, 16000, "libmp3lame")()
    assert seconds_in(tmp_path / "a.wav") == pytest.approx(SECONDS, abs=PADDING)


def onset(samples):
    """Return the time of the first tone, at 16 kHz."""
    return np.argmax(np.abs(samples) > 0.15) / 16000


@pytest.mark.parametrize("name", ["late.mkv", "late.mp4", "late.ts", "late.flv"])
def test_sound_that_begins_after_the_picture_keeps_its_time_also_in_a_corpus(tmp_path, name):
    with av.open(str(tmp_path / name), "w") as container:
        video = container.add_stream("flv" if name == "late.flv" else "mpeg4", rate=25, width=32, height=32)
        write = add_track(container, SOUND, 16000, "aac", start=3)
        for index in range(200):
            picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24")
            picture.pts = index
            container.mux(video.encode(picture))
        container.mux(video.encode())
        write()
    assert onset(read(tmp_path / name)[0]) == pytest.approx(3, abs=0.07)
    found = probed(tmp_path, name, (tmp_path / name).read_bytes())
    assert onset(imported_samples(tmp_path, name, found)) == pytest.approx(3, abs=0.07)


@pytest.mark.parametrize("name", ["gap.mkv", "gap.ts", "gap.flv"])
def test_lost_packets_become_silence_and_move_no_later_sound(tmp_path, messages, name):
    with av.open(str(tmp_path / name), "w") as container:
        add_track(container, speak(" HI", pause=8), 16000, "aac", lost=(3, 7))()
    assert onset(AudioStream.open(tmp_path / name).peek(60)) == pytest.approx(8, abs=0.07)
    assert re.search(r"has no audio from 3\.\d to 7\.\d s", messages[0])


def test_joined_broadcasts_whose_clock_jumps_follow_each_other(tmp_path):
    data = b""
    for start in (20, 0, 9000):
        with av.open(str(tmp_path / "a.ts"), "w") as container:
            add_track(container, SOUND, 16000, "aac", start=start)()
        data += (tmp_path / "a.ts").read_bytes()
    assert seconds_in(data) == pytest.approx(3 * SECONDS, abs=3 * PADDING)


@pytest.mark.parametrize("name", ["film.mkv", "film.mp4"])
def test_the_default_track_is_read_unless_another_is_chosen(tmp_path, name):
    with av.open(str(tmp_path / name), "w") as container:
        writers = [add_track(container, SOUND[: 16000 * seconds], 16000, "aac") for seconds in (1, 2, 3)]
        container.streams[1].disposition = av.stream.Disposition.default
        for write in writers:
            write()
    for track, seconds in ((None, 2), (1, 1), (3, 3)):
        stream = AudioStream(AudioSource.of_file(tmp_path / name, track))
        assert len(stream.peek(60)) / 16000 == pytest.approx(seconds, abs=PADDING)
    with pytest.raises(AsrkitError, match=r"no audio track 4\. Choose one from 1 to 3"):
        AudioSource.of_file(tmp_path / name, 4)


def test_samples_of_16_bits_have_one_scale_in_any_type():
    pcm = (SOUND * 2**15).astype(np.int16)
    for part in (pcm, pcm // 4000):  # a stream's chunk may be nearly silent
        shifted = part.astype(np.int32) << 16
        wider = [part.astype(kind) for kind in (np.int32, np.int64, np.float32)]
        for given in (part, part.tolist(), *wider, part / 2**15, *[shifted] * (part is pcm)):
            assert np.array_equal(AudioStream.of_samples(given, 16000).peek(60), part / 2**15)


def test_an_ogg_without_a_last_page_is_read_with_a_warning(files, tmp_path, messages):
    (tmp_path / "a.opus").write_bytes(files["a.opus"][: files["a.opus"].rindex(b"OggS")])
    assert len(AudioStream.open(tmp_path / "a.opus").peek(60)) > 48000
    assert "a part of it may be missing" in messages[0]


@pytest.mark.parametrize("kind", ["a.flac", "a.mp3", "a.m4a", "a.aac", "a.ogg", "a.opus", "a.webm"])
def test_damage_in_the_middle_is_noticed(files, tmp_path, kind):
    data = bytearray(files[kind])
    middle = len(data) * 6 // 10
    data[middle : middle + 2000] = np.random.default_rng(0).bytes(2000)
    assert probed(tmp_path, kind, data).kind == "truncated audio"


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("a.wma", "fragments.mp4")])
def test_joined_files_are_read_to_the_end(files, tmp_path, kind):
    found = probed(tmp_path, kind, 2 * files[kind])
    assert found.samples / max(found.rate, 1) == pytest.approx(2 * SECONDS, abs=2 * PADDING), found.cause


@pytest.mark.parametrize("kind", ["a.wav", "lame.mp3"])
def test_joined_files_may_differ_in_rate_and_channels(files, tmp_path, kind):
    stereo = np.outer(speak("HHHHHHHH", 44100), [1, 1])
    samples, rate = read(files[kind] + encode(tmp_path / kind, stereo, 44100).read_bytes())
    assert samples.shape == (pytest.approx(16000 * (SECONDS + 1.2), abs=16000 * PADDING), 1)
    assert np.abs(np.fft.rfft(samples[-rate:, 0])).argmax() == 1300


@pytest.mark.parametrize("stated", [0, 20_000, 20_001, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_is_read_whole_whatever_size_it_states(files, stated):
    data = bytearray(files["a.wav"])
    data[40:44] = struct.pack("<I", stated)
    assert np.array_equal(read(bytes(data))[0], read(files["a.wav"])[0])


def test_an_aiff_that_states_too_little_is_read_whole(files):
    data = bytearray(files["a.aiff"])
    size = data.index(b"SSND") + 4
    data[size : size + 4] = struct.pack(">I", 20_008)
    assert np.array_equal(read(bytes(data))[0], read(files["a.aiff"])[0])


ID3V1 = b"TAG" + b"a title".ljust(125, b"\0")


@pytest.mark.parametrize(
    ("kind", "trailer"),
    [
        ("a.wav", b"LIST" + struct.pack("<I", 4000) + b"INFO" * 1000),
        ("a.wav", ID3V1),
        ("a.flac", ID3V1),
        ("a.ogg", ID3V1),
        ("a.aac", ID3V1),
        ("a.mp3", ID3V1),
        ("no-length.mp3", b"APETAGEX" + bytes(900) + ID3V1),
        ("no-length.mp3", b"left by some program" * 40),
    ],
    ids=lambda value: str(value[:13]),
)
def test_what_follows_the_audio_is_neither_sound_nor_damage(files, kind, trailer):
    assert seconds_in(files[kind] + trailer) == seconds_in(files[kind])


def test_a_title_that_is_not_utf8_does_no_harm(files):
    title = b"INFO" + b"INAM" + struct.pack("<I", 6) + "cafés\0".encode("latin-1")
    tagged = files["a.wav"] + b"LIST" + struct.pack("<I", len(title)) + title
    assert np.array_equal(read(tagged)[0], read(files["a.wav"])[0])


@pytest.mark.parametrize("name", ["two.mkv", "two.mp4"])
def test_the_first_of_several_tracks_is_read_and_a_longer_one_is_no_fault(tmp_path, messages, name):
    with av.open(str(tmp_path / name), "w") as container:
        for write in [add_track(container, part, 16000, "aac") for part in (SOUND[:16000], SOUND)]:
            write()
    assert len(AudioStream.open(tmp_path / name).peek(60)) / 16000 == pytest.approx(1, abs=PADDING)
    assert "audio track 1 of 2 is read" in messages[0]


@pytest.mark.parametrize("name", ["list.m3u8", "list.ffconcat", "list.wav"])
def test_a_playlist_opens_no_other_file_and_no_address(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "a.aac", SOUND)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n"
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.aac"
        for text in (
            "ffconcat version 1.0\nfile a.aac\n",
            playlist.format("a.aac"),
            playlist.format(address),
        ):
            (tmp_path / name).write_text(text)
            with pytest.raises(UnreadableAudio, match="is not audio"):
                AudioFile(tmp_path / name)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_random_damage_raises_nothing_but_the_readers_own_errors(files):
    rng = np.random.default_rng(0)
    refused = 0
    for kind in 4 * KINDS:
        data = np.frombuffer(files[kind][: rng.choice([30, 300, 6000])], np.uint8).copy()
        data[rng.integers(0, min(len(data), 200), 3)] = rng.integers(0, 256, 3)
        try:
            with AudioFile(data.tobytes()) as file:
                assert all(block.shape[1] == file.channels for block in file.blocks())
        except UnreadableAudio:
            refused += 1
    assert refused > 2 * len(KINDS)


@pytest.mark.parametrize("gains", [(1, -1), (-0.6, 1), (1, 1, -1, -1)])
def test_channels_that_cancel_are_turned_over(tmp_path, messages, gains):
    channels = np.outer(SOUND, gains)
    expected = np.sign(gains[0]) * np.abs(gains).mean() * SOUND
    for stream in (
        AudioStream.open(encode(tmp_path / "a.wav", channels)),
        AudioStream.of_samples(channels.T, 16000),
    ):
        assert np.abs(stream.peek(60) - expected).max() < 1e-4
    assert len(messages) == 2 and "channels cancel" in messages[0]


def test_unrelated_channels_are_averaged_without_a_word(messages):
    channels = np.random.default_rng(0).normal(0, 0.1, (16000, 2)) + np.array([0.3, -0.3])
    assert np.allclose(AudioStream.of_samples(channels, 16000).peek(60), channels.mean(1), atol=1e-6)
    assert not messages
