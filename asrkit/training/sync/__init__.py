"""Ways of keeping the ranks' models in step, one file each. A new one goes into `STRATEGIES`."""

from __future__ import annotations

from dataclasses import dataclass, field

from asrkit.core.errors import AsrkitError
from asrkit.training.sync.asp import Asp
from asrkit.training.sync.compress import Compress
from asrkit.training.sync.ddp import Ddp
from asrkit.training.sync.easgd import Easgd
from asrkit.training.sync.easgd_0 import UnstaggeredEasgd
from asrkit.training.sync.half import Bfloat16, Float16
from asrkit.training.sync.powersgd import PowerSgd
from asrkit.training.sync.strategy import Strategy, StrategyConfig

STRATEGIES: dict[str, type[Strategy]] = {
    "ddp": Ddp,
    "compress": Compress,
    "asp": Asp,
    "easgd": Easgd,
    "easgd_0": UnstaggeredEasgd,
    "fp16": Float16,
    "bf16": Bfloat16,
    "powersgd": PowerSgd,
}


@dataclass(frozen=True)
class SyncConfig:
    sync: str = "ddp"
    """How the ranks keep their models in step: ddp, compress, asp, easgd, easgd_0, fp16, bf16 or powersgd."""
    strategy: StrategyConfig = field(default_factory=StrategyConfig)

    def __post_init__(self) -> None:
        object.__setattr__(self, "sync", self.sync.lower())
        if self.sync not in STRATEGIES:
            raise AsrkitError(f'sync must be one of {", ".join(STRATEGIES)}, not "{self.sync}".')
