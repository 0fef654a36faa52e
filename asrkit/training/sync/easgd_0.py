"""Elastic averaging without the stagger: all layers exchange when step mod tau = 0."""

from asrkit.training.sync.easgd import Easgd


class UnstaggeredEasgd(Easgd):
    staggered = False
