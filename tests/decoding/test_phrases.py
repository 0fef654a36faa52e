"""The search with phrases beside the graph, against the scores of all alignments."""

import itertools
import re

import numpy as np
import pytest

from asrkit.decoding.biasing.phrases import PhraseSpotter, with_phrases
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.decoding.timed.words import Word
from asrkit.inference.transcriber import read_grammar
from asrkit.lang.grammars.grammar import read_list_source
from asrkit.lang.graphs.lm_graphs import build_token_loop
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.text.normalization import Normalizer

TOKENS = ["<blk>", "▁", "A", "B"]
TOKENIZER = Tokenizer(TOKENS, Normalizer())
BONUS = 0.7


def spelt(alignment):
    return "".join(TOKENS[token] for token, _ in itertools.groupby(alignment) if token)


def bonus_of(text):
    """Only whole phrases count, and only as whole words."""
    found = re.findall("(?:▁AB|▁B▁A)(?=▁|$)", text)
    return BONUS * sum(len(phrase) * (2 if phrase == "▁B▁A" else 1) for phrase in found)


@pytest.mark.parametrize("seed", range(25))
def test_the_best_path_has_the_bonus_of_its_whole_phrases(seed):
    log_probs = np.log(np.random.default_rng(seed).dirichlet([0.4] * 4, 6) + 1e-6).astype(np.float32)
    best = max(
        itertools.product(range(4), repeat=6),
        key=lambda alignment: log_probs[range(6), alignment].sum() + bonus_of(spelt(alignment)),
    )
    plain = Pipeline(build_token_loop(TOKENS), SearchConfig(100, 10_000), {"phrase_scale": BONUS})
    pipeline = with_phrases(plain, read_grammar(read_list_source(["ab", "b a :2"], ""), TOKENIZER), TOKENIZER)
    for with_lattice in (False, True):
        words = pipeline.decode(NetworkOutput(log_probs), with_lattice).words
        assert words == spelt(best).replace("▁", " ").split()


def test_a_phrase_is_not_spotted_across_a_long_pause():
    finder = PhraseSpotter(read_grammar(read_list_source(["a b"], ""), TOKENIZER), spots=True)
    starts = [4.0, 65.0, 70.0, 70.9, 72.0, 75.0]
    found, _ = finder.find([Word(text, start, start + 0.4, 1.0) for text, start in zip("ABABAB", starts)])
    assert [(match.text, match.start) for match in found.matches] == [("a b", 70.0)]
