"""The output of an open encoder's frozen layers, computed once and kept in the data's cache.

Copy 0 of an utterance is clean. Each further copy has had the run's augmentation, with one draw, before those layers.
The frames are in bfloat16, in shards, so that the ranks share the work and a killed run goes on where it stopped.
A shard replaces the one that other layers or other audio gave, so the cache does not grow from run to run.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import resource
import shutil
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from asrkit.core.cache import cached
from asrkit.core.checkpoint import sample_checksum
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint
from asrkit.core.mapped_arrays import map_arrays, save_arrays
from asrkit.core.progress import progress, readable_size
from asrkit.core.settings import flatten
from asrkit.data.batching import BatchConfig, Batches, FeatureLoader, plan_batches
from asrkit.data.utterances import Utterance
from asrkit.models.encoders.open_encoder import OpenEncoder
from asrkit.recipe.train.adapting import ENCODER
from asrkit.recipe.train.model_setup import StartingPoint
from asrkit.recipe.train.speech_config import SpeechConfig
from asrkit.training import Ranks

_SHARD_UTTERANCES = 512
_BATCHES = BatchConfig(max_duration=45)
_FREE_SHARE = 0.8
_log = logging.getLogger(__name__)


class FrozenLayers:
    """The initial model's front end and frozen layers, apart from the model in training."""

    def __init__(self, start: StartingPoint, device: torch.device) -> None:
        assert start.initial is not None
        config = dataclasses.replace(
            start.model.encoder, num_encoder_layers=start.freezing.frozen_layers, upsampling=None
        )
        with torch.random.fork_rng([]):
            self._encoder: OpenEncoder = config.build(start.features.size)
        initial = start.initial.network.weights
        weights = {name: initial[ENCODER + name] for name in self._encoder.state_dict()}
        self._encoder.load_state_dict(weights, assign=True)
        self._device = device
        self.version = fingerprint(sample_checksum(weights), flatten(start.features))
        self.bytes_per_input_frame = 2 * self._encoder.width / self._encoder.stride

    @functools.cached_property
    def _dtype(self) -> torch.dtype:
        return self._encoder.float().quicken(self._device)

    def __call__(self, features: Tensor, lengths: Tensor) -> list[Tensor]:
        """Return each utterance's [frames, width], in bfloat16 on the host."""
        dtype = self._dtype
        with torch.inference_mode(), torch.autocast(self._device.type, dtype, dtype != torch.float32):
            x, lengths = self._encoder.encode_layers(features.to(self._device), lengths)
        return [row[:length] for row, length in zip(x.bfloat16().cpu(), lengths.tolist())]


def _check_space(folder: Path, size: float) -> None:
    """Raise unless `folder` can grow to `size` bytes, with room to spare for checkpoints."""
    missing = size - sum(path.stat().st_size for path in folder.glob("[0-9]*.npz"))
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    if missing > _FREE_SHARE * free:
        raise AsrkitError(
            f"the frozen layers' output needs {readable_size(missing)} in {folder}, whose disk has "
            f"{readable_size(free)} free. Free some space, or lower --kept-copies; with 0, "
            "those layers run in every epoch."
        )


class KeptFrames:
    """The frames of some sets. `fill` must be called before any are read."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        copies: int,
        speech: SpeechConfig,
        loader: FeatureLoader,
        folder: Path,
    ) -> None:
        self.copies = copies
        self._utterances = utterances
        self._speech = speech
        self._folder = folder
        self._loader = dataclasses.replace(loader, on_device=False)
        self._numbers = {(each.id, each.frames): number for number, each in enumerate(utterances)}
        self._shards: dict[tuple[int, int], dict[str, np.ndarray]] = {}

    def fill(self, layers: FrozenLayers, ranks: Ranks) -> None:
        """Compute the missing shards, and memory-map all. Each rank starts at another shard."""
        folder = self._folder
        count = math.ceil(len(self._utterances) / _SHARD_UTTERANCES)
        first = ranks.rank * count // ranks.world_size
        size = self.copies * layers.bytes_per_input_frame * sum(frames for _, frames in self._numbers)
        _log.info(f"the frozen layers run once, and their output, {readable_size(size)}, is kept in {folder}")
        _check_space(folder, size)
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # each mapped shard holds a descriptor
        with suppress(ValueError, OSError):  # macOS refuses its own hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        speech = self._speech
        augmentation = list(map(flatten, (speech.augmentation, speech.noise, speech.conditions)))
        for shard in progress([*range(first, count), *range(first)], "frozen layers", unit="shards"):
            numbers = range(len(self._utterances))[shard * _SHARD_UTTERANCES :][:_SHARD_UTTERANCES]
            utterances = [self._utterances[number] for number in numbers]
            contents = [(each.frames, each.checksum()) for each in utterances]
            for copy in range(self.copies):
                inputs = {
                    "layers": layers.version,
                    "contents": contents,
                    "augmentation": augmentation if copy else None,
                }
                write = functools.partial(self._write_shard, layers, utterances, copy, shard)
                path = cached(folder / f"{copy}-{shard}.npz", inputs, write, False, zipfile.is_zipfile)
                try:
                    self._shards[copy, shard] = map_arrays(path)
                except (zipfile.BadZipFile, ValueError, EOFError):
                    raise AsrkitError(f"{path} is damaged. Delete it, and it will be made again.") from None

    def _write_shard(
        self, layers: FrozenLayers, utterances: Sequence[Utterance], copy: int, shard: int, path: Path
    ) -> None:
        frames = np.array([each.frames for each in utterances])
        augmentation = self._speech.augmentation
        # A copy has one tempo, so that a batch of it needs no more padding than a clean one.
        tempo = 1 + augmentation.time_stretch * (-1) ** copy / max(1, math.ceil(copy / 2))
        batches = Batches(
            utterances,
            self._loader,
            plan_batches(frames, _BATCHES, 1),
            augmentation=augmentation if copy else None,
            seed=(copy, shard),
            tempos=np.full(len(frames), tempo),
        )
        rows: dict[int, Tensor] = {}
        for batch in batches:
            rows.update(zip(batch.indices.tolist(), layers(batch.features, batch.lengths)))
        ordered = [rows[index] for index in range(len(rows))]
        bits = torch.cat(ordered).view(torch.int16).numpy()
        save_arrays(path, {"bits": bits, "bounds": np.cumsum([0, *map(len, ordered)])})

    def read(self, utterance: Utterance, copy: int) -> np.ndarray:
        """Return [frames, width] in float32."""
        shard, row = divmod(self._numbers[utterance.id, utterance.frames], _SHARD_UTTERANCES)
        arrays = self._shards[copy % self.copies, shard]
        first, last = arrays["bounds"][row : row + 2]
        return (arrays["bits"][first:last].astype(np.int32) << 16).view(np.float32)
