"""Reading the audio that a manifest describes."""

import numpy as np
import pytest
import soundfile

from asrkit.core import AsrkitError
from asrkit.data.audio.cuts import make_cut, make_recording, read_cut
from asrkit.data.audio.files import AudioFile, read_span
from tests.encoded import KINDS, add_track, encode
from tests.programs import speak

SOUND = speak("LO HI NO ION " * 2)
SOUND = (SOUND * np.linspace(0.2, 1, len(SOUND))).astype(np.float32)
"""No two parts of it are alike."""


def read_whole(path):
    with AudioFile(path) as file:
        return np.concatenate(list(file.blocks())), file


def supervision(start, duration, channel=0):
    return {"id": "u", "recording_id": "r", "start": start, "duration": duration, "channel": channel}


def assert_spans_match_one_pass(path, starts):
    whole, file = read_whole(path)
    for start in starts:
        span = read_span(path, start, 0.8, file.rate)
        first = round(start * file.rate)
        # Matroska's timestamps are whole milliseconds.
        shifts = (
            range(-file.rate // 500, file.rate // 500) if path.suffix in (".webm", ".mka", ".mkv") else [0]
        )
        parts = [whole[max(0, first + shift) :][: round(0.8 * file.rate)] for shift in shifts]
        assert min(np.abs(span - part).max() for part in parts) < 0.02, start


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "a.wma"])
def test_a_span_has_the_samples_of_one_pass_and_a_recording_their_number(tmp_path, kind):
    path = encode(tmp_path / kind, SOUND)
    whole, file = read_whole(path)
    assert file.is_seekable
    assert_spans_match_one_pass(path, [0, 0.3, 0.77, 1.2, 1.5, 1.9, 2.013, 2.5, 2.9])
    assert make_recording("r", path)["duration"] == pytest.approx(len(whole) / file.rate, abs=1e-4)


@pytest.mark.parametrize(
    "kind", ["a.wav", "a.flac", "a.ogg", "a.opus", "a.m4a", "a.webm", "a.flv", "lame.mp3"]
)
def test_concatenated_files_are_not_seekable(tmp_path, kind):
    (tmp_path / kind).write_bytes(2 * encode(tmp_path / kind, SOUND).read_bytes())
    assert not read_whole(tmp_path / kind)[1].is_seekable


def test_a_span_that_seeking_cannot_reach_is_read_from_the_start(tmp_path):
    second = encode(tmp_path / "a.wav", SOUND[::-1]).read_bytes()
    (tmp_path / "a.wav").write_bytes(encode(tmp_path / "a.wav", SOUND).read_bytes() + second)
    assert_spans_match_one_pass(tmp_path / "a.wav", [1, len(SOUND) / 16000 - 0.4, 6])


def test_wma_whose_timestamps_are_off_is_not_seekable(tmp_path):
    assert not read_whole(encode(tmp_path / "a.wma", SOUND))[1].is_seekable


def test_a_span_in_or_after_lost_packets_keeps_its_time(tmp_path):
    import av

    with av.open(str(tmp_path / "gap.mkv"), "w") as container:
        add_track(container, np.tile(SOUND, 2), 16000, "flac", lost=(2, 4))()
    assert_spans_match_one_pass(tmp_path / "gap.mkv", [1.6, 2.8, 3.7, 4.2, 6])


def test_a_late_span_of_a_long_file_reads_little_of_it(tmp_path):
    path = encode(tmp_path / "a.flac", np.tile(SOUND, 10))
    data = bytearray(path.read_bytes())
    data[20_000:22_000] = bytes(2000)
    path.write_bytes(data)
    np.testing.assert_allclose(
        read_span(path, 9 * len(SOUND) / 16000, 1, 16000)[:, 0], SOUND[:16000], atol=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "tolerance"), [("a.wav", 0), ("a.flac", 0), ("a.mp3", 1e-3), ("a.opus", 0.06)]
)
@pytest.mark.parametrize("speed", [1, 0.9, 1.1])
def test_a_cut_has_the_audio_that_lhotse_reads(tmp_path, kind, tolerance, speed):
    from lhotse import MonoCut, Recording

    path = encode(tmp_path / kind, np.column_stack([SOUND[::-1], SOUND]))
    recording = make_recording("r", path)
    assert recording == Recording.from_file(path, "r").to_dict()
    cut = make_cut(recording, supervision(1.2345, 1.5, channel=1), speed)
    samples, rate = read_cut(cut)
    assert rate == 16000
    np.testing.assert_allclose(
        samples[50:-50], MonoCut.from_dict(cut).load_audio()[0, 50:-50], atol=tolerance
    )


def test_audio_that_is_shorter_than_its_manifest_says_is_named(tmp_path):
    recording = make_recording("r", encode(tmp_path / "a.wav", SOUND))
    soundfile.write(tmp_path / "a.wav", SOUND[:16000], 16000)
    with pytest.raises(AsrkitError, match=r"a\.wav: the audio is missing, truncated"):
        read_cut(make_cut(recording, supervision(0, 3)))


def test_a_command_in_a_manifest_is_not_run(tmp_path):
    recording = make_recording("r", encode(tmp_path / "a.wav", SOUND))
    command = recording | {
        "sources": [{"type": "command", "channels": [0], "source": f"touch {tmp_path}/ran"}]
    }
    reverberated = recording | {
        "transforms": [{"name": "ReverbWithImpulseResponse", "kwargs": {"rir": command}}]
    }
    for hostile, message in ((command, "comes from a command"), (reverberated, "is not applied")):
        with pytest.raises(AsrkitError, match=message):
            read_cut({"recording": hostile, "start": 0, "duration": 1, "channel": 0})
    assert not (tmp_path / "ran").exists()
