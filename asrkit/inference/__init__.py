"""Loading a trained model, and transcribing with it. Importing this package does not import torch."""

from asrkit.decoding.rescoring import Scorer
from asrkit.inference.model import Model
from asrkit.inference.model_parts import Network, register_family
from asrkit.inference.scorers import ScorerContext, register_scorer
from asrkit.inference.streams import Settled, Stream
from asrkit.inference.transcriber import Transcriber

__all__ = [
    "Model",
    "Network",
    "Scorer",
    "ScorerContext",
    "Settled",
    "Stream",
    "Transcriber",
    "register_family",
    "register_scorer",
]
