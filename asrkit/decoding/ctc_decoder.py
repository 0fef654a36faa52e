"""Decoding the outputs of CTC models that asrkit did not train."""

from __future__ import annotations

import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import Scales, SearchConfig, apply_blank_penalty
from asrkit.decoding.search.head_search import EXTERNAL_CTC_SCALES
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.letters import NORMALIZER, PieceTokenizer
from asrkit.lang.graphs.lm_graphs import build_token_loop, is_special, load_or_build_lm_graph
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.symbols import BLANK, WORD_START
from asrkit.lang.text.normalization import Normalizer

_log = logging.getLogger(__name__)


class TokenTable:
    """Converts an external model's tokens to asrkit's order: blank first, and ▁ in place of the word separator."""

    def __init__(self, tokens: Sequence[str], blank: int | str = 0, separator: str | None = None) -> None:
        tokens = list(tokens)
        valid_blanks = tokens if isinstance(blank, str) else range(-len(tokens), len(tokens))
        if blank not in valid_blanks or len(tokens) < 2:
            raise ValueError(f"blank is {blank!r}, but must be one of two or more tokens, or its index")
        blank_column = tokens.index(blank) if isinstance(blank, str) else blank % len(tokens)
        other_columns = [column for column in range(len(tokens)) if column != blank_column]
        self._columns = np.array([blank_column, *other_columns])
        rest = [tokens[column] for column in other_columns]
        if separator is not None and separator not in rest:
            raise ValueError(f"separator is {separator!r}, which is not among the tokens")
        marked = [WORD_START if token == separator else re.sub(r"\s", WORD_START, token) for token in rest]
        self.tokens = [BLANK, *marked]
        self.lead = int(separator is not None or " " in rest)
        """The number of frames that `arrange` prepends, 0 or 1. The graph expects ▁ before every word, but a model with
        a separator emits none before its first word. The prepended frame allows it at no cost."""
        free_mark = np.where(np.isin(self.tokens, [BLANK, WORD_START]), 0, -np.inf)
        self._lead_frames = np.tile(free_mark, (self.lead, 1))

    def arrange(self, log_probs: Any) -> np.ndarray:
        """Return the model's [frames, tokens] with the columns in the order of `tokens`, after `lead` extra frames."""
        if hasattr(log_probs, "detach"):
            log_probs = log_probs.detach().float().cpu().numpy()
        log_probs = np.asarray(log_probs)
        if log_probs.ndim != 2 or log_probs.shape[1] != len(self.tokens):
            raise ValueError(
                f"log_probs must have shape [frames, {len(self.tokens)}], not {list(log_probs.shape)}"
            )
        return np.concatenate([self._lead_frames, log_probs.take(self._columns, 1)], dtype=np.float32)

    def tokenizer(self) -> Tokenizer:
        letters = "".join(token for token in self.tokens if not is_special(token))
        return Tokenizer(self.tokens, Normalizer.for_letters(letters), WORD_START if self.lead else None)

    def greedy_graph(self) -> DecodingGraph:
        return build_token_loop(self.tokens, special=False)


class PieceTable(TokenTable):
    """The tokens of a model that writes word pieces, perhaps with capitals and punctuation.

    Its search must be a `PieceSearch`, which reads LMs, phrases and grammars letter by letter.
    """

    def tokenizer(self) -> Tokenizer:
        return PieceTokenizer(self.tokens, NORMALIZER)


def with_lm(pipeline: Pipeline, path: Path, tokenizer: Tokenizer) -> Pipeline:
    """Return a first pass with the LM of an ARPA file or a text, in place of the model's own."""
    if isinstance(tokenizer, PieceTokenizer):
        letters = load_or_build_lm_graph(path, tokenizer.letters, flat_oov=True)
        graph = dataclasses.replace(pipeline.graph, letters=letters)
    else:
        graph = load_or_build_lm_graph(path, tokenizer)
    first_pass = pipeline.with_graph(graph, SearchConfig() if pipeline.is_greedy else pipeline.config)
    return dataclasses.replace(
        first_pass, given_scales=pipeline.given_scales or pipeline.search.external_lm_scales
    )


class CtcDecoder:
    """Turns any CTC model's log probabilities into text, with or without a word LM.

    Args:
        tokens: the name of each column. Pieces that begin with ▁ or a space begin a word.
        blank: its index or its name.
        separator: the token between words, such as "|", if there is one.
        lm: an ARPA file, or plain text to estimate a trigram from. Words that it lacks can still be
            spelt. Without one, decoding is greedy.

    A path scores acoustic + `lm_scale` · LM − `word_penalty` · words − `blank_penalty` · blank frames.

    >>> import torch
    >>> log_probs = torch.eye(4)[[0, 1, 1, 2, 3, 1]].log()
    >>> CtcDecoder(["H", "I", "|", "<pad>"], blank="<pad>", separator="|").decode([log_probs])
    ['HI I']
    """

    def __init__(
        self,
        tokens: Sequence[str],
        blank: int | str = 0,
        separator: str | None = None,
        lm: str | os.PathLike[str] | None = None,
        *,
        lm_scale: float = EXTERNAL_CTC_SCALES.lm_scale,
        word_penalty: float = 0.0,
        blank_penalty: float | None = None,
        beam: float = SearchConfig.beam,
        max_active: int = SearchConfig.max_active,
    ) -> None:
        if not (beam > 0 and max_active >= 1 and lm_scale >= 0):
            raise ValueError("beam and max_active must be positive, and lm_scale must not be negative")
        self._table = TokenTable(tokens, blank, separator)
        graph = (
            load_or_build_lm_graph(Path(lm), self._table.tokenizer()) if lm else self._table.greedy_graph()
        )
        if blank_penalty is None:
            blank_penalty = EXTERNAL_CTC_SCALES.blank_penalty if lm else 0.0
        scales = Scales(lm_scale, blank_penalty, word_penalty)
        self._pipeline = Pipeline(graph, SearchConfig(beam, int(max_active)), scales._asdict())

    def decode(self, log_probs: Sequence[Any]) -> list[str]:
        """Return the text of each [frames, tokens] array or tensor, using torch's threads."""
        pipeline = self._pipeline
        if not (pipeline.has_lm or pipeline.scales["word_penalty"]):
            return [self._decode_greedily(self._table.arrange(each)) for each in log_probs]
        outputs = [NetworkOutput(self._table.arrange(each)) for each in log_probs]
        results = pipeline.decode_all(outputs)
        unfinished = sum(not result.complete for result in results)
        if unfinished:
            _log.warning(
                f"{unfinished} search(es) reached no final state; kept the best partial paths. Widen the beam."
            )
        return [" ".join(result.words) for result in results]

    def _decode_greedily(self, log_probs: np.ndarray) -> str:
        """Return the text of each frame's best token. That is the best path, since no token costs anything."""
        graph = self._pipeline.graph
        label_of = np.zeros(len(graph.tokens), np.int64)
        label_of[graph.arcs.input] = graph.arcs.output
        scores = apply_blank_penalty(log_probs, self._pipeline.scales["blank_penalty"])
        scores[:, 1 + np.flatnonzero(label_of[1:] == 0)] = -np.inf  # special tokens, which the graph lacks
        best = scores.argmax(1)
        return " ".join(graph.spell(label_of[best[(best > 0) & (np.diff(best, prepend=0) != 0)]]))
