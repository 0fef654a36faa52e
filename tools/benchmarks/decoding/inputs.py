"""The models' outputs and the LMs, each made once."""

from __future__ import annotations

import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asrkit.core.atomic import atomic_path, write_json, write_lines
from asrkit.core.progress import progress
from asrkit.data.batching import BatchConfig
from asrkit.data.utterances import Utterance
from asrkit.decoding.ctc_decoder import TokenTable
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import NetworkOutput
from asrkit.decoding.search.graph_search import Scales, SearchConfig
from asrkit.inference import Model, Network
from asrkit.inference.tuning import narrow_search, tune_scales
from asrkit.lang.directory import Lang
from asrkit.lang.graphs import building as graphs
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.lm.arpa import read_arpa, write_arpa
from asrkit.lang.lm.lm_files import word_lm
from asrkit.lang.text.normalization import RULES
from asrkit.scoring.error_rates import count_pairs
from tools.benchmarks.decoding.worker import ROOT

_PEERS = ["kaldi-decoder", "kaldifst", "flashlight-text", "kenlm", "pyctcdecode", "rapidfuzz"]


class Outputs(NamedTuple):
    values: list[np.ndarray]
    references: list[list[str]]

    def wer(self, hyps: Sequence[Sequence[str]]) -> float:
        return count_pairs(self.references, hyps).rate

    def wer_through(self, pipeline: Pipeline) -> float:
        results = pipeline.decode_all([NetworkOutput(log_probs) for log_probs in self.values])
        return self.wer([result.words for result in results])

    def searched(self, graph: DecodingGraph, scales: Scales) -> float:
        """Return the WER of the default search."""
        return self.wer_through(Pipeline(graph, given_scales=scales._asdict()))

    def tuned(self, graph: DecodingGraph, start: Scales, free: Sequence[str] = Scales._fields) -> Scales:
        pipeline = Pipeline(graph, narrow_search(SearchConfig()), start._asdict())

        def errors_with(scales: Mapping[str, float]) -> int:
            return round(1e4 * self.wer_through(pipeline.with_scales(scales)))

        best, _ = tune_scales(errors_with, start._asdict(), free)
        return start._replace(**best)

    def save(self, path: Path) -> Path:
        np.savez(path, *self.values)
        write_json(path.with_suffix(".json"), self.references)
        return path


def samples_of(utterance: Utterance) -> tuple[np.ndarray, int]:
    return utterance.load_audio()


@dataclass
class Inputs:
    exp_dir: Path
    lm_text: Path
    folder: Path
    strong_name: str
    every: int
    without: Sequence[str]

    def made(self, name: str, make: Callable[[Path], Any]) -> Path:
        if not (self.folder / name).exists():
            with atomic_path(self.folder / name) as partial:
                make(partial)
        return self.folder / name

    @cached_property
    def peer_python(self) -> str:
        command = [str(ROOT / "tools" / "k2_env.sh"), *_PEERS]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    @cached_property
    def weak_model(self) -> Model:
        return Model.load(self.exp_dir)

    def tune_weak_model(self) -> Pipeline:
        return self.weak_model.tune(self.weak_model.build_pipeline())

    @property
    def weak_tokenizer(self) -> Tokenizer:
        return self.weak_model.tokenizer

    @property
    def weak_scales(self) -> Scales:
        """Those that decode.py tunes."""
        tuned = self.tune_weak_model().scales
        return Scales(*(tuned[name] for name in Scales._fields))

    @cached_property
    def strong_model(self) -> Network:
        return Model.load(self.strong_name).network

    @property
    def table(self) -> TokenTable:
        return self.strong_model.table

    def utterances(self, role: str, every: int = 1) -> list[Utterance]:
        names = getattr(self.weak_model.prepared_sets.data.sets(), role)[:1]
        return list(self.weak_model.prepared_sets.data.utterances(names, with_audio=True)[::every])

    def refs(self, utterances: Sequence[Utterance]) -> list[list[str]]:
        return [self.weak_tokenizer.normalizer(utterance.text) for utterance in utterances]

    def weak(self, role: str, every: int = 1) -> Outputs:
        utterances = self.utterances(role, every)
        outputs = self.weak_model.prepared_sets.network.run_utterances(utterances, BatchConfig(200))
        return Outputs([output.log_probs for output in outputs], self.refs(utterances))

    def strong(self, role: str) -> Outputs:
        """Return the pretrained model's outputs in asrkit's arrangement, which every system gets."""
        utterances = self.utterances(role, self.every)

        def output(utterance: Utterance) -> np.ndarray:
            path = self.made(
                f"strong/{utterance.id}.npy",
                lambda to: np.save(to, self.strong_model.compute_output(*samples_of(utterance)).log_probs),
            )
            return self.table.arrange(np.load(path))

        values = list(map(output, progress(utterances, self.strong_name)))
        return Outputs(values, self.refs(utterances))

    @property
    def arpa(self) -> Path:
        """A trigram without the longer n-grams that occur once."""
        return self.made(
            "lm.arpa",
            lambda to: write_arpa(to, word_lm(self.lm_text, self.weak_tokenizer.normalizer, 3, (0, 1, 1))),
        )

    def lang(self, name: str) -> Path:
        """Return a folder with the lexicon of the LM's words, and L and G, for the model `name`."""

        def make(folder: Path) -> None:
            lm = read_arpa(self.arpa)
            tokenizer = self.weak_tokenizer if name == "weak" else self.table.tokenizer()
            lexicon = {word: tokenizer(word) for word in lm.vocabulary if word[0] != "<" and tokenizer(word)}
            lexicon.setdefault("<UNK>", [(tokenizer.tokens[1],)])
            lang = Lang.create(tokenizer.tokens[1:], lexicon, tokenizer.silence, tokenizer.normalizer)
            lang.save(folder)
            lang.normalizer.save(folder / RULES)
            grammar = graphs.build_g(lm, lang)
            grammar.save(folder / "G.fst")
            write_lines(folder / "G.fst.txt", grammar.text_lines())
            write_lines(folder / "L.fst.txt", graphs.build_l(lang, disambiguated=True).text_lines())

        return self.made(name + "-lang", make)
