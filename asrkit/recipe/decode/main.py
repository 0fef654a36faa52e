"""decode.py: from a checkpoint to a word error rate."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from asrkit.core.atomic import atomic_path, write_lines
from asrkit.core.compute.machine import keep_freed_memory
from asrkit.core.errors import AsrkitError, reported_errors, some, suggestion
from asrkit.core.file_names import file_name_for
from asrkit.core.fingerprint import fingerprint, named_fingerprint
from asrkit.core.flags import parse_settings
from asrkit.core.plugins import load_plugin
from asrkit.core.progress import log_to_terminal
from asrkit.core.settings import flatten
from asrkit.data.utterances import Utterance
from asrkit.decoding.biasing.boosting import with_phrases
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult
from asrkit.inference.biasing import read_grammar
from asrkit.inference.prepared.calibrating import JudgedWords
from asrkit.inference.prepared.evaluation import System, SystemConfig
from asrkit.inference.prepared.leaks import check_not_trained_on, shared_speakers_note
from asrkit.lang.grammars.listing import read_listing
from asrkit.lang.symbols import write_symbols
from asrkit.recipe.decode.clips import write_clips
from asrkit.recipe.decode.comparisons import earlier_report, report_before_adapting
from asrkit.recipe.decode.conditions import ConditionTest, ConditionTestConfig
from asrkit.recipe.decode.live import decode_live
from asrkit.recipe.decode.results_folder import check_results, results_folder
from asrkit.recipe.decode.speaker_adaptation import SpeakerAdaptationConfig, SpeakerAdapter, check_adaptable
from asrkit.scoring.by_condition import draw_bars, table_lines
from asrkit.scoring.error_rates import write_transcripts
from asrkit.scoring.report import Report
from asrkit.scoring.report_page import page_lines

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DecodeConfig(SystemConfig):
    """Decode the test sets with a trained model, and print a word error rate for each.

    The architecture, the features and the tokens come from the checkpoint. Scales that are not given
    are chosen on the tuning set.
    """

    test_sets: tuple[str, ...] = ()
    """By default, all of the recipe's."""
    cer: bool = False
    """Also print a line for the character error rate, which counts the spaces between words."""
    write_lattices: bool = False
    """Write each utterance's lattice in OpenFst's text form."""
    robustness: ConditionTestConfig = field(default_factory=ConditionTestConfig)
    phrases: Path | None = None
    """Words and phrases to favour, one a line. The lexicon need not have them."""
    confidences: bool = False
    """Calibrate confidences on the tuning set, print how well they hold, and give each utterance's in the report."""
    compare_with: Path | None = None
    """The folder of other results, which the report sets beside these. By default prepare.sh's base model, if any."""
    adaptation: SpeakerAdaptationConfig = field(default_factory=SpeakerAdaptationConfig)

    def __post_init__(self) -> None:
        if self.adaptation.adapt_to_speakers and (self.chunk_ms or self.robustness.conditions):
            raise AsrkitError(
                "--adapt-to-speakers cannot be combined with --chunk-ms or --conditions, which measure the model "
                "as it is. Leave one out."
            )
        if self.confidences and (self.chunk_ms or self.decoding.prefix_beam):
            raise AsrkitError("confidences need a lattice, which a stream and a prefix search do not make.")
        if self.phrase_scale is not None and not self.phrases:
            raise AsrkitError("--phrase-scale applies to --phrases. Leave it out.")
        if self.phrases and self.robustness.conditions:
            raise AsrkitError("--conditions measures the model alone. Leave it out, or --phrases.")
        if self.write_lattices and self.chunk_ms:
            raise AsrkitError("a stream makes no lattice. Leave out --write-lattices or --chunk-ms.")
        if self.write_lattices and self.decoding.prefix_beam:
            raise AsrkitError(
                "a prefix search makes no lattice. Leave out --write-lattices or --prefix-beam."
            )


def _write_lattices(folder: Path, results: Mapping[str, DecodeResult], pipeline: Pipeline) -> None:
    with atomic_path(folder) as partial:
        partial.mkdir()
        graph = pipeline.graph
        write_symbols(partial / "words.txt", [*graph.words, *(graph.detour.words if graph.detour else ())])
        for key, result in results.items():
            assert result.lattice is not None
            lines = result.lattice.text_lines(pipeline.lattice_weights)
            (partial / file_name_for(key, ".fst.txt")).write_text("".join(f"{line}\n" for line in lines))


def _pipeline(system: System, phrases: Path | None) -> Pipeline:
    """Return the system's pipeline, with the phrases if there are any."""
    grammar = read_grammar(read_listing(phrases, "phrases"), system.speller) if phrases else None
    if grammar is None:
        return system.pipeline
    pipeline = system.pipeline.with_scales({"phrase_scale": system.phrase_scale})
    return with_phrases(pipeline, grammar, system.speller)


def _settings(config: DecodeConfig, system: System, pipeline: Pipeline) -> dict[str, Any]:
    """Return the contents of `settings.json`."""
    scales = pipeline.scales
    detour = pipeline.graph.detour
    optional: dict[str, object] = {}
    if detour:
        optional["phrases"] = fingerprint(*detour.arcs, list(detour.words))
    if config.adaptation.adapt_to_speakers:
        optional["adaptation"] = flatten(config.adaptation)
    version = named_fingerprint(
        system=system.version, scales={name: float(scales[name]) for name in sorted(scales)}, **optional
    )
    return flatten(config) | scales | {"method": system.method.name, "version": version}


def _output_folder(config: DecodeConfig, system: System) -> Path:
    if config.adaptation.adapt_to_speakers:
        return system.folder.with_name(f"{system.folder.name}-adapted")
    return system.folder


def _result_names(config: DecodeConfig, name: str) -> list[str]:
    """Return the files and folders that are written for a set."""
    names = [f"{kind}-{name}.txt" for kind in ("ref", "hyp", "errors", "summary")]
    names += [f"report-{name}.html", f"audio-{name}"]
    if config.write_lattices:
        names.append(f"lattices-{name}")
    if config.robustness.conditions:
        names += [f"conditions-{name}.md", f"conditions-{name}.png"]
    return names


class _Decoded(NamedTuple):
    hyps: dict[str, list[str]]
    notes: list[str]
    """Further lines to print."""
    results: dict[str, DecodeResult]
    confidences: dict[str, float]


def _decode_whole(
    config: DecodeConfig, system: System, pipeline: Pipeline, utterances: Sequence[Utterance]
) -> _Decoded:
    outputs = system.outputs(utterances)
    if config.adaptation.adapt_to_speakers:
        first_pass = [result.words for result in pipeline.decode_all(outputs)]
        outputs = SpeakerAdapter(config.adaptation, system).outputs(utterances, first_pass)
    ids = [utterance.id for utterance in utterances]
    results = pipeline.decode_all(outputs, with_lattice=config.write_lattices or config.confidences)
    unfinished = [key for key, result in zip(ids, results) if not result.complete]
    if unfinished:
        _log.warning(
            f"no path reached a final state for {some(unfinished)}; kept the best partial ones. Try a wider --beam."
        )
    decoded = _Decoded(
        {key: result.words for key, result in zip(ids, results)}, [], dict(zip(ids, results)), {}
    )
    if not config.confidences:
        return decoded
    calibration = system.calibrated(system.pipeline).calibration
    words = JudgedWords.of(results, outputs, pipeline, system.speller, system.frame_seconds)
    confidences = {ids[index]: mean for index, mean in words.utterance_confidences(calibration).items()}
    return decoded._replace(notes=[words.line(calibration)], confidences=confidences)


def _decode_set(
    config: DecodeConfig, system: System, pipeline: Pipeline, name: str
) -> tuple[Report, list[str]]:
    """Return the errors on one set and any further lines to print, after writing its transcripts and reports."""
    utterances = system.utterances([name])
    refs = {utterance.id: system.normalizer(utterance.text) for utterance in utterances}
    other: Report | None
    if config.compare_with:
        other = earlier_report(config.compare_with, name, refs)
    else:
        other = report_before_adapting(system, utterances, refs)
    if config.chunk_ms:
        live = decode_live(system, pipeline, utterances, config.chunk_ms)
        decoded = _Decoded(dict(zip(refs, live.hyps)), [live.delay_line()], {}, {})
    else:
        decoded = _decode_whole(config, system, pipeline, utterances)
    hyps = decoded.hyps
    if pipeline.graph.detour:  # a phrase that came with its sound is as the user wrote it
        hyps = {key: system.normalizer(" ".join(words)) for key, words in hyps.items()}

    report = Report(name, refs, hyps, {utterance.id: utterance.speaker for utterance in utterances})
    notes = [*decoded.notes, *shared_speakers_note(system.data, name, utterances)]
    if other:
        notes += [f"{other.name}: WER {other.total().rate:.2f}", other.comparison(report)]
    folder = _output_folder(config, system)
    settings = _settings(config, system, pipeline)
    facts = {"model": system.model.name, **settings}
    with results_folder(folder, settings, _result_names(config, name)):
        clips = write_clips(system.data, report, folder / f"audio-{name}")
        page = page_lines(folder, report, other, facts, clips, decoded.confidences)
        write_transcripts(folder / f"ref-{name}.txt", refs)
        write_transcripts(folder / f"hyp-{name}.txt", hyps)
        write_lines(folder / f"errors-{name}.txt", report.error_lines())
        write_lines(folder / f"summary-{name}.txt", [*report.summary(), *notes])
        write_lines(folder / f"report-{name}.html", page)
        if config.write_lattices:
            _write_lattices(folder / f"lattices-{name}", decoded.results, pipeline)
    return report, notes


def _decode_conditions(config: DecodeConfig, system: System, name: str, test: ConditionTest) -> list[str]:
    """Return the table of one set's rates under each condition, after writing it and its picture."""
    reports = test.reports()
    title = f"{name}, {len(test.utterances):,} utterances"
    lines = [title, "", *table_lines(reports)]
    with results_folder(
        system.folder, _settings(config, system, system.pipeline), _result_names(config, name)
    ):
        write_lines(system.folder / f"conditions-{name}.md", lines)
        draw_bars(system.folder / f"conditions-{name}.png", title, reports)
    return lines


def decode(config: DecodeConfig) -> None:
    system = System(config, strict_device=True)
    check_not_trained_on(config.exp_dir, system.data)
    sets = system.sets
    for name in config.test_sets:
        if name not in sets.names:
            raise AsrkitError(
                f'{system.data.folder} has no set "{name}", only {", ".join(sets.names)}.{suggestion(name, sets.names)}'
            )
    for name in config.test_sets or sets.test:
        check_results(_output_folder(config, system), _result_names(config, name))
    if config.adaptation.adapt_to_speakers:
        check_adaptable(system)
    pipeline = _pipeline(system, config.phrases)
    if any(scorer.needs_ref for scorer in pipeline.scorers):
        _log.info(
            f"{system.method.name} reads the references, so its rate is a bound on rescoring, not a result"
        )
    if system.normalizer.unspaced == "split":
        _log.info("each character counts as a word, so the WER is the character error rate")
    _log.info(f"writing transcripts and reports to {_output_folder(config, system)}")

    for name in config.test_sets or sets.test:
        if name not in sets.test:
            role = "tuning" if name in sets.tuning else "training"
            _log.warning(f"{name} is a {role} set, so its rate is optimistic")
        test = ConditionTest(config.robustness, system, name) if config.robustness.conditions else None
        report, notes = _decode_set(config, system, pipeline, name)
        _log.info(f"{name}: {', '.join(report.rates())}")
        print(report.line("WER"), flush=True)
        if config.cer:
            print(report.line("CER"), flush=True)
        for note in notes:
            print(note, flush=True)
        if test:
            print(*_decode_conditions(config, system, name, test), sep="\n", flush=True)


def decode_main(recipe_dir: Path, argv: Sequence[str] | None = None) -> None:
    """Run decode.py for the recipe in `recipe_dir`, whose `conf/decode.yaml` is the default `--conf`."""
    with reported_errors():
        log_to_terminal()
        keep_freed_memory()
        defaults = {"data_dir": recipe_dir / "data", "exp_dir": recipe_dir / "exp"}
        conf = recipe_dir / "conf" / "decode.yaml"
        argv = sys.argv[1:] if argv is None else argv
        decode(parse_settings(DecodeConfig, argv, defaults, conf if conf.exists() else None, load_plugin))
