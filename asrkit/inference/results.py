"""TEMPORARY re-exports."""
# ruff: noqa

from asrkit.inference.batch_jobs import Results as Results
