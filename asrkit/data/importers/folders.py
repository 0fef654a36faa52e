"""Audio files with their text beside them: .txt or .lab for a whole file, SRT, VTT or TextGrid for a long one."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.scratch import DiskMap
from asrkit.core.textfile import read_text
from asrkit.data.importers.clips import Audio, Clip, Report, channel_named, split_named
from asrkit.data.importers.paths import ENDINGS
from asrkit.data.importers.timed.subtitles import read_subtitles
from asrkit.data.importers.timed.textgrids import read_textgrid

TIMED = {".textgrid": read_textgrid, ".vtt": read_subtitles, ".srt": read_subtitles}
_TEXTS = (*TIMED, ".lab", ".txt")
"""Of several for one recording, the first kind is read."""
_ABOUT = re.compile(r"(readme|licen[cs]e|copying|notice|change|citation|speaker).*", re.I)
_SIDE = re.compile(r"(.+)[._-]([abAB01]|left|right)")
_ANONYMOUS = re.compile(
    r"(speaker|spk|spkr|channel|ch|s)?[\s_-]*\w?\d?|left|right|agent|caller|customer", re.I
)
_HTK_LINE = re.compile(r"^\s*\d+\s+\d{5,}\s+(\S+).*$", re.M)


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield each folder with its folders and files, sorted. Hidden ones and recipes' own output are passed over."""
    seen = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or {"prepare.sh", "train.py"} <= set(files):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield Path(folder), folders, sorted(name for name in files if not name.startswith("."))


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", os.path.splitext(name)[0])


def _clips(audio: Path, text: Path, root: Path, report: Report) -> list[Clip]:
    folders = audio.parent.relative_to(root).parts
    side = _SIDE.fullmatch(_stem(text.name))
    channel = channel_named(side[2]) if side and side[1] == _stem(audio.name) else -1
    whole = Clip(Audio(str(audio.absolute())), "", f"{text}:1", channel=channel, split=split_named(*folders))
    own = _stem(text.name if channel >= 0 else audio.name)
    try:
        if reader := TIMED.get(text.suffix.lower()):
            clips = [
                whole._replace(
                    text=cue.text,
                    place=f"{text}:{cue.line}",
                    speaker=f"{own}/{cue.speaker}".rstrip("/")
                    if _ANONYMOUS.fullmatch(cue.speaker)
                    else cue.speaker,
                    start=cue.start,
                    end=cue.end,
                )
                for cue in reader(text, report)
            ]
            return clips or [whole]
        said = _HTK_LINE.sub(r"\1", read_text(text)) if text.suffix.lower() == ".lab" else read_text(text)
        return [whole._replace(text=said, speaker=own if channel >= 0 else "")]
    except AsrkitError as error:
        report("unreadable line", *str(error).split(": ", 1))
        return []


def _owner(stem: str, audio: dict[str, Path]) -> str | None:
    """The text of talk.wav may be talk.txt, talk.wav.txt, talk.en.srt or, for one channel, talk-A.srt."""
    side = _SIDE.fullmatch(stem)
    short = stem.rpartition(".")[0]
    return next((name for name in (stem, short, side and side[1]) if name and name in audio), None)


def _chosen(texts: Sequence[Path], stem: str) -> list[Path]:
    """Return one text for the recording, or one for each of its channels."""
    by_side: dict[str, Path] = {}
    for text in sorted(texts, key=lambda path: (_TEXTS.index(path.suffix.lower()), len(path.name))):
        side = _SIDE.fullmatch(_stem(text.name))
        by_side.setdefault(side[2] if side and side[1] == stem else "", text)
    return [by_side[""]] if "" in by_side else list(by_side.values())


def read_folder(root: Path, report: Report, only: str | None = None) -> Iterator[Clip]:
    """A text may also lie in another folder, as in txt/ beside wav/. `only` names one recording in `root`."""
    lone_audio, lone_texts = DiskMap(), DiskMap()
    for folder, folders, names in walk(root):
        audio: dict[str, Path] = {}
        for name in (name for name in names if name.lower().endswith(ENDINGS)):
            if audio.setdefault(_stem(name), folder / name).name != name and only is None:
                report(
                    "duplicate",
                    str(folder / name),
                    f"{audio[_stem(name)].name} has the same name, and is used.",
                )
        texts = defaultdict(list)
        for name in (name for name in names if name.lower().endswith(_TEXTS)):
            texts[_owner(_stem(name), audio)].append(folder / name)
        if only is not None:
            folders.clear()
            audio = {stem: path for stem, path in audio.items() if stem == _owner(only, audio)}
            texts.pop(None, None)
        for stem, path in audio.items():
            for text in _chosen(texts[stem], stem):
                yield from _clips(path, text, root, report)
            if not texts[stem]:
                lone_audio.add(_twin_key(path, root), str(path))
        for path in texts[None]:
            if not _ABOUT.fullmatch(path.name):
                lone_texts.add(_twin_key(path, root), str(path))
    for key, name in lone_audio.unused():
        if twin := lone_texts.get(key):
            yield from _clips(Path(name), Path(twin), root, report)
        else:
            report("no transcript", name, "there is no text file of its name.")
    for _, name in lone_texts.unused():
        report("missing audio", f"{name}:1", "there is no audio file of its name.")


def _twin_key(path: Path, root: Path) -> str:
    """Return what wav/anna/1.wav and txt/anna/1.txt have in common."""
    kinds = re.compile(
        r"(wav|audio|clip|flac|mp3|recording|sound|txt|text|trans|lab|srt|vtt|subtitle)\w*", re.I
    )
    return "/".join(
        [*(p for p in path.parent.relative_to(root).parts if not kinds.fullmatch(p)), _stem(path.name)]
    )
