"""The argument MODEL of the commands that use a trained model, and the flags that go with it."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from asrkit.core.settings import bounded, positional, repeated

if TYPE_CHECKING:
    from asrkit.inference.transcriber import Transcriber

_MODEL_FILES = (
    *("*.pt", "*.onnx", "*.npz", "*.safetensors", "*.y*ml"),
    *("export.json", "*config.json", "vocab.json", "tokens.txt", "words.txt", "lexicon*.txt"),
)


@dataclass(frozen=True)
class ModelArguments:
    model: str = positional("MODEL")
    """An export, an exp/ folder or a Hugging Face CTC model."""
    epoch: str | None = None
    """The checkpoint of an exp/ folder: an epoch's number, best or last. If unset, the last."""
    avg: int = bounded(1, 1, 10_000)
    """Average the weights of this many epochs, ending with that one."""
    data_dir: Path | None = None
    """The data/ folder that an exp/ folder was trained on, if it has moved."""
    runtime: Literal["torch", "onnx", "onnx-int8"] = "torch"
    """What runs an export's network. An export that holds only the 8-bit model always uses onnx-int8."""
    language: str | None = None
    """The language of a Hugging Face model that has a vocabulary for each, such as spa."""
    plugin: tuple[Path, ...] = repeated()
    """A Python file that registers the model's encoder, head or scorers. It may be repeated."""
    num_threads: int | None = bounded(None, 1, 10_000)
    """CPU threads. If unset, one for each core."""

    def files(self) -> list[Path]:
        """Return the files that the model and its plugins are read from, which no output may replace."""
        folder = Path(self.model).expanduser()
        return [*self.plugin, *(path for pattern in _MODEL_FILES for path in folder.glob(pattern))]

    def set_threads(self) -> None:
        if self.num_threads:
            os.environ["OMP_NUM_THREADS"] = str(self.num_threads)
            if "torch" in sys.modules:
                sys.modules["torch"].set_num_threads(self.num_threads)

    def load_transcriber(self, **search: Any) -> Transcriber:
        from asrkit.inference.transcriber import Transcriber

        self.set_threads()
        return Transcriber(
            self.model,
            epoch=self.epoch,
            avg=self.avg,
            data_dir=self.data_dir,
            runtime=self.runtime,
            language=self.language,
            **search,
        )
