"""export --max-size: leaving out the larger forms of the network, compressing the graph, and pruning the LM."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.loading.exported import CHECKPOINT, GRAPH, ONNX_FILES, WORD_LM, chunk_file
from asrkit.inference.prepared.evaluation import System
from asrkit.inference.scorers import NGRAM_SCORERS
from asrkit.lang.directory import FILES, SPELLING_FILES, Lang
from asrkit.lang.graphs.building import grammar_graph
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.lm_graphs import open_vocabulary_graph, share_of_unlisted_words
from asrkit.lang.graphs.prefix_trees import compile_lg
from asrkit.lang.lm.ngram import NgramLm
from asrkit.lang.lm.pruning import ngram_worth, prune_lm
from asrkit.lang.lm.stored import load_lm
from asrkit.recipe.export.networks import SCRIPTED
from asrkit.recipe.export.wer_loss import int8_outputs, tuning_errors

_MEGABYTE = 1e6
_DESCRIPTION_BYTES = 4000
"""Room for export.json, README.md and the record of the files, which are written last."""
_CLOSE_ENOUGH = 0.98
"""The search for the LM's size ends when the graph takes this share of its room."""
_MOST_TRIES = 6
_log = logging.getLogger(__name__)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _write_pruned_graph(
    path: Path, lm: NgramLm, system: System, room: float, max_size: float
) -> DecodingGraph:
    """Write the graph of as many n-grams as fit into `room` bytes in place of the whole one, and return it."""
    lang = Lang.load(system.lang_dir)
    worth = ngram_worth(lm)
    total = len(lm.key) - lm.first_node[2]
    unlisted_share = share_of_unlisted_words(lang, system.data.texts(system.sets.tuning))

    def write(count: int) -> int:
        grammar = grammar_graph(prune_lm(lm, worth, count), lang)
        if system.pipeline.graph.first_piece:
            graph = open_vocabulary_graph(lang, grammar, unlisted_share)
        else:
            graph = DecodingGraph(compile_lg(lang.spellings, grammar), lang.tokens, lang.words)
        graph.save(path, compressed=True)
        return path.stat().st_size

    too_many, too_large = total, path.stat().st_size
    count, size = 0, write(0)
    if size > room:
        raise AsrkitError(
            f"with single words for its LM the export still takes {max_size + (size - room) / _MEGABYTE:.3g} MB. "
            "Raise --max-size, or prepare with a smaller lexicon."
        )
    for _ in range(_MOST_TRIES):
        aim = (1 + _CLOSE_ENOUGH) / 2 * room
        guess = count + int((too_many - count) * (aim - size) / max(1, too_large - size))
        if size >= _CLOSE_ENOUGH * room or guess <= count:
            break
        found = write(guess)
        if found <= room:
            count, size = guess, found
        else:
            too_many, too_large = guess, found
    if path.stat().st_size > room:  # the last try did not fit
        write(count)
    _log.info(f"kept the LM's {lm.count(1):,} words and {count:,} of its {total:,} longer n-grams")
    return DecodingGraph.load(path)


def _print_cost(folder: Path, system: System, pipeline: Pipeline) -> None:
    outputs = system.tuning_outputs if (folder / CHECKPOINT).exists() else int8_outputs(folder, system)
    small = tuning_errors(system, pipeline, outputs)
    whole = tuning_errors(system, system.pipeline, system.tuning_outputs)
    print(
        f"{folder_bytes(folder) / _MEGABYTE:.1f} MB: WER {small.rate:.2f} on "
        f"{', '.join(system.sets.tuning)}, and {whole.rate:.2f} at full size",
        flush=True,
    )


def fit_into(max_size: float, folder: Path, system: System) -> Pipeline:
    """Bring an export's folder under `max_size` MB, and return the pipeline that it then holds."""
    pipeline = system.pipeline

    def excess() -> float:
        return folder_bytes(folder) + _DESCRIPTION_BYTES - max_size * _MEGABYTE

    def leave_out(*paths: Path) -> None:
        present = [path for path in paths if path.exists()]
        if excess() > 0 and present:
            _log.info(f"left out {', '.join(path.name for path in present)}")
            for path in present:
                path.unlink()

    lm = load_lm(folder / WORD_LM) if (folder / WORD_LM).exists() else None
    leave_out(
        folder / SCRIPTED, folder / WORD_LM, *(folder / name for name in FILES if name not in SPELLING_FILES)
    )
    needs_torch = pipeline.prefix_beam or not NGRAM_SCORERS.keys() >= set(system.method.scorer_names)
    float_path = folder / ONNX_FILES["onnx"]
    if float_path.exists():
        leave_out(float_path, chunk_file(float_path), *([] if needs_torch else [folder / CHECKPOINT]))

    if excess() > 0 and (folder / GRAPH).exists():
        pipeline.graph.save(folder / GRAPH, compressed=True)
    if excess() > 0:
        if lm is None or pipeline.scorers:
            raise AsrkitError(
                f"the export takes {folder_bytes(folder) / _MEGABYTE:.3g} MB, and only the LM of 1best can be "
                "pruned. Raise --max-size, or choose that method."
            )
        room = (folder / GRAPH).stat().st_size - excess()
        pipeline = dataclasses.replace(
            pipeline, graph=_write_pruned_graph(folder / GRAPH, lm, system, room, max_size)
        )
    _print_cost(folder, system, pipeline)
    return pipeline
