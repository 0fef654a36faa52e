"""The attention decoder's log probability of each path's tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from asrkit.decoding.lattice.nbest import NbestList
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.scorers.scorer import Scorer
from asrkit.lang.graphs.transcript_graphs import Spellings

if TYPE_CHECKING:
    from asrkit.models.heads.attention_decoder import AttentionDecoder

_PATHS_AT_ONCE = 50


class AttentionScorer(Scorer):
    name = "attention"
    needs_encoder = True

    def __init__(self, decoder: AttentionDecoder, spellings: Spellings) -> None:
        self._decoder = decoder
        self._spellings = spellings

    @torch.inference_mode()
    def score(self, paths: NbestList, output: NetworkOutput) -> np.ndarray:
        device = self._decoder.output.weight.device
        encoded = torch.from_numpy(output.encoded)[None].to(device)  # [1, frames, width]
        lengths = torch.tensor([encoded.shape[1]])
        targets = [self._spellings.first(labels) for labels in paths.labels]
        losses = [
            self._decoder.loss(encoded, lengths, targets[first : first + _PATHS_AT_ONCE], smoothed=False)
            for first in range(0, len(targets), _PATHS_AT_ONCE)
        ]
        return -torch.cat(losses).cpu().numpy()
