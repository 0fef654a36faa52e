"""Tuning a pipeline's scales on outputs with references, and keeping what was found."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from asrkit.core.atomic import write_json
from asrkit.core.progress import progress
from asrkit.decoding.pipeline import Pipeline
from asrkit.decoding.result import DecodeResult, NetworkOutput
from asrkit.decoding.tuning import narrow_search, tune_scales
from asrkit.scoring.error_rates import count_pairs

TUNED = "tuned.json"
_log = logging.getLogger(__name__)


def tune_pipeline(pipeline: Pipeline, outputs: Sequence[NetworkOutput], quick: bool) -> dict[str, float]:
    """Return every scale, with the "errors" that they make in so many "words".

    The search's scales are tuned first, without the scorers, and if `quick` with a narrower beam. Scales that the
    pipeline was given stay.
    """
    refs = [output.ref or [] for output in outputs]

    def tune(
        start: Pipeline, names: Sequence[str], decode: Callable[[Pipeline], Sequence[DecodeResult]]
    ) -> tuple[dict[str, float], int]:
        with progress(None, "tuning", unit="searches") as bar:

            def errors_with(scales: Mapping[str, float]) -> int:
                results = decode(start.with_scales(scales))
                bar.update()
                return count_pairs(refs, [result.words for result in results]).errors

            return tune_scales(
                errors_with, start.scales, [name for name in names if name not in start.given_scales]
            )

    config = narrow_search(pipeline.config) if quick else pipeline.config
    first_pass = dataclasses.replace(pipeline, config=config, scorers=())
    scales, errors = tune(first_pass, pipeline.search_scale_names, lambda each: each.decode_all(outputs))
    pipeline = pipeline.with_scales(scales)
    if pipeline.scorers:
        candidates = pipeline.candidates(outputs)
        scales, errors = tune(
            pipeline, pipeline.scorer_scale_names, lambda each: list(map(each.choose, candidates))
        )
        pipeline = pipeline.with_scales(scales)
    return pipeline.scales | {"errors": errors, "words": sum(map(len, refs))}


def kept_scales(path: Path) -> dict[str, dict[str, float]]:
    """Return the results of earlier tuning by their versions. A file that cannot be read costs only time."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def keep_scales(path: Path, version: str, scales: Mapping[str, float]) -> None:
    try:
        write_json(path, kept_scales(path) | {version: scales})
    except OSError as error:
        _log.warning(f"the scales cannot be kept in {path} ({error.strerror}), and will be chosen again")
