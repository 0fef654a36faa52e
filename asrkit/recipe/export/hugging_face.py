"""export --hugging-face for a fine-tuned wav2vec2: a folder that transformers loads, and decodes greedily."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from asrkit.core.atomic import write_json
from asrkit.core.errors import AsrkitError
from asrkit.decoding.ctc_decoder import TokenTable
from asrkit.decoding.pipeline import Pipeline
from asrkit.inference.prepared_sets import PreparedSets
from asrkit.inference.torch_network import TorchNetwork
from asrkit.lang.graphs.lm_graphs import is_special
from asrkit.lang.symbols import WORD_START
from asrkit.models.encoders.huggingface import FAMILY, import_transformers, library_config
from asrkit.recipe.export.networks import count_tuning_errors
from asrkit.scoring.error_rates import ErrorCounts


def check_exportable(data: PreparedSets) -> None:
    """Refuse what transformers cannot run."""
    network = data.network
    architecture = getattr(network.config.encoder, "architecture", None)
    kind = json.loads(architecture)["model_type"] if architecture else network.config.model_type
    if kind not in FAMILY:
        cause = f"has no class for a {kind} encoder under a CTC layer"
    elif (network.config.encoder.upsampling or 1) > 1:
        cause = "has no class for the layers that raise the frame rate"
    elif network.token_set == "phone" or network.token_lm:
        cause = "decodes without a graph, and a model of phones or one trained with LF-MMI needs its graph"
    elif data.language.decoding.head_search != "ctc":
        cause = f"lacks the search {data.language.decoding.head_search}; --method ctc-decoding exports the CTC layer"
    else:
        return
    raise AsrkitError(
        f"{network.name} has no Hugging Face form: transformers {cause}. Leave out --hugging-face."
    )


def count_errors(data: PreparedSets, pipeline: Pipeline) -> ErrorCounts:
    """Return the errors of greedy decoding on the tuning set."""
    greedy = dataclasses.replace(pipeline.config, max_active=1)
    return count_tuning_errors(data, Pipeline(TokenTable(data.network.tokens).greedy_graph(), greedy))


def write_folder(folder: Path, network: TorchNetwork) -> None:
    hf = import_transformers("For --hugging-face")
    architecture = network.config.encoder.description
    config = library_config(network.config.encoder, architecture)
    config.update(
        {"vocab_size": len(network.tokens), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    )
    model = hf.AutoModelForCTC.from_config(config)
    model.base_model.load_state_dict(network.module_weights("acoustic.encoder"))
    model.lm_head.load_state_dict(network.module_weights("acoustic.output"))
    model.save_pretrained(folder)

    # The tokenizer joins its tokens as they are, so a piece that begins a word begins with a space.
    delimiter = WORD_START if "|" in network.tokens else "|"
    pieces = [
        delimiter if each == WORD_START else each.replace(WORD_START, " ") for each in network.tokens[1:]
    ]
    write_json(folder / "vocab.json", {token: index for index, token in enumerate(["<pad>", *pieces])})
    tokenizer = hf.Wav2Vec2CTCTokenizer(
        str(folder / "vocab.json"),
        bos_token=None,
        eos_token=None,
        unk_token=next(filter(is_special, pieces), "<pad>"),
        word_delimiter_token=delimiter,
    )
    extractor = hf.Wav2Vec2FeatureExtractor(
        sampling_rate=network.features.sampling_rate,
        do_normalize=architecture["do_normalize"],
        return_attention_mask=architecture.get("feat_extract_norm") != "group",
    )
    for part in (tokenizer, extractor):
        part.save_pretrained(folder)
