"""CTC and LF-MMI, summed over every spelling of a transcript.

With H the CTC topology, P a token LM, L the lexicon, w the transcript and Z the sum over all paths:

    CTC    = − log Z(H∘L∘w)
    LF-MMI = den_scale · log Z(H∘P) − log Z(H∘P∘L∘w)
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.settings import bounded
from asrkit.fsa.backoff import find_backoff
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
from asrkit.lang.graphs.token_lm_files import read_token_lm
from asrkit.losses.head import BatchTranscripts, Head, HeadContext, ModelOutput
from asrkit.losses.phonetic_context import ContextOutput

_MAY_CHANGE_ON_RESUME = ("fsa_backend", "use_pruned_intersect", "den_beam", "p_file")
"""These settings say how the loss is computed or where P is stored, not what is minimised."""


@dataclass(frozen=True)
class CtcConfig:
    fsa_backend: Literal["asrkit", "triton", "torch", "k2"] = "asrkit"
    """The kernels that compute the loss. asrkit uses numba on a CPU and Triton on a GPU, and falls back to the CPU
    with a warning if Triton cannot run. triton stops in that case. torch needs no compiler but is much slower."""

    def build(self, context: HeadContext) -> Head:
        return CtcHead(self)


@dataclass(frozen=True)
class MmiConfig(CtcConfig):
    den_scale: float = bounded(1.0, 0)
    """The scale of LF-MMI's denominator."""
    ctc_weight: float = bounded(0.2, 0)
    """The weight of the CTC loss that is added to LF-MMI."""
    ctc_warmup_steps: int | None = bounded(None, 0)
    """Train with CTC alone for this many updates before LF-MMI begins. By default, three times the learning-rate
    warm-up that the plan chooses."""
    context_weight: float = bounded(0.0, 0)
    """The weight of a frame-wise cross-entropy on each token and its two neighbours, in output layers of its own.
    The targets are the model's own alignments. It begins with LF-MMI."""
    p_file: Path | None = None
    """The token LM P, as an ARPA file over tokens or as OpenFst text. By default lang_*/P.fst.txt."""
    learn_p: bool = False
    """Learn a bigram P with the model, in place of reading one."""
    use_pruned_intersect: bool = False
    """Prune the denominator to den_beam. This needs a P of order 3 or more, and a CPU or k2."""
    den_beam: float = bounded(16.0, 0, 500, above=True)
    """When pruning, drop states this far below the frame's best, in natural-log units."""

    def __post_init__(self) -> None:
        if self.p_file and self.learn_p:
            raise AsrkitError("p_file and learn_p both give P. Keep one.")

    def build(self, context: HeadContext) -> Head:
        output = ContextOutput(context.width, context.num_classes) if self.context_weight else None
        return MmiHead(self, context.num_classes, self.read_p(context), output)

    def read_p(self, context: HeadContext) -> TokenLm | None:
        """Return the token LM P, or None if it is learnt."""
        if self.learn_p:
            return None
        path = self.p_file or context.lang_dir / "P.fst.txt"
        if not self.p_file and not path.exists():
            raise AsrkitError(
                f"{path} does not exist yet: stage 3 of prepare.sh makes it. Run that first, or check --data-dir."
            )
        return read_token_lm(path, context.lang.tokens)


class Numerators(NamedTuple):
    """A batch's numerator graphs, prepared on the host."""

    graphs: TokenGraphs
    """L∘w."""
    packed: PackedGraphs | None
    """The same graphs in Triton's layout, if Triton will sum them."""
    bigram_entries: Tensor | None = None
    """[arcs], if P is a bigram: the index of each arc's weight in the flattened matrix."""
    with_lm: TokenGraphTerm | None = None
    """P∘L∘w, if P has back-off."""


def _choose_backend(name: str) -> Backend | None:
    """Return the backend that `fsa_backend` names, or None to choose by the device of each batch."""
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


def _ctc_term(log_probs: Tensor, numerators: Numerators, weight: float) -> Term:
    no_arc_weights = log_probs.new_zeros(len(numerators.graphs.source))
    return TokenGraphTerm(numerators.graphs, no_arc_weights, -weight, numerators.packed)


class CtcHead(Head):
    def __init__(self, config: CtcConfig) -> None:
        super().__init__()
        self.config = config
        self.backend = _choose_backend(config.fsa_backend)

    def losses(
        self, output: ModelOutput, targets: Numerators, step: int | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        ctc = self.ctc_loss(output.log_probs, output.lengths, targets)
        return ctc, {"ctc": ctc.detach()}

    def ctc_loss(self, log_probs: Tensor, lengths: Tensor, targets: Numerators) -> Tensor:
        """Return the CTC loss, [batch], of any `log_probs`, [batch, frames, classes]. `lengths` is on the host."""
        return self._sum_paths([_ctc_term(log_probs, targets, 1.0)], log_probs, lengths, targets)[0]

    def forward(self, log_probs: Tensor, lengths: Tensor, graphs: TokenGraphs | Numerators) -> Tensor:
        """Return the loss, [batch], for use outside training. `graphs` is from `Spellings.graphs` or `numerators`."""
        if isinstance(graphs, TokenGraphs):
            graphs = self.numerators(graphs, log_probs.device)
        return self.losses(ModelOutput(log_probs, log_probs, lengths), graphs, None)[0]

    def targets(self, transcripts: BatchTranscripts, device: torch.device) -> Numerators:
        return self.numerators(transcripts.spellings.graphs(transcripts.words), device)

    def numerators(self, graphs: TokenGraphs, device: torch.device) -> Numerators:
        """Prepare the graphs L∘w for outputs on `device`, using only the host."""
        return Numerators(graphs, self._pack(graphs, device))

    def identity(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key not in _MAY_CHANGE_ON_RESUME}

    def _pack(self, graphs: TokenGraphs, device: torch.device) -> PackedGraphs | None:
        name = self.config.fsa_backend
        uses_triton = name == "triton" or (name == "asrkit" and device.type == "cuda")
        return pack_graphs(graphs) if uses_triton else None

    def _sum_paths(
        self, terms: Sequence[Term], log_probs: Tensor, lengths: Tensor, numerators: Numerators
    ) -> tuple[Tensor, Tensor]:
        """Return the scaled sum of the terms, [batch], and each term's log Z, [terms, batch]."""
        frames = check_lengths(log_probs, lengths)
        graphs = numerators.graphs
        check_batch_size("transcripts", len(graphs.first_arc) - 1, len(frames))
        if graphs.label.max(initial=0) >= log_probs.shape[2]:
            raise ValueError(f"log_probs has {log_probs.shape[2]} classes, and no token {graphs.label.max()}")
        return path_sum(terms, log_probs, frames, torch.inf, self.backend)


class MmiHead(CtcHead):
    """LF-MMI + ctc_weight · CTC + context_weight · cross-entropy, after a warm-up with CTC alone."""

    config: MmiConfig
    bigram: Tensor | None

    def __init__(
        self, config: MmiConfig, num_classes: int, lm: TokenLm | None, context: ContextOutput | None = None
    ) -> None:
        """`lm` is P. It is None if P is learnt."""
        super().__init__(config)
        self.num_classes = num_classes
        self.token_lm = lm
        self.context = context
        self.layer_settings = {"learn_p": True} if config.learn_p else {}
        self.ctc_warmup_steps = config.ctc_warmup_steps or 0

        # P takes one of three forms: a learnt matrix, a fixed matrix, or a graph with back-off.
        self.p_logits = nn.Parameter(torch.zeros(num_classes, num_classes)) if config.learn_p else None
        matrix = None
        self.denominator: TrellisTerm | None = None
        if not config.learn_p:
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
        self.backoff = None if self.bigram is None else find_backoff(self.bigram)

    def losses(
        self, output: ModelOutput, targets: Numerators, step: int | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        config = self.config
        log_probs = output.log_probs
        if step is not None and step < self.ctc_warmup_steps:
            total, parts = super().losses(output, targets, step)
            for weight in self.parameters():  # DistributedDataParallel waits for every parameter's gradient
                total = total + 0 * weight.sum()
            return total, parts

        terms = self._mmi_terms(log_probs, targets)
        if config.ctc_weight:
            terms.append(_ctc_term(log_probs, targets, config.ctc_weight))
        total, log_z = self._sum_paths(terms, log_probs, output.lengths, targets)
        parts = {"mmi": config.den_scale * log_z[0] - log_z[1]}
        if config.ctc_weight:
            parts["ctc"] = -log_z[2]
        if self.context and step is not None:
            parts["context"] = self.context(output.encoded, output.lengths, self._align(output, targets))
            total = total + config.context_weight * parts["context"]
        return total, parts

    def _align(self, output: ModelOutput, numerators: Numerators) -> Tensor:
        """Return each frame's likeliest class given the transcript, [batch, frames], and blanks in the padding."""
        log_probs = output.log_probs.detach().requires_grad_()
        loss = self.ctc_loss(log_probs, output.lengths, numerators)
        (minus_occupancy,) = torch.autograd.grad(loss.sum(), log_probs)
        return minus_occupancy.argmin(2)

    def _mmi_terms(self, log_probs: Tensor, numerators: Numerators) -> list[Term]:
        """Return the denominator and the numerator."""
        if log_probs.shape[-1] != self.num_classes:
            raise ValueError(f"log_probs has {log_probs.shape[-1]} classes, but P has {self.num_classes}")
        if self.denominator is not None:
            assert numerators.with_lm is not None
            weights = self.denominator.weights.to(log_probs.device)
            self.denominator = self.denominator._replace(weights=weights)
            return [self.denominator, numerators.with_lm]
        bigram = self.bigram if self.p_logits is None else self.p_logits.log_softmax(1)
        assert bigram is not None and numerators.bigram_entries is not None
        weights = bigram.take(numerators.bigram_entries.to(bigram.device, non_blocking=True))
        # A learnt P gets its gradient from the numerator alone, so it converges to the transcripts' bigram.
        return [
            BigramTerm(bigram.detach(), self.config.den_scale, self.backoff),
            TokenGraphTerm(numerators.graphs, weights, -1.0, numerators.packed),
        ]

    def numerators(self, graphs: TokenGraphs, device: torch.device) -> Numerators:
        if graphs.label.max(initial=0) >= self.num_classes:
            raise ValueError(f"P has {self.num_classes} classes, and no token {graphs.label.max()}")
        numerators = super().numerators(graphs, device)
        if self.denominator is None:
            return numerators._replace(bigram_entries=bigram_entries(graphs, self.num_classes))
        assert self.token_lm is not None
        with_lm, weights = intersect(graphs, self.token_lm)
        term = TokenGraphTerm(with_lm, weights, -1.0, self._pack(with_lm, device))
        return numerators._replace(with_lm=term)

    def identity(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        lm = self.token_lm
        digest = lm and fingerprint(lm.label.tolist(), lm.target.tolist(), lm.weight.tolist())
        return super().identity(settings) | {"P": digest}

    def follow(self, updates: int, warmup_updates: int) -> dict[str, Any]:
        if self.config.ctc_warmup_steps is None:
            self.ctc_warmup_steps = 3 * warmup_updates
        return {"ctc_warmup_updates": self.ctc_warmup_steps}

    def note(self, device: torch.device) -> str:
        name = self.config.fsa_backend
        can_prune = name == "k2" or (name == "asrkit" and device.type != "cuda")
        if self.config.use_pruned_intersect and (self.denominator is None or not can_prune):
            return "the sum stays exact: use_pruned_intersect needs a P of order 3 or more, and a CPU or k2"
        return ""
