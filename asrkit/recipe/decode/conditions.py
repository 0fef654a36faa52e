"""decode.py --conditions: one set, decoded again in a room, in noise and through channels."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.data.batches.loader import FeatureLoader
from asrkit.data.conditions.simulator import BACKGROUNDS, CONDITIONS, ConditionSimulator, RecordedSources
from asrkit.inference.prepared.evaluation import System
from asrkit.scoring.report import Report

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConditionTestConfig(RecordedSources):
    conditions: bool = False
    """Also decode each test set in a room, in music, babble and noise, over a telephone and through a codec,
    with the scales that were tuned on clean speech."""
    condition_snr: float = bounded(10.0, -100, 100)
    """The ratio of speech to the music, babble or noise, in decibels."""
    condition_utterances: int | None = bounded(None, 1)
    """Take only this many utterances for that, evenly from the set."""

    def __post_init__(self) -> None:
        if not self.conditions and (self.rooms_dir or self.music_dir or self.condition_utterances):
            raise AsrkitError(
                "rooms_dir, music_dir and condition_utterances apply to --conditions. Give that too."
            )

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
    """It finds the recorded rooms and music at once, so that a wrong folder costs no decoding."""

    def __init__(self, config: ConditionTestConfig, system: System, set_name: str) -> None:
        self._config = config
        self._system = system
        self._set_name = set_name
        everyone = system.data.utterances([set_name], with_audio=True)
        self._scenes = ConditionSimulator(config, [config.condition_snr] * 2, everyone)
        count = min(len(everyone), config.condition_utterances or len(everyone))
        self.utterances = [everyone[index] for index in (np.arange(count) * len(everyone) // count).tolist()]

    def reports(self) -> dict[str, Report]:
        """Return the errors in clean speech, and then under each condition."""
        reports = {"clean": self._report(None)}
        for condition in CONDITIONS:
            loader = FeatureLoader(
                self._system.model.features, scenes=self._scenes, fixed_condition=condition
            )
            label = self._config.label(condition)
            reports[label] = self._report(loader)
            _log.info(f"{self._set_name}, {label}: WER {reports[label].total().rate:.2f}")
        return reports

    def _report(self, loader: FeatureLoader | None) -> Report:
        outputs = self._system.outputs(self.utterances, loader)
        results = self._system.pipeline.decode_all(outputs)
        refs = {each.id: output.ref or [] for each, output in zip(self.utterances, outputs)}
        hyps = {each.id: result.words for each, result in zip(self.utterances, results)}
        return Report(self._set_name, refs, hyps, {each.id: each.speaker for each in self.utterances})
