"""What happens to people's corpora. Each function spoils one recording or its text, and says what should follow."""

import numpy as np
import soundfile

from asrkit.data.audio.resampling import resample


def _converted(path, ending, **options):
    soundfile.write(target := path.with_suffix(ending), *soundfile.read(path), **options)
    path.unlink()
    return target


def _halved(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])


def _sized(path, size):
    data = path.read_bytes()
    path.write_bytes(data[:4] + size + data[8:40] + size + data[44:])


def without_xing(path):
    """The first frame is large, so that a length guessed from it is far too short."""
    samples, rate = soundfile.read(path)
    samples[: rate // 4] += np.random.default_rng(0).normal(0, 0.2, rate // 4)
    samples[-len(samples) // 2 :] = 0
    soundfile.write(path, samples, rate)
    data = (mp3 := _converted(path, ".mp3")).read_bytes()
    mp3.write_bytes(data[data.index(data[:2], 50) :])
    return mp3


def _streamed_flac(path):
    data = (flac := _converted(path, ".flac")).read_bytes()
    flac.write_bytes(data[:22] + bytes(4) + data[26:])


def _text(path, change):
    path.with_suffix(".txt").write_text(change(path.with_suffix(".txt").read_text().strip()))


def _rewritten(path, change, rate=16000):
    soundfile.write(path, change(soundfile.read(path, dtype="float32")[0]), rate)


FATAL = {
    "deleted": ("missing audio", lambda path: path.unlink()),
    "no bytes": ("empty audio", lambda path: path.write_bytes(b"")),
    "no samples": ("empty audio", lambda path: _rewritten(path, lambda x: x[:0])),
    "all zeros": ("empty audio", lambda path: _rewritten(path, lambda x: 0 * x)),
    "a web page": ("undecodable audio", lambda path: path.write_text("<html>404</html>")),
    "cut WAV": ("truncated audio", _halved),
    "cut FLAC": ("truncated audio", lambda path: _halved(_converted(path, ".flac"))),
    "cut MP3": ("truncated audio", lambda path: _halved(_converted(path, ".mp3"))),
    "cut SPHERE": ("truncated audio", lambda path: _halved(_converted(path, ".sph", format="NIST"))),
    "no text": ("no transcript", lambda path: path.with_suffix(".txt").unlink()),
    "blank text": ("empty text", lambda path: _text(path, lambda _: " ... \n")),
    "a page of text": ("text too long", lambda path: _text(path, lambda text: f"{text} AND SO ON " * 40)),
    "Latin-1": ("unreadable line", lambda path: path.with_suffix(".txt").write_bytes(b"caf\xe9")),
}
HARMLESS = {
    "8 kHz": ("mixed rates", lambda path: _rewritten(path, lambda x: resample(x, 16000, 8000), 8000)),
    "right channel only": (
        "mixed channels",
        lambda path: _rewritten(path, lambda x: np.stack([0 * x, x], 1)),
    ),
    "streamed WAV of size 0": (None, lambda path: _sized(path, bytes(4))),
    "streamed WAV": (None, lambda path: _sized(path, b"\xff" * 4)),
    "streamed FLAC": (None, _streamed_flac),
    "MP3": (None, lambda path: _converted(path, ".mp3")),
    "MP3 without a length": (None, without_xing),
    "digits": ("digits", lambda path: _text(path, lambda text: f"{text} 42")),
    "symbols": ("stray symbols", lambda path: _text(path, lambda text: f"{text} %")),
}


def damage(files):
    """Spoil each of `files` in the next way. Return each one's stem with that way's name."""
    ways = list((FATAL | HARMLESS).items())
    for index, path in enumerate(files):
        ways[index % len(ways)][1][1](path)
    return {path.stem: ways[index % len(ways)][0] for index, path in enumerate(files)}
