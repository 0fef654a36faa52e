"""Tasks in the layouts of AN4 and VCTK that are small enough to learn in seconds."""

import random
import shutil

import soundfile
import soxr

from asrkit.recipe.demo.espeak import Synthesizer

DIGITS = {"ZERO", "OH", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"}
VCTK_WORDS = ["please", "call", "Stella", "bring", "snow", "cheese", "brother", "frog"]


def make_an4_digits(an4, folder):
    """Copy the real AN4, but list only its strings of digits: 181 for training and 23 for testing."""
    shutil.copytree(an4, folder)
    for name in ("train", "test"):
        path = folder / "etc" / f"an4_{name}.transcription"
        kept = []
        for line in path.read_text().splitlines(keepends=True):
            words = set(line.split()[:-1]) - {"<s>", "</s>"}
            if words <= DIGITS:
                kept.append(line)
        path.write_text("".join(kept))


def make_vctk(folder):
    """Write synthetic English as release 0.80: ten speakers, of whom the recipe holds out two."""
    draw = random.Random(0)
    synthesizer = Synthesizer()
    for number in range(10):
        speaker = f"p{225 + number}"
        audio_folder = folder / "VCTK-Corpus" / "wav48" / speaker
        text_folder = folder / "VCTK-Corpus" / "txt" / speaker
        audio_folder.mkdir(parents=True)
        text_folder.mkdir(parents=True)
        for index in range(16):
            text = " ".join(draw.choices(VCTK_WORDS, k=3)) + "."
            voice = f"en+m{1 + number % 4}"
            samples = synthesizer.speak(text, voice, draw.randint(140, 170), pitch=30 + 4 * number)
            samples = soxr.resample(samples, synthesizer.sampling_rate, 48000)
            soundfile.write(audio_folder / f"{speaker}_{index:03}.wav", 0.7 * samples, 48000)
            (text_folder / f"{speaker}_{index:03}.txt").write_text(f"{text}\n")
