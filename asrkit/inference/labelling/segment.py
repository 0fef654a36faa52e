"""asrkit segment: cutting long recordings into utterances, with the help of texts that match them only roughly.

A recording is decoded with an LM of its text. That LM can drop a short word that the text lacks, and insert one that
was not spoken, so the recording is also decoded without it. Where the two hypotheses differ, both are aligned to the
same frames, and the text's words there get

    doubt = the free hypothesis's acoustic score − the text's acoustic score − 0.5 · the text's tokens.

The last term spares long and rare words, which free decoding breaks into short words that fit slightly better.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from asrkit.core.errors import AsrkitError
from asrkit.core.locking import locked_folder
from asrkit.core.progress import progress
from asrkit.corpus.importers.subtitles import SUBTITLE_ENDINGS
from asrkit.data.audio.folders import find_recordings
from asrkit.data.audio.stream import AudioStream
from asrkit.decoding.alignment.forced import TokenizedWord, acoustic_score, spell_groups
from asrkit.decoding.ctc_decoder import EXTERNAL_CTC_SCALES
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.decoding.timed.words import Word
from asrkit.inference.labelling.cutting import LONGEST, cut_in_pauses
from asrkit.inference.labelling.loose_text import MatchedRun, TextWord, matching_runs, read_loose_text
from asrkit.inference.labelling.output import (
    LabelledSegment,
    Recording,
    UnheardPassage,
    check_output_folder,
    write_output,
)
from asrkit.inference.model import Model
from asrkit.inference.transcriber import Transcriber
from asrkit.lang.graphs.text_graphs import build_biased_lg
from asrkit.lang.text.numbers import check_language

_TEXT_ENDINGS = (".txt", ".lab", *SUBTITLE_ENDINGS)
_SHORTEST = 2.0
"""Seconds."""
_POOR_FIT = 0.15
"""If its words' mean acoustic fit is lower, an utterance matches its text only because the LM forced it to."""
_QUOTED_CHARACTERS = 60

_TOKEN_ALLOWANCE = 0.5
_HIGHEST_LIMIT = 7.0
"""In natural-log units, as are all doubts."""
_HIGH_EDIT_RATE = 0.025
"""At this many edits per word, about one in every other sentence, no word with any doubt is kept."""
_LIMIT_SLOPE = 2.4
_PRIOR_EDITS = 0.5
_PRIOR_WORDS = 100
"""Added to the counts of edits and words, since a short text says little about its edit rate."""

_NOT_IN_TEXT = "what was heard is not in the text"
_NOT_CUT = f"it matches the text, but its pauses give no segment of {_SHORTEST:g} to {LONGEST:g} s"
_DOUBTED = "without the text, the model hears other words here"
_FITS_POORLY = "the text fits the sound poorly"
_log = logging.getLogger(__name__)


def _find_texts(audio: Path, text: Path, files: Mapping[str, Path]) -> dict[str, list[Path]]:
    """Return each recording's text files: those of its name in the matching subfolder of `text`, or else in any."""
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


@dataclasses.dataclass(frozen=True)
class VerifiedWord(Word):
    doubt: float = -math.inf
    """It is -inf where the two hypotheses agree."""


def _differences(expected: Sequence[str], free: Sequence[str]) -> Iterator[tuple[range, range]]:
    """Yield each run of differing words, as its indices in both hypotheses. One of the two may be empty."""
    done = 0
    done_free = 0
    for block in Levenshtein.editops(expected, free).as_matching_blocks():
        if block.a > done or block.b > done_free:
            yield range(done, block.a), range(done_free, block.b)
        done = block.a + block.size
        done_free = block.b + block.size


def _with_neighbours(places: range) -> slice:
    return slice(max(0, places.start - 1), places.stop + 1)


def _verify(words: list[Word], output: NetworkOutput, free: Pipeline, model: Model) -> list[Word]:
    """Return the words with their doubts. The doubt of a word that they lack goes to both its neighbours."""
    tokenizer = model.tokenizer
    groups = free.graph.group(free.decode(output).labels)
    free_words = spell_groups(groups, tokenizer)
    expected = [TokenizedWord(word.text, tokenizer.tokenize_leniently(word.text)) for word in words]
    doubts = [-math.inf] * len(words)
    for own, other in _differences([word.text for word in words], [word.text for word in free_words]):
        first = round(words[own.start - 1].start / model.network.frame_seconds) if own.start else 0
        stop = round(words[own.stop].end / model.network.frame_seconds) if own.stop < len(words) else None
        x = output.log_probs[first:stop]
        doubt = acoustic_score(x, free_words[_with_neighbours(other)], tokenizer)
        doubt -= acoustic_score(x, expected[_with_neighbours(own)], tokenizer)
        doubt -= _TOKEN_ALLOWANCE * sum(len(words[index].tokens) for index in own)
        for index in own or range(len(words))[_with_neighbours(own)]:
            doubts[index] = max(doubts[index], doubt)
    return [VerifiedWord(**vars(word), doubt=doubt) for word, doubt in zip(words, doubts)]


def _doubt_of(word: Word) -> float:
    assert isinstance(word, VerifiedWord)
    return word.doubt


def _doubt_limit(runs: Sequence[MatchedRun]) -> float:
    """Return the most doubt that a kept word of a recording may have.

    Two matching runs with at most one word between them show an error in the text, so clear that it overruled the
    text's LM. The more such errors a text has, the likelier it is that a small doubt marks another.
    """
    edits = sum(
        0 <= after.first_written - (before.first_written + len(before.bounds) - 1) <= 1
        for before, after in itertools.pairwise(runs)
    )
    words = sum(len(run.bounds) - 1 for run in runs)
    rate = (edits + _PRIOR_EDITS) / (words + _PRIOR_WORDS)
    return min(max(_LIMIT_SLOPE * math.log(_HIGH_EDIT_RATE / rate), 0.0), _HIGHEST_LIMIT)


def _pipeline_for_text(model: Model, free: Pipeline, text: Sequence[TextWord], place: str) -> Pipeline:
    """Return the model's search over an LM of the text. A CTC layer that was tuned without an LM needs other scales."""
    pipeline = free.with_graph(
        build_biased_lg([word.readings for word in text], model.tokenizer, place), SearchConfig()
    )
    has_lm_scale = free.has_lm or free.search.needs_encoder
    return dataclasses.replace(
        pipeline, given_scales=free.given_scales if has_lm_scale else EXTERNAL_CTC_SCALES._asdict()
    )


def _rejected_segments(words: Sequence[Word], causes: Sequence[str]) -> Iterator[LabelledSegment]:
    for cause, pairs in itertools.groupby(zip(words, causes), key=lambda pair: pair[1]):
        own = [word for word, _ in pairs]
        if cause:
            heard = " ".join("…" if word.text.startswith("<") else word.text for word in own)
            fit = statistics.fmean(word.confidence for word in own)
            yield LabelledSegment(own[0].start, own[-1].end, re.sub("…( …)+", "…", heard), fit, cause)


def _split_at_doubts(
    run: MatchedRun, doubts: Sequence[float], text: Sequence[TextWord], limit: float
) -> Iterator[list[int]]:
    """Yield the bounds of the parts of a run between its doubted words.

    How a number was spoken is a guess, so a number with any doubt at all counts as doubted.
    """
    bounds = run.bounds[:1]
    for index, (first, stop) in enumerate(itertools.pairwise(run.bounds), run.first_written):
        is_number = any(map(str.isnumeric, text[index].written))
        if max(doubts[first:stop]) > (0 if is_number else limit):
            yield bounds
            bounds = []
        bounds.append(stop)
    yield bounds


def _choose_segments(
    words: Sequence[Word], text: Sequence[TextWord], duration: float
) -> tuple[list[LabelledSegment], dict[int, float]]:
    """Return a recording's kept and rejected segments, and when each written word was heard, by its index."""
    causes = [_NOT_IN_TEXT] * len(words)
    heard_at = {}
    segments = []
    runs = matching_runs(text, [word.text for word in words])
    doubts = list(map(_doubt_of, words))
    limit = _doubt_limit(runs)
    for run in runs:
        written_at = {bound: run.first_written + index for index, bound in enumerate(run.bounds)}
        for index in range(run.bounds[0], run.bounds[-1]):
            causes[index] = _DOUBTED
        for index, first in enumerate(run.bounds[:-1], run.first_written):
            heard_at[index] = words[first].start
        pieces = []
        for bounds in _split_at_doubts(run, doubts, text, limit):
            causes[bounds[0] : bounds[-1]] = [_NOT_CUT] * (bounds[-1] - bounds[0])
            pieces += cut_in_pauses(words, bounds, duration, _SHORTEST)
        for first, stop, start, end in pieces:
            causes[first:stop] = [""] * (stop - first)
            spoken = " ".join(word.text for word in words[first:stop])
            written = "".join(word.written for word in text[written_at[first] : written_at[stop]]).strip()
            fit = statistics.fmean(word.confidence for word in words[first:stop])
            segments.append(
                LabelledSegment(start, end, spoken, fit, _FITS_POORLY if fit < _POOR_FIT else "", written)
            )
    return sorted([*segments, *_rejected_segments(words, causes)]), heard_at


def _unheard_passages(text: Sequence[TextWord], heard_at: Mapping[int, float]) -> Iterator[UnheardPassage]:
    for is_heard, group in itertools.groupby(range(len(text)), heard_at.__contains__):
        if not is_heard:
            indices = list(group)
            written = "".join(text[index].written for index in indices).strip()
            place = f"words {indices[0] + 1:,} to {indices[-1] + 1:,}"
            yield UnheardPassage(place, written, heard_at.get(indices[0] - 1, -math.inf))


def _segment_file(
    transcriber: Transcriber, key: str, path: Path, texts: Sequence[Path], language: str
) -> tuple[Recording, list[str]]:
    if path.is_dir():
        raise AsrkitError(f"{path} holds no audio. Give a folder of recordings, or a file.")
    if not texts:
        raise AsrkitError(f"{path} has no text. Add a file of the same name, ending in .txt, .srt or .vtt.")
    if len(texts) > 1:
        raise AsrkitError(f"{path} has the texts {' and '.join(map(str, texts))}. Keep one.")
    model = transcriber.model
    text = read_loose_text(texts[0], model.tokenizer, language)
    stream = AudioStream.open(path)
    free = transcriber.prepare_pipeline()
    verify = functools.partial(_verify, free=free, model=model)
    decoded = transcriber.decode(stream, _pipeline_for_text(model, free, text, str(texts[0])), verify)
    segments, heard_at = _choose_segments(decoded.words, text, decoded.duration)
    if all(each.left_out_for for each in segments):
        _log.warning(f"{path}: nothing is kept. Check that {texts[0]} belongs to it.")
    unheard = list(_unheard_passages(text, heard_at))
    notes = [
        f'{texts[0]}: {each.place} were not heard, from "{" ".join(each.written.split())[:_QUOTED_CHARACTERS]}"'
        for each in unheard
    ]
    return Recording.of(key, path, stream, segments)._replace(unheard=unheard), notes


def segment(
    transcriber: Transcriber,
    audio: Path,
    text: Path,
    folder: Path,
    language: str,
    facts: Mapping[str, object],
) -> None:
    """Write the utterances of a file, or of a folder of them, to `folder`. A bad file does not stop the rest."""
    transcriber = transcriber.aligner
    check_language(language)
    files = find_recordings([audio])
    texts = _find_texts(audio, text, files)
    recordings = []
    notes = []
    with locked_folder(folder, "--output-dir"):
        check_output_folder(folder)
        for key, path in progress(files.items(), "segmenting", unit="files"):
            try:
                recording, missing = _segment_file(transcriber, key, path, texts[key], language)
            except AsrkitError as error:
                if len(files) == 1:
                    raise
                _log.error(str(error))
                notes.append(str(error))
                continue
            recordings.append(recording)
            notes += missing
        write_output(folder, recordings, facts, notes)
    if len(recordings) < len(files):
        raise AsrkitError(f"{len(files) - len(recordings)} of {len(files)} failed, as listed above.")
