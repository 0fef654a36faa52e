"""Multilingual LibriSpeech (OpenSLR 94), one language at a time, in FLAC or Opus."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from asrkit.core import AsrkitError
from asrkit.core.errors import some
from asrkit.core.textfile import read_fields
from asrkit.recipe import Corpus, PrepareConfig, Transcript
from local.download import fetch, fetch_archive


@dataclass(frozen=True)
class Config(PrepareConfig):
    __doc__ = PrepareConfig.__doc__

    language: str | None = None
    """english, german, dutch, french, spanish, italian, portuguese or polish. It may be left out if the
    corpus folder holds just one language."""
    opus: bool = True
    """Download, or prefer, the Opus release, which is about a quarter of the size of the FLAC one."""
    mirror: str = "https://dl.fbaipublicfiles.com/mls"
    """The site to download from."""


def download(config: Config) -> None:
    if config.corpus_dir:
        return
    if not config.language:
        raise AsrkitError("say which language to download, such as --language polish, or give --corpus-dir.")
    site = config.mirror.rstrip("/")
    name = f"mls_{config.language.lower()}"
    if config.opus:
        name += "_opus"
    if (config.download_dir / name).is_dir():
        return
    listing = fetch(f"{site}/md5sum.txt", None, config.download_dir, config.check_disk)
    checksums = {Path(fields[-1].lstrip("*")).name: fields[0] for _, fields in read_fields(listing)}
    archive = f"{name}.tar.gz"
    if archive not in checksums:
        raise AsrkitError(
            f"{listing} lists no {archive}. Correct --language, or delete that list to fetch it again."
        )
    fetch_archive(
        f"{site}/{archive}", checksums[archive], config.download_dir, name, check_disk=config.check_disk
    )


def _language_of(folder: Path) -> str:
    return folder.name.split("_")[1]


def _corpus_folder(folder: Path, config: Config) -> Path:
    if (folder / "train" / "transcripts.txt").is_file():
        return folder
    found = [path.parents[1] for path in sorted(folder.glob("mls_*/train/transcripts.txt"))]
    if config.language:
        found = [path for path in found if _language_of(path) == config.language.lower()]
    if not found:
        raise AsrkitError(
            f"{folder} holds no mls_{config.language or 'LANGUAGE'}/train/transcripts.txt. "
            "Correct --corpus-dir, or leave it out and run from stage 0 to download."
        )
    if len({_language_of(path) for path in found}) > 1:
        raise AsrkitError(f"{folder} holds {some(path.name for path in found)}. Choose one with --language.")
    return max(found, key=lambda path: path.name.endswith("_opus") == config.opus)


def read_split(folder: Path) -> list[Transcript]:
    """Return a split's transcripts. The utterance `SPEAKER_BOOK_N` lies in `audio/SPEAKER/BOOK/`."""
    path = folder / "transcripts.txt"
    transcripts = []
    for number, (key, *words) in read_fields(path):
        if key.count("_") != 2:
            raise AsrkitError(
                f'{path}:{number}: "{key}" is no id. Write each line as: SPEAKER_BOOK_NUMBER TEXT'
            )
        speaker, book, _ = key.split("_")
        opus = folder / "audio" / speaker / book / f"{key}.opus"
        audio = opus if opus.exists() else opus.with_suffix(".flac")
        transcripts.append(Transcript(key, audio, speaker, " ".join(words), f"{path}:{number}"))
    return transcripts


def read(folder: Path, config: Config) -> Corpus:
    root = _corpus_folder(folder, config)
    return Corpus(
        train={"train": read_split(root / "train")},
        tuning={"dev": read_split(root / "dev")},
        test={"test": read_split(root / "test")},
    )
