"""What a run must keep of an open model in order to train it under its own head."""

from __future__ import annotations

from asrkit.core.errors import AsrkitError
from asrkit.core.settings import flag_name, flatten, format_value
from asrkit.data.data_dir import DataDir
from asrkit.inference.model import Model
from asrkit.lang.directory import read_tokens
from asrkit.lang.lexicon.pretrained import PRETRAINED
from asrkit.recipe.train.speech_config import SpeechConfig


def check_own_head(speech: SpeechConfig, data: DataDir, initial: Model | None) -> None:
    """Raise unless the tokens "pretrained" come with the model, the head and the layers that they belong to."""
    if speech.tokens != PRETRAINED:
        if speech.objective.loss == "tdt":
            raise AsrkitError(
                "the loss tdt is Parakeet's own head, and needs its tokens. Give --tokens pretrained, or choose "
                "--loss transducer."
            )
        return
    folder = data.lang_folder(PRETRAINED)
    tokens, _ = read_tokens(folder)
    if initial is None or tokens[: len(initial.tokens)] != list(initial.tokens):
        raise AsrkitError(
            f"{folder} has the pieces of the model that prepare.sh got as --base-model. Give that as --init-from."
        )

    layers = initial.network.config.encoder.num_layers
    needed = {**initial.network.head_settings, "num_encoder_layers": layers, "upsampling": 1}
    if initial.network.head_search != "tdt":
        needed["loss"] = "ctc"
    else:  # these act through a CTC layer
        needed |= {"splice_prob": 0.0, "consistency_weight": 0.0, "use_ali_model": False}
    found = flatten(speech)
    wrong = [
        f"{flag_name(key)} {format_value(value)}"
        for key, value in needed.items()
        if found.get(key) is not None and found[key] != value
    ]
    if wrong:
        raise AsrkitError(
            f"with the tokens pretrained, the run keeps the head of {initial.name}. Give {' '.join(wrong)}, or choose "
            "other --tokens for a new head, with --base-model none for prepare.sh."
        )
