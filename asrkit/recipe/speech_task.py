"""Speech recognition as a task for the trainer."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.errors import AsrkitError, some
from asrkit.core.settings import flatten
from asrkit.data.augmentation import AugmentConfig
from asrkit.data.batching import Batch, BatchConfig, Batches, plan_batches
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.utterances import Utterance
from asrkit.lang.directory import Lang
from asrkit.lang.token_lm_files import read_token_lm
from asrkit.lang.transcript_graphs import fewest_frames
from asrkit.losses.sequence import LossConfig, Losses, SequenceLoss
from asrkit.models.acoustic import AcousticModel, ModelConfig
from asrkit.recipe.batch_size import affordable_duration
from asrkit.recipe.data_dir import DataDir, fingerprint
from asrkit.recipe.prepare_config import check_token_set
from asrkit.recipe.trained_model import describe_model
from asrkit.training.ranks import Ranks
from asrkit.training.task import Loss

_log = logging.getLogger(__name__)
_OBJECTIVE = ("loss", "den_scale", "ctc_weight", "ctc_warmup_steps", "learn_p")
"""The settings that say what is minimised, as opposed to how it is computed."""


@dataclass(frozen=True)
class SpeechConfig:
    data_dir: Path = Path("data")
    """What prepare.sh made."""
    tokens: str = "phone"
    """The token set, which prepare.sh must have made: phone, char or bpe_N."""
    p_file: Path | None = None
    """P, as an ARPA file over tokens or as OpenFst text. By default lang_*/P.fst.txt."""
    model: ModelConfig = field(default_factory=ModelConfig)
    objective: LossConfig = field(default_factory=LossConfig)
    batching: BatchConfig = field(default_factory=BatchConfig)
    augmentation: AugmentConfig = field(default_factory=AugmentConfig)

    def __post_init__(self) -> None:
        check_token_set(self.tokens)
        if self.p_file and self.objective.learn_p:
            raise AsrkitError("p_file and learn_p both give P. Keep one.")


class _ModelWithLoss(nn.Module):
    """One forward pass for DistributedDataParallel, since the loss can have parameters too."""

    def __init__(self, acoustic: AcousticModel, loss: SequenceLoss) -> None:
        super().__init__()
        self.acoustic, self.loss = acoustic, loss

    def forward(
        self, batch: Batch, words: Sequence[np.ndarray], step: int | None
    ) -> tuple[Losses, Tensor, float]:
        log_probs, lengths = self.acoustic(batch.features, batch.lengths)
        started = time.perf_counter()
        losses = self.loss(log_probs, lengths, words, step)
        return losses, lengths, time.perf_counter() - started


class _Examples:
    """The utterances of some sets that are long enough for their transcripts, with those as word ids."""

    def __init__(self, data: DataDir, names: Sequence[str], lang: Lang, model: AcousticModel) -> None:
        utterances = data.utterances(names)
        words = [lang.encode(utterance.text) for utterance in utterances]
        chunks = (lang.spellings.graphs(words[i : i + 1000]) for i in range(0, len(words), 1000))
        needed = np.concatenate([np.empty(0, np.int64), *map(fewest_frames, chunks)])
        frames = np.array([utterance.frames for utterance in utterances], np.int64)
        available = model.encoder.output_lengths(torch.from_numpy(frames)).numpy()
        fits, title = needed <= available, ", ".join(names)
        if not fits.any():
            raise AsrkitError(
                f"every utterance of {title} is too short for its transcript. Check the text and the audio."
            )
        if len(short := np.flatnonzero(~fits)):
            ids = (utterances[i].id for i in short)
            _log.warning(
                f"left out {len(short)} utterance(s) of {title}, too short for their transcripts: {some(ids)}"
            )
        for i in short:
            _log.debug(
                f"{utterances[i].id} has {available[i]} output frames, and its transcript needs {needed[i]}"
            )
        self.utterances: list[Utterance] = [utterance for utterance, kept in zip(utterances, fits) if kept]
        self.words = [each for each, kept in zip(words, fits) if kept]
        self.frames = frames[fits]
        version = fingerprint([(u.id, u.frames, lang.normalizer(u.text)) for u in utterances])
        self.description = (
            f"{title}: {len(utterances):,} utterances, {frames.sum() * FRAME_SHIFT / 3600:.2f} h ({version})"
        )


class SpeechTask:
    work_unit = "audio-s"

    def __init__(self, config: SpeechConfig, ranks: Ranks, seed: int) -> None:
        self.config, self.ranks, self.seed = config, ranks, seed
        data = DataDir(config.data_dir)
        sets, features, folder = data.sets(), data.feature_config(), data.lang_folder(config.tokens)
        lang, objective = Lang.load(folder), config.objective
        lm = None
        if objective.loss == "mmi" and not objective.learn_p:
            lm = read_token_lm(config.p_file or data.require(folder / "P.fst.txt", 3), lang.tokens)

        torch.manual_seed(seed)
        self.acoustic = AcousticModel(config.model, features.num_mel_bins, len(lang.tokens))
        loss = SequenceLoss(objective, lang.spellings, len(lang.tokens), lm)
        self.model: nn.Module = _ModelWithLoss(self.acoustic, loss).to(ranks.device)
        self.width = self.acoustic.encoder.output_dim
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        _log.info(
            f"{parameters:,} parameters: {config.model.model_type}, {len(lang.tokens)} tokens, {objective.loss}"
        )
        self.train, self.valid = (
            _Examples(data, names, lang, self.acoustic) for names in (sets.train, sets.tuning)
        )
        self.batching = config.batching
        if not (self.batching.max_duration or self.batching.batch_size):
            seconds = affordable_duration(self.acoustic, features.num_mel_bins, self.train.frames, ranks)
            self.batching = dataclasses.replace(self.batching, max_duration=seconds)
            _log.info(f"batches of up to {seconds:.0f} s a rank; --max-duration sets another size")
        _log.info(f"training on {self.train.description}\nvalidating on {self.valid.description}")

        self.metadata = describe_model(config.model, features, config.tokens, lang.tokens, lm)
        self.identity = {
            **flatten(config.model),
            **flatten(features),
            **{key: getattr(objective, key) for key in _OBJECTIVE},
            "tokens": f"{len(lang.tokens)} of {config.tokens} ({fingerprint(lang.tokens)})",
            "P": fingerprint(*(array.tolist() for array in (lm.label, lm.target, lm.weight))) if lm else None,
            "pronunciations": fingerprint(
                lang.silence,
                [lang.lexicon[lang.words[word]] for word in np.unique(np.concatenate(self.train.words))],
            ),
            "training data": self.train.description,
            "validation data": self.valid.description,
        }

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [
            p
            for name, p in self.acoustic.encoder.named_parameters()
            if p.dim() == 2 and not name.startswith("embed")
        ]

    def train_batches(self, epoch: int) -> Batches:
        rank, size, seed = self.ranks.rank, self.ranks.world_size, (self.seed, epoch)
        groups = plan_batches(self.train.frames, self.batching, size, np.random.default_rng(seed))
        return Batches(self.train.utterances, groups, rank, size, self.config.augmentation, seed)

    def valid_batches(self) -> Batches:
        groups = plan_batches(self.valid.frames, self.batching, self.ranks.world_size)
        return Batches(self.valid.utterances, groups, self.ranks.rank, self.ranks.world_size)

    def loss(self, model: nn.Module, batch: Batch, step: int | None) -> Loss:
        examples, device = self.valid if step is None else self.train, self.ranks.device
        words = [examples.words[index] for index in batch.indices.tolist()]
        losses, lengths, seconds = model(
            batch._replace(features=batch.features.to(device, non_blocking=True)), words, step
        )
        # Stretching can leave too few frames for a transcript, and a P without back-off can forbid one.
        impossible = losses.total.isinf() & batch.counts
        kept = losses.total.isfinite() & batch.counts
        if device.type == "cpu" and impossible.any():
            _log.debug(
                f"no path for {some(examples.utterances[index].id for index in batch.indices[impossible])}"
            )

        def summed(values: Tensor) -> Tensor:
            return torch.where(kept, values, 0).sum()

        tallies: dict[str, Any] = {
            self.work_unit: float(examples.frames[batch.indices.numpy()].sum()) * FRAME_SHIFT * batch.counts,
            "utterances without a path left out": impossible.sum(),
            "utterances with NaN outputs left out": (losses.total.isnan() & batch.counts).sum(),
        }
        if device.type == "cpu":  # on a GPU, the host's clock would time only the launches
            tallies["time: in the loss"] = seconds
        parts = {
            name: summed(values) for name, values in losses.parts.items() if self.config.objective.ctc_weight
        }
        return Loss(summed(losses.total), summed(lengths.to(device, non_blocking=True)), parts, tallies)
