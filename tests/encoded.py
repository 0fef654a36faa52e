"""Real encoded audio files of every kind, written by PyAV and by libsndfile."""

import av
import numpy as np
import soundfile

# By PyAV: the codec, the rate that it needs, and the muxer's options.
_BY_PYAV = {
    "a.m4a": ("aac", None, {}),
    "faststart.mp4": ("aac", None, {"movflags": "faststart"}),
    "fragments.mp4": ("aac", None, {"movflags": "empty_moov", "frag_duration": "500000"}),
    "a.webm": ("libopus", 48000, {}),
    "live.webm": ("libopus", 48000, {"live": "1"}),
    "a.mka": ("flac", None, {}),
    "a.aac": ("aac", None, {}),
    "a.wma": ("wmav2", None, {}),
    "a.flv": ("aac", None, {}),
    "lame.mp3": ("libmp3lame", None, {}),
    "no-length.mp3": ("libmp3lame", None, {"write_xing": "0"}),
    "ffmpeg.opus": ("libopus", None, {}),
    "ffmpeg.wav": ("pcm_s16le", None, {}),
}
_BY_LIBSNDFILE = {
    **{f"a.{ending}": {} for ending in ("wav", "flac", "ogg", "mp3", "aiff", "au", "caf", "w64", "rf64")},
    "a.opus": {"format": "OGG", "subtype": "OPUS"},
    "a.sph": {"format": "NIST"},
    "8-bit.wav": {"subtype": "PCM_U8"},
    "24-bit.wav": {"subtype": "PCM_24"},
    "double.wav": {"subtype": "DOUBLE"},
    "ulaw.wav": {"subtype": "ULAW"},
    "adpcm.wav": {"subtype": "IMA_ADPCM"},
}
KINDS = [*_BY_LIBSNDFILE, *_BY_PYAV]


def encode(path, samples, rate=16000, kind=None):
    """Write [samples] or [samples, channels] in one of `KINDS`, by default the one that the file's name is."""
    kind = kind or path.name
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind in _BY_LIBSNDFILE:
        soundfile.write(path, samples, rate, **_BY_LIBSNDFILE[kind])
        return path
    codec, coded_rate, options = _BY_PYAV[kind]
    with av.open(str(path), "w", options=options) as container:
        add_track(container, samples, rate, codec, coded_rate)()
    return path


def add_track(container, samples, rate, codec, coded_rate=None, start=0, lost=(0, 0)):
    """Add a track, and return the function that writes it. All tracks are added before any is written.

    It begins at `start`, and lacks the packets in the span `lost`. Both are in seconds.
    """
    planes = np.ascontiguousarray(np.atleast_2d(samples.T), np.float32)
    layout = "mono" if len(planes) == 1 else "stereo"
    track = container.add_stream(codec, rate=coded_rate or rate, layout=layout)
    track.bit_rate = 48000
    frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=layout)
    frame.sample_rate = rate
    frame.pts = start * rate

    def write():
        packets = [*track.encode(frame), *track.encode(None)]
        container.mux([each for each in packets if not lost[0] <= each.pts * each.time_base < lost[1]])

    return write
