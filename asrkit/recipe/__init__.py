"""What a recipe's scripts call: each script as one function, and the parts from which a script can be assembled."""
# ruff: noqa: F401

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asrkit.core.plugins import load_plugin
    from asrkit.corpus.transcripts import Corpus, Transcript
    from asrkit.inference.transcriber import Transcriber
    from asrkit.recipe.decode.main import (
        DecodeConfig,
        DecodeJob,
        decode_main,
        decode_open_model,
        decode_settings,
    )
    from asrkit.recipe.lm.main import train_lm_main
    from asrkit.recipe.prepare.config import PrepareConfig
    from asrkit.recipe.prepare.stages import CorpusSource, prepare_main
    from asrkit.recipe.train.batch_size import choose_batch_size, move_to_device
    from asrkit.recipe.train.batches import SpeechBatches, load_sets
    from asrkit.recipe.train.config import TrainConfig
    from asrkit.recipe.train.examples import load_language, open_data
    from asrkit.recipe.train.made_up_data import with_made_up_data
    from asrkit.recipe.train.main import recipe_defaults, train_main
    from asrkit.recipe.train.model_setup import (
        choose_starting_point,
        group_parameters,
        initialize_weights,
        make_head_context,
        plan_acceleration,
    )
    from asrkit.recipe.train.speech_task import SpeechTask
    from asrkit.recipe.train.training_model import TrainingModel

_NAMES_BY_MODULE = {
    "asrkit.core.plugins": ["load_plugin"],
    "asrkit.corpus.transcripts": ["Corpus", "Transcript"],
    "asrkit.inference.transcriber": ["Transcriber"],
    "asrkit.recipe.decode.main": [
        "DecodeConfig",
        "DecodeJob",
        "decode_main",
        "decode_open_model",
        "decode_settings",
    ],
    "asrkit.recipe.lm.main": ["train_lm_main"],
    "asrkit.recipe.prepare.config": ["PrepareConfig"],
    "asrkit.recipe.prepare.stages": ["CorpusSource", "prepare_main"],
    "asrkit.recipe.train.batch_size": ["choose_batch_size", "move_to_device"],
    "asrkit.recipe.train.batches": ["SpeechBatches", "load_sets"],
    "asrkit.recipe.train.examples": ["load_language", "open_data"],
    "asrkit.recipe.train.made_up_data": ["with_made_up_data"],
    "asrkit.recipe.train.main": ["recipe_defaults", "train_main"],
    "asrkit.recipe.train.model_setup": [
        "choose_starting_point",
        "group_parameters",
        "initialize_weights",
        "make_head_context",
        "plan_acceleration",
    ],
    "asrkit.recipe.train.config": ["TrainConfig"],
    "asrkit.recipe.train.speech_task": ["SpeechTask"],
    "asrkit.recipe.train.training_model": ["TrainingModel"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    """Import a name when it is first used, so that the stages of prepare.sh start without torch."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
