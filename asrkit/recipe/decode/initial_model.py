"""A fine-tuned run beside the model that it started from: mixing their weights, and the error rates of both.

A mix has the weights initial + share · (trained − initial) (Wortsman et al. 2022). A smaller share keeps more of what
the initial model knew, which the tuning set cannot show. So the smallest share is taken that does about as well there
as the best. A share of 0 is the initial model.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from asrkit.core.atomic import write_json
from asrkit.core.cache import cached
from asrkit.core.errors import AsrkitError
from asrkit.core.fingerprint import code_checksum
from asrkit.core.progress import progress
from asrkit.core.textfile import read_json
from asrkit.data.utterances import Utterance
from asrkit.decoding.ctc_decoder import with_lm
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.fine_tuned import NormalizingPipeline
from asrkit.inference.locating import locate_model
from asrkit.inference.methods import MethodConfig, RunLanguage, ScaleConfig, is_transcripts, read_lm_record
from asrkit.inference.model import Model
from asrkit.inference.model_parts import Network
from asrkit.inference.prepared_sets import PreparedSets, graph_checksum
from asrkit.inference.torch_network import TorchNetwork
from asrkit.recipe.decode.open_model import thin_out, transcribe_quickly
from asrkit.recipe.train.adapting import initial_values, load_initial_model
from asrkit.scoring.error_rates import first_among_best
from asrkit.scoring.report import Report

SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
_MARGIN = 1
"""A larger share must be better by this many standard errors."""
_LM_MARGIN = 1.5
"""Likewise for an LM of the transcripts. It is wider, since the LM's scales were tuned on the same utterances."""
_UTTERANCES_AT_ONCE = 64
_LM_LEFT_OUT = "the recipe's LM does not help on the tuning set, so the model goes without it"
_log = logging.getLogger(__name__)


class Reports(NamedTuple):
    """One model's errors. None stands where the model cannot be decoded in that way."""

    without_lm: Report | None
    with_lm: Report | None

    def get(self, lm: bool) -> Report:
        """Return the report with the LM or without it, or else the only one."""
        report = (self.with_lm if lm else self.without_lm) or self.with_lm or self.without_lm
        assert report is not None
        return report


def _report(
    data: PreparedSets, name: str, utterances: Sequence[Utterance], hyps: Sequence[list[str]]
) -> Report:
    refs = {each.id: data.normalize(each.text) for each in utterances}
    return Report(name, refs, dict(zip(refs, hyps)), {})


def _decode(model: Model, name: str, utterances: Sequence[Utterance], pipeline: Pipeline) -> Report:
    data = model.prepared_sets
    return _report(data, name, utterances, [result.words for result in data.decode(utterances, pipeline)])


def _decode_without_lm(model: Model, name: str, utterances: Sequence[Utterance]) -> Report:
    pipeline = model.build_pipeline()
    graph = model.prepared_sets.language.build_graph_without_lm()
    config = pipeline.search.default_config
    pipeline = dataclasses.replace(
        pipeline, graph=graph, config=config, given_scales={}, scorers=(), prefix_beam=0
    )
    return _decode(model, name, utterances, pipeline)


def score_run(model: Model, name: str, utterances: Sequence[Utterance]) -> Reports:
    """Decode a run's network without the LM and with it. Both searches read the same cached outputs."""
    pipeline = model.tune(model.build_pipeline())
    report = _decode(model, name, utterances, pipeline)
    if model.prepared_sets.language.method.graph == "no LM":
        return Reports(report, None)
    return Reports(_decode_without_lm(model, name, utterances), report)


def comparison_lines(title: str, before: Reports, after: Reports) -> Iterator[str]:
    yield f"{title}:"
    yield f"  {'':15}{'without the LM':>16}{'with the LM':>13}"
    for name, reports in (("before training", before), ("after", after)):
        without_lm, with_lm = (f"{each.total().rate:.2f}" if each else "-" for each in reports)
        yield f"  {name:15}{without_lm:>16}{with_lm:>13}"


def _is_users_lm(language: RunLanguage) -> bool:
    record = read_lm_record(language.folder)
    has_own_text = record.get("text") and not is_transcripts(Path(record["text"]))
    return bool(has_own_text or any(map(record.get, ("arpa", "has_added_text", "added_words"))))


def _vary_run(run: RunLanguage, network: TorchNetwork, config: MethodConfig, label: str) -> Model:
    return Model(network, RunLanguage(network, config, run.exp_dir, run.data.folder, label, run.results_dir))


class InitialModel:
    """The `--init-from` of `run`."""

    def __init__(self, run: Model, initial: Model) -> None:
        self.model = initial
        self._run = run
        self._data = run.prepared_sets
        settings = self._data.network.run_settings
        location = locate_model(Path(settings["init_from"]))
        assert location is not None
        self.location = location
        self.language: str | None = settings.get("init_language")
        self.can_mix = _has_same_layers(initial.network, run.network)
        lm = self._data.language.word_lm_path
        self.lm = lm if lm.is_file() and "frame scores" in initial.capabilities else None
        """The recipe's word LM, if the initial model can take it."""

    @classmethod
    def of(cls, run: Model) -> InitialModel | None:
        """Return None if `run` was trained from scratch, or there is nothing to compare it with."""
        network = run.prepared_sets.network
        if not (path := network.run_settings.get("init_from")):
            return None
        try:
            initial = load_initial_model(Path(path), network.run_settings.get("init_language"))
        except AsrkitError as error:
            _log.warning(f"the run is neither mixed nor compared with its initial model: {error}")
            return None
        if network.initial_checksum != initial.weights_checksum():
            _log.warning(
                f"{initial.name} has changed since the run began, so they are neither mixed nor compared"
            )
            return None
        if "streaming" in run.capabilities - initial.capabilities:  # the initial model could not replace it
            return None
        found = cls(run, initial)
        if found.can_mix:
            return found
        if "transcription" not in initial.capabilities or initial.language.is_tunable:
            return None  # an encoder alone, or another run, which needs its own data folder for its words
        try:
            found.score(run.prepared_sets.sets.tuning, as_sample=True)
        except AsrkitError as error:
            _log.warning(f"the run is not compared with its initial model: {error}")
            return None
        return found

    def mix(self, share: float, label: str | None = None) -> Model:
        """Return the run with this share of its trained weights. `label` names its folder in exp/decode/."""
        if share == 1:
            return self._run
        language = self._data.language
        network = language.network
        trained = network.changed_weights
        mixed = {
            name: initial.float().lerp(trained[name].float(), share).to(trained[name].dtype)
            for name, initial in initial_values(self.model, trained, network.tokens).items()
        }
        network = network.with_weights({**network.weights, **mixed})
        return _vary_run(language, network, language.config, label or language.label)

    def choose_share(self) -> float:
        """Return the share of the trained weights. If the two cannot be mixed, it is 0 or 1."""
        names = self._data.sets.tuning
        utterances = thin_out(self._data.utterances(names))
        if self.can_mix:
            # Tuning the LM's scales for each share would cost several times as much.
            reports = {share: _decode_without_lm(self.mix(share), "", utterances) for share in SHARES}
        else:
            before, after = self.score(names, as_sample=True), score_run(self._run, "", utterances)
            reports = {0.0: before.get(lm=self.keeps_lm(before)), 1.0: after.get(lm=True)}
        share = list(reports)[first_among_best([each.counts.values() for each in reports.values()], _MARGIN)]
        errors = ", ".join(f"{each:g}: {report.total().errors}" for each, report in reports.items())
        _log.info(
            f"chose --trained-share {share:g} on {', '.join(names)} "
            f"(errors in {reports[share].total().words} words, by share: {errors})"
        )
        if not share:
            _log.info(
                "training gained nothing on the tuning set, so asrkit export writes the initial model. "
                "--trained-share 1 gives the trained one"
            )
        return share

    def score(self, sets: Sequence[str], as_sample: bool = False) -> Reports:
        """Return the errors before training, on the whole sets or on what `thin_out` leaves of them.

        The LM is the recipe's, unless the model has other tokens and an LM of its own.
        """
        name = "the initial model"
        data = self._data
        whole = data.utterances(sets) if self.can_mix else data.data.utterances(sets, with_audio=True)
        utterances = thin_out(whole) if as_sample else whole
        if self.can_mix:
            return score_run(self.mix(0, "initial"), name, utterances)
        # An open model writes numbers and hyphens as it likes, and that is no error.
        normalize = NormalizingPipeline(
            data.language.graph, rules=data.language.tokenizer.normalizer
        ).normalize
        refs = [data.normalize(each.text) for each in utterances]

        def report(texts: Sequence[str]) -> Report:
            hyps = [normalize(text.split(), ref) for text, ref in zip(texts, refs)]
            return _report(data, name, utterances, hyps)

        return Reports(*(report(texts) if texts else None for texts in self._transcribe(utterances)))

    def keeps_lm(self, reports: Reports) -> bool:
        """Return whether an open model with these errors on the tuning set gets the recipe's LM.

        It came without one. An LM that the user gave must add no errors, and one of the transcripts must clearly help.
        """
        without_lm, with_lm = reports
        if not (without_lm and with_lm):
            return bool(with_lm)
        if _is_users_lm(self._data.language):
            return with_lm.total().errors <= without_lm.total().errors
        return first_among_best([without_lm.counts.values(), with_lm.counts.values()], _LM_MARGIN) == 1

    def choose_lm(self) -> Path | None:
        """Return the recipe's LM for the model as it is, unless it takes none or the LM does not help."""
        if self.lm and not self.keeps_lm(self.score(self._data.sets.tuning, as_sample=True)):
            _log.info(_LM_LEFT_OUT)
            return None
        return self.lm

    def _transcribe(self, utterances: Sequence[Utterance]) -> list[list[str] | None]:
        """Return the texts of the model as it is, without and with an LM."""
        model = self.model
        lm = self.lm
        own = model.build_pipeline() if "frame scores" in model.capabilities else None

        def transcribe() -> list[list[str] | None]:
            if own is None:
                return [transcribe_quickly(model, utterances), None]
            outputs = [
                output
                for first in progress(
                    range(0, len(utterances), _UTTERANCES_AT_ONCE), model.name, unit="batches"
                )
                for output in model.network.compute_outputs(
                    [each.load_audio() for each in utterances[first : first + _UTTERANCES_AT_ONCE]]
                )
            ]
            pipelines = (
                [None, own] if own.has_lm else [own, with_lm(own, lm, model.tokenizer) if lm else None]
            )
            return [
                [" ".join(result.words) for result in each.decode_all(outputs)] if each else None
                for each in pipelines
            ]

        inputs = {
            "weights": model.weights_checksum(),
            "graph": own and graph_checksum(own.graph.arcs, own.graph.words),
            "lm": lm,
            "language": self.language,
            "code": code_checksum(),
            "audio": map(Utterance.checksum, utterances),
        }
        path = self._data.folder.with_name("cache") / "initial-texts.json"
        return read_json(cached(path, inputs, lambda path: write_json(path, transcribe())))


class MixedRun(NamedTuple):
    model: Model
    """The run with the mixed weights. If it cannot be mixed, the run as it is, whatever the share."""
    share: float
    initial: InitialModel | None

    def choose_method(self) -> Model:
        """Return `model`. If it is an open model that the LM does not help, it is decoded as the download is."""
        language = self.model.prepared_sets.language
        config = language.config
        if not (self.initial and language.has_own_pieces) or config.method or config.scales.given():
            return self.model
        if self.initial.keeps_lm(score_run(self.model, "", self.model.prepared_sets.tuning_utterances())):
            return self.model
        _log.info(f"{_LM_LEFT_OUT}. --method 1best keeps it")
        untuned = ScaleConfig(blank_penalty=0.0, word_penalty=0.0)
        greedy = dataclasses.replace(config, method="greedy-search", scales=untuned)
        return _vary_run(language, language.network, greedy, language.label)


def mix_with_initial(run: Model, share: float | None) -> MixedRun:
    """Mix `run` with its `--init-from`, if it has one. Without a `share`, one is chosen on the tuning set."""
    initial = InitialModel.of(run)
    if initial is None:
        if share not in (None, 1):
            raise AsrkitError(f"{run.name} has no initial model to be mixed with. Leave out --trained-share.")
        return MixedRun(run, 1.0, None)
    if not initial.can_mix and share not in (None, 0, 1):
        raise AsrkitError(
            f"{run.name} has another head or other layers than {initial.model.name}, so their weights cannot be "
            "mixed. Give --trained-share 0 or 1."
        )
    share = initial.choose_share() if share is None else share
    return MixedRun(initial.mix(share) if initial.can_mix else run, share, initial)


def _has_same_layers(initial: Network, run: Network) -> bool:
    """Return whether the run's network with the initial weights is the initial model."""

    def weight_names(network: Network) -> set[str]:
        weights = network.weights.items()
        return {
            name
            for name, each in weights
            if name.startswith(("acoustic.", "loss.")) and each.is_floating_point() and each.numel()
        }

    # A corpus may lack some of the letters or phones of an earlier run. Other pieces spell in another way.
    spells_alike = set(initial.tokens) <= set(run.tokens) or (
        isinstance(initial, TorchNetwork) and initial.token_set == run.token_set in ("char", "phone")
    )
    return (
        spells_alike and initial.head_search == run.head_search and weight_names(initial) == weight_names(run)
    )
