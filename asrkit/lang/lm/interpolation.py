"""One back-off model for the weighted mean of two."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from asrkit.lang.lm.ngram import Level, NgramLm
from asrkit.lang.lm.pruning import renew_backoffs
from asrkit.lang.symbols import SENTENCE_END, SENTENCE_START

_WEIGHTS = np.arange(1, 20) / 20
_LEAST_PROBABILITY = 1e-30


def _advance(lm: NgramLm, history: np.ndarray, word: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability of each word, which is -1 if the model lacks it, and the history after it."""
    log_prob, node = lm.advance(history, np.maximum(word, 0))
    return np.exp(log_prob) * (word >= 0), node * (word >= 0)


def _word_probabilities(lm: NgramLm, sentences: Sequence[Sequence[str]]) -> np.ndarray:
    """Return the probability of each word and each end, place by place in the sentences."""
    longest_first = sorted(([*words, SENTENCE_END] for words in sentences), key=len, reverse=True)
    history = np.full(len(sentences), lm.ids[SENTENCE_START] + 1)
    parts = []
    for place in range(len(longest_first[0])):
        word = np.array([lm.ids.get(words[place], -1) for words in longest_first if len(words) > place])
        probability, history = _advance(lm, history[: len(word)], word)
        parts.append(probability)
    return np.concatenate(parts)


def best_weight(first: NgramLm, second: NgramLm, sentences: Iterable[Sequence[str]]) -> tuple[float, float]:
    """Return the weight of `second` with the lowest perplexity, and that. Words that both lack do not count."""
    held = list(sentences)
    of_first = _word_probabilities(first, held)
    of_second = _word_probabilities(second, held)
    is_known = of_first + of_second > 0
    entropies = [
        -np.log((1 - weight) * of_first[is_known] + weight * of_second[is_known]).mean()
        for weight in _WEIGHTS
    ]
    return float(_WEIGHTS[np.argmin(entropies)]), float(np.exp(min(entropies)))


def interpolate(first: NgramLm, second: NgramLm, weight: float) -> NgramLm:
    """Return the model of all n-grams of both. Each has its exact mean probability, and the rest back off."""
    models = (first, second)
    vocabulary = list(dict.fromkeys([*first.vocabulary, *second.vocabulary]))
    ids = {word: index for index, word in enumerate(vocabulary)}
    new_word = [np.array([ids[word] for word in lm.vocabulary]) for lm in models]
    own_word = [np.array([lm.ids.get(word, -1) for word in vocabulary]) for lm in models]

    # For the level below: where each model's n-grams stand in it, and each model's history after its n-grams.
    places = [np.zeros(1, np.int64) for _ in models]
    histories = [np.zeros(1, np.int64) for _ in models]
    levels = []
    for length in range(1, max(first.order, second.order) + 1):
        own_keys = []
        for lm, place, renamed in zip(models, places, new_word):
            if not lm.count(length):
                own_keys.append(np.zeros(0, np.int64))
                continue
            history, word = lm.split_keys(slice(*lm.first_node[length : length + 2]))
            own_keys.append(place[history - lm.first_node[length - 1]] * len(vocabulary) + renamed[word])
        key = np.union1d(*own_keys)
        places = [np.searchsorted(key, own) for own in own_keys]
        history, word = np.divmod(key, len(vocabulary))
        steps = [
            _advance(lm, before[history], own[word]) for lm, before, own in zip(models, histories, own_word)
        ]
        histories = [after for _, after in steps]
        mean = (1 - weight) * steps[0][0] + weight * steps[1][0]
        levels.append(Level(key, np.log(np.maximum(mean, _LEAST_PROBABILITY)), np.zeros(len(key))))
    lm = NgramLm.from_levels(vocabulary, levels)
    renew_backoffs(lm)
    return lm
