"""Decoding prepared sets, and choosing the scales on the tuning set."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from asrkit.core.atomic import write_json
from asrkit.core.fingerprint import fingerprint
from asrkit.core.progress import progress
from asrkit.core.settings import bounded, flatten
from asrkit.data.batches.batching import BatchConfig
from asrkit.data.data_dir import DataDir
from asrkit.data.utterances import Utterance
from asrkit.decoding.lattice.nbest import NbestList
from asrkit.decoding.lattice.word_lattice import Lattice, Weights
from asrkit.decoding.search.graph_search import Scales
from asrkit.decoding.tuning import tune_scales
from asrkit.inference.loading.trained_model import load_trained
from asrkit.inference.prepared.methods import Decoder, Heard, MethodConfig
from asrkit.scoring.error_rates import count_errors

T = TypeVar("T", Scales, Weights)
_QUICK_TUNING_FRAMES = 60_000
_MOST_TUNING_FRAMES = 400_000
"""A larger tuning set is thinned out evenly to about this many frames of features, some 70 minutes."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SystemConfig:
    """Which model decodes, and how."""

    epoch: str = "last"
    """A number, best (by the validation figure that training watched) or last."""
    avg: int = bounded(1, 1)
    """Average the weights of this many epochs, ending with that one."""
    data_dir: Path = Path("data")
    """What prepare.sh made."""
    exp_dir: Path = Path("exp")
    """What train.py made. The results go to decode/ in there."""
    decoding: MethodConfig = field(default_factory=MethodConfig)
    lm_scale: float | None = bounded(None, 0)
    """The factor on the graph's log probabilities."""
    blank_penalty: float | None = None
    """Taken from blank's log probability on every frame."""
    word_penalty: float | None = None
    """Taken from a path's score for every word."""
    rescoring_scale: float | None = bounded(None, 0)
    """lm_scale for a second pass."""
    rescoring_penalty: float | None = None
    """word_penalty for a second pass."""
    attention_scale: float | None = bounded(None, 0)
    """The factor on the attention decoder's log probabilities."""
    max_duration: float = bounded(200.0, 0, above=True)
    """Seconds of audio in a batch."""
    batch_size: int | None = bounded(None, 1)
    """Utterances in a batch, in place of max_duration."""


class Evaluation:
    """Utterances with the network's outputs for them, which are computed once for all scales."""

    def __init__(self, utterances: Sequence[Utterance], decoder: Decoder, config: SystemConfig) -> None:
        batching = BatchConfig(None if config.batch_size else config.max_duration, config.batch_size)
        self._decoder, attends = decoder, config.decoding.method == "attention-decoder"
        self.outputs, self._encodings = decoder.model.run(utterances, batching, with_encodings=attends)
        self.references = {utterance.id: decoder.normalizer(utterance.text) for utterance in utterances}

    def candidates(self, lattices: Sequence[Lattice], scales: Scales) -> Sequence[Lattice | NbestList]:
        references = list(self.references.values())
        return self._decoder.candidates(lattices, scales, self.outputs, self._encodings, references)

    def errors(self, heard: Sequence[Heard]) -> int:
        return count_errors(
            self.references, {key: each.words for key, each in zip(self.references, heard)}
        ).errors


class System:
    """A trained model with a method, and with the scales that were given or else chosen."""

    def __init__(self, config: SystemConfig) -> None:
        self.config, self.data = config, DataDir(config.data_dir)
        self.model, name = load_trained(config.exp_dir, config.epoch, config.avg)
        self.data.sets()
        if not self.model.own_features:
            self.model.check_features(self.data.feature_config(), self.data.feature_settings_path)
        prefixes = f"-prefix-{config.decoding.prefix_beam}" * bool(config.decoding.prefix_beam)
        self.folder = config.exp_dir / "decode" / f"{name}-{config.decoding.method}{prefixes}"

    def utterances(self, names: Sequence[str]) -> Sequence[Utterance]:
        return self.data.utterances(names, with_audio=self.model.own_features)

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.model, self.data, self.config.decoding)

    @cached_property
    def _given(self) -> dict[str, float]:
        values = {name: getattr(self.config, name) for name in (*Scales._fields, *Weights._fields)}
        return {name: value for name, value in values.items() if value is not None}

    def _tuned(
        self, start: T, heard_with: Callable[[T], Sequence[Heard]], tuning: Evaluation
    ) -> tuple[T, int]:
        errors = {}
        with progress(None, "tuning", unit="searches") as bar:

            def errors_with(candidate: T) -> int:
                errors[candidate] = tuning.errors(heard_with(candidate))
                bar.update()
                return errors[candidate]

            best = tune_scales(
                errors_with, start, [name for name in self.decoder.tunable if name not in self._given]
            )
            return best, errors[best] if best in errors else errors_with(best)

    def _weights_after(self, scales: Scales) -> Weights:
        given = {name: value for name, value in self._given.items() if name in Weights._fields}
        return Weights(scales.lm_scale, scales.word_penalty)._replace(**given)

    def _tune(self, scales: Scales, utterances: Sequence[Utterance]) -> dict[str, float]:
        decoder = self.decoder
        frames = sum(utterance.frames for utterance in utterances)
        every, quick = max(1, -(-frames // _MOST_TUNING_FRAMES)), frames > _QUICK_TUNING_FRAMES
        tuning = Evaluation(utterances[::every], decoder, self.config)
        scales, errors = self._tuned(scales, lambda each: decoder.search(tuning.outputs, each, quick), tuning)
        weights = self._weights_after(scales)
        if decoder.two_passes:
            candidates = tuning.candidates(decoder.lattices(tuning.outputs, scales), scales)
            weights, errors = self._tuned(weights, lambda each: decoder.choose(candidates, each), tuning)
        words = sum(map(len, tuning.references.values()))
        return {**scales._asdict(), **weights._asdict(), "errors": errors, "words": words}

    @cached_property
    def scales(self) -> tuple[Scales, Weights]:
        """Tuning is kept in tuned.json, and repeated when anything that it depends on has changed."""
        decoder, names = self.decoder, self.data.sets().tuning
        scales = Scales(**{name: value for name, value in self._given.items() if name in Scales._fields})
        if self._given.keys() >= set(decoder.tunable):
            return scales, self._weights_after(scales)
        utterances = self.utterances(names)
        version = fingerprint(
            *(weight.cpu().numpy() for weight in self.model.weights.values()),
            *decoder.graph.arcs,
            decoder.rescorer and decoder.rescorer.folder.name,
            repr(decoder.normalizer),
            [(each.id, each.text, each.frames) for each in utterances],
            flatten(self.config.decoding),
            self._given,
        )
        path = self.folder / "tuned.json"
        try:
            chosen = json.loads(path.read_bytes())[version]
        except (OSError, ValueError, KeyError):
            chosen = self._tune(scales, utterances)
            try:
                write_json(path, {version: chosen})
            except OSError as error:
                _log.warning(
                    f"the scales cannot be kept in {path} ({error.strerror}), and will be chosen again"
                )
        flags = " ".join(f"--{name.replace('_', '-')} {chosen[name]:g}" for name in decoder.tunable)
        _log.info(
            f"chose {flags} on {', '.join(names)} ({chosen['errors']} errors in {chosen['words']} words)"
        )
        return Scales(*map(chosen.get, Scales._fields)), Weights(*map(chosen.get, Weights._fields))
