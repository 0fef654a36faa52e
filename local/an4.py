"""AN4, Carnegie Mellon University's census database: spelt names, numbers and dates."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from asrkit.core import AsrkitError
from asrkit.core.textfile import read_fields
from asrkit.recipe import Corpus, PrepareConfig, Transcript
from local.download import fetch_archive

CHECKSUM = "a0525579493735d32b60fb6fa5975dd0eaacde087b0a4eeb7f13b7ef33077b12"
_HOLD_OUT_EVERY = 12
"""Of the training speakers in alphabetical order; that is 6 of the 74."""


@dataclass(frozen=True)
class Config(PrepareConfig):
    __doc__ = PrepareConfig.__doc__

    mirror: str = "https://dldata-public.s3.us-east-2.amazonaws.com"
    """The site to download an4_sphere.tar.gz from."""


def download(config: Config) -> None:
    if not config.corpus_dir:
        url = f"{config.mirror.rstrip('/')}/an4_sphere.tar.gz"
        fetch_archive(url, CHECKSUM, config.download_dir, "an4", check_disk=config.check_disk)


def _read_set(root: Path, name: str) -> list[Transcript]:
    files = {}
    for _, fields in read_fields(root / "etc" / f"an4_{name}.fileids"):
        listed = Path(fields[0].replace("\\", "/"))
        files[listed.name] = root / "wav" / listed
    path = root / "etc" / f"an4_{name}.transcription"
    transcripts = []
    for number, (*words, last) in read_fields(path):
        key = last.strip("()")
        if key not in files:
            raise AsrkitError(
                f'{path}:{number}: "{last}" is not in an4_{name}.fileids. End each line with the id in brackets.'
            )
        sphere = files[key].with_suffix(".sph")
        audio = sphere if sphere.exists() else files[key].with_suffix(".wav")
        text = " ".join(word for word in words if word not in ("<s>", "</s>"))
        transcripts.append(Transcript(key, audio, audio.parent.name, text, f"{path}:{number}"))
    return transcripts


def _corpus_folder(folder: Path) -> Path:
    for candidate in (folder / "an4", folder):
        if (candidate / "etc" / "an4_train.transcription").is_file():
            return candidate
    raise AsrkitError(
        f"{folder} holds no an4/etc/an4_train.transcription. "
        "Correct --corpus-dir, or leave it out and run from stage 0 to download."
    )


def read(folder: Path, config: Config) -> Corpus:
    root = _corpus_folder(folder)
    train = _read_set(root, "train")
    speakers = sorted({transcript.speaker for transcript in train})
    held_out = set(speakers[min(_HOLD_OUT_EVERY, len(speakers)) // 2 :: _HOLD_OUT_EVERY])
    return Corpus(
        {"train": [transcript for transcript in train if transcript.speaker not in held_out]},
        {"held-out": [transcript for transcript in train if transcript.speaker in held_out]},
        {"test": _read_set(root, "test")},
        lexicon=root / "etc" / "an4.dic",
        phones=root / "etc" / "an4.phone",
    )
