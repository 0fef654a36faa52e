"""TEMPORARY re-exports."""
# ruff: noqa

from asrkit.inference.neural_lms import describe_lm as describe_lm
