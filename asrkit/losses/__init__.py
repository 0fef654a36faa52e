"""Sequence losses. Needs only torch, numpy and numba."""

from asrkit.losses.lfmmi import lfmmi_loss
from asrkit.losses.transducer import transducer_loss

__all__ = ["lfmmi_loss", "transducer_loss"]
