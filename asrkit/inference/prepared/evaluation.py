"""A run's model with a decoding method, and with the scales that were given or else tuned."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from asrkit.core.compute.devices import choose_device
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import fingerprint, named_fingerprint
from asrkit.core.settings import bounded, flatten
from asrkit.data.batches.batching import BatchConfig
from asrkit.data.batches.loader import FeatureLoader
from asrkit.data.data_dir import DataDir
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.utterances import Utterance
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.timed.calibration import fit_calibration
from asrkit.inference.loading.runs import data_dir_of, load_run
from asrkit.inference.loading.trained_model import TrainedModel
from asrkit.inference.prepared.calibrating import JudgedWords
from asrkit.inference.prepared.methods import DecodingMethod, MethodConfig
from asrkit.inference.prepared.phrase_scale import tune_phrase_scale
from asrkit.inference.prepared.tuned_scales import TUNED, keep_scales, kept_scales, tune_pipeline
from asrkit.lang.lexicon.speller import Speller
from asrkit.lang.text.normalization import RULES, Normalizer

_QUICK_TUNING_FRAMES = 60_000
"""With more frames of features than this, the search's scales are ranked with a narrower beam."""
_MOST_TUNING_FRAMES = 400_000
"""A larger tuning set is thinned out evenly to about this many, some 70 minutes."""
_NAMED_SCALES = (
    "lm_scale",
    "blank_penalty",
    "word_penalty",
    "rescoring_scale",
    "rescoring_penalty",
    "attention_scale",
    "neural_scale",
    "internal_lm_scale",
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SystemConfig:
    """Which model decodes, and how."""

    epoch: str = "last"
    """A number, best (by the validation figure that training watched) or last."""
    avg: int = bounded(1, 1)
    """Average the weights of this many epochs, ending with that one."""
    data_dir: Path | None = None
    """What prepare.sh made. If none is named, what the run was trained on."""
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
    scorer_scales: tuple[str, ...] = ()
    """The factors on the scores of plugins, each as NAME=FACTOR."""
    max_duration: float = bounded(200.0, 0, above=True)
    """Seconds of audio in a batch."""
    batch_size: int | None = bounded(None, 1)
    """Utterances in a batch, in place of max_duration."""
    neural_scale: float | None = bounded(None, 0)
    """How much of rescoring_scale goes to the neural LM, and not to the n-gram."""
    internal_lm_scale: float | None = bounded(None, 0)
    """How much of a transducer's own LM is taken from its scores, to make room for the graph's."""
    chunk_ms: int | None = bounded(None, 1)
    """Run a streaming model as it would run live, on chunks of up to this many milliseconds."""
    phrase_scale: float | None = bounded(None, 0)
    """The bonus for each token of a listed phrase."""
    num_threads: int | None = bounded(None, 1, 4096)
    """For the network and the search. By default, one for each core."""


def _given_scales(config: SystemConfig, pipeline: Pipeline) -> dict[str, float]:
    scales = {name: getattr(config, name) for name in _NAMED_SCALES if getattr(config, name) is not None}
    for entry in config.scorer_scales:
        name, _, factor = entry.partition("=")
        if f"{name}_scale" not in pipeline.scorer_scale_names:
            raise AsrkitError(
                f'--scorer-scales: no scorer in use adds a score called "{name}". See --scorers.'
            )
        try:
            scales[f"{name}_scale"] = float(factor)
        except ValueError:
            scales[f"{name}_scale"] = math.nan
        if not math.isfinite(scales[f"{name}_scale"]):
            raise AsrkitError(f'--scorer-scales: "{entry}" has no factor. Write it as: {name}=0.5')
    return scales


def _as_flag(name: str, value: float) -> str:
    if name in _NAMED_SCALES:
        return f"--{name.replace('_', '-')} {value:g}"
    return f"--scorer-scales {name.removesuffix('_scale')}={value:g}"


class System:
    def __init__(self, config: SystemConfig, strict_device: bool = False) -> None:
        """With `strict_device`, a GPU that torch cannot use is an error and not a warning."""
        self.config = config
        if config.num_threads:
            torch.set_num_threads(config.num_threads)
        device = choose_device(strict=strict_device)
        self.model, model_name = load_run(config.exp_dir, config.epoch, config.avg, device)
        self.data = DataDir(config.data_dir or data_dir_of(self.model, config.exp_dir))
        self.sets = self.data.sets()
        self.lang_dir = self.data.lang_folder(self.model.token_set)
        if not self.model.own_features:
            self.model.check_features(self.data.feature_config(), self.data.feature_settings_path)
        self.method = DecodingMethod(config.decoding, self.model, self.data)

        parts = [model_name, self.method.name, *config.decoding.scorers]
        if config.decoding.neural_lm and "neural" not in parts:
            parts.append("neural")
        if config.decoding.prefix_beam:
            parts.append(f"prefix-{config.decoding.prefix_beam}")
        if config.chunk_ms:
            parts.append(f"{self._checked_chunk_ms(config.chunk_ms)}ms")
        self.folder = config.exp_dir / "decode" / "-".join(parts)

    def _checked_chunk_ms(self, asked: int) -> int:
        if self.method.scorer_names or self.config.decoding.prefix_beam:
            raise AsrkitError(
                "a stream has no second pass and no prefix search. Leave those out, or --chunk-ms."
            )
        used = round(1000 * FRAME_SHIFT * self.model.chunk_frames(asked))
        if used != asked:
            _log.info(f"chunks have {used} ms, the most that the model's frames fill of {asked}")
        return used

    def utterances(self, names: Sequence[str]) -> Sequence[Utterance]:
        return self.data.utterances(names, with_audio=self.model.own_features)

    @cached_property
    def normalizer(self) -> Normalizer:
        return Normalizer.load(self.lang_dir / RULES)

    @cached_property
    def speller(self) -> Speller:
        speller = Speller.load(self.lang_dir, self.model.token_set)
        self.model.check_tokens(speller.tokens, self.lang_dir / "tokens.txt")
        return speller

    def outputs(
        self,
        utterances: Sequence[Utterance],
        loader: FeatureLoader | None = None,
        model: TrainedModel | None = None,
    ) -> list[NetworkOutput]:
        """Return the network's output for each utterance, with its reference. `model` stands in for the system's."""
        config = self.config
        batching = BatchConfig(None if config.batch_size else config.max_duration, config.batch_size)
        outputs = (model or self.model).run(
            utterances, batching, self.untuned_pipeline.needs_encoder, loader, config.chunk_ms
        )
        return [output._replace(ref=self.normalizer(each.text)) for output, each in zip(outputs, utterances)]

    @cached_property
    def untuned_pipeline(self) -> Pipeline:
        """It has the scales that were given."""
        pipeline = self.method.pipeline()
        return pipeline.with_scales(_given_scales(self.config, pipeline))

    @cached_property
    def version(self) -> str:
        """A fingerprint of all that decides the words, but for the scales."""
        pipeline = self.untuned_pipeline
        return named_fingerprint(
            weights=fingerprint(*(weight.cpu().numpy() for weight in self.model.weights.values())),
            graph=fingerprint(*pipeline.graph.arcs, list(pipeline.graph.words)),
            search=[flatten(pipeline.config), pipeline.prefix_beam, pipeline.num_paths],
            scorers=[self.method.scorer_names, [scorer.version for scorer in pipeline.scorers]],
            normalizer=repr(self.normalizer),
        )

    @cached_property
    def pipeline(self) -> Pipeline:
        """It has every scale. Tuning is kept, and repeated when anything that it depends on has changed."""
        pipeline = self.untuned_pipeline
        names = [*pipeline.search_scale_names, *pipeline.scorer_scale_names]
        if pipeline.given_scales.keys() >= set(names):
            return pipeline

        version = self._tuning_version(pipeline.given_scales)
        chosen = kept_scales(self.folder / TUNED).get(version)
        if chosen is None:
            chosen = tune_pipeline(pipeline, self.tuning_outputs, self._tuning_frames > _QUICK_TUNING_FRAMES)
            keep_scales(self.folder / TUNED, version, chosen)

        flags = " ".join(_as_flag(name, chosen[name]) for name in names)
        sets = ", ".join(self.sets.tuning)
        _log.info(f"chose {flags} on {sets} ({chosen['errors']} errors in {chosen['words']} words)")
        return pipeline.with_scales({name: chosen[name] for name in names})

    @cached_property
    def phrase_scale(self) -> float:
        """It is tuned and kept like the other scales, but only when it is asked for."""
        if self.config.phrase_scale is not None:
            return self.config.phrase_scale
        version = "phrases " + self._tuning_version(self.pipeline.scales)
        chosen = kept_scales(self.folder / TUNED).get(version)
        if chosen is None:
            words = (word for text in self.data.texts(self.sets.train) for word in self.normalizer(text))
            chosen = {
                "phrase_scale": tune_phrase_scale(self.pipeline, self.tuning_outputs, self.speller, words)
            }
            keep_scales(self.folder / TUNED, version, chosen)
        _log.info(f"chose --phrase-scale {chosen['phrase_scale']:g}")
        return chosen["phrase_scale"]

    def calibrated(self, pipeline: Pipeline) -> Pipeline:
        """Return `pipeline` with confidences that fit the tuning set."""
        if pipeline.prefix_beam:  # it makes no lattice
            return pipeline
        outputs = self.tuning_outputs
        results = pipeline.decode_all(outputs, with_lattice=True)
        words = JudgedWords.of(results, outputs, pipeline, self.speller, self.frame_seconds)
        calibration = fit_calibration(words.evidence, words.is_right, pipeline.calibration)
        _log.info(f"{', '.join(self.sets.tuning)}: {words.line(calibration)}")
        return dataclasses.replace(pipeline, fitted_calibration=calibration)

    @property
    def frame_seconds(self) -> float:
        return FRAME_SHIFT * self.model.network.encoder.subsampling

    @cached_property
    def tuning_utterances(self) -> Sequence[Utterance]:
        stride = max(1, math.ceil(self._tuning_frames / _MOST_TUNING_FRAMES))
        return self.utterances(self.sets.tuning)[::stride]

    @cached_property
    def tuning_outputs(self) -> list[NetworkOutput]:
        return self.outputs(self.tuning_utterances)

    @cached_property
    def _tuning_frames(self) -> int:
        return sum(utterance.frames for utterance in self.utterances(self.sets.tuning))

    def _tuning_version(self, given_scales: Mapping[str, float]) -> str:
        return named_fingerprint(
            system=self.version,
            given=given_scales,
            utterances=[(each.id, each.text, each.frames) for each in self.utterances(self.sets.tuning)],
        )
