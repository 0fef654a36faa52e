"""A head: the layers and the loss that follow an encoder, and the name of the search that decodes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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
    """The width of the encoder's output."""
    lang: Lang
    """`lang.tokens` names the classes, blank first."""
    lang_dir: Path
    layer_width: Callable[[int], int]
    """Returns the output width of the encoder's layer with that index."""

    @property
    def num_classes(self) -> int:
        return len(self.lang.tokens)


class BatchTranscripts(NamedTuple):
    words: Sequence[np.ndarray]
    """Each utterance's word ids."""
    spellings: Spellings
    custom: Sequence[Mapping[str, Any]]
    """Each utterance's custom fields from the manifest."""

    def tokens(self) -> list[np.ndarray]:
        """Return each utterance's token ids, using the first spelling of every word."""
        return [self.spellings.first(words) for words in self.words]


class LayerOutput(NamedTuple):
    """The output of one of the encoder's layers. Its frame rate may differ from the encoder's."""

    encoded: Tensor
    """[batch, the layer's frames, the layer's width]."""
    lengths: Tensor
    """[batch], on the host."""


class ModelOutput(NamedTuple):
    encoded: Tensor
    """[batch, frames, width]."""
    log_probs: Tensor
    """[batch, frames, classes], in float32. Decoding searches these."""
    lengths: Tensor
    """[batch], on the host."""
    layers: Mapping[int, LayerOutput] = {}
    """The layers that the head lists in `encoder_layers`, by index."""


class Head(nn.Module):
    """The base class of heads. Only `losses` must be overridden. A head's own layers are trained and saved."""

    search: str = "ctc"
    """The name under which `asrkit.decoding` has registered the search that decodes this head's models."""
    default_method = "1best"
    """The default `--method` for decoding this head's models."""
    token_lm: TokenLm | None = None
    """The token LM P that the loss was computed with, if any. Decoding then applies P too."""
    encoder_layers: Sequence[int] = ()
    """The indices, from 0, of the encoder's layers that `losses` reads in `output.layers`."""
    layer_settings: Mapping[str, Any] = {}
    """The settings that a new run needs in order to have this head's layers. Checkpoints store them for --init-from."""
    output_is_probe = False
    """If true, no gradient flows from `log_probs` into the encoder."""

    def targets(self, transcripts: BatchTranscripts, device: torch.device) -> Any:
        """Return the `targets` for `losses`. A loader's worker calls this, so it must use no GPU and no layer."""
        return transcripts.tokens()

    def losses(self, output: ModelOutput, targets: Any, step: int | None) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each utterance's loss, [batch], and its named terms, each [batch]. Two or more terms are logged.

        An utterance whose loss is inf or NaN is counted and left out. `step` is the number of updates made so
        far, or None in validation. With several ranks, the loss must depend on `output.log_probs` and on every
        parameter of the head.
        """
        raise NotImplementedError

    def fewest_frames(self, ctc_frames: np.ndarray) -> np.ndarray:
        """Return the output frames that each utterance needs, given what CTC needs. Shorter ones are left out."""
        return ctc_frames

    def identity(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of the head's `settings`, and any other values, that must not change when a run resumes."""
        return dict(settings)

    def follow(self, updates: int, warmup_updates: int) -> dict[str, Any]:
        """Fit the head's schedules to a run of `updates` updates, and return the choices for `--dry-run` to print."""
        return {}

    def note(self, device: torch.device) -> str:
        """Return a line for the log if a setting has no effect on `device`."""
        return ""
