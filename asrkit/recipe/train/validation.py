"""The WER of the validation set during training, with a narrow beam and untuned scales."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from asrkit.core.errors import AsrkitError
from asrkit.decoding.search.graph_search import SearchConfig
from asrkit.inference.fine_tuned import FineTunedNetwork
from asrkit.inference.methods import MethodConfig, RunLanguage
from asrkit.inference.model import Model
from asrkit.inference.torch_network import TorchNetwork, split_outputs
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.scoring.error_rates import characters, count_pairs
from asrkit.training.task import Metric

_METHOD = MethodConfig("1best", search=SearchConfig(beam=8, max_active=200))
_SHOWN_UTTERANCES = 3
_log = logging.getLogger(__name__)


def validation_model(metadata: Mapping[str, Any], training_model: nn.Module, data_dir: Path) -> Model | None:
    """Return a `Model` that shares the training model's weights, or None if the graph cannot be loaded.

    `metadata` is from `describe_model`.
    """
    checkpoint = {**metadata, "model": training_model.state_dict(keep_vars=True)}
    kind, method = TorchNetwork, _METHOD
    if metadata["token_set"] == PRETRAINED:  # its beam search costs as much as its encoder
        kind, method = FineTunedNetwork, MethodConfig("greedy-search")
    network = kind(checkpoint, "the model in training", "cpu")
    model = Model(network, RunLanguage(network, method, Path(), data_dir))
    try:
        model.build_pipeline()
    except AsrkitError as error:
        _log.warning(f"validation has no WER, which needs the graph of prepare.sh's stage 5: {error}")
        return None
    return model


def error_rates(
    model: Model,
    log_probs: Tensor,
    encoded: Tensor,
    lengths: Tensor,
    texts: Sequence[str],
    sets: Mapping[str, list[int]],
) -> tuple[dict[str, Metric], str]:
    """Return a batch's WER and CER, and a few hypotheses beside their references.

    It searches the outputs that the loss was computed from, in as many rows as there are `texts`. `sets` maps a
    suffix of "wer" to the rows that this extra WER covers.
    """
    pipeline = model.build_pipeline()  # the head's weights have changed since the last call
    outputs = split_outputs(log_probs, encoded if pipeline.needs_encoder else None, lengths[: len(texts)])
    refs = [model.tokenizer.normalizer(text) for text in texts]
    results = pipeline.decode_all([output._replace(ref=ref) for output, ref in zip(outputs, refs)])
    hyps = [result.words for result in results]

    counts = {
        "wer": count_pairs(refs, hyps),
        "cer": count_pairs(map(characters, refs), map(characters, hyps)),
    }
    for suffix, rows in sets.items():
        counts[f"wer{suffix}"] = count_pairs([refs[row] for row in rows], [hyps[row] for row in rows])
    metrics = {name: Metric(100.0 * each.errors, float(each.words)) for name, each in counts.items()}
    shown = [f"reference: {' '.join(ref)}\npredicted: {' '.join(hyp)}" for ref, hyp in zip(refs, hyps)]
    return metrics, "\n\n".join(shown[:_SHOWN_UTTERANCES])
