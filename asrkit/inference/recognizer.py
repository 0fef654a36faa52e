"""TEMPORARY re-exports."""
# ruff: noqa

from typing import Any
from asrkit.inference.transcriber import Transcriber


def Recognizer(source: Any) -> Transcriber:
    return Transcriber(source.model)
