"""Tasks in the layouts of AN4 and VCTK that are small enough to learn in seconds."""

import random

import soundfile
import soxr

from asrkit.recipe.demo.espeak import Synthesizer
from tests.programs import WORDS, speak

VCTK_WORDS = ["please", "call", "Stella", "bring", "snow", "cheese", "brother", "frog"]


def make_an4(root, count):
    """Write `count` utterances of tones for each of three speakers."""
    draw = random.Random(0)
    (root / "etc").mkdir(parents=True)
    (root / "etc" / "an4.dic").write_text("".join(f"{word} {' '.join(word)}\n" for word in WORDS))
    (root / "etc" / "an4.phone").write_text("L\nO\nH\nI\nN\n")
    for name, speakers in (("train", ["a", "b"]), ("test", ["c"])):
        file_ids = ""
        lines = ""
        for speaker in speakers:
            (root / "wav" / speaker).mkdir(parents=True)
            for number in range(count):
                text = " ".join(draw.choices(WORDS, k=2))
                soundfile.write(root / "wav" / speaker / f"{speaker}{number}.wav", speak(f" {text} "), 16000)
                file_ids += f"{speaker}/{speaker}{number}\n"
                lines += f"<s> {text} </s> ({speaker}{number})\n"
        (root / "etc" / f"an4_{name}.fileids").write_text(file_ids)
        (root / "etc" / f"an4_{name}.transcription").write_text(lines)
    return root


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
