"""A corpus without a manifest: each audio file has a text file of the same name, beside it or in a parallel folder."""

from __future__ import annotations

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import AsrkitError, some
from asrkit.core.textfile import read_text
from asrkit.corpus.importers.clips import LOUDEST, Audio, Clip, parse_channel, parse_seconds, split_named
from asrkit.corpus.importers.context import AmbiguousError, ImportContext, is_language_name, matches_language
from asrkit.corpus.importers.files import (
    has_audio_ending,
    require_access,
    split_error,
    split_folder,
    stem_of,
    walk,
)
from asrkit.corpus.importers.formats import why_unsupported
from asrkit.corpus.importers.subtitles import (
    SUBTITLE_ENDINGS,
    Cue,
    extract_speakers,
    is_rolling,
    qualify_speaker,
    read_subtitles,
    unroll_captions,
)
from asrkit.corpus.importers.textgrids import read_speech_tiers

TIMED_ENDINGS = (".textgrid", *SUBTITLE_ENDINGS)
TEXT_ENDINGS = (*TIMED_ENDINGS, ".lab", ".txt")
"""Of several texts for one recording, that with the earliest ending is read."""
_NOT_A_TRANSCRIPT = re.compile(r"(readme|licen[cs]e|copying|notice|change|citation|speaker|update).*", re.I)
_MEDIA_FOLDER = re.compile(
    r"(wav|audio|clip|flac|mp3|recording|sound|txt|text|trans|lab|srt|vtt|subtitle)\w*|subs|captions", re.I
)
"""Folders whose paths differ only in such names are parallel, as wav48/p225 and txt/p225 are."""
_MICROPHONE = re.compile(r"_mic\d$")
"""VCTK has two recordings for each text."""
_SIDE = re.compile(r"[._-](?P<side>[abAB01]|left|right)(?=\.|$)")
_LANGUAGE = r"[a-z]{2,3}(?:[-_][A-Za-z0-9]{2,4})?"
_TAG = re.compile(rf"\.(?P<dotted>[^\W\d_].*)|[_-](?P<language>{_LANGUAGE})")
_HTK_LINE = re.compile(r"^\s*\d+\s+\d{5,}\s+(\S+).*$", re.M)
"""A start and an end in units of 100 ns, a word, and perhaps a score."""
_TIMIT_SPAN = re.compile(r"\s*\d+\s+\d{4,}\s+(?=\S)")
_AUDACITY_LABEL = re.compile(r"\s*(\d+[.,]\d+)\s+(\d+[.,]\d+)(?:\s+(.*))?")
_SAME_NAME = {"audio": "the file of the same name"}


class _Sidecar(NamedTuple):
    """A text file. talk-A.en.srt has the stem "talk", the channel 0 and the tag "en"."""

    path: Path
    stem: str
    channel: int
    tag: str

    @property
    def ending(self) -> str:
        return self.path.suffix.lower()

    @property
    def has_language(self) -> bool:
        return re.fullmatch(_LANGUAGE, self.tag.partition(".")[0]) is not None


def _match_recording(path: Path, audio_stems: Container[str]) -> _Sidecar | None:
    """Find the longest audio stem that a text file's name begins with, followed only by a channel and a tag."""
    name = stem_of(path.name)
    for end in reversed([*(match.start() for match in re.finditer(r"[._-]", name)), len(name)]):
        stem, rest = name[:end], name[end:]
        if stem not in audio_stems:
            continue
        side = _SIDE.match(rest)
        channel = parse_channel(side["side"]) if side else LOUDEST
        rest = rest[side.end() :] if side else rest
        tag = _TAG.fullmatch(rest)
        if not rest or (tag and has_audio_ending(rest)):  # talk.txt or talk.wav.txt
            return _Sidecar(path, stem, channel, "")
        if tag and (tag["dotted"] or path.name.lower().endswith(TIMED_ENDINGS)):
            return _Sidecar(path, stem, channel, tag["dotted"] or tag["language"])
    return None


def _choose_text(audio: Path, texts: Sequence[_Sidecar], context: ImportContext) -> _Sidecar | None:
    """Return the one of a recording's text files to read, or None if all are in other languages."""
    if any(text.tag for text in texts):
        context.used_flags.add("--language")
    if context.language:
        exact = [text for text in texts if text.tag.lower() == context.language.lower()]
        varieties = [text for text in texts if matches_language(text.tag, context.language)]
        texts = exact or varieties or [text for text in texts if not text.has_language]
    texts = [text for text in texts if text.ending in TIMED_ENDINGS] or texts
    tags = sorted({text.tag for text in texts})
    if "normalized" in tags:  # LibriTTS
        tags = ["normalized"]
    elif "" in tags and not any(text.has_language and text.ending in TIMED_ENDINGS for text in texts):
        tags = [""]
    if len(tags) > 1:
        names = some(text.path.name for text in texts)
        flags = " or ".join(f"--language {shlex.quote(tag or 'und')}" for tag in tags[:5])
        raise AmbiguousError(f"{audio} has several texts: {names}. Say which is spoken: {flags}")
    texts = [text for text in texts if text.tag in tags]
    return min(texts, key=lambda text: TEXT_ENDINGS.index(text.ending), default=None)


def _subtitle_cues(path: Path, context: ImportContext) -> list[Cue]:
    cues = read_subtitles(path, context.report)
    details = _SAME_NAME | {"speaker": "the cue's voice, or else the recording"}
    shown = [cue for cue in cues if cue.text]
    if is_rolling(shown):
        cues = unroll_captions(shown)
        details["text"] = "rolling captions; what a cue repeats from the one before is not used"
    context.summary.begin(path, "subtitles", details)
    return cues


def _has_phones(path: Path) -> bool:
    return path.with_suffix(".PHN").exists() or path.with_suffix(".phn").exists()


def _plain_text(path: Path, context: ImportContext) -> str | list[Cue]:
    """Return a .txt or .lab file's text, or its cues if it holds Audacity's labels."""
    require_access(path)
    text = read_text(path)
    # In Audacity's labels, a line that begins with a backslash gives the frequencies of the label above.
    lines = {
        number: line for number, line in enumerate(text.split("\n"), 1) if line.strip() and line[0] != "\\"
    }
    labels = {number: match for number, line in lines.items() if (match := _AUDACITY_LABEL.fullmatch(line))}
    if labels and len(labels) == len(lines):
        times = {"times": "each line's first two numbers, in seconds"}
        context.summary.begin(path, "Audacity's labels", _SAME_NAME | times)
        return [
            Cue(f"{path}:{n}", parse_seconds(m[1]), parse_seconds(m[2]), m[3] or "")
            for n, m in labels.items()
        ]

    details = dict(_SAME_NAME)
    if path.suffix.lower() == ".lab" and _HTK_LINE.search(text):
        text = _HTK_LINE.sub(r"\1", text)
        details["text"] = "each line's word, without HTK's times"
    elif len(lines) == 1 and _TIMIT_SPAN.match(text) and (text.split()[0] == "0" or _has_phones(path)):
        text = _TIMIT_SPAN.sub("", text, count=1)
        details["text"] = "all but TIMIT's two sample numbers"
    context.summary.begin(path, "one text file for each recording", details)
    return text


def _read_sidecar(text: _Sidecar, audio: Path, context: ImportContext) -> Iterator[Clip]:
    path = text.path
    read: Callable[[Path, ImportContext], str | list[Cue]] = _plain_text
    if text.ending in TIMED_ENDINGS:
        read = read_speech_tiers if text.ending == ".textgrid" else _subtitle_cues
    try:
        content = read(path, context)
    except AmbiguousError:
        raise
    except AsrkitError as error:
        context.report("unreadable line", *split_error(path, error))
        return

    subset = split_folder(audio, context.root)
    tag = text.tag.partition(".")[0]
    clip = Clip(
        audio=Audio(str(audio.absolute())),
        text="",
        place=f"{path}:1",
        channel=text.channel,
        split=split_named(subset),
        subset=subset,
        language=tag if is_language_name(tag) else "",
    )
    default_speaker = stem_of(audio.name if text.channel == LOUDEST else path.name)
    if isinstance(content, str):
        yield clip._replace(text=content, speaker="" if text.channel == LOUDEST else default_speaker)
        return
    cues, labels = extract_speakers(content)
    if labels:
        context.report(
            "label before the text", str(path), f"{some(sorted(labels))}: read as speakers, not speech."
        )
    for label in sorted(labels):
        context.summary.mention("speakers named before the text", label)
    if not cues:
        context.report("no transcript", str(path), f"it gives no timed text for {clip.audio}.")
    for cue in cues:
        speaker = qualify_speaker(default_speaker, cue.speaker)
        yield clip._replace(text=cue.text, place=cue.place, speaker=speaker, start=cue.start, end=cue.end)


def _recording_clips(audio: Path, texts: Sequence[_Sidecar], context: ImportContext) -> Iterator[Clip]:
    """Yield the clips of one text for the whole recording, or else of one text for each channel."""
    by_channel = defaultdict(list)
    for text in texts:
        by_channel[text.channel].append(text)
    groups = [by_channel[LOUDEST]] if LOUDEST in by_channel else list(by_channel.values())
    chosen = [_choose_text(audio, group, context) for group in groups]
    for text in texts:
        if text in chosen:
            yield from _read_sidecar(text, audio, context)
        elif any(chosen):
            context.summary.skip(text.path, "its recording has another text, which is read")
        else:
            context.summary.skip(text.path, f"the language is not {context.language}")


class _Folder:
    """One folder's audio files by stem, its text files, and its other files by stem."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.audio: dict[str, Path] = {}
        self.duplicates: list[Path] = []
        self.texts: list[Path] = []
        self._others: dict[str, str] = {}
        for name in names:
            if name.lower().endswith(TEXT_ENDINGS):
                self.texts.append(path / name)
            elif not has_audio_ending(name):
                self._others[stem_of(name)] = name
            elif self.audio.setdefault(stem_of(name), path / name).name != name:
                self.duplicates.append(path / name)

    def why_no_text(self, audio: Path) -> str:
        other = self._others.get(stem_of(audio.name))
        if other is None:
            return "there is no text file of its name."
        cause = why_unsupported(other) or "this kind of file is not read. Give text, subtitles or a TextGrid."
        return f"beside it is only {other}, and {cause}"


def _pair(texts: Sequence[Path], audio_stems: Container[str]) -> tuple[dict[str, list[_Sidecar]], list[Path]]:
    """Return the text files of each audio stem, and those that have no audio."""
    paired, unpaired = defaultdict(list), []
    for path in texts:
        if text := _match_recording(path, audio_stems):
            paired[text.stem].append(text)
        else:
            unpaired.append(path)
    return paired, unpaired


def _read_parallel_folders(paths: Sequence[Path], context: ImportContext) -> Iterator[Clip]:
    """Pair the files within each folder, and then the remaining ones across the folders."""
    lone_audio: dict[str, tuple[Path, str]] = {}
    lone_texts = []
    for path in paths:
        folder = _Folder(path, next(walk(path))[2])
        for duplicate in folder.duplicates:
            used = folder.audio[stem_of(duplicate.name)].name
            context.report("duplicate", str(duplicate), f"{used} has the same name, and is used.")
        texts, unpaired = _pair(folder.texts, folder.audio)
        lone_texts += unpaired
        for stem, audio in folder.audio.items():
            if stem in texts:
                yield from _recording_clips(audio, texts[stem], context)
            elif (
                lone_audio.setdefault(_MICROPHONE.sub("", stem), (audio, folder.why_no_text(audio)))[0]
                != audio
            ):
                context.summary.skip(audio, "another recording has the same name, and gets the text")

    texts, unpaired = _pair(lone_texts, lone_audio)
    for path in unpaired:
        if not _NOT_A_TRANSCRIPT.fullmatch(path.name) and path.parent.name.lower() not in ("doc", "docs"):
            context.report("missing audio", f"{path}:1", "there is no audio file of its name.")
    for stem, (audio, why_no_text) in lone_audio.items():
        if stem in texts:
            yield from _recording_clips(audio, texts[stem], context)
        else:
            context.report("no transcript", str(audio), why_no_text)


def read_sidecar_folder(context: ImportContext) -> Iterator[Clip]:
    parallel = defaultdict(list)
    for folder, _, names in walk(context.root):
        if names:
            parts = folder.relative_to(context.root).parts
            key = tuple(part for part in parts if not _MEDIA_FOLDER.fullmatch(part))
            parallel[key].append(folder)
    for folders in parallel.values():
        yield from _read_parallel_folders(folders, context)


def has_recording(path: Path) -> bool:
    """Return whether a file is a text with a recording of its name beside it."""
    folder = _Folder(path.parent, os.listdir(path.parent))
    return path in folder.texts and _match_recording(path, folder.audio) is not None


def read_recording(path: Path, context: ImportContext) -> Iterator[Clip]:
    """Yield the clips of one recording, given by its audio file or by one of its text files."""
    folder = _Folder(path.parent, sorted(os.listdir(path.parent)))
    if not has_audio_ending(path.name):
        if text := _match_recording(path, folder.audio):
            yield from _read_sidecar(text, folder.audio[text.stem], context)
        else:
            context.report("missing audio", f"{path}:1", "there is no audio file of its name.")
    elif texts := _pair(folder.texts, folder.audio)[0][stem_of(path.name)]:
        yield from _recording_clips(path, texts, context)
    else:
        context.report("no transcript", str(path), folder.why_no_text(path))
