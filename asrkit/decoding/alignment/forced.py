"""Forced alignment: finding the frames of each word of a known text in a network's output."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asrkit.decoding.search.graph_search import (
    Hypothesis,
    Scales,
    SearchConfig,
    apply_blank_penalty,
    best_path,
)
from asrkit.decoding.timed.words import Token, Word
from asrkit.lang import symbols
from asrkit.lang.graphs.decoding_graph import DecodedWord, DecodingGraph
from asrkit.lang.graphs.text_graphs import GAP, NO_WORD, build_alignment_graph
from asrkit.lang.lexicon.entries import Spelling
from asrkit.lang.lexicon.tokenizer import Tokenizer

_MOST_RECORDS = 50_000_000
"""The limit on frames × hypotheses, at 8 bytes each. Up to about five minutes of speech, the search is exact."""
WORD_TAIL_SECONDS = 0.08
"""CTC emits a token as a spike of a frame or two. A word ends this long after its last spike, or at the next word."""

# A wildcard token scores as the frame's best token, minus one of these costs in natural-log units.
_UNSPELT_FRAME_COST = 1.0
_GAP_FRAME_COST = 1.0


class TokenizedWord(NamedTuple):
    """A word with its possible token sequences."""

    text: str
    spellings: Sequence[Spelling]
    """If there are none, the word is aligned as a wildcard, which matches any speech."""


class Alignment(NamedTuple):
    words: list[Word]
    gaps: list[tuple[float, float]]
    """The start and end of each segment of speech that the text lacks, in seconds."""


class _TimedToken(NamedTuple):
    name: str
    first_frame: int
    end_frame: int


def spell_groups(groups: Sequence[DecodedWord], tokenizer: Tokenizer) -> list[TokenizedWord]:
    """Return the words of a decoded path with their spellings: the graph's, or else the tokenizer's."""
    return [TokenizedWord(group.text, group.spellings or tokenizer(group.text)) for group in groups]


def align_decoded(
    x: np.ndarray,
    groups: Sequence[DecodedWord],
    tokenizer: Tokenizer,
    frame_seconds: float,
    blank_penalty: float,
) -> list[Word]:
    """Return the words of a decoded path with their times in `x`, [frames, tokens].

    A partial path may end inside a word. The last words are dropped until there are enough frames for the rest.
    """
    words = spell_groups(groups, tokenizer)
    while (aligned := align_words(x, words, tokenizer, frame_seconds, blank_penalty)) is None:
        words.pop()
    return aligned


def align_words(
    x: np.ndarray,
    words: Sequence[TokenizedWord],
    tokenizer: Tokenizer,
    frame_seconds: float,
    blank_penalty: float = 0.0,
) -> list[Word] | None:
    """Return the words with their times in the log probabilities `x`, [frames, tokens]; None if frames are too few.

    A word's confidence is its path's probability over that of the greedy path on the same frames, per token.
    """
    if not words:
        return []
    alignment = _align(
        apply_blank_penalty(x, blank_penalty), words, tokenizer, frame_seconds, with_gaps=False
    )
    return alignment.words if alignment else None


def align_with_gaps(
    x: np.ndarray, words: Sequence[TokenizedWord], tokenizer: Tokenizer, frame_seconds: float
) -> Alignment | None:
    """Like `align_words`, but speech that the text lacks may lie before, between and after the words."""
    return _align(apply_blank_penalty(x, 0.0), words, tokenizer, frame_seconds, with_gaps=True)


def acoustic_score(x: np.ndarray, words: Sequence[TokenizedWord], tokenizer: Tokenizer) -> float:
    """Return the log probability of the words' best path in `x`, [frames, tokens]; -inf if they have none."""
    if not words:
        return float(x[:, nonspeech_tokens(tokenizer)].max(1).sum())
    graph, _ = build_alignment_graph([word.spellings for word in words], tokenizer, with_gaps=False)
    path = _best_path(graph, _add_wildcards(apply_blank_penalty(x, 0.0), tokenizer))
    return path.acoustic_score if path.complete else -math.inf


def nonspeech_tokens(tokenizer: Tokenizer) -> list[int]:
    """Return the ids of the tokens that are not speech: blank, and silence and ▁ if the model has them."""
    return [
        0,
        *(tokenizer.ids[name] for name in (tokenizer.silence, symbols.WORD_START) if name in tokenizer.ids),
    ]


def _best_path(graph: DecodingGraph, x: np.ndarray) -> Hypothesis:
    config = SearchConfig(math.inf, max(100, _MOST_RECORDS // max(1, len(x))))
    return best_path(graph, x, config, Scales())


def _align(
    x: np.ndarray, words: Sequence[TokenizedWord], tokenizer: Tokenizer, frame_seconds: float, with_gaps: bool
) -> Alignment | None:
    x = _add_wildcards(x, tokenizer)
    graph, owners = build_alignment_graph([word.spellings for word in words], tokenizer, with_gaps)
    path = _best_path(graph, x)
    if not path.complete:
        return None

    tokens: list[list[_TimedToken]] = [[] for _ in words]
    gaps: list[tuple[float, float]] = []
    previous_owner = NO_WORD
    for token, first, end, arc in zip(path.tokens, path.token_frames, path.token_ends, path.token_arcs):
        owner = owners[arc]
        if owner == GAP:
            start = gaps.pop()[0] if previous_owner == GAP else first * frame_seconds
            gaps.append((start, end * frame_seconds))
        # A ▁ by itself is emitted in the pause before its word, so it does not count towards the word's time.
        elif owner != NO_WORD and graph.tokens[token] != symbols.WORD_START:
            tokens[owner].append(_TimedToken(graph.tokens[token], first, end))
        if owner != NO_WORD:
            previous_owner = owner

    if symbols.WORD_START in tokenizer.ids:
        is_word_start = x.argmax(1) == tokenizer.ids[symbols.WORD_START]
        tokens = [
            word_tokens if word.spellings else _skip_word_start(word_tokens, is_word_start)
            for word, word_tokens in zip(words, tokens)
        ]
    losses = _cumulative_losses(x, path)
    next_frames = [*(word_tokens[0].first_frame for word_tokens in tokens[1:]), len(x)]
    timed = [
        _timed_word(word, word_tokens, next_frame, losses, frame_seconds)
        for word, word_tokens, next_frame in zip(words, tokens, next_frames)
    ]
    return Alignment(timed, gaps)


def _skip_word_start(tokens: list[_TimedToken], is_word_start: np.ndarray) -> list[_TimedToken]:
    """Return a wildcard's tokens without the first frames, on which the model's best token is ▁."""
    for index, token in enumerate(tokens):
        for frame in range(token.first_frame, token.end_frame):
            if not is_word_start[frame]:
                return [token._replace(first_frame=frame), *tokens[index + 1 :]]
    return tokens


def _add_wildcards(x: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Return `x` with two more columns: for a word that has no spelling, and for speech that the text lacks."""
    is_speech = np.arange(len(tokenizer.tokens)) > 0
    if tokenizer.silence:
        is_speech[tokenizer.ids[tokenizer.silence]] = False
    best = x.max(1, where=is_speech, initial=-np.inf)
    return np.column_stack([x, best - _UNSPELT_FRAME_COST, x[:, 1:].max(1) - _GAP_FRAME_COST])


def _cumulative_losses(x: np.ndarray, path: Hypothesis) -> np.ndarray:
    """Return the greedy path's score minus `path`'s, summed over the frames before each frame, [frames + 1]."""
    read = np.zeros(len(x), np.int64)
    for token, first, end in zip(path.tokens, path.token_frames, path.token_ends):
        read[first:end] = token
    return np.append(0, np.cumsum(x.max(1) - x[np.arange(len(x)), read], dtype=np.float64))


def _timed_word(
    word: TokenizedWord,
    tokens: Sequence[_TimedToken],
    next_frame: int,
    losses: np.ndarray,
    frame_seconds: float,
) -> Word:
    """Return a word with times. `next_frame` is where the word after it begins."""
    first_frame = tokens[0].first_frame
    end_frame = tokens[-1].end_frame
    start = first_frame * frame_seconds
    end = min(end_frame * frame_seconds + WORD_TAIL_SECONDS, next_frame * frame_seconds)
    if not word.spellings:
        return Word(word.text, start, end, 0.0, (Token(symbols.SPOKEN_NOISE, start, end),))
    confidence = math.exp((losses[first_frame] - losses[end_frame]) / len(tokens))
    times = [*(token.first_frame * frame_seconds for token in tokens), end]
    names = [token.name for token in tokens]
    return Word(word.text, start, end, confidence, tuple(map(Token, names, times, times[1:])))
