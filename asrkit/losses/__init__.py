"""Sequence losses: as functions of plain token targets, and as the heads that train.py uses."""

from asrkit.losses.lfmmi import lfmmi_loss
from asrkit.losses.tdt import tdt_loss
from asrkit.losses.transducer import transducer_loss

__all__ = ["lfmmi_loss", "tdt_loss", "transducer_loss"]
