"""The registry of second-pass scorers, which `--scorers` and the decoding methods name.

A scorer that needs torch is imported when it is built.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrkit.core.errors import AsrkitError, suggestion
from asrkit.decoding.ngram_rescoring import NgramScorer
from asrkit.decoding.rescoring import OracleScorer, Scorer
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.transcript_graphs import Spellings

if TYPE_CHECKING:
    from asrkit.models.language.causal_lm import CausalLm

NGRAM_SCORERS = frozenset({"lattice-ngram", "ngram"})
"""They need a larger LM than the graph's, and no torch."""


@dataclass(frozen=True)
class ScorerContext:
    """What a scorer is built from."""

    model: Any
    """The `Model`."""
    graph: DecodingGraph
    """`graph.spell(labels)` gives a path's words."""
    folder: Path
    """The lang_*/ folder, or the export with whatever the scorer saved there."""
    larger_lm: Callable[[], NgramScorer]
    """Loads the n-gram that `--lm` names, or that the export holds."""
    neural_lm: Callable[[], CausalLm]
    """Loads the model that `--neural-lm` names, or that the export holds."""

    @cached_property
    def lang(self) -> Lang:
        lang = Lang.load(self.folder)
        if lang.words != self.graph.words[: self.graph.first_piece or None]:
            raise AsrkitError(
                f"the graph in {self.folder} was built for another words.txt. Run prepare.sh again."
            )
        return lang

    @cached_property
    def spellings(self) -> Spellings:
        """The tokens of each of the graph's labels. A piece of an open vocabulary is one token."""
        lang = self.lang
        by_label = [lang.lexicon.get(word, ()) for word in lang.words]
        by_label += [[(piece,)] for piece in self.graph.words[len(lang.words) :]]
        ids = [[[lang.token_ids[token] for token in spelling] for spelling in each] for each in by_label]
        return Spellings.build(ids, lang.spellings.silence)


def _ngram_on_lists(context: ScorerContext) -> Scorer:
    scorer = context.larger_lm()
    scorer.takes_lattices = False
    return scorer


def _summed(context: ScorerContext) -> Scorer:
    from asrkit.decoding.rescoring import SummedScorer

    return SummedScorer(context.spellings)


def _attention(context: ScorerContext) -> Scorer:
    from asrkit.decoding.rescoring import AttentionScorer

    model = context.model
    decoder = model.network.attention_decoder
    if decoder is None:
        raise AsrkitError(
            f"{model.name} has no attention decoder. Train with --att-rate, or choose another method."
        )
    return AttentionScorer(decoder, context.spellings)


def _neural(context: ScorerContext) -> Scorer:
    from asrkit.decoding.rescoring import NeuralLmScorer

    return NeuralLmScorer(context.neural_lm(), context.graph)


_BUILDERS: dict[str, Callable[[ScorerContext], Scorer]] = {
    "lattice-ngram": lambda context: context.larger_lm(),
    "ngram": _ngram_on_lists,
    "attention": _attention,
    "neural": _neural,
    "summed": _summed,
    "oracle": lambda context: OracleScorer(context.graph),
}


def register_scorer(name: str, build: Callable[[ScorerContext], Scorer]) -> None:
    """Make a scorer available as `--scorers name`. `build` may be a subclass of `Scorer` that takes the context."""
    if _BUILDERS.setdefault(name, build) is not build:
        raise AsrkitError(f'there is already a scorer called "{name}". Register yours under another name.')


def build_scorers(names: Sequence[str], context: ScorerContext) -> list[Scorer]:
    for name in names:
        if name not in _BUILDERS:
            advice = suggestion(name, _BUILDERS) or " Give its Python file as --plugin."
            raise AsrkitError(f'there is no scorer "{name}", only {", ".join(_BUILDERS)}.{advice}')
    return [_BUILDERS[name](context) for name in names]
