"""The `data/` folder: the paths of its files, and the stamps that tell which are up to date."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.atomic import write_json, write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.outputs import OutputFolder
from asrkit.core.resuming import read_stored_file
from asrkit.core.textfile import read_json
from asrkit.core.upgrade import upgrade_feature_settings, upgrade_stamp
from asrkit.data.cut_index import CutIndex, IndexedUtterances
from asrkit.data.features import FeatureConfig
from asrkit.data.utterances import MODEL_LABELLED, CutReader, read_manifest

FORMAT_VERSION = 2
_SMALLEST_CACHED_MANIFESTS = 2**20
"""Bytes, or about 10,000 utterances. A smaller set is indexed by each run, which takes under a second."""
OPEN_GRAPH = "LG_open.npz"
"""In lang_*/, with --open-vocabulary: L∘G with arcs that spell out-of-vocabulary words."""
LM_SOURCE = "lm_source.json"
"""In lang_*/: the ARPA file or text that G was built from, and the added words."""
ADDED_TEXT = "added_text.txt"
"""In lang_*/: a copy of --add-text."""
LABELLED_SET = "labelled"
"""The name of the model-labelled training set."""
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
    def settings_path(self) -> Path:
        return self.folder / "settings.yml"

    @property
    def split_path(self) -> Path:
        """The split (training, tuning or test) of every utterance that was ever imported into this folder."""
        return self.folder / "manifests" / "split.jsonl.gz"

    @property
    def feature_settings_path(self) -> Path:
        return self.folder / "features" / "settings.json"

    @property
    def noise_path(self) -> Path:
        return self.folder / "noise.json"

    @property
    def conversions(self) -> Path:
        """The importers' own files, such as converted copies of audio."""
        return self.folder / "imported"

    @property
    def cache_folder(self) -> Path:
        """The indexes of large sets. A missing one is built on first use."""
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
        """Return `path` if it exists, or raise an error that names the stage that makes it."""
        if not path.exists():
            raise AsrkitError(
                f"{path} does not exist yet: stage {stage} of prepare.sh makes it. Run that first, or check --data-dir."
            )
        return path

    def format_version(self) -> int:
        """Return the version of the folder's layout, and refuse one that is too new."""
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
        return FeatureConfig(
            **upgrade_feature_settings(read_json(self.require(self.feature_settings_path, 2)))
        )

    def noise_paths(self) -> list[str]:
        if not self.noise_path.exists():
            raise AsrkitError(
                f"enable_musan needs noise, and {self.folder} has none. Run prepare.sh with --musan-dir."
            )
        return read_json(self.noise_path)

    def texts(self, names: Sequence[str]) -> list[str]:
        """Return the transcripts of the sets `names`, as written. Untranscribed utterances are skipped."""
        texts = []
        for name in names:
            for supervision in read_manifest(self.require(self.supervisions_path(name), 1)):
                if supervision.get("text") is not None:
                    texts.append(supervision["text"])
        return texts

    def teacher(self) -> Path | None:
        """Return the model that labelled the untranscribed audio, if there is one."""
        name = read_stored_file(self.settings_path).get("teacher")
        return Path(name) if name else None

    def has_teacher_labels(self, names: Sequence[str]) -> bool:
        """Return whether a model wrote any text of the sets `names`. Errors against such text make no WER."""
        paths = filter(Path.is_file, map(self.supervisions_path, names))
        return any(
            (entry.get("custom") or {}).get(MODEL_LABELLED) for path in paths for entry in read_manifest(path)
        )

    def rate_name(self, names: Sequence[str]) -> str:
        """Return what a message calls the rate of word errors on the sets `names`."""
        return "disagreement with the teacher" if self.has_teacher_labels(names) else "WER"

    def is_large(self, names: Sequence[str]) -> bool:
        """Return whether the sets `names` have enough cuts for their indexes to be cached."""
        sizes = [self.require(self.cuts_path(name), 2).stat().st_size for name in names]
        return sum(sizes) >= _SMALLEST_CACHED_MANIFESTS

    def utterances(self, names: Sequence[str], with_audio: bool = False) -> IndexedUtterances:
        """Return the utterances of the sets `names`, speed copies included."""
        cache_folder = self.cache_folder if self.is_large(names) else None
        sets = []
        for name in names:
            index = CutIndex(self.require(self.cuts_path(name), 2), cache_folder)
            config = self.feature_config() if index.has_speed_copies else None
            sets.append((index, CutReader(self.features_folder(name), self.conversions, with_audio, config)))
        return IndexedUtterances(sets, cache_folder)

    def _stamp(self, step: str) -> Path:
        return self.folder / ".stamps" / step.replace("/", ".")

    def version(self, step: str) -> str:
        """Return the fingerprint of the inputs that `step` was last built from, if it finished."""
        stamp = self._stamp(step)
        return stamp.read_text().strip() if stamp.is_file() else ""

    def mark_stale(self, step: str) -> None:
        self._stamp(step).unlink(missing_ok=True)

    def writing(self, *files: Path) -> AbstractContextManager[None]:
        """Return a context in which to write or delete `files`. It raises if the user wrote or edited one."""
        return OutputFolder(self.folder, "--data-dir").writing(*files)

    def refresh(
        self,
        step: str,
        inputs: Mapping[str, Any] | str,
        outputs: Sequence[Path],
        build: Callable[[], str],
        optional: Sequence[Path] = (),
        prefix: str = "",
    ) -> None:
        """Call `build` and log the summary that it returns, unless `outputs` were built from the same `inputs`.

        Files in data/ have fixed names, so unlike `cached` this keeps the fingerprint in a stamp, .stamps/STEP.

        Args:
            inputs: the files and settings that the outputs depend on, by name; or a fingerprint of them.
            optional: other files that `build` may write or delete.
            prefix: goes before the fingerprint in the stamp, for a later step to check.
        """
        if isinstance(inputs, str):
            version = prefix + inputs
        else:
            version = prefix + fingerprint(**inputs)
            upgrade_stamp(self._stamp(step), inputs, version)
        if self.version(step) == version and all(path.exists() for path in outputs):
            _log.info(f"  {step}: up to date")
            return
        with self.writing(*outputs, *optional):
            self.mark_stale(step)
            summary = build()
        write_lines(self._stamp(step), [version])
        _log.info(f"  {step}: {summary}")
