"""TEMPORARY re-exports."""
# ruff: noqa

from asrkit.inference.prepared_sets import TRAINED_SPLIT as TRAINED_SPLIT
