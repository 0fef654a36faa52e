"""A teacher's outputs on a training set, reduced to their principal components and kept on disk.

They are written a shard at a time, so ranks share the work, and a killed run goes on where it was.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import named_fingerprint
from asrkit.core.locking import locked_folder
from asrkit.core.progress import progress
from asrkit.data.speed_copies import original_id
from asrkit.data.utterances import Utterance
from asrkit.recipe.train.distillation.teacher import Teacher, TeacherConfig
from asrkit.training.ranks import Ranks

_SHARD_UTTERANCES = 128
_FITTED_UTTERANCES = 64
_LEAST_VARIANCE = 1e-6
"""Of a component, as a share of the first one's. Whitening must not blow up what is only rounding."""
_log = logging.getLogger(__name__)


def _whitening(outputs: np.ndarray, dims: int) -> np.ndarray:
    """Return [width + 1, dims], weights and then a bias, that map [frames, width] to components of variance 1."""
    mean = outputs.mean(0, dtype=np.float64)
    centred = outputs - mean
    variances, axes = np.linalg.eigh(centred.T @ centred / len(outputs))
    variances = variances[::-1][:dims]
    weights = axes[:, ::-1][:, :dims] / np.sqrt(variances + _LEAST_VARIANCE * variances[0] + 1e-20)
    return np.vstack([weights, -mean @ weights])


def _make_once(folder: Path, write: Callable[[Path], None]) -> None:
    """Have `write` fill `folder` unless it exists. Whoever comes second waits for the first."""
    if folder.is_dir():
        return
    with locked_folder(folder, wait_seconds=math.inf, beside=True):
        if not folder.is_dir():
            with atomic_path(folder) as partial:
                partial.mkdir()
                write(partial)


class TeacherStore:
    def __init__(
        self,
        config: TeacherConfig,
        utterances: Sequence[Utterance],
        cache: Path,
        ranks: Ranks,
        fill: bool = True,
    ) -> None:
        """`utterances` must have their audio. A speed copy takes the outputs of its original."""
        teacher = Teacher(config, ranks.device)
        self.dims = min(config.teacher_dims, teacher.width)
        self._number_of: dict[str, int] = {}
        originals: list[int] = []
        sizes = []
        for index, utterance in enumerate(utterances):
            if self._number_of.setdefault(original_id(utterance.id), len(originals)) == len(originals):
                originals.append(index)
                sizes.append((utterance.id, utterance.frames))
        self.version = named_fingerprint(
            teacher=teacher.version, layer=config.teacher_layer, dims=self.dims, utterances=sizes
        )
        self._folder = cache / f"teacher-{self.version}"
        if fill:
            self._fill(lambda number: teacher(utterances[originals[number]]), teacher.name, ranks)

    def _fill(self, output_of: Callable[[int], np.ndarray], name: str, ranks: Ranks) -> None:
        count = len(self._number_of)
        shards = np.arange(math.ceil(count / _SHARD_UTTERANCES))
        own_first = np.roll(shards, -ranks.rank * len(shards) // ranks.world_size).tolist()
        missing = [shard for shard in own_first if not (self._folder / str(shard)).is_dir()]
        if not missing:
            return
        _log.info(f"running {name} on the training set, once, into {self._folder}")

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
