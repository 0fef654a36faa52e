"""LibriSpeech (OpenSLR 12), Mini LibriSpeech (31), their lexicon and LMs (11), and MUSAN (17)."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from asrkit.core import AsrkitError
from asrkit.core.textfile import read_fields
from asrkit.recipe import Corpus, Transcript
from local.download import OpenSlrConfig, fetch, fetch_archive

CHECKSUMS = {
    "31/train-clean-5.tar.gz": "5df7d4e78065366204ca6845bb08f490",
    "31/dev-clean-2.tar.gz": "6d7ab67ac6a1d2c993d050e16d61080d",
    "12/train-clean-100.tar.gz": "2a93770f6d5c6c964bc36631d331a522",
    "12/train-clean-360.tar.gz": "c0e676e450a7ff2f54aeade5171606fa",
    "12/train-other-500.tar.gz": "d1a0fd59409feb2c614ce4d30c387708",
    "12/dev-clean.tar.gz": "42e2234ba48799c1f50f24a7926300a1",
    "12/dev-other.tar.gz": "c8d0bcc9cca99d4f8b62fcc847357931",
    "12/test-clean.tar.gz": "32fa31d27d2e1cad72775fee3f4849a9",
    "12/test-other.tar.gz": "fb5a50374b501bb3bac4815ee91d3135",
    "11/librispeech-lexicon.txt": "28f72663f6bfed7cd346283c064c315b",
    "11/3-gram.pruned.1e-7.arpa.gz": "9a0f1325bcaf3a0f7b7be4be10823c2a",
    "11/3-gram.pruned.3e-7.arpa.gz": "8f67ec741827742eee05799ab7605b50",
    "11/3-gram.arpa.gz": "74cbb837e582378c26c602e1c8cbcb9c",
    "11/4-gram.arpa.gz": "6abdcd5b055bd482e4f9defe91d40408",
    "17/musan.tar.gz": "0c472d4fc0c5141eca47ad1ffeb2a7df",
}
_TRAIN = ["train-clean-100", "train-clean-360", "train-other-500"]
_TUNING = ["dev-clean", "dev-other"]
_TEST = ["test-clean", "test-other"]
_PARTS = {
    "mini": ["train-clean-5", "dev-clean", "dev-clean-2"],
    "100": [_TRAIN[0], *_TUNING, *_TEST],
    "960": [*_TRAIN, *_TUNING, *_TEST],
}
_log = logging.getLogger("asrkit.librispeech")


@dataclass(frozen=True)
class Config(OpenSlrConfig):
    __doc__ = OpenSlrConfig.__doc__

    size: Literal["mini", "100", "960"] | None = None
    """Hours of training data. By default 100 are downloaded, and all that --corpus-dir holds is used."""
    librispeech_lm: Literal["3-gram.pruned.1e-7", "3-gram.pruned.3e-7", "3-gram", "4-gram"] = (
        "3-gram.pruned.1e-7"
    )
    """The published LM to download and decode with, unless you give your own."""
    musan: bool = False
    """Download MUSAN too (11 GB), for train.py --enable-musan."""


def download(config: Config) -> None:
    def address(name: str) -> tuple[str, str]:
        key = next(key for key in CHECKSUMS if key.endswith(f"/{name}"))
        return f"{config.mirror.rstrip('/')}/resources/{key}", CHECKSUMS[key]

    if config.corpus_dir:
        _corpus_folder(config.corpus_dir)  # before anything is fetched for it
    for part in () if config.corpus_dir else _PARTS[config.size or "100"]:
        fetch_archive(*address(f"{part}.tar.gz"), config.download_dir, f"LibriSpeech/{part}")
    if "phone" in config.tokens and not config.lexicon:
        fetch(*address("librispeech-lexicon.txt"), config.download_dir / "lm")
    if not (config.lm_arpa or config.lm_text):
        fetch(*address(f"{config.librispeech_lm}.arpa.gz"), config.download_dir / "lm")
    if config.musan and not config.musan_dir:
        fetch_archive(*address("musan.tar.gz"), config.download_dir, "musan")


def _corpus_folder(folder: Path) -> Path:
    for candidate in (folder / "LibriSpeech", folder):
        if any((candidate / part).is_dir() for parts in _PARTS.values() for part in parts):
            return candidate
    raise AsrkitError(
        f"{folder} holds no part of LibriSpeech, such as LibriSpeech/train-clean-100. "
        "Correct --corpus-dir, or leave it out and run from stage 0 to download."
    )


def _read_part(folder: Path) -> list[Transcript]:
    return [
        Transcript(key, path.with_name(f"{key}.flac"), key.split("-")[0], " ".join(words), f"{path}:{number}")
        for path in sorted(folder.glob("*/*/[!.]*.trans.txt"))
        for number, (key, *words) in read_fields(path)
    ]


def read(folder: Path, config: Config) -> Corpus:
    root = _corpus_folder(folder)
    size = config.size or (None if config.corpus_dir else "100")
    allowed = _PARTS[size] if size else [*_PARTS["mini"], *_PARTS["960"]]

    def found(parts: list[str]) -> dict[str, list[Transcript]]:
        return {part: _read_part(root / part) for part in parts if part in allowed and (root / part).is_dir()}

    # Mini LibriSpeech's sets lie within the full ones, so they serve only where those are absent.
    train, test = found(_TRAIN) or found(["train-clean-5"]), found(_TEST) or found(["dev-clean-2"])
    tested = {transcript.speaker for part in test.values() for transcript in part}
    tuning = {name: [t for t in part if t.speaker not in tested] for name, part in found(_TUNING).items()}
    tuning = {name: part for name, part in tuning.items() if part}
    if not tuning and (speakers := sorted({t.speaker for part in train.values() for t in part})):
        held_out = set(speakers[:: max(10, len(speakers) // 40)])
        _log.info(f"  there is no dev-clean to tune on, so {len(held_out)} training speakers are held out")
        tuning = {"held-out": [t for part in train.values() for t in part if t.speaker in held_out]}
        train = {name: [t for t in part if t.speaker not in held_out] for name, part in train.items()}
    lm = config.download_dir / "lm"
    return Corpus(
        train,
        tuning,
        test,
        lm / "librispeech-lexicon.txt",
        lm_arpa=lm / f"{config.librispeech_lm}.arpa.gz",
        noise=config.download_dir / "musan" if config.musan else None,
    )
