"""Praat's TextGrids, in the long and the short text form."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_text
from asrkit.data.importers.clips import Report, seconds
from asrkit.data.importers.timed.subtitles import Cue

_VALUE = re.compile(r'"((?:[^"]|"")*)"|\[[\d\s]*\]|![^\n]*|(?<![\w.])(-?\d[\d.,]*(?:[eE][-+]?\d+)?)')
"""Both forms are the same strings and numbers in the same order. The long one adds labels and [indices]."""
_NOT_SPEECH = re.compile(r"phon|syll|note|comment|transl|gloss", re.I)
_WORDS = re.compile(r"(.*?)[\s_-]*\bwords?", re.I)
_GENERIC = re.compile(
    r"(text|utt(erance)?|sentence|transcript(ion)?|ortho\w*|speech|segment|phrase|ipu)s?", re.I
)
_SILENCE = ("", "sil", "sp", "<sil>", "<eps>", "#", "_")
_PAUSE, _LONGEST = 0.3, 15.0
"""Seconds: words join into an utterance until such a pause, or such a length."""


def _values(text: str) -> Iterator[tuple[int, str]]:
    line, at = 1, 0
    for match in _VALUE.finditer(text):
        line, at = line + text.count("\n", at, match.start()), match.start()
        if (value := match[2] or match[1]) is not None:
            yield line, " ".join(value.replace('""', '"').split())


def _tiers(path: Path) -> list[tuple[str, list[Cue]]]:
    values, line, tiers = _values(read_text(path)), 1, []

    def take(count: int) -> list[str]:
        nonlocal line
        taken = []
        for _ in range(count):
            line, value = next(values)
            taken.append(value)
        return taken

    try:
        for _ in range(int(take(5)[-1])):
            kind, name, _, _, size = take(5)
            cues = []
            for _ in range(int(size)):
                *times, text = take(3 if kind == "IntervalTier" else 2)
                if kind == "IntervalTier" and text.lower() not in _SILENCE:
                    cues.append(Cue(line, seconds(times[0]), seconds(times[1]), text))
            tiers += [(name, cues)] if cues and not _NOT_SPEECH.search(name) else []
    except (StopIteration, ValueError):
        raise AsrkitError(
            f"{path}:{line}: the TextGrid is cut short or damaged. Save it again from Praat."
        ) from None
    return tiers


def _joined(words: list[Cue]) -> list[Cue]:
    cues = words[:1]
    for word in words[1:]:
        last = cues[-1]
        if word.start - last.end < _PAUSE and word.end - last.start < _LONGEST:
            cues[-1] = last._replace(end=word.end, text=f"{last.text} {word.text}")
        else:
            cues.append(word)
    return cues


def read_textgrid(path: Path, _: Report) -> Iterator[Cue]:
    """Each tier of speech is a speaker. Tiers of single words serve only where there is no other."""
    tiers = _tiers(path)
    whole = [(name, cues) for name, cues in tiers if not _WORDS.fullmatch(name)]
    for name, cues in whole or [(_WORDS.sub(r"\1", name), _joined(cues)) for name, cues in tiers]:
        yield from (cue._replace(speaker="" if _GENERIC.fullmatch(name) else name) for cue in cues)
