"""TensorBoard."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import Any

from asrkit.training.callbacks.events import Callback, Run


class TensorBoard(Callback):
    _board: Any = None

    def on_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._board = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.progress.step + 1)

    def _write(self, group: str, figures: Mapping[str, float], run: Run) -> None:
        step = run.progress.step
        for name, figure in figures.items():
            self._board.add_scalar(f"{group}/{name}", figure, step)
        for name, value in run.shown.items():
            if isinstance(value, str):
                # TensorBoard reads Markdown. Indented, the user's text is a block of code, and stays text.
                self._board.add_text(f"{group}/{name}", textwrap.indent(value, "    "), step)
            else:
                picture = value.flip(0) - value.min()  # with the first row at the bottom
                picture = picture / picture.max().clamp(min=1e-9)
                self._board.add_image(f"{group}/{name}", picture, step, dataformats="HW")

    def on_step(self, run: Run) -> None:
        self._write("train", run.recent, run)

    def on_validation_end(self, run: Run) -> None:
        self._write("valid", run.valid, run)

    def on_end(self, run: Run) -> None:
        if self._board:
            self._board.close()
