"""LibriSpeech (OpenSLR 12), Mini LibriSpeech (31), their lexicon and LMs (11), and MUSAN (17)."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from asrkit.core import AsrkitError
from asrkit.core.progress import readable_size
from asrkit.core.textfile import read_fields
from asrkit.data.data_dir import DataDir
from asrkit.data.extraction import stored_bytes
from asrkit.data.speed_copies import SPEEDS
from asrkit.recipe import Corpus, Transcript
from asrkit.recipe.prepare.disk_space import Need, bytes_in, require_space
from asrkit.recipe.prepare.features import choose_storage
from local.download import UNPACKED_GROWTH, OpenSlrConfig, bytes_downloaded, fetch, fetch_archive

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
MEGABYTES = {
    "train-clean-5.tar.gz": 333,
    "dev-clean-2.tar.gz": 126,
    "train-clean-100.tar.gz": 6_387,
    "train-clean-360.tar.gz": 23_049,
    "train-other-500.tar.gz": 30_594,
    "dev-clean.tar.gz": 338,
    "dev-other.tar.gz": 314,
    "test-clean.tar.gz": 347,
    "test-other.tar.gz": 329,
    "librispeech-lexicon.txt": 6,
    "3-gram.pruned.1e-7.arpa.gz": 34,
    "3-gram.pruned.3e-7.arpa.gz": 14,
    "3-gram.arpa.gz": 760,
    "4-gram.arpa.gz": 1_355,
    "musan.tar.gz": 11_086,
}
_HOURS = {
    "train-clean-5": 5.3,
    "dev-clean-2": 2.0,
    "train-clean-100": 100.6,
    "train-clean-360": 363.6,
    "train-other-500": 496.7,
    "dev-clean": 5.4,
    "dev-other": 5.3,
    "test-clean": 5.4,
    "test-other": 5.1,
}
_SECONDS_AN_UTTERANCE = 12.3
_MUSAN_UNPACKED_BYTES = 109 * 3600 * 16000 * 2
"""109 hours of WAV files."""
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
    """Hours of training data. By default 100 are downloaded, or all parts in --corpus-dir are used."""
    librispeech_lm: Literal["3-gram.pruned.1e-7", "3-gram.pruned.3e-7", "3-gram", "4-gram"] = (
        "3-gram.pruned.1e-7"
    )
    """The published LM to download and decode with, unless you give your own."""
    musan: bool = False
    """Download MUSAN too (11 GB), for train.py --enable-musan."""


class _Download(NamedTuple):
    path: Path
    """Where the file goes."""
    member: str | None = None
    """For an archive: the folder that it is unpacked to, relative to its own."""

    def is_done(self) -> bool:
        return (self.path.parent / self.member).is_dir() if self.member else self.path.is_file()

    @property
    def size(self) -> int:
        """Bytes."""
        return MEGABYTES[self.path.name] * 10**6

    @property
    def unpacked_size(self) -> int:
        """Bytes."""
        if self.member == "musan":
            return _MUSAN_UNPACKED_BYTES
        return round(UNPACKED_GROWTH * self.size) if self.member else 0


def _parts_to_download(config: Config) -> list[str]:
    return [] if config.corpus_dir else _PARTS[config.size or "100"]


def _downloads(config: Config) -> list[_Download]:
    folder = config.download_dir
    downloads = [
        _Download(folder / f"{part}.tar.gz", f"LibriSpeech/{part}") for part in _parts_to_download(config)
    ]
    if "phone" in config.tokens and not config.lexicon:
        downloads.append(_Download(folder / "lm" / "librispeech-lexicon.txt"))
    if not (config.lm_arpa or config.lm_text):
        downloads.append(_Download(folder / "lm" / f"{config.librispeech_lm}.arpa.gz"))
    if config.musan and not config.musan_dir:
        downloads.append(_Download(folder / "musan.tar.gz", "musan"))
    return downloads


def _feature_bytes(part: str, config: Config) -> int:
    """Estimate the bytes of features that are still to be written for `part`."""
    speeds = [1.0]
    if config.speed_perturb and config.speed_copies == "stored" and part.startswith("train"):
        speeds += SPEEDS
    seconds = sum(3600 * _HOURS[part] / speed for speed in speeds)
    utterances = round(seconds / _SECONDS_AN_UTTERANCE)
    data = DataDir(config.data_dir)
    training_hours = sum(_HOURS[each] for each in _parts_to_download(config) if each.startswith("train"))
    storage = choose_storage(training_hours) if config.feature_storage == "auto" else config.feature_storage
    size = stored_bytes(seconds, utterances, config.features, storage)
    return max(0, size - bytes_in(data.features_folder(part)))


def disk_needs(config: Config) -> list[Need]:
    """Return the disk that is still needed for downloads, for their content and for features."""
    pending = [each for each in _downloads(config) if not each.is_done()]
    if not pending:
        return []  # stage 2 checks its own needs, from the real durations
    to_fetch = sum(max(0, each.size - bytes_downloaded(each.path)) for each in pending)
    to_unpack = sum(each.unpacked_size for each in pending)
    parts = _parts_to_download(config) if config.stop_stage >= 2 else []
    return [
        Need(config.download_dir, to_fetch, "downloads"),
        Need(config.download_dir, to_unpack, "unpacked audio"),
        Need(config.data_dir, sum(_feature_bytes(part, config) for part in parts), "features"),
    ]


def _check_disk(config: Config) -> None:
    needs = [need for need in disk_needs(config) if need.size]
    if needs:
        sizes = ", ".join(f"{readable_size(need.size)} for {need.purpose}" for need in needs)
        _log.info(f"  disk still needed: {sizes}")
    require_space(needs, "choose another --download-dir or --data-dir or a smaller --size")


def download(config: Config) -> None:
    if config.corpus_dir:
        _corpus_folder(config.corpus_dir)  # refuse a wrong folder before downloading anything
    if config.check_disk:
        _check_disk(config)
    for path, member in _downloads(config):
        key = next(key for key in CHECKSUMS if key.endswith(f"/{path.name}"))
        url = f"{config.mirror.rstrip('/')}/resources/{key}"
        if member:
            fetch_archive(url, CHECKSUMS[key], path.parent, member, check_disk=config.check_disk)
        else:
            fetch(url, CHECKSUMS[key], path.parent, config.check_disk)


def _corpus_folder(folder: Path) -> Path:
    for candidate in (folder / "LibriSpeech", folder):
        if any((candidate / part).is_dir() for parts in _PARTS.values() for part in parts):
            return candidate
    raise AsrkitError(
        f"{folder} holds no part of LibriSpeech, such as LibriSpeech/train-clean-100. "
        "Correct --corpus-dir, or leave it out and run from stage 0 to download."
    )


def _read_part(folder: Path) -> list[Transcript]:
    transcripts = []
    for path in sorted(folder.glob("*/*/[!.]*.trans.txt")):
        for number, (key, *words) in read_fields(path):
            audio = path.with_name(f"{key}.flac")
            speaker = key.split("-")[0]
            transcripts.append(Transcript(key, audio, speaker, " ".join(words), f"{path}:{number}"))
    return transcripts


def _speakers(sets: dict[str, list[Transcript]]) -> set[str]:
    return {transcript.speaker for part in sets.values() for transcript in part}


def _without(speakers: set[str], sets: dict[str, list[Transcript]]) -> dict[str, list[Transcript]]:
    return {name: [each for each in part if each.speaker not in speakers] for name, part in sets.items()}


def read(folder: Path, config: Config) -> Corpus:
    root = _corpus_folder(folder)
    if config.corpus_dir and not config.size:
        allowed = [*_PARTS["mini"], *_PARTS["960"]]
    else:
        allowed = _PARTS[config.size or "100"]

    def found(parts: list[str]) -> dict[str, list[Transcript]]:
        return {part: _read_part(root / part) for part in parts if part in allowed and (root / part).is_dir()}

    # Mini LibriSpeech's sets are subsets of the full ones, so they are used only if those are absent.
    train = found(_TRAIN) or found(["train-clean-5"])
    test = found(_TEST) or found(["dev-clean-2"])
    tuning = {name: part for name, part in _without(_speakers(test), found(_TUNING)).items() if part}
    speakers = sorted(_speakers(train))
    if speakers and not tuning:
        held_out = set(speakers[:: max(10, len(speakers) // 40)])
        _log.info(f"  there is no dev-clean to tune on, so {len(held_out)} training speakers are held out")
        tuning = {"held-out": [each for part in train.values() for each in part if each.speaker in held_out]}
        train = _without(held_out, train)
    lm = config.download_dir / "lm"
    return Corpus(
        train,
        tuning,
        test,
        lexicon=lm / "librispeech-lexicon.txt",
        lm_arpa=lm / f"{config.librispeech_lm}.arpa.gz",
        noise=config.download_dir / "musan" if config.musan else None,
    )
