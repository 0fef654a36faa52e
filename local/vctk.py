"""VCTK, releases 0.80 and 0.92: read English in many accents, at 48 kHz. It has no official split."""

from __future__ import annotations

import logging
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from asrkit.core import AsrkitError
from asrkit.core.errors import some
from asrkit.core.textfile import read_text
from asrkit.lang.text.normalization import Normalizer
from asrkit.recipe import Corpus, PrepareConfig, Transcript
from local.download import fetch_archive

CHECKSUM = "f96258be9fdc2cbff6559541aae7ea4f59df3fcaf5cf963aae5ca647357e359c"
_RELEASES = {"0.92": ("VCTK-Corpus-0.92", "wav48_silence_trimmed"), "0.80": ("VCTK-Corpus", "wav48")}
_ENOUGH_SPEAKERS = 10
_log = logging.getLogger("asrkit.vctk")


@dataclass(frozen=True)
class Config(PrepareConfig):
    __doc__ = PrepareConfig.__doc__

    release: Literal["0.92", "0.80"] | None = None
    """Which release to use if the corpus folder holds both; by default the one with more speech. Only 0.92
    is downloaded."""
    microphone: Literal["mic1", "mic2"] = "mic1"
    """Release 0.92 has two."""
    mirror: str = "https://datashare.ed.ac.uk/bitstream/handle/10283/3443"
    """The site to download VCTK-Corpus-0.92.zip from."""


def download(config: Config) -> None:
    if not config.corpus_dir:
        if config.release == "0.80":
            raise AsrkitError("only release 0.92 is downloaded. Give 0.80 as --corpus-dir.")
        url = f"{config.mirror.rstrip('/')}/VCTK-Corpus-0.92.zip"
        fetch_archive(url, CHECKSUM, config.download_dir, "VCTK-Corpus-0.92", inside="")


def _audio_files(folder: Path, config: Config) -> tuple[Path, dict[str, Path]]:
    """Return the corpus's folder, and its audio by utterance."""
    found = []
    for release, (name, audio) in _RELEASES.items():
        ending = f"_{config.microphone}.flac" if release == "0.92" else ".wav"
        for root in (folder / name, folder) if config.release in (None, release) else ():
            found.append(
                (
                    root,
                    {
                        path.name.removesuffix(ending): path
                        for path in sorted(root.glob(f"{audio}/*/[!.]*{ending}"))
                    },
                )
            )
    root, files = max(found, key=lambda pair: len(pair[1]))
    if not files:
        raise AsrkitError(
            f"{folder} holds no audio of VCTK {config.release or '0.92 or 0.80'}. "
            "Correct --corpus-dir, or leave it out and run from stage 0 to download."
        )
    return root, files


def _split(transcripts: list[Transcript]) -> Corpus:
    """Hold out a twentieth of the speakers twice over, or with too few speakers a tenth of the sentences."""
    speakers = sorted({transcript.speaker for transcript in transcripts})
    if len(speakers) >= _ENOUGH_SPEAKERS:
        roles = dict.fromkeys(speakers[3::20], "tuning") | dict.fromkeys(speakers[8::20], "test")
        names = [roles.get(transcript.speaker, "train") for transcript in transcripts]
    else:
        _log.warning(
            f"with only {len(speakers)} speaker(s), sentences are held out, and the test speakers are trained on"
        )
        tenths = (
            zlib.crc32(" ".join(Normalizer()(transcript.text)).encode()) % 10 for transcript in transcripts
        )
        names = [{0: "tuning", 1: "test"}.get(tenth, "train") for tenth in tenths]
    train, tuning, test = (
        {role: [t for t, name in zip(transcripts, names) if name == role]}
        for role in ("train", "tuning", "test")
    )
    return Corpus(train, tuning, test)


def read(folder: Path, config: Config) -> Corpus:
    root, files = _audio_files(folder, config)
    _log.info(f"  reading {root}")
    texts = {path.stem: path for path in root.glob("txt/*/[!.]*.txt")}
    said = {key: " ".join(read_text(texts[key]).split()) for key in files if key in texts}
    if missing := Counter(path.parent.name for key, path in files.items() if not said.get(key)):
        by_speaker = (f"{count} of {speaker}" for speaker, count in missing.most_common())
        ids = (key for key in files if not said.get(key))
        _log.warning(
            f"left out {missing.total()} recordings without a transcript ({some(by_speaker)}): {some(ids)}"
        )
    if silent := sorted(texts.keys() - files.keys()):
        _log.warning(f"left out {len(silent)} transcripts without a recording: {some(silent)}")
    return _split(
        [
            Transcript(key, files[key], files[key].parent.name, text, f"{texts[key]}:1")
            for key, text in said.items()
            if text
        ]
    )
