"""Pairing audio files with the text files of the same names, beside them or in a folder of their own."""

from __future__ import annotations

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from asrkit.core.errors import some
from asrkit.core.scratch import DiskMap
from asrkit.corpus.importers.clips import LOUDEST, Clip, channel_named
from asrkit.corpus.importers.files import has_audio_ending, stem_of, walk
from asrkit.corpus.importers.hints import AmbiguousError, is_language, names_a_language
from asrkit.corpus.importers.job import ImportJob
from asrkit.corpus.importers.sidecars import TABLE_ENDINGS, TEXT_ENDINGS, TIMED_ENDINGS, read_sidecar
from asrkit.corpus.importers.unread import why_unread

_ABOUT = re.compile(r"(readme|licen[cs]e|copying|notice|change|citation|speaker|update).*", re.I)
_FOLDER_OF_A_KIND = re.compile(
    r"(wav|audio|clip|flac|mp3|recording|sound|txt|text|trans|lab|srt|vtt|subtitle)\w*|subs|captions", re.I
)
_MICROPHONE = re.compile(r"_mic\d$")
"""VCTK has two recordings for each text."""
_SIDE = re.compile(r"[._-](?P<side>[abAB01]|left|right)(?=\.|$)")
_LANGUAGE = r"[a-z]{2,3}(?:[-_][A-Za-z0-9]{2,4})?"
_TAG = re.compile(rf"\.(?P<dotted>[^\W\d_].*)|[_-](?P<language>{_LANGUAGE})")


class _Text(NamedTuple):
    """A text file, and what its name adds to its recording's: talk-A.en.srt has the channel 0 and the tag en."""

    path: str
    channel: int
    tag: str

    @property
    def ending(self) -> str:
        return os.path.splitext(self.path)[1].lower()

    @property
    def has_language(self) -> bool:
        return re.fullmatch(_LANGUAGE, self.tag.partition(".")[0]) is not None


def _parse_addition(path: Path, addition: str) -> _Text | None:
    """Return None if `addition` is no channel and no tag, so that the file is another recording's."""
    channel = LOUDEST
    side = _SIDE.match(addition)
    if side:
        channel = channel_named(side["side"])
        addition = addition[side.end() :]
    if not addition:
        return _Text(str(path), channel, "")
    tag = _TAG.fullmatch(addition)
    if tag is None or (tag["language"] and not path.name.lower().endswith(TIMED_ENDINGS)):
        return None
    if has_audio_ending(addition):  # talk.wav.txt
        return _Text(str(path), channel, "")
    return _Text(str(path), channel, tag["dotted"] or tag["language"])


def _owner(path: Path, has_audio: Callable[[str], bool]) -> tuple[str, _Text] | None:
    """Return the longest name of a recording that a text file's name begins with."""
    stem = stem_of(path.name)
    ends = [match.start() for match in re.finditer(r"[._-]", stem)]
    for end in reversed([*ends, len(stem)]):
        text = _parse_addition(path, stem[end:])
        if text and has_audio(stem[:end]):
            return stem[:end], text
    return None


def _choose_tag(audio: Path, texts: Sequence[_Text], language: str) -> str | None:
    """Return the tag of the text to read, or None if all are in other languages."""
    if language:
        exact = [text for text in texts if text.tag.lower() == language.lower()]
        varieties = [text for text in texts if is_language(text.tag, language)]
        texts = exact or varieties or [text for text in texts if not text.has_language]
        if not texts:
            return None
    texts = [text for text in texts if text.ending in TIMED_ENDINGS] or texts
    tags = sorted({text.tag for text in texts})
    if len(tags) == 1:
        return tags[0]
    if "normalized" in tags:  # LibriTTS
        return "normalized"
    if "" in tags and not any(text.has_language and text.ending in TIMED_ENDINGS for text in texts):
        return ""
    names = some(os.path.basename(text.path) for text in texts)
    flags = " or ".join(f"--language {tag or 'und'}" for tag in tags[:5])
    raise AmbiguousError(f"{audio} has several texts: {names}. Say which is spoken: {flags}")


def _choose_text(audio: Path, texts: Sequence[_Text], job: ImportJob) -> _Text | None:
    texts = [text for text in texts if text.ending not in TABLE_ENDINGS] or texts
    if any(text.tag for text in texts):
        job.used_flags.add("--language")
    tag = _choose_tag(audio, texts, job.hints.language)
    tagged = [text for text in texts if text.tag == tag]
    return min(tagged, key=lambda text: TEXT_ENDINGS.index(text.ending), default=None)


def _recording_clips(audio: Path, texts: Sequence[_Text], job: ImportJob) -> Iterator[Clip]:
    """Yield the clips of one text for the whole recording, or else of one for each of its channels."""
    by_channel = defaultdict(list)
    for text in texts:
        by_channel[text.channel].append(text)
    groups = [by_channel[LOUDEST]] if LOUDEST in by_channel else list(by_channel.values())
    chosen = [_choose_text(audio, group, job) for group in groups]
    for text in texts:
        if text in chosen:
            tag = text.tag.partition(".")[0]
            language = tag if names_a_language(tag) else ""
            for clip in read_sidecar(Path(text.path), audio, text.channel, job):
                yield clip._replace(subset=clip.subset or job.split_folder(str(audio)), language=language)
        elif any(chosen):
            job.readings.pass_over(text.path, "its recording has another text, which is read")
        else:
            job.readings.pass_over(text.path, f"the language is not {job.hints.language}")


def _audio_by_stem(folder: Path, names: Sequence[str]) -> dict[str, Path]:
    audio: dict[str, Path] = {}
    for name in filter(has_audio_ending, names):
        audio.setdefault(stem_of(name), folder / name)
    return audio


def _pair_within(
    folder: Path, names: Sequence[str], audio: dict[str, Path]
) -> tuple[dict[str, list[_Text]], list[Path]]:
    """Return the texts of each of a folder's recordings, and the text files that belong to none."""
    texts = defaultdict(list)
    unpaired = []
    for name in names:
        if not name.lower().endswith(TEXT_ENDINGS):
            continue
        owner = _owner(folder / name, audio.__contains__)
        if owner:
            texts[owner[0]].append(owner[1])
        elif not name.lower().endswith(TABLE_ENDINGS):
            unpaired.append(folder / name)
    return texts, unpaired


def has_recording(path: Path) -> bool:
    """Return whether a file is a text with a recording of its name beside it."""
    audio = _audio_by_stem(path.parent, os.listdir(path.parent))
    return path.name.lower().endswith(TEXT_ENDINGS) and _owner(path, audio.__contains__) is not None


def read_recording(path: Path, job: ImportJob) -> Iterator[Clip]:
    """Yield the clips of one recording, given by its audio file or by one of its text files."""
    folder = path.parent
    names = sorted(os.listdir(folder))
    audio = _audio_by_stem(folder, names)
    if has_audio_ending(path.name):
        texts = _pair_within(folder, names, audio)[0][stem_of(path.name)]
        if texts:
            yield from _recording_clips(path, texts, job)
        else:
            job.report("no transcript", str(path), _why_no_text(stem_of(path.name), _others_by_stem(names)))
        return
    owner = _owner(path, audio.__contains__)
    if owner:
        yield from read_sidecar(path, audio[owner[0]], owner[1].channel, job)
    else:
        job.report("missing audio", f"{path}:1", "there is no audio file of its name.")


def _others_by_stem(names: Sequence[str]) -> dict[str, str]:
    return {stem_of(name): name for name in names if not has_audio_ending(name)}


def _why_no_text(stem: str, others: dict[str, str]) -> str:
    if stem not in others:
        return "there is no text file of its name."
    cause = why_unread(others[stem]) or "this kind of file is not read. Give text, subtitles or a TextGrid."
    return f"beside it is only {others[stem]}, and {cause}"


class _Leftovers:
    """Audio and text that have no partner in their own folder, such as wav/anna/1.wav and txt/anna/1.txt."""

    def __init__(self, job: ImportJob) -> None:
        self._job = job
        self._audio = DiskMap()
        self._texts = DiskMap()

    def _key(self, folder: Path, stem: str) -> str:
        parts = folder.relative_to(self._job.root).parts
        return "/".join([*(part for part in parts if not _FOLDER_OF_A_KIND.fullmatch(part)), stem])

    def add_audio(self, path: Path, why_no_text: str) -> None:
        key = self._key(path.parent, _MICROPHONE.sub("", stem_of(path.name)))
        if not self._audio.add(key, [str(path), why_no_text]):
            self._job.readings.pass_over(path, "another recording has the same name, and gets the text")

    def add_text(self, path: Path) -> None:
        self._texts.add(str(path), None)

    def _owner(self, path: Path) -> tuple[str, _Text] | None:
        return _owner(path, lambda stem: bool(self._audio.get(self._key(path.parent, stem), use=False)))

    def clips(self) -> Iterator[Clip]:
        paired = DiskMap()
        for name, _ in self._texts.unused():
            path = Path(name)
            owner = self._owner(path)
            if owner is None:
                if not _ABOUT.fullmatch(path.name) and path.parent.name.lower() not in ("doc", "docs"):
                    self._job.report("missing audio", f"{name}:1", "there is no audio file of its name.")
                continue
            key = self._key(path.parent, owner[0])
            for number in itertools.count():
                if paired.add(f"{number} {key}", owner[1]):
                    break

        for key, (name, why_no_text) in self._audio.unused():
            stored = (paired.get(f"{number} {key}", use=False) for number in itertools.count())
            texts = [_Text(*fields) for fields in itertools.takewhile(bool, stored)]
            if texts:
                yield from _recording_clips(Path(name), texts, self._job)
            else:
                self._job.report("no transcript", name, why_no_text)


def read_folder(job: ImportJob) -> Iterator[Clip]:
    leftovers = _Leftovers(job)
    for folder, _, names in walk(job.root):
        audio = _audio_by_stem(folder, names)
        for name in filter(has_audio_ending, names):
            used = audio[stem_of(name)].name
            if name != used:
                job.report("duplicate", str(folder / name), f"{used} has the same name, and is used.")

        texts, unpaired = _pair_within(folder, names, audio)
        others = _others_by_stem(names)
        for stem, path in audio.items():
            if stem in texts:
                yield from _recording_clips(path, texts[stem], job)
            else:
                leftovers.add_audio(path, _why_no_text(stem, others))
        for path in unpaired:
            leftovers.add_text(path)
    yield from leftovers.clips()
