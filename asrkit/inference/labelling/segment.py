"""asrkit segment: long recordings and their loose texts become utterances."""

from __future__ import annotations

import functools
import itertools
import logging
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.locking import locked_folder
from asrkit.core.progress import progress
from asrkit.corpus.importers.timed.subtitles import SUBTITLE_ENDINGS
from asrkit.data.audio.folders import find_recordings
from asrkit.data.audio.stream import AudioStream
from asrkit.decoding.ctc_decoder import FOREIGN_SCALES
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.timed.words import Word
from asrkit.inference.labelling.cutting import LONGEST, cut_in_pauses
from asrkit.inference.labelling.loose_text import MatchedRun, TextWord, matching_runs, read_loose_text
from asrkit.inference.labelling.output import LabelledSegment, Recording, check_output_folder, write_output
from asrkit.inference.labelling.verification import doubt_limit, doubt_of, verify
from asrkit.inference.recognizer import Recognizer
from asrkit.lang.graphs.biased_graph import biased_graph
from asrkit.lang.text.numbers import check_language

_TEXT_ENDINGS = (".txt", ".lab", *SUBTITLE_ENDINGS)
_SHORTEST = 2.0
"""Seconds."""
_POOR_FIT = 0.15
"""An utterance whose words fit less, in the mean, matches its text only because that was expected."""
_QUOTED_WORDS = 8

_NOT_IN_TEXT = "what was heard is not in the text"
_NOT_CUT = f"it matches, but no pauses part {_SHORTEST:g} to {LONGEST:g} s of it from what does not"
_DOUBTED = "without the text, the model hears other words here"
_FITS_POORLY = "the text fits the sound poorly"
_log = logging.getLogger(__name__)


def _texts_of(audio: Path, text: Path, files: Mapping[str, Path]) -> dict[str, list[Path]]:
    """Return each recording's texts: those in the same place within `text`, or else those of its name anywhere."""
    if not text.is_dir():
        if audio.is_dir():
            raise AsrkitError(f"{audio} is a folder, so {text} must be one too. It may be the same.")
        return {key: [text] for key in files}
    by_name: dict[str, list[Path]] = {}
    for path in sorted(text.rglob("*")):
        if path.suffix.lower() in _TEXT_ENDINGS and path.is_file():
            for name in {path.stem, Path(path.stem).stem}:  # talk.en.srt
                by_name.setdefault(name, []).append(path)
    texts = {}
    for key, path in files.items():
        named = by_name.get(path.stem, [])
        named = [each for each in named if each.stem == path.stem] or named
        place = text / path.parent.relative_to(audio) if audio.is_dir() else text
        texts[key] = [each for each in named if each.parent == place] or named
    return texts


def _pipeline(recognizer: Recognizer, text: Sequence[TextWord], place: str) -> Pipeline:
    own = recognizer.own_pipeline
    scales = own.given_scales if own.has_lm or own.joiner else FOREIGN_SCALES._asdict()
    return Pipeline(
        biased_graph([word.readings for word in text], recognizer.source.speller, place),
        given_scales=scales,
        joiner=own.joiner,
    )


def _left_out(words: Sequence[Word], causes: Sequence[str]) -> Iterator[LabelledSegment]:
    for cause, pairs in itertools.groupby(zip(words, causes), key=lambda pair: pair[1]):
        own = [word for word, _ in pairs]
        if cause:
            heard = itertools.groupby("…" if word.text.startswith("<") else word.text for word in own)
            fit = statistics.fmean(word.confidence for word in own)
            yield LabelledSegment(own[0].start, own[-1].end, " ".join(text for text, _ in heard), fit, cause)


def _undoubted(
    run: MatchedRun, doubts: Sequence[float], text: Sequence[TextWord], limit: float
) -> Iterator[list[int]]:
    """Yield the bounds of the parts of a run between its doubted words.

    A number's reading is a guess, so it may have no doubt at all.
    """
    bounds = run.bounds[:1]
    for index, (first, stop) in enumerate(itertools.pairwise(run.bounds), run.first_written):
        is_number = any(map(str.isnumeric, text[index].written))
        if max(doubts[first:stop]) > (0 if is_number else limit):
            yield bounds
            bounds = []
        bounds.append(stop)
    yield bounds


def _stretches(
    words: Sequence[Word], text: Sequence[TextWord], duration: float
) -> tuple[list[LabelledSegment], list[bool]]:
    """Return what is kept and left out of a recording, and whether each written word was heard."""
    causes = [_NOT_IN_TEXT] * len(words)
    was_heard = [False] * len(text)
    stretches = []
    runs = matching_runs(text, [word.text for word in words])
    doubts = list(map(doubt_of, words))
    limit = doubt_limit(runs)
    for run in runs:
        written_at = {bound: run.first_written + index for index, bound in enumerate(run.bounds)}
        for index in range(run.bounds[0], run.bounds[-1]):
            causes[index] = _DOUBTED
        for index in range(len(run.bounds) - 1):
            was_heard[run.first_written + index] = True
        pieces = []
        for bounds in _undoubted(run, doubts, text, limit):
            causes[bounds[0] : bounds[-1]] = [_NOT_CUT] * (bounds[-1] - bounds[0])
            pieces += cut_in_pauses(words, bounds, duration, _SHORTEST)
        for first, stop, start, end in pieces:
            causes[first:stop] = [""] * (stop - first)
            spoken = " ".join(word.text for word in words[first:stop])
            written = "".join(word.written for word in text[written_at[first] : written_at[stop]]).strip()
            fit = statistics.fmean(word.confidence for word in words[first:stop])
            stretches.append(
                LabelledSegment(start, end, spoken, fit, _FITS_POORLY if fit < _POOR_FIT else "", written)
            )
    return sorted([*stretches, *_left_out(words, causes)]), was_heard


def _unheard_passages(path: Path, text: Sequence[TextWord], was_heard: Sequence[bool]) -> Iterator[str]:
    for heard, indices in itertools.groupby(range(len(text)), was_heard.__getitem__):
        passage = list(indices)
        if not heard:
            quoted = "".join(text[index].written for index in passage[:_QUOTED_WORDS]).strip()
            yield f'{path}: words {passage[0] + 1:,} to {passage[-1] + 1:,} were not heard, from "{quoted}"'


def _segmented(
    recognizer: Recognizer, key: str, path: Path, texts: Sequence[Path], language: str
) -> tuple[Recording, list[str]]:
    if path.is_dir():
        raise AsrkitError(f"{path} holds no audio. Give a folder of recordings, or a file.")
    if not texts:
        raise AsrkitError(f"{path} has no text. Give it one of its name, ending in .txt, .srt or .vtt.")
    if len(texts) > 1:
        raise AsrkitError(f"{path} has the texts {' and '.join(map(str, texts))}. Keep one.")
    text = read_loose_text(texts[0], recognizer.source.speller, language)
    stream = AudioStream.open(path)
    verified = functools.partial(verify, free=recognizer.own_pipeline, source=recognizer.source)
    heard = recognizer.words(stream, _pipeline(recognizer, text, str(texts[0])), verified)
    stretches, was_heard = _stretches(heard.words, text, heard.duration)
    if all(stretch.left_out_for for stretch in stretches):
        _log.warning(f"{path}: nothing is kept. Check that {texts[0]} belongs to it.")
    return Recording.of(key, path, stream, stretches), list(_unheard_passages(texts[0], text, was_heard))


def segment(
    recognizer: Recognizer, audio: Path, text: Path, folder: Path, language: str, facts: Mapping[str, object]
) -> None:
    """Write the utterances of a file, or of a folder of them, to `folder`. A bad file does not stop the rest."""
    check_language(language)
    files = find_recordings([audio])
    texts = _texts_of(audio, text, files)
    recordings = []
    notes = []
    with locked_folder(folder, "--output-dir"):
        check_output_folder(folder)
        for key, path in progress(files.items(), "segmenting", unit="files"):
            try:
                recording, unheard = _segmented(recognizer, key, path, texts[key], language)
            except AsrkitError as error:
                if len(files) == 1:
                    raise
                _log.error(str(error))
                notes.append(str(error))
                continue
            recordings.append(recording)
            notes += unheard
        write_output(folder, recordings, facts, notes)
    if len(recordings) < len(files):
        raise AsrkitError(f"{len(files) - len(recordings)} of {len(files)} failed, as listed above.")
