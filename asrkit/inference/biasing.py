"""TEMPORARY re-exports."""
# ruff: noqa

from asrkit.inference.transcriber import BiasingRequest as BiasingRequest, read_grammar as read_grammar
