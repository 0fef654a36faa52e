"""Phrases as a detour beside the decoding graph, which is not compiled again.

A phrase leaves the graph where the LM has backed off to single words, and returns there. In place of the LM's
score it gets

    phrase_scale · weight · tokens − lm_scale · log(the words of the LM, if there is a word LM),

token by token. A path that leaves a phrase unfinished has nowhere to go, so a partial match keeps no bonus.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.lang.grammars.grammar import END, START, Arc, Grammar
from asrkit.lang.graphs.decoding_graph import ANY_STATE, ContextGraph, DecodingGraph, word_starts
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.lexicon.speller import Speller

DEFAULT_PHRASE_SCALE = 0.6
_LONGEST_BACK_OFF = 16


def _own_arcs(fst: Fst, state: int) -> np.ndarray:
    return np.arange(fst.first_arc[state], fst.first_arc[state + 1])


def _hub(fst: Fst) -> int:
    """Return the state at which back-off from the start ends."""
    state = int(fst.start)
    for _ in range(_LONGEST_BACK_OFF):
        arcs = _own_arcs(fst, state)
        if not len(arcs) or fst.input[arcs[0]]:
            break
        state = int(fst.target[arcs[0]])
    return state


def _entry(graph: DecodingGraph, hub: int) -> int:
    if hub != graph.arcs.start:
        return hub
    if graph.first_piece == 1:
        return ANY_STATE
    if hub not in graph.arcs.target:
        raise AsrkitError("with phones, phrases need the word LM. Decode or export with --method 1best.")
    return hub


def _detour(
    graph: DecodingGraph, grammar: Grammar, speller: Speller, lm_scale: float, bonus: float
) -> ContextGraph:
    def cost_of(arc: Arc) -> float:
        return arc.cost - (arc.boost - 1) * bonus * min(map(len, arc.word.spellings))

    fst, words, spellings = grammar.spelt(speller, cost_of)
    source = fst.source
    is_pause = (source == fst.target) & (fst.output == 0)
    kept = ~(is_pause & np.isin(source, [START, END]))
    has_word_lm = graph.has_costs and graph.first_piece != 1
    entry_cost = lm_scale * math.log(len(graph.words)) if has_word_lm else 0.0
    cost = fst.cost - bonus * ~is_pause + entry_cost * (source == START)
    target = fst.target + len(graph.arcs.final_cost)
    output = np.where(fst.output > 0, fst.output - 1 + len(graph.words), 0)

    # After a phrase comes what may follow the hub, but for the rest of a word; or another phrase.
    base = graph.arcs
    hub = _hub(base)
    onward = _own_arcs(base, hub)
    begins_word = word_starts(graph.tokens)
    if speller.silence:
        begins_word[speller.ids[speller.silence]] = True
    onward = onward[begins_word[base.input[onward]]]
    again = kept & (source == START)

    def joined(own: np.ndarray, of_graph: np.ndarray) -> np.ndarray:
        return np.concatenate([own[kept], own[again], of_graph])

    arcs = Fst.build(
        np.append(source[kept], np.full(again.sum() + len(onward), END)),
        joined(target, base.target[onward]),
        joined(fst.input, base.input[onward]),
        joined(output, base.output[onward]),
        joined(cost, lm_scale * base.cost[onward]),
        fst.final_cost + (base.final_cost[hub] if base.final_cost[hub] < np.inf else 0),
    )
    return ContextGraph(arcs, _entry(graph, hub), words, spellings)


def with_phrases(pipeline: Pipeline, grammar: Grammar, speller: Speller) -> Pipeline:
    """Return the pipeline that favours the grammar's sentences. Its scales must not change afterwards."""
    scales = pipeline.scales
    bonus = scales.get("phrase_scale", DEFAULT_PHRASE_SCALE)
    detour = _detour(pipeline.graph, grammar, speller, scales["lm_scale"], bonus)
    return dataclasses.replace(
        pipeline,
        graph=dataclasses.replace(pipeline.graph, detour=detour),
        config=SearchConfig() if pipeline.is_greedy else pipeline.config,
        prefix_beam=0,
    )
