"""export --max-size: leaving out the larger forms of the network, compressing the graph, and pruning the LM."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from asrkit.core.errors import AsrkitError
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.exported import CHECKPOINT, GRAPH, ONNX_FILES, WORD_LM, chunk_file
from asrkit.inference.prepared_sets import PreparedSets
from asrkit.inference.scorers import NGRAM_SCORERS
from asrkit.lang.directory import FILES, SPELLING_FILES, Lang
from asrkit.lang.graphs.building import build_g
from asrkit.lang.graphs.decoding_graph import DecodingGraph
from asrkit.lang.graphs.fst import Fst
from asrkit.lang.graphs.lm_graphs import build_lg, build_open_lg, measure_oov_rate
from asrkit.lang.lm.ngram import NgramLm, load_lm
from asrkit.lang.lm.pruning import measure_importance, prune_lm
from asrkit.models.portable import EXTERNAL_WEIGHTS
from asrkit.recipe.export.card import SHERPA_ONNX
from asrkit.recipe.export.networks import SCRIPTED, compute_int8_outputs, count_tuning_errors
from asrkit.scoring.error_rates import ErrorCounts

MEGABYTE = 1e6
DESCRIPTION_BYTES = 4000
"""Room for export.json, README.md and the record of the files, which are written last."""
_CLOSE_ENOUGH = 0.98
"""The search for the number of n-grams stops once the graph fills this share of the bytes left for it."""
_MOST_TRIES = 6
_VOCABULARY_SHARE = 0.25
"""If the graph of the unigrams takes more of the room than this, the rarest words are left out too."""
_FEWEST_WORDS = 10_000
_log = logging.getLogger(__name__)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _own_bytes(export: Path) -> int:
    return folder_bytes(export) - folder_bytes(export / SHERPA_ONNX)


def leave_out(paths: Iterable[Path]) -> None:
    if present := [path for path in paths if path.exists()]:
        _log.info(f"left out {', '.join(path.name for path in present)}")
        for path in present:
            path.unlink()


def fit_graph(
    lm: NgramLm, data: PreparedSets, write: Callable[[DecodingGraph], int], room: float, full_bytes: int
) -> DecodingGraph:
    """Write the graph of as much of the LM as fits into `room` bytes, or else the smallest, and return it.

    `write` returns the bytes that a graph took. `full_bytes`, about those of the whole LM's graph, exceed `room`.
    """
    lang = Lang.load(data.language.folder)
    worth = measure_importance(lm)
    total = len(lm.key) - lm.first_node[2]
    unlisted_share = measure_oov_rate(lang, data.data.texts(data.sets.tuning))
    by_probability = np.argsort(-lm.log_prob[lm.first_node[1] : lm.first_node[2]], kind="stable")
    words = [
        lang.word_ids[word] for index in by_probability if (word := lm.vocabulary[index]) in lang.word_ids
    ]

    def build(count: int) -> DecodingGraph:
        g = build_g(prune_lm(lm, worth, count), lang)
        kept = np.isin(g.output, [0, *words])
        g = Fst.build(
            g.source[kept], g.target[kept], g.input[kept], g.output[kept], g.cost[kept], g.final_cost, g.start
        )
        return (
            build_open_lg(lang, g, unlisted_share) if data.language.graph.first_piece else build_lg(lang, g)
        )

    graph = build(0)
    size = write(graph)
    if size > _VOCABULARY_SHARE * room and len(words) > _FEWEST_WORDS:
        words = words[: max(_FEWEST_WORDS, int(len(words) * _VOCABULARY_SHARE * room / size))]
        graph = build(0)
        size = write(graph)
    count, too_many, too_large = 0, total, full_bytes
    found = size
    for _ in range(_MOST_TRIES):
        aim = (1 + _CLOSE_ENOUGH) / 2 * room
        guess = count + int((too_many - count) * (aim - size) / max(1, too_large - size))
        if size >= _CLOSE_ENOUGH * room or guess <= count:
            break
        larger = build(guess)
        found = write(larger)
        if found <= room:
            graph, count, size = larger, guess, found
        else:
            too_many, too_large = guess, found
    if found != size:  # the last try did not fit
        write(graph)
    _log.info(
        f"kept {len(words):,} of the LM's {lm.count(1):,} words and {count:,} of its {total:,} longer n-grams"
    )
    return graph


def _print_cost(folder: Path, data: PreparedSets, full_size: Pipeline, shrunk: Pipeline) -> ErrorCounts:
    small = count_tuning_errors(
        data, shrunk, [] if (folder / CHECKPOINT).exists() else compute_int8_outputs(folder, data)
    )
    whole = count_tuning_errors(data, full_size)
    print(
        f"{_own_bytes(folder) / MEGABYTE:.1f} MB: {data.data.rate_name(data.sets.tuning)} {small.rate:.2f} on "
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
        return _own_bytes(folder) + DESCRIPTION_BYTES - max_size * MEGABYTE

    def write_graph(graph: DecodingGraph) -> int:
        graph.save(folder / GRAPH, compressed=True)
        return (folder / GRAPH).stat().st_size

    lm = load_lm(folder / WORD_LM) if (folder / WORD_LM).exists() else None
    if excess() > 0:
        leave_out(folder / name for name in (SCRIPTED, WORD_LM, *FILES) if name not in SPELLING_FILES)
    needs_torch = pipeline.prefix_beam or not NGRAM_SCORERS.issuperset(data.language.decoding.scorers)
    float_path = folder / ONNX_FILES["onnx"]
    if excess() > 0 and float_path.exists():
        checkpoint = [] if needs_torch else [folder / CHECKPOINT]
        leave_out([float_path, float_path.with_suffix(EXTERNAL_WEIGHTS), chunk_file(float_path), *checkpoint])

    if excess() > 0 and (folder / GRAPH).exists():
        write_graph(pipeline.graph)
    if excess() > 0:
        if lm is None or pipeline.scorers:
            raise AsrkitError(
                f"the export takes {_own_bytes(folder) / MEGABYTE:.3g} MB, and only the LM of 1best can be "
                "pruned. Raise --max-size, or choose that method."
            )
        full_bytes = (folder / GRAPH).stat().st_size
        graph = fit_graph(lm, data, write_graph, full_bytes - excess(), full_bytes)
        if excess() > 0:
            raise AsrkitError(
                f"with a unigram LM the export still takes {max_size + excess() / MEGABYTE:.3g} MB. "
                "Raise --max-size, or prepare with a smaller lexicon."
            )
        pipeline = dataclasses.replace(pipeline, graph=graph)
    return pipeline, _print_cost(folder, data, full_size, pipeline)
