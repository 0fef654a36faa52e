"""A beam search over token prefixes, for models that write word pieces with capitals and punctuation.

A hypothesis is a prefix at a frame. Its acoustic score sums its alignments, and `LetterScorer` adds the score of an
LM, of phrases or of a grammar. The result is always the model's own pieces. A head supplies only the moves from one
frame to later ones: CTC's are here, and a token-and-duration transducer's are in tdt_search.py.

Of the hypotheses with the same last four tokens and the same states of the graph, only the best is extended. The others
become its alternatives in the lattice.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from asrkit.decoding.lattices import Lattice
from asrkit.decoding.result import DecodeResult, Emissions, NetworkOutput
from asrkit.decoding.search.graph_search import Scales, SearchConfig
from asrkit.decoding.search.head_search import HeadSearch, graph_scales
from asrkit.decoding.search.letter_scorer import LetterScorer, Prefix
from asrkit.decoding.search.tdt import Emission
from asrkit.lang.graphs.decoding_graph import DecodingGraph

_MOST_TOKENS = 64
"""A hypothesis is extended by at most this many of the likeliest tokens."""


class Source(NamedTuple):
    """A way to reach a hypothesis: its last token, and its score and LM score less those of the hypothesis."""

    link: Link | None
    score: float = 0.0
    lm: float = 0.0


@dataclass(frozen=True, eq=False, slots=True)
class Link:
    """An emitted token, which is a node of the lattice, with the scores of the best path up to it."""

    emission: Emission
    score: float
    lm: float
    sources: tuple[Source, ...]
    """The best comes first."""


@dataclass(slots=True)
class Hyp:
    prefix: Prefix
    acoustic: float
    sources: tuple[Source, ...]
    in_token: float = -math.inf
    """For CTC, the part of `acoustic` whose alignments end in the last token, and not in blank."""

    @property
    def score(self) -> float:
        return self.acoustic + self.prefix.score

    @property
    def settled(self) -> float:
        return self.acoustic + self.prefix.settled


class Decoded(NamedTuple):
    result: DecodeResult
    acoustic_score: float


def log_add(a: float, b: float) -> float:
    high, low = (a, b) if a > b else (b, a)
    return high + math.log1p(math.exp(low - high)) if low > -math.inf else high


def add_hyp(hyps: dict[Prefix, Hyp], new: Hyp) -> None:
    """Add a hypothesis to those of a frame. Two of one prefix are summed, and keep the likelier one's alignment."""
    old = hyps.setdefault(new.prefix, new)
    if old is not new:
        if new.acoustic > old.acoustic:
            old.sources = new.sources
        old.acoustic = log_add(old.acoustic, new.acoustic)
        old.in_token = log_add(old.in_token, new.in_token)


def emit(hyp: Hyp, child: Prefix, acoustic: float, emission: Emission) -> Hyp:
    """Return the hypothesis after one more token."""
    return Hyp(child, acoustic, (Source(Link(emission, acoustic + child.score, child.lm, hyp.sources)),))


class Beam:
    """What the searches of all heads share: pruning, the choice of tokens, and the result."""

    def __init__(self, graph: DecodingGraph, config: SearchConfig, scales: Scales) -> None:
        self.width = config.beam
        self._graph = graph
        self._config = config
        self._scales = scales
        self.scorer = LetterScorer(graph, scales)
        self.labels = np.zeros(len(graph.tokens), np.int64)
        """Each token's output label."""
        self.labels[graph.arcs.input] = graph.arcs.output
        self.penalties = np.where(self.labels, 0, np.inf).astype(np.float32)
        """To subtract from the tokens' log probabilities. The graph has no arc for a token such as <pad>."""
        self.penalties[0] = scales.blank_penalty

    def start(self) -> Hyp:
        return Hyp(self.scorer.start(), 0.0, (Source(None),))

    def prune(self, hyps: Iterable[Hyp], floor: float = -math.inf) -> list[Hyp]:
        """Return the hypotheses to extend, of those that score more than `floor`.

        An unfinished phrase has part of its bonus, and may lose it. So the beam is measured from the best settled
        score, and that hypothesis is always kept. Variants of the same letters may fill only half of the places.
        """
        ranked = sorted((hyp for hyp in hyps if hyp.score > floor), key=lambda hyp: -hyp.score)
        if not ranked:
            return []
        safest = max(ranked, key=lambda hyp: hyp.settled)
        floor = safest.settled - self.width
        most = self._config.max_contexts
        kept: dict[tuple[object, ...], Hyp] = {}
        variants: Counter[str] = Counter()
        for hyp in ranked:
            prefix = hyp.prefix
            is_full = len(kept) >= most or 2 * variants[prefix.letters] >= most
            if hyp is not safest and (is_full or hyp.score < floor):
                continue
            better = kept.setdefault((prefix.tokens, self.scorer.read(prefix)), hyp)
            if better is hyp:
                variants[prefix.letters] += 1
            else:
                better.sources += self._as_alternatives(
                    hyp, hyp.score - better.score, prefix.lm - better.prefix.lm
                )
        return list(kept.values())

    def _as_alternatives(self, hyp: Hyp, score: float, lm: float) -> tuple[Source, ...]:
        moved = (Source(each.link, each.score + score, each.lm + lm) for each in hyp.sources)
        return tuple(each for each in moved if each.score >= -self._config.lattice_beam)

    def extend(self, hyp: Hyp, scores: np.ndarray, floor: float) -> list[tuple[int, float, Prefix]]:
        """Return the best tokens to follow a pruned hypothesis, with their `scores` and their prefixes.

        `scores`, [tokens], are acoustic. Those that would bring the hypothesis below `floor` are not tried.
        """
        tokens = 1 + np.flatnonzero(scores[1:] > floor - hyp.score)
        if len(tokens) > _MOST_TOKENS:
            tokens = tokens[np.argpartition(-scores[tokens], _MOST_TOKENS)[:_MOST_TOKENS]]
        children = self.scorer.extend(hyp.prefix, tokens.tolist())
        hyp.prefix.parent = None
        allowed = [each for each in zip(tokens.tolist(), scores[tokens].tolist(), children) if each[2]]
        allowed.sort(key=lambda each: -each[1] - each[2].score)  # type: ignore[union-attr]
        return allowed[: self._config.max_contexts]  # type: ignore[return-value]

    def finish(self, hyps: Iterable[Hyp], with_lattice: bool) -> Decoded:
        """Return the best hypothesis that can end in the graph, or else the best of all."""
        hyps = list(hyps)
        complete = [(hyp, *end) for hyp in hyps if (end := self.scorer.finish(hyp.prefix))]
        ends = complete or [(hyp, hyp.prefix.score, hyp.prefix.lm) for hyp in hyps]
        ends = sorted(((hyp, hyp.acoustic + score, lm) for hyp, score, lm in ends), key=lambda end: -end[1])
        best, best_score, best_lm = ends[0]
        sources = best.sources
        for hyp, score, lm in ends[1:]:
            sources += self._as_alternatives(hyp, score - best_score, lm - best_lm)
        last = Link(Emission(0, 0, 0, 0.0), best_score, best_lm, sources)
        path = []
        link = last
        while before := link.sources[0].link:
            path.append(before.emission)
            link = before
        lattice = self._build_lattice(last, bool(complete)) if with_lattice else None
        return Decoded(self.result(path[::-1], bool(complete), lattice), best.acoustic)

    def result(self, path: Sequence[Emission], complete: bool, lattice: Lattice | None) -> DecodeResult:
        tokens, frames, durations = (np.array([each[i] for each in path], np.int64) for i in range(3))
        labels = self.labels[tokens]
        words = self._graph.group(labels)
        word_of = np.searchsorted([word.labels.start for word in words[1:]], np.arange(len(path)), "right")
        emissions = Emissions(tokens, frames, durations, np.array([each.log_prob for each in path]), word_of)
        return DecodeResult([word.text for word in words], labels, frames, complete, lattice, emissions)

    def linear_lattice(self, path: Sequence[Emission]) -> Lattice:
        """Return the lattice of one path, whose score is its tokens' log probability."""
        link = None
        score = 0.0
        for emission in [*path, Emission(0, 0, 0, 0.0)]:
            score += emission.log_prob
            link = Link(emission, score, 0.0, (Source(link),))
        assert link is not None
        return self._build_lattice(link, complete=True)

    def _build_lattice(self, last: Link, complete: bool) -> Lattice:
        links = list(_sort_topologically(last))
        nodes = {link: node for node, link in enumerate([None, *links])}
        arcs = []
        for link in links:
            for before, score, lm in link.sources:
                score += link.score - (before.score if before else 0)
                lm += link.lm - (before.lm if before else 0)
                arcs.append((nodes[before], nodes[link], self.labels[link.emission.token], score, lm))
        source, target, label, scores, lms = map(np.array, zip(*sorted(arcs)))
        starts_word = self._graph.starts_word(label)
        acoustic = scores - self._scales.lm_scale * lms + self._scales.word_penalty * starts_word
        frames = np.array([0, *(link.emission.frame for link in links)])
        frames[-1] = frames.max()
        return Lattice(source, target, label, starts_word, acoustic, lms, frames, complete)


def _sort_topologically(last: Link) -> Iterator[Link]:
    """Yield the links that lead to `last`, each after its sources."""
    done: set[Link | None] = {None}
    stack = [last]
    while stack:
        if waiting := [each.link for each in stack[-1].sources if each.link and each.link not in done]:
            stack += waiting
        elif (link := stack.pop()) not in done:
            done.add(link)
            yield link


class _DeferredSearch:
    """A `Search` that keeps the frames, and searches all of them when it is asked for a result."""

    def __init__(self, search: Callable[[np.ndarray], DecodeResult]) -> None:
        self._search = search
        self._frames: list[np.ndarray] = []

    def advance(self, frames: np.ndarray) -> None:
        self._frames.append(frames)

    def finish(self) -> DecodeResult:
        return self._search(np.concatenate(self._frames or [np.empty((0, 0))]))

    partial = finish


class PieceSearch(HeadSearch):
    """The search of a CTC model of such pieces, and the base class of a transducer's.

    Its graph is a loop of the model's pieces, with an LM, phrases or a grammar as `DecodingGraph.letters`.
    """

    default_config = SearchConfig(beam=10.0, max_contexts=8)
    external_lm_scales: Mapping[str, float] = {"lm_scale": 0.35, "word_penalty": -1.0, "blank_penalty": 0.0}
    """Chosen with nvidia/parakeet-tdt-0.6b-v3 on held-out training speakers of speechocean."""

    def default_scales(self, has_lm: bool) -> dict[str, float]:
        return super().default_scales(has_lm) | dict(self.external_lm_scales if has_lm else {})

    def search_all(
        self,
        outputs: Sequence[NetworkOutput],
        graph: DecodingGraph,
        config: SearchConfig,
        scales: Mapping[str, float],
        with_lattice: bool,
    ) -> list[DecodeResult]:
        if graph.letters is None and not self.needs_encoder:
            return super().search_all(outputs, graph, config, scales, with_lattice)
        # The beam search is in Python, so threads would only wait for each other.
        return [
            self.search(self.frames(each), graph, config, scales, with_lattice).result for each in outputs
        ]

    def start(
        self, graph: DecodingGraph, config: SearchConfig, scales: Mapping[str, float], with_lattice: bool
    ) -> Any:
        if graph.letters is None and not self.needs_encoder:
            return super().start(graph, config, scales, with_lattice)
        return _DeferredSearch(lambda frames: self.search(frames, graph, config, scales, with_lattice).result)

    def search(
        self,
        frames: np.ndarray,
        graph: DecodingGraph,
        config: SearchConfig,
        scales: Mapping[str, float],
        with_lattice: bool = False,
    ) -> Decoded:
        """Run the beam search on one utterance's `frames`."""
        beam = Beam(graph, config, graph_scales(scales))
        return beam.finish(self._run(beam, frames), with_lattice)

    def _run(self, beam: Beam, frames: np.ndarray) -> Iterable[Hyp]:
        """Return the hypotheses after the last frame."""
        hyps = [beam.start()]
        for t, log_probs in enumerate(frames):
            scores = log_probs - beam.penalties
            active = beam.prune(hyps)
            floor = max(hyp.settled for hyp in active) + float(scores.max()) - beam.width
            after: dict[Prefix, Hyp] = {}
            for hyp in active:
                last = hyp.prefix.tokens[-1] if hyp.prefix.tokens else 0
                in_token = hyp.in_token + float(scores[last])
                staying = log_add(hyp.acoustic + float(scores[0]), in_token)
                add_hyp(after, Hyp(hyp.prefix, staying, hyp.sources, in_token))
                in_blank = -math.expm1(hyp.in_token - hyp.acoustic)
                for token, score, child in beam.extend(hyp, scores, floor):
                    if token == last:  # a token can be repeated only after blank
                        score += math.log(in_blank) if in_blank > 0 else -math.inf
                    new = emit(
                        hyp, child, hyp.acoustic + score, Emission(token, t, 1, float(log_probs[token]))
                    )
                    new.in_token = new.acoustic
                    add_hyp(after, new)
            hyps = [hyp for hyp in after.values() if hyp.acoustic > -math.inf] or active
        return hyps
