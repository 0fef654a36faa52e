"""Moved."""

from asrkit.corpus.importers.subtitles import Cue, extract_speakers, is_rolling, unroll_captions

__all__ = ["is_rolling", "unroll_captions"]


def speaker_labels(cues: list[Cue]) -> set[str]:
    return extract_speakers(cues)[1]


def with_labels_as_speakers(cues: list[Cue], _labels: set[str]) -> list[Cue]:
    return extract_speakers(cues)[0]
