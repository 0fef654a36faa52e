"""Choosing a channel for the clips that name none."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

from asrkit.data.checking.probing import Probe, loudest
from asrkit.data.importers.clips import Clip

_LISTENED = 30.0
"""Seconds of each clip."""


def with_channels(clips: list[Clip], probe: Probe, conversions: Path) -> list[Clip]:
    """Each speaker of one recording gets the channel on which they are loudest, as in a telephone call.

    If no speakers are told apart, each clip does.
    """
    unplaced, audio = [clip for clip in clips if clip.channel < 0], clips[0].audio
    if probe.channels == 1 or len(unplaced) < 2 or audio.size:
        return [clip._replace(channel=probe.loudest) if clip.channel < 0 else clip for clip in clips]
    several = len({clip.speaker for clip in unplaced}) > 1
    owner = {clip: clip.speaker if several else clip for clip in unplaced}
    energy: dict[object, np.ndarray] = defaultdict(lambda: np.zeros(probe.channels))
    with soundfile.SoundFile(conversions / probe.copy if probe.copy else audio.path) as file:
        for clip in (clip for clip in unplaced if 0 <= clip.start * probe.rate < probe.samples - 1):
            file.seek(int(clip.start * probe.rate))
            seconds = min(clip.end - clip.start, _LISTENED) if clip.end > clip.start else _LISTENED
            energy[owner[clip]] += np.square(file.read(int(seconds * probe.rate))).sum(0)
    return [clip._replace(channel=loudest(energy[owner[clip]])) if clip in owner else clip for clip in clips]
