"""Graphs of one known text: an exact one for forced alignment, and a biased LM for a text that only roughly matches."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.lang import symbols
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.building import build_g
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.lm_graphs import build_lg, is_special
from asrkit.lang.lexicon.entries import Lexicon, Spelling
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.lm import kneser_ney

_GAP_COST = 20.0
"""The cost of each gap, which is speech that the text lacks. It is high, so that a misrecognised word is not a gap."""

NO_WORD = -1
GAP = -2
"""An arc's owner is the index of its word. Optional silence has NO_WORD, and speech that the text lacks has GAP."""

_ORDER = 3
_BIAS = 3.0
"""The extra cost of each back-off arc in the biased LM, in natural-log units."""
_GARBAGE_COST = 5.5
"""Each token is also a garbage word with this cost, which absorbs speech that is not in the text."""
_GARBAGE_WORD = "<other {}>"


Readings = Sequence[Sequence[str]]
"""The ways to read one written word, the likeliest first. Each is a list of normalised words."""

_log = logging.getLogger(__name__)


class _AlignmentArc(NamedTuple):
    source: int
    target: int
    token: int
    owner: int
    cost: float = 0.0


def build_alignment_graph(
    words: Sequence[Sequence[Spelling]], tokenizer: Tokenizer, with_gaps: bool
) -> tuple[DecodingGraph, np.ndarray]:
    """Return the acceptor of a text, given each word's spellings, and the owner of each of its arcs, [arcs].

    Word i leads from state i to state i + 1. Two wildcard tokens follow the tokenizer's own: the first reads a word
    that has no spelling, and the second, `with_gaps`, reads speech between the words.
    """
    unspelt_token = len(tokenizer.tokens)
    gap_token = unspelt_token + 1
    boundaries = range(len(words) + 1)
    num_states = len(boundaries)
    arcs: list[_AlignmentArc] = []
    for index, spellings in enumerate(words):
        if not spellings:
            arcs.append(_AlignmentArc(index, index + 1, unspelt_token, index))
            arcs.append(_AlignmentArc(index + 1, index + 1, unspelt_token, index))
        for spelling in tokenizer.encode(spellings):
            route = [index, *range(num_states, num_states + len(spelling) - 1), index + 1]
            num_states += len(spelling) - 1
            arcs += [_AlignmentArc(*step, index) for step in zip(route, route[1:], spelling)]
    if tokenizer.silence:
        arcs += [
            _AlignmentArc(state, state, tokenizer.ids[tokenizer.silence], NO_WORD) for state in boundaries
        ]
    if with_gaps:
        for state in boundaries:
            within = num_states + state
            arcs.append(_AlignmentArc(state, within, gap_token, GAP, _GAP_COST))
            arcs.append(_AlignmentArc(within, within, gap_token, GAP))
            arcs.append(_AlignmentArc(within, state, 0, GAP))
        num_states += len(boundaries)

    source, target, token, owner, cost = zip(*arcs)
    final_cost = np.where(np.arange(num_states) == len(words), 0, np.inf)
    # Fst.build sorts the arcs, so the owners are passed through it as output labels.
    fst = Fst.build(source, target, token, owner, cost, final_cost)
    acceptor = fst._replace(output=np.zeros_like(fst.output))
    tokens = [*tokenizer.tokens, symbols.SPOKEN_NOISE, symbols.SPOKEN_NOISE]
    return DecodingGraph(acceptor, tokens, [symbols.EPSILON]), fst.output


def _sentences(text: Sequence[Readings]) -> Iterator[list[str]]:
    """Yield the text in its likeliest readings, and each other reading between its neighbours."""

    def likeliest(words: Sequence[Readings]) -> list[str]:
        return [spoken for word in words for spoken in word[0]]

    yield likeliest(text)
    for index, word in enumerate(text):
        for reading in word[1:]:
            before = text[max(0, index - _ORDER + 1) : index]
            yield [*likeliest(before), *reading, *likeliest(text[index + 1 : index + _ORDER])]


def build_biased_lg(text: Sequence[Readings], tokenizer: Tokenizer, place: str) -> DecodingGraph:
    """Return L∘G of an n-gram that is estimated on `text`. It expects the text, but accepts any other speech too."""
    words = dict.fromkeys(spoken for word in text for reading in word for spoken in reading)
    lexicon = {word: spellings for word in words if (spellings := tokenizer.tokenize_leniently(word))}
    if not lexicon:
        raise AsrkitError(f"{place}: the model can spell no word of the text. Check its language.")
    unspelt = [word for word in words if word not in lexicon]
    if unspelt:
        _log.warning(
            f"{place}: the model cannot spell {some(unspelt)}, so the speech around them is left out"
        )
    sounds = [token for token in tokenizer.ids if token != tokenizer.silence and not is_special(token)]
    garbage: Lexicon = {_GARBAGE_WORD.format(index): [(token,)] for index, token in enumerate(sounds)}

    ids = {word: index for index, word in enumerate([*garbage, *words])}
    lm = kneser_ney.estimate(([ids[word] for word in sentence] for sentence in _sentences(text)), ids, _ORDER)
    lm.log_prob[1 : 1 + len(garbage)] = -_GARBAGE_COST
    lm.log_prob[lm.first_node[2] :] /= 2  # weaken the smoothing: this very text is expected
    is_history = np.diff(lm.first_child(np.arange(len(lm.key) + 1))) > 0
    lm.backoff[1:] -= _BIAS * is_history[1:]
    lang = Lang.create(tokenizer.tokens[1:], lexicon | garbage, tokenizer.silence, tokenizer.normalizer)
    return build_lg(lang, build_g(lm, lang))
