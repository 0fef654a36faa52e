"""What a head is: the layers and the loss that follow an encoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.fsa.token_lm import TokenLm
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.transcript_graphs import Spellings


class HeadContext(NamedTuple):
    """What a head is built from."""

    width: int
    """Of the encoder's output."""
    lang: Lang
    """`lang.tokens` names the classes, blank first."""
    lang_dir: Path


class BatchTranscripts(NamedTuple):
    words: Sequence[np.ndarray]
    """Each utterance's word ids."""
    spellings: Spellings
    custom: Sequence[Mapping[str, Any]]
    """Each utterance's own fields, as the manifest has them."""

    def tokens(self) -> list[np.ndarray]:
        """Return each utterance's token ids, with the first spelling of every word."""
        return [self.spellings.first(words) for words in self.words]


class ModelOutput(NamedTuple):
    encoded: Tensor
    """[batch, frames, width]."""
    log_probs: Tensor
    """[batch, frames, classes], in float32. It is what decoding searches."""
    lengths: Tensor
    """[batch], on the host."""


class Head(nn.Module):
    """Override `losses`, and whichever of the rest does not suit. A head's own layers are trained and saved."""

    search: str = "ctc"
    """The name under which `asrkit.decoding` has registered the search that decodes this head's models."""
    default_method = "1best"
    """The `--method` with which its models are decoded unless another is given."""
    token_lm: TokenLm | None = None
    """The P without which its outputs need not spell anything, if there is one."""
    output_is_probe = False
    """If true, no gradient flows from `log_probs` into the encoder."""

    def targets(self, transcripts: BatchTranscripts, device: torch.device) -> Any:
        """Return what `losses` is to get. A loader's worker calls it, so it must not use `device` or a layer."""
        return transcripts.tokens()

    def losses(self, output: ModelOutput, targets: Any, step: int | None) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each utterance's loss, [batch], and any named parts of it that the log should show.

        An utterance whose loss is inf or NaN is counted and left out. `step` is the number of updates made so
        far, or None in validation. With several ranks, `output.log_probs` and every parameter must take part.
        """
        raise NotImplementedError

    def fewest_frames(self, ctc_frames: np.ndarray) -> np.ndarray:
        """Return the frames that each utterance needs, given those that CTC would. Shorter ones are left out."""
        return ctc_frames

    def identity(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return what must not change if a run is to be continued. `settings` are the head's own."""
        return dict(settings)

    def follow(self, updates: int, suitable_warm_up: int) -> dict[str, Any]:
        """Return what the head has chosen for a run of this length, for `--dry-run` to print."""
        return {}

    def note(self, device: torch.device) -> str:
        """Return what the user should know about how the settings apply on `device`."""
        return ""
