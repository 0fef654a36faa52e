"""The training loss: CTC and LF-MMI over every spelling of a transcript."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.settings import bounded
from asrkit.fsa.checks import check_batch_size, checked_lengths
from asrkit.fsa.denominator import backoff_trellis
from asrkit.fsa.path_sum import Backend, path_sum
from asrkit.fsa.terms import Bigram, Strings, Term, Trellises
from asrkit.fsa.token_graphs import TokenGraphs
from asrkit.fsa.token_lm import TokenLm
from asrkit.fsa.weighing import bigram_weights, intersect
from asrkit.lang.graphs.transcript_graphs import Spellings


@dataclass(frozen=True)
class LossConfig:
    loss: Literal["mmi", "ctc"] = "mmi"
    """The objective. Both sum over pronunciations and optional silence."""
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
    fsa_backend: Literal["asrkit", "k2"] = "asrkit"
    """Whose kernels sum over the graphs."""


class Losses(NamedTuple):
    total: Tensor
    """[batch]: what training minimises. It is inf where the transcript cannot fit its frames."""
    parts: dict[str, Tensor]
    """The CTC and LF-MMI losses that it is made of, detached."""


class SequenceLoss(nn.Module):
    """loss = den_scale · log Z(H∘P) − log Z(H∘P∘L∘w) − ctc_weight · log Z(H∘L∘w), or the last term alone."""

    bigram: Tensor | None

    def __init__(
        self, config: LossConfig, spellings: Spellings, num_classes: int, lm: TokenLm | None
    ) -> None:
        """`lm` is P. It is not needed for CTC, nor when P is learnt."""
        super().__init__()
        self.config, self.spellings, self.num_classes, self.lm = config, spellings, num_classes, lm
        if not 0 < spellings.token.min() <= max(spellings.token.max(), spellings.silence) < num_classes:
            raise ValueError(f"spellings hold a token outside 1 to {num_classes - 1}")
        self.ctc_warmup_steps = config.ctc_warmup_steps or 0
        """The task sets it if the settings leave it to the length of the run."""
        learnt = config.loss == "mmi" and config.learn_p
        self.p_logits = nn.Parameter(torch.zeros(num_classes, num_classes)) if learnt else None
        matrix = None
        self.denominator: Trellises | None = None
        if config.loss == "mmi" and not learnt:
            if lm is None or lm.num_classes != num_classes:
                raise ValueError(f"lm must be a model over {num_classes} classes")
            if (matrix := lm.as_bigram()) is None:
                trellis, weights = backoff_trellis(lm)
                beam = config.den_beam if config.use_pruned_intersect else None
                self.denominator = Trellises(
                    [trellis], trellis.arc_weights(weights).float(), config.den_scale, beam
                )
        self.register_buffer("bigram", None if matrix is None else torch.from_numpy(matrix), persistent=False)
        self.backend: Backend | None = None
        if config.fsa_backend == "k2":
            from asrkit.fsa.k2_backend import K2Backend

            self.backend = K2Backend()

    def note(self, device: torch.device) -> str:
        """Return what the user should know about how the settings apply on `device`."""
        on_gpu = device.type == "cuda" and self.backend is None
        if self.config.use_pruned_intersect and (self.denominator is None or on_gpu):
            return "the sum stays exact: use_pruned_intersect applies to a P of order 3 or more, on the CPU or with k2"
        return ""

    def _mmi_terms(self, graphs: TokenGraphs, device: torch.device) -> list[Term]:
        if self.denominator is not None and self.lm is not None:
            self.denominator = self.denominator._replace(weights=self.denominator.weights.to(device))
            return [self.denominator, Strings(*intersect(graphs, self.lm), -1.0)]
        bigram = self.bigram if self.p_logits is None else self.p_logits.log_softmax(1)
        assert bigram is not None
        # With its gradient from the numerator alone, a learnt P tends to the transcripts' own bigram.
        return [
            Bigram(bigram.detach(), self.config.den_scale),
            Strings(graphs, bigram_weights(graphs, bigram), -1.0),
        ]

    def forward(
        self, log_probs: Tensor, lengths: Tensor, transcripts: Sequence[np.ndarray], step: int | None = None
    ) -> Losses:
        """`transcripts` holds word ids. `step` counts the updates made; without it there is no warm-up."""
        frames, config = checked_lengths(log_probs, lengths), self.config
        check_batch_size("transcripts", len(transcripts), len(frames))
        if log_probs.shape[2] != self.num_classes:
            raise ValueError(
                f"log_probs has {log_probs.shape[2]} classes, but there are {self.num_classes} tokens"
            )
        graphs = self.spellings.graphs(transcripts)
        mmi = config.loss == "mmi" and (step is None or step >= self.ctc_warmup_steps)
        terms = self._mmi_terms(graphs, log_probs.device) if mmi else []
        if ctc_weight := config.ctc_weight if mmi else 1.0:
            terms.append(Strings(graphs, log_probs.new_zeros(len(graphs.source)), -ctc_weight))
        total, totals = path_sum(terms, log_probs, frames, torch.inf, self.backend)
        if self.p_logits is not None and not mmi:
            total = (
                total + 0 * self.p_logits.sum()
            )  # DistributedDataParallel waits for every parameter's gradient
        parts = {"mmi": config.den_scale * totals[0] - totals[1]} if mmi else {}
        return Losses(total, parts | ({"ctc": -totals[-1]} if ctc_weight else {}))
