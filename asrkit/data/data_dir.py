"""The `data/` folder: what lies where, and whether it is up to date."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from asrkit.core.atomic import write_lines
from asrkit.core.errors import AsrkitError
from asrkit.core.scratch import DiskList
from asrkit.core.textfile import read_json
from asrkit.data.features import FeatureConfig
from asrkit.data.utterances import Utterance, read_manifest, read_utterances

FORMAT_VERSION = 1
LM_SOURCE = "lm_source.json"
"""In a lang_*/ folder: the file that G came from, if it was not the transcripts."""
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


@dataclass(frozen=True)
class DataDir:
    folder: Path

    @property
    def sets_path(self) -> Path:
        return self.folder / "corpus.json"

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
        if not path.exists():
            raise AsrkitError(
                f"{path} does not exist yet: stage {stage} of prepare.sh makes it. Run that first, or check --data-dir."
            )
        return path

    def sets(self) -> Sets:
        stored = read_json(self.require(self.sets_path, 1))
        if stored.pop("format_version") > FORMAT_VERSION:
            raise AsrkitError(
                f"{self.folder} was prepared by a newer asrkit. Upgrade, or give another --data-dir."
            )
        return Sets(**stored)

    def feature_config(self) -> FeatureConfig:
        return FeatureConfig(**read_json(self.require(self.feature_settings_path, 2)))

    def noise_paths(self) -> list[str]:
        if not self.noise_path.exists():
            raise AsrkitError(
                f"enable_musan needs noise, and {self.folder} has none. Run prepare.sh with --musan-dir."
            )
        return read_json(self.noise_path)

    def texts(self, names: Sequence[str]) -> list[str]:
        paths = [self.require(self.supervisions_path(name), 1) for name in names]
        return [supervision.get("text", "") for path in paths for supervision in read_manifest(path)]

    def utterances(self, names: Sequence[str], with_audio: bool = False) -> Sequence[Utterance]:
        paths = {name: self.require(self.cuts_path(name), 2) for name in names}
        parts = (
            read_utterances(paths[n], self.features_folder(n), self.conversions, with_audio) for n in names
        )
        return DiskList(itertools.chain.from_iterable(parts), Utterance)

    def _stamp(self, step: str) -> Path:
        return self.folder / ".stamps" / step.replace("/", ".")

    def version(self, step: str) -> str:
        """Return the fingerprint of the inputs that `step` was last built from, if it finished."""
        return self._stamp(step).read_text().strip() if self._stamp(step).is_file() else ""

    def refresh(self, step: str, version: str, outputs: Sequence[Path], build: Callable[[], str]) -> None:
        """Call `build`, and show what it returns, unless `outputs` were built from the same inputs."""
        if self.version(step) == version and all(path.exists() for path in outputs):
            _log.info(f"  {step}: up to date")
            return
        self._stamp(step).unlink(missing_ok=True)
        summary = build()
        write_lines(self._stamp(step), [version])
        _log.info(f"  {step}: {summary}")
