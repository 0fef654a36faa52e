"""What a decode is set beside: an earlier one, or the model that was adapted."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from asrkit.core.errors import AsrkitError
from asrkit.core.textfile import read_json
from asrkit.data.batches.batching import BatchConfig
from asrkit.data.data_dir import LM_SOURCE
from asrkit.data.utterances import Utterance
from asrkit.inference.loading.exported import DESCRIPTION, Export
from asrkit.inference.prepared.evaluation import System
from asrkit.scoring.error_rates import read_transcripts
from asrkit.scoring.report import Report

_log = logging.getLogger(__name__)


def earlier_report(folder: Path, name: str, refs: Mapping[str, list[str]]) -> Report:
    """Return the errors on the set `name` of the results in `folder`."""
    path = folder / f"hyp-{name}.txt"
    hyps = read_transcripts(path)
    if hyps.keys() != refs.keys():
        raise AsrkitError(f"{path} has other utterances than {name}. Correct --compare-with.")
    return Report(str(folder), refs, hyps, {})


def report_before_adapting(
    system: System, utterances: Sequence[Utterance], refs: Mapping[str, list[str]]
) -> Report | None:
    """Return the errors of prepare.sh's base model, with its own graph and scales, if there is one."""
    source = system.lang_dir / LM_SOURCE
    folder = read_json(source).get("base_model") if source.is_file() else None
    if not folder:
        return None
    export = Export(Path(folder)) if Path(folder, DESCRIPTION).is_file() else None
    if export is None or export.model.features != system.model.features:
        _log.warning(f"{folder} is gone or takes other features, so there is no WER from before adapting")
        return None
    pipeline = export.pipeline()
    loader = system.model.loader
    batching = BatchConfig(system.config.max_duration)
    outputs = export.model.run(utterances, batching, pipeline.needs_encoder, loader)
    hyps = {
        key: system.normalizer(" ".join(result.words))
        for key, result in zip(refs, pipeline.decode_all(outputs))
    }
    return Report("the base model", refs, hyps, {})
