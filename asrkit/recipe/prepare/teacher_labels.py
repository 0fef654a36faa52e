"""--teacher: a model cuts and labels the audio that has no transcript, as `asrkit label` does."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.corpus.importers.clips import LOUDEST, Audio, Clip, custom_json
from asrkit.data.utterances import MODEL_LABELLED
from asrkit.inference.labelling.label import label_files
from asrkit.inference.locating import OneLanguageError, locate_model
from asrkit.inference.transcriber import Transcriber
from asrkit.lang.text.normalization import Normalizer
from asrkit.lang.text.numbers import check_language

_ENGLISH_ABBREVIATIONS = ("Mr -> mister", "Mrs -> missus", "Dr -> doctor", "& -> and")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TeacherLabelConfig:
    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {"--teacher": ("teacher_keep", "teacher_labels")}

    teacher: Path | None = None
    """A model that cuts and labels the corpus's audio files that have no transcript, each once."""
    teacher_keep: float = bounded(0.95, 0, 1, above=True)
    """The share of the teacher's speech that is kept, the most confident first."""
    teacher_labels: Path | None = None
    """The folder for its labels, which is that of `asrkit label`. By default, labels/ in data_dir."""

    def open(self, default_folder: Path, language: str | None) -> Teacher | None:
        if self.teacher is None:
            return None
        location = locate_model(self.teacher)
        if location is None:
            raise AsrkitError(
                f"--teacher {self.teacher} is no export, exp/ folder, checkpoint or Hugging Face model. Correct it."
            )
        return Teacher(location.name, self.teacher_labels or default_folder, self.teacher_keep, language)


@dataclass(frozen=True)
class Teacher:
    """A `Labeller` for `check_corpus`. The journal in `folder` makes it transcribe each file only once."""

    name: str
    """The model's path, or its name on the hub."""
    folder: Path
    keep: float
    language: str | None

    def _load(self) -> Transcriber:
        _log.info(f"{self.name} labels the untranscribed audio into {self.folder}. After a kill it goes on.")
        try:
            return Transcriber(self.name, language=self.language)
        except OneLanguageError:
            return Transcriber(self.name)

    def __call__(self, files: Sequence[Path]) -> Iterator[Clip]:
        # These are the settings of a plain `asrkit label`, which can thus fill the journal on many GPUs.
        facts = {"model": self.name, "epoch": None, "avg": 1, "runtime": None, "language": self.language}
        recordings, failures = label_files(self._load, files, self.folder, self.keep, facts | {"lm": None})
        for failure in failures:
            _log.warning(f"left out {failure}")
        for recording in recordings:
            for segment in recording.segments:
                if not segment.left_out_for:
                    yield Clip(
                        Audio(recording.path),
                        segment.text,
                        place=f"{recording.path} at {segment.start:g} s",
                        speaker=f"{recording.id}-{segment.channel}" if segment.channel else "",
                        start=segment.start,
                        end=segment.end,
                        channel=segment.channel - 1 if segment.channel else LOUDEST,
                        custom=custom_json({MODEL_LABELLED: True}),
                    )

    def extend_rules(self, rules: Normalizer) -> Normalizer:
        """Return text rules that also spell out the numbers and abbreviations that a teacher writes."""
        if self.language and rules.punctuation == "strip":
            try:
                check_language(self.language)
                rules = dataclasses.replace(rules, digits="spell", language=self.language)
            except AsrkitError as error:
                _log.warning(str(error))
        if rules.digits == "spell" and rules.language.startswith("en"):
            rules = dataclasses.replace(rules, substitutions=_ENGLISH_ABBREVIATIONS)
        return rules
