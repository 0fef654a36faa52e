"""Multilingual LibriSpeech (OpenSLR 94), one language at a time, in FLAC or Opus."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from asrkit.core import AsrkitError
from asrkit.core.errors import some
from asrkit.core.textfile import read_fields
from asrkit.recipe import Corpus, PrepareConfig, Transcript
from local.download import fetch, fetch_archive

_SPLITS = ("train", "dev", "test")


@dataclass(frozen=True)
class Config(PrepareConfig):
    __doc__ = PrepareConfig.__doc__

    language: str | None = None
    """english, german, dutch, french, spanish, italian, portuguese or polish. It may be left out if the
    corpus folder holds just one."""
    opus: bool = True
    """Download, or prefer, the Opus release, which is about a quarter of the size of the FLAC one."""
    mirror: str = "https://dl.fbaipublicfiles.com/mls"
    """The site to download from."""


def download(config: Config) -> None:
    if config.corpus_dir:
        return
    if not config.language:
        raise AsrkitError("say which language to download, such as --language polish, or give --corpus-dir.")
    site, name = config.mirror.rstrip("/"), f"mls_{config.language.lower()}{'_opus' * config.opus}"
    if (config.download_dir / name).is_dir():
        return
    listing = fetch(f"{site}/md5sum.txt", None, config.download_dir)
    checksums = {Path(fields[-1].lstrip("*")).name: fields[0] for _, fields in read_fields(listing)}
    if f"{name}.tar.gz" not in checksums:
        raise AsrkitError(
            f"{listing} lists no {name}.tar.gz. Correct --language, or delete that list to fetch it again."
        )
    fetch_archive(f"{site}/{name}.tar.gz", checksums[f"{name}.tar.gz"], config.download_dir, name)


def _corpus_folder(folder: Path, config: Config) -> Path:
    if (folder / "train" / "transcripts.txt").is_file():
        return folder
    found = [path.parents[1] for path in sorted(folder.glob("mls_*/train/transcripts.txt"))]
    found = [
        path for path in found if not config.language or path.name.split("_")[1] == config.language.lower()
    ]
    if not found:
        raise AsrkitError(
            f"{folder} holds no mls_{config.language or 'LANGUAGE'}/train/transcripts.txt. "
            "Correct --corpus-dir, or leave it out and run from stage 0 to download."
        )
    if len({path.name.split("_")[1] for path in found}) > 1:
        raise AsrkitError(f"{folder} holds {some(path.name for path in found)}. Choose one with --language.")
    return max(found, key=lambda path: path.name.endswith("_opus") == config.opus)


def read_split(folder: Path) -> list[Transcript]:
    """The utterance `SPEAKER_BOOK_N` lies in `audio/SPEAKER/BOOK/`."""
    path, transcripts = folder / "transcripts.txt", []
    for number, (key, *words) in read_fields(path):
        if len(parts := key.split("_")) != 3:
            raise AsrkitError(
                f'{path}:{number}: "{key}" is no id. Write each line as: SPEAKER_BOOK_NUMBER TEXT'
            )
        opus, flac = (
            folder / "audio" / parts[0] / parts[1] / f"{key}.{suffix}" for suffix in ("opus", "flac")
        )
        transcripts.append(
            Transcript(key, opus if opus.exists() else flac, parts[0], " ".join(words), f"{path}:{number}")
        )
    return transcripts


def read(folder: Path, config: Config) -> Corpus:
    root = _corpus_folder(folder, config)
    train, tuning, test = ({split: read_split(root / split)} for split in _SPLITS)
    return Corpus(train, tuning, test)
