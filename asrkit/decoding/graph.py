"""The decoding graph, and its file."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from asrkit.core.atomic import atomic_path
from asrkit.core.errors import AsrkitError
from asrkit.lang.transducer import Transducer

FORMAT_VERSION = 1


def _packed(symbols: Sequence[str]) -> np.ndarray:
    return np.frombuffer("\n".join(symbols).encode(), np.uint8)


@dataclass(frozen=True, eq=False)
class DecodingGraph:
    """A transducer from tokens to words, with the names of both. Each state's epsilon arcs come first.

    Input label 0 is epsilon, and label i > 0 stands for `tokens[i]`. `tokens[0]` is blank.
    """

    arcs: Transducer
    tokens: Sequence[str]
    words: Sequence[str]

    def __post_init__(self) -> None:
        arcs = self.arcs
        if (
            not arcs.is_sound()
            or arcs.input.max() >= len(self.tokens)
            or arcs.output.max() >= len(self.words)
        ):
            raise ValueError("arcs do not fit together, or have labels outside tokens and words")

    def save(self, path: Path) -> None:
        names: dict[str, Any] = {"tokens": _packed(self.tokens), "words": _packed(self.words)}
        with atomic_path(path) as partial:
            np.savez(partial, format_version=FORMAT_VERSION, **self.arcs._asdict(), **names)

    @classmethod
    def load(cls, path: Path) -> DecodingGraph:
        if not path.is_file():
            raise AsrkitError(f"{path} does not exist yet. Run prepare.sh up to stage 5 first.")
        try:
            with np.load(path, allow_pickle=False) as stored:
                if stored["format_version"] > FORMAT_VERSION:
                    raise AsrkitError(
                        f"{path}: the graph was written by a newer asrkit. Upgrade, or compile it again."
                    )
                arcs = Transducer(int(stored["start"]), *(stored[name] for name in Transducer._fields[1:]))
                return cls(
                    arcs, *(stored[name].tobytes().decode().split("\n") for name in ("tokens", "words"))
                )
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise AsrkitError(f"{path}: the graph is damaged. Delete it and run prepare.sh again.") from None
