"""Reading the text file that belongs to one recording."""

from __future__ import annotations

import re
from pathlib import Path

from asrkit.core.errors import AsrkitError, some
from asrkit.core.textfile import read_text
from asrkit.corpus.importers.clips import LOUDEST, Audio, Clip, seconds
from asrkit.corpus.importers.files import stem_of
from asrkit.corpus.importers.hints import AmbiguousError
from asrkit.corpus.importers.job import ImportJob
from asrkit.corpus.importers.labels import speaker_within
from asrkit.corpus.importers.lines import report_unreadable, require_access
from asrkit.corpus.importers.readings import Reading
from asrkit.corpus.importers.tables.delimited import open_delimited
from asrkit.corpus.importers.tables.reader import TableReader
from asrkit.corpus.importers.timed.cues import (
    Cue,
    is_rolling,
    speaker_labels,
    unroll_captions,
    with_labels_as_speakers,
)
from asrkit.corpus.importers.timed.subtitles import SUBTITLE_ENDINGS, read_subtitles
from asrkit.corpus.importers.timed.textgrids import read_textgrid
from asrkit.corpus.importers.timed.tiers import speech_cues

TIMED_ENDINGS = (".textgrid", *SUBTITLE_ENDINGS)
TABLE_ENDINGS = (".tsv", ".csv")
TEXT_ENDINGS = (*TIMED_ENDINGS, ".lab", ".txt", *TABLE_ENDINGS)
"""Of several texts for one recording, that with the earliest ending is read."""

_HTK_LINE = re.compile(r"^\s*\d+\s+\d{5,}\s+(\S+).*$", re.M)
"""A start and an end in units of 100 ns, a word, and perhaps a score."""
_TIMIT_SPAN = re.compile(r"\s*\d+\s+\d{4,}\s+(?=\S)")
_AUDACITY_LABEL = re.compile(r"\s*(\d+[.,]\d+)\s+(\d+[.,]\d+)(?:\s+(.*))?")


def read_sidecar(path: Path, audio: Path, channel: int, job: ImportJob) -> list[Clip]:
    """Return the clips that a text file gives for its recording, or for one channel of it."""
    whole = Clip(
        audio=Audio(str(audio.absolute())),
        text="",
        place=f"{path}:1",
        channel=channel,
        split=job.split_of_folder(str(audio)),
    )
    ending = path.suffix.lower()
    try:
        if ending == ".textgrid":
            return _textgrid_clips(path, whole, job)
        if ending in SUBTITLE_ENDINGS:
            return _subtitle_clips(path, whole, job)
        if ending in TABLE_ENDINGS:
            table = open_delimited(path, job, names_audio=False)
            return list(TableReader(table, job, whole.audio).clips(whole.split))
        return _plain_text_clips(path, whole, job)
    except AmbiguousError:
        raise
    except AsrkitError as error:
        report_unreadable(path, error, job.report)
        return []


def _own_name(path: Path, whole: Clip) -> str:
    """Return the name of the recording, or of its one side, which stands for an unnamed speaker."""
    if whole.channel == LOUDEST:
        return stem_of(Path(whole.audio.path).name)
    return stem_of(path.name)


def _cue_clips(path: Path, cues: list[Cue], whole: Clip, reading: Reading, job: ImportJob) -> list[Clip]:
    labels = speaker_labels(cues)
    if labels:
        cues = with_labels_as_speakers(cues, labels)
        names = some(sorted(labels))
        job.report("label before the text", str(path), f"{names}: taken for speakers, not for speech.")
        for label in sorted(labels):
            reading.mention("speakers named before the text", label)

    own_name = _own_name(path, whole)
    clips = []
    for cue in cues:
        clip = whole._replace(
            text=cue.text,
            place=cue.place,
            speaker=speaker_within(own_name, cue.speaker),
            start=cue.start,
            end=cue.end,
            reading=reading.number,
        )
        clips.append(clip)
    if not clips:
        job.report("no transcript", str(path), f"it gives no timed text for {whole.audio}.")
    return clips


def _textgrid_clips(path: Path, whole: Clip, job: ImportJob) -> list[Clip]:
    tiers = read_textgrid(path)
    job.used_flags.add("--tiers")
    details = {"audio": "the file of the same name", "speaker": "the tier's name, or else the recording's"}
    text_flag = "" if job.hints.tiers else "--tiers NAME"
    reading = job.readings.add(path, "TextGrids", details, text_flag)
    return _cue_clips(path, speech_cues(path, tiers, job.hints.tiers, reading), whole, reading, job)


def _subtitle_clips(path: Path, whole: Clip, job: ImportJob) -> list[Clip]:
    cues = read_subtitles(path, job.report)
    details = {"audio": "the file of the same name", "speaker": "the cue's voice, or else the recording"}
    shown = [cue for cue in cues if cue.text]
    if is_rolling(shown):
        cues = unroll_captions(shown)
        details["text"] = "rolling captions; what a cue repeats from the one before is not used"
    reading = job.readings.add(path, "subtitles", details)
    return _cue_clips(path, cues, whole, reading, job)


def _audacity_cues(path: Path, text: str) -> list[Cue]:
    """Return the cues if every line is a start, an end and a text; else none."""
    cues = []
    for number, line in enumerate(text.split("\n"), 1):
        # A line that begins with a backslash gives the frequencies of the label above.
        if not line.strip() or line.startswith("\\"):
            continue
        match = _AUDACITY_LABEL.fullmatch(line)
        if match is None:
            return []
        cues.append(Cue(f"{path}:{number}", seconds(match[1]), seconds(match[2]), match[3] or ""))
    return cues


def _is_timit(path: Path, text: str) -> bool:
    if not _TIMIT_SPAN.match(text) or len(text.strip().splitlines()) > 1:
        return False
    return text.split()[0] == "0" or any(path.with_suffix(ending).exists() for ending in (".PHN", ".phn"))


def _plain_text_clips(path: Path, whole: Clip, job: ImportJob) -> list[Clip]:
    require_access(path)
    text = read_text(path)
    details = {"audio": "the file of the same name"}
    cues = _audacity_cues(path, text)
    if cues:
        details["times"] = "each line's first two numbers, in seconds"
        return _cue_clips(path, cues, whole, job.readings.add(path, "Audacity's labels", details), job)

    if path.suffix.lower() == ".lab" and _HTK_LINE.search(text):
        text = _HTK_LINE.sub(r"\1", text)
        details["text"] = "each line's word, without HTK's times"
    elif _is_timit(path, text):
        text = _TIMIT_SPAN.sub("", text, count=1)
        details["text"] = "all but TIMIT's two sample numbers"
    reading = job.readings.add(path, "one text file for each recording", details)
    speaker = "" if whole.channel == LOUDEST else _own_name(path, whole)
    return [whole._replace(text=text, speaker=speaker, reading=reading.number)]
