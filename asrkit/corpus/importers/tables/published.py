"""The published corpora whose tables have no header, known by their files' names and the form of their lines."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from asrkit.lang.text.trn import split_trn_line


class Layout(NamedTuple):
    form: str
    file_name: str
    """A regular expression."""
    line: str
    """A regular expression with a group for each column, named as a header would name it."""
    speaker_pattern: str = ""
    """It matches the speaker at the start of an audio file's name."""

    @property
    def columns(self) -> list[str]:
        return list(re.compile(self.line).groupindex)

    def cells(self, line: str) -> list[str] | None:
        """Return None if the line has another form."""
        if self is TRN:
            parts = split_trn_line(line)
            return [parts[1], parts[0]] if parts else None
        match = re.fullmatch(self.line, line.strip())
        return list(match.groupdict("").values()) if match else None


TRN = Layout("NIST's trn", r".*\.(trn|transcription)", r"(?P<text>.*)\((?P<file>\S+)\)")
_LIBRISPEECH = Layout(
    "LibriSpeech",
    r".*\.trans\.txt",
    r"(?P<file>\d+-\d+-\d+)(?:\s+(?P<text>.*))?",
    speaker_pattern=r"\d+",
)
_LIBRITTS = Layout(
    "LibriTTS",
    r".*\.trans\.tsv",
    r"(?P<file>\d+_\w+)\t(?P<original_text>[^\t]*)\t(?P<normalized_text>[^\t]*)",
    speaker_pattern=r"\d+",
)
_MLS = Layout(
    "Multilingual LibriSpeech",
    r"transcripts\.txt",
    r"(?P<file>\d+_\d+_\d+)(?:\s+(?P<text>[^\t]*))?",
    speaker_pattern=r"\d+",
)
_FLEURS = Layout(
    "FLEURS",
    r".*\.tsv",
    r"(?P<sentence_id>\d+)\t(?P<file>\S+\.wav)\t(?P<raw_transcription>[^\t]*)\t(?P<transcription>[^\t]*)"
    r"\t(?P<characters>[^\t]*)\t(?P<num_samples>\d+)\t(?P<gender>[A-Z]+)",
)
_OPENSLR_SPEAKERS = Layout(
    "OpenSLR's utt_spk_text",
    r"utt_spk_text\.tsv",
    r"(?P<file>\S+)\t(?P<speaker>\S+)\t(?P<text>[^\t]*)",
)
_OPENSLR_DIALECTS = Layout(
    "OpenSLR's line index",
    r"line_index.*\.csv",
    r"(?P<prompt_id>\w+),\s*(?P<file>[a-z]+_\d+_\d+),\s*(?P<text>.*)",
    speaker_pattern=r"[a-z]+_\d+",
)
_OPENSLR_LINE_INDEX = Layout(
    "OpenSLR's line index",
    r"line_index.*\.tsv",
    r"(?P<file>[a-z]+_\d+_\d+)\t+(?P<text>[^\t]*)",
    speaker_pattern=r"[a-z]+_\d+",
)
_FESTVOX = Layout("Festvox's prompts", r".*\.data", r'\(\s*(?P<file>\S+)\s+"(?P<text>.*)"\s*\)')
_LAYOUTS = (
    _LIBRISPEECH,
    _LIBRITTS,
    _MLS,
    _FLEURS,
    _OPENSLR_SPEAKERS,
    _OPENSLR_DIALECTS,
    _OPENSLR_LINE_INDEX,
    _FESTVOX,
    TRN,
)


def published_layout(file_name: str, lines: Sequence[str]) -> Layout | None:
    """Return the layout that the name and most of the first lines fit."""
    for layout in _LAYOUTS:
        if re.fullmatch(layout.file_name, file_name.lower().removesuffix(".gz")):
            fitting = sum(layout.cells(line) is not None for line in lines)
            if 2 * fitting > len(lines):
                return layout
    return None
