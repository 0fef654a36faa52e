"""The demo's corpus: requests to a home assistant, in synthetic voices.

No sentence and no voice is in more than one of the training, tuning and test sets.
"""

from __future__ import annotations

import logging
import random
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.progress import progress
from asrkit.core.textfile import read_fields
from asrkit.corpus.transcripts import Corpus, Transcript
from asrkit.recipe.demo.espeak import Synthesizer
from asrkit.recipe.prepare.config import PrepareConfig

_ACCENT = "en-us"
_VOICES = {
    "train": ["m1", "m2", "m4", "m5", "m7", "f1", "f3", "f5"],
    "tuning": ["m6", "f4"],
    "test": ["m3", "f2"],
}
_TEMPLATES = [
    "{switch} the {colour} {thing} in the {room}",
    "please {move} the {size} {object} to the {room}",
    "call {name} on {digit} {digit} {digit} {digit}",
    "remind {name} to buy {digit} {size} {food} on {day}",
    "is there a {colour} {object} near the {thing}",
    "{name} wants {food} and {food} every {day} {time}",
    "wake {name} at {digit} on {day} {time}",
]
_WORDS = {
    "switch": "start stop clean check repair unplug",
    "move": "move bring carry take push",
    "colour": "red green blue yellow white black orange purple",
    "size": "small large heavy cheap fresh old",
    "thing": "lamp heater fan radio clock printer oven television",
    "object": "box chair table mirror basket pillow bottle jacket",
    "room": "kitchen garden bedroom garage hall office cellar",
    "name": "mother father sister brother uncle grandma everyone",
    "digit": "one two three four five six seven eight nine",
    "food": "apples beans eggs lemons peaches onions carrots mushrooms",
    "day": "monday tuesday wednesday thursday friday saturday sunday",
    "time": "morning afternoon evening night",
}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Config(PrepareConfig):
    num_sentences: int = 0


def _sentences(count: int) -> list[str]:
    draw = random.Random(0)
    sentences: dict[str, None] = {}
    while len(sentences) < count:
        template = draw.choice(_TEMPLATES)
        sentence = re.sub(r"{(\w+)}", lambda slot: draw.choice(_WORDS[slot[1]].split()), template)
        sentences[sentence] = None
    return list(sentences)


def _folder(config: Config) -> Path:
    return config.download_dir / f"synthetic-{config.num_sentences}"


def download(config: Config) -> None:
    if _folder(config).is_dir():
        return
    _log.info("  nothing to download: synthesising speech with eSpeak NG")
    held_out = max(4, config.num_sentences // 10)
    names = ["tuning"] * held_out + ["test"] * held_out + ["train"] * config.num_sentences
    sentences = _sentences(len(names))
    synthesizer = Synthesizer()
    rng = np.random.default_rng(0)
    with atomic_path(_folder(config)) as folder:
        folder.mkdir()
        lines = []
        for index in progress(range(len(names)), "synthesis", unit="sentences"):
            voices = _VOICES[names[index]]
            voice = voices[index % len(voices)]
            words_a_minute = int(rng.integers(140, 190))
            pitch = int(rng.integers(30, 70))
            samples = synthesizer.speak(sentences[index], f"{_ACCENT}+{voice}", words_a_minute, pitch)
            noisy = 0.7 * samples + rng.normal(0, 0.003, len(samples))
            key = f"{voice}-{index:05}"
            soundfile.write(folder / f"{key}.wav", noisy, synthesizer.sampling_rate)
            lines.append(f"{names[index]} {key} {sentences[index]}")
        write_lines(folder / "transcripts.txt", lines)

        words = sorted({word for sentence in sentences for word in sentence.split()})
        entries = [" ".join([word, *synthesizer.phones(word, _ACCENT)]) for word in words]
        write_lines(folder / "lexicon.txt", entries)


def read(folder: Path, config: Config) -> Corpus:
    path = _folder(config) / "transcripts.txt"
    sets: dict[str, list[Transcript]] = {name: [] for name in _VOICES}
    for number, (name, key, *words) in read_fields(path):
        voice = key.partition("-")[0]
        sets[name].append(
            Transcript(key, path.with_name(f"{key}.wav"), voice, " ".join(words), f"{path}:{number}")
        )
    return Corpus(
        {"train": sets["train"]},
        {"tuning": sets["tuning"]},
        {"test": sets["test"]},
        lexicon=path.with_name("lexicon.txt"),
    )
