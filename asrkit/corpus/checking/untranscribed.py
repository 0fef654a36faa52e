"""Finding the audio files of a corpus that have no transcript, so that a teacher can label them."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from asrkit.corpus.importers.clips import Clip
from asrkit.corpus.importers.context import ImportContext, ImportSummary
from asrkit.corpus.importers.discovery import read_corpus
from asrkit.corpus.importers.files import has_audio_ending, walk

Labeller = Callable[[Sequence[Path]], Iterable[Clip]]
"""Cuts audio files into model-labelled clips, whose audio has the path that it was given."""


def _audio_files(corpus: Path) -> Iterator[Path]:
    if corpus.is_file() and has_audio_ending(corpus.name):
        yield corpus
    for folder, _, names in walk(corpus) if corpus.is_dir() else ():
        yield from (folder / name for name in names if has_audio_ending(name))


class UntranscribedAudio:
    """`read` each corpus, which sets its untranscribed files aside, and then `label` those."""

    def __init__(self, labeller: Labeller, empty_is_silence: bool) -> None:
        self._labeller = labeller
        self._empty_is_silence = empty_is_silence
        self._files: dict[str, tuple[str, str]] = {}
        """The corpus's name and the speaker, if it is known, of each untranscribed file."""
        self._transcribed: set[str] = set()
        """Real paths, so that a link to a transcribed file is not labelled."""

    def read(self, context: ImportContext, corpus_name: str) -> Iterator[Clip]:
        """Yield the corpus's clips, but not the whole files that it lists with an empty text."""

        def report(kind: str, place: str, cause: str) -> None:
            if kind != "no transcript":
                context.report(kind, place, cause)

        quiet = dataclasses.replace(context, report=report)
        quiet.used_flags.add("--language")  # the teacher takes it
        for path in map(os.path.abspath, _audio_files(context.corpus)):
            self._files[path] = (corpus_name, "")
            quiet.audio_index.mark_used(path)
        for clip in read_corpus(quiet):
            audio = clip.audio
            is_file = not (audio.size or audio.command or audio.cut) and os.path.isfile(audio.path)
            if is_file and not (clip.text.strip() or self._empty_is_silence or clip.start):
                self._files[os.path.abspath(audio.path)] = (corpus_name, clip.speaker)
            else:
                self._transcribed.add(os.path.realpath(audio.path))
                yield clip

    def label(self, summary: ImportSummary) -> Iterator[Clip]:
        """Yield the labelled clips of each file of which no part is transcribed."""
        files = [Path(path) for path in self._files if os.path.realpath(path) not in self._transcribed]
        labelled = self._labeller(files) if files else ()
        for path, clips in itertools.groupby(labelled, lambda clip: clip.audio.path):
            corpus_name, speaker = self._files[path]
            summary.begin(path, "audio that the teacher labelled", {})
            for clip in clips:
                yield summary.add(clip._replace(corpus=corpus_name, speaker=clip.speaker or speaker))
