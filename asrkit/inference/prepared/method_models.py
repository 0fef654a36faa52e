"""TEMPORARY re-exports."""
# ruff: noqa

from asrkit.inference.methods import lm_source as lm_source
