"""What a batch's result adds to the figures of training and of validation."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from asrkit.core.errors import some
from asrkit.data.batches.batching import Batch
from asrkit.data.features import FRAME_SHIFT
from asrkit.models.layers.masking import valid_frames
from asrkit.recipe.train.examples import Examples
from asrkit.recipe.train.training_model import Step
from asrkit.training.task import Loss, Metric

WORK_UNIT = "audio-s"
_log = logging.getLogger(__name__)


def _sums(result: Step, counted: Tensor | bool, further: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return sums over the `counted` utterances whose loss is finite, and the numbers of the others.

    They are taken as rows of one matrix, since a GPU would need several launches for each by itself.
    """
    losses = result.losses.total
    frames = result.lengths.double().to(losses.device, non_blocking=True)
    rows = {"loss": losses, "frames": frames, **further}
    # Stretching can leave too few frames for a transcript, and a P without back-off can forbid one.
    faults = torch.stack([losses.isinf(), losses.isnan()])
    values = torch.stack([row.double() for row in rows.values()]).masked_fill(faults.any(0), 0)
    totals = (torch.cat([values, faults.double()]) * counted).sum(1)
    return dict(zip([*rows, "impossible", "NaN"], totals.unbind()))


def _loss(result: Step, batch: Batch, examples: Examples, further: Mapping[str, Tensor]) -> Loss:
    losses, parts = result.losses
    per_frame = {**(parts if len(parts) > 1 else {}), **further}
    sums = _sums(result, batch.counts, per_frame)
    seconds = float(examples.frames[batch.indices.numpy()].sum()) * FRAME_SHIFT
    tallies: dict[str, Any] = {
        WORK_UNIT: seconds if batch.counts else 0.0,
        "utterances without a path left out": sums["impossible"],
        "utterances with NaN outputs left out": sums["NaN"],
    }
    if losses.is_cpu:  # on a GPU, the host's clock would time only the launches
        tallies["time: in the loss"] = result.loss_seconds
        if sums["impossible"]:
            ids = [examples.utterances[index].id for index in batch.indices[losses.isinf()]]
            _log.debug(f"no path for {some(ids)}")
    metrics = {name: Metric(sums[name], sums["frames"]) for name in per_frame}
    return Loss(sums["loss"], sums["frames"], metrics, tallies)


def training_loss(result: Step, batch: Batch, examples: Examples) -> Loss:
    """`batch` must be on the device."""
    loss = _loss(result, batch, examples, {})
    room = batch.features.shape[0] * batch.features.shape[1]
    padding = Metric(room - int(batch.lengths.sum()), room) if batch.counts else Metric(0, 0)
    picture = batch.features[0, : batch.lengths[0]].T
    return Loss(
        loss.total, loss.count, {**loss.metrics, "padding": padding}, loss.tallies, {"features": picture}
    )


def rows_by_set(batch: Batch, examples: Examples) -> dict[str, list[int]]:
    """Return the rows that count for each set, under the suffix of its figures' names. One set alone has none."""
    if len(examples.set_names) == 1:
        return {}
    numbers = examples.set_numbers[batch.indices.numpy()].tolist() if batch.counts else []
    return {
        f"/{name}": [row for row, own in enumerate(numbers) if own == number]
        for number, name in enumerate(examples.set_names)
    }


def validation_loss(
    result: Step, batch: Batch, examples: Examples, error_rates: Mapping[str, Metric], shown: str
) -> Loss:
    is_blank = (result.log_probs.argmax(2) == 0) & valid_frames(result.lengths, result.log_probs)
    loss = _loss(result, batch, examples, {"blank": is_blank.sum(1)})
    metrics = {**loss.metrics, **error_rates}
    for suffix, rows in rows_by_set(batch, examples).items():
        counted = torch.zeros(len(batch.indices)).index_fill(0, torch.tensor(rows, dtype=torch.int64), 1)
        sums = _sums(result, counted.to(loss.total.device, non_blocking=True), {})
        metrics[f"loss{suffix}"] = Metric(sums["loss"], sums["frames"])
    return Loss(loss.total, loss.count, metrics, loss.tallies, {"transcripts": shown} if shown else {})
