"""decode.py --conditions: one set, decoded again in a room, in noise and through channels."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from asrkit.core.settings import bounded
from asrkit.data.augmentation.conditions import BACKGROUNDS, CONDITIONS, AudioAugmenter, RecordedSources
from asrkit.data.batching import FeatureLoader
from asrkit.data.data_dir import DataDir
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.prepared_sets import PreparedSets
from asrkit.scoring.report import Report

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConditionTestConfig(RecordedSources):
    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {
        "--conditions": ("condition_snr", "condition_utterances", "rooms_dir", "music_dir")
    }

    conditions: bool = False
    """Also decode each test set in a room, in music, babble and noise, over a telephone and through a codec,
    with the scales that were tuned on clean speech."""
    condition_snr: float = bounded(10.0, -100, 100)
    """The signal-to-noise ratio for music, babble and noise, in decibels."""
    condition_utterances: int | None = bounded(None, 1)
    """Test the conditions on only this many utterances, taken evenly from the set."""

    def label(self, condition: str) -> str:
        """Return what the table calls a condition."""
        label = condition
        if condition == "room":
            label = "recorded room" if self.rooms_dir else "simulated room"
        elif condition == "music":
            label = "recorded music" if self.music_dir else "made-up music"
        elif condition == "noise":
            label = "coloured noise"
        return f"{label} at {self.condition_snr:g} dB" if condition in BACKGROUNDS else label


class ConditionTest:
    """Creating it looks for the recorded rooms and music, so that a wrong folder fails before any decoding."""

    def __init__(self, config: ConditionTestConfig, data: DataDir, set_name: str) -> None:
        self._config = config
        self._set_name = set_name
        utterances = data.utterances([set_name], with_audio=True)
        self._augmenter = AudioAugmenter(config, voices=utterances, background_snr=[config.condition_snr] * 2)
        count = min(len(utterances), config.condition_utterances or len(utterances))
        self.utterances = [
            utterances[index] for index in (np.arange(count) * len(utterances) // count).tolist()
        ]

    def run(self, data: PreparedSets, pipeline: Pipeline) -> dict[str, Report]:
        """Return the errors in clean speech, and then under each condition."""
        reports = {"clean": self._score(data, pipeline, None)}
        for condition in CONDITIONS:
            loader = FeatureLoader(data.network.features, augmenter=self._augmenter.with_only(condition))
            label = self._config.label(condition)
            reports[label] = self._score(data, pipeline, loader)
            _log.info(
                f"{self._set_name}, {label}: {reports[label].label()} {reports[label].total().rate:.2f}"
            )
        return reports

    def _score(self, data: PreparedSets, pipeline: Pipeline, loader: FeatureLoader | None) -> Report:
        outputs = data.compute_outputs(self.utterances, pipeline, loader)
        results = pipeline.decode_all(outputs)
        refs = {each.id: output.ref or [] for each, output in zip(self.utterances, outputs)}
        hyps = {each.id: result.words for each, result in zip(self.utterances, results)}
        speakers = {each.id: each.speaker for each in self.utterances}
        return Report(
            self._set_name,
            refs,
            hyps,
            speakers,
            by_teacher=data.data.has_teacher_labels([self._set_name]),
        )
