"""German and Polish from eSpeak NG, in the layout of Multilingual LibriSpeech."""

import random

import soundfile

from asrkit.data.audio.resampling import resample
from asrkit.recipe.demo.espeak import Synthesizer

VOICES = {"german": "de", "polish": "pl"}
WORDS = {
    "german": ["straße", "grün", "mädchen", "schön", "fuß", "über", "wasser", "baum"],
    "polish": ["żółw", "gęś", "łódź", "mąka", "pięć", "koń", "źródło", "woda"],
}


def make_mls(folder, language, suffix, training_utterances):
    draw, synthesizer = random.Random(0), Synthesizer()
    root = folder / f"mls_{language}{'_opus' if suffix == 'opus' else ''}"
    for split, speakers, count in (
        ("train", [1, 2, 3], training_utterances),
        ("dev", [4], 6),
        ("test", [5], 12),
    ):
        lines = []
        for number in range(count):
            speaker, text = draw.choice(speakers), " ".join(draw.choices(WORDS[language], k=3))
            samples = synthesizer.speak(
                text, f"{VOICES[language]}+m{speaker}", draw.randint(120, 150), draw.randint(30, 70)
            )
            path = root / split / "audio" / str(speaker) / "9" / f"{speaker}_9_{number:06}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            options = {"format": "OGG", "subtype": "OPUS"} if suffix == "opus" else {}
            soundfile.write(path, 0.7 * resample(samples, synthesizer.sampling_rate, 16000), 16000, **options)
            lines.append(f"{path.stem}\t{text}\n")
        (root / split / "transcripts.txt").write_text("".join(lines), encoding="utf-8")
    return root
