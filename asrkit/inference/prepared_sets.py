"""A run's network on the sets of its data/ folder: its outputs, tuned scales, and checks for leaks from training.

Outputs and words are cached in exp/decode/cache/. Their keys hold the weights, the settings, the features or samples
that the network reads, and the source code. Of the outputs, which are large, only each set's latest are kept.
"""

from __future__ import annotations

import dataclasses
import filecmp
import json
import logging
import math
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from asrkit.core.atomic import write_json, write_lines
from asrkit.core.cache import cached
from asrkit.core.chunk_sizes import FRAME_MS
from asrkit.core.errors import AsrkitError, some
from asrkit.core.fingerprint import checksum, code_checksum, fingerprint
from asrkit.core.mapped_arrays import save_arrays
from asrkit.core.settings import flatten
from asrkit.core.textfile import read_json
from asrkit.core.upgrade import upgrade_tuned_scales
from asrkit.data.batching import FeatureLoader
from asrkit.data.utterances import Utterance, read_manifest
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.timed.calibration import Calibration, fit_calibration
from asrkit.inference.methods import RunLanguage, ScaleConfig
from asrkit.inference.model_parts import Language
from asrkit.inference.torch_network import TorchNetwork
from asrkit.inference.tuning import CalibrationWords, tune_phrase_scale, tune_pipeline
from asrkit.lang.directory import SPELLING_FILES
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.fst import Fst
from asrkit.models.precision import choose_precision
from asrkit.scoring.error_rates import count_pairs, first_among_best, sum_counts

TRAINED_SPLIT = "split.jsonl.gz"
"""In exp/: an imported corpus's split, as it was when the run began."""
_QUICK_TUNING_FRAMES = 60_000
"""A tuning set with more frames than this is searched with a narrower beam."""
_MOST_TUNING_FRAMES = 400_000
"""A larger tuning set is thinned out evenly to about this many frames, which is 70 minutes."""
_LM_FRACTIONS = (0.25, 0.5, 1.0)
_MOST_CACHED_BYTES = 10**9
"""Of one set's outputs."""
_log = logging.getLogger(__name__)


def graph_checksum(arcs: Fst, words: Sequence[str]) -> str:
    start, *arrays = arcs
    return checksum([str(start).encode(), *arrays, json.dumps(list(words)).encode()])


def _as_flag(name: str, value: float) -> str:
    if hasattr(ScaleConfig, name):
        return f"--{name.replace('_', '-')} {value:g}"
    return f"--scorer-scales {name.removesuffix('_scale')}={value:g}"


def _save_outputs(path: Path, outputs: Sequence[NetworkOutput]) -> None:
    arrays = {f"log_probs-{index}": output.log_probs for index, output in enumerate(outputs)}
    arrays |= {
        f"encoded-{index}": each.encoded for index, each in enumerate(outputs) if each.encoded is not None
    }
    fits = sum(array.nbytes for array in arrays.values()) <= _MOST_CACHED_BYTES
    save_arrays(path, arrays if fits else {})


def _load_outputs(path: Path) -> list[NetworkOutput]:
    """Return the outputs; none if they were too large to keep, or if another process has replaced them since."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            arrays = dict(stored)
    except FileNotFoundError:
        return []
    count = sum(name.startswith("log_probs") for name in arrays)
    return [
        NetworkOutput(arrays[f"log_probs-{index}"], arrays.get(f"encoded-{index}")) for index in range(count)
    ]


def _weaken_lm(
    pipeline: Pipeline, tuned: dict[str, float], outputs: Sequence[NetworkOutput]
) -> dict[str, float]:
    """Return the smallest fraction of the `tuned` scales that does about as well as any, with its errors.

    An open model knows its language well, and the LM of a small corpus harms other speech.
    """
    free = [name for name in pipeline.search_scale_names if name not in pipeline.given_scales]
    options = [{name: round(fraction * tuned[name], 3) for name in free} for fraction in _LM_FRACTIONS]
    counts = [
        [
            count_pairs([output.ref or []], [result.words])
            for output, result in zip(outputs, pipeline.with_scales(scales).decode_all(outputs))
        ]
        for scales in options
    ]
    chosen = first_among_best(counts, margin=1)
    return tuned | options[chosen] | {"errors": sum_counts(counts[chosen]).errors}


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
        self.folder = language.results_dir / self._folder_name()
        """Where the results and the tuned scales go."""
        self._cache = self.folder.with_name("cache")
        self._code = code_checksum()
        self._input_checksums: dict[str, str] = {}
        self._graph_checksums: WeakKeyDictionary[DecodingGraph, str] = WeakKeyDictionary()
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
        """Return what `pipeline` needs of each utterance, with its reference.

        `loader` and `network` replace the model's, and with either nothing is cached.
        """
        config = self.language.config

        def run() -> list[NetworkOutput]:
            return (network or self.network).run_utterances(
                utterances, config.batching, pipeline.needs_encoder, loader, config.chunk_ms
            )

        def run_and_save(path: Path) -> None:
            outputs.extend(run())
            _save_outputs(path, outputs)

        outputs: list[NetworkOutput] = []
        if not (loader or network):
            name = f"outputs-{fingerprint([each.id for each in utterances])[:8]}.npz"
            inputs = self._network_inputs(utterances) | {"encoded": pipeline.needs_encoder}
            path = cached(
                self._cache / name, inputs, run_and_save, keep_older=False, is_whole=zipfile.is_zipfile
            )
            outputs = outputs or _load_outputs(path)
        outputs = outputs or run()
        return [output._replace(ref=self.normalize(each.text)) for output, each in zip(outputs, utterances)]

    def _network_inputs(self, utterances: Sequence[Utterance]) -> dict[str, Any]:
        """Return everything that decides the network's outputs for `utterances`."""
        network = self.network
        config = self.language.config
        listing = fingerprint(map(repr, utterances))
        if listing not in self._input_checksums:
            read = dataclasses.replace(network.loader, on_device=True).read  # it computes no features
            self._input_checksums[listing] = fingerprint([checksum([read(each)]) for each in utterances])
        return {
            "code": [self._code, torch.__version__, network.device.type, choose_precision(network.device)],
            "weights": self._weights_checksum,
            "settings": repr(
                [network.config, network.features, network.head_settings, config.batching, config.chunk_ms]
            ),
            "input": self._input_checksums[listing],
        }

    def cached_result(
        self,
        name: str,
        utterances: Sequence[Utterance],
        pipeline: Pipeline,
        compute: Callable[[], Any],
        **inputs: Any,
    ) -> Any:
        """Return what `compute` finds by decoding `utterances` with `pipeline`, as JSON values.

        `inputs` are whatever else it depends on. A plugin's search or scorer may read anything, so its results are not
        cached.
        """
        if not all(
            type(part).__module__.startswith("asrkit.") for part in (pipeline.search, *pipeline.scorers)
        ):
            return compute()
        graph = pipeline.graph
        phrases = graph.context_graph
        inputs |= self._network_inputs(utterances) | {
            "texts": [each.text for each in utterances],
            "system": self.fingerprint(pipeline),
            "search": [
                type(pipeline.search).__name__,
                [scorer.name for scorer in pipeline.scorers],
                graph.first_piece,
            ],
            "scales": sorted((name, float(scale)) for name, scale in pipeline.scales.items()),
            "phrases": phrases and [graph_checksum(phrases.arcs, phrases.words), int(phrases.entry)],
            "token_lm": pipeline.token_lm and fingerprint(*dataclasses.astuple(pipeline.token_lm)),
            "spellings": fingerprint(*(self.language.folder / file for file in SPELLING_FILES)),
        }
        path = cached(
            self._cache / f"{name}.json", inputs, lambda path: write_lines(path, [json.dumps(compute())])
        )
        return json.loads(path.read_text())

    def decode(self, utterances: Sequence[Utterance], pipeline: Pipeline) -> list[DecodeResult]:
        """Return the best path of each utterance, without its lattice or emissions."""

        def search() -> list[Any]:
            results = pipeline.decode_all(self.compute_outputs(utterances, pipeline))
            return [
                (each.words, each.labels.tolist(), each.label_frames.tolist(), bool(each.complete))
                for each in results
            ]

        return [
            DecodeResult(words, np.array(labels, int), np.array(frames, int), complete)
            for words, labels, frames, complete in self.cached_result("words", utterances, pipeline, search)
        ]

    @cached_property
    def _whole_tuning_set(self) -> list[tuple[str, str, int]]:
        """The id, the text and the frames of each utterance."""
        return [(each.id, each.text, each.frames) for each in self.utterances(self.sets.tuning)]

    @property
    def _tuning_frames(self) -> int:
        return sum(frames for _, _, frames in self._whole_tuning_set)

    def tuning_utterances(self) -> Sequence[Utterance]:
        # A search over an open model's pieces costs half as much as its encoder, and tuning makes about 15.
        most = _QUICK_TUNING_FRAMES if self.language.has_own_pieces else _MOST_TUNING_FRAMES
        return self.utterances(self.sets.tuning)[:: max(1, math.ceil(self._tuning_frames / most))]

    def compute_tuning_outputs(self, pipeline: Pipeline) -> list[NetworkOutput]:
        """Return the outputs for the tuning set. The network runs on it once."""
        outputs = self._tuning_outputs
        if not outputs or (pipeline.needs_encoder and outputs[0].encoded is None):
            self._tuning_outputs = self.compute_outputs(self.tuning_utterances(), pipeline)
        return self._tuning_outputs

    @cached_property
    def _weights_checksum(self) -> str:
        return checksum(weight.cpu().numpy() for weight in self.network.weights.values())

    def _graph_checksum(self, graph: DecodingGraph) -> str:
        if graph not in self._graph_checksums:
            letters = self._graph_checksum(graph.letters) if graph.letters else ""
            self._graph_checksums[graph] = graph_checksum(graph.arcs, graph.words) + letters
        return self._graph_checksums[graph]

    def fingerprint(self, pipeline: Pipeline) -> str:
        """Return a digest of everything that decides the words, except the scales and any phrases."""
        return fingerprint(
            weights=self._weights_checksum,
            graph=self._graph_checksum(pipeline.graph),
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
            outputs = self.compute_tuning_outputs(pipeline)
            tuned = tune_pipeline(pipeline, outputs, quick)
            return (
                _weaken_lm(pipeline, tuned, outputs)
                if self.language.has_own_pieces and pipeline.has_lm
                else tuned
            )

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

        def fit() -> tuple[Calibration, str]:
            outputs = self.compute_tuning_outputs(pipeline)
            results = pipeline.decode_all(outputs, with_lattice=True)
            words = CalibrationWords.of(
                results, outputs, pipeline, self.language.tokenizer, self.network.frame_seconds
            )
            calibration = fit_calibration(words.evidence, words.is_right, pipeline.calibration)
            return calibration, words.describe(calibration)

        calibration, description = self.cached_result(
            "calibration", self.tuning_utterances(), pipeline, fit, start=pipeline.calibration
        )
        _log.info(f"{', '.join(self.sets.tuning)}: {description}")
        return dataclasses.replace(pipeline, fitted_calibration=tuple(calibration))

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
