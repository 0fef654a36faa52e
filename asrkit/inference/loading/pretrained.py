"""TEMPORARY re-exports."""
# ruff: noqa

from typing import Any
from asrkit.inference.model import Model


def load_pretrained(name: str, _: str, language: str) -> Any:
    return Model.load(name, language=language).network
