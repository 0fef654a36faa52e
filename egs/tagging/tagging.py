"""Part-of-speech tagging, as a task for the trainer."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from taggers import TAGGERS, BertTagger
from torch import nn
from treebanks import read_part

from asrkit.core import AsrkitError
from asrkit.core.settings import bounded
from asrkit.training import Draw, Loss, Metric, Ranks, RunConfig, Sampler, SamplingConfig, Task

_UNSEEN = -100
"""The label of a tag that the training set lacks. It counts as an error, and adds no loss."""


@dataclass(frozen=True)
class Config(RunConfig):
    """Train a part-of-speech tagger. Run it with torchrun or with python; the same command continues the run."""

    data_dir: Path = Path("data")
    """A folder of files or subfolders that have train, dev and test in their names."""
    tag_set: Literal["upos", "xpos"] = "upos"
    """The column of a CoNLL-U file: the universal tags, or the language's own."""
    model_type: Literal["lstm", "bert"] = "lstm"
    pretrained: str | None = None
    """A Hugging Face BERT to start from, by name or folder."""
    width: int = bounded(128, 4)
    """The model's dimension, unless it is pretrained."""
    num_layers: int | None = bounded(None, 1)
    """By default 1 for the LSTM, 2 for a new BERT, and all of a pretrained one's."""
    sampling: SamplingConfig = field(default_factory=SamplingConfig)

    def __post_init__(self) -> None:
        if self.pretrained and self.model_type != "bert":
            raise AsrkitError("pretrained needs --model-type bert.")
        if self.model_type == "bert" and self.width % 4:
            raise AsrkitError(f"BERT's 4 heads do not divide the width {self.width}. Choose a multiple of 4.")


class Tagging(Task):
    work_unit = "words"

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self.train = read_part(config.data_dir, "train", config.tag_set)
        self.valid = read_part(config.data_dir, "dev", config.tag_set)
        tags = sorted({tag for sentence in self.train for tag in sentence.tags})
        self.tags = {tag: i for i, tag in enumerate(tags)}
        self.width = config.width
        torch.manual_seed(config.trainer.seed)
        tagger = TAGGERS[config.model_type]
        layers = config.num_layers or (2 if config.model_type == "bert" else 1)
        if config.pretrained:
            self.model: nn.Module = BertTagger.pretrained(config.pretrained, config.num_layers, len(tags))
        else:
            description = tagger.describe([each.words for each in self.train], config.width, layers)
            self.model = tagger(description, len(tags))
        self.model.to(ranks.device)
        self.sampler = Sampler(config.sampling, config.trainer, ranks)
        kind = {"model_type": config.model_type, "tag_set": config.tag_set}
        self.metadata = kind | {"tags": tags, "tagger": self.model.description}
        checksum = zlib.crc32(repr([each[1:] for each in self.train]).encode())
        self.identity = kind | {name: getattr(config, name) for name in ("pretrained", "width", "num_layers")}
        self.identity["data"] = f"{len(self.train)} sentences ({checksum:08x})"

    def hidden_matrices(self) -> list[nn.Parameter]:
        named = self.model.named_parameters()
        return [
            weight
            for name, weight in named
            if weight.dim() == 2 and name.startswith(("lstm.", "bert.encoder."))
        ]

    def train_batches(self, epoch: int) -> list[Draw]:
        return self.sampler.training(np.array([len(each.words) for each in self.train]), epoch)

    def valid_batches(self) -> list[Draw]:
        return self.sampler.validation(np.array([len(each.words) for each in self.valid]))

    def loss(self, model: nn.Module, batch: Draw, step: int | None) -> Loss:
        part = self.valid if step is None else self.train
        sentences = [part[index] for index in batch.indices]
        scores = model([sentence.words for sentence in sentences]).float()
        labels = torch.tensor(
            [self.tags.get(tag, _UNSEEN) for each in sentences for tag in each.tags], device=scores.device
        )
        total = (
            nn.functional.cross_entropy(scores, labels, ignore_index=_UNSEEN, reduction="sum") * batch.counts
        )
        correct = (scores.argmax(1) == labels).sum() * batch.counts
        count = len(labels) * batch.counts
        return Loss(
            total,
            count,
            {"accuracy": Metric(100 * correct, count, higher_is_better=True)},
            {self.work_unit: count},
        )

    def describe(self, batch: Draw) -> str:
        return ", ".join(self.train[index].place for index in batch.indices)
