"""How a run of train.py is decoded: the `--method` names, and the graphs and LMs of its data/ folder."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from asrkit.core.cache import cached, user_cache_folder
from asrkit.core.errors import AsrkitError
from asrkit.core.exp_folder import ExpFolder
from asrkit.core.settings import bounded, flatten, named
from asrkit.core.textfile import read_json
from asrkit.data.batching import BatchConfig
from asrkit.data.data_dir import ADDED_TEXT, LM_SOURCE, OPEN_GRAPH, DataDir
from asrkit.data.extraction import check_resampler
from asrkit.data.features import FRAME_SHIFT
from asrkit.data.utterances import Utterance
from asrkit.decoding.ngram_rescoring import NgramScorer, store_lm
from asrkit.decoding.pipeline import Pipeline, PipelineConfig, find_search
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.inference.fine_tuned import FineTunedNetwork, NormalizingPipeline
from asrkit.inference.model_parts import Language
from asrkit.inference.neural_lms import load_neural_lm
from asrkit.inference.scorers import NGRAM_SCORERS
from asrkit.inference.torch_network import TorchNetwork, read_averaged
from asrkit.inference.vad import AudioProfile, measure_profile, profile_by_vocabulary
from asrkit.lang.directory import Lang
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.letters import PieceTokenizer
from asrkit.lang.graphs.lm_graphs import build_lexicon_graph, build_piece_graph, build_token_ngram_graph
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.lang.lexicon.tokenizer import Tokenizer
from asrkit.lang.lm import lm_files
from asrkit.lang.lm.lm_files import Additions, LmSource
from asrkit.lang.text.normalization import RULES
from asrkit.models.language.causal_lm import CausalLm

_TRANSCRIPT_PRUNING = (0, 0, 1)
"""An LM of the transcripts drops 3-grams and longer that occur once, so that no sentence can be read back from it."""
_PROFILE_UTTERANCES = 100
_PROFILE_SECONDS = 300.0
_log = logging.getLogger(__name__)


class Method(NamedTuple):
    graph: Literal["word LM", "no LM", "token LM"]
    scorers: tuple[str, ...] = ()
    search: Literal["head", "ctc", "transducer"] = "head"
    """The head's own search; the CTC layer's whatever the head; or the head's, which must not be CTC."""


METHODS = {
    "1best": Method("word LM"),
    "nbest": Method("word LM", ("summed",)),
    "nbest-oracle": Method("word LM", ("oracle",)),
    "nbest-rescoring": Method("word LM", ("ngram",)),
    "whole-lattice-rescoring": Method("word LM", ("lattice-ngram",)),
    "attention-decoder": Method("word LM", ("attention",)),
    "token-lm": Method("token LM"),
    "ctc-decoding": Method("no LM", search="ctc"),
    "greedy-search": Method("no LM", search="transducer"),
    "modified-beam-search": Method("no LM", search="transducer"),
}


@dataclass(frozen=True)
class ScaleConfig:
    lm_scale: float | None = bounded(None, 0)
    """The scale of the graph's log probabilities."""
    blank_penalty: float | None = None
    """Subtracted from blank's log probability on every frame."""
    word_penalty: float | None = None
    """Subtracted from a path's score for every word."""
    rescoring_scale: float | None = bounded(None, 0)
    """lm_scale for the second pass."""
    rescoring_penalty: float | None = None
    """word_penalty for the second pass."""
    attention_scale: float | None = bounded(None, 0)
    """The scale of the attention decoder's log probabilities."""
    neural_scale: float | None = bounded(None, 0)
    """The part of rescoring_scale that goes to the neural LM. The n-gram LM gets the rest."""
    internal_lm_scale: float | None = bounded(None, 0)
    """The scale of a transducer's internal LM, which is subtracted from its scores."""
    phrase_scale: float | None = bounded(None, 0)
    """The bonus for each token of a listed phrase."""
    scorer_scales: tuple[str, ...] = ()
    """The scales of plugins' scorers, each as NAME=SCALE."""

    def given(self) -> dict[str, float]:
        scales = {name: value for name, value in flatten(self).items() if isinstance(value, int | float)}
        for entry in self.scorer_scales:
            name, _, scale = entry.partition("=")
            try:
                scales[f"{name}_scale"] = float(scale)
            except ValueError:
                scales[f"{name}_scale"] = math.nan
            if not math.isfinite(scales[f"{name}_scale"]):
                raise AsrkitError(f'--scorer-scales: "{entry}" has no scale. Write it as: {name}=0.5')
        return scales


@dataclass(frozen=True)
class MethodConfig:
    method: str | None = named(None, METHODS)
    """1best searches H∘L∘G. ctc-decoding uses no word LM, and token-lm an n-gram LM of tokens. nbest,
    nbest-oracle, the two rescoring methods and attention-decoder rescore 1best's lattice. A transducer also has
    greedy-search, and modified-beam-search with or without --lm. By default the head chooses; built-in ones, 1best."""
    scorers: tuple[str, ...] = ()
    """More scorers, after the method's own: ngram, lattice-ngram, attention, summed, or one from --plugin."""
    prefix_beam: int = bounded(0, 0, 1000)
    """For ctc-decoding: keep this many prefixes, each summed over its alignments. With 0, take the best path."""
    num_paths: int = bounded(100, 1, 100_000)
    """The length of an n-best list."""
    lm: Path | None = None
    """For rescoring, attention-decoder and token-lm: an ARPA file, or text to estimate an LM from. By default,
    the text that prepare.sh used. prepare.sh's --add-words and --add-text apply to this LM too."""
    lm_order: int | None = bounded(None, 1, 8)
    """The order of an LM that is estimated from text. By default 4, or 6 over characters."""
    neural_lm: Path | None = None
    """Also rescore the n-best list with this LM: a run of egs/lm/train.py or one of its checkpoints, or a Hugging Face
    causal LM's name or folder."""
    search: SearchConfig = field(default_factory=SearchConfig)
    """The search."""
    scales: ScaleConfig = field(default_factory=ScaleConfig)
    """Scales, which are tuned unless they are given."""
    chunk_ms: int | None = bounded(None, 1)
    """Run a streaming model as it would run live, on chunks of up to this many milliseconds."""
    max_duration: float = bounded(200.0, 0, above=True)
    """Seconds of audio in a batch."""
    batch_size: int | None = bounded(None, 1)
    """Utterances in a batch, in place of max_duration."""

    @property
    def batching(self) -> BatchConfig:
        return BatchConfig(None if self.batch_size else self.max_duration, self.batch_size)


def read_lm_record(lang_dir: Path) -> dict[str, Any]:
    """Return what prepare.sh recorded about the origin of G; nothing if it has not built G."""
    return read_json(lang_dir / LM_SOURCE) if (lang_dir / LM_SOURCE).is_file() else {}


def lm_source(data: DataDir, lang_dir: Path, given: Path | None) -> LmSource | None:
    """Return `given`, or else the text that G was estimated from. If G came from an ARPA file, there is none."""
    record = read_lm_record(lang_dir)
    if given or not record or record["arpa"]:
        return given
    return lang_dir / record["text"] if record["text"] else data.texts(data.sets().transcribed_train)


def is_transcripts(source: LmSource) -> bool:
    """Return whether `source` is the training transcripts. prepare.sh may have written a filtered copy of them."""
    return not isinstance(source, Path) or source.name == "lm_transcripts.txt"


class RunLanguage(Language):
    """The lang_*/ folder that a run was trained with, under one decoding method. It is opened on first use."""

    network: TorchNetwork
    is_tunable = True

    def __init__(
        self,
        network: TorchNetwork,
        config: MethodConfig,
        exp_dir: Path,
        data_dir: Path | None,
        label: str = "",
        results_dir: Path = Path(),
    ) -> None:
        super().__init__(network)
        self.config = config
        self.exp_dir = exp_dir
        """The checkpoint's folder."""
        self.results_dir = results_dir
        """Where results and caches go: usually exp/decode/."""
        self.label = label
        """The checkpoint's name in the folder of results, such as epoch-20-avg-3."""
        self._data_dir = data_dir

        self.method_name: str = config.method or network.default_method
        if self.method_name not in METHODS:
            raise AsrkitError(
                f'{network.name} names the method "{self.method_name}", which is unknown. Give --method.'
            )
        method = METHODS[self.method_name]
        self.has_own_pieces = network.token_set == PRETRAINED
        """Whether the tokens are an open model's, which are read through the LM letter by letter."""
        if method.search == "transducer" and network.head_search == "ctc":
            raise AsrkitError(
                f"{network.name} is no transducer. In place of {self.method_name}, try ctc-decoding."
            )
        if self.method_name == "modified-beam-search" and network.token_set == "phone":
            self.method_name = "1best"  # only the lexicon makes words of phones
            method = METHODS["1best"]
        elif self.method_name == "modified-beam-search" and (config.lm or config.lm_order):
            method = method._replace(graph="token LM")
        self.method = method

    @cached_property
    def data(self) -> DataDir:
        data = DataDir(self._data_dir or self._find_data_dir())
        data.sets()  # if several stages of prepare.sh are missing, this names the first
        if not self.network.own_features:
            self.network.check_features(data.feature_config(), data.feature_settings_path)
            recordings = map(data.recordings_path, data.sets().names)
            check_resampler(self.network.features, data.feature_config(), recordings)
        return data

    def _find_data_dir(self) -> Path:
        """Return the run's data: at its old place relative to exp/, in case both have moved, or at its old path."""
        settings = self.network.run_settings
        if not settings:
            raise AsrkitError(f"{self.network.name} belongs to an export. Give its folder, {self.exp_dir}.")
        stored = Path(settings["data_dir"])
        beside = Path(os.path.normpath(self.exp_dir.resolve() / os.path.relpath(stored, settings["exp_dir"])))
        for folder in (beside, stored):
            if DataDir(folder).sets_path.is_file():
                return folder
        raise AsrkitError(
            f"{self.network.name} was trained on {stored}, which is no longer there. Give --data-dir."
        )

    @cached_property
    def folder(self) -> Path:  # type: ignore[override]
        return self.data.lang_folder(self.network.token_set)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        kind = PieceTokenizer if self.has_own_pieces else Tokenizer
        tokenizer = kind.load(self.folder, self.network.token_set)
        self.network.check_tokens(tokenizer.tokens, self.folder / "tokens.txt")
        return tokenizer

    @property
    def pieces_folder(self) -> Path:
        return self.folder

    def make_pipeline(self, **fields: Any) -> Pipeline:
        if self.has_own_pieces:
            return NormalizingPipeline(**fields, rules=self.tokenizer.normalizer)
        return Pipeline(**fields)

    def _search_config(self) -> SearchConfig:
        search = self.config.search
        if self.has_own_pieces:  # the settings that were left alone become those of the head's search
            own = find_search(self.network.head_search).default_config
            unset = [
                key for key in ("beam", "max_contexts") if getattr(search, key) == getattr(SearchConfig, key)
            ]
            search = dataclasses.replace(search, **{key: getattr(own, key) for key in unset})
        return dataclasses.replace(search, max_active=1) if self.method_name == "greedy-search" else search

    @cached_property
    def decoding(self) -> PipelineConfig:
        config = self.config
        scorers = [*self.method.scorers, *config.scorers, *(["neural"] if config.neural_lm else [])]
        if self.method_name == "attention-decoder" and not _has_ngram_scorer(scorers) and self._lm_source:
            scorers.insert(0, "lattice-ngram")
        decoding = PipelineConfig(
            method=self.method_name,
            head_search="ctc" if self.method.search == "ctc" else self.network.head_search,
            search=self._search_config(),
            scales=config.scales.given(),
            scorers=tuple(dict.fromkeys(scorers)),
            num_paths=config.num_paths,
            prefix_beam=config.prefix_beam,
        )
        self._check(decoding)
        return decoding

    def _check(self, decoding: PipelineConfig) -> None:
        config = self.config
        name = self.method_name
        network = self.network
        rescores = _has_ngram_scorer(decoding.scorers)
        if self.has_own_pieces and (decoding.scorers or self.method.graph == "token LM"):
            raise AsrkitError(
                f"{network.name} keeps an open model's pieces, which take no second pass and no LM of tokens. "
                "Choose 1best, which has the LM of prepare.sh, or greedy-search."
            )
        if network.head_search == "tdt" and decoding.head_search == "ctc":
            raise AsrkitError(f"{network.name} has no CTC layer. In place of {name}, try greedy-search.")
        if "summed" in decoding.scorers and decoding.head_search != "ctc":
            raise AsrkitError(
                f"nbest sums CTC alignments, and {network.name} has the search {decoding.head_search}. Choose 1best."
            )
        if (config.lm or config.lm_order) and not (rescores or self.method.graph == "token LM"):
            raise AsrkitError(
                f"{name} takes no --lm or --lm-order. Give the LM to prepare.sh, or choose a rescoring method."
            )
        if rescores and self._lm_source is None:
            raise AsrkitError(
                f"{name} needs a larger LM than the graph's. Give an ARPA file or text as --lm."
            )
        if config.prefix_beam and name != "ctc-decoding":
            raise AsrkitError("prefix_beam applies to --method ctc-decoding. Choose that, or leave it out.")
        if decoding.scorers and not self.has_word_graph:
            raise AsrkitError(
                f"scorers need the words of a lexicon, which {name} does not use. Choose 1best."
            )
        if network.token_set == "phone" and (name in ("token-lm", "greedy-search") or config.prefix_beam):
            raise AsrkitError(
                f"{network.name} outputs phones, which spell no words without a lexicon. "
                "token-lm, greedy-search and --prefix-beam need a model of characters or BPE."
            )
        if config.chunk_ms and (decoding.scorers or config.prefix_beam):
            raise AsrkitError(
                "a stream has no second pass and no prefix search. Leave those out, or --chunk-ms."
            )

    @property
    def has_word_graph(self) -> bool:
        return self.method.graph == "word LM"

    @cached_property
    def graph(self) -> DecodingGraph:
        if self.method.graph == "no LM":
            return self.build_graph_without_lm()
        if self.method.graph == "token LM":
            return self._load_token_lm_graph()
        path = self.folder / (OPEN_GRAPH if (self.folder / OPEN_GRAPH).exists() else "LG.npz")
        graph = DecodingGraph.load(path)
        if self.has_own_pieces:
            return dataclasses.replace(self.build_graph_without_lm(), letters=graph)
        self.network.check_tokens(graph.tokens, path)
        return graph

    def build_graph_without_lm(self) -> DecodingGraph:
        """Return P for an LF-MMI model, and else a loop of all tokens. Phones also pass through the lexicon."""
        network = self.network
        if self.has_own_pieces:
            return network.table.greedy_graph()
        if network.token_set != "phone":
            return build_piece_graph(network.tokens, network.token_lm)
        lang = Lang.load(self.folder)
        network.check_tokens(lang.tokens, self.folder / "tokens.txt")
        return build_lexicon_graph(lang, network.token_lm)

    @cached_property
    def _lm_source(self) -> LmSource | None:
        return lm_source(self.data, self.folder, self.config.lm)

    @property
    def method_lm_source(self) -> LmSource | None:
        """What the method's token LM or rescoring LM is made from, if it has one."""
        if self.method.graph == "token LM":
            return self._lm_source or self.data.texts(self.data.sets().train)
        return self._lm_source if _has_ngram_scorer(self.decoding.scorers) else None

    def _cached_lm(
        self, name: str, source: LmSource, build: Callable[[Path, Additions], None], **inputs: object
    ) -> Path:
        """Return what `build` makes of `source` and prepare.sh's added words and text, from lang_*/cache/."""
        if isinstance(source, Path) and not source.is_file():
            raise AsrkitError(f"{source}: there is no such file. Give the LM, or its text, as --lm.")
        record = read_lm_record(self.folder)
        added = Additions(
            self.folder / ADDED_TEXT if record.get("has_added_text") else None, record.get("added_words", [])
        )
        inputs |= {
            "source": source,
            "added_text": added.text,
            "added_words": added.words,
            "rules": self.folder / RULES,
        }

        def log_and_build(path: Path) -> None:
            _log.info(f"making an LM from {lm_files.source_name(source)}, once, in {path.parent}")
            build(path, added)

        return cached(self.folder / "cache" / name, inputs, log_and_build)

    def _load_token_lm_graph(self) -> DecodingGraph:
        source = self.method_lm_source
        assert source is not None
        tokens = self.tokenizer.tokens
        order = self.config.lm_order or (6 if self.network.token_set == "char" else 4)

        def build(path: Path, added: Additions) -> None:
            build_token_ngram_graph(lm_files.token_ngram(source, self.tokenizer, order, added), tokens).save(
                path
            )

        return DecodingGraph.load(
            self._cached_lm("token-lm.npz", source, build, order=order, tokens=list(tokens))
        )

    @property
    def word_lm_path(self) -> Path:
        """The ARPA file that the graph was built from."""
        return Path(read_lm_record(self.folder).get("arpa") or self.folder / "lm.arpa")

    def convert_word_lm(self) -> Path | None:
        """Return the graph's LM in the form that an export holds, or warn that its ARPA file is gone."""
        arpa = self.word_lm_path
        if not arpa.is_file():
            _log.warning(f"{arpa} is gone, so the export's LM can be neither pruned nor adapted")
            return None
        added = read_lm_record(self.folder).get("added_words", [])
        return lm_files.convert_arpa(arpa, self.tokenizer.normalizer, added, self.folder / "cache")

    def load_larger_lm(self) -> NgramScorer:
        source = self._lm_source
        if source is None:
            raise AsrkitError(
                "a scorer needs a larger LM than the graph's. Give an ARPA file or text as --lm."
            )
        order = self.config.lm_order or 4
        prune = _TRANSCRIPT_PRUNING if is_transcripts(source) else ()

        def build(path: Path, added: Additions) -> None:
            store_lm(path, lm_files.word_lm(source, self.tokenizer.normalizer, order, prune, added))

        path = self._cached_lm("rescoring", source, build, order=order, prune=prune)
        scorer = NgramScorer(path, self.graph.words, self.graph.first_piece)
        if not scorer.num_known_words:
            raise AsrkitError(
                f"{lm_files.source_name(source)} has no word in common with the graph. Give an LM in the same language."
            )
        _log.info(f"rescoring with a {scorer.order}-gram")
        return scorer

    def load_neural_lm(self) -> CausalLm:
        if self.config.neural_lm is None:
            raise AsrkitError("the scorer neural needs a model. Give --neural-lm.")
        return load_neural_lm(self.config.neural_lm, self.network.device)

    def measure_audio_profile(self) -> AudioProfile | None:
        """Return the profile of the tuning set's audio, or None if that cannot be read."""
        try:
            return measure_profile(
                _sample_audio(self.data.utterances(self.data.sets().tuning, with_audio=True))
            )
        except AsrkitError as error:
            _log.warning(
                f"the silence around the tuning set's speech cannot be measured, so defaults are used: {error}"
            )
            return None

    def audio_profile(self) -> AudioProfile:
        if self.has_own_pieces:  # the model has heard all kinds of audio
            return AudioProfile()
        return self.measure_audio_profile() or profile_by_vocabulary(self.tokenizer)


def _has_ngram_scorer(names: Sequence[str]) -> bool:
    return not set(names).isdisjoint(NGRAM_SCORERS)


def _sample_audio(utterances: Sequence[Utterance]) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the samples and the rates of a few minutes of utterances, the same ones each time."""
    seconds = 0.0
    for index in np.random.default_rng(0).permutation(len(utterances))[:_PROFILE_UTTERANCES].tolist():
        yield utterances[index].load_audio()
        seconds += utterances[index].frames * FRAME_SHIFT
        if seconds > _PROFILE_SECONDS:
            return


def load_run(
    checkpoint: Path,
    avg: int,
    data_dir: Path | None,
    exp_dir: Path | None,
    config: MethodConfig | None,
    device: Any,
) -> RunLanguage:
    """Return a run's language, and in it the network of `checkpoint`. The arguments are those of `Model.load`."""
    label = f"{checkpoint.stem}-avg-{avg}" if avg > 1 else checkpoint.stem
    stored = read_averaged(checkpoint, avg)
    has_own_pieces = stored.get("settings", {}).get("tokens") == PRETRAINED
    network = (FineTunedNetwork if has_own_pieces else TorchNetwork)(stored, str(checkpoint), device)
    run = checkpoint.parent
    exp_dir = exp_dir or (run if ExpFolder(run).settings_path.is_file() else user_cache_folder())
    return RunLanguage(network, config or MethodConfig(), run, data_dir, label, exp_dir / "decode")
