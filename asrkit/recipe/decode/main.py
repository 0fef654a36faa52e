"""decode.py: from a checkpoint to a word error rate."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from asrkit.core.atomic import atomic_path, write_json, write_lines
from asrkit.core.compute.machine import keep_freed_memory
from asrkit.core.errors import AsrkitError, reported_errors, some, suggestion
from asrkit.core.flags import parse_settings
from asrkit.core.progress import log_to_terminal
from asrkit.core.settings import flatten
from asrkit.decoding.lattice.word_lattice import Lattice, Weights
from asrkit.inference.prepared.evaluation import Evaluation, System, SystemConfig
from asrkit.lang.symbols import write_symbols
from asrkit.models.encoders.registry import load_plugin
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


def _write_lattices(
    folder: Path, lattices: Mapping[str, Lattice], weights: Weights, words: Sequence[str]
) -> None:
    with atomic_path(folder) as partial:
        partial.mkdir()
        write_symbols(partial / "words.txt", words)
        for key, lattice in lattices.items():
            text = "".join(f"{line}\n" for line in lattice.text_lines(weights))
            (partial / f"{quote(key, safe='')}.fst.txt").write_text(text)


def _decode_set(system: System, name: str, config: DecodeConfig) -> Report:
    decoder, folder, (scales, weights) = system.decoder, system.folder, system.scales
    utterances = system.utterances([name])
    test = Evaluation(utterances, decoder, config)
    lattices = decoder.lattices(test.outputs, scales) if decoder.two_passes or config.write_lattices else []
    if decoder.two_passes:
        heard = decoder.choose(test.candidates(lattices, scales), weights)
    else:
        heard = decoder.search(test.outputs, scales)
    if config.write_lattices:
        if config.decoding.method != "whole-lattice-rescoring":
            weights = Weights(scales.lm_scale, scales.word_penalty)
        _write_lattices(
            folder / f"lattices-{name}", dict(zip(test.references, lattices)), weights, decoder.graph.words
        )
    if partial := [key for key, each in zip(test.references, heard) if not each.complete]:
        _log.warning(
            f"no path reached a final state for {some(partial)}; kept the best partial ones. Try a wider --beam."
        )
    hypotheses = {key: each.words for key, each in zip(test.references, heard)}
    write_transcripts(folder / f"ref-{name}.txt", test.references)
    write_transcripts(folder / f"hyp-{name}.txt", hypotheses)
    return Report(name, test.references, hypotheses, {each.id: each.speaker for each in utterances})


def decode(config: DecodeConfig) -> None:
    system = System(config)
    sets, folder = system.data.sets(), system.folder
    for name in config.test_sets:
        if name not in sets.names:
            raise AsrkitError(
                f'{config.data_dir} has no set "{name}", only {", ".join(sets.names)}.{suggestion(name, sets.names)}'
            )
    scales, weights = system.scales
    write_json(folder / "settings.json", flatten(config) | scales._asdict() | weights._asdict())
    _log.info(f"writing transcripts and reports to {folder}")
    if system.decoder.normalizer.unspaced == "split":
        _log.info("each character counts as a word, so the WER is the character error rate")
    if config.decoding.method == "nbest-oracle":
        _log.info("nbest-oracle reads the references, so its rate is a bound on rescoring, not a result")
    for name in config.test_sets or sets.test:
        if name not in sets.test:
            _log.warning(
                f"{name} is a {'tuning' if name in sets.tuning else 'training'} set, so its rate is optimistic"
            )
        report = _decode_set(system, name, config)
        write_lines(folder / f"errors-{name}.txt", report.error_lines())
        write_lines(folder / f"summary-{name}.txt", report.summary())
        write_lines(folder / f"report-{name}.html", page_lines(report))
        _log.info(f"{name}: {', '.join(report.rates())}")
        for measure in ("WER", "CER")[: 1 + config.cer]:
            print(report.line(measure), flush=True)


def decode_main(recipe_dir: Path, argv: Sequence[str] | None = None) -> None:
    """Run decode.py for the recipe in `recipe_dir`, whose `conf/decode.yaml` is the default `--conf`."""
    with reported_errors():
        log_to_terminal()
        keep_freed_memory()
        defaults = {"data_dir": recipe_dir / "data", "exp_dir": recipe_dir / "exp"}
        conf = recipe_dir / "conf" / "decode.yaml"
        argv = sys.argv[1:] if argv is None else argv
        decode(parse_settings(DecodeConfig, argv, defaults, conf if conf.exists() else None, load_plugin))
