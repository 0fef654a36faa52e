"""A run's network on the sets of its data/ folder: its outputs, tuned scales, and checks for leaks from training."""

from __future__ import annotations

import dataclasses
import filecmp
import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from asrkit.core.atomic import write_json
from asrkit.core.cache import cached
from asrkit.core.chunk_sizes import FRAME_MS
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import checksum, fingerprint
from asrkit.core.settings import flatten
from asrkit.core.textfile import read_json
from asrkit.core.upgrade import upgrade_tuned_scales
from asrkit.data.batching import FeatureLoader
from asrkit.data.utterances import Utterance, read_manifest
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.timed.calibration import fit_calibration
from asrkit.inference.methods import RunLanguage, ScaleConfig
from asrkit.inference.model_parts import Language
from asrkit.inference.torch_network import TorchNetwork
from asrkit.inference.tuning import CalibrationWords, tune_phrase_scale, tune_pipeline
from asrkit.lang.graphs.fst import Fst

TRAINED_SPLIT = "split.jsonl.gz"
"""In exp/: an imported corpus's split, as it was when the run began."""
_QUICK_TUNING_FRAMES = 60_000
"""A tuning set with more frames than this is searched with a narrower beam."""
_MOST_TUNING_FRAMES = 400_000
"""A larger tuning set is thinned out evenly to about this many frames, which is 70 minutes."""
_log = logging.getLogger(__name__)


def graph_checksum(arcs: Fst, words: Sequence[str]) -> str:
    start, *arrays = arcs
    return checksum([str(start).encode(), *arrays, json.dumps(list(words)).encode()])


def _as_flag(name: str, value: float) -> str:
    if hasattr(ScaleConfig, name):
        return f"--{name.replace('_', '-')} {value:g}"
    return f"--scorer-scales {name.removesuffix('_scale')}={value:g}"


class PreparedSets:
    """`Model.prepared_sets`. Whatever runs the network or a search is a method, and no attribute does."""

    def __init__(self, language: Language) -> None:
        if not isinstance(language, RunLanguage):
            raise AsrkitError(
                f"{language.network.name} has no prepared data. Give an exp/ folder or a checkpoint."
            )
        self.language = language
        self.network = language.network
        self.data = language.data
        self.sets = self.data.sets()
        self.folder = language.exp_dir / "decode" / self._folder_name()
        """Where the results and the tuned scales go."""
        self._tuning_outputs: list[NetworkOutput] = []

    def _folder_name(self) -> str:
        config = self.language.config
        parts = [self.language.label, self.language.decoding.method, *config.scorers]
        if config.neural_lm and "neural" not in parts:
            parts.append("neural")
        if config.prefix_beam:
            parts.append(f"prefix-{config.prefix_beam}")
        if config.chunk_ms:
            chunk_ms = FRAME_MS * self.network.chunk_frames(config.chunk_ms)
            if chunk_ms != config.chunk_ms:
                _log.info(
                    f"--chunk-ms {config.chunk_ms} is rounded down to {chunk_ms}, a whole number of frames"
                )
            parts.append(f"{chunk_ms}ms")
        return "-".join(parts)

    def utterances(self, names: Sequence[str]) -> Sequence[Utterance]:
        return self.data.utterances(names, with_audio=self.network.own_features)

    def normalize(self, text: str) -> list[str]:
        return self.language.tokenizer.normalizer(text)

    def compute_outputs(
        self,
        utterances: Sequence[Utterance],
        pipeline: Pipeline,
        loader: FeatureLoader | None = None,
        network: TorchNetwork | None = None,
    ) -> list[NetworkOutput]:
        """Return what `pipeline` needs of each utterance, with its reference. `network` replaces the model's."""
        config = self.language.config
        outputs = (network or self.network).run_utterances(
            utterances, config.batching, pipeline.needs_encoder, loader, config.chunk_ms
        )
        return [output._replace(ref=self.normalize(each.text)) for output, each in zip(outputs, utterances)]

    @cached_property
    def _whole_tuning_set(self) -> list[tuple[str, str, int]]:
        """The id, the text and the frames of each utterance."""
        return [(each.id, each.text, each.frames) for each in self.utterances(self.sets.tuning)]

    @property
    def _tuning_frames(self) -> int:
        return sum(frames for _, _, frames in self._whole_tuning_set)

    def tuning_utterances(self) -> Sequence[Utterance]:
        return self.utterances(self.sets.tuning)[
            :: max(1, math.ceil(self._tuning_frames / _MOST_TUNING_FRAMES))
        ]

    def compute_tuning_outputs(self, pipeline: Pipeline) -> list[NetworkOutput]:
        """Return the outputs for the tuning set. The network runs on it once."""
        outputs = self._tuning_outputs
        if not outputs or (pipeline.needs_encoder and outputs[0].encoded is None):
            self._tuning_outputs = self.compute_outputs(self.tuning_utterances(), pipeline)
        return self._tuning_outputs

    @cached_property
    def _weights_checksum(self) -> str:
        return checksum(weight.cpu().numpy() for weight in self.network.weights.values())

    def fingerprint(self, pipeline: Pipeline) -> str:
        """Return a digest of everything that decides the words, except the scales and any phrases."""
        return fingerprint(
            weights=self._weights_checksum,
            graph=graph_checksum(pipeline.graph.arcs, pipeline.graph.words),
            search=[flatten(pipeline.config), pipeline.prefix_beam, pipeline.num_paths],
            scorers=[list(self.language.decoding.scorers), [scorer.version for scorer in pipeline.scorers]],
            normalizer=repr(self.language.tokenizer.normalizer),
        )

    def _cached_scales(
        self,
        name: str,
        pipeline: Pipeline,
        fixed: Mapping[str, float],
        tune: Callable[[], Mapping[str, float]],
    ) -> dict[str, float]:
        upgrade_tuned_scales(self.folder)
        given = {scale: value for scale, value in fixed.items() if scale != "phrase_scale"}
        inputs = {"system": self.fingerprint(pipeline), "given": given, "utterances": self._whole_tuning_set}
        return read_json(cached(self.folder / name, inputs, lambda path: write_json(path, tune())))

    def tune(self, pipeline: Pipeline) -> Pipeline:
        """Return `pipeline` with all its scales. Those that it was not given are chosen on the tuning set."""
        names = [*pipeline.search_scale_names, *pipeline.scorer_scale_names]
        for name in pipeline.given_scales:
            if name not in names and not hasattr(ScaleConfig, name):
                score = name.removesuffix("_scale")
                raise AsrkitError(
                    f'--scorer-scales: no scorer in use adds a score called "{score}". See --scorers.'
                )
        if pipeline.given_scales.keys() >= set(names):
            return pipeline

        def tune() -> dict[str, float]:
            quick = self._tuning_frames > _QUICK_TUNING_FRAMES
            return tune_pipeline(pipeline, self.compute_tuning_outputs(pipeline), quick)

        chosen = self._cached_scales("tuned.json", pipeline, pipeline.given_scales, tune)
        flags = " ".join(_as_flag(name, chosen[name]) for name in names)
        sets = ", ".join(self.sets.tuning)
        _log.info(f"chose {flags} on {sets} ({chosen['errors']} errors in {chosen['words']} words)")
        return pipeline.with_scales({name: chosen[name] for name in names})

    def tune_phrase_scale(self, pipeline: Pipeline) -> float:
        def tune() -> dict[str, float]:
            words = (word for text in self.data.texts(self.sets.train) for word in self.normalize(text))
            outputs = self.compute_tuning_outputs(pipeline)
            return {"phrase_scale": tune_phrase_scale(pipeline, outputs, self.language.tokenizer, words)}

        scale = self._cached_scales("tuned-phrases.json", pipeline, pipeline.scales, tune)["phrase_scale"]
        _log.info(f"chose --phrase-scale {scale:g}")
        return scale

    def calibrate(self, pipeline: Pipeline) -> Pipeline:
        """Return `pipeline` with its confidences calibrated on the tuning set."""
        if pipeline.prefix_beam:  # confidences need a lattice
            return pipeline
        outputs = self.compute_tuning_outputs(pipeline)
        results = pipeline.decode_all(outputs, with_lattice=True)
        words = CalibrationWords.of(
            results, outputs, pipeline, self.language.tokenizer, self.network.frame_seconds
        )
        calibration = fit_calibration(words.evidence, words.is_right, pipeline.calibration)
        _log.info(f"{', '.join(self.sets.tuning)}: {words.describe(calibration)}")
        return dataclasses.replace(pipeline, fitted_calibration=calibration)

    def check_not_trained_on(self) -> None:
        """Raise if the run trained on tuning or test speech, because the corpus was split differently then."""
        exp_dir = self.language.exp_dir
        then = exp_dir / TRAINED_SPLIT
        now = self.data.split_path
        if not (then.is_file() and now.is_file()) or filecmp.cmp(then, now, shallow=False):
            return
        held_out = defaultdict(list)
        for role, name, audio, start, duration, *_ in read_manifest(now):
            if role != "train" and audio:
                held_out[audio].append((name, float(start), float(start) + float(duration)))
        leaked = set()
        for role, _, audio, start, duration, *_ in read_manifest(then):
            if role == "train":
                middle = float(start) + float(duration) / 2
                leaked |= {name for name, first, last in held_out.get(audio, ()) if first < middle < last}
        if leaked:
            raise AsrkitError(
                f"{exp_dir} was trained on {len(leaked):,} tuning or test utterance(s) of {self.data.folder}: "
                f"{some(sorted(leaked))}. Its error rate there would be too low. Use the data that it was trained "
                "with, or train again."
            )

    @cached_property
    def training_speakers(self) -> set[str | None]:
        paths = filter(Path.is_file, map(self.data.supervisions_path, self.sets.train))
        return {entry.get("speaker") for path in paths for entry in read_manifest(path)}
