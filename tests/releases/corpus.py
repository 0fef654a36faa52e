"""The corpus that the stored folders were made from: each sound is a tone.

The stored results depend on every sample, so nothing here may change.
"""

import random

import numpy as np
import soundfile

PITCHES = {" ": 0, "L": 300, "O": 700, "H": 1300, "I": 2100, "N": 3200}
WORDS = ["LO", "HI", "NO", "ION"]
LEXICON = "LO L O\nHI H I\nNO N O\nNO N O O\nKNOW N O\nION I O N\n"
# KNOW sounds like NO. It is rare in the transcripts and replaces NO in the larger LM's text, so the words
# show which LM chose them.
SOUNDS = {"KNOW": "NO"}
PARTS = [("train-clean-5", 1, 16), ("dev-clean", 2, 3), ("dev-clean-2", 3, 4)]


def tones(words, seed, sampling_rate=16000):
    """Return the samples of `words`: about 0.11 s a sound, with pauses between the words and at both ends."""
    rng = np.random.default_rng(seed)
    sounds = " ".join(SOUNDS.get(word, word) for word in words)
    pieces = []
    for sound in f" {sounds} ":
        times = np.arange(round(rng.uniform(0.1, 0.12) * sampling_rate)) / sampling_rate
        pieces.append(0.3 * np.sin(2 * np.pi * PITCHES[sound] * times))
    samples = np.concatenate(pieces)
    return samples + rng.normal(0, 0.01 * (sampling_rate / 16000) ** 0.5, len(samples))


def write_corpus(folder):
    """Write the corpus in LibriSpeech's layout, with its lexicon and the text of its LM."""
    draw = random.Random(0)
    sentences = []
    for part, speaker, count in PARTS:
        chapter = folder / "LibriSpeech" / part / str(speaker) / "7"
        chapter.mkdir(parents=True)
        lines = []
        for index in range(count):
            key = f"{speaker}-7-{index}"
            words = draw.sample(WORDS, k=draw.randint(2, 3))
            if key == "1-7-0":
                words = ["KNOW", "HI"]
            soundfile.write(chapter / f"{key}.flac", tones(words, seed=[speaker, index]), 16000)
            lines.append(f"{key} {' '.join(words)}\n")
            if part == "train-clean-5":
                sentences.append(f"{' '.join(words)}\n")
        (chapter / f"{speaker}-7.trans.txt").write_text("".join(lines))
    (folder / "lexicon.txt").write_text(LEXICON)
    (folder / "text.txt").write_text("".join(sentences))


def write_inputs(folder):
    """Write what a trained model is used on: two recordings, and the text of a larger LM."""
    folder.mkdir()
    soundfile.write(folder / "16000.flac", tones(["HI", "NO", "ION"], seed=1), 16000)
    soundfile.write(folder / "22050.flac", tones(["NO", "LO"], seed=2, sampling_rate=22050), 22050)
    draw = random.Random(1)
    sentences = [" ".join(draw.choices(["LO", "HI", "KNOW", "ION"], k=3)) for _ in range(60)]
    (folder / "text.txt").write_text("".join(f"{sentence}\n" for sentence in sentences))
