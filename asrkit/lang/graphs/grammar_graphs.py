"""Graphs of the user's grammar or phrase list: a decoding graph of its own, or a context graph for biasing.

A context graph is searched beside the decoding graph, so that the latter need not be compiled again. A phrase leaves
the decoding graph at the LM's unigram state and returns there. In place of its LM score, it gets

    phrase_scale · weight · tokens − lm_scale · log(size of the word LM's vocabulary, if there is a word LM).

The bonus is added token by token. A path cannot leave a phrase before its end, so a partial match keeps no bonus.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.lang.grammars.grammar import END, START, Arc, Grammar
from asrkit.lang.graphs.decoding_graph import ANY_STATE, ContextGraph, DecodingGraph, word_starts
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.prefix_trees import compile_lg
from asrkit.lang.graphs.transcript_graphs import Spellings
from asrkit.lang.lexicon.entries import Spelling
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.symbols import EPSILON

_LONGEST_BACK_OFF = 16


def build_grammar_lg(
    grammar: Grammar, tokenizer: Tokenizer, cost_of: Callable[[Arc], float] = lambda arc: arc.cost
) -> DecodingGraph:
    """Return L∘G of a grammar, with optional silence around every word. `START` and `END` keep their numbers."""
    labels: dict[tuple[str, tuple[Spelling, ...]], int] = {(EPSILON, ()): 0}
    rows = []
    for state, arcs in enumerate(grammar.arcs):
        for arc in arcs:
            label = labels.setdefault((arc.word.text, arc.word.spellings), len(labels))
            rows.append((state, arc.target, label, cost_of(arc)))
    source, target, output, cost = zip(*rows)
    final_cost = np.where(np.arange(len(grammar.arcs)) == END, 0, np.inf)
    acceptor = Fst.build(source, target, output, output, cost, final_cost)

    words, spellings = zip(*labels)
    silence = tokenizer.ids[tokenizer.silence] if tokenizer.silence else 0
    lexicon = Spellings.build([tokenizer.encode(each) for each in spellings], silence)
    return DecodingGraph(compile_lg(lexicon, acceptor), tokenizer.tokens, words, spellings=spellings)


def _arcs_of(fst: Fst, state: int) -> np.ndarray:
    return np.arange(fst.first_arc[state], fst.first_arc[state + 1])


def _unigram_state(fst: Fst) -> int:
    """Return the state that is reached by following back-off arcs from the start."""
    state = int(fst.start)
    for _ in range(_LONGEST_BACK_OFF):
        arcs = _arcs_of(fst, state)
        if not len(arcs) or fst.input[arcs[0]]:
            break
        state = int(fst.target[arcs[0]])
    return state


def _entry_state(graph: DecodingGraph, unigram_state: int) -> int:
    """Return the state of `graph` from which a phrase may begin."""
    if unigram_state != graph.arcs.start:
        return unigram_state
    if graph.first_piece == 1:
        return ANY_STATE
    if unigram_state not in graph.arcs.target:
        raise AsrkitError("with phones, phrases need the word LM. Decode or export with --method 1best.")
    return unigram_state


def build_context_graph(
    graph: DecodingGraph, grammar: Grammar, tokenizer: Tokenizer, lm_scale: float, bonus: float
) -> ContextGraph:
    """Return the context graph that biases `graph` towards the grammar's sentences, by `bonus` for each token."""

    def cost_of(arc: Arc) -> float:
        return arc.cost - (arc.boost - 1) * bonus * min(map(len, arc.word.spellings))

    phrases = build_grammar_lg(grammar, tokenizer, cost_of)
    fst = phrases.arcs
    source = fst.source
    is_silence = (source == fst.target) & (fst.output == 0)
    kept = ~(is_silence & np.isin(source, [START, END]))
    has_word_lm = graph.has_costs and graph.first_piece != 1
    entry_cost = lm_scale * math.log(len(graph.words)) if has_word_lm else 0.0
    cost = fst.cost - bonus * ~is_silence + entry_cost * (source == START)
    target = fst.target + len(graph.arcs.final_cost)
    output = np.where(fst.output > 0, fst.output - 1 + len(graph.words), 0)

    # A context graph has no epsilon arcs. So END gets copies of START's arcs, for another phrase, and of those arcs
    # of the unigram state that begin a word.
    base = graph.arcs
    unigram_state = _unigram_state(base)
    onward = _arcs_of(base, unigram_state)
    begins_word = word_starts(graph.tokens)
    if tokenizer.silence:
        begins_word[tokenizer.ids[tokenizer.silence]] = True
    onward = onward[begins_word[base.input[onward]]]
    again = kept & (source == START)

    def join_arcs(own: np.ndarray, of_graph: np.ndarray) -> np.ndarray:
        return np.concatenate([own[kept], own[again], of_graph])

    arcs = Fst.build(
        np.append(source[kept], np.full(again.sum() + len(onward), END)),
        join_arcs(target, base.target[onward]),
        join_arcs(fst.input, base.input[onward]),
        join_arcs(output, base.output[onward]),
        join_arcs(cost, lm_scale * base.cost[onward]),
        fst.final_cost + (base.final_cost[unigram_state] if base.final_cost[unigram_state] < np.inf else 0),
    )
    return ContextGraph(arcs, _entry_state(graph, unigram_state), phrases.words[1:], phrases.spellings[1:])
