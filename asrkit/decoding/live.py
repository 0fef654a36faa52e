"""Decoding a stream, with endpointing. The search restarts after each utterance, so memory does not grow."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from asrkit.decoding.alignment.forced import align_decoded, nonspeech_tokens
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.search.graph_search import SearchState
from asrkit.decoding.timed.words import Match, Word, shift_word
from asrkit.lang.graphs.decoding_graph import DecodedWord
from asrkit.lang.lexicon.tokenizer import Tokenizer

_ENDING_PAUSES = ((0.0, 1.0), (20.0, 0.3), (40.0, 0.0))
"""Endpointing rules, in seconds: (how long the utterance has lasted, the pause that then ends it)."""
_EMPTY_SECONDS = 5.0
"""An utterance without a token ends after this long."""


class Settled(NamedTuple):
    """Words that no later audio will change."""

    words: tuple[Word, ...]
    ends_utterance: bool
    """Whether the speaker paused after these words. `words` is empty if they had all settled before the pause."""
    matches: tuple[Match, ...] = ()
    """With a grammar, or when spotting, the sentences that the words make."""


class Live(Protocol):
    unsettled: list[Word]
    """The best guess at the words after the settled ones."""

    def advance(self, output: NetworkOutput) -> Settled:
        """Read the next frames, and return the words that they settle."""

    def end_utterance(self) -> Settled:
        """Return the rest of the utterance's words."""


class LiveDecoder:
    """A `Live` that runs the pipeline's first pass only, since a second pass would change settled words."""

    def __init__(self, pipeline: Pipeline, tokenizer: Tokenizer, frame_seconds: float) -> None:
        self._pipeline = pipeline
        self._tokenizer = tokenizer
        self._frame_seconds = frame_seconds
        self._quiet_tokens = nonspeech_tokens(tokenizer)
        self._frames = 0
        self.unsettled: list[Word] = []
        self._begin_utterance()

    @property
    def is_between_utterances(self) -> bool:
        return self._first_frame == self._frames

    def _begin_utterance(self) -> None:
        self._search = self._pipeline.new_graph_search()
        self._first_frame = self._frames
        self._num_settled = 0
        self._log_probs = np.empty((0, len(self._tokenizer.tokens)), np.float32)
        """The log probabilities of the frames after the last settled word."""

    def advance(self, output: NetworkOutput) -> Settled:
        self._search.advance(self._pipeline.searched_frames(output))
        self._log_probs = np.concatenate([self._log_probs, output.log_probs])
        self._frames += len(output.log_probs)
        progress = self._search.progress()
        if self._is_at_end(progress):
            return self.end_utterance()

        # A word's end, and with BPE its spelling, is certain only once the next word has begun.
        groups = self._pipeline.graph.group(progress.best.labels)[self._num_settled :]
        count = sum(group.labels.start < progress.num_settled for group in groups[1:])
        words = self._time_words(groups, progress.best)
        self.unsettled = words[count:]
        if count:
            self._num_settled += count
            frames_after = self._frames - int(words[count - 1].end / self._frame_seconds + 1e-6)
            self._log_probs = self._log_probs[max(0, len(self._log_probs) - frames_after) :]
        return Settled(tuple(words[:count]), ends_utterance=False)

    def end_utterance(self) -> Settled:
        result = self._search.finish()
        groups = self._pipeline.graph.group(result.labels)
        words = self._time_words(groups[self._num_settled :], result)
        self.unsettled = []
        self._begin_utterance()
        return Settled(tuple(words), ends_utterance=bool(groups))

    def _is_at_end(self, progress: SearchState) -> bool:
        lasted = (self._frames - self._first_frame) * self._frame_seconds
        spoken = progress.token_frames[~np.isin(progress.tokens, self._quiet_tokens)]
        if not len(spoken):
            return lasted >= _EMPTY_SECONDS
        pause = lasted - (spoken[-1] + 1) * self._frame_seconds
        return any(lasted >= after and pause >= enough - 1e-6 for after, enough in _ENDING_PAUSES)

    def _time_words(self, groups: list[DecodedWord], result: DecodeResult) -> list[Word]:
        """Return the words with their times. Words with too few frames so far get the frame of their label."""
        seconds = self._frame_seconds
        blank_penalty = self._pipeline.scales["blank_penalty"]
        aligned = align_decoded(self._log_probs, groups, self._tokenizer, seconds, blank_penalty)
        now = round(self._frames * seconds, 3)
        offset = now - len(self._log_probs) * seconds
        words = [shift_word(word, offset, now) for word in aligned]
        for group in groups[len(words) :]:
            label_time = (self._first_frame + result.label_frames[group.labels.start]) * seconds
            start = max(float(label_time), words[-1].end if words else offset)
            words.append(shift_word(Word(group.text, start, start + seconds, 0.0), 0, now))
        return words
