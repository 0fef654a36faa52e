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
    """Which of release 0.92's two microphones to use."""
    mirror: str = "https://datashare.ed.ac.uk/bitstream/handle/10283/3443"
    """The site to download VCTK-Corpus-0.92.zip from."""


def download(config: Config) -> None:
    if config.corpus_dir:
        return
    if config.release == "0.80":
        raise AsrkitError("only release 0.92 is downloaded. Give 0.80 as --corpus-dir.")
    url = f"{config.mirror.rstrip('/')}/VCTK-Corpus-0.92.zip"
    fetch_archive(
        url, CHECKSUM, config.download_dir, "VCTK-Corpus-0.92", inside="", check_disk=config.check_disk
    )


def _audio_files(folder: Path, config: Config) -> tuple[Path, dict[str, Path]]:
    """Return the corpus's folder, and its audio by utterance."""
    found = []
    for release, (name, audio_folder) in _RELEASES.items():
        if config.release not in (None, release):
            continue
        ending = f"_{config.microphone}.flac" if release == "0.92" else ".wav"
        for root in (folder / name, folder):
            paths = sorted(root.glob(f"{audio_folder}/*/[!.]*{ending}"))
            found.append((root, {path.name.removesuffix(ending): path for path in paths}))
    root, files = max(found, key=lambda pair: len(pair[1]))
    if not files:
        raise AsrkitError(
            f"{folder} holds no audio of VCTK {config.release or '0.92 or 0.80'}. "
            "Correct --corpus-dir, or leave it out and run from stage 0 to download."
        )
    return root, files


def _role_by_sentence(transcript: Transcript) -> str:
    sentence = " ".join(Normalizer()(transcript.text or ""))
    tenth = zlib.crc32(sentence.encode()) % 10
    return {0: "tuning", 1: "test"}.get(tenth, "train")


def _split(transcripts: list[Transcript]) -> Corpus:
    """Hold out 5% of the speakers for tuning and 5% for testing; with too few speakers, 10% of the sentences each."""
    speakers = sorted({transcript.speaker for transcript in transcripts})
    if len(speakers) >= _ENOUGH_SPEAKERS:
        held_out = dict.fromkeys(speakers[3::20], "tuning") | dict.fromkeys(speakers[8::20], "test")
        roles = [held_out.get(transcript.speaker, "train") for transcript in transcripts]
    else:
        _log.warning(
            f"with only {len(speakers)} speaker(s), sentences are held out, and the test speakers are trained on"
        )
        roles = [_role_by_sentence(transcript) for transcript in transcripts]
    sets: dict[str, list[Transcript]] = {"train": [], "tuning": [], "test": []}
    for transcript, role in zip(transcripts, roles):
        sets[role].append(transcript)
    return Corpus({"train": sets["train"]}, {"tuning": sets["tuning"]}, {"test": sets["test"]})


def read(folder: Path, config: Config) -> Corpus:
    root, files = _audio_files(folder, config)
    _log.info(f"  reading {root}")
    text_files = {path.stem: path for path in root.glob("txt/*/[!.]*.txt")}
    transcripts = []
    without_text = []
    for key, audio in files.items():
        text = " ".join(read_text(text_files[key]).split()) if key in text_files else ""
        if text:
            transcripts.append(Transcript(key, audio, audio.parent.name, text, f"{text_files[key]}:1"))
        else:
            without_text.append(key)
    if without_text:
        counts = Counter(files[key].parent.name for key in without_text)
        by_speaker = some(f"{count} of {speaker}" for speaker, count in counts.most_common())
        _log.warning(
            f"left out {len(without_text)} recordings without a transcript ({by_speaker}): {some(without_text)}"
        )
    without_audio = sorted(text_files.keys() - files.keys())
    if without_audio:
        _log.warning(f"left out {len(without_audio)} transcripts without a recording: {some(without_audio)}")
    return _split(transcripts)
