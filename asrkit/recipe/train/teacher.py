"""Distillation with --teacher: a layer of the new model learns to predict a trained encoder's output, frame by frame.

The teacher runs once over the training set. Its outputs are reduced to their whitened principal components and
cached in shards, so that the ranks share the work and a killed run goes on where it stopped.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.locking import locked_folder
from asrkit.core.progress import progress
from asrkit.core.settings import bounded
from asrkit.data.batching import FeatureLoader, collate
from asrkit.data.data_dir import DataDir
from asrkit.data.speed_copies import original_id
from asrkit.data.utterances import Utterance
from asrkit.inference.model import Model
from asrkit.losses.head import ModelOutput
from asrkit.models.acoustic import AcousticModel, ModelConfig
from asrkit.models.encoders.huggingface import HuggingFaceConfig
from asrkit.models.layers.masking import valid_frames
from asrkit.recipe.train.adapting import load_initial_model, weights_checksum
from asrkit.training.optim.optimization import prefers_bfloat16
from asrkit.training.ranks import Ranks

_SHARD_UTTERANCES = 128
_FITTED_UTTERANCES = 64
_LEAST_VARIANCE = 1e-6
"""A floor on a component's variance, relative to the first's, so that whitening does not amplify rounding noise."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TeacherConfig:
    ONLY_WITH: ClassVar[dict[str, tuple[str, ...]]] = {
        "--teacher": ("teacher_layer", "teacher_dims", "teacher_weight")
    }

    teacher: Path | None = None
    """A model to distil, of any kind that --init-from takes. Its tokens, features and frame rate may differ from the
    new model's. It runs once on the training set, and its outputs are cached in the data folder."""
    teacher_layer: int | None = bounded(None, 1)
    """For a Hugging Face teacher: distil this layer's output, not the last layer's."""
    teacher_dims: int = bounded(64, 1)
    """Keep this many principal components of the teacher's output. Each takes 0.36 MB per hour at 50 Hz."""
    teacher_weight: float = bounded(0.5, 0, above=True)
    """The weight of the distillation loss, a mean squared error per frame that starts at 1."""


def _first_layers(model: Model, count: int) -> ModelConfig:
    """Return the model's architecture without the layers after the first `count`."""
    config = model.network.config
    if not isinstance(config.encoder, HuggingFaceConfig):
        raise AsrkitError(f"{model.name} is no Hugging Face model, so only its last layer can be taken.")
    if not any(f"layers.{count - 1}." in name for name in model.network.weights):
        raise AsrkitError(f"{model.name} has fewer than {count} layers. Choose an earlier one.")
    return dataclasses.replace(config, encoder=dataclasses.replace(config.encoder, num_encoder_layers=count))


class Teacher:
    def __init__(self, config: TeacherConfig, device: torch.device) -> None:
        assert config.teacher is not None
        initial = load_initial_model(config.teacher)
        model = (
            _first_layers(initial, config.teacher_layer) if config.teacher_layer else initial.network.config
        )
        with torch.random.fork_rng([]):
            self._network = AcousticModel(model, initial.features.size, num_classes=1)
        weights = self._network.state_dict()
        for name, weight in weights.items():
            if not name.startswith("output."):
                weight.copy_(initial.network.weights[f"acoustic.{name}"])
        self._network.to(device).eval()
        self._device = device
        self._in_bfloat16 = prefers_bfloat16(device)
        self._loader = FeatureLoader(initial.features, on_the_fly=True)
        self.name = initial.name
        self.width: int = self._network.encoder.output_dim
        self.version = weights_checksum(initial)

    @torch.inference_mode()
    def __call__(self, utterance: Utterance) -> np.ndarray:
        """Return [frames, width]."""
        features = torch.from_numpy(self._loader(utterance))[None].to(self._device)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._in_bfloat16):
            encoded, _ = self._network.encode(features, torch.tensor([features.shape[1]]))
        return encoded[0].float().cpu().numpy()


class TeacherOutputs(NamedTuple):
    frames: Tensor
    """[batch, the teacher's frames, dims]."""
    lengths: Tensor

    @classmethod
    def of(cls, outputs: Sequence[np.ndarray]) -> TeacherOutputs:
        return cls(*collate(outputs))

    def interpolate(self, lengths: Tensor, like: Tensor) -> Tensor:
        """Return [batch, frames of `like`, dims], with each row interpolated to its length in `lengths`.

        That makes up for a different frame rate, speed perturbation and time stretching alike.
        """
        device = like.device
        own = self.lengths.to(device, non_blocking=True)[:, None]
        middles = torch.arange(like.shape[1], device=device) + 0.5
        at = middles * own / lengths.to(device, non_blocking=True)[:, None] - 0.5
        at = torch.minimum(at.clamp(min=0), own - 1)
        before = at.long()
        after = torch.minimum(before + 1, own - 1)
        rows = torch.arange(len(own), device=device)[:, None]
        frames = self.frames.to(device, non_blocking=True)
        return frames[rows, before].lerp(frames[rows, after], (at - before)[:, :, None])


class Student(nn.Module):
    def __init__(self, width: int, dims: int, weight: float) -> None:
        super().__init__()
        self.output = nn.Linear(width, dims)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        self.weight = weight

    def losses(self, output: ModelOutput, targets: TeacherOutputs) -> Tensor:
        """Return each utterance's mean squared error, summed over its frames, [batch]."""
        predicted = self.output(output.encoded).float()
        errors = (predicted - targets.interpolate(output.lengths, predicted)).square().mean(2)
        return (errors * valid_frames(output.lengths, predicted)).sum(1)


def _whitening(outputs: np.ndarray, dims: int) -> np.ndarray:
    """Return [width + 1, dims], weights and then a bias, that map [frames, width] to components of variance 1."""
    mean = outputs.mean(0, dtype=np.float64)
    centred = outputs - mean
    variances, axes = np.linalg.eigh(centred.T @ centred / len(outputs))
    variances = variances[::-1][:dims]
    weights = axes[:, ::-1][:, :dims] / np.sqrt(variances + _LEAST_VARIANCE * variances[0] + 1e-20)
    return np.vstack([weights, -mean @ weights])


def _make_once(folder: Path, write: Callable[[Path], None]) -> None:
    """Call `write` to fill `folder` unless it exists. A second rank waits for the first."""
    if folder.is_dir():
        return
    with locked_folder(folder, wait_seconds=math.inf, beside=True):
        if not folder.is_dir():
            with atomic_path(folder) as partial:
                partial.mkdir()
                write(partial)


class TeacherStore:
    """The teacher's outputs for each training utterance. `fill` must be called before one is read."""

    def __init__(
        self, config: TeacherConfig, utterances: Sequence[Utterance], cache: Path, ranks: Ranks
    ) -> None:
        """`utterances` must have their audio. A speed-perturbed copy gets the outputs of its original."""
        teacher = Teacher(config, ranks.device)
        self._teacher: Teacher | None = teacher
        self._utterances = utterances
        self._ranks = ranks
        self._weight = config.teacher_weight
        self.dims = min(config.teacher_dims, teacher.width)
        self._number_of: dict[str, int] = {}
        self._originals: list[int] = []
        sizes = []
        for index, utterance in enumerate(utterances):
            if self._number_of.setdefault(original_id(utterance.id), len(self._originals)) == len(
                self._originals
            ):
                self._originals.append(index)
                sizes.append((utterance.id, utterance.frames))
        self.version = fingerprint(
            teacher=teacher.version, layer=config.teacher_layer, dims=self.dims, utterances=sizes
        )
        self._folder = cache / f"teacher-{self.version}"

    def make_student(self, width: int) -> Student:
        return Student(width, self.dims, self._weight)

    def fill(self) -> None:
        """Compute the shards that are missing, and free the teacher's network."""
        teacher = self._teacher
        self._teacher = None
        if teacher is None:
            return
        ranks = self._ranks
        count = len(self._number_of)
        shards = np.arange(math.ceil(count / _SHARD_UTTERANCES))
        own_first = np.roll(shards, -ranks.rank * len(shards) // ranks.world_size).tolist()
        missing = [shard for shard in own_first if not (self._folder / str(shard)).is_dir()]
        if not missing:
            return
        _log.info(f"running {teacher.name} on the training set, once, into {self._folder}")

        def output_of(number: int) -> np.ndarray:
            return teacher(self._utterances[self._originals[number]])

        def write_whitening(folder: Path) -> None:
            numbers = range(0, count, math.ceil(count / _FITTED_UTTERANCES))
            outputs = np.concatenate([output_of(number) for number in numbers])
            np.save(folder / "matrix.npy", _whitening(outputs, self.dims))

        _make_once(self._folder / "whitening", write_whitening)
        matrix = self._read("whitening/matrix.npy")

        def write_shard(shard: int, folder: Path) -> None:
            numbers = range(count)[shard * _SHARD_UTTERANCES :][:_SHARD_UTTERANCES]
            rows = [output_of(number) @ matrix[:-1] + matrix[-1] for number in numbers]
            np.save(folder / "frames.npy", np.concatenate(rows).astype(np.float16))
            np.save(folder / "bounds.npy", np.cumsum([0, *map(len, rows)]))

        for shard in progress(missing, "teacher", unit="shards"):
            _make_once(self._folder / str(shard), functools.partial(write_shard, shard))

    def _read(self, name: str) -> np.ndarray:
        try:
            return np.load(self._folder / name, "r")
        except (FileNotFoundError, ValueError, EOFError):
            raise AsrkitError(f"{self._folder} is damaged. Delete it, and it will be made again.") from None

    def __getitem__(self, utterance: Utterance) -> np.ndarray:
        """Return [frames, dims], at the teacher's frame rate."""
        shard, row = divmod(self._number_of[original_id(utterance.id)], _SHARD_UTTERANCES)
        first, last = self._read(f"{shard}/bounds.npy")[row : row + 2]
        frames = np.array(self._read(f"{shard}/frames.npy")[first:last])
        return frames if utterance.splice is None else utterance.splice.of_frames(frames)


def open_teacher(config: TeacherConfig, data: DataDir, ranks: Ranks) -> TeacherStore | None:
    """Return the store of `--teacher` for the training sets, if there is a teacher. Nothing is computed yet."""
    if config.teacher is None:
        return None
    return TeacherStore(config, data.utterances(data.sets().train, with_audio=True), data.cache_folder, ranks)
