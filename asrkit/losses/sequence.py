"""The training loss: CTC and LF-MMI over every spelling of a transcript."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded
from asrkit.fsa.checks import check_batch_size, check_lengths
from asrkit.fsa.denominator import backoff_trellis
from asrkit.fsa.gpu.backend import DeviceBackend
from asrkit.fsa.gpu.toolchain import why_triton_cannot_run
from asrkit.fsa.packing import PackedGraphs, pack_graphs
from asrkit.fsa.path_sum import Backend, path_sum
from asrkit.fsa.terms import BigramTerm, Term, TokenGraphTerm, TrellisTerm
from asrkit.fsa.token_graphs import TokenGraphs
from asrkit.fsa.token_lm import TokenLm
from asrkit.fsa.weighing import bigram_entries, intersect
from asrkit.lang.graphs.transcript_graphs import Spellings


@dataclass(frozen=True)
class GraphLossSettings:
    den_scale: float = bounded(1.0, 0)
    """The factor on LF-MMI's denominator."""
    ctc_weight: float = bounded(0.0, 0)
    """Add this much CTC to LF-MMI."""
    ctc_warmup_steps: int | None = bounded(0, 0)
    """Train with CTC alone for this many updates before LF-MMI begins; if unset, three times the warm-up that
    suits the run."""
    learn_p: bool = False
    """Learn a bigram P with the model, in place of reading one."""
    use_pruned_intersect: bool = False
    """Prune the denominator to den_beam. It applies to a P of order 3 or more, on the CPU or with k2."""
    den_beam: float = bounded(16.0, 0, 500, above=True)
    """When pruning, drop states this far below the frame's best, in natural-log units."""
    fsa_backend: Literal["asrkit", "triton", "torch", "k2"] = "asrkit"
    """What sums over the graphs. asrkit is numba on a CPU, and on a GPU Triton, or numba on a host copy, with a
    warning, if Triton cannot run. triton insists on Triton, and torch needs no compiler but is much slower."""


@dataclass(frozen=True)
class LossConfig(GraphLossSettings):
    loss: Literal["mmi", "ctc"] = "mmi"


class Losses(NamedTuple):
    total: Tensor
    """[batch]: what training minimises. It is inf where the transcript cannot fit its frames."""
    parts: dict[str, Tensor]
    """The CTC and LF-MMI losses that it is made of, detached."""


class Numerators(NamedTuple):
    """All that the host prepares from a batch's transcripts."""

    graphs: TokenGraphs
    """L∘w."""
    packed: PackedGraphs | None
    bigram_entries: Tensor | None
    """[arcs], if P is a matrix: where each arc's weight lies in it."""
    with_lm: TokenGraphTerm | None
    """P∘L∘w, if P has back-off."""


def _chosen_backend(name: str) -> Backend | None:
    """Return the backend that `fsa_backend` names, or None if it is to follow the device."""
    if name == "k2":
        from asrkit.fsa.k2_backend import K2Backend

        return K2Backend()
    if name == "torch":
        return DeviceBackend(triton=False)
    if name == "triton":
        cause = why_triton_cannot_run()
        if cause:
            raise AsrkitError(f"{cause}, or use --fsa-backend torch.")
        if not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1"):
            raise AsrkitError(
                "fsa_backend triton needs a GPU, and torch sees none. Use --fsa-backend asrkit."
            )
        return DeviceBackend(triton=True)
    return None


class SequenceLoss(nn.Module):
    """loss = den_scale · log Z(H∘P) − log Z(H∘P∘L∘w) − ctc_weight · log Z(H∘L∘w), or the last term alone."""

    bigram: Tensor | None

    def __init__(
        self, config: LossConfig, spellings: Spellings, num_classes: int, lm: TokenLm | None
    ) -> None:
        """`lm` is P. It is not needed for CTC, nor when P is learnt."""
        super().__init__()
        if not 0 < spellings.token.min() <= max(spellings.token.max(), spellings.silence) < num_classes:
            raise ValueError(f"spellings hold a token outside 1 to {num_classes - 1}")
        self.config = config
        self.spellings = spellings
        self.num_classes = num_classes
        self.token_lm = lm
        self.ctc_warmup_steps = config.ctc_warmup_steps or 0
        """The head sets it if the settings leave it to the length of the run."""
        self.backend = _chosen_backend(config.fsa_backend)

        learnt = config.loss == "mmi" and config.learn_p
        self.p_logits = nn.Parameter(torch.zeros(num_classes, num_classes)) if learnt else None
        matrix = None
        self.denominator: TrellisTerm | None = None
        if config.loss == "mmi" and not learnt:
            if lm is None or lm.num_classes != num_classes:
                raise ValueError(f"lm must be a model over {num_classes} classes")
            matrix = lm.as_bigram()
            if matrix is None:
                trellis, weights = backoff_trellis(lm)
                beam = config.den_beam if config.use_pruned_intersect else None
                self.denominator = TrellisTerm(
                    [trellis], trellis.arc_weights(weights).float(), config.den_scale, beam
                )
        self.register_buffer("bigram", None if matrix is None else torch.from_numpy(matrix), persistent=False)

    def note(self, device: torch.device) -> str:
        """Return what the user should know about how the settings apply on `device`."""
        name = self.config.fsa_backend
        can_prune = name == "k2" or (name == "asrkit" and device.type != "cuda")
        if self.config.use_pruned_intersect and (self.denominator is None or not can_prune):
            return "the sum stays exact: use_pruned_intersect applies to a P of order 3 or more, on the CPU or with k2"
        return ""

    def numerators(self, transcripts: Sequence[np.ndarray], device: torch.device) -> Numerators:
        """Return the graphs of arrays of word ids, for outputs on `device`.

        It uses neither the device nor a parameter, so a loader's worker can call it.
        """
        name = self.config.fsa_backend
        for_triton = name == "triton" or (name == "asrkit" and device.type == "cuda")
        graphs = self.spellings.graphs(transcripts)
        entries = None
        with_lm = None
        if self.denominator is not None:
            assert self.token_lm is not None
            lm_graphs, weights = intersect(graphs, self.token_lm)
            with_lm = TokenGraphTerm(lm_graphs, weights, -1.0, pack_graphs(lm_graphs) if for_triton else None)
        elif self.config.loss == "mmi":
            entries = bigram_entries(graphs, self.num_classes)
        return Numerators(graphs, pack_graphs(graphs) if for_triton else None, entries, with_lm)

    def _mmi_terms(self, numerators: Numerators, device: torch.device) -> list[Term]:
        if self.denominator is not None:
            assert numerators.with_lm is not None
            self.denominator = self.denominator._replace(weights=self.denominator.weights.to(device))
            return [self.denominator, numerators.with_lm]
        bigram = self.bigram if self.p_logits is None else self.p_logits.log_softmax(1)
        assert bigram is not None and numerators.bigram_entries is not None
        weights = bigram.take(numerators.bigram_entries.to(bigram.device, non_blocking=True))
        # With its gradient from the numerator alone, a learnt P tends to the transcripts' own bigram.
        return [
            BigramTerm(bigram.detach(), self.config.den_scale),
            TokenGraphTerm(numerators.graphs, weights, -1.0, numerators.packed),
        ]

    def forward(
        self,
        log_probs: Tensor,
        lengths: Tensor,
        transcripts: Sequence[np.ndarray] | Numerators,
        step: int | None = None,
    ) -> Losses:
        """Return each utterance's loss.

        Args:
            log_probs: [batch, frames, classes].
            lengths: [batch], on the host.
            transcripts: arrays of word ids, or what `numerators` has made of them.
            step: the updates made so far. Without it there is no warm-up.
        """
        config = self.config
        frames = check_lengths(log_probs, lengths)
        if log_probs.shape[2] != self.num_classes:
            raise ValueError(
                f"log_probs has {log_probs.shape[2]} classes, but there are {self.num_classes} tokens"
            )
        if isinstance(transcripts, Numerators):
            numerators = transcripts
        else:
            numerators = self.numerators(transcripts, log_probs.device)
        check_batch_size("transcripts", len(numerators.graphs.first_arc) - 1, len(frames))

        mmi = config.loss == "mmi" and (step is None or step >= self.ctc_warmup_steps)
        terms = self._mmi_terms(numerators, log_probs.device) if mmi else []
        ctc_weight = config.ctc_weight if mmi else 1.0
        if ctc_weight:
            no_weights = log_probs.new_zeros(len(numerators.graphs.source))
            terms.append(TokenGraphTerm(numerators.graphs, no_weights, -ctc_weight, numerators.packed))
        total, totals = path_sum(terms, log_probs, frames, torch.inf, self.backend)
        if self.p_logits is not None and not mmi:
            # DistributedDataParallel waits for every parameter's gradient.
            total = total + 0 * self.p_logits.sum()

        parts = {}
        if mmi:
            parts["mmi"] = config.den_scale * totals[0] - totals[1]
        if ctc_weight:
            parts["ctc"] = -totals[-1]
        return Losses(total, parts)
