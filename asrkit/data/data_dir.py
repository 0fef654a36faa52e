"""The `data/` folder: what lies where, and whether it is up to date."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from asrkit.core.atomic import write_json, write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.outputs import RECORD, OutputFolder
from asrkit.core.textfile import read_json
from asrkit.data.cache import Cache, users_cache_for
from asrkit.data.cut_index import CutIndex, IndexedUtterances
from asrkit.data.features import FeatureConfig
from asrkit.data.utterances import CutReader, read_manifest

FORMAT_VERSION = 2
"""Version 1 has a file of features for each utterance, and stores every speed copy. Both can be read."""
_SMALLEST_CACHED_MANIFESTS = 2**20
"""Bytes, which is some 10,000 utterances. Fewer are indexed anew by each run, in under a second."""
OPEN_GRAPH = "LG_open.npz"
"""In a lang_*/ folder, if it was asked for: L∘G with a way to spell any other word."""
LM_SOURCE = "lm_source.json"
"""In a lang_*/ folder: the file that G came from, if it was not the transcripts, and what was added to it."""
ADDED_TEXT = "added_text.txt"
"""Beside it: a copy of the text that was added."""
LABELLED_SET = "labelled"
"""The training set whose text a model wrote."""
_log = logging.getLogger(__name__)


class Sets(NamedTuple):
    """The contents of `corpus.json`."""

    train: list[str]
    tuning: list[str]
    test: list[str]
    lexicon: str | None
    phones: str | None
    lm_arpa: str | None

    @property
    def names(self) -> list[str]:
        return [*self.train, *self.tuning, *self.test]

    @property
    def transcribed_train(self) -> list[str]:
        return [name for name in self.train if name != LABELLED_SET]


@dataclass(frozen=True)
class DataDir:
    folder: Path

    @property
    def sets_path(self) -> Path:
        return self.folder / "corpus.json"

    @property
    def flags_path(self) -> Path:
        return self.folder / "prepare_flags.json"

    @property
    def split_path(self) -> Path:
        """The role of all speech that an imported corpus has ever had here."""
        return self.folder / "manifests" / "split.jsonl.gz"

    @property
    def feature_settings_path(self) -> Path:
        return self.folder / "features" / "settings.json"

    @property
    def noise_path(self) -> Path:
        return self.folder / "noise.json"

    @property
    def conversions(self) -> Path:
        """What importing a corpus has to write: copies of audio that cannot be read as it is."""
        return self.folder / "imported"

    @property
    def cache_folder(self) -> Path:
        """The indexes of large sets. Whoever needs one that is not there makes it."""
        return self.folder / "cache"

    def recordings_path(self, name: str) -> Path:
        return self.folder / "manifests" / f"recordings_{name}.jsonl.gz"

    def supervisions_path(self, name: str) -> Path:
        return self.folder / "manifests" / f"supervisions_{name}.jsonl.gz"

    def cuts_path(self, name: str) -> Path:
        return self.folder / "features" / f"cuts_{name}.jsonl.gz"

    def features_folder(self, name: str) -> Path:
        return self.folder / "features" / name

    def lang_folder(self, tokens: str) -> Path:
        return self.folder / f"lang_{tokens}"

    def require(self, path: Path, stage: int) -> Path:
        """Return `path`, or say which stage makes it."""
        if not path.exists():
            raise AsrkitError(
                f"{path} does not exist yet: stage {stage} of prepare.sh makes it. Run that first, or check --data-dir."
            )
        return path

    def format_version(self) -> int:
        """Return the version of the layout, which for a new folder is the newest."""
        if not self.sets_path.exists():
            return FORMAT_VERSION
        stored = read_json(self.sets_path)
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if not isinstance(version, int):
            raise AsrkitError(f"{self.sets_path} is not asrkit's. Delete it, or give another --data-dir.")
        if version > FORMAT_VERSION:
            raise AsrkitError(
                f"{self.folder} was prepared by a newer asrkit. Upgrade, or give another --data-dir."
            )
        return version

    def sets(self) -> Sets:
        self.format_version()
        stored = read_json(self.require(self.sets_path, 1))
        del stored["format_version"]
        return Sets(**stored)

    def write_sets(self, sets: Sets, format_version: int) -> None:
        write_json(self.sets_path, {"format_version": format_version, **sets._asdict()})

    def feature_config(self) -> FeatureConfig:
        return FeatureConfig(**read_json(self.require(self.feature_settings_path, 2)))

    def noise_paths(self) -> list[str]:
        if not self.noise_path.exists():
            raise AsrkitError(
                f"enable_musan needs noise, and {self.folder} has none. Run prepare.sh with --musan-dir."
            )
        return read_json(self.noise_path)

    def texts(self, names: Sequence[str]) -> list[str]:
        """Return the transcripts of the sets `names`, as written. Utterances without one are passed over."""
        texts = []
        for name in names:
            for supervision in read_manifest(self.require(self.supervisions_path(name), 1)):
                if supervision.get("text") is not None:
                    texts.append(supervision["text"])
        return texts

    def is_large(self, names: Sequence[str]) -> bool:
        """Return whether the sets `names` have so many cuts that their indexes are kept."""
        sizes = [self.require(self.cuts_path(name), 2).stat().st_size for name in names]
        return sum(sizes) >= _SMALLEST_CACHED_MANIFESTS

    def utterances(
        self, names: Sequence[str], with_audio: bool = False, cache: Cache | None = None
    ) -> IndexedUtterances:
        """Return the utterances of the sets `names`, speed copies included.

        By default the indexes of large sets are kept here, or in the user's cache if this folder is read-only.
        """
        if cache is None:
            folders = (self.cache_folder, users_cache_for(self.folder)) if self.is_large(names) else ()
            cache = Cache(folders)
        sets = []
        for name in names:
            index = CutIndex(self.require(self.cuts_path(name), 2), cache)
            config = self.feature_config() if index.has_speed_copies else None
            sets.append((index, CutReader(self.features_folder(name), self.conversions, with_audio, config)))
        return IndexedUtterances(sets, cache)

    def _stamp(self, step: str) -> Path:
        return self.folder / ".stamps" / step.replace("/", ".")

    def version(self, step: str) -> str:
        """Return the fingerprint of the inputs that `step` was last built from, if it finished."""
        stamp = self._stamp(step)
        return stamp.read_text().strip() if stamp.is_file() else ""

    def mark_stale(self, step: str) -> None:
        self._stamp(step).unlink(missing_ok=True)

    def writing(self, *files: Path) -> AbstractContextManager[None]:
        """Return the context in which `files` are written or deleted. It refuses if one is the user's."""
        return OutputFolder(self.folder, "--data-dir").writing(*files)

    def record_earlier_files(self) -> None:
        """Record as asrkit's own what a release that kept no record has written."""
        if (self.folder / RECORD).exists() or not (
            self.sets_path.exists() or (self.folder / ".stamps").exists()
        ):
            return
        patterns = ("manifests/*.jsonl.gz", "features/cuts_*.jsonl.gz", self.noise_path.name)
        files = [path for pattern in patterns for path in self.folder.glob(pattern)]
        files += [
            path for rules in self.folder.glob("lang_*/normalization.yaml") for path in rules.parent.iterdir()
        ]
        OutputFolder(self.folder).record(*filter(Path.is_file, files))

    def refresh(
        self,
        step: str,
        version: str,
        outputs: Sequence[Path],
        build: Callable[[], str],
        optional: Sequence[Path] = (),
    ) -> None:
        """Call `build`, and show what it returns, unless `outputs` are there and were built from the same inputs.

        `build` may also write or delete the files `optional`.
        """
        if self.version(step) == version and all(path.exists() for path in outputs):
            _log.info(f"  {step}: up to date")
            return
        with self.writing(*outputs, *optional):
            self.mark_stale(step)
            summary = build()
        write_lines(self._stamp(step), [version])
        _log.info(f"  {step}: {summary}")
