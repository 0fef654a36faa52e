"""Choosing a channel for the clips that name none."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

from asrkit.corpus.checking.probing import Probe, loudest
from asrkit.corpus.importers.clips import Clip

_MEASURED_SECONDS = 30.0
"""How much of each clip is measured."""


def with_channels(clips: list[Clip], probe: Probe, conversions: Path) -> list[Clip]:
    """Return the clips of one recording, each with a channel.

    Each speaker gets the channel on which they are loudest, as in a telephone call. If no speakers are told
    apart, each clip does.
    """
    audio = clips[0].audio
    unplaced = [clip for clip in clips if clip.channel < 0]
    if probe.channels == 1 or len(unplaced) < 2:
        return [clip._replace(channel=probe.loudest) if clip.channel < 0 else clip for clip in clips]

    has_speakers = len({clip.speaker for clip in unplaced}) > 1
    groups = {clip: clip.speaker if has_speakers else clip for clip in unplaced}
    energies: dict[object, np.ndarray] = defaultdict(lambda: np.zeros(probe.channels))
    # Probing has made sure that libsndfile can seek in the one or the other.
    with (
        (conversions / probe.copy).open("rb") if probe.copy else audio.open() as stream,
        soundfile.SoundFile(stream) as file,
    ):
        for clip in unplaced:
            energies[groups[clip]] += _energy(file, clip, probe)
    return [
        clip._replace(channel=loudest(energies[groups[clip]])) if clip in groups else clip for clip in clips
    ]


def _energy(file: soundfile.SoundFile, clip: Clip, probe: Probe) -> np.ndarray:
    """Return the energy of each channel in a clip, [channels]. Outside the recording there is none."""
    if not 0 <= clip.start * probe.rate < probe.samples - 1:
        return np.zeros(probe.channels)
    seconds = _MEASURED_SECONDS
    if clip.end > clip.start:
        seconds = min(seconds, clip.end - clip.start)
    file.seek(int(clip.start * probe.rate))
    return np.square(file.read(int(seconds * probe.rate))).sum(0)
