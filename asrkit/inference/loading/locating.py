"""TEMPORARY re-exports."""
# ruff: noqa

from asrkit.inference.locating import locate_model as locate_model
