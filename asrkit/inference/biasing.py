"""What `phrases`, `grammar`, `spot` and `min_confidence` make of a model's pipeline."""

from __future__ import annotations

from typing import NamedTuple

from asrkit.core.errors import AsrkitError
from asrkit.decoding.biasing.boosting import with_phrases
from asrkit.decoding.biasing.grammar_decoder import DEFAULT_MIN_CONFIDENCE, GrammarDecoder, LiveGrammarDecoder
from asrkit.decoding.biasing.spotting import LivePhraseSpotter, PhraseSpotter
from asrkit.decoding.live import Live, LiveDecoder
from asrkit.decoding.pipeline import Pipeline
from asrkit.lang.grammars.grammar import Grammar
from asrkit.lang.grammars.jsgf import jsgf_grammar
from asrkit.lang.grammars.jsgf_syntax import is_jsgf
from asrkit.lang.grammars.listing import Listed, ListSource, read_listing
from asrkit.lang.grammars.phrase_lists import phrase_grammar, read_phrases
from asrkit.lang.lexicon.speller import Speller


class BiasingRequest(NamedTuple):
    """The arguments, checked and with their files read. Equal requests are compiled once."""

    phrases: ListSource | None
    grammar: ListSource | None
    spot: bool
    min_confidence: float | None

    @classmethod
    def of(
        cls, phrases: Listed | None, grammar: Listed | None, spot: bool, min_confidence: float | None
    ) -> BiasingRequest:
        if phrases is not None and grammar is not None:
            raise AsrkitError(
                "phrases add to what can be said, and a grammar is all of it. Give one of the two."
            )
        if spot and phrases is None and grammar is None:
            raise AsrkitError("spot needs something to find. Give phrases or a grammar.")
        if min_confidence is not None and not (spot or grammar is not None):
            raise AsrkitError("min_confidence applies to a grammar, or to spotting. Leave it out.")
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise AsrkitError(f"min_confidence must be from 0 to 1, not {min_confidence}.")
        return cls(
            None if phrases is None else read_listing(phrases, "phrases"),
            None if grammar is None else read_listing(grammar, "grammar"),
            spot,
            min_confidence,
        )

    @property
    def boosts(self) -> bool:
        return self.phrases is not None or self.spot


class Biasing(NamedTuple):
    pipeline: Pipeline
    finder: PhraseSpotter | None = None
    judge: GrammarDecoder | None = None

    @property
    def finds_matches(self) -> bool:
        return bool(self.judge or (self.finder and self.finder.spots))

    def live(self, speller: Speller, frame_seconds: float) -> Live:
        decoder = LiveDecoder(self.pipeline, speller, frame_seconds)
        if self.judge:
            return LiveGrammarDecoder(decoder, self.judge, frame_seconds)
        return LivePhraseSpotter(decoder, self.finder) if self.finder else decoder


def read_grammar(listing: ListSource, speller: Speller, as_odds: bool = False) -> Grammar | None:
    """Return the acceptor of JSGF or of a list of phrases; None for a list that is empty."""
    if is_jsgf(listing):
        return jsgf_grammar(listing, speller)
    phrases = read_phrases(listing, speller, as_odds)
    return phrase_grammar(phrases, as_odds) if phrases else None


def own_words(request: BiasingRequest, pipeline: Pipeline, speller: Speller, frame_seconds: float) -> Biasing:
    listing = request.phrases or request.grammar
    if listing is None:
        return Biasing(pipeline)
    is_binding = not request.boosts
    grammar = read_grammar(listing, speller, as_odds=is_binding)
    if grammar is None and (is_binding or request.spot):
        raise AsrkitError(f"{listing.name} has no phrase, so nothing could be found. Write one a line.")
    if grammar is None:
        return Biasing(pipeline)
    if is_binding:
        threshold = DEFAULT_MIN_CONFIDENCE if request.min_confidence is None else request.min_confidence
        return Biasing(pipeline, judge=GrammarDecoder(grammar, pipeline, speller, frame_seconds, threshold))
    finder = PhraseSpotter(grammar, request.spot, request.min_confidence or 0.0)
    return Biasing(with_phrases(pipeline, grammar, speller), finder)
