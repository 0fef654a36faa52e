"""yesno (OpenSLR 1): one speaker says eight of the Hebrew for yes or no in each of 60 files."""

from __future__ import annotations

import re
from pathlib import Path

from asrkit.core import AsrkitError
from asrkit.recipe import Corpus, Transcript
from local.download import OpenSlrConfig as Config
from local.download import fetch_archive

CHECKSUM = "c3f49e0cca421f96b75b41640749167b52118f232498667ca7a5f9416aef8e73"


def download(config: Config) -> None:
    if not config.corpus_dir:
        url = f"{config.mirror.rstrip('/')}/resources/1/waves_yesno.tar.gz"
        fetch_archive(url, CHECKSUM, config.download_dir, "waves_yesno", check_disk=config.check_disk)


def read(folder: Path, config: Config) -> Corpus:
    """Every second file is for testing, as in lhotse and icefall. Four of the others are for tuning."""
    root = folder / "waves_yesno" if (folder / "waves_yesno").is_dir() else folder
    transcripts = []
    for path in sorted(root.glob("*.wav")):
        if re.fullmatch(r"[01](_[01])*", path.stem):
            text = path.stem.replace("_", " ").replace("0", "NO").replace("1", "YES")
            transcripts.append(Transcript(path.stem, path, "speaker", text, str(root)))
    if not transcripts:
        raise AsrkitError(
            f"{folder} holds no files like waves_yesno/0_0_0_0_1_1_1_1.wav. "
            "Correct --corpus-dir, or leave it out and run from stage 0 to download."
        )
    rest = transcripts[::2]
    held_out = rest[3::8]
    train = [transcript for transcript in rest if transcript not in held_out]
    return Corpus({"train": train}, {"held-out": held_out}, {"test": transcripts[1::2]})
