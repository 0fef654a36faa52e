"""The decoding graph of one text: it expects the text's words in their order, but lets any other speech through."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from asrkit.core.errors import AsrkitError, some
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.building import grammar_graph
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.lm_graphs import is_special
from asrkit.lang.graphs.prefix_trees import compile_lg
from asrkit.lang.lexicon.entries import Lexicon
from asrkit.lang.lexicon.speller import Speller
from asrkit.lang.lm import kneser_ney

_ORDER = 3
_BIAS = 3.0
"""What each step of backing off costs beyond the estimate, in natural-log units."""
_OTHER_SOUND_COST = 5.5
"""Of a token that belongs to no word of the text."""
_OTHER_SOUND = "<other {}>"
_log = logging.getLogger(__name__)


Readings = Sequence[Sequence[str]]
"""The ways to read one written word, the likeliest first. Each is a list of normalised words."""


def _sentences(text: Sequence[Readings]) -> Iterator[list[str]]:
    """Yield the text in its likeliest readings, and each other reading between its neighbours."""

    def likeliest(words: Sequence[Readings]) -> list[str]:
        return [spoken for word in words for spoken in word[0]]

    yield likeliest(text)
    for index, word in enumerate(text):
        for reading in word[1:]:
            before = text[max(0, index - _ORDER + 1) : index]
            yield [*likeliest(before), *reading, *likeliest(text[index + 1 : index + _ORDER])]


def biased_graph(text: Sequence[Readings], speller: Speller, place: str) -> DecodingGraph:
    words = dict.fromkeys(spoken for word in text for reading in word for spoken in reading)
    lexicon = {word: spellings for word in words if (spellings := speller.leniently(word))}
    if not lexicon:
        raise AsrkitError(f"{place}: the model can spell no word of the text. Check its language.")
    unspelt = [word for word in words if word not in lexicon]
    if unspelt:
        _log.warning(
            f"{place}: the model cannot spell {some(unspelt)}, so the speech around them is left out"
        )
    sounds = [token for token in speller.ids if token != speller.silence and not is_special(token)]
    others: Lexicon = {_OTHER_SOUND.format(index): [(token,)] for index, token in enumerate(sounds)}

    ids = {word: index for index, word in enumerate([*others, *words])}
    lm = kneser_ney.estimate(([ids[word] for word in sentence] for sentence in _sentences(text)), ids, _ORDER)
    lm.log_prob[1 : 1 + len(others)] = -_OTHER_SOUND_COST
    lm.log_prob[lm.first_node[2] :] /= 2  # smoothing is for other texts, and this one is expected as it is
    is_history = np.diff(lm.first_child(np.arange(len(lm.key) + 1))) > 0
    lm.backoff[1:] -= _BIAS * is_history[1:]
    lang = Lang.create(speller.tokens[1:], lexicon | others, speller.silence, speller.normalizer)
    return DecodingGraph(compile_lg(lang.spellings, grammar_graph(lm, lang)), lang.tokens, lang.words)
