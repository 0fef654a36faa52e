"""export --max-size: leaving out the larger forms of the network, compressing the graph, and pruning the LM."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.exported import CHECKPOINT, GRAPH, ONNX_FILES, WORD_LM, chunk_file
from asrkit.inference.prepared_sets import PreparedSets
from asrkit.inference.scorers import NGRAM_SCORERS
from asrkit.lang.directory import FILES, SPELLING_FILES, Lang
from asrkit.lang.graphs.building import build_g
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.lm_graphs import build_lg, build_open_lg, measure_oov_rate
from asrkit.lang.lm.ngram import NgramLm, load_lm
from asrkit.lang.lm.pruning import measure_importance, prune_lm
from asrkit.models.portable import EXTERNAL_WEIGHTS
from asrkit.recipe.export.networks import SCRIPTED, compute_int8_outputs, count_tuning_errors
from asrkit.scoring.error_rates import ErrorCounts

MEGABYTE = 1e6
DESCRIPTION_BYTES = 4000
"""Room for export.json, README.md and the record of the files, which are written last."""
_CLOSE_ENOUGH = 0.98
"""The search for the number of n-grams stops once the graph fills this share of the bytes left for it."""
_MOST_TRIES = 6
_log = logging.getLogger(__name__)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _write_pruned_graph(
    path: Path, lm: NgramLm, data: PreparedSets, room: float, max_size: float
) -> DecodingGraph:
    """Replace the graph at `path` by one with as many of the LM's n-grams as fit into `room` bytes, and return it."""
    lang = Lang.load(data.language.folder)
    worth = measure_importance(lm)
    total = len(lm.key) - lm.first_node[2]
    unlisted_share = measure_oov_rate(lang, data.data.texts(data.sets.tuning))

    def write(count: int) -> int:
        grammar = build_g(prune_lm(lm, worth, count), lang)
        if data.language.graph.first_piece:
            graph = build_open_lg(lang, grammar, unlisted_share)
        else:
            graph = build_lg(lang, grammar)
        graph.save(path, compressed=True)
        return path.stat().st_size

    too_many, too_large = total, path.stat().st_size
    count, size = 0, write(0)
    if size > room:
        raise AsrkitError(
            f"with a unigram LM the export still takes {max_size + (size - room) / MEGABYTE:.3g} MB. "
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


def _print_cost(folder: Path, data: PreparedSets, full_size: Pipeline, shrunk: Pipeline) -> ErrorCounts:
    small = count_tuning_errors(
        data, shrunk, [] if (folder / CHECKPOINT).exists() else compute_int8_outputs(folder, data)
    )
    whole = count_tuning_errors(data, full_size)
    print(
        f"{folder_bytes(folder) / MEGABYTE:.1f} MB: {data.data.rate_name(data.sets.tuning)} {small.rate:.2f} on "
        f"{', '.join(data.sets.tuning)}, and {whole.rate:.2f} at full size",
        flush=True,
    )
    return small


def shrink_export(
    folder: Path, data: PreparedSets, full_size: Pipeline, max_size: float
) -> tuple[Pipeline, ErrorCounts]:
    """Bring an export's folder under `max_size` MB, and return the pipeline that it then holds, with its errors."""
    pipeline = full_size

    def excess() -> float:
        return folder_bytes(folder) + DESCRIPTION_BYTES - max_size * MEGABYTE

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
    needs_torch = pipeline.prefix_beam or not NGRAM_SCORERS.issuperset(data.language.decoding.scorers)
    float_path = folder / ONNX_FILES["onnx"]
    if float_path.exists():
        leave_out(
            float_path,
            float_path.with_suffix(EXTERNAL_WEIGHTS),
            chunk_file(float_path),
            *([] if needs_torch else [folder / CHECKPOINT]),
        )

    if excess() > 0 and (folder / GRAPH).exists():
        pipeline.graph.save(folder / GRAPH, compressed=True)
    if excess() > 0:
        if lm is None or pipeline.scorers:
            raise AsrkitError(
                f"the export takes {folder_bytes(folder) / MEGABYTE:.3g} MB, and only the LM of 1best can be "
                "pruned. Raise --max-size, or choose that method."
            )
        room = (folder / GRAPH).stat().st_size - excess()
        pipeline = dataclasses.replace(
            pipeline, graph=_write_pruned_graph(folder / GRAPH, lm, data, room, max_size)
        )
    return pipeline, _print_cost(folder, data, full_size, pipeline)
