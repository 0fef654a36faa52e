"""decode.py --model: an open model, or any export, on the prepared sets. It writes its words as it likes, so they are
scored as `asrkit score --normalize` scores them.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.progress import progress
from asrkit.data.audio.stream import AudioStream
from asrkit.data.utterances import Utterance
from asrkit.inference.transcriber import BiasingRequest, Transcriber
from asrkit.lang.text.numbers import check_language
from asrkit.scoring.lenient import lenient_normalizer
from asrkit.scoring.matching import match
from asrkit.scoring.report import Report
from asrkit.scoring.transcript_files import TranscriptFile, TranscriptLine

_UTTERANCES_AT_ONCE = 256
"""These many share their batches."""


def transcribe_utterances(
    transcriber: Transcriber, utterances: Sequence[Utterance], phrases: Path | None = None
) -> list[str]:
    submit = transcriber.start_batch(BiasingRequest.of(phrases, None, False, None))
    texts: list[str] = []
    pending = []
    for count, utterance in enumerate(progress(utterances, "transcribing", unit="utterances"), 1):
        samples, rate = utterance.load_audio()
        pending.append(submit(AudioStream.of_samples(samples, rate, utterance.id)))
        if len(pending) == _UTTERANCES_AT_ONCE or count == len(utterances):
            texts += [result().text for result in pending]
            pending = []
    return texts


def score_normalized(
    name: str, utterances: Sequence[Utterance], texts: Sequence[str], language: str | None
) -> Report:
    """Return the errors of `texts`, whatever their case, their punctuation and how their numbers are written."""

    def as_file(lines: Sequence[str]) -> TranscriptFile:
        segments = [TranscriptLine(each.id, [*line.split()]) for each, line in zip(utterances, lines)]
        return TranscriptFile(Path(name), "text", segments)

    ref, hyp = as_file([each.text for each in utterances]), as_file(texts)
    try:
        check_language(language or "en")
    except AsrkitError:  # a model may know a language in which numbers cannot be read out
        language = None
    matched = match(ref, hyp, lenient_normalizer([ref, hyp], None, language))
    return Report(name, matched.refs, matched.hyps, {each.id: each.speaker for each in utterances})
