"""TEMPORARY re-exports."""
# ruff: noqa

from types import SimpleNamespace
from typing import Any
from asrkit.inference.model import Model


def open_source(
    name: str,
    lm: Any = None,
    epoch: Any = None,
    avg: int = 1,
    data_dir: Any = None,
    runtime: str = "torch",
    language: Any = None,
) -> Any:
    model = Model.load(
        name, epoch=epoch, avg=avg, data_dir=data_dir, runtime=runtime, language=language, needs=["alignment"]
    )
    n = model.network
    return SimpleNamespace(
        model=model, speller=model.speller, token_lm=n.token_lm, table=n.table, network=n.compute_output
    )
