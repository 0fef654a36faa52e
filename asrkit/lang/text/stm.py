"""A line of NIST's STM, as in TED-LIUM and Switchboard: RECORDING CHANNEL SPEAKER START END <LABELS> WORD ..."""

from __future__ import annotations

import re
from typing import NamedTuple

NOT_SCORED = "ignore_time_segment_in_scoring"
_LABELS = re.compile(r"<([^<>\s]*,[^<>\s]*|[oO]|NA|)>")
_NO_WORDS = re.compile(r"(?<=\w)\(\d\)|<sil>|\(\S+-\d+\.\d+-\S+\)\s*$")
"""A pronunciation's number, a pause, and the id at the end of a line of TED-LIUM 1."""


class StmLine(NamedTuple):
    recording: str
    channel: str
    speaker: str
    start: str
    end: str
    labels: str
    text: str


def split_stm_line(line: str) -> StmLine:
    """Return the fields as they are written, and the text without what is no word.

    >>> split_stm_line("call A ann 0 2.5 <o,f0,female> the(2) <sil> gate")[3:]
    ('0', '2.5', 'o,f0,female', 'the gate')
    """
    fields = line.split()
    if len(fields) < 5:
        raise ValueError("write each line as: RECORDING CHANNEL SPEAKER START END WORD WORD ...")
    recording, channel, speaker, start, end, *words = fields
    labels = _LABELS.fullmatch(words[0]) if words else None
    text = _NO_WORDS.sub("", " ".join(words[1:] if labels else words))
    return StmLine(
        recording, channel, speaker, start, end, labels[1] if labels else "", " ".join(text.split())
    )
