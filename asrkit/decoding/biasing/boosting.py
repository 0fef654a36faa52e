"""Phrases as a detour beside the decoding graph, which is not compiled again.

A phrase leaves the graph where the LM has backed off to single words, and returns there. In place of the LM's
score it gets

    phrase_scale · weight · tokens − lm_scale · log(the words of the LM, if there is a word LM),

token by token. A path that leaves a phrase unfinished has nowhere to go, so a partial match keeps no bonus.
"""

from __future__ import annotations

import dataclasses

from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.lang.grammars.grammar import Grammar
from asrkit.lang.graphs.grammar_graphs import build_context_graph
from asrkit.lang.lexicon.speller import Speller

DEFAULT_PHRASE_SCALE = 0.6


def with_phrases(pipeline: Pipeline, grammar: Grammar, speller: Speller) -> Pipeline:
    """Return the pipeline that favours the grammar's sentences. Its scales must not change afterwards."""
    scales = pipeline.scales
    bonus = scales.get("phrase_scale", DEFAULT_PHRASE_SCALE)
    detour = build_context_graph(pipeline.graph, grammar, speller, scales["lm_scale"], bonus)
    return dataclasses.replace(
        pipeline,
        graph=dataclasses.replace(pipeline.graph, detour=detour),
        config=SearchConfig() if pipeline.is_greedy else pipeline.config,
        prefix_beam=0,
    )
