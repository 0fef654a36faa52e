"""Predicting the next word piece, as a task for the trainer."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import bounded, flatten
from asrkit.core.textfile import read_lines
from asrkit.inference.neural_lms import describe_lm
from asrkit.lang.text.normalization import RULES, Normalizer
from asrkit.models.language.pieces import BOUNDARY, FEWEST_PIECES
from asrkit.models.language.transformer_lm import TransformerLm, TransformerLmConfig
from asrkit.recipe.lm.text import EncodedText
from asrkit.recipe.prepare.lang_sources import LEFT_OUT
from asrkit.training import Draw, Loss, Metric, Ranks, RunConfig, Sampler, SamplingConfig, Task, fit_main

_PADDING = -100
_VALID_SHARE = 0.02
_MAX_VALID_SENTENCES = 3000
_LENGTH_MULTIPLE = 4
"""Batches are padded to a multiple of this. With few distinct shapes, oneDNN's kernel cache is hit more often."""
_CPU_LOGITS_AT_ONCE = 2**20
"""This many logits fit the CPU's cache. A whole batch's would cause page faults in every step."""
_DEFAULTS = {"batch_size": 128, "num_epochs": 1}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LmConfig(RunConfig):
    """Train a neural LM for decode.py --neural-lm. Run it with torchrun or with python; the same command continues
    the run."""

    text: Path | None = None
    """One sentence a line, plain or gzipped. 2% of it, up to 3,000 sentences, is held out for validation."""
    lang_dir: Path | None = None
    """A lang_*/ folder, so that the text gets the recogniser's normalisation, and loses the lines in which prepare.sh
    found a tuning or test sentence. The LM always ignores case."""
    data_dir: Path = Path("data")
    """Where the encoded text is kept."""
    num_pieces: int = bounded(4096, FEWEST_PIECES, 2**16)
    """The size of the BPE vocabulary."""
    network: TransformerLmConfig = field(default_factory=TransformerLmConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the summed loss of `logits`, [positions, pieces], for `targets`, [positions]."""
    rows = max(1, _CPU_LOGITS_AT_ONCE // logits.shape[1]) if logits.is_cpu else len(logits)
    losses = [
        F.cross_entropy(part.float(), labels, ignore_index=_PADDING, reduction="sum")
        for part, labels in zip(logits.split(rows), targets.split(rows))
    ]
    return torch.stack(losses).sum()


class LanguageModelling(Task):
    work_unit = "words"

    def __init__(self, config: LmConfig, ranks: Ranks) -> None:
        if config.text is None:
            raise AsrkitError("an LM needs text. Give --text, with one sentence a line.")
        normalizer = Normalizer.load(config.lang_dir / RULES) if config.lang_dir else Normalizer()
        lists = config.lang_dir.glob(f"*{LEFT_OUT}") if config.lang_dir else ()
        held_out = {line for path in lists for _, line in read_lines(path)}
        self._text = EncodedText(config.text, normalizer, config.num_pieces, config.data_dir, held_out)
        count = len(self._text.sizes)
        num_valid = min(_MAX_VALID_SENTENCES, math.ceil(_VALID_SHARE * count))
        self._valid = np.arange(num_valid) * count // num_valid
        self._train = np.delete(np.arange(count), self._valid)
        self._sampler = Sampler(config.sampling, config.trainer, ranks)
        self._device = ranks.device

        torch.manual_seed(config.trainer.seed)
        network = TransformerLm(config.network, len(self._text.pieces))
        network.start_as_unigram(torch.from_numpy(self._text.piece_counts()))
        self.model: nn.Module = network.to(ranks.device)
        self.width = config.network.width
        self.metadata = describe_lm(config.network, self._text.pieces)
        self.identity = flatten(config.network) | {"text": f"{count:,} sentences ({self._text.version})"}
        parameters = sum(weight.numel() for weight in self.model.parameters())
        words = int(self._text.num_words.sum(dtype=np.int64))
        _log.info(f"{parameters:,} parameters, {len(self._text.pieces):,} pieces; {words:,} words of text")

    def hidden_matrices(self) -> list[nn.Parameter]:
        weights = self.model.named_parameters()
        return [weight for name, weight in weights if weight.dim() == 2 and name.startswith("blocks.")]

    def train_batches(self, epoch: int) -> list[Draw]:
        return self._sampler.training(self._text.sizes[self._train], epoch)

    def valid_batches(self) -> list[Draw]:
        return self._sampler.validation(self._text.sizes[self._valid])

    def loss(self, model: nn.Module, batch: Draw, step: int | None) -> Loss:
        sentences = (self._valid if step is None else self._train)[batch.indices]
        sizes = self._text.sizes[sentences]
        length = math.ceil((sizes.max() + 1) / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
        inputs = np.full((len(sentences), length), BOUNDARY)
        targets = np.full((len(sentences), length), _PADDING)
        for row, (index, size) in enumerate(zip(sentences, sizes)):
            inputs[row, 1 : size + 1] = self._text.sentence(index)
            targets[row, :size] = inputs[row, 1 : size + 1]
            targets[row, size] = BOUNDARY

        logits = model(torch.from_numpy(inputs).to(self._device, non_blocking=True))
        labels = torch.from_numpy(targets).to(self._device, non_blocking=True)
        total = _cross_entropy(logits.flatten(0, 1), labels.flatten()) * batch.counts
        # As in an n-gram's perplexity, the end of a sentence counts as a word.
        num_pieces = int(sizes.sum() + len(sentences)) * batch.counts
        num_words = int(self._text.num_words[sentences].sum(dtype=np.int64) + len(sentences)) * batch.counts
        metrics = {"word_loss": Metric(total.detach(), num_words)}
        return Loss(total, num_pieces, metrics, {self.work_unit: num_words})

    def describe(self, batch: Draw) -> str:
        return ", ".join(f"sentence {index + 1}" for index in self._train[batch.indices])

    def end_epoch(self, folder: Path, epoch: int, validation: Mapping[str, float]) -> None:
        perplexity = float(np.exp(min(validation["word_loss"], 700)))
        _log.info(f"epoch {epoch}: the perplexity of held-out words is {perplexity:,.1f}")


def train_lm_main(recipe_dir: Path, conf: str | None = None) -> None:
    """Run a neural LM's train.py for the recipe in `recipe_dir`. `conf`, relative to that, is the default `--conf`."""
    defaults = _DEFAULTS | {"data_dir": recipe_dir / "data", "exp_dir": recipe_dir / "exp"}
    fit_main(LmConfig, LanguageModelling, defaults, recipe_dir / conf if conf else None)
