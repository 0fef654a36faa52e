"""Tuning the bonus of the user's phrases, with the tuning set's rare words in their place."""

from __future__ import annotations

import dataclasses
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from asrkit.decoding.biasing.boosting import DEFAULT_PHRASE_SCALE, with_phrases
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.tuning import narrow_search, tune_scales
from asrkit.lang.grammars.grammar import GrammarWord
from asrkit.lang.grammars.phrase_lists import Phrase, phrase_grammar
from asrkit.lang.lexicon.speller import Speller
from asrkit.scoring.error_rates import count_pairs

_FEWEST_WORDS = 30
_MOST_WORDS = 150
_NUM_UNSAID = 850
"""Most of a user's list is not said in any one recording."""


def tune_phrase_scale(
    pipeline: Pipeline, outputs: Sequence[NetworkOutput], speller: Speller, training_words: Iterable[str]
) -> float:
    """Return the bonus with the fewest errors, for a list of words that training lacks, or has once and not here."""
    refs = [output.ref or [] for output in outputs]
    counts = Counter(training_words)
    said = {word for ref in refs for word in ref}
    rare = sorted(word for word in said if word not in counts and speller.leniently(word))
    if len(rare) < _FEWEST_WORDS:
        return DEFAULT_PHRASE_SCALE
    unsaid = sorted(word for word, count in counts.items() if count == 1 and word not in said)
    generator = random.Random(0)
    listed = generator.sample(rare, min(len(rare), _MOST_WORDS))
    listed += generator.sample(unsaid, min(len(unsaid), _NUM_UNSAID))
    words = [GrammarWord(word, tuple(speller.leniently(word)), word) for word in listed]
    grammar = phrase_grammar([Phrase([word], 1.0) for word in words if word.spellings])
    config = pipeline.config if pipeline.is_greedy else narrow_search(pipeline.config)
    first_pass = dataclasses.replace(pipeline, config=config, scorers=())

    def errors_with(scales: Mapping[str, float]) -> int:
        results = with_phrases(first_pass.with_scales(scales), grammar, speller).decode_all(outputs)
        return count_pairs(refs, [result.words for result in results]).errors

    best, _ = tune_scales(errors_with, {"phrase_scale": DEFAULT_PHRASE_SCALE}, ["phrase_scale"])
    return best["phrase_scale"]
